"""``(images, boxes, labels)``, with or without a mask: fastai's tuple among others."""

from typing import Any

import torch
from torch import Tensor

from lit_collate.checks.batch_forms.base import (
    BatchForm,
    BatchView,
    SampleView,
    as_plain_tensor,
    batch_parts,
    view_images,
)
from lit_collate.core.problems import make_problem


def _matches(batch: object) -> bool:
    parts = batch_parts(batch)
    if len(parts) < 3:
        return False
    boxes, labels = parts[1:3]
    if isinstance(boxes, tuple | list):
        return any(getattr(rows, "shape", ())[1:] == (4,) for rows in boxes)
    has_rows_of_four = getattr(boxes, "shape", ())[2:] == (4,)
    return _is_fastai(boxes) or (has_rows_of_four and getattr(labels, "ndim", 0) == 2)


def _inspect(batch: object) -> BatchView | None:
    images, boxes, labels, *rest = batch_parts(batch)
    view = view_images(images)
    if view is not None:
        has_mask = bool(rest) and getattr(rest[0], "dtype", None) == torch.bool
        add_padded_targets(view, boxes, labels, rest[0] if has_mask else None)
        if (origins := getattr(images, "origins", None)) is not None:
            view.changes = origins.changes
    return view


def add_padded_targets(view: BatchView, boxes: Any, labels: Any, mask: Any) -> None:
    """Give each sample its real rows, in pixels."""
    if not view.has_one_per_image(boxes, labels):
        return
    stacked = hasattr(boxes, "ndim")
    centred = _is_fastai(boxes) or (stacked and mask is None and _looks_centred(boxes))
    for i, sample in enumerate(view.samples):
        rows, row_labels = as_plain_tensor(boxes[i]), as_plain_tensor(labels[i])
        sample.boxes, sample.labels = rows, row_labels
        one_label_per_row = stacked and getattr(row_labels, "shape", None) == rows.shape[:1]
        if one_label_per_row and rows.shape[1:] == (4,):
            _take_out_padding(sample, None if mask is None else as_plain_tensor(mask[i]).bool())
            if centred and rows.dtype in (torch.float32, torch.float64):
                height, width = sample.size
                sample.boxes = (sample.boxes + 1) / 2 * rows.new_tensor([width, height] * 2)


def _take_out_padding(sample: SampleView, mask: Tensor | None) -> None:
    """With no mask, padding is a box that is a point, with a label that is no class."""
    rows, labels = sample.boxes, sample.labels
    blank = (rows == 0).all(dim=1) | (rows == -1).all(dim=1)
    real = mask if mask is not None else (labels > 0) | (rows[:, :2] != rows[:, 2:]).any(dim=1)
    if (real & blank).any():
        sample.problems.append(make_problem("padding", "marked real", sample.ref))
    elif mask is None and not (blank | real).all():
        sample.problems.append(make_problem("padding", "moved", sample.ref))
    sample.boxes, sample.labels = rows[real & ~blank], labels[real & ~blank]


def _is_fastai(boxes: object) -> bool:
    return any(kind.__name__ == "TensorBBox" for kind in type(boxes).__mro__)


def _looks_centred(given: object) -> bool:
    """fastai's -1..1, in a tensor that has lost its type."""
    boxes = as_plain_tensor(given)
    if not boxes.is_floating_point() or not (boxes.abs() <= 1).all():
        return False
    return bool(((boxes < 0) & (boxes > -1)).any())


FORM = BatchForm(_matches, _inspect)
