"""Explaining an error that a loader raised before any callback saw a batch.

The error's text says what to look for. Samples are then loaded and collated again to confirm it.
"""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from lit_collate.checks.reloading import run_forked_if_possible
from lit_collate.inputs.batch_view import IMAGE_SIZE
from lit_collate.inputs.datasets import is_stream
from lit_collate.io.parallel import spread_positions
from lit_collate.problems import Problem, SampleRef, add_to_message
from lit_collate.structures.record import plain_id
from lit_collate.structures.sample import NOT_STACKABLE

_FIRST_SAMPLES = 32
_MAX_SECONDS = 5.0
_UNEQUAL_SHAPES = re.compile(
    "stack expects each tensor to be equal size|Trying to resize storage that is not resizable"
    "|each element in list of batch should be of equal size|collate the data into batches"
)
_UNSTACKABLE_TYPE = "default_collate: batch must contain"
_PAIR_FOR_INT = re.compile(
    r"'(tuple|list)' object cannot be interpreted as an integer"
    r"|\bint\b.*\btuple\b|\btuple\b.*\bint\b|integer.*got tuple"
)
_IN_A_WORKER = "in DataLoader worker process"
TORCH_FIX = "Pass collate_fn=lit_collate.detection_collate to the DataLoader"

Shape = tuple[int, ...]


def add_cause(
    error: BaseException, loaders: Iterable[object], fix: str = TORCH_FIX, is_certain: bool = True
) -> None:
    """Add the cause to ``error``, if one can be found. Nothing here may hide the error itself."""
    with contextlib.suppress(Exception):
        if cause := find_cause(error, loaders, fix, is_certain):
            add_to_message(error, f"BatchValidator: {cause}")


def find_cause(
    error: BaseException, loaders: Iterable[object], fix: str = TORCH_FIX, is_certain: bool = True
) -> Problem | None:
    """Find why one of the loaders raised an error.

    Args:
        error: raised while no step was running.
        loaders: those that were being read.
        fix: how to give them a collate that takes boxes.
        is_certain: False if a hook may have raised it instead.
    """
    if _UNSTACKABLE_TYPE in str(error):
        message = f"The default collate cannot stack PIL images or objects.\n{fix}."
        return NOT_STACKABLE.error(message)
    if _UNEQUAL_SHAPES.search(str(error)):
        found = _search(partial(_find_unequal_samples, fix=fix), loaders)
        if found is None and (is_certain or _IN_A_WORKER in str(error)):
            message = f"Some images differ in size, or in their number of boxes.\n{fix}."
            return NOT_STACKABLE.error(message)
        return found
    if isinstance(error, TypeError) and _PAIR_FOR_INT.search(str(error)):
        return _search(_find_pair_for_int, loaders)
    return None


def _search(find: Callable[[object], Problem | None], loaders: Iterable[object]) -> Problem | None:
    results = (run_forked_if_possible(partial(find, loader), loader) for loader in loaders)
    return next(filter(None, results), None)


def _samples(loader: Any) -> Iterator[tuple[int, object]]:
    """Load samples for a limited time: the first few, some from all over, and then the rest."""
    dataset, deadline = loader.dataset, time.monotonic() + _MAX_SECONDS
    samples: Iterator[tuple[int, object]]
    if is_stream(dataset) or not hasattr(dataset, "__len__"):
        samples = enumerate(dataset)
    else:
        positions, load = range(len(dataset)), getattr(loader, "do_item", dataset.__getitem__)
        spread = reversed(spread_positions(len(positions), _FIRST_SAMPLES))
        order = itertools.chain(positions[:_FIRST_SAMPLES], spread, positions[_FIRST_SAMPLES:])
        samples = ((position, load(position)) for position in order)
    return itertools.takewhile(lambda _: time.monotonic() < deadline, samples)


def _find_unequal_samples(loader: Any, fix: str) -> Problem | None:
    """Find a sample that the loader cannot collate with its first one, and say how they differ."""
    if getattr(loader, "batch_size", None) == 1:
        return None
    with contextlib.suppress(Exception):  # a sample that cannot be loaded ends this search only
        collate = loader.do_batch if hasattr(loader, "do_batch") else loader.collate_fn
        samples = _samples(loader)
        first_position, first = next(samples)
        first_shapes = dict(_shapes(first, "sample"))
        for position, sample in samples:
            unequal = {
                field: (first_shapes[field], shape)
                for field, shape in _shapes(sample, "sample")
                if first_shapes.get(field, shape) != shape
            }
            if unequal and _fails_to_stack(collate, [first, sample]):
                return _describe(unequal, _ref(first_position, first), _ref(position, sample), fix)
    return None


def _fails_to_stack(collate: Callable[[list[object]], object], samples: list[object]) -> bool:
    try:
        collate(samples)
    except Exception as error:
        return bool(_UNEQUAL_SHAPES.search(str(error))) or _UNSTACKABLE_TYPE in str(error)
    return False


def _shapes(value: object, name: str) -> Iterator[tuple[str, Shape]]:
    """The shape of each field that the default collate would stack."""
    if hasattr(value, "shape"):
        yield name, tuple(value.shape)
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _shapes(part, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list):
        yield name, (len(value),)
        for position, part in enumerate(value[:8]):
            yield from _shapes(part, f"{name}[{position}]")


def _ref(position: int, sample: object) -> SampleRef:
    parts = sample if isinstance(sample, tuple | list) else [sample]
    ids = (part["image_id"] for part in parts if isinstance(part, Mapping) and "image_id" in part)
    return SampleRef(position, plain_id(next(ids, None)))


def _describe(
    unequal: Mapping[str, tuple[Shape, Shape]], first: SampleRef, second: SampleRef, fix: str
) -> Problem:
    lines = [
        f"{field} has the shape {one} in {first} and {other} in {second}."
        for field, (one, other) in unequal.items()
    ]
    causes = (_likely_cause(field, *shapes) for field, shapes in unequal.items())
    cause = next(filter(None, causes), "The default collate needs equal shapes.")
    return NOT_STACKABLE.error("\n".join([*lines[:3], cause, f"{fix}."]), second)


def _likely_cause(field: str, one: Shape, other: Shape) -> str | None:
    is_image = len(one) == len(other) == 3 and "mask" not in field and "keypoints" not in field
    if is_image and one[1:] == other[1:]:
        return "The images differ in their channels: some are grey or RGBA. Convert them to RGB."
    if is_image and min(one[1:]) == min(other[1:]):
        return (
            "The images differ in size. Resize(n) scales only the shorter side; SquareResize(n) "
            "gives one size."
        )
    if is_image:
        return "The images differ in size."
    if 0 in one or 0 in other:
        return "One sample has no boxes: it is a background image, or a crop removed its last box."
    if one[1:] == other[1:] and (one[1:] == (4,) or re.search("box|label", field)):
        return "The images have different numbers of boxes."
    return None


def _find_pair_for_int(loader: object) -> Problem | None:
    """Confirm that it is the dataset that mistakes a pair for an int, by loading one sample."""
    try:
        next(_samples(loader), None)
    except TypeError as error:
        if _PAIR_FOR_INT.search(str(error)):
            return IMAGE_SIZE.error(
                "The dataset fails to load its first sample. Most likely a size was given as a "
                "pair where an int was expected.\n"
                "Pass an int there, or use SquareResize, which takes an int or a pair."
            )
    return None
