"""Turning what a dataset gives into a `Sample`. This checks structure, not coordinates."""

from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Tensor

from lit_collate.core.boxes import to_xyxy
from lit_collate.core.errors import SampleRef
from lit_collate.core.fields import BOX_FIELDS, box_field
from lit_collate.core.geometry import Size
from lit_collate.core.origin import ORIGIN_KEY, Origin, plain_id
from lit_collate.core.pixels import as_chw
from lit_collate.core.problems import batch_error
from lit_collate.core.sample import Sample
from lit_collate.core.sample_forms import find_form
from lit_collate.core.sample_forms.base import SampleParts
from lit_collate.core.types import BOX_FORMATS, BoxFormat
from lit_collate.core.wording import plural

_NEED_PARSING = frozenset((*BOX_FIELDS, ORIGIN_KEY))
_READY_TYPES = (np.dtype(np.float32), np.dtype(np.int64), 1)
_MISNAMED_BOXES = ("bbox", "bboxes", "box", "bounding_boxes", "gt_boxes")


def parse_sample(
    raw: object,
    box_format: BoxFormat = "xyxy",
    per_box: Collection[str] = (),
    position: int | None = None,
) -> Sample:
    """Read a sample in any form of the table of forms."""
    if isinstance(raw, Sample):
        return raw
    if box_format == "xyxy" and not per_box and (sample := _parse_ready(raw)):
        return sample
    return parse_parts(find_form(raw, position).split(raw), box_format, per_box, position)


def _parse_ready(raw: Any) -> Sample | None:
    """A sample that needs no conversion, read in a third of the time. None for any other."""
    if type(raw) is not tuple:
        return None
    try:
        image, target = raw
        meta = target.copy()
        boxes, labels = meta.pop("boxes"), meta.pop("labels")
        if (type(image), type(boxes), type(labels)) != (Tensor, Tensor, Tensor):
            return None
        (channels, height, width), boxes, labels = image.shape, boxes.numpy(), labels.numpy()
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError):
        return None
    if (
        channels == 3
        and height * width > 0
        and (boxes.dtype, labels.dtype, labels.ndim) == _READY_TYPES
        and boxes.shape == (len(labels), 4)
        and _NEED_PARSING.isdisjoint(meta)
    ):
        origin = Origin(plain_id(meta.get("image_id")))
        return Sample(image, (height, width), boxes, labels, {}, meta, origin)
    return None


def parse_parts(
    parts: SampleParts,
    box_format: BoxFormat = "xyxy",
    per_box: Collection[str] = (),
    position: int | None = None,
) -> Sample:
    """Convert and check the parts of a sample."""
    meta = dict(parts.target)
    ref = SampleRef(position, plain_id(meta.get("image_id")))
    image = as_chw(parts.image, ref)
    size = image.shape[1], image.shape[2]
    earlier: Origin | None = meta.pop(ORIGIN_KEY, None)
    if "boxes" not in meta and (misnamed := [key for key in _MISNAMED_BOXES if key in meta]):
        raise batch_error("unreadable-sample", "misnamed boxes", ref, key=misnamed[0])

    boxes = parse_boxes(meta.pop("boxes", None), "xyxy" if earlier else box_format, size, ref)
    labels = _parse_labels(meta.pop("labels", None), ref)
    if len(labels) != len(boxes):
        counts = {"boxes": plural(len(boxes), "box"), "labels": plural(len(labels), "label")}
        raise batch_error("count-mismatch", "labels", ref, **counts)

    sample = Sample(image, size, boxes, labels, {}, meta, _continue_origin(earlier, size))
    sample.origin.id, sample.origin.labelled = ref.id, parts.labelled
    kept_rows = earlier.kept_rows if earlier else None
    for name in (*BOX_FIELDS, *per_box):
        given = meta.pop(name, None)
        values = None if given is None else _parse_field(name, given, sample, kept_rows, ref)
        if values is not None:
            sample.fields[name] = values
    return sample


def _continue_origin(earlier: Origin | None, size: Size) -> Origin:
    """A transform's record, unless a later transform has changed the size and so outdated it."""
    if earlier is not None and earlier.geometry is not None and earlier.geometry.canvas == size:
        return earlier.copy()
    return Origin()


def _as_numbers(values: Any, name: str, ref: SampleRef) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values if type(values) is Tensor else values.as_subclass(Tensor)
        try:
            return values.numpy()
        except (TypeError, RuntimeError):  # bfloat16, on a device, or part of a graph
            values = values.detach().cpu()
            return (values.float() if values.is_floating_point() else values).numpy()
    try:
        array = np.asarray(() if values is None else values)
    except ValueError:
        raise batch_error("unreadable-sample", "ragged", ref, name=name) from None
    if array.dtype.kind in "biuf":
        return array
    if not array.size:
        return np.zeros(0)
    example = array.reshape(-1)[:1].tolist()[0]
    raise batch_error("unreadable-sample", "not numbers", ref, name=name, example=example)


def parse_boxes(values: Any, box_format: str, size: Size | None, ref: SampleRef) -> np.ndarray:
    """Float32 ``(N, 4)`` corners. ``size`` is the image's, if that is known yet."""
    if hasattr(values, "canvas_size"):  # torchvision's BoundingBoxes
        box_format, canvas = values.format.value.lower(), tuple(values.canvas_size)
        if box_format not in BOX_FORMATS:
            raise batch_error("unreadable-sample", "rotated boxes", ref, format=box_format)
        if size not in (None, canvas) and values.numel():
            raise batch_error("box-outside", "canvas", ref, canvas=canvas, size=size)
    boxes = _as_numbers(values, "boxes", ref)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        if boxes.size and boxes.shape != (4,):
            raise batch_error("box-shape", "any", ref, shape=boxes.shape)
        boxes = boxes.reshape(-1, 4)
    if box_format != "xyxy":
        boxes = to_xyxy(boxes.astype(np.float64), box_format, size or (1, 1))
    return boxes.astype(np.float32, copy=False)


def _parse_labels(values: object, ref: SampleRef) -> np.ndarray:
    labels = _as_numbers(values, "labels", ref)
    if labels.ndim != 1:
        if labels.size and labels.size not in (1, *labels.shape):
            raise batch_error("unreadable-sample", "labels", ref, shape=labels.shape)
        labels = labels.reshape(-1)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise batch_error("label-dtype", "fractions", ref, labels=labels[:5].tolist())
    return labels.astype(np.int64, copy=False)


def _parse_field(
    name: str, given: object, sample: Sample, kept_rows: np.ndarray | None, ref: SampleRef
) -> np.ndarray | None:
    """A per-box field with one row per box; None for an empty one whose row shape is unknown."""
    field, values, count = box_field(name), _as_numbers(given, name, ref), len(sample.boxes)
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
    return values if field.dtype is None else values.astype(field.dtype, copy=False)
