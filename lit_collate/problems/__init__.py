"""Errors, warnings and their codes. Each code is defined beside the check that finds it."""

from lit_collate.problems.arguments import (
    INVALID_ARGUMENT,
    NEWER_FORMAT,
    check_choice,
    check_count,
    import_extra,
)
from lit_collate.problems.codes import (
    CODES,
    Code,
    Problem,
    Severity,
    code_names,
    error_for,
    list_problems,
)
from lit_collate.problems.errors import BatchError, CodedError, DatasetError, DataWarning
from lit_collate.problems.messages import SOME_SAMPLE, SampleRef, add_to_message, plural, printable

__all__ = [
    "CODES",
    "INVALID_ARGUMENT",
    "NEWER_FORMAT",
    "SOME_SAMPLE",
    "BatchError",
    "Code",
    "CodedError",
    "DataWarning",
    "DatasetError",
    "Problem",
    "SampleRef",
    "Severity",
    "add_to_message",
    "check_choice",
    "check_count",
    "code_names",
    "error_for",
    "import_extra",
    "list_problems",
    "plural",
    "printable",
]
