"""The forms in which a loader may give a batch. `BATCH_FORMS`, at the end, lists them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch

from lit_collate.inputs.batch_targets import (
    add_one_box_each,
    add_padded_targets,
    add_yolo_rows,
    are_whole,
    field_problems,
    is_fastai_boxes,
    set_boxes,
)
from lit_collate.inputs.batch_view import (
    NOT_CHECKED,
    PADDING,
    BatchView,
    SampleView,
    as_mapping,
    as_plain_tensor,
    boxes_not_checked,
    shape_of,
    view_images,
)
from lit_collate.inputs.key_names import (
    BOX_KEYS,
    IMAGE_KEYS,
    KEYS_OF_NO_FORMAT,
    LABEL_KEYS,
    PADDING_MASK_KEYS,
    TARGET_KEYS,
    ULTRALYTICS_KEYS,
)
from lit_collate.inputs.sample_forms import is_tuple
from lit_collate.inputs.unread import are_class_scores, no_images_problem, unread_problems
from lit_collate.problems import SampleRef
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.carrier import FIELDS, find_records
from lit_collate.structures.record import plain_id
from lit_collate.structures.sample import COUNT_MISMATCH, NOT_STACKABLE
from lit_collate.structures.types import BoxDict


class BatchForm(NamedTuple):
    """One form in which a loader may give a batch."""

    matches: Callable[[object], bool]
    inspect: Callable[[Any], BatchView | None]
    """It gets only the batches that the form matches, and gives None if one holds no images."""


def inspect_batch(batch: object, box_format: str | None = None) -> BatchView:
    """Read a batch in any form. What cannot be read is among the view's problems."""
    if (view := _view_of(batch)) is None:
        return BatchView([], [no_images_problem(batch)])
    if view.unsure_of is not None and box_format is None:
        problem = NOT_CHECKED.warning(
            f"the images were checked, and no boxes were: {view.unsure_of} may be boxes, in any "
            'format. If so, pass box_format="xyxy", "xywh" or "cxcywh", with a trailing n for '
            "0..1.",
            cause="format",
        )
        images = [SampleView(one.ref, one.image, image_type=one.image_type) for one in view.samples]
        return BatchView(images, [problem])
    for sample in view.samples:
        if box_format is not None and not sample.states_format:
            sample.box_format = box_format
    return view


def _view_of(batch: object) -> BatchView | None:
    form = next((form for form in BATCH_FORMS if form.matches(batch)), None)
    return None if form is None else form.inspect(batch)


# What the forms share


def _first_key(mapping: BoxDict, keys: Sequence[str]) -> str | None:
    return next((key for key in keys if mapping.get(key) is not None), None)


def _first_value(mapping: BoxDict, keys: Sequence[str]) -> Any:
    key = _first_key(mapping, keys)
    return None if key is None else mapping[key]


def _parts(batch: object) -> list[Any]:
    """A batch as ``[images, targets, ...]``, whether it is a tuple, a dict, or a dict and more."""
    if isinstance(batch, tuple | list):
        if batch and _first_key(as_mapping(batch[0]), IMAGE_KEYS):
            images, targets = _parts(batch[0])
            return [images, *batch[1:]] if targets is None else [images, targets]
        return list(batch)
    if not (named := as_mapping(batch)):
        return [batch]
    if (images := _first_value(named, IMAGE_KEYS)) is None:
        return []
    return [images, named if _first_key(named, BOX_KEYS) else _first_value(named, TARGET_KEYS)]


def _targets(batch: object) -> object:
    parts = _parts(batch)
    return parts[1] if len(parts) > 1 else None


def _is_list_of_dicts(value: object) -> TypeGuard[Sequence[BoxDict]]:
    return isinstance(value, tuple | list) and all(isinstance(one, Mapping) for one in value)


# Our own DetectionBatch


