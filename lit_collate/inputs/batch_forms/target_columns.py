"""Targets as one dict of columns: lists, padded tensors, or tensors stacked by accident."""

from collections.abc import Mapping
from typing import Any

from lit_collate.inputs import batch_view as base
from lit_collate.inputs.batch_forms.one_box import add_one_box_each
from lit_collate.inputs.batch_forms.padded import add_padded_targets
from lit_collate.inputs.batch_forms.target_list import field_problems
from lit_collate.inputs.batch_view import NOT_CHECKED
from lit_collate.structures.sample import NOT_STACKABLE

_MASK_KEYS = ("mask", "valid", "box_mask")


def _matches(batch: object) -> bool:
    targets = base.targets_of(batch)
    return isinstance(targets, Mapping) and base.first_key(targets, base.BOX_KEYS) is not None


def _inspect(batch: object) -> base.BatchView | None:
    images, targets = base.batch_parts(batch)[:2]
    if (view := base.view_images(images)) is None:
        return None
    key = base.first_key(targets, base.BOX_KEYS)
    boxes, labels = targets[key], base.first_value(targets, base.LABEL_KEYS)
    view.add_ids(targets.get("image_id"))
    view.unsure_of = f"[{key!r}]" if key in base.KEYS_OF_NO_FORMAT else None
    shape = tuple(getattr(boxes, "shape", ()))
    if shape == (len(view.samples), 4):
        add_one_box_each(view, boxes, labels)
    elif shape[2:] == (4,) or _is_list_of_boxes(boxes):
        _add_rows(view, targets, boxes, labels)
    else:
        view.problems.append(
            NOT_CHECKED.warning(
                f"the images were checked, and no boxes were: {f'[{key!r}]'} could not be read as "
                'boxes. Give batches as (images, targets), with one dict of "boxes" and "labels" per '
                "image, or pass that form to check_batch in your step.",
                cause="part",
            )
        )
    return view


def _is_list_of_boxes(boxes: object) -> bool:
    """With one entry per image. The default collate turns lists of numbers into other lists."""
    is_list = isinstance(boxes, tuple | list)
    return is_list and all(_is_rows(base.as_plain_tensor(rows)) for rows in boxes)  # type: ignore[attr-defined]


def _is_rows(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 2 or getattr(value, "shape", None) == (0,)


def _add_rows(view: base.BatchView, targets: Mapping[str, Any], boxes: Any, labels: Any) -> None:
    shape = tuple(getattr(boxes, "shape", ()))
    masks = (targets[key] for key in _MASK_KEYS if key in targets)
    mask = next((one for one in masks if getattr(one, "shape", None) == shape[:2]), None)
    if shape[1:2] == (1,) and getattr(labels, "ndim", 0) == 1:
        labels = labels[:, None]
    add_padded_targets(view, boxes, labels, mask)
    lists = {
        k: v for k, v in targets.items() if isinstance(v, list | tuple) and len(v) == len(boxes)
    }
    for i, sample in enumerate(view.samples if not shape and view.has_boxes else ()):
        sample.problems += field_problems(sample, {name: lists[name][i] for name in lists})
    if shape and shape[1] > 1 and mask is None and view.has_boxes:
        is_padded = any(len(sample.boxes) < shape[1] for sample in view.samples)
        if not is_padded:
            view.problems.append(
                NOT_STACKABLE.error(
                    f"the targets are one dict whose boxes have the shape {shape}: the default "
                    "collate stacked them, which works only while all images have the same number of "
                    "boxes, and detectors need one dict per image.\n"
                    "Pass collate_fn=detection_collate, and call model(*batch.to_torchvision()).",
                    cause="stacked",
                )
            )


FORM = base.BatchForm(_matches, _inspect)
