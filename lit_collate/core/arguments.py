"""Checks on the arguments of public functions, and on optional dependencies."""

import importlib
from collections.abc import Collection
from types import ModuleType


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse an argument that is not one of ``choices``."""
    if value not in list(choices):
        raise ValueError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse an argument that is neither None nor a whole number of at least ``least``."""
    if value is None:
        return
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ValueError(f"{name}={value!r} must be a whole number of at least {least}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or package).partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"This needs {package}, which comes with the extra lit-collate[{extra}]. "
            f"Run `pip install {package}`.",
            name=package,
        ) from error