def _inspect_detection_batch(batch: DetectionBatch) -> BatchView:
    images = batch.images.detach()
    view = BatchView([SampleView(SampleRef(i, batch.ids[i]), x) for i, x in enumerate(images)])
    view.converts_images = True
    view.add_records(batch.origins)
    add_padded_targets(view, batch.boxes, batch.labels, batch.mask)
    fields = {"boxes": batch.boxes, "labels": batch.labels, **batch.extras}
    for sample, labelled in zip(view.samples, batch.labelled.tolist()):
        sample.states_format = True
        if not labelled:
            sample.boxes = None
        elif sample.boxes is not None and len(sample.boxes):
            sample.target = fields
    extras = {k: v for k, v in batch.extras.items() if v.shape[:2] == batch.mask.shape}
    for i, (sample, real) in enumerate(zip(view.samples, batch.mask)):
        sample.fields = {name: values[i, real] for name, values in extras.items()}
    padding = ~batch.mask
    shapes_agree = batch.boxes.shape[:2] == batch.labels.shape == padding.shape
    if shapes_agree and (batch.boxes[padding].any() or (batch.labels[padding] != -1).any()):
        view.problems.append(
            PADDING.error(
                "rows that the mask calls padding are not zeros with the label -1. A step changed "
                "the whole tensor: change only the rows of batch.mask."
            )
        )
    return view


# A list of samples that nothing has stacked: dicts, or pairs of an image and a dict


def _is_sample(value: object) -> bool:
    if isinstance(value, Mapping):
        image = _first_value(value, IMAGE_KEYS)
    elif is_tuple(value, 2) and isinstance(value[1], Mapping):
        image = value[0]
    else:
        return False
    return len(shape_of(image)) == 3 or hasattr(image, "getexif")


def _is_sample_list(batch: object) -> bool:
    return isinstance(batch, tuple | list) and len(batch) > 0 and all(map(_is_sample, batch))


def _inspect_sample_list(batch: Sequence[object]) -> BatchView | None:
    view = _view_of(tuple(zip(*map(_parts, batch))))
    if view is not None and not view.has_boxes:
        view.problems = unread_problems(batch, view)
    return view


# A Hugging Face processor's dict or BatchFeature: centres in 0..1, and classes from 0


def _hugging_face_targets(batch: object) -> Sequence[BoxDict]:
    """The targets, or none. In a tuple, a ``pixel_mask`` may come before them."""
    for part in _parts(batch)[1:]:
        if _is_list_of_dicts(part) and any({"class_labels", "boxes"} <= set(t) for t in part):
            return part
    return []


def _inspect_hugging_face(batch: object) -> BatchView | None:
    view, targets = view_images(_parts(batch)[0]), _hugging_face_targets(batch)
    if view is None or not view.has_one_per_image(targets):
        return view
    view.first_label = 0
    view.add_ids([plain_id(target.get("image_id")) for target in targets])
    for sample, target in zip(view.samples, targets):
        sample.boxes = as_plain_tensor(target.get("boxes", ()))
        sample.labels = as_plain_tensor(target.get("class_labels", ()))
        sample.box_format = "cxcywhn"
    return view


# Ultralytics' dict: YOLO's rows as three columns


def _is_ultralytics(batch: object) -> bool:
    targets = _targets(batch)
    return isinstance(targets, Mapping) and all(name in targets for name in ULTRALYTICS_KEYS)


def _inspect_ultralytics(batch: object) -> BatchView | None:
    images, targets = _parts(batch)[:2]
    if (view := view_images(images)) is None:
        return None
    view.add_ids(targets.get("im_file"))
    numbers, classes, boxes = (as_plain_tensor(targets[name]) for name in ULTRALYTICS_KEYS)
    if boxes.shape[1:] == (5,):  # rotated boxes
        view.problems.append(boxes_not_checked("['bboxes']"))
    elif numbers.numel() == classes.numel() == len(boxes):
        add_yolo_rows(view, numbers.reshape(-1), classes.reshape(-1), boxes)
    else:
        lengths = {name: len(targets[name]) for name in ULTRALYTICS_KEYS}
        view.problems.append(
            COUNT_MISMATCH.error(
                f"the batch's columns have the lengths {lengths}. Filter all with the same mask."
            )
        )
    return view


# (images, rows) with one row per box: its image, its class from 0, its centre and size in 0..1


