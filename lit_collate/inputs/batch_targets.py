"""Giving the samples of a `BatchView` their boxes and labels, from each layout that batches use."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from lit_collate.inputs.annotations import (
    fractional_labels_problem,
    other_canvas_problem,
    stated_format,
)
from lit_collate.inputs.batch_view import (
    NOT_CHECKED,
    PADDING,
    BatchView,
    SampleView,
    as_plain_tensor,
    boxes_not_checked,
    shape_of,
)
from lit_collate.inputs.key_names import BOX_KEYS
from lit_collate.problems import Problem
from lit_collate.structures.fields import BOX_FIELDS
from lit_collate.structures.sample import COUNT_MISMATCH
from lit_collate.structures.types import BOX_FORMATS, BoxDict


class Column(Protocol):
    """A tensor, an array or a list with one entry per image."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int | slice, /) -> object: ...


def set_boxes(sample: SampleView, boxes: object, labels: object) -> None:
    sample.boxes = as_plain_tensor(boxes)
    sample.labels = None if labels is None else as_plain_tensor(labels)
    if (stated := stated_format(boxes)) is None:
        return
    box_format, canvas = stated
    if box_format not in BOX_FORMATS:  # rotated boxes
        sample.boxes = None
        sample.problems.append(boxes_not_checked(f"{box_format} boxes"))
        return
    sample.box_format, sample.states_format = box_format, True
    if canvas != sample.size:
        sample.problems.append(other_canvas_problem(sample.ref, canvas, sample.size))


def field_problems(sample: SampleView, target: BoxDict) -> Iterator[Problem]:
    """Find labels under an unknown key."""
    if (boxes := sample.box_numbers()) is None:
        return
    if sample.labels is None:
        for key in target.keys() - {*BOX_KEYS, *BOX_FIELDS, "image_id", "size", "orig_size"}:
            values = as_plain_tensor(target[key])
            if shape_of(values) == (len(boxes),) and values.dtype == torch.int64:
                yield NOT_CHECKED.warning(
                    f"the boxes were checked, and no labels were: they may be under {key!r}. Give "
                    'them under "labels".',
                    sample.ref,
                    cause="labels",
                )


def add_one_box_each(view: BatchView, boxes: Column, labels: Column | None) -> None:
    """Give each sample its row of ``(B, 4)`` boxes. The labels may be a classifier's, from 0."""
    if not view.has_one_per_image(boxes):
        return
    view.first_label = 0
    for i, sample in enumerate(view.samples):
        sample.boxes = as_plain_tensor(boxes[i : i + 1])
        if labels is not None and shape_of(labels) == (len(boxes),):
            sample.labels = as_plain_tensor(labels[i : i + 1])


def add_yolo_rows(view: BatchView, image_numbers: Tensor, classes: Tensor, boxes: Tensor) -> None:
    """Give each sample the rows that have its number. YOLO's classes are floats, from 0."""
    view.first_label = 0
    count = len(view.samples)
    if len(strays := image_numbers[~torch.isin(image_numbers.cpu(), torch.arange(count))]):
        view.problems.append(
            COUNT_MISMATCH.error(
                f"a box belongs to image {strays[0].item():g}, and the batch has {count} images. "
                "In the collate, give each box the position of its image in the batch."
            )
        )
    for position, sample in enumerate(view.samples):
        own = image_numbers == position
        sample.boxes, sample.box_format = boxes[own], "cxcywhn"
        if are_whole(classes[own]):
            sample.labels = classes[own].long()
        else:
            sample.problems.append(fractional_labels_problem(sample.ref, classes[own].tolist()))


def are_whole(values: Tensor) -> bool:
    return bool((values == values.long()).all())


def add_padded_targets(
    view: BatchView, boxes: Column, labels: Column | None, mask: Column | None
) -> None:
    """Give each sample its real rows, from padded tensors or from lists."""
    if not view.has_one_per_image(boxes, boxes if labels is None else labels):
        return
    stacked = hasattr(boxes, "ndim")
    centred = is_fastai_boxes(boxes) or (stacked and mask is None and _looks_centred(boxes))
    for i, sample in enumerate(view.samples):
        set_boxes(sample, boxes[i], None if labels is None else labels[i])
        rows = sample.boxes
        if not stacked or shape_of(rows)[1:] != (4,):
            continue
        if labels is None or shape_of(sample.labels) == rows.shape[:1]:
            real = None if mask is None else as_plain_tensor(mask[i]).bool()
            _remove_padding(sample, real, centred)
        if centred and rows.dtype in (torch.float32, torch.float64):
            height, width = sample.size
            sample.boxes = (sample.boxes + 1) / 2 * rows.new_tensor([width, height] * 2)
            sample.states_format = True


def _remove_padding(sample: SampleView, mask: Tensor | None, centred: bool) -> None:
    """Remove the padding rows. With no mask, those are points whose label is no class."""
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


def is_fastai_boxes(boxes: object) -> bool:
    """Whether it is a ``TensorBBox``. fastai is not imported for this."""
    return any(kind.__name__ == "TensorBBox" for kind in type(boxes).__mro__)


def _looks_centred(given: object) -> bool:
    """Whether boxes in a plain tensor are in fastai's range of -1..1."""
    boxes = as_plain_tensor(given)
    if not boxes.is_floating_point() or not (boxes.abs() <= 1).all():
        return False
    return bool(((boxes < 0) & (boxes > -1)).any())
