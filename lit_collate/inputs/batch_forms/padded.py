"""``(images, boxes, labels)``, with or without labels or a mask: fastai's tuple among others."""

from typing import Any

import torch
from torch import Tensor

from lit_collate.inputs.batch_view import (
    PADDING,
    BatchForm,
    BatchView,
    SampleView,
    as_plain_tensor,
    batch_parts,
    set_boxes,
    targets_of,
    view_images,
)


def _matches(batch: object) -> bool:
    boxes = targets_of(batch)
    if isinstance(boxes, tuple | list):
        return any(getattr(rows, "shape", ())[1:] == (4,) for rows in boxes)
    return _is_fastai(boxes) or getattr(boxes, "shape", ())[2:] == (4,)


def _inspect(batch: object) -> BatchView | None:
    images, boxes, *rest = batch_parts(batch)
    if (view := view_images(images)) is None:
        return None
    if (records := getattr(images, "origins", None)) is not None:
        view.add_changes(records)
        view.add_ids(records.ids)
    labels = rest[0] if rest and _are_labels(rest[0], boxes) else None
    has_mask = len(rest) > 1 and getattr(rest[1], "dtype", None) == torch.bool
    add_padded_targets(view, boxes, labels, rest[1] if has_mask else None)
    if labels is None and hasattr(boxes, "ndim") and not _is_fastai(boxes):
        view.unsure_of = "[1]"  # they may as well be values to regress
    if labels is not None and len(rest) == 1:
        for sample in view.samples:
            sample.target = {"boxes": sample.boxes, "labels": sample.labels}
    return view


def _are_labels(part: Any, boxes: Any) -> bool:
    """Other parts follow boxes too: file names, ids, or how many rows are real."""
    if isinstance(part, tuple | list):
        return not any(isinstance(one, str | int) for one in part)
    return getattr(part, "ndim", 0) == 2 or (_is_fastai(boxes) and hasattr(part, "ndim"))


def add_padded_targets(view: BatchView, boxes: Any, labels: Any, mask: Any) -> None:
    """Give each sample its real rows."""
    if not view.has_one_per_image(boxes, boxes if labels is None else labels):
        return
    stacked = hasattr(boxes, "ndim")
    centred = _is_fastai(boxes) or (stacked and mask is None and _looks_centred(boxes))
    for i, sample in enumerate(view.samples):
        set_boxes(sample, boxes[i], None if labels is None else labels[i])
        rows = sample.boxes
        if not stacked or rows.shape[1:] != (4,):
            continue
        if labels is None or getattr(sample.labels, "shape", None) == rows.shape[:1]:
            real = None if mask is None else as_plain_tensor(mask[i]).bool()
            _take_out_padding(sample, real, centred)
        if centred and rows.dtype in (torch.float32, torch.float64):
            height, width = sample.size
            sample.boxes = (sample.boxes + 1) / 2 * rows.new_tensor([width, height] * 2)
            sample.states_format = True


def _take_out_padding(sample: SampleView, mask: Tensor | None, centred: bool) -> None:
    """With no mask, padding is a box that is a point, with a label that is no class."""
    rows, labels = sample.boxes, sample.labels
    blank = (rows == 0).all(dim=1) | (rows == -1).all(dim=1)
    if mask is not None:
        real = mask
    elif labels is None:
        real = ~blank
    else:
        is_point = (rows[:, :2] == rows[:, 2:]).all(dim=1)
        # Outside fastai, 0 may be a class, and such a row a centre and a size.
        real = ~(is_point & ((labels < 0) | ((labels == 0) & (blank | centred))))
    if (real & blank).any():
        sample.problems.append(
            PADDING.error(
                f"{sample.ref} has rows of zeros that are marked as real boxes. Give padding the "
                "label 0 (fastai) or -1, and mask False.",
                sample.ref,
            )
        )
    elif mask is None and not (blank | real).all():
        sample.problems.append(
            PADDING.error(
                f"{sample.ref} has padding rows that an augmentation moved off zero. Pad after "
                "augmenting; in fastai, use SafeBBoxBlock.",
                sample.ref,
            )
        )
    sample.boxes = rows[real & ~blank]
    sample.labels = None if labels is None else labels[real & ~blank]


def _is_fastai(boxes: object) -> bool:
    return any(kind.__name__ == "TensorBBox" for kind in type(boxes).__mro__)


def _looks_centred(given: object) -> bool:
    """fastai's -1..1, in a tensor that has lost its type."""
    boxes = as_plain_tensor(given)
    if not boxes.is_floating_point() or not (boxes.abs() <= 1).all():
        return False
    return bool(((boxes < 0) & (boxes > -1)).any())


FORM = BatchForm(_matches, _inspect)
