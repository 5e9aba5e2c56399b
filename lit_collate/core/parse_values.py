"""Converting and checking a sample's boxes, labels and per-box fields."""

from typing import Any

import numpy as np

from lit_collate.core.boxes import to_xyxy
from lit_collate.core.errors import SampleRef
from lit_collate.core.fields import box_field
from lit_collate.core.geometry import Size
from lit_collate.core.numbers import as_numbers
from lit_collate.core.problems import batch_error
from lit_collate.core.sample import Sample
from lit_collate.core.types import BOX_FORMATS
from lit_collate.core.wording import plural


def parse_boxes(values: Any, box_format: str, size: Size | None, ref: SampleRef) -> np.ndarray:
    """Float32 ``(N, 4)`` corners. ``size`` is the image's, if that is known yet."""
    if hasattr(values, "canvas_size"):  # torchvision's BoundingBoxes
        box_format, canvas = values.format.value.lower(), tuple(values.canvas_size)
        if box_format not in BOX_FORMATS:
            raise batch_error("unreadable-sample", "rotated boxes", ref, format=box_format)
        if size not in (None, canvas) and values.numel():
            raise batch_error("box-outside", "canvas", ref, canvas=canvas, size=size)
    boxes = as_numbers(values, "boxes", ref)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        if boxes.size and boxes.shape != (4,):
            raise batch_error("box-shape", "any", ref, shape=boxes.shape)
        boxes = boxes.reshape(-1, 4)
    if box_format != "xyxy":
        boxes = to_xyxy(boxes.astype(np.float64), box_format, size or (1, 1))
    return boxes.astype(np.float32, copy=False)


def parse_labels(values: object, ref: SampleRef) -> np.ndarray:
    labels = as_numbers(values, "labels", ref)
    if labels.ndim != 1:
        if labels.size and labels.size not in (1, *labels.shape):
            raise batch_error("unreadable-sample", "labels", ref, shape=labels.shape)
        labels = labels.reshape(-1)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise batch_error("label-dtype", "fractions", ref, labels=labels[:5].tolist())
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
        counts = {"boxes": plural(count, "box"), "rows": plural(len(values), "row")}
        raise batch_error("count-mismatch", "field", ref, name=name, **counts)
    if field.moves == "as pixels" and values.shape[1:] != sample.size:
        if not count:
            return None
        raise batch_error("unreadable-sample", "masks", ref, shape=values.shape, size=sample.size)
    if field.moves == "as points" and (values.ndim != 3 or values.shape[2] not in (2, 3)):
        raise batch_error("unreadable-sample", "keypoints", ref, shape=values.shape)
    if field.dtype is not None:
        return values.astype(field.dtype, copy=False)
    if values.dtype != np.float64:
        return values
    is_empty_flag = not count and isinstance(field.default, bool)  # NumPy reads [] as float64
    return values.astype(bool if is_empty_flag else np.float32)  # Apple's GPUs have no float64
