"""What the library raises and warns with.

Both errors can be built from one string, because that is how a DataLoader rebuilds an error that
was raised in a worker.
"""

import importlib
import re
import unicodedata
from collections.abc import Collection
from types import ModuleType


class BatchError(ValueError):
    """A sample or a batch is not valid. The message says where, what was found and the fix."""

    @property
    def code(self) -> str | None:
        """The problem's code. It stands in the message, which is all that leaves a worker."""
        found = re.search(r"(?:^|\s)\[([a-z]+(?:-[a-z]+)+|padding)\]", str(self))
        return found[1] if found else None


class DatasetError(ValueError):
    """A data set cannot be read. The message names the file, what was found and the fix."""


class DataWarning(UserWarning):
    """Data was changed or left out, or looks wrong, and the run goes on."""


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


def plural(count: int, noun: str) -> str:
    """``1 box``, ``2 boxes``, ``1,200 images``."""
    ending = "" if count == 1 else "es" if noun.endswith(("x", "s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def printable(text: str) -> str:
    """Escape what a terminal would obey: names come from files that anyone may have written."""
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in text)
