"""Loading samples with no effect on the training.

Seeding the global generators is not enough. A dataset or a transform may hold a generator of its
own, as albumentations' do, count its calls, or open a file that workers must open for themselves.
"""

import gc
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from lit_collate.core.seeding import seeded
from lit_collate.core.user_code import is_users, mentioned

_MAX_OBJECTS = 20_000
_LONGEST_CONTAINER = 500
"""A longer one holds samples or annotations."""


@contextmanager
def keeping_state(*roots: object, device: torch.device | None = None) -> Iterator[None]:
    """Afterwards, put back the global generators, every generator that ``roots`` can reach, and the
    attributes of the datasets and transforms on the way."""
    if device is None and torch.cuda.is_initialized():
        device = torch.device("cuda", torch.cuda.current_device())
    with ExitStack() as stack:
        stack.enter_context(seeded(0))
        if device is not None and device.type != "cpu":
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for value in _reachable(roots):
            if restore := _generator_restorer(value):
                stack.callback(restore)
            elif _has_attributes_to_keep(value) or any(value is root for root in roots):
                attributes = getattr(value, "__dict__", None)
                if isinstance(attributes, dict):
                    stack.callback(_restore_attributes, attributes, dict(attributes))
        yield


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


def _restore_attributes(attributes: dict[str, object], saved: dict[str, object]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)


def _reachable(roots: tuple[object, ...]) -> list[object]:
    """The nearest objects first."""
    found = {id(root): root for root in roots}
    waiting = deque(roots)
    while waiting and len(found) < _MAX_OBJECTS:
        for value in _referents(waiting.popleft()):
            if id(value) not in found and type(value) not in (str, int, float):
                found[id(value)] = value
                waiting.append(value)
    return list(found.values())


def _referents(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return []
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if is_users(value) else []
    if kind is FunctionType:
        return [
            value.__closure__,
            value.__defaults__,
            *(_globals_of(value) if is_users(value) else ()),
        ]
    if issubclass(kind, list | tuple | dict | set) and len(value) > _LONGEST_CONTAINER:
        return []
    return gc.get_referents(value)


def _globals_of(function: FunctionType) -> list[object]:
    """Those that it names, also as ``module.name``."""
    names = [name for name in mentioned(function.__code__) if isinstance(name, str)]
    values = [function.__globals__.get(name) for name in names]
    modules = [value for value in values if type(value) is ModuleType]
    return values + [vars(module).get(name) for module in modules for name in names]
