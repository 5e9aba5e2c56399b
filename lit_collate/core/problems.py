"""A problem that was found, worded from the table of problems."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from lit_collate.core.errors import BatchError, DataWarning, SampleRef
from lit_collate.core.problem_table import PROBLEMS, Severity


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


def make_problem(
    code: str, cause: str = "any", sample: SampleRef | None = None, **facts: object
) -> Problem:
    """Fill ``facts`` into a row of the table."""
    row = PROBLEMS[code][cause]
    separator = "" if row.message.endswith("\n") else " "
    text = (row.message + separator + row.fix).format(sample=sample, **facts).rstrip()
    return Problem(code, row.severity, text, sample=sample, cause=cause)


def batch_error(
    code: str, cause: str = "any", sample: SampleRef | None = None, **facts: object
) -> BatchError:
    """The error to raise for a row of the table."""
    return BatchError(str(make_problem(code, cause, sample, **facts)), code=code, sample=sample)


def warn_of(problem: Problem) -> None:
    warnings.warn(str(problem), DataWarning, stacklevel=2)


def list_problems(problems: Sequence[Problem]) -> str:
    return "\n".join(str(problem).replace("\n", "\n    ") for problem in problems)


def error_for(problems: Sequence[Problem], message: str) -> BatchError:
    """One error for several problems. It has the code and the sample of the first severe one."""
    first = next((problem for problem in problems if problem.severity == "error"), problems[0])
    return BatchError(message, code=first.code, sample=first.sample)
