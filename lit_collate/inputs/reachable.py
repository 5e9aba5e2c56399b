"""Finding the objects that a dataset or a transform holds, however it holds them."""

import gc
from collections import deque
from types import FunctionType, ModuleType
from typing import Any

from lit_collate.inputs.user_code import is_users, mentioned

_MAX_OBJECTS = 20_000
_LONGEST_CONTAINER = 500
"""A longer one holds samples or annotations."""


def reachable(*roots: object, stop_at: type | None = None) -> list[object]:
    """The nearest objects first. Those of the class ``stop_at`` are left out."""
    found = {id(root): root for root in roots}
    waiting = deque(roots)
    while waiting and len(found) < _MAX_OBJECTS:
        for value in _referents(waiting.popleft()):
            if id(value) not in found and type(value) not in (str, int, float, stop_at):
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
