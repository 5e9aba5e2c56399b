"""The forms in which a dataset may give a sample. `SAMPLE_FORMS`, at the end, lists them."""

import os
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any, TypeGuard, cast

import numpy as np

from lit_collate.inputs.key_names import (
    ALBUMENTATIONS_LABEL_KEYS,
    OBJECTS_BOX_KEYS,
    OBJECTS_FIELDS,
    OBJECTS_LABEL_KEYS,
)
from lit_collate.io.formats.voc import VOC_NAMES, from_voc_pixels
from lit_collate.io.packed_items import is_packed_item
from lit_collate.io.text import parse_flag, parse_number
from lit_collate.problems import BatchError, SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE, as_array
from lit_collate.structures.boxes import to_xyxy
from lit_collate.structures.carrier import RECORD_KEY, attach_records, find_record
from lit_collate.structures.classes import BACKGROUND
from lit_collate.structures.geometry import Size
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.types import BoxDict, BoxFormat

_DETECTRON2_BOX_MODES = {0: "xyxy", 1: "xywh", 2: "xyxyn", 3: "xywhn"}  # 4 is a rotated box


@dataclass(slots=True)
class SampleParts:
    """A sample split into its image and its target. Nothing is converted or checked yet."""

    image: object
    target: dict[str, Any]
    """A new dict: the sample's own keys, and its annotations under their standard names."""
    labelled: bool = True
    """Whether the sample says what is in the image, even if that is nothing."""
    box_format: BoxFormat = "xyxy"
    """The form's convention, which the option of that name overrides."""
    states_format: bool = False
    """Whether the sample itself states its box format, so that no option overrides it."""
    counts_from_zero: bool = False
    """Whether its first class has the label 0. Such labels are shifted to start at 1."""
    classes: tuple[str, ...] | None = None
    """The form's own classes, for labels that are names."""
    declared_size: Size | None = None
    """The size of the image that was labelled, where the sample states it."""
    has_boxes_as_labelled: bool = False
    """Whether it is certain that no transform has moved the boxes."""
    columns: Mapping[str, object] = field(default_factory=dict)
    """The form's other per-box values, which ``per_box=`` may name."""


@dataclass(frozen=True)
class ImageFile:
    """An image that is still to be read. A bare string is never taken for one."""

    file: str | os.PathLike[str] | bytes
    upright: bool = False
    """Whether the form's own library applies the EXIF rotation."""


def _join_as_given(raw: object, image: object, target: BoxDict) -> object:
    return {**target, "image": image} if isinstance(raw, Mapping) else (image, target)


@dataclass(frozen=True)
class SampleForm:
    """One form in which a dataset may give a sample."""

    matches: Callable[[object], bool]
    split: Callable[[Any], SampleParts]
    """It gets only the samples that the form matches."""
    join: Callable[[object, object, BoxDict], object] = _join_as_given
    """Builds what a transform returns, from the sample as it came, a new image and a new target."""


def find_form(raw: object, position: int | None = None) -> SampleForm:
    """The first form that matches a sample. ``position`` names the sample in errors."""
    for form in SAMPLE_FORMS:
        if form.matches(raw):
            return form
    if isinstance(raw, Mapping):
        raise _unreadable(
            position,
            f'has the keys {list(raw)}. Put its image under "image", or say where it is with '
            'keys={"image": ...}.',
        )
    raise _unreadable(
        position,
        f"has {len(cast(Sized, raw))} parts. Return (image, target_dict) or (image, boxes, "
        "labels); ids and anything else can go in the dict.",
    )


def split_sample(raw: object, position: int | None = None) -> SampleParts:
    """Split a sample in any known form. ``position`` names the sample in errors."""
    if is_packed_item(raw):
        raise _unreadable(
            position,
            "is still packed: its StreamingDataset is inside another dataset or loader. Return the "
            "StreamingDataset itself from build_dataset. litdata.train_test_split divides one, and "
            "lit-collate pack joins several folders.",
        )
    form = find_form(raw, position)
    if form.split in (_split_coco, _split_hugging_face) and "bboxes" in _target_dict(raw):
        raise _unreadable(
            position,
            'has "bboxes" beside its annotations, and a transform may have moved only one of the '
            'two. Remove the other, or choose with keys={"boxes": ..., "labels": ...}.',
        )
    try:
        return form.split(raw)
    except BatchError as error:
        raise _unreadable(position, f"cannot be read: {error.reason}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise _unreadable(
            position,
            f"is in a known form, but cannot be read in that form: {error!r}. Fix the annotation, "
            "or say where its parts are with keys=.",
        ) from error


