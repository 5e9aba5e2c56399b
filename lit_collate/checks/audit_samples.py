"""Auditing a user's own Dataset or DataLoader."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lit_collate.checks.audit_files import note_boxes, note_needed_tiles
from lit_collate.checks.dataset_checks import declared_classes, name_problems
from lit_collate.checks.expectations import Expectations
from lit_collate.checks.loader_errors import find_cause
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.probe import BOXES_LEFT_BEHIND, probe
from lit_collate.checks.reloading import Reloader, make_reloader, run_forked_if_possible
from lit_collate.checks.report import Report
from lit_collate.checks.rules import BatchCounts, find_problems, has_error
from lit_collate.checks.sample_illustrations import SampleIllustrations, boxes_at_fault
from lit_collate.inputs.batch_forms import inspect_batch
from lit_collate.inputs.batch_view import NOT_CHECKED, BatchView, SampleView
from lit_collate.inputs.class_matching import listed_classes, match_classes
from lit_collate.inputs.datasets import is_stream
from lit_collate.inputs.labels import SeenLabels
from lit_collate.inputs.parse import parse_sample
from lit_collate.inputs.unread import unread_boxes_problem
from lit_collate.io.index.findings import IGNORED_REGIONS, BoxExample, Findings
from lit_collate.io.parallel import progress_bar
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.loading.sources import open_source
from lit_collate.problems import BatchError, Code, DatasetError, Problem, SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE, as_array
from lit_collate.structures.box_problems import BOX_CLIPPED, BOX_EMPTY
from lit_collate.structures.boxes import box_areas, from_xyxy
from lit_collate.structures.classes import CLASSES_DIFFER
from lit_collate.structures.geometry import Size
from lit_collate.structures.tiling import choose_side
from lit_collate.viz.distributions import Distributions
from lit_collate.viz.illustrations import ShownBox

BOXES_DROPPED = Code(
    "boxes-dropped",
    "audit",
    meaning="The loader drops some boxes, or samples that are None, for the reason that it gives.",
    fix="Nothing, if that is what you want. `batch.changes` has the counts.",
)
_CHANGES = {
    "clipped": (BOX_CLIPPED, "Boxes clipped to their image"),
    "empty": (BOX_EMPTY, "Boxes dropped for zero width or height"),
}

_MAX_EXAMPLES = 10
_PROBE_SECONDS = 10.0


class _ProblemCollector:
    """Runs the rules over many batches, and groups what they find by code."""

    def __init__(self, options: CheckOptions, tile_side: int | None = None) -> None:
        self.options, self.tile_side = options, tile_side
        self.problems: dict[str, Problem] = {}
        self.findings, self.counts, self.labels = Findings(), BatchCounts(), Counter[int]()
        self.illustrations = SampleIllustrations()
        self.boxes = array("d")
        """For each box, its corners and the size of its image."""
        self.region_rows = 0

    def note(self, found: Problem, where: str = "") -> None:
        """Count a problem. The first of each code gives the message."""
        first = self.problems.get(found.code)
        first = first or replace(found, message=where + found.message, count=0)
        examples = (*first.examples, _example(found, where))[:_MAX_EXAMPLES]
        count = first.count + found.count
        self.problems[found.code] = replace(first, count=count, examples=examples)

    def note_unreadable(self, problem: Problem) -> None:
        self.counts.images += 1
        self.note(problem)

    def note_if_empty(self, cause: str) -> None:
        if not self.counts.images and not self.problems:
            self.note(NOT_CHECKED.warning(f"{cause}, so nothing was checked."))

    def add(self, batch: BatchView, where: str = "") -> None:
        self.counts.add(batch)
        problems = find_problems(batch, Expectations(first_label=self.options.first_label))
        for found in problems:
            self.note(found, where)
            if sample := next((one for one in batch.samples if one.ref == found.sample), None):
                marked = boxes_at_fault(found, sample, self.options.first_label)
                self.illustrations.add(found.code, _example(found, where), sample, marked)
        if {"box-shape", "count-mismatch", "label-dtype"} & {found.code for found in problems}:
            return
        for sample in batch.samples:
            if (boxes := sample.corners()) is None:
                continue
            if sample.labels is None:
                labels = np.zeros(len(boxes), np.int64)
            else:
                labels = sample.labels.cpu().numpy()
            is_object = ~self._note_ignored_regions(sample, boxes, labels, where)
            if sample.labels is not None:
                self.labels.update(labels[is_object].tolist())
            self._add_boxes(sample, boxes[is_object], labels[is_object], where)

    def _note_ignored_regions(
        self, sample: SampleView, boxes: np.ndarray, labels: np.ndarray, where: str
    ) -> np.ndarray:
        """Count each region once, and mark its rows: it is one crowd box under several classes."""
        is_region = np.zeros(len(boxes), bool)
        is_crowd = as_array(sample.fields.get("iscrowd")) != 0
        if is_crowd.shape != is_region.shape:
            return is_region
        for box in np.unique(boxes[is_crowd], axis=0):
            copies = is_crowd & (boxes == box).all(axis=1)
            if len(set(labels[copies].tolist())) > 1:
                is_region |= copies
                self.findings.add(IGNORED_REGIONS, BoxExample.of(f"{where}{sample.ref}", box))
        self.region_rows += int(is_region.sum())
        return is_region

    def _add_boxes(
        self, sample: SampleView, boxes: np.ndarray, labels: np.ndarray, where: str
    ) -> None:
        for box in boxes.tolist():
            self.boxes.extend((*box, *sample.size))
        found = Findings()
        name = f"{where}{sample.ref}"
        note_boxes(found, name, boxes, labels, sample.size, self.options.size, self.tile_side)
        for finding, group in found.items():
            self.findings.add_many(finding, group.images, group.examples)
            marked = [ShownBox(text.box) for text in group.examples if isinstance(text, BoxExample)]
            self.illustrations.add(finding.code.name, group.examples[0], sample, marked)

    def probe(self, reloader: Reloader | None, loader: object = None) -> None:
        if reloader is None or BOXES_LEFT_BEHIND.name in self.options.ignore:
            return
        reloader.allow(_PROBE_SECONDS)
        result = run_forked_if_possible(partial(probe, reloader), loader)
        for problem in result.problems if result else ():
            self.note(problem)

    def report(self, source: object, classes: Sequence[str] | None = None) -> Report:
        names = dict(enumerate(classes or listed_classes(source) or ()))
        counts = {str(names.get(label, label)): n for label, n in sorted(self.labels.items())}
        for reason, count in self.counts.changes.items():
            code, text = _CHANGES.get(reason, (BOXES_DROPPED, f"Dropped as {reason!r}"))
            self.note(replace(code.warning(f"{text}: {count:,}."), count=count))
        problems = list(self.problems.values())
        if not has_error(problems):
            problems += self.counts.problems()
        boxes, sizes = np.hsplit(np.reshape(self.boxes, (-1, 6)), [4])
        if (canvas := self.options.size) is not None and self.tile_side is None:
            note_needed_tiles(
                self.findings, type(source).__name__, _needed_side(boxes, sizes, canvas)
            )
        problems += self.findings.problems()
        return Report(
            type(source).__name__,
            self.counts.images,
            self.counts.boxes - self.region_rows,
            class_counts=counts,
            problems=problems,
            illustrations={one.message: self.illustrations.get(one.code, []) for one in problems},
            distributions=Distributions.of_boxes(boxes, sizes, canvas, self.tile_side),
            tile_side=self.tile_side,
        )


def _needed_side(boxes: np.ndarray, sizes: np.ndarray, canvas: Size) -> int | None:
    """Choose the tiles' side by the valid boxes. ``sizes`` has the size of each box's image."""
    valid = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return choose_side(np.sqrt(box_areas(boxes[valid])), sizes[valid], canvas)


def _example(problem: Problem, where: str) -> str:
    return where + problem.message.partition("\n")[0]


def audit_loader(loader: Any, options: CheckOptions) -> Report:
    collector = _ProblemCollector(options)
    for number, batch in enumerate(
        _with_progress(_until_error(loader), "Checking batches", loader)
    ):
        if isinstance(batch, Exception):
            collector.note(find_cause(batch, [loader]) or _as_problem(batch), f"batch {number}: ")
        else:
            collector.add(inspect_batch(batch, options.box_format), f"batch {number}, ")
    collector.probe(make_reloader(loader, options.box_format), loader)
    collector.note_if_empty("the loader gives no batch")
    for problem in name_problems(declared_classes(loader, "the dataset"), options.first_label):
        collector.note(problem)
    return collector.report(loader)


def audit_dataset(
    dataset: Any, checks: CheckOptions, tile_side: int | None, parse_options: Mapping[str, Any]
) -> Report:
    collector = _ProblemCollector(checks, tile_side)
    options = PipelineOptions(box_format=checks.box_format, seen=SeenLabels(), **parse_options)
    try:
        splits = {"the dataset": dataset}
        match = match_classes(splits, options.keys, options.class_map, options.rename)
        options = replace(options, class_map=match.classes)
        source = open_source(dataset, options, match=match)
    except (BatchError, DatasetError) as error:
        collector.note(Problem(error.code or CLASSES_DIFFER.name, "error", error.reason))
        return collector.report(dataset)
    if is_stream(source):
        raws = _until_error(source)
    else:
        raws = (_fetch(source, i) for i in range(len(source)))
    for position, raw in enumerate(_with_progress(raws, "Checking samples", dataset)):
        if isinstance(raw, Exception):
            ref = SampleRef(position)
            collector.note_unreadable(UNREADABLE_SAMPLE.error(f"{ref} raises {raw!r}.", ref))
        elif raw is not None or not options.skip_none:
            try:
                collector.add(_view(raw, options, position))
            except BatchError as error:
                code = error.code or UNREADABLE_SAMPLE.name
                collector.note_unreadable(Problem(code, "error", error.reason, sample=error.sample))
    if not is_stream(source):
        collector.probe(Reloader(lambda i: _view(source[i], options, i), len(source)))
    collector.note_if_empty("the dataset gives no sample")
    return collector.report(dataset, options.classes)


def _view(raw: object, options: PipelineOptions, position: int) -> BatchView:
    """Read a sample as a batch of one. A Hugging Face processor's sample is in a batch's form."""
    try:
        sample = parse_sample(raw, options, position)
    except BatchError as error:
        view = inspect_batch([raw], options.box_format)
        if error.code != UNREADABLE_SAMPLE.name or view.first_label is None:
            raise
        view.samples[0].ref = SampleRef(position, view.samples[0].ref.id)
        return view
    one = SampleView(sample.ref(position), sample.image)
    if sample.record.labelled:
        # As they were given, so that a message can say which other format fits them.
        numbers = from_xyxy(sample.boxes.astype(np.float64), sample.box_format, sample.size)
        one.boxes, one.labels = torch.tensor(numbers), torch.tensor(sample.labels)
        one.box_format, one.fields = sample.box_format, sample.fields
    problems = [
        *sample.record.warnings,
        unread_boxes_problem(sample, position, bool(options.classes)),
    ]
    return BatchView([one], list(filter(None, problems)), sample.record.changes)


def _with_progress(items: Iterable[object], title: str, source: Any) -> Iterable[object]:
    try:
        total = len(source)
    except TypeError:
        total = None
    return progress_bar(title, items, total=total, unit="it")


def _fetch(dataset: Any, i: int) -> object:
    try:
        return dataset[i]
    except Exception as error:
        return error


def _until_error(source: Iterable[object]) -> Iterator[object]:
    """What a source yields; if it raises, the error comes last."""
    try:
        yield from source
    except Exception as error:
        yield error


def _as_problem(error: Exception) -> Problem:
    # A worker's error has its traceback in front of its text.
    kind = type(error).__name__
    text = str(error).rpartition(f"{kind}: ")[2].strip()
    problem = UNREADABLE_SAMPLE.error(f"{kind}: {text}")
    if isinstance(error, BatchError) and error.code:
        return replace(problem, code=error.code, sample=error.sample)
    return problem
