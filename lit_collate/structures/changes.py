"""Warning once of what was clipped or left out, and of what looked wrong."""

import uuid
from dataclasses import replace

from torch.utils.data import get_worker_info

from lit_collate.problems import SOME_SAMPLE, Code, Problem
from lit_collate.structures.box_problems import BOX_CLIPPED, BOX_EMPTY
from lit_collate.structures.classes import CLASSES_DIFFER, Classes, first_difference
from lit_collate.structures.record import BatchRecords

BOXES_DROPPED = Code(
    "boxes-dropped",
    "warning",
    meaning="The loader drops some boxes, or samples that are None, for the reason that it gives.",
    fix="Nothing, if that is what you want. `batch.changes` has the counts.",
)
_CHANGES = {
    "clipped": (BOX_CLIPPED, "Boxes that exceed their image are clipped to it"),
    "empty": (BOX_EMPTY, "Boxes of zero width or height are dropped"),
    "invalid": (BOXES_DROPPED, 'Invalid boxes are dropped (on_bad_box="drop")'),
    "cut": (BOXES_DROPPED, "Boxes that a crop or a transform moves out of the image are dropped"),
    "small": (BOXES_DROPPED, "Boxes under min_box_size are dropped"),
    "crowd": (BOXES_DROPPED, "Crowd regions are left out of training"),
    "none": (BOXES_DROPPED, "Samples that are None are left out (skip_none=True)"),
}
_warned: set[tuple[str, str, str | None]] = set()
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
        code, change = _CHANGES[reason]
        message = f"{change}. Each batch counts them in changes[{reason!r}]."
        warn_in_scope(code.warning(message, cause=reason), scope)
    for record in records:
        for problem in record.warnings:
            if scope is None and problem.sample is not None:
                message = problem.message.replace(str(problem.sample), str(SOME_SAMPLE), 1)
                problem = replace(problem, message=message)
            warn_in_scope(problem, scope)
    _compare_classes(records, scope)


def warn_in_scope(problem: Problem, scope: str | None) -> None:
    """Warn, unless this scope has had a warning with the same code and cause."""
    if scope is not None:
        if (scope, problem.code, problem.cause) in _warned:
            return
        _warned.add((scope, problem.code, problem.cause))
    problem.warn()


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
            warn_in_scope(problem, scope)
