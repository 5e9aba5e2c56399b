"""Run a detector and check its detections, in the same way for Lightning and fastai."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lit_collate.models.adapters import BuiltInAdapter
from lit_collate.models.adapters.base import (
    MODEL_OUTPUT,
    AnyBatch,
    DetectorAdapter,
    keeping_modes,
    traits_of,
)
from lit_collate.models.adapters.hugging_face import is_detector
from lit_collate.models.precision import MODEL_PRECISION, is_half
from lit_collate.problems import Code, plural
from lit_collate.structures.arrays import as_array
from lit_collate.structures.batch import DetectionBatch, on_tiles, records_of
from lit_collate.structures.box_problems import BOX_NORMALISED
from lit_collate.structures.carrier import COLUMNS
from lit_collate.structures.classes import LABEL_BACKGROUND, LABEL_RANGE
from lit_collate.structures.devices import cpu_values, to_cpu, to_device
from lit_collate.structures.fields import SHAPE_FIELDS
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.targets import Prediction
from lit_collate.structures.tile_detection import detect_in_tiles, fullest_tile
from lit_collate.structures.types import BoxDict

DETECTIONS_CAPPED = Code(
    "detections-capped",
    "warning",
    meaning="An image has more objects than a DETR has queries, so it cannot find them all.",
    fix="Build the model with more queries.",
)

_SHAPES: dict[str, tuple[str, list[tuple[int, ...]]]] = {  # each form, and how its shape may end
    "masks": ("(N, H, W)", []),
    "keypoints": ("(N, K, 3)", [(2,), (3,)]),
    "corners": ("(N, 4, 2)", [(4, 2)]),
}
_USUAL_CAP = 100
_MOST_NORMALISED = 2.0
"""The limit up to which boxes count as normalised. Unclipped ones can exceed 1."""


def checked_detections(
    adapter: DetectorAdapter,
    batch: AnyBatch,
    first_label: int = 1,
    most_objects: int = 0,
    is_learning: bool = False,
) -> list[Prediction]:
    """Run ``detect``, check its result and drop the background, which some models detect.

    The tiles of large images are run too, and merged in. ``most_objects`` is the most that a
    training image had. A model that ``is_learning`` may still give any boxes.
    """
    records = records_of(batch) or BatchRecords()
    images: Tensor | Sequence[Tensor]
    if isinstance(batch, DetectionBatch):
        images, normalisation = batch.images, batch.normalisation
        counts = cpu_values(batch.mask).sum(dim=1).tolist()
    else:
        images, normalisation = batch[0], records.normalisation
        counts = [len(target.get("boxes", ())) for target in batch[1]] or [0] * len(images)
    tiled = {position: one for position, one in enumerate(records) if one.tiles is not None}
    for position, record in tiled.items():
        counts[position] = fullest_tile(record)
    # Each image has its own cap, so that no result depends on the rest of its batch.
    caps = [_cap_for(adapter, max(count, most_objects)) for count in counts]
    detect = {cap: partial(_detect, _with_cap(adapter, cap)) for cap in caps}
    check = partial(_checked, adapter, first_label, is_learning)
    runs = {cap: check(detect[cap](batch)) for cap in detect}
    found = [runs[cap][position] for position, cap in enumerate(caps)]
    detects = {position: on_tiles(detect[caps[position]]) for position in tiled}
    return detect_in_tiles(detects, records, images, found, normalisation, check)


def _checked(
    adapter: DetectorAdapter, first_label: int, is_learning: bool, found: Sequence[BoxDict]
) -> list[Prediction]:
    if any(is_half(one["boxes"].dtype) for one in found):
        MODEL_PRECISION.warn(
            "The model gives its boxes in half precision, where bfloat16 counts in steps of 4 "
            "pixels past 512. Cast its head's output with .float() before decoding and NMS."
        )
    boxes, labels = to_cpu([[one["boxes"] for one in found], [one["labels"] for one in found]])
    if found and not isinstance(adapter, BuiltInAdapter):
        _check_boxes(torch.cat([rows.reshape(-1, 4) for rows in boxes]), is_learning)
        _check_labels(torch.cat(labels), first_label, adapter.num_classes)
    return select_in_each(found, [rows >= first_label for rows in labels])


def with_cap_for(adapter: DetectorAdapter, objects: int) -> DetectorAdapter:
    """Give the adapter that `checked_detections` runs on an image of so many objects."""
    return _with_cap(adapter, _cap_for(adapter, objects))


def _cap_for(adapter: DetectorAdapter, objects: int) -> int | None:
    """The number of detections to keep for so many objects. None if the adapter's own stays.

    A cap that the user gave stays, and so does one below the usual, which is the user's too.
    """
    if objects <= _USUAL_CAP or not isinstance(adapter, BuiltInAdapter):
        return None
    own = adapter.traits.max_detections
    if adapter.options.max_detections or own is None or not _USUAL_CAP <= own < objects:
        return None
    cap = math.ceil(2 * objects / _USUAL_CAP) * _USUAL_CAP
    if (limit := traits_of(_with_cap(adapter, cap)).max_detections or cap) < objects:
        DETECTIONS_CAPPED.warn(
            f"The model has {limit} queries, and the data has images with more objects, so it "
            "cannot find them all. Build it with more queries."
        )
    return cap


def _with_cap(adapter: DetectorAdapter, cap: int | None) -> DetectorAdapter:
    if cap is None or not isinstance(adapter, BuiltInAdapter):
        return adapter
    return type(adapter)(adapter.model, adapter.options._replace(max_detections=cap))


def _detect(adapter: DetectorAdapter, batch: AnyBatch) -> Sequence[Prediction]:
    images = len(batch if isinstance(batch, DetectionBatch) else batch[0])
    found: object = adapter.detect(cast(DetectionBatch, batch))
    if (
        not isinstance(found, Sequence)
        or len(found) != images
        or not all(isinstance(one, Mapping) and one.keys() >= set(COLUMNS) for one in found)
    ):
        raise MODEL_OUTPUT.exception(
            f"The model must give a list of {images} dicts, one per image, with boxes, labels and "
            "scores. Give it the members of a DetectorAdapter, and have detect return that."
        )
    for one in found:
        _check_shapes(one)
    return found


def _check_shapes(found: BoxDict) -> None:
    count = len(found["boxes"])
    for name in filter(found.__contains__, SHAPE_FIELDS):
        shape, (form, row_ends) = tuple(np.shape(found[name])), _SHAPES[name]
        fits = not row_ends or (len(shape) == 3 and any(shape[-len(e) :] == e for e in row_ends))
        if shape[:1] != (count,) or (count and not fits):
            raise MODEL_OUTPUT.exception(
                f'The model gives {plural(count, "box")}, and "{name}" of shape {shape}. Give '
                f"them as {form}, with one row per box."
            )


def _check_boxes(boxes: Tensor, is_learning: bool) -> None:
    """Notice a wrong box format, which would otherwise only score low."""
    if len(boxes) and 0 < boxes.abs().max() <= _MOST_NORMALISED:
        problem = BOX_NORMALISED.error(
            "The model's detect gives boxes that look normalised to 0..1. Give them in the pixels "
            "of batch.images."
        )
        if not is_learning:
            raise problem.exception()
        MODEL_OUTPUT.warn(f"{problem.message} An untrained model may still give such boxes.")
    elif (boxes[:, 2:] < boxes[:, :2]).any():
        MODEL_OUTPUT.warn(
            "The model's detect gives boxes with x2 < x1 or y2 < y1, which can match no object. "
            "Give x1, y1, x2, y2. If it does, an untrained model may still give such boxes."
        )


def _check_labels(labels: Tensor, first_label: int, num_classes: int | None) -> None:
    if (labels < first_label).any():
        raise LABEL_BACKGROUND.exception(
            f"The model's detect gives labels below {first_label}. If its classes count from 0, "
            "add 1. If they are background, leave them out in detect."
        )
    if num_classes is not None and (labels >= num_classes).any():
        raise LABEL_RANGE.exception(
            f"The model's detect gives labels of {num_classes} or more, and "
            f"num_classes={num_classes}. Number its detections as the batch's labels are. "
            "num_classes counts the background."
        )


def select_rows(prediction: BoxDict, rows: Tensor) -> Prediction:
    """Select detections. Values with no row per box, such as an id, stay as they are."""
    count = len(prediction["boxes"])
    selected = dict(prediction)
    for name, value in prediction.items():
        if isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (count,):
            is_beside = isinstance(value, Tensor) and value.device == rows.device
            selected[name] = value[rows if is_beside else as_array(rows)]
    return cast(Prediction, selected)


def select_in_each(found: Sequence[BoxDict], kept: Sequence[Tensor]) -> list[Prediction]:
    """Select each image's detections by a mask on the CPU, without waiting for their device."""
    rows = [mask.nonzero()[:, 0] for mask in kept]
    return list(map(select_rows, found, to_device(rows, found[0]["boxes"].device))) if found else []


def with_names(found: Prediction, classes: Sequence[str]) -> Prediction:
    """Add the ``names`` of the labels. A label without a name gets its number."""
    labels = found["labels"].tolist()
    names = [classes[label] if 0 <= label < len(classes) else str(label) for label in labels]
    return cast(Prediction, {**found, "names": names})


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run in evaluation mode, without gradients."""
    with keeping_modes(model), torch.no_grad():
        model.eval()
        yield


def leave_evaluation_mode(model: nn.Module) -> None:
    """Undo the evaluation mode that ``from_pretrained`` sets, which Lightning would keep."""
    for module in model.modules():
        if not module.training and (module is model or is_detector(module)):
            module.train()