def _unreadable(position: int | None, fault: str) -> Exception:
    ref = SampleRef(position)
    return UNREADABLE_SAMPLE.exception(f"{ref} {fault}", ref)


# What the forms share


def is_tuple(raw: object, *lengths: int) -> TypeGuard[Sequence[object]]:
    """Whether it is a tuple or a list of one of these lengths."""
    return isinstance(raw, tuple | list) and len(raw) in lengths


def is_records(value: object) -> TypeGuard[Sequence[BoxDict]]:
    """Whether it is a list or an array of dicts, or an empty one."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return all(isinstance(row, Mapping) for row in value)
    return False


def declared_size(record: BoxDict) -> Size | None:
    """The ``height`` and ``width`` that a record states, if they are usable."""
    try:
        height, width = (round(float(record[side])) for side in ("height", "width"))
    except (KeyError, TypeError, ValueError):
        return None
    return (height, width) if height > 0 and width > 0 else None


def _target_dict(raw: object) -> BoxDict:
    """The dict of ``(image, dict)`` or of ``{"image": ...}``; an empty one for other samples."""
    if isinstance(raw, Mapping):
        return raw if "image" in raw else {}
    return raw[1] if is_tuple(raw, 2) and isinstance(raw[1], Mapping) else {}


def _image_and_target(raw: Any) -> tuple[object, dict[str, Any]]:
    """The image of a pair or of a dict, and a new dict with the rest of the sample."""
    target = dict(_target_dict(raw))
    return target.pop("image") if isinstance(raw, Mapping) else raw[0], target


def _as_columns(records: Sequence[BoxDict]) -> dict[str, list[object]]:
    """One list per key, with None where a record lacks it."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key) for record in records] for key in keys}


def _with_coco_shapes(columns: Mapping[str, object]) -> Mapping[str, object]:
    """Let ``per_box=`` name COCO's ``segmentation`` as masks, and its flat keypoints."""
    shapes = {"masks": columns.get("segmentation"), **columns}
    points = columns.get("keypoints")
    if isinstance(points, list) and all(isinstance(one, list) for one in points):
        shapes["keypoints"] = [_in_threes(one) for one in points]
    return shapes


def _in_threes(numbers: list[object]) -> list[object]:
    if numbers and isinstance(numbers[0], list | tuple):
        return numbers
    return [numbers[start : start + 3] for start in range(0, len(numbers), 3)]


# Our own forms, with "boxes" and "labels" in a dict or in a tuple; and samples with neither


def _has_dict(raw: object) -> bool:
    return bool(_target_dict(raw)) or (is_tuple(raw, 2) and isinstance(raw[1], Mapping))


def _split_dict(raw: object) -> SampleParts:
    image, target = _image_and_target(raw)
    is_bare = isinstance(raw, Mapping) and not target.keys() - {RECORD_KEY}
    return SampleParts(image, target, labelled=not is_bare)


def _split_triple(raw: Sequence[object]) -> SampleParts:
    image, boxes, labels = raw
    return SampleParts(image, {"boxes": boxes, "labels": labels, **_record_on(image, boxes)})


def _join_triple(raw: object, image: object, target: BoxDict) -> object:
    return image, _with_record(target["boxes"], target), target["labels"]


def _is_unlabelled(raw: object) -> bool:
    return is_tuple(raw, 1, 2) or not isinstance(raw, tuple | list | Mapping)


def _split_unlabelled(raw: object) -> SampleParts:
    image, *rest = raw if isinstance(raw, tuple | list) else [raw]
    target = {"target": rest[0]} if rest else {}
    return SampleParts(image, target | _record_on(image), labelled=False)


def _join_unlabelled(raw: object, image: object, target: BoxDict) -> object:
    image = _with_record(image, target)
    return (image, *raw[1:]) if isinstance(raw, tuple | list) else image


def _with_record(carrier: object, target: BoxDict) -> object:
    """Attach the record to a part of a sample that has no dict. An array cannot hold one."""
    if not isinstance(carrier, np.ndarray):
        attach_records(BatchRecords([target[RECORD_KEY]]), carrier)
    return carrier


def _record_on(*carriers: object) -> dict[str, object]:
    record = find_record(*carriers)
    return {} if record is None else {RECORD_KEY: record}


