"""What an albumentations pipeline returns: ``bboxes``, with labels beside them or in each row."""

from typing import Any

from lit_collate.inputs.sample_forms import base

_LABEL_KEYS = ("label", "class_labels", "category_ids", "category_id", "category", "bbox_classes")


def _labels(target: Any) -> Any:
    """None if it is not clear where they are."""
    if "labels" in target:
        return target["labels"]
    if keys := [key for key in _LABEL_KEYS if key in target]:
        return target[keys[0]] if len(keys) == 1 else None
    rows = target["bboxes"]
    has_one_more = all(hasattr(row, "__len__") and len(row) == 5 for row in rows)
    return [row[4] for row in rows] if has_one_more else None


def _matches(raw: object) -> bool:
    target = base.target_dict(raw)
    return hasattr(target.get("bboxes"), "__len__") and _labels(target) is not None


def _split(raw: Any) -> base.SampleParts:
    image, target = base.image_and_target(raw)
    target["labels"] = _labels(target)
    boxes = target.pop("bboxes")
    has_labels = len(boxes) > 0 and hasattr(boxes[0], "__len__") and len(boxes[0]) > 4
    target["boxes"] = [row[:4] for row in boxes] if has_labels else boxes
    return base.SampleParts(image, target)


FORM = base.SampleForm(_matches, _split)
