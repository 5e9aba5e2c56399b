"""Auditing a user's own Dataset or DataLoader."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from lit_collate.auditing.boxes import as_problems, note_boxes
from lit_collate.auditing.report import Report
from lit_collate.checks.failures import explain
from lit_collate.checks.problems import Problem
from lit_collate.checks.rules import Expectations, faults
from lit_collate.checks.tally import Tally
from lit_collate.checks.view import BatchView, SampleView, view
from lit_collate.core.errors import BatchError
from lit_collate.core.forms import as_sample
from lit_collate.core.geometry import Size
from lit_collate.core.sample import sample_name
from lit_collate.data.findings import Findings

_MOST_EXAMPLES = 10


class _Survey:
    """The batch rules over many batches, grouped by code."""

    def __init__(self, canvas: Size | None) -> None:
        self.canvas, self.images = canvas, 0
        self.problems: dict[str, Problem] = {}
        self.findings, self.tally, self.labels = Findings(), Tally(), Counter[int]()

    def note(self, found: Problem, where: str = "") -> None:
        example = where + found.message.partition("\n")[0]
        first = self.problems.get(found.code) or replace(
            found, message=where + found.message, count=0
        )
        examples = (*first.examples, example)[:_MOST_EXAMPLES]
        self.problems[found.code] = replace(
            first, count=first.count + found.count, examples=examples
        )

    def add(self, batch: BatchView, where: str = "") -> None:
        self.images += len(batch.samples)
        self.tally.add(batch)
        problems = faults(batch, Expectations())
        for found in problems:
            self.note(found, where)
        if {"box-shape", "count-mismatch", "label-dtype"} & {found.code for found in problems}:
            return
        for sample in batch.samples:
            if sample.boxes is not None:
                boxes, labels = sample.boxes.cpu().double().numpy(), sample.labels.cpu().numpy()
                self.labels.update(labels.tolist())
                note_boxes(
                    self.findings, where + sample.name, boxes, labels, sample.size, self.canvas
                )

    def report(self, source: Any) -> Report:
        names = dict(enumerate(getattr(getattr(source, "dataset", source), "classes", None) or ()))
        counts = {str(names.get(label, label)): n for label, n in sorted(self.labels.items())}
        problems = [*(self.problems.values() or self.tally.problems()), *as_problems(self.findings)]
        return Report(type(source).__name__, self.images, self.tally.boxes, {}, counts, problems)


def audit_loader(loader: Any, canvas: Size | None) -> Report:
    survey = _Survey(canvas)
    batches = iter(tqdm(_guarded(loader), "Checking batches", total=_length(loader), leave=False))
    for number, batch in enumerate(batches):
        if isinstance(batch, Exception):
            survey.note(_failure(batch, loader), f"batch {number}: ")
        elif (seen := view(batch)) is not None:
            survey.add(seen, f"batch {number}, ")
    return survey.report(loader)


def audit_dataset(dataset: Any, canvas: Size | None) -> Report:
    survey = _Survey(canvas)
    indexed = not isinstance(dataset, IterableDataset) and hasattr(dataset, "__getitem__")
    raws = (_fetch(dataset, i) for i in range(len(dataset))) if indexed else _guarded(dataset)
    for position, raw in enumerate(
        tqdm(raws, "Checking samples", total=_length(dataset), leave=False)
    ):
        if isinstance(raw, Exception):
            survey.note(Problem("unreadable-sample", "error", f"sample {position} raises {raw!r}."))
            continue
        try:
            sample = as_sample(raw, position=position)
        except BatchError as error:
            survey.note(Problem(error.code or "unreadable-sample", "error", str(error)))
            continue
        one = SampleView(sample_name(position, sample.id), sample.image)
        if sample.labelled:
            one.boxes, one.labels = torch.tensor(sample.boxes), torch.tensor(sample.labels)
        survey.add(BatchView([one], changes=sample.changes))
    return survey.report(dataset)


def _length(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:
        return None


def _fetch(dataset: Any, i: int) -> Any:
    try:
        return dataset[i]
    except Exception as error:
        return error


def _guarded(source: Any) -> Iterator[Any]:
    """What a source yields; if it raises, the error comes last."""
    try:
        yield from source
    except Exception as error:
        yield error


def _failure(error: Exception, loader: Any) -> Problem:
    if cause := explain(error, [loader]):
        code, _, message = cause.removeprefix("[").partition("] ")
        return Problem(code, "error", message)
    # A worker's error arrives as text, with its traceback in front.
    message = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
    own_code = error.code if isinstance(error, BatchError) else None
    return Problem(own_code or "unreadable-sample", "error", f"{type(error).__name__}: {message}")