# torchvision's VOCDetection: an XML file as nested dicts of strings


def _is_voc(raw: object) -> bool:
    annotation = _target_dict(raw).get("annotation")
    return isinstance(annotation, Mapping) and ("object" in annotation or "size" in annotation)


def _split_voc(raw: object) -> SampleParts:
    image, target = _image_and_target(raw)
    annotation = target["annotation"]
    objects = annotation.get("object") or []
    objects = [one for one in (objects if isinstance(objects, list) else [objects]) if one]
    sides = ("xmin", "ymin", "xmax", "ymax")
    corners = [[parse_number(str(one["bndbox"][side])) for side in sides] for one in objects]
    target["boxes"] = [from_voc_pixels(box) for box in corners]
    target["labels"] = [one["name"] for one in objects]
    for flag in ("difficult", "truncated"):
        target[flag] = [parse_flag(str(one.get(flag, ""))) for one in objects]
    if name := annotation.get("filename"):
        target.setdefault("image_id", PureWindowsPath(name).stem)
    size = declared_size(annotation.get("size") or {})
    classes = (BACKGROUND, *VOC_NAMES)
    parts = SampleParts(image, target, states_format=True, classes=classes, declared_size=size)
    parts.has_boxes_as_labelled = all(isinstance(one["bndbox"]["xmax"], str) for one in objects)
    return parts


# A record in Detectron2's standard format, which names its image file


def _is_detectron2(raw: object) -> bool:
    if not isinstance(raw, Mapping) or "file_name" not in raw:
        return False
    rows = raw.get("annotations", None if "image" in raw else [])
    return is_records(rows) and all("bbox_mode" in row for row in rows)


def _split_detectron2(raw: BoxDict) -> SampleParts:
    target, size, rows = dict(raw), declared_size(raw), raw.get("annotations")
    image = target.pop("image", ImageFile(raw["file_name"], upright=True))
    if rows is None:
        return SampleParts(image, target, labelled=False)
    target["boxes"] = [_detectron2_corners(row, size) for row in rows]
    target["labels"] = [row["category_id"] for row in rows]
    target["iscrowd"] = [bool(row.get("iscrowd")) for row in rows]
    parts = SampleParts(image, target, states_format=True, counts_from_zero=True)
    parts.columns = _with_coco_shapes(_as_columns(rows))
    parts.declared_size, parts.has_boxes_as_labelled = size, isinstance(image, ImageFile)
    return parts


def _detectron2_corners(row: BoxDict, size: Size | None) -> np.ndarray:
    box_format = _DETECTRON2_BOX_MODES.get(int(row["bbox_mode"]))
    if box_format is None:
        raise UNREADABLE_SAMPLE.exception("its boxes are rotated. Give axis-aligned ones.")
    if size is None and box_format.endswith("n"):
        raise UNREADABLE_SAMPLE.exception('its boxes are relative. Give its "height" and "width".')
    return to_xyxy(as_array([row["bbox"]]).astype(float), box_format, size or (1, 1))[0]


# A list of COCO's annotations: from torchvision's CocoDetection, or under "annotations"


def _coco_rows(raw: object) -> Any:
    if is_tuple(raw, 2) and isinstance(raw[1], list):
        return raw[1]
    return _target_dict(raw).get("annotations")


def _is_coco(raw: object) -> bool:
    rows = _coco_rows(raw)
    return is_records(rows) and all("bbox" in row and "category_id" in row for row in rows)


def _split_coco(raw: object) -> SampleParts:
    rows = _coco_rows(raw)
    image, target = _image_and_target(raw)
    target = target or {"target": rows}
    target["boxes"] = [row["bbox"] for row in rows]
    target["labels"] = [row["category_id"] for row in rows]
    target["iscrowd"] = [bool(row.get("iscrowd")) for row in rows]
    if all(row.get("area") is not None for row in rows):
        target["area"] = [row["area"] for row in rows]
    if len(rows) and "image_id" in rows[0]:
        target.setdefault("image_id", rows[0]["image_id"])
    size, columns = declared_size(target), _with_coco_shapes(_as_columns(rows))
    return SampleParts(image, target, box_format="xywh", declared_size=size, columns=columns)


# A row of a Hugging Face dataset, with its "objects" as columns or as a list


