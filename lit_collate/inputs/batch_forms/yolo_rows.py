"""``(images, rows)`` with one row per box: its image, its class from 0, and its centre in 0..1."""

import torch
from torch import Tensor

from lit_collate.inputs import batch_view as base
from lit_collate.inputs.annotations import COUNT_MISMATCH, LABEL_DTYPE


def _matches(batch: object) -> bool:
    if getattr(rows := base.targets_of(batch), "shape", ())[1:] != (6,):
        return False
    rows = base.as_plain_tensor(rows)
    if not rows.is_floating_point() or not _are_whole(rows[:, 0]):
        return False
    if len(rows) != len(base.batch_parts(batch)[0]):
        return True
    # With one row per image, they may as well be six classes or six values to regress.
    numbers_fit = bool(((rows[:, 0] >= 0) & (rows[:, 0] < len(rows))).all())
    return numbers_fit and _are_whole(rows[:, 1]) and not _are_whole(rows[:, 2:])


def _inspect(batch: object) -> base.BatchView | None:
    images, rows, *rest = base.batch_parts(batch)
    if (view := base.view_images(images)) is not None:
        rows = base.as_plain_tensor(rows)
        add_rows(view, rows[:, 0], rows[:, 1], rows[:, 2:])
        view.add_ids(rest[0] if rest and isinstance(rest[0], tuple | list) else None)
    return view


def add_rows(view: base.BatchView, image_numbers: Tensor, classes: Tensor, boxes: Tensor) -> None:
    """Deal the rows out to their images. Classes are floats in these forms."""
    view.first_label = 0
    count = len(view.samples)
    if len(strays := image_numbers[~torch.isin(image_numbers.cpu(), torch.arange(count))]):
        view.problems.append(
            COUNT_MISMATCH.error(
                f"a box belongs to image {strays[0].item():g}, and the batch has {count} images. In "
                "the collate, give each box the position of its image in the batch."
            )
        )
    for position, sample in enumerate(view.samples):
        own = image_numbers == position
        sample.boxes, sample.box_format = boxes[own], "cxcywhn"
        if _are_whole(classes[own]):
            sample.labels = classes[own].long()
        else:
            labels = classes[own].tolist()
            sample.problems.append(
                LABEL_DTYPE.error(
                    f"{sample.ref} has the labels {labels}. Give whole class numbers.", sample.ref
                )
            )


def _are_whole(values: Tensor) -> bool:
    return bool((values == values.long()).all())


FORM = base.BatchForm(_matches, _inspect)
