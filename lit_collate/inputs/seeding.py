"""Seeding the random generators of a user's dataset and transforms, for one sample."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import isclass, isroutine

import numpy as np
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's generators, and put them back afterwards."""
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


class SampleSeeder:
    """Like `seeded`, but it also seeds the albumentations pipelines that ``holders`` hold.

    Such a pipeline has generators of its own, so its copies in two workers would draw the same
    numbers. It is found as an attribute, and not as a global or in a closure.
    """

    def __init__(self, *holders: object) -> None:
        self.holders = holders
        self._pipelines: list[object] | None = None

    def __getstate__(self) -> dict[str, object]:  # a new process has its own class attributes
        return {"holders": self.holders, "_pipelines": None}

    @contextmanager
    def __call__(self, seed: int) -> Iterator[None]:
        if self._pipelines is None:
            self._pipelines = _held_pipelines(self.holders)
        with seeded(seed):
            for pipeline in self._pipelines:
                reseed(pipeline)
            yield


def is_albumentations(transform: object) -> bool:
    """Whether it is a pipeline or a step of albumentations, which is not imported for this."""
    library = sys.modules.get("albumentations")
    return library is not None and isinstance(
        transform, (library.BaseCompose, library.BasicTransform)
    )


def reseed(pipeline: object) -> None:
    """Seed an albumentations pipeline from Python's generator.

    ``set_random_seed`` would give each step the same numbers, so that two flips always agree.
    """
    if hasattr(pipeline, "set_random_state"):  # before 1.4.21 it uses the global generators
        seed = random.getrandbits(63)
        pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))


def _held_pipelines(holders: tuple[object, ...]) -> list[object]:
    """The pipelines among the attributes of datasets and transforms, and of those they wrap."""
    if "albumentations" not in sys.modules:
        return []
    found, seen = list(holders), set(map(id, holders))
    for holder in found:  # the list grows
        if not is_albumentations(holder):
            for value in filter(_is_dataset_or_transform, _attributes(holder)):
                if id(value) not in seen:
                    seen.add(id(value))
                    found.append(value)
    return list(filter(is_albumentations, found))


def _attributes(holder: object) -> Iterator[object]:
    """The attributes of an object and of its classes. A list or a dict gives its values."""
    for owner in (holder, *type(holder).__mro__):
        for value in list(getattr(owner, "__dict__", {}).values()):
            if isinstance(value, dict):
                yield from value.values()
            elif isinstance(value, list | tuple):
                yield from value
            else:
                yield value


def _is_dataset_or_transform(value: object) -> bool:
    if not hasattr(value, "__dict__") or isclass(value) or isroutine(value):
        return False
    if isinstance(value, torch.Tensor):
        return False
    return callable(value) or hasattr(value, "__getitem__") or hasattr(value, "__iter__")
