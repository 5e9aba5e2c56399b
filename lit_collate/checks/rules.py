"""The rules for a batch. Each looks at one sample and yields a code and what it found."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_collate.checks.problems import Problem, problem
from lit_collate.checks.view import BatchView, SampleView, view
from lit_collate.core import boxes as box_rules
from lit_collate.core.boxes import Verdict
from lit_collate.core.errors import check_count, plural
from lit_collate.core.geometry import Size, SizeLike, as_size
from lit_collate.core.pixels import is_channels_last

Faults = Iterator[tuple[str, str]]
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
    found: dict[str, list[str]] = {}
    normalised = _all_normalised(batch)
    for sample in batch.samples:
        for code, text in (
            *_image_faults(sample, expected),
            *_target_faults(sample, expected, normalised, batch.padded),
        ):
            found.setdefault(code, []).append(f"{sample.name} {text}")
    if "box-inverted" in found and any("box_format" in text for text in found["box-inverted"]):
        found.pop("box-empty", None)  # a wrong format makes some boxes look flat, too
    problems = list(batch.problems)
    for code, texts in found.items():
        others = f"\n{len(texts)} of the batch's {len(batch.samples)} samples have this." * (
            len(texts) > 1
        )
        problems.append(problem(code, texts[0] + others, len(texts)))
    return problems


def _image_faults(sample: SampleView, expected: Expectations) -> Faults:
    image, shape = sample.image, tuple(sample.image.shape)
    if image.ndim != 3 or not image.numel():
        yield "image-layout", f"has an image of shape {shape}. Give each as (C, H, W)."
        return
    if is_channels_last(shape):
        yield (
            "image-layout",
            f"has an image of shape {shape}, with its channels last. Use image.permute(2, 0, 1), or v2.ToImage().",
        )
    if expected.size not in (None, sample.size):
        yield (
            "image-size",
            f"has an image of {sample.size}, not {expected.size}. Resize(n) scales only the shorter side: use SquareResize({expected.size}).",
        )
    if not image.is_floating_point():
        return
    low, high = (float(value) for value in image.aminmax())
    span = f"has float pixels from {low:.3g} to {high:.3g}"
    if not np.isfinite([low, high]).all():
        yield (
            "image-not-finite",
            "has NaN or infinite pixels. Look for a division by zero, such as a std of 0.",
        )
    elif high > 20 and (
        expected.normalises or sample.boxes is not None or (low > -3 and high < 1200)
    ):
        yield (
            "image-range",
            f"{span}: they look like 0..255. Divide by 255, or use v2.ToDtype(torch.float32, scale=True).",
        )
    elif expected.normalises and (low < -0.2 or high > 1.5):
        yield (
            "image-range",
            f"{span}: they look normalised, and the model normalises them again. Remove Normalize; this model takes 0..1.",
        )


def _readable(boxes: Any) -> np.ndarray | None:
    if isinstance(boxes, Tensor) and boxes.shape[1:] == (4,):
        return boxes.cpu().double().numpy()
    return None


def _all_normalised(batch: BatchView) -> bool:
    """One speck in a corner is no evidence; every box of a batch in the first pixel is."""
    given = [
        s.unresized or (_readable(s.boxes), s.size) for s in batch.samples if s.boxes is not None
    ]
    verdicts = [
        box_rules.look_normalised(boxes, size)
        for boxes, size in given
        if boxes is not None and len(boxes) and boxes.any()
    ]
    return bool(verdicts) and all(verdicts)


def _target_faults(
    sample: SampleView, expected: Expectations, normalised: bool, padded: bool
) -> Faults:
    if sample.boxes is None:
        return
    boxes, labels = _readable(sample.boxes), sample.labels
    if boxes is None:
        shape = tuple(sample.boxes.shape) if torch.is_tensor(sample.boxes) else "that is ragged"
        yield (
            "box-shape",
            f"has boxes of shape {shape}. Give (N, 4), and (0, 4) for none: boxes.reshape(-1, 4).",
        )
        return
    if not torch.is_tensor(labels):
        yield (
            "label-dtype",
            f"has labels that are not numbers: {str(labels)[:60]}. Give int64 class numbers.",
        )
        return
    if labels.shape != (len(boxes),):
        yield (
            "count-mismatch",
            f"has {plural(len(boxes), 'box')} and labels of shape {tuple(labels.shape)}. Filter both with the same mask.",
        )
        labels = None
    elif not padded:
        filler = ((boxes == 0).all(axis=1) | (boxes == -1).all(axis=1)) | (
            (boxes[:, :2] == boxes[:, 2:]).all(axis=1) & (labels < 0).cpu().numpy()
        )
        if filler.any():
            yield (
                "padding",
                f"has {plural(filler.sum(), 'padding row')} among its boxes, which the model would take for real. Remove them with the mask, or call batch.to_torchvision(); no boxes is shape (0, 4).",
            )
            boxes, labels = boxes[~filler], labels.cpu()[torch.from_numpy(~filler)]
    if sample.boxes.dtype.itemsize == 1 or (
        sample.boxes.is_floating_point() and sample.boxes.dtype.itemsize == 2
    ):
        yield (
            "box-dtype",
            f"has {sample.boxes.dtype} boxes, too coarse for pixel coordinates. Half precision casts every float in a tuple or dict: keep boxes in float32, with a DetectionBatch or with mixed precision.",
        )
    elif len(boxes):
        yield from _coordinate_faults(boxes, sample, normalised)
    if labels is not None:
        yield from _label_faults(labels, expected)


def _coordinate_faults(boxes: np.ndarray, sample: SampleView, normalised: bool) -> Faults:
    if normalised:
        given, size = sample.unresized or (boxes, sample.size)
        example = given[0].astype(float).round(3).tolist()
        cause = box_rules.likely_cause(Verdict.OUTSIDE, given, size)
        yield (
            "box-normalised",
            f"has boxes that look normalised, e.g. {example} in an image {size[1]} wide and {size[0]} high.\n{cause}",
        )
        return
    verdicts = box_rules.judge(boxes, sample.size, _SLACK)
    verdicts[verdicts == Verdict.POKES_OUT] = Verdict.OUTSIDE
    for verdict, code in box_rules.CODES.items():
        if (at_fault := verdicts == verdict).any():
            yield code, box_rules.describe(verdict, boxes, at_fault, sample.size)


def _label_faults(labels: Tensor, expected: Expectations) -> Faults:
    if labels.dtype != torch.int64:
        why = "An empty list becomes float32. " * (not len(labels))
        yield (
            "label-dtype",
            f"has {labels.dtype} labels. {why}Use torch.as_tensor(labels, dtype=torch.int64).",
        )
    if not len(labels):
        return
    low, high = labels.min().item(), labels.max().item()
    if low < 0:
        yield (
            "label-range",
            f"has a real box with the label {low}. Labels start at {expected.first_label}.",
        )
    elif expected.num_classes is not None and high >= expected.num_classes:
        yield (
            "label-range",
            f"has the label {high}, and the model has {expected.num_classes} classes, 0 to {expected.num_classes - 1}. num_classes counts the background: use at least {high + 1}, or renumber ids that have gaps.",
        )
    if 0 <= low < expected.first_label:
        yield (
            "label-background",
            f"has a real box with the label {low}, which torchvision's detectors treat as background. Add 1 to the labels, or pass first_label=0 if yours start there.",
        )


@dataclass
class Tally:
    """Boxes over several batches, for the rules that one sample cannot decide."""

    images: int = 0
    boxes: int = 0
    lost: int = 0
    clipped: int = 0

    def add(self, batch: BatchView) -> None:
        labelled = [sample for sample in batch.samples if sample.boxes is not None]
        self.images += len(labelled)
        self.boxes += sum(
            len(sample.boxes)
            for sample in labelled
            if hasattr(sample.boxes, "__len__") and getattr(sample.boxes, "ndim", 1)
        )
        self.lost += sum(n for kind, n in batch.changes.items() if kind not in ("clipped", "crowd"))
        self.clipped += batch.changes.get("clipped", 0)

    def problems(self) -> list[Problem]:
        total = self.boxes + self.lost
        if self.lost >= 3 and self.lost * 2 >= total:
            return [
                problem(
                    "boxes-lost",
                    f'{self.lost} of {total} boxes were removed on the way to the batch; batch.changes says why. Crop less, or use mode="letterbox".',
                )
            ]
        if self.clipped >= 3 and self.clipped * 2 > total:
            return [
                problem(
                    "boxes-lost",
                    f"{self.clipped} of {total} boxes poked out of their image and were clipped. Most likely the image was resized without its boxes: use SquareResize.",
                )
            ]
        if self.images and not self.boxes:
            return [
                problem(
                    "no-boxes",
                    f'no box in any of the {plural(self.images, "image")} checked. Unless they are all background, check that the annotations are found and returned under "boxes".',
                )
            ]
        return []
