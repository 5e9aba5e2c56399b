"""The rules for the boxes and the labels of one sample."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lit_collate.checks.batch_forms.base import SampleView
from lit_collate.checks.expectations import Expectations
from lit_collate.core.box_causes import box_problem, fits_image, normalised_problem
from lit_collate.core.boxes import STATUS_CODES, BoxStatus, classify_boxes, look_normalised
from lit_collate.core.errors import SampleRef
from lit_collate.core.problems import Problem, make_problem
from lit_collate.core.types import BOX_FORMATS
from lit_collate.core.wording import plural

_SLACK = 1.0
"""Pixels by which a box may poke out: annotations that count from 1 do, and harm no model."""


def fitting_formats(samples: Sequence[SampleView]) -> Sequence[str]:
    """The formats that a message may suggest: those that fit the whole batch, if any does."""
    rows = [(sample.box_numbers(), sample.size) for sample in samples if sample.boxes is not None]
    fitting = [
        name
        for name in BOX_FORMATS
        if all(fits_image(boxes, name, size) for boxes, size in rows if boxes is not None)
    ]
    return fitting or BOX_FORMATS


def target_problems(
    sample: SampleView, expected: Expectations, formats: Sequence[str]
) -> Iterator[Problem]:
    given, labels, ref = sample.boxes, sample.labels, sample.ref
    if given is None:
        return
    numbers, boxes = sample.box_numbers(), sample.corners()
    if numbers is None or boxes is None:
        shape = tuple(getattr(given, "shape", ("N", "?")))
        yield make_problem("box-shape", "any", ref, shape=shape)
        return
    if torch.is_tensor(labels) and labels.shape == (len(boxes),):
        labels = labels.cpu()
        points = (numbers[:, :2] == numbers[:, 2:]).all(axis=1)
        padding = points & ((numbers <= 0).all(axis=1) | (labels < 0).numpy())
        if padding.any():
            yield make_problem("padding", "as real", ref, rows=plural(padding.sum(), "padding row"))
        boxes = boxes[~padding]
        yield from _label_problems(labels[torch.from_numpy(~padding)], expected, ref)
    elif torch.is_tensor(labels):
        count, shape = plural(len(boxes), "box"), tuple(labels.shape)
        yield make_problem("count-mismatch", "label shape", ref, boxes=count, shape=shape)
    elif labels is not None:
        yield make_problem("label-dtype", "dtype", ref, dtype=type(labels).__name__)
    is_coarse = given.dtype.itemsize <= (2 if given.is_floating_point() else 1)
    if is_coarse and not sample.box_format.endswith("n"):
        yield make_problem("box-dtype", "coarse", ref, dtype=given.dtype)
        boxes = boxes[~np.isfinite(boxes).all(axis=1)]  # the rest would only show the rounding
    yield from _coordinate_problems(boxes, sample, formats)


def _coordinate_problems(
    boxes: np.ndarray, sample: SampleView, formats: Sequence[str]
) -> Iterator[Problem]:
    given, size, origin = boxes, sample.size, sample.origin
    if origin and origin.ground_truth and origin.geometry:  # a resize would hide boxes in 0..1
        given, size, formats = origin.ground_truth["boxes"], origin.geometry.original, BOX_FORMATS
    if look_normalised(given, size):
        yield normalised_problem(given, size, sample.ref, formats)
        return
    statuses = classify_boxes(boxes, sample.size, _SLACK)
    statuses[statuses == BoxStatus.POKES_OUT] = BoxStatus.OUTSIDE
    for status in STATUS_CODES:
        if (at_fault := statuses == status).any():
            yield box_problem(
                status, boxes, at_fault, sample.size, sample.ref, sample.box_format, formats
            )


def _label_problems(labels: Tensor, expected: Expectations, ref: SampleRef) -> Iterator[Problem]:
    if labels.dtype != torch.int64:
        yield make_problem("label-dtype", "dtype", ref, dtype=labels.dtype)
    if not len(labels):
        return
    low, high, classes = labels.min().item(), labels.max().item(), expected.num_classes
    if low < 0:
        yield make_problem("label-range", "negative", ref, label=low, first=expected.first_label)
    elif classes is not None and high >= classes:
        yield make_problem(
            "label-range", "too high", ref, label=high, classes=classes, needed=high + 1
        )
    if low == 0 and expected.inputs is not None and expected.inputs.has_background:
        cause = "model's" if expected.goes_straight_in else "before a step"
        yield make_problem("label-background", cause, ref)
    elif 0 <= low < expected.first_label:
        yield make_problem("label-background", "any", ref, label=low)
