"""Checks on the arguments of public functions, and on optional dependencies."""

import importlib
from collections.abc import Collection
from types import ModuleType

from lit_collate.problems.codes import Code

INVALID_ARGUMENT = Code(
    "invalid-argument",
    "error",
    meaning="An argument has a value or a type that cannot be used, or conflicts with another.",
    fix="Pass one of the values that the message names.",
    raises=ValueError,
)
MISSING_PACKAGE = Code(
    "missing-package",
    "error",
    meaning="A feature needs an optional package that is not installed.",
    fix="Install the extra that the message names.",
    raises=ModuleNotFoundError,
)
NEWER_FORMAT = Code(
    "newer-format",
    "error",
    meaning="A checkpoint, a pack or another stored file was written by a later release.",
    fix="Upgrade lit-collate.",
    raises=ValueError,
)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse an argument that is not one of ``choices``."""
    if value not in list(choices):
        raise INVALID_ARGUMENT.exception(
            f"{name}={value!r} is not one of {', '.join(map(repr, choices))}."
        )


def check_count(name: str, value: object, least: int = 1) -> None:
    """Refuse an argument that is neither None nor a whole number of at least ``least``."""
    if value is None:
        return
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise INVALID_ARGUMENT.exception(
            f"{name}={value!r} must be a whole number of at least {least}."
        )


def import_extra(module: str, extra: str, install: str | None = None) -> ModuleType:
    """Import an optional dependency, or say how to get it. ``install`` lists all that is needed."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or package).partition(".")[0] != package:
            raise
        raise MISSING_PACKAGE.exception(
            f"This needs {package}, which comes with the extra lit-collate[{extra}]. "
            f"Run `pip install {install or package}`."
        ) from error
