"""Converting a sample's boxes, labels and per-box fields to arrays, and checking their shapes."""

from typing import Any

import numpy as np

from lit_collate.inputs.shapes import coco_masks, corners_error, masks_error
from lit_collate.problems import Code, Problem, SampleRef, plural
from lit_collate.structures.arrays import UNREADABLE_SAMPLE, as_numbers
from lit_collate.structures.box_problems import BOX_OUTSIDE
from lit_collate.structures.boxes import to_xyxy
from lit_collate.structures.fields import SHAPE_FIELDS, box_field
from lit_collate.structures.geometry import Size
from lit_collate.structures.sample import COUNT_MISMATCH, Sample
from lit_collate.structures.types import BOX_FORMATS

BOXES_NOT_READ = Code(
    "boxes-not-read",
    "error",
    meaning="No boxes were recognised in training, or some are under an unknown key.",
    fix='Put them under `"boxes"` and `"labels"`, or say where they are with `keys=`.',
)
BOX_SHAPE = Code(
    "box-shape",
    "error",
    meaning="Boxes do not have the shape `(N, 4)`.",
    fix="Give one row of four numbers per box, and the shape `(0, 4)` for none.",
)
LABEL_DTYPE = Code(
    "label-dtype",
    "error",
    meaning="Labels are not whole numbers, or a batch's labels are not int64.",
    fix="Give whole class numbers. In a collate of your own, convert them with `labels.long()`.",
)


def other_canvas_problem(ref: SampleRef, canvas: Size, size: Size) -> Problem:
    return BOX_OUTSIDE.error(
        f"{ref} has boxes for a canvas of {canvas} and an image of {size}. The image was resized "
        "without its boxes: pass both through the transform.",
        ref,
    )


def fractional_labels_problem(ref: SampleRef, labels: list[float]) -> Problem:
    return LABEL_DTYPE.error(f"{ref} has the labels {labels[:5]}. Give whole class numbers.", ref)


def row_count_problem(ref: SampleRef, boxes: int, field: str, rows: int) -> Problem:
    return COUNT_MISMATCH.error(
        f'{ref} has {plural(boxes, "box")} and {plural(rows, "row")} of "{field}". Filter every '
        "per-box field with the same mask as the boxes.",
        ref,
    )


def stated_format(boxes: Any) -> tuple[str, Size] | None:
    """The format and the canvas of torchvision's ``BoundingBoxes``; None for other boxes."""
    if not hasattr(boxes, "canvas_size"):
        return None
    return boxes.format.value.lower(), tuple(boxes.canvas_size)


def parse_boxes(values: object, box_format: str, size: Size | None, ref: SampleRef) -> np.ndarray:
    """Convert boxes to float32 ``(N, 4)`` corners. ``size`` is the image's, if that is known."""
    boxes = as_numbers(values, "boxes", ref)
    if stated := stated_format(values):
        box_format, canvas = stated
        if box_format not in BOX_FORMATS:
            raise UNREADABLE_SAMPLE.exception(
                f"{ref} has rotated boxes ({box_format}). Give axis-aligned ones.", ref
            )
        if size is not None and size != canvas and boxes.size:
            raise other_canvas_problem(ref, canvas, size).exception()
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
    """Convert numeric labels to int64 ``(N,)``."""
    labels = as_numbers(values, "labels", ref)
    if labels.ndim != 1:
        if labels.size and labels.size not in (1, *labels.shape):
            raise UNREADABLE_SAMPLE.exception(
                f"{ref} has labels of shape {labels.shape}. Give one class number per box.", ref
            )
        labels = labels.reshape(-1)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise fractional_labels_problem(ref, labels.tolist()).exception()
    return labels.astype(np.int64, copy=False)


def parse_field(
    name: str, given: object, sample: Sample, kept_rows: np.ndarray | None, ref: SampleRef
) -> np.ndarray | None:
    """Convert a per-box field to one row per box; None if it is empty and has no row shape.

    ``kept_rows`` are the rows that a `SquareResize` kept, for a field that it did not know.
    """
    field, count = box_field(name), len(sample.boxes)
    encoded = coco_masks(given, sample.size, ref) if name == "masks" else None
    values = as_numbers(given, name, ref) if encoded is None else encoded
    has_matrix_rows = name in SHAPE_FIELDS
    if has_matrix_rows and not count and not values.size and values.ndim < 3:
        return None
    is_one_row = values.ndim == 0 or (has_matrix_rows and values.ndim == 2 and count == 1)
    if is_one_row:
        values = values[None]
    if len(values) > count and kept_rows is not None and kept_rows.max(initial=-1) < len(values):
        values = values[kept_rows]
    if len(values) != count:
        raise row_count_problem(ref, count, name, len(values)).exception()
    if encoded is not None:
        return values
    if name == "masks" and values.shape[1:] != sample.size:
        if not count:
            return None
        raise masks_error(values.shape, sample.size, ref)
    if name == "keypoints" and (values.ndim != 3 or values.shape[2] not in (2, 3)):
        raise UNREADABLE_SAMPLE.exception(
            f"{ref} has keypoints of shape {values.shape}. Give (N, K, 3) or (N, K, 2).", ref
        )
    if name == "corners" and values.shape[1:] != (4, 2):
        raise corners_error(values.shape, ref)
    if field.dtype is not None:
        values = values.astype(field.dtype, copy=False)
    elif values.dtype == np.float64:  # NumPy reads [] so, and Apple's GPUs have no such type
        is_empty_flag = not count and isinstance(field.default, bool)
        values = values.astype(bool if is_empty_flag else np.float32)
    return field.encode(values)
