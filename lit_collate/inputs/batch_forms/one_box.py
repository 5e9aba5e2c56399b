"""One box per image: ``(images, boxes)`` of the shape ``(B, 4)``, with or without classes."""

from typing import Any

from lit_collate.inputs import batch_view as base
from lit_collate.inputs.unread import are_class_scores


def _matches(batch: object) -> bool:
    boxes = base.targets_of(batch)
    return getattr(boxes, "shape", ())[1:] == (4,) and not are_class_scores(boxes)


def _inspect(batch: object) -> base.BatchView | None:
    images, boxes, *rest = base.batch_parts(batch)
    if (view := base.view_images(images)) is None:
        return None
    view.unsure_of = "[1]"  # they may as well be four values to regress
    add_one_box_each(view, boxes, rest[0] if rest else None)
    return view


def add_one_box_each(view: base.BatchView, boxes: Any, labels: Any) -> None:
    """The labels may be a classifier's, from 0."""
    if not view.has_one_per_image(boxes):
        return
    view.first_label = 0
    has_labels = getattr(labels, "shape", None) == boxes.shape[:1]
    for i, sample in enumerate(view.samples):
        sample.boxes = base.as_plain_tensor(boxes[i : i + 1])
        sample.labels = base.as_plain_tensor(labels[i : i + 1]) if has_labels else None


FORM = base.BatchForm(_matches, _inspect)
