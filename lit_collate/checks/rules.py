"""The rules for a batch. Each looks at one sample and yields what is wrong with it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lit_collate.checks.batch_forms import inspect_batch
from lit_collate.checks.batch_forms.base import BatchView, SampleView
from lit_collate.checks.box_counts import BoxCounts
from lit_collate.core.arguments import check_count
from lit_collate.core.box_causes import box_problem, normalised_problem
from lit_collate.core.boxes import STATUS_CODES, BoxStatus, classify_boxes, look_normalised
from lit_collate.core.errors import SampleRef
from lit_collate.core.geometry import Size, SizeLike, as_size
from lit_collate.core.pixels import is_channels_last
from lit_collate.core.problems import Problem, make_problem
from lit_collate.core.wording import plural

_BRIGHTEST_NORMALISED = 20.0
_SLACK = 1.0
"""Pixels by which a box may poke out: annotations that count from 1 do, and harm no model."""


@dataclass(frozen=True)
class Expectations:
    """What is known of the model."""

    num_classes: int | None = None
    size: Size | None = None
    first_label: int = 1
    normalises: bool = False


def check_batch(
    batch: object,
    num_classes: int | None = None,
    size: SizeLike | None = None,
    *,
    first_label: int = 1,
) -> list[Problem]:
    """Everything that is wrong with a batch, one `Problem` per fault. The batch is not changed.

    It takes a `DetectionBatch`, torchvision's ``(images, targets)``, fastai's tuple, or a
    classification batch, to which only the rules for images apply.

    Example:
        >>> target = {"boxes": torch.tensor([[50.0, 40, 20, 10]]), "labels": torch.tensor([1])}
        >>> [found.code for found in check_batch(([torch.zeros(3, 80, 80)], [target]))]
        ['box-inverted']
    """
    check_count("num_classes", num_classes)
    if (view := inspect_batch(batch)) is None:
        return []
    expected = Expectations(num_classes, None if size is None else as_size(size), first_label)
    counts = BoxCounts()
    counts.add(view)
    return find_problems(view, expected) or counts.problems()


def find_problems(batch: BatchView, expected: Expectations) -> list[Problem]:
    """Run the rules on each sample, and report each code once, with its first sample."""
    by_code = {problem.code: [problem] for problem in batch.problems}
    for sample in batch.samples:
        for problem in (
            *sample.problems,
            *_image_problems(sample, expected),
            *_target_problems(sample, expected),
        ):
            by_code.setdefault(problem.code, []).append(problem)
    format_causes = ("other format", "some unit format")
    if any(problem.cause in format_causes for problem in by_code.get("box-inverted", ())):
        by_code.pop("box-empty", None)  # a wrong format makes some boxes look flat, too
    return [_merge(problems, len(batch.samples)) for problems in by_code.values()]


def _merge(problems: list[Problem], batch_size: int) -> Problem:
    first, count = problems[0], len(problems)
    if count == 1:
        return first
    message = f"{first.message}\n{count} of the batch's {batch_size} samples have this."
    return replace(first, message=message, count=count)


def _image_problems(sample: SampleView, expected: Expectations) -> Iterator[Problem]:
    image, shape, ref = sample.image, tuple(sample.image.shape), sample.ref
    if image.ndim != 3 or not image.numel():
        yield make_problem("image-layout", "axes", ref, shape=shape)
        return
    if is_channels_last(shape):
        yield make_problem("image-layout", "channels last", ref, shape=shape)
    if expected.size not in (None, sample.size):
        yield make_problem("image-size", "other", ref, size=sample.size, expected=expected.size)
    if not image.is_floating_point():
        return
    low, high = (float(value) for value in image.aminmax())
    # Without boxes or a detector this may be no photograph, so the range must fit 0..255.
    photograph = expected.normalises or sample.boxes is not None or (low >= 0 and high <= 256)
    if not np.isfinite([low, high]).all():
        yield make_problem("image-not-finite", "any", ref)
    elif photograph and high > _BRIGHTEST_NORMALISED:
        yield make_problem("image-range", "0..255", ref, low=low, high=high)
    elif expected.normalises and (low < -0.2 or high > 1.5):
        yield make_problem("image-range", "normalised", ref, low=low, high=high)


def _target_problems(sample: SampleView, expected: Expectations) -> Iterator[Problem]:
    given, labels, ref = sample.boxes, sample.labels, sample.ref
    if given is None:
        return
    if not torch.is_tensor(given) or given.shape[1:] != (4,):
        shape = tuple(getattr(given, "shape", ("N", "?")))
        yield make_problem("box-shape", "any", ref, shape=shape)
        return
    boxes = given.cpu().double().numpy()
    if not torch.is_tensor(labels):
        yield make_problem("label-dtype", "dtype", ref, dtype=type(labels).__name__)
    elif labels.shape != (len(boxes),):
        count, shape = plural(len(boxes), "box"), tuple(labels.shape)
        yield make_problem("count-mismatch", "label shape", ref, boxes=count, shape=shape)
    else:
        points = (boxes[:, :2] == boxes[:, 2:]).all(axis=1)
        padding = points & ((boxes <= 0).all(axis=1) | (labels < 0).cpu().numpy())
        if padding.any():
            yield make_problem("padding", "as real", ref, rows=plural(padding.sum(), "padding row"))
        boxes = boxes[~padding]
        yield from _label_problems(labels.cpu()[torch.from_numpy(~padding)], expected, ref)
    if given.dtype.itemsize <= (2 if given.is_floating_point() else 1):
        yield make_problem("box-dtype", "coarse", ref, dtype=given.dtype)
    else:
        yield from _coordinate_problems(boxes, sample)


def _coordinate_problems(boxes: np.ndarray, sample: SampleView) -> Iterator[Problem]:
    given, size, origin = boxes, sample.size, sample.origin
    if origin and origin.ground_truth and origin.geometry:  # a resize would hide boxes in 0..1
        given, size = origin.ground_truth["boxes"], origin.geometry.original
    if look_normalised(given, size):
        yield normalised_problem(given, size, sample.ref)
        return
    statuses = classify_boxes(boxes, sample.size, _SLACK)
    statuses[statuses == BoxStatus.POKES_OUT] = BoxStatus.OUTSIDE
    for status in STATUS_CODES:
        if (at_fault := statuses == status).any():
            yield box_problem(status, boxes, at_fault, sample.size, sample.ref)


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
    if 0 <= low < expected.first_label:
        yield make_problem("label-background", "any", ref, label=low)