def _is_yolo_rows(batch: object) -> bool:
    if shape_of(_targets(batch))[1:] != (6,):
        return False
    rows = as_plain_tensor(_targets(batch))
    if not rows.is_floating_point() or not are_whole(rows[:, 0]):
        return False
    if len(rows) != len(_parts(batch)[0]):
        return True
    # With one row per image, they could also be six classes or six values to regress.
    numbers_fit = bool(((rows[:, 0] >= 0) & (rows[:, 0] < len(rows))).all())
    return numbers_fit and are_whole(rows[:, 1]) and not are_whole(rows[:, 2:])


def _inspect_yolo_rows(batch: object) -> BatchView | None:
    images, rows, *rest = _parts(batch)
    if (view := view_images(images)) is not None:
        rows = as_plain_tensor(rows)
        add_yolo_rows(view, rows[:, 0], rows[:, 1], rows[:, 2:])
        view.add_ids(rest[0] if rest and isinstance(rest[0], tuple | list) else None)
    return view


# Targets as one dict of columns: lists, padded tensors, or tensors stacked by accident


def _is_target_columns(batch: object) -> bool:
    targets = _targets(batch)
    return isinstance(targets, Mapping) and _first_key(targets, BOX_KEYS) is not None


def _inspect_target_columns(batch: object) -> BatchView | None:
    images, targets = _parts(batch)[:2]
    if (view := view_images(images)) is None:
        return None
    key = _first_key(targets, BOX_KEYS)
    boxes, labels = targets[key], _first_value(targets, LABEL_KEYS)
    view.add_ids(targets.get("image_id"))
    view.unsure_of = f"[{key!r}]" if key in KEYS_OF_NO_FORMAT else None
    if shape_of(boxes) == (len(view.samples), 4):
        add_one_box_each(view, boxes, labels)
    elif shape_of(boxes)[2:] == (4,):
        _add_stacked_columns(view, targets, boxes, labels)
    elif isinstance(boxes, tuple | list) and all(map(_is_rows, boxes)):
        add_padded_targets(view, boxes, labels, mask=None)
        columns = {name: values for name, values in targets.items() if is_tuple(values, len(boxes))}
        for i, sample in enumerate(view.samples if view.has_boxes else ()):
            sample.fields = {name: columns[name][i] for name in columns}
            sample.problems += field_problems(sample, sample.fields)
    else:
        view.problems.append(boxes_not_checked(f"[{key!r}]"))
    return view


def _is_rows(value: object) -> bool:
    """Whether it can be one image's boxes. The default collate makes other lists of numbers."""
    shape = shape_of(as_plain_tensor(value))
    return len(shape) == 2 or shape == (0,)


def _add_stacked_columns(view: BatchView, targets: BoxDict, boxes: Any, labels: Any) -> None:
    shape = shape_of(boxes)
    masks = (targets.get(key) for key in PADDING_MASK_KEYS)
    mask = next((one for one in masks if shape_of(one) == shape[:2]), None)
    if shape[1] == 1 and len(shape_of(labels)) == 1:
        labels = labels[:, None]
    add_padded_targets(view, boxes, labels, mask)
    is_full = all(shape_of(sample.boxes)[:1] == (shape[1],) for sample in view.samples)
    if shape[1] > 1 and mask is None and is_full:
        view.problems.append(
            NOT_STACKABLE.error(
                f"the targets are one dict whose boxes have the shape {shape}: the default "
                "collate stacked them, which works only while all images have the same number of "
                "boxes, and detectors need one dict per image.\n"
                "Pass collate_fn=detection_collate, and call model(*batch.to_torchvision()).",
                cause="stacked",
            )
        )


# torchvision's (images, targets), with one dict per image


def _are_targets(targets: object) -> bool:
    return _is_list_of_dicts(targets) and any(_first_key(one, BOX_KEYS) for one in targets)


def _inspect_target_list(batch: object) -> BatchView | None:
    images, targets, *rest = _parts(batch)
    view = view_images(images)
    if view is None or not view.has_one_per_image(targets):
        return view
    for position, part in enumerate(rest, 2):
        if _are_targets(part):
            view.problems.append(
                NOT_CHECKED.warning(
                    f"only the first targets were checked: part {position} of the batch has boxes "
                    "too. Pass that part with its images to check_batch in your step.",
                    cause="more targets",
                )
            )
    view.add_ids([plain_id(target.get("image_id")) for target in targets])
    for sample, target in zip(view.samples, targets):
        sample.target = sample.fields = target
        if (key := _first_key(target, BOX_KEYS)) is None:
            continue
        if key in KEYS_OF_NO_FORMAT:
            view.unsure_of = f"[{key!r}]"
        set_boxes(sample, target[key], _first_value(target, LABEL_KEYS))
        sample.problems += field_problems(sample, target)
    records = records_of((None, targets))
    if records and all(record.describes(target) for record, target in zip(records, targets)):
        view.add_records(records)
    return view


