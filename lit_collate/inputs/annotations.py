"""Reading a sample's boxes, labels and per-box fields, and noticing boxes under unknown keys."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lit_collate.inputs.sample_forms.base import is_records
from lit_collate.problems.codes import Code
from lit_collate.problems.messages import SampleRef, plural
from lit_collate.structures.arrays import UNREADABLE_SAMPLE, as_array, as_numbers
from lit_collate.structures.box_problems import BOX_OUTSIDE
from lit_collate.structures.boxes import to_xyxy
from lit_collate.structures.fields import box_field
from lit_collate.structures.geometry import Size
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import BOX_FORMATS

COUNT_MISMATCH = Code(
    "count-mismatch",
    "error",
    meaning="Boxes and their labels, fields or images differ in number.",
    fix="TODO",
)
BOXES_NOT_READ = Code(
    "boxes-not-read",
    "error or warning",
    meaning="No boxes were recognised in training, or some lie under an unknown key.",
    fix="TODO",
)
BOX_SHAPE = Code(
    "box-shape",
    "error",
    meaning="Boxes are not `(N, 4)`.",
    fix="Give (N, 4), with one row per box, and (0, 4) for none.",
)
LABEL_DTYPE = Code(
    "label-dtype",
    "error",
    meaning="Labels are not int64.",
    fix="TODO",
)

_BOX_WORD = re.compile("box|rect|roi|coord|bound", re.IGNORECASE)
_CORNER_KEYS = (
    {"xmin", "ymin"},
    {"x_min", "y_min"},
    {"x1", "y1"},
    {"left", "top"},
    {"x", "y", "w"},
)
_MAX_DEPTH = 3


def parse_boxes(values: Any, box_format: str, size: Size | None, ref: SampleRef) -> np.ndarray:
    """Float32 ``(N, 4)`` corners. ``size`` is the image's, if that is known yet."""
    if hasattr(values, "canvas_size"):  # torchvision's BoundingBoxes
        box_format, canvas = values.format.value.lower(), tuple(values.canvas_size)
        if box_format not in BOX_FORMATS:
            raise UNREADABLE_SAMPLE.exception(
                f"{ref} has rotated boxes ({box_format}). Give upright ones.", ref
            )
        if size not in (None, canvas) and values.numel():
            raise BOX_OUTSIDE.exception(
                f"{ref} has boxes for a canvas of {canvas} and an image of {size}. The image was "
                "resized without its boxes: pass both through the transform.",
                ref,
            )
    boxes = as_numbers(values, "boxes", ref)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        if boxes.size and boxes.shape != (4,):
            raise BOX_SHAPE.exception(
                f"{ref} has boxes of shape {boxes.shape}. Give (N, 4), with one row per box, and "
                "(0, 4) for none.",
                ref,
            )
        boxes = boxes.reshape(-1, 4)
    if box_format != "xyxy":
        boxes = to_xyxy(boxes.astype(np.float64), box_format, size or (1, 1))
    return boxes.astype(np.float32, copy=False)


def parse_labels(values: object, ref: SampleRef) -> np.ndarray:
    labels = as_numbers(values, "labels", ref)
    if labels.ndim != 1:
        if labels.size and labels.size not in (1, *labels.shape):
            raise UNREADABLE_SAMPLE.exception(
                f"{ref} has labels of shape {labels.shape}. Give one class number per box.", ref
            )
        labels = labels.reshape(-1)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise LABEL_DTYPE.exception(
            f"{ref} has the labels {labels[:5].tolist()}. Give whole class numbers.", ref
        )
    return labels.astype(np.int64, copy=False)


def parse_field(
    name: str, given: object, sample: Sample, kept_rows: np.ndarray | None, ref: SampleRef
) -> np.ndarray | None:
    """A per-box field with one row per box; None for an empty one whose row shape is unknown."""
    field, values, count = box_field(name), as_numbers(given, name, ref), len(sample.boxes)
    has_matrix_rows = field.moves in ("as pixels", "as points")
    if has_matrix_rows and not count and not values.size and values.ndim < 3:
        return None
    is_one_row = values.ndim == 0 or (has_matrix_rows and values.ndim == 2 and count == 1)
    if is_one_row:
        values = values[None]
    if len(values) > count and kept_rows is not None and kept_rows.max(initial=-1) < len(values):
        values = values[kept_rows]
    if len(values) != count:
        raise COUNT_MISMATCH.exception(
            f'{ref} has {plural(count, "box")} and {plural(len(values), "row")} of "{name}". '
            "Filter every per-box field with the same mask as the boxes.",
            ref,
        )
    if field.moves == "as pixels" and values.shape[1:] != sample.size:
        if not count:
            return None
        raise UNREADABLE_SAMPLE.exception(
            f"{ref} has masks of shape {values.shape} and an image of {sample.size}. Give (N, H, "
            "W) at the size of the image.",
            ref,
        )
    if field.moves == "as points" and (values.ndim != 3 or values.shape[2] not in (2, 3)):
        raise UNREADABLE_SAMPLE.exception(
            f"{ref} has keypoints of shape {values.shape}. Give (N, K, 3) or (N, K, 2).", ref
        )
    if field.dtype is not None:
        return values.astype(field.dtype, copy=False)
    if values.dtype != np.float64:
        return values
    is_empty_flag = not count and isinstance(field.default, bool)  # NumPy reads [] as float64
    return values.astype(bool if is_empty_flag else np.float32)  # Apple's GPUs have no float64


def find_box_like(value: Any, path: str = "", depth: int = 0) -> Iterator[str]:
    """The dotted path of each value that looks like boxes."""
    if isinstance(value, Mapping):
        if any(keys <= value.keys() for keys in _CORNER_KEYS):
            yield path or ", ".join(map(str, value))
        elif depth < _MAX_DEPTH:
            for key, part in value.items():
                yield from find_box_like(part, f"{path}.{key}" if path else str(key), depth + 1)
    elif is_records(value) and len(value):
        yield from find_box_like(value[0], path, depth)
    elif _looks_like_boxes(value, path):
        yield path


def _looks_like_boxes(value: Any, path: str) -> bool:
    """Rows of four numbers, perhaps with a label and a score; or one such row, by its name."""
    shape = getattr(value, "shape", None)
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == "object":
        try:
            shape = as_array(value).shape
        except (TypeError, ValueError):
            return False
    if shape is None or not 1 <= len(shape) <= 2 or not shape[0]:
        return False
    if len(shape) == 1:
        return shape[0] == 4 and _BOX_WORD.search(path) is not None
    return shape[1] in (4, 5, 6)
