"""Reading the many forms in which a data set may give a sample."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from lit_collate.core.boxes import BOX_FORMATS, to_xyxy
from lit_collate.core.errors import BatchError, plural
from lit_collate.core.geometry import Size
from lit_collate.core.pixels import as_chw
from lit_collate.core.sample import PER_BOX, Sample, plain_id, sample_name

RECORD_KEY = "square_resize"
_NEED_PARSING = frozenset((*PER_BOX, RECORD_KEY))
_READY_TYPES = (np.dtype(np.float32), np.dtype(np.int64), 1)
_MISNAMED_BOXES = ("bbox", "bboxes", "box", "bounding_boxes", "gt_boxes")


class ResizeRecord:
    """What a `SquareResize` leaves in a target, for the collate to pick up.

    A plain class, so that transforms and precision plugins pass it by without looking inside.
    """

    def __init__(self, sample: Sample, rows: np.ndarray) -> None:
        self.size, self.geometry = sample.size, sample.geometry
        self.truth, self.changes = sample.truth, sample.changes
        self.rows = rows
        """The rows that were kept, for per-box fields that only the collate is told about."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Let loops that move every value of a target to a device go on working."""
        return self


default_collate_fn_map[ResizeRecord] = lambda records, **_: list(records)


def split_sample(raw: Any) -> tuple[Any, dict[str, Any], bool]:
    """The image, a new dict of all else, and whether the sample is labelled for detection."""
    if isinstance(raw, tuple | list):
        if len(raw) == 2 and isinstance(raw[1], Mapping):
            return raw[0], dict(raw[1]), True
        if len(raw) not in (1, 2, 3):
            raise BatchError(
                f"has {len(raw)} parts. Return (image, target_dict) or (image, boxes, labels); "
                "ids and anything else can go in the dict."
            )
        image = raw[0]
        target = dict(zip(("boxes", "labels") if len(raw) == 3 else ("target",), raw[1:]))
    elif isinstance(raw, Mapping):
        if "image" not in raw:
            raise BatchError(f'has the keys {list(raw)}. Put its image under "image".')
        target = dict(raw)
        return target.pop("image"), target, bool(target.keys() - {RECORD_KEY})
    else:
        image, target = raw, {}
    for carrier in (target.get("boxes"), image):
        if record := getattr(carrier, RECORD_KEY, None):
            target[RECORD_KEY] = record
    return image, target, "boxes" in target


def as_sample(
    raw: Any, box_format: str = "xyxy", per_box: Collection[str] = (), position: int | None = None
) -> Sample:
    """Parse a sample. Its structure is checked here, its coordinates by `Sample.clean`."""
    if isinstance(raw, Sample):
        return raw
    if box_format == "xyxy" and not per_box and (sample := _ready(raw)):
        return sample
    target: dict[str, Any] = {}
    try:
        image, target, labelled = split_sample(raw)
        image = as_chw(image)
        return _parse(image, target, labelled, box_format, per_box)
    except BatchError as error:
        raise of_sample(error, position, target) from None


def _ready(raw: Any) -> Sample | None:
    """A sample that needs no conversion, read in a third of the time. None for any other."""
    try:
        image, target = raw if type(raw) is tuple else ()
        meta = target.copy()
        boxes, labels = meta.pop("boxes"), meta.pop("labels")
        if not type(image) is type(boxes) is type(labels) is Tensor:
            return None
        (channels, height, width), boxes, labels = image.shape, boxes.numpy(), labels.numpy()
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError):
        return None
    if (
        channels == 3
        and height * width
        and (boxes.dtype, labels.dtype, labels.ndim) == _READY_TYPES
        and boxes.shape == (len(labels), 4)
        and _NEED_PARSING.isdisjoint(meta)
    ):
        return Sample(image, (height, width), boxes, labels, {}, meta)
    return None


def of_sample(error: BatchError, position: int | None, target: Mapping[str, Any]) -> BatchError:
    """Put the sample's name into a message that reads ``[code] has ...``."""
    name = sample_name(position, plain_id(target.get("image_id")))
    return BatchError(str(error).replace("has ", f"{name} has ", 1))


