"""The rules for one sample of a batch: its image, its boxes and its labels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lit_collate.checks.expectations import Expectations
from lit_collate.inputs.annotations import BOX_SHAPE, LABEL_DTYPE
from lit_collate.inputs.batch_view import IMAGE_SIZE, PADDING, SampleView
from lit_collate.problems import Code, Problem, SampleRef, plural
from lit_collate.structures.box_problems import (
    STATUS_CODES,
    box_problem,
    fits_image,
    normalised_problem,
)
from lit_collate.structures.boxes import BoxStatus, classify_boxes, look_normalised
from lit_collate.structures.canvases import rect_canvases
from lit_collate.structures.classes import LABEL_BACKGROUND, LABEL_RANGE
from lit_collate.structures.geometry import Size
from lit_collate.structures.normalisation import BRIGHTEST_NORMALISED, IMAGE_RANGE, is_normalised
from lit_collate.structures.pixels import IMAGE_LAYOUT, is_channels_last
from lit_collate.structures.sample import COUNT_MISMATCH
from lit_collate.structures.types import BOX_FORMATS

IMAGE_NOT_FINITE = Code(
    "image-not-finite",
    "error",
    meaning="A pixel is NaN or infinite.",
    fix="Look for a division by zero, such as a std of 0.",
)

BOX_DTYPE = Code(
    "box-dtype",
    "error",
    meaning="Boxes have only 8 or 16 bits, or are not a tensor where the model needs one.",
    fix="Give boxes as float32 tensors. Use mixed precision rather than true half precision.",
)

UNLESS_CONVERTED = "unless converted"
"""The cause of an error that holds only if the user's step passes the batch on as it is."""

_SLACK = 1.0
"""Pixels by which a box may exceed its image, as annotations that count from 1 do."""


def image_problems(sample: SampleView, expected: Expectations) -> Iterator[Problem]:
    image, shape, ref = sample.image, tuple(sample.image.shape), sample.ref
    if image.ndim != 3 or not image.numel():
        yield IMAGE_LAYOUT.error(
            f"{ref} has an image of shape {shape}. Give each as (C, H, W).", ref
        )
        return
    if is_channels_last(shape):
        yield IMAGE_LAYOUT.error(
            f"{ref} has an image of shape {shape}, with its channels last. Use "
            "image.permute(2, 0, 1), or v2.ToImage().",
            ref,
        )
    if expected.size and sample.size not in (
        rect_canvases(expected.size) if sample.is_rect else [expected.size]
    ):
        yield IMAGE_SIZE.error(
            f"{ref} has an image of {sample.size}, not {expected.size}. Resize(n) scales only the "
            f"shorter side: use SquareResize({expected.size}).",
            ref,
        )
    if not image.is_floating_point():
        return
    low, high = (float(value) for value in image.aminmax())
    # Without boxes or a detector this may be other data, such as depths, unless it fits 0..255.
    is_image = expected.normalises or sample.boxes is not None or (low >= 0 and high <= 256)
    if not (math.isfinite(low) and math.isfinite(high)):
        yield IMAGE_NOT_FINITE.error(
            f"{ref} has NaN or infinite pixels. Look for a division by zero, such as a std of 0.",
            ref,
        )
    elif expected.inputs is not None and not expected.inputs.takes_unit_range:
        return
    elif is_image and high > BRIGHTEST_NORMALISED:
        yield IMAGE_RANGE.error(
            f"{ref} has float pixels from {low:.3g} to {high:.3g}: they look like 0..255. Divide "
            "by 255, or use v2.ToDtype(torch.float32, scale=True).",
            ref,
        )
    elif expected.normalises and is_normalised(image):
        yield IMAGE_RANGE.error(
            f"{ref} has float pixels from {low:.3g} to {high:.3g}: they look normalised, and the "
            "model normalises them again. Remove Normalize; this model takes 0..1.",
            ref,
        )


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
        yield BOX_SHAPE.error(
            f"{ref} has boxes of shape {shape}. Give (N, 4), with one row per box, and (0, 4) for "
            "none.",
            ref,
        )
        return
    if torch.is_tensor(labels) and labels.shape == (len(boxes),):
        labels = labels.cpu()
        points = (numbers[:, :2] == numbers[:, 2:]).all(axis=1)
        padding = points & ((numbers <= 0).all(axis=1) | (labels < 0).numpy())
        if padding.any():
            yield PADDING.error(
                f"{ref} has {plural(padding.sum(), 'padding row')} among its boxes, which the "
                "model would take for real. Remove them with the mask, or call "
                "batch.to_torchvision(). An image with no objects has boxes of shape (0, 4).",
                ref,
            )
        boxes = boxes[~padding]
        yield from _label_problems(labels[torch.from_numpy(~padding)], expected, ref)
    elif torch.is_tensor(labels):
        count, shape = plural(len(boxes), "box"), tuple(labels.shape)
        yield COUNT_MISMATCH.error(
            f"{ref} has {count} and labels of shape {shape}. Filter both with the same mask.", ref
        )
    elif labels is not None:
        yield _label_type_problem(type(labels).__name__, ref)
    is_coarse = given.dtype.itemsize <= (2 if given.is_floating_point() else 1)
    if is_coarse and not sample.box_format.endswith("n"):
        yield BOX_DTYPE.error(
            f"{ref} has {given.dtype} boxes, too coarse for pixel coordinates. Half precision "
            "casts every float in a tuple or dict: keep boxes in float32, with a DetectionBatch "
            "or with mixed precision.",
            ref,
        )
        boxes = boxes[~np.isfinite(boxes).all(axis=1)]  # other faults may be due to rounding
    yield from _coordinate_problems(boxes, sample, formats)