# (images, boxes, labels), with or without the labels and a mask: fastai's tuple among others


def _is_padded(batch: object) -> bool:
    boxes = _targets(batch)
    if isinstance(boxes, tuple | list):
        return any(shape_of(rows)[1:] == (4,) for rows in boxes)
    return is_fastai_boxes(boxes) or shape_of(boxes)[2:] == (4,)


def _inspect_padded(batch: object) -> BatchView | None:
    images, boxes, *rest = _parts(batch)
    if (view := view_images(images)) is None:
        return None
    if records := find_records(images):
        view.add_changes(records)
        view.add_ids(records.ids)
    labels = rest[0] if rest and _are_labels(rest[0], boxes) else None
    has_mask = len(rest) > 1 and getattr(rest[1], "dtype", None) == torch.bool
    add_padded_targets(view, boxes, labels, rest[1] if has_mask else None)
    if (fields := FIELDS.find(boxes, images) or ()) and records:
        view.add_records(records)  # they say whether `Augment` has cut the objects
    for sample, rows, carried in zip(view.samples, boxes, fields):
        if carried.size == sample.size:
            real = as_plain_tensor(rows).any(dim=1).cpu().numpy()
            sample.fields = {
                k: own[: len(real)][real[: len(own)]] for k, own in carried.rows.items()
            }
    if labels is None and hasattr(boxes, "ndim") and not is_fastai_boxes(boxes):
        view.unsure_of = "[1]"  # they could also be values to regress
    if labels is not None and len(rest) == 1:
        for sample in view.samples:
            sample.target = {"boxes": sample.boxes, "labels": sample.labels}
    return view


def _are_labels(part: object, boxes: object) -> bool:
    """Whether the part after the boxes is their labels, and not file names, ids or row counts."""
    if isinstance(part, tuple | list):
        return not any(isinstance(one, str | int) for one in part)
    return len(shape_of(part)) == 2 or (is_fastai_boxes(boxes) and hasattr(part, "ndim"))


# One box per image: (images, boxes) with boxes of shape (B, 4), with or without classes


def _is_one_box(batch: object) -> bool:
    boxes = _targets(batch)
    return shape_of(boxes)[1:] == (4,) and not are_class_scores(boxes)


def _inspect_one_box(batch: object) -> BatchView | None:
    images, boxes, *rest = _parts(batch)
    if (view := view_images(images)) is not None:
        view.unsure_of = "[1]"  # they could also be four values to regress
        add_one_box_each(view, boxes, rest[0] if rest else None)
    return view


# A batch in which no other form found boxes. Only the rules for images apply to it.


def _inspect_images(batch: object) -> BatchView | None:
    images = _parts(batch)[0]
    if (view := view_images(images, has_boxes=False)) is not None:
        view.add_changes(find_records(images))
        view.problems += unread_problems(batch, view)
    return view


BATCH_FORMS = [  # the first that matches is used
    BatchForm(lambda batch: isinstance(batch, DetectionBatch), _inspect_detection_batch),
    BatchForm(_is_sample_list, _inspect_sample_list),
    BatchForm(lambda batch: len(_hugging_face_targets(batch)) > 0, _inspect_hugging_face),
    BatchForm(_is_ultralytics, _inspect_ultralytics),
    BatchForm(_is_yolo_rows, _inspect_yolo_rows),
    BatchForm(_is_target_columns, _inspect_target_columns),
    BatchForm(lambda batch: _are_targets(_targets(batch)), _inspect_target_list),
    BatchForm(_is_padded, _inspect_padded),
    BatchForm(_is_one_box, _inspect_one_box),
    BatchForm(lambda batch: len(_parts(batch)) > 0, _inspect_images),
]
