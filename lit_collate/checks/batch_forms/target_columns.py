"""Targets as one dict of columns: padded on purpose if it has a mask, and by accident if not."""

from collections.abc import Mapping

from torch import Tensor

from lit_collate.checks.batch_forms.base import (
    BatchForm,
    BatchView,
    batch_parts,
    targets_of,
    view_images,
)
from lit_collate.checks.batch_forms.padded import add_padded_targets
from lit_collate.core.problems import make_problem

_MASK_KEYS = ("mask", "valid", "box_mask")


def _matches(batch: object) -> bool:
    targets = targets_of(batch)
    return isinstance(targets, Mapping) and "boxes" in targets


def _inspect(batch: object) -> BatchView | None:
    images, targets = batch_parts(batch)[:2]
    if (view := view_images(images)) is None:
        return None
    boxes, labels = targets["boxes"], targets.get("labels")
    mask = next((targets[key] for key in targets if key in _MASK_KEYS), None)
    if isinstance(boxes, Tensor) and mask is None:
        view.problems.append(make_problem("not-stackable", "stacked", shape=tuple(boxes.shape)))
    if hasattr(labels, "__len__") and all(getattr(rows, "ndim", 0) == 2 for rows in boxes):
        add_padded_targets(view, boxes, labels, mask)
    return view


FORM = BatchForm(_matches, _inspect)
