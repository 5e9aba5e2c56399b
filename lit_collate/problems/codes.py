"""Problems, and the codes that name their kinds."""

import importlib
import pkgutil
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from lit_collate.problems.errors import BatchError, CodedError, DatasetError, DataWarning
from lit_collate.problems.messages import SampleRef, printable

Severity = Literal["error", "warning"]

CODES: dict[str, "Code"] = {}
"""The codes of the modules that have been imported, by name."""


@dataclass(frozen=True)
class Problem:
    """One fault, however many samples have it.

    Attributes:
        code: its most specific kind, such as ``"box-inverted"``.
        severity: ``"error"`` or ``"warning"``.
        message: where it is, what was found, the likely cause and the fix.
        count: how many samples, files or boxes have it.
        examples: in an audit, a few of those by name.
        sample: the ``position`` and ``id`` of the first sample that has it, or None.
        cause: which of the code's likely causes the message names.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> target = {"boxes": torch.tensor([[8.0, 8, 40, 30]]), "labels": torch.tensor([7])}
        >>> (problem,) = lc.check_batch(([torch.rand(3, 80, 80)], [target]), num_classes=3)
        >>> problem.code, problem.severity, problem.sample.position
        ('label-range', 'error', 0)
    """

    code: str
    severity: Severity
    message: str
    count: int = 1
    examples: tuple[str, ...] = ()
    sample: SampleRef | None = field(default=None, compare=False, repr=False, kw_only=True)
    cause: str | None = field(default=None, compare=False, repr=False, kw_only=True)

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"

    def exception(self, kind: type[Exception] = BatchError) -> Exception:
        """The error to raise for it.

        :meta private:
        """
        if issubclass(kind, CodedError):
            text = printable(str(self)) if issubclass(kind, DatasetError) else str(self)
            return kind(text, code=self.code, sample=self.sample)
        error = kind(str(self))
        vars(error)["code"] = self.code
        return error

    def warn(self) -> None:
        """Give it as a `DataWarning`.

        :meta private:
        """
        warnings.warn(DataWarning(str(self), code=self.code), stacklevel=3)


@dataclass(frozen=True)
class Code:
    """A kind of problem. The page of codes is written from these definitions.

    A check words its own message, which says where, what was found and the fix. The severity
    ``"audit"`` is for what only an audit counts, because correct use has it too.
    """

    name: str
    severity: Literal["error", "warning", "audit", "error or warning", "error or audit"]
    meaning: str
    fix: str
    raises: type[Exception] = BatchError

    def __post_init__(self) -> None:
        if CODES.setdefault(self.name, self) != self:
            raise RuntimeError(f"The code {self.name} is defined twice.")

    def error(
        self, message: str, sample: SampleRef | None = None, cause: str | None = None
    ) -> Problem:
        """An error to report among others."""
        return Problem(self.name, "error", message, sample=sample, cause=cause)

    def warning(
        self, message: str, sample: SampleRef | None = None, cause: str | None = None
    ) -> Problem:
        """A warning to report among others, or to give with `Problem.warn`. Where warnings are
        given only once, each ``cause`` is given once."""
        return Problem(self.name, "warning", message, sample=sample, cause=cause)

    def exception(
        self, message: str, sample: SampleRef | None = None, kind: type[Exception] | None = None
    ) -> Exception:
        """An error to raise. It is of the class ``raises``, unless another ``kind`` is given."""
        return self.error(message, sample).exception(kind or self.raises)

    def warn(self, message: str) -> None:
        self.warning(message).warn()


@cache
def code_names() -> tuple[str, ...]:
    """List the name of every code. They are read from the source, since most modules need torch."""
    definition = re.compile(r'(?:Code|with_own_code)\(\s*"([a-z0-9-]+)"')
    files = Path(__file__).parents[1].rglob("*.py")
    names = {name for file in files for name in definition.findall(file.read_text("utf-8"))}
    return tuple(sorted(names))


def import_all_codes(package: str = "lit_collate") -> dict[str, Code]:
    """Import every module of a package, so that `CODES` is complete. That takes seconds."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    return CODES


def list_problems(problems: Sequence[Problem]) -> str:
    return "\n".join(str(problem).replace("\n", "\n    ") for problem in problems)


def error_for(problems: Sequence[Problem], message: str) -> BatchError:
    """One error for several problems. It has the code and the sample of the first severe one."""
    first = next((problem for problem in problems if problem.severity == "error"), problems[0])
    return BatchError(message, code=first.code, sample=first.sample)