def _object_columns(raw: object) -> Mapping[str, object]:
    objects = _target_dict(raw).get("objects", {})
    if objects is None or is_records(objects):
        return _as_columns([] if objects is None else objects) or {"bbox": [], "category": []}
    return objects if isinstance(objects, Mapping) else {}


def _is_hugging_face(raw: object) -> bool:
    return not _object_columns(raw).keys().isdisjoint(OBJECTS_BOX_KEYS)


def _split_hugging_face(raw: object) -> SampleParts:
    image, target = _image_and_target(raw)
    columns = _with_coco_shapes(_object_columns(raw))
    for name, keys in (("boxes", OBJECTS_BOX_KEYS), ("labels", OBJECTS_LABEL_KEYS)):
        target[name] = next((columns[key] for key in keys if key in columns), None)
    target |= {name: columns[key] for key, name in OBJECTS_FIELDS.items() if key in columns}
    if isinstance(image, Mapping):  # a column of Image(decode=False)
        image = ImageFile(image["bytes"] or image["path"], upright=True)
    size = declared_size(target)
    return SampleParts(
        image, target, box_format="xywh", counts_from_zero=True, declared_size=size, columns=columns
    )


# TorchGeo's dict: "bbox_xyxy", "label", and in some datasets a "mask" for each box


def _split_torchgeo(raw: object) -> SampleParts:
    image, target = _image_and_target(raw)
    target["boxes"] = target["bbox_xyxy"]
    target.setdefault("labels", target.get("label"))
    if getattr(target.get("mask"), "ndim", 0) == 3 and len(target["mask"]) == len(target["boxes"]):
        target.setdefault("masks", target["mask"])
    return SampleParts(image, target, states_format=True)


# What an albumentations pipeline returns: "bboxes", with labels beside them or in each row


def _albumentations_labels(target: BoxDict) -> object:
    """The labels, or None if it is not clear where they are."""
    if "labels" in target:
        return target["labels"]
    if keys := [key for key in ALBUMENTATIONS_LABEL_KEYS if key in target]:
        return target[keys[0]] if len(keys) == 1 else None
    rows = target["bboxes"]
    has_one_more = all(hasattr(row, "__len__") and len(row) == 5 for row in rows)
    return [row[4] for row in rows] if has_one_more else None


def _is_albumentations(raw: object) -> bool:
    target = _target_dict(raw)
    return hasattr(target.get("bboxes"), "__len__") and _albumentations_labels(target) is not None


def _split_albumentations(raw: object) -> SampleParts:
    image, target = _image_and_target(raw)
    target["labels"] = _albumentations_labels(target)
    boxes = target.pop("bboxes")
    has_labels = len(boxes) > 0 and hasattr(boxes[0], "__len__") and len(boxes[0]) > 4
    target["boxes"] = [row[:4] for row in boxes] if has_labels else boxes
    return SampleParts(image, target)


# Samples that hold another form: under a key "target", or as a row of a DataFrame


def _is_nested(raw: object) -> bool:
    return isinstance(_target_dict(raw).get("target"), Mapping | list)


def _split_nested(raw: object) -> SampleParts:
    image, outer = _image_and_target(raw)
    inner = (image, outer["target"])
    parts = find_form(inner).split(inner)
    has_objects = not parts.target.keys().isdisjoint(("boxes", "corners")) or (
        parts.target.keys() >= {"masks", "labels"}
    )
    parts.target = outer | parts.target if has_objects else outer
    parts.labelled = True
    return parts


def _split_pandas_row(row: BoxDict) -> SampleParts:
    return find_form(dict(row)).split(dict(row))


SAMPLE_FORMS = [  # the first that matches is used
    SampleForm(lambda raw: "boxes" in _target_dict(raw), _split_dict),
    SampleForm(lambda raw: is_tuple(raw, 3), _split_triple, _join_triple),
    SampleForm(_is_voc, _split_voc),
    SampleForm(_is_detectron2, _split_detectron2),
    SampleForm(_is_coco, _split_coco),
    SampleForm(_is_hugging_face, _split_hugging_face),
    SampleForm(lambda raw: "bbox_xyxy" in _target_dict(raw), _split_torchgeo),
    SampleForm(_is_albumentations, _split_albumentations),
    SampleForm(_is_nested, _split_nested),
    SampleForm(lambda raw: type(raw).__name__ == "Series", _split_pandas_row),
    SampleForm(_has_dict, _split_dict),
    SampleForm(_is_unlabelled, _split_unlabelled, _join_unlabelled),
]
