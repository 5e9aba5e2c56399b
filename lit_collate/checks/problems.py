"""The table of everything that can be wrong with a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

SEVERITIES = {
    "not-stackable": "error",
    "image-layout": "error",
    "image-size": "error",
    "image-range": "error",
    "image-not-finite": "error",
    "box-shape": "error",
    "box-dtype": "error",
    "box-not-finite": "error",
    "box-inverted": "error",
    "box-empty": "error",
    "box-outside": "error",
    "box-normalised": "error",
    "count-mismatch": "error",
    "label-dtype": "error",
    "label-range": "error",
    "padding": "error",
    "label-background": "warning",
    "no-boxes": "warning",
    "boxes-lost": "warning",
}


@dataclass(frozen=True)
class Problem:
    """One fault, however many samples have it.

    Attributes:
        code: its most specific kind, such as ``"box-inverted"``.
        severity: ``"error"`` or ``"warning"``.
        message: where it is, what was found, the likely cause and the fix.
        count: how many samples, files or boxes have it.
        examples: in an audit, a few of those by name.
    """

    code: str
    severity: str
    message: str
    count: int = 1
    examples: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"


def problem(code: str, message: str, count: int = 1) -> Problem:
    return Problem(code, SEVERITIES[code], message, count)


def listing(problems: Sequence[Problem]) -> str:
    return "\n".join(str(found).replace("\n", "\n    ") for found in problems)