def _coordinate_problems(
    boxes: np.ndarray, sample: SampleView, formats: Sequence[str]
) -> Iterator[Problem]:
    given, size, record = boxes, sample.size, sample.record
    if record and record.ground_truth and record.geometry:  # a resize would hide boxes in 0..1
        given, size, formats = record.ground_truth["boxes"], record.geometry.original, BOX_FORMATS
    if look_normalised(given, size) and not (record and record.has_stray_speck):
        yield normalised_problem(given, size, sample.ref, formats)
        return
    statuses = box_statuses(boxes, sample.size)
    for status in STATUS_CODES:
        if (at_fault := statuses == status).any():
            yield box_problem(
                status, boxes, at_fault, sample.size, sample.ref, sample.box_format, formats
            )


def box_statuses(boxes: np.ndarray, size: Size) -> np.ndarray:
    """Classify a batch's boxes. Nothing clips them later, so one over the border is outside."""
    statuses = classify_boxes(boxes, size, _SLACK)
    statuses[statuses == BoxStatus.EXCEEDS_IMAGE] = BoxStatus.OUTSIDE
    return statuses


def _label_problems(labels: Tensor, expected: Expectations, ref: SampleRef) -> Iterator[Problem]:
    if labels.dtype != torch.int64:
        yield _label_type_problem(str(labels.dtype), ref)
    if not len(labels):
        return
    low, high, classes = labels.min().item(), labels.max().item(), expected.num_classes
    if low < 0:
        yield LABEL_RANGE.error(
            f"{ref} has a real box with the label {low}. Labels start at {expected.first_label}.",
            ref,
        )
    elif classes is not None and high >= classes:
        yield LABEL_RANGE.error(
            f"{ref} has the label {high}, and the model has {classes} classes, from 0. "
            f"num_classes counts the background: use at least {high + 1}, or renumber ids that "
            "have gaps.",
            ref,
        )
    has_background = expected.inputs is not None and expected.inputs.has_background
    if low == 0 and has_background and (expected.training or expected.goes_straight_in):
        yield LABEL_BACKGROUND.error(
            f"{ref} has a real box with the label 0, which this model learns as background. Add 1 "
            "to the labels, and count the background in num_classes.",
            ref,
            cause=None if expected.goes_straight_in else UNLESS_CONVERTED,
        )
    elif 0 <= low < expected.first_label:
        yield LABEL_BACKGROUND.warning(
            f"{ref} has a real box with the label {low}, which torchvision's detectors treat as "
            "background. Add 1 to the labels. If your model has no background class, pass "
            "first_label=0.",
            ref,
        )


def _label_type_problem(kind: str, ref: SampleRef) -> Problem:
    return LABEL_DTYPE.error(
        f"{ref} has labels of the type {kind}. Use torch.as_tensor(labels, dtype=torch.int64): "
        "without the dtype, an empty list becomes float32.",
        ref,
    )
