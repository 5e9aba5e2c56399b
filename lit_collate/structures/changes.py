"""Warning once of what was clipped or left out, and of what looked wrong."""

import uuid
import warnings

from torch.utils.data import get_worker_info

from lit_collate.problems.codes import Problem
from lit_collate.problems.errors import DataWarning
from lit_collate.problems.messages import SOME_SAMPLE
from lit_collate.structures.classes import CLASSES_DIFFER, Classes, first_difference
from lit_collate.structures.record import BatchRecords

CHANGES = {
    "clipped": "Boxes that poke out of their image are clipped to it",
    "empty": "Boxes of zero width or height are dropped",
    "invalid": 'Non-finite, inverted or outside boxes are dropped (on_bad_box="drop")',
    "cut": "Boxes that a crop or an augmentation moves out of the image are dropped",
    "small": "Boxes under min_box_size are dropped",
    "crowd": "Crowd regions are left out of training",
    "none": "Samples that are None are left out (skip_none=True)",
}

_warned: set[tuple[str, str]] = set()
_first_classes: dict[str, Classes] = {}


def new_warning_scope() -> str:
    """A token that a collate or a loader shares with its copies in workers."""
    return uuid.uuid4().hex


def warn_once(records: BatchRecords, scope: str | None) -> None:
    """Warn of each reason for a change and of each kind of problem, once per ``scope``.

    Workers share no memory, so they stay silent, and a batch warns when it arrives. With no scope,
    Python's own rule of showing a warning once applies, which is why the text then holds
    neither a count nor a sample.
    """
    if get_worker_info() is not None:
        return
    for reason in records.unintended_changes:
        _warn(f"{CHANGES[reason]}. Each batch counts them in changes[{reason!r}].", reason, scope)
    for record in records:
        for problem in record.warnings:
            text = str(problem)
            if scope is None and problem.sample is not None:
                text = text.replace(str(problem.sample), str(SOME_SAMPLE), 1)
            _warn(text, f"{problem.code} {problem.cause}", scope)
    _compare_classes(records, scope)


def warn_in_scope(problem: Problem, scope: str | None) -> None:
    _warn(str(problem), f"{problem.code} {problem.cause}", scope)


def _compare_classes(records: BatchRecords, scope: str | None) -> None:
    """Notice samples of two datasets that were joined without matching their classes."""
    in_batch = list(dict.fromkeys(record.classes for record in records if record.classes))
    if not in_batch:
        return
    first = in_batch[0] if scope is None else _first_classes.setdefault(scope, in_batch[0])
    for classes in in_batch:
        if (label := first_difference(first, classes)) is not None:
            one, other = sorted([first[label], classes[label]])
            problem = CLASSES_DIFFER.warning(
                f"The label {label} is {one!r} in some samples and {other!r} in others. Join the "
                "folders with read_dataset([paths]), or pass classes=[...] to the collate, so "
                "that they are matched by name.",
                cause="in a batch",
            )
            _warn(str(problem), problem.code, scope)


def _warn(message: str, kind: str, scope: str | None) -> None:
    if scope is not None:
        if (scope, kind) in _warned:
            return
        _warned.add((scope, kind))
    warnings.warn(message, DataWarning, stacklevel=1)