def _parse(
    image: Tensor, target: dict[str, Any], labelled: bool, box_format: str, per_box: Collection[str]
) -> Sample:
    size = image.shape[1], image.shape[2]
    record = target.pop(RECORD_KEY, None)
    if "boxes" not in target and (misnamed := [key for key in _MISNAMED_BOXES if key in target]):
        raise BatchError(f'has the key "{misnamed[0]}" but no "boxes". Rename it to "boxes".')
    boxes = as_boxes(target.pop("boxes", None), "xyxy" if record else box_format, size)
    labels = _labels(target.pop("labels", None))
    if len(labels) != len(boxes):
        raise BatchError(
            f"[count-mismatch] has {plural(len(boxes), 'box')} and "
            f"{plural(len(labels), 'label')}. Give one label a box, "
            'under "boxes" and "labels", and filter both with the same mask.'
        )
    sample = Sample(image, size, boxes, labels, {}, target, labelled)
    for name in (*PER_BOX, *per_box):
        if name in target and (values := target.pop(name)) is not None:
            values = _field(name, values, sample, record.rows if record else None)
            if values is not None:
                sample.fields[name] = values
    if record and record.size == size:  # otherwise a later transform has outdated it
        sample.geometry, sample.truth = record.geometry, record.truth
        sample.changes = dict(record.changes)
    return sample


def _numbers(values: Any, name: str) -> np.ndarray:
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
        raise BatchError(f"has {name} in rows of unequal length. Give one row a box.") from None
    if array.dtype.kind not in "biuf":
        if not array.size:
            return np.zeros(0)
        raise BatchError(
            f"has {name} that are not numbers, e.g. {array.reshape(-1)[:1].tolist()[0]!r}. "
            "Convert them to numbers in the data set."
        )
    return array


def as_boxes(values: Any, box_format: str, size: Size | None) -> np.ndarray:
    """Float32 ``(N, 4)`` corners. ``size`` is the image's, if that is known yet."""
    if hasattr(values, "canvas_size"):
        box_format = values.format.value.lower()
        if box_format not in BOX_FORMATS:
            raise BatchError(f"has rotated boxes ({box_format}). Give upright ones.")
        if size not in (None, tuple(values.canvas_size)) and values.numel():
            raise BatchError(
                f"[box-outside] has boxes for a canvas of {tuple(values.canvas_size)} and an "
                f"image of {size}. "
                "The image was resized without its boxes: pass both through the transform."
            )
    boxes = _numbers(values, "boxes")
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        if boxes.size and boxes.shape != (4,):
            raise BatchError(
                f"[box-shape] has boxes of shape {boxes.shape}. Give (N, 4): one row a box."
            )
        boxes = boxes.reshape(-1, 4)
    if box_format != "xyxy":
        boxes = to_xyxy(boxes.astype(np.float64), box_format, size or (1, 1))
    return boxes.astype(np.float32, copy=False)


def _labels(values: Any) -> np.ndarray:
    labels = _numbers(values, "labels")
    if labels.ndim != 1:
        if labels.size and labels.size not in (1, *labels.shape):
            raise BatchError(f"has labels of shape {labels.shape}. Give one class number a box.")
        labels = labels.reshape(-1)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise BatchError(
            f"[label-dtype] has the labels {labels[:5].tolist()}. Give whole class numbers."
        )
    return labels.astype(np.int64, copy=False)


def _field(name: str, given: Any, sample: Sample, rows: np.ndarray | None) -> np.ndarray | None:
    """A per-box field with one row a box; None for an empty one whose row shape is unknown."""
    values, count = _numbers(given, name), len(sample.boxes)
    if not count and not values.size and values.ndim < 3 and name in ("masks", "keypoints"):
        return None
    if not values.ndim or (name in ("masks", "keypoints") and values.ndim == 2 and count == 1):
        values = values[None]
    if len(values) > count and rows is not None and rows.max(initial=-1) < len(values):
        values = values[rows]
    if len(values) != count:
        raise BatchError(
            f"[count-mismatch] has {plural(count, 'box')} and {plural(len(values), 'row')} of "
            f'"{name}". '
            "Filter every per-box field with the same mask as the boxes."
        )
    if name == "masks" and values.shape[1:] != sample.size:
        if not count:
            return None
        raise BatchError(
            f"has masks of shape {values.shape} and an image of {sample.size}. "
            "Give (N, H, W) at the size of the image."
        )
    if name == "keypoints" and (values.ndim != 3 or values.shape[2] not in (2, 3)):
        raise BatchError(f"has keypoints of shape {values.shape}. Give (N, K, 3) or (N, K, 2).")
    return values.astype(np.float32, copy=False) if name in ("area", "keypoints") else values
