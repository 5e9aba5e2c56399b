"""What a user's own classes mention, read off their compiled code. Nothing is run."""

from collections.abc import Iterator
from types import CodeType, FunctionType

_LIBRARIES = (
    "builtins",
    "fastai",
    "fastai_ext",
    "fastcore",
    "lightning",
    "lit_collate",
    "torch",
    "torchvision",
)


def is_users(definition: object) -> bool:
    """Whether a class or a function comes from none of the libraries that we work with."""
    return str(getattr(definition, "__module__", "builtins")).partition(".")[0] not in _LIBRARIES


def own_methods(instance: object) -> Iterator[FunctionType]:
    for kind in filter(is_users, type(instance).__mro__):
        for value in vars(kind).values():
            value = getattr(value, "__wrapped__", value)  # as of a staticmethod
            if isinstance(value, FunctionType):
                yield value


def mentioned(code: CodeType) -> set[object]:
    """The names and the constants in a function, and in the functions inside it."""
    found: set[object] = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found |= mentioned(constant)
        elif isinstance(constant, int | float | str):
            found.add(constant)
    return found
