"""Loading samples with no effect on the training.

Seeding the global generators is not enough. A dataset or a transform may hold a generator of its
own, as albumentations' do, count its calls, or keep the samples that it has made.
"""

import itertools
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_collate.inputs.reachable import reachable
from lit_collate.inputs.seeding import seeded
from lit_collate.inputs.user_code import is_users

_MAX_VALUES, _LARGEST_ARRAY = 20_000, 4096


@contextmanager
def keeping_state(*roots: object, device: torch.device | None = None) -> Iterator[None]:
    """Afterwards, put back the global generators, every generator that ``roots`` can reach, and the
    attributes of the datasets and transforms on the way, with what a dataset keeps in them."""
    if device is None and torch.cuda.is_initialized():
        device = torch.device("cuda", torch.cuda.current_device())
    kept: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(seeded(0))
        if device is not None and device.type != "cpu":
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for value in reachable(*roots):
            if restore := _generator_restorer(value):
                stack.callback(restore)
            elif _has_attributes_to_keep(value) or any(value is root for root in roots):
                attributes = getattr(value, "__dict__", None)
                if isinstance(attributes, dict):
                    stack.callback(_restore_attributes, attributes, dict(attributes))
            if is_users(type(value)) and hasattr(type(value), "__getitem__"):
                kept += getattr(value, "__dict__", {}).values()
        restorers = list(_contents_restorers(kept))
        stack.callback(lambda: [restore() for restore in restorers])
        yield


def _contents_restorers(values: list[Any]) -> Iterator[Callable[[], object]]:
    """For the nearest lists, dicts and small arrays, such as a cache or the boxes."""
    for value in itertools.islice(values, _MAX_VALUES):  # the list grows
        if type(value) in (dict, OrderedDict, defaultdict):
            yield partial(_restore_attributes, value, dict(value))
            values += itertools.islice(value.values(), _MAX_VALUES - min(len(values), _MAX_VALUES))
        elif type(value) in (list, deque, tuple):
            if type(value) is not tuple:
                yield partial(_restore_items, value, list(value))
            values += itertools.islice(value, _MAX_VALUES - min(len(values), _MAX_VALUES))
        elif isinstance(value, np.ndarray | Tensor) and (rows := _small_array(value)) is not None:
            yield partial(np.copyto, rows, rows.copy())


def _small_array(value: Any) -> np.ndarray | None:
    if isinstance(value, Tensor):
        is_plain = (
            value.device.type == "cpu" and value.dtype != torch.bfloat16 and not value.is_sparse
        )
        value = value.detach().numpy() if is_plain else None
    is_small = type(value) is np.ndarray and value.size <= _LARGEST_ARRAY and value.flags.writeable
    return value if is_small else None


def _restore_items(items: Any, saved: list[object]) -> None:
    items.clear()
    items.extend(saved)


def _generator_restorer(value: Any) -> Callable[[], object] | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if issubclass(kind, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if issubclass(kind, np.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if issubclass(kind, torch.Generator):
        return partial(value.set_state, value.get_state())
    return None


def _has_attributes_to_keep(value: object) -> bool:
    """Datasets and transforms: what can be indexed or called."""
    kind = type(value)
    if issubclass(kind, type | FunctionType | ModuleType | Mapping):
        return False
    return callable(value) or hasattr(kind, "__getitem__")


def _restore_attributes(attributes: dict[Any, object], saved: dict[Any, object]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)
