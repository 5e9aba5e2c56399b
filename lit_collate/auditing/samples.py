"""Auditing a user's own Dataset or DataLoader."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from tqdm.auto import tqdm

from lit_collate.auditing.boxes import note_boxes
from lit_collate.auditing.report import Report
from lit_collate.checks.batch_forms import inspect_batch
from lit_collate.checks.batch_forms.base import BatchView, SampleView
from lit_collate.checks.box_counts import BoxCounts
from lit_collate.checks.loader_errors import find_cause
from lit_collate.checks.rules import Expectations, find_problems
from lit_collate.core.errors import BatchError, SampleRef
from lit_collate.core.geometry import Size
from lit_collate.core.parse import parse_sample
from lit_collate.core.problems import Problem, make_problem
from lit_collate.data.findings import Findings
from lit_collate.loading.class_matching import merge_classes, wrapped_classes
from lit_collate.loading.options import PipelineOptions
from lit_collate.loading.sources import open_source
from lit_collate.loading.streams import is_stream

_MAX_EXAMPLES = 10


class _ProblemCollector:
    """The batch rules over many batches, grouped by code."""

    def __init__(self, canvas: Size | None) -> None:
        self.canvas, self.images = canvas, 0
        self.problems: dict[str, Problem] = {}
        self.findings, self.box_counts, self.labels = Findings(), BoxCounts(), Counter[int]()

    def note(self, found: Problem, where: str = "") -> None:
        example = where + found.message.partition("\n")[0]
        first = self.problems.get(found.code) or replace(
            found, message=where + found.message, count=0
        )
        examples = (*first.examples, example)[:_MAX_EXAMPLES]
        self.problems[found.code] = replace(
            first, count=first.count + found.count, examples=examples
        )

    def add(self, batch: BatchView, where: str = "") -> None:
        self.images += len(batch.samples)
        self.box_counts.add(batch)
        problems = find_problems(batch, Expectations())
        for found in problems:
            self.note(found, where)
        if {"box-shape", "count-mismatch", "label-dtype"} & {found.code for found in problems}:
            return
        for sample in batch.samples:
            if sample.boxes is not None:
                boxes, labels = sample.boxes.cpu().double().numpy(), sample.labels.cpu().numpy()
                self.labels.update(labels.tolist())
                note_boxes(
                    self.findings, f"{where}{sample.ref}", boxes, labels, sample.size, self.canvas
                )

    def report(self, source: Any, classes: Any = None) -> Report:
        names = dict(enumerate(classes or wrapped_classes(source) or ()))
        counts = {str(names.get(label, label)): n for label, n in sorted(self.labels.items())}
        problems = [
            *(self.problems.values() or self.box_counts.problems()),
            *self.findings.problems(),
        ]
        return Report(
            type(source).__name__, self.images, self.box_counts.boxes, {}, counts, problems
        )


def audit_loader(loader: Any, canvas: Size | None) -> Report:
    collector = _ProblemCollector(canvas)
    batches = iter(
        tqdm(_until_error(loader), "Checking batches", total=_length(loader), leave=False)
    )
    for number, batch in enumerate(batches):
        if isinstance(batch, Exception):
            collector.note(_failure(batch, loader), f"batch {number}: ")
        elif (view := inspect_batch(batch)) is not None:
            collector.add(view, f"batch {number}, ")
    return collector.report(loader)


def audit_dataset(dataset: Any, canvas: Size | None) -> Report:
    collector = _ProblemCollector(canvas)
    classes = merge_classes({"the dataset": dataset}, None)
    options = PipelineOptions(classes=classes, classes_are_strict=False)
    source = open_source(dataset, options)
    if is_stream(source):
        raws = _until_error(source)
    else:
        raws = (_fetch(source, i) for i in range(len(source)))
    for position, raw in enumerate(
        tqdm(raws, "Checking samples", total=_length(dataset), leave=False)
    ):
        if isinstance(raw, Exception):
            collector.note(
                make_problem("unreadable-sample", "raises", SampleRef(position), error=raw)
            )
            continue
        try:
            sample = parse_sample(raw, options, position)
        except BatchError as error:
            collector.note(
                Problem(error.code or "unreadable-sample", "error", str(error), sample=error.sample)
            )
            continue
        for warning in sample.origin.warnings:
            collector.note(warning)
        one = SampleView(sample.ref(position), sample.image)
        if sample.origin.labelled:
            one.boxes, one.labels = torch.tensor(sample.boxes), torch.tensor(sample.labels)
        collector.add(BatchView([one], changes=sample.origin.changes))
    return collector.report(dataset, classes)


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


def _until_error(source: Any) -> Iterator[Any]:
    """What a source yields; if it raises, the error comes last."""
    try:
        yield from source
    except Exception as error:
        yield error


def _failure(error: Exception, loader: Any) -> Problem:
    if cause := find_cause(error, [loader]):
        return cause
    # A worker's error has its traceback in front of its text.
    kind = type(error).__name__
    text = str(error).rpartition(f"{kind}: ")[2].strip()
    problem = make_problem("unreadable-sample", "loader raises", kind=kind, text=text)
    if isinstance(error, BatchError) and error.code:
        return replace(problem, code=error.code, sample=error.sample)
    return problem
