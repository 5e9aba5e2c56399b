"""Warning once of what looked wrong with a batch's samples."""

import uuid
from dataclasses import replace

from torch.utils.data import get_worker_info

from lit_collate.problems import SOME_SAMPLE, Problem
from lit_collate.structures.record import BatchRecords

_warned: set[tuple[str, str, str | None]] = set()


def new_warning_scope() -> str:
    """A token that a collate or a loader shares with its copies in workers."""
    return uuid.uuid4().hex


def warn_once(records: BatchRecords, scope: str | None) -> None:
    """Warn of each kind of problem once per ``scope``.

    Workers share no memory, so they stay silent, and a batch warns when it arrives. With no scope,
    Python's own rule of showing a warning once applies, which is why the text then names
    no sample.
    """
    if get_worker_info() is not None:
        return
    for record in records:
        for problem in record.warnings:
            if scope is None and problem.sample is not None:
                message = problem.message.replace(str(problem.sample), str(SOME_SAMPLE), 1)
                problem = replace(problem, message=message)
            warn_in_scope(problem, scope)


def warn_in_scope(problem: Problem, scope: str | None) -> None:
    """Warn, unless this scope has had a warning with the same code and cause."""
    if scope is not None:
        if (scope, problem.code, problem.cause) in _warned:
            return
        _warned.add((scope, problem.code, problem.cause))
    problem.warn()
