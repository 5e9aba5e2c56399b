"""The rules for a batch. Each looks at one sample and yields what is wrong with it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_collate.checks.problems import Problem, problem
from lit_collate.checks.tally import Tally
from lit_collate.checks.view import BatchView, SampleView, view
from lit_collate.core import boxes as box_rules
from lit_collate.core.boxes import Verdict
from lit_collate.core.errors import check_count, plural
from lit_collate.core.geometry import Size, SizeLike, as_size
from lit_collate.core.pixels import is_channels_last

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
    batch: Any,
    num_classes: int | None = None,
    size: SizeLike | None = None,
    *,
    first_label: int = 1,
) -> list[Problem]:
    """Everything that is wrong with a batch, one `Problem` a fault. The batch is not changed.

    It takes a `DetectionBatch`, torchvision's ``(images, targets)``, fastai's tuple, or a
    classification batch, to which only the rules for images apply.

    Example:
        >>> target = {"boxes": torch.tensor([[50.0, 40, 20, 10]]), "labels": torch.tensor([1])}
        >>> [found.code for found in check_batch(([torch.zeros(3, 80, 80)], [target]))]
        ['box-inverted']
    """
    check_count("num_classes", num_classes)
    if (seen := view(batch)) is None:
        return []
    expected = Expectations(num_classes, None if size is None else as_size(size), first_label)
    problems = faults(seen, expected)
    tally = Tally()
    tally.add(seen)
    return problems or tally.problems()


def faults(batch: BatchView, expected: Expectations) -> list[Problem]:
    """Run the rules on each sample, and report each code once, with its first sample."""
    by_code = {found.code: [found] for found in batch.problems}
    for sample in batch.samples:
        own = *sample.problems, *_image_faults(sample, expected), *_target_faults(sample, expected)
        for found in own:
            named = replace(found, message=f"{sample.name} {found.message}")
            by_code.setdefault(found.code, []).append(named)
    if any("box_format" in found.message for found in by_code.get("box-inverted", ())):
        by_code.pop("box-empty", None)  # a wrong format makes some boxes look flat, too
    problems = []
    for first, *others in by_code.values():
        count = len(others) + 1
        more = f"\n{count} of the batch's {len(batch.samples)} samples have this." if others else ""
        problems.append(replace(first, message=first.message + more, count=count))
    return problems


def _image_faults(sample: SampleView, expected: Expectations) -> Iterator[Problem]:
    image, shape = sample.image, tuple(sample.image.shape)
    if image.ndim != 3 or not image.numel():
        yield problem("image-layout", "axes", shape=shape)
        return
    if is_channels_last(shape):
        yield problem("image-layout", "channels last", shape=shape)
    if expected.size not in (None, sample.size):
        yield problem("image-size", "other", size=sample.size, expected=expected.size)
    if not image.is_floating_point():
        return
    low, high = (float(value) for value in image.aminmax())
    # Without boxes or a detector this may be no photograph, so the range must fit 0..255.
    photograph = expected.normalises or sample.boxes is not None or (low >= 0 and high <= 256)
    if not np.isfinite([low, high]).all():
        yield problem("image-not-finite")
    elif photograph and high > _BRIGHTEST_NORMALISED:
        yield problem("image-range", "0..255", low=low, high=high)
    elif expected.normalises and (low < -0.2 or high > 1.5):
        yield problem("image-range", "normalised", low=low, high=high)


def _target_faults(sample: SampleView, expected: Expectations) -> Iterator[Problem]:
    given, labels = sample.boxes, sample.labels
    if given is None:
        return
    if not torch.is_tensor(given) or given.shape[1:] != (4,):
        yield problem("box-shape", shape=tuple(getattr(given, "shape", ("N", "?"))))
        return
    boxes = given.cpu().double().numpy()
    if not torch.is_tensor(labels):
        yield problem("label-dtype", "dtype", dtype=type(labels).__name__)
    elif labels.shape != (len(boxes),):
        count = plural(len(boxes), "box")
        yield problem("count-mismatch", "labels", boxes=count, shape=tuple(labels.shape))
    else:
        points = (boxes[:, :2] == boxes[:, 2:]).all(axis=1)
        filler = points & ((boxes <= 0).all(axis=1) | (labels < 0).cpu().numpy())
        if filler.any():
            yield problem("padding", "as real", rows=plural(filler.sum(), "padding row"))
        boxes = boxes[~filler]
        yield from _label_faults(labels.cpu()[torch.from_numpy(~filler)], expected)
    if given.dtype.itemsize <= (2 if given.is_floating_point() else 1):
        yield problem("box-dtype", "coarse", dtype=given.dtype)
    else:
        yield from _coordinate_faults(boxes, sample)


def _coordinate_faults(boxes: np.ndarray, sample: SampleView) -> Iterator[Problem]:
    given, size = sample.unresized or (boxes, sample.size)
    if box_rules.look_normalised(given, size):
        fix = box_rules.likely_cause(Verdict.OUTSIDE, given, size)
        box = given[0].astype(float).round(3).tolist()
        yield problem("box-normalised", box=box, size=size, fix=fix)
        return
    verdicts = box_rules.judge(boxes, sample.size, _SLACK)
    verdicts[verdicts == Verdict.POKES_OUT] = Verdict.OUTSIDE
    for verdict, code in box_rules.CODES.items():
        if (at_fault := verdicts == verdict).any():
            yield problem(code, text=box_rules.describe(verdict, boxes, at_fault, sample.size))


def _label_faults(labels: Tensor, expected: Expectations) -> Iterator[Problem]:
    if labels.dtype != torch.int64:
        yield problem("label-dtype", "dtype", dtype=labels.dtype)
    if not len(labels):
        return
    low, high, classes = labels.min().item(), labels.max().item(), expected.num_classes
    if low < 0:
        yield problem("label-range", "negative", label=low, first=expected.first_label)
    elif classes is not None and high >= classes:
        yield problem("label-range", "too high", label=high, classes=classes, needed=high + 1)
    if 0 <= low < expected.first_label:
        yield problem("label-background", label=low)
