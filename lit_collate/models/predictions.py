"""What both hosts do to a detector's output."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from lit_collate.core.batch import DetectionBatch
from lit_collate.core.errors import BatchError, DataWarning
from lit_collate.core.problems import make_problem, warn_of
from lit_collate.core.types import BoxDict, Prediction
from lit_collate.models.adapters.base import DetectorAdapter, traits_of
from lit_collate.models.adapters.hugging_face import HuggingFaceAdapter
from lit_collate.models.adapters.torchvision import TorchvisionAdapter
from lit_collate.models.precision import is_half

_FIELDS = ("boxes", "labels", "scores")
_MOST_NORMALISED = 2.0
"""Unclipped boxes in 0..1 reach past 1, and no batch's boxes all lie in its first two pixels."""


def checked_detections(
    adapter: DetectorAdapter, batch: Any, first_label: int = 1
) -> list[Prediction]:
    """What ``detect`` gives, less the background, which RetinaNet and FCOS score like a class."""
    images = len(batch) if isinstance(batch, DetectionBatch) else len(batch[0])
    found: object = adapter.detect(batch) if images else []
    if (
        not isinstance(found, Sequence)
        or len(found) != images
        or not all(isinstance(one, Mapping) and one.keys() >= set(_FIELDS) for one in found)
    ):
        raise BatchError(
            f"The model must give a list of {images} dicts, one per image, with boxes, labels and "
            "scores. Give it the members of a DetectorAdapter, and have detect return that."
        )
    if any(is_half(one["boxes"].dtype) for one in found):
        warnings.warn(
            "The model gives its boxes in half precision, where bfloat16 counts in steps of 4 "
            "pixels past 512. Cast its head's output with .float() before decoding and NMS.",
            DataWarning,
            stacklevel=1,
        )
    if found and not isinstance(adapter, TorchvisionAdapter | HuggingFaceAdapter):
        _warn_of_other_conventions(found, first_label, adapter.num_classes)
    return [select_rows(one, one["labels"] >= first_label) for one in found]


def _warn_of_other_conventions(
    found: Sequence[BoxDict], first_label: int, num_classes: int | None
) -> None:
    """A user's own ``detect`` with the wrong kind of boxes or labels would only score low."""
    boxes = torch.cat([one["boxes"].reshape(-1, 4) for one in found])
    if len(boxes) and 0 < boxes.abs().max() <= _MOST_NORMALISED:
        warn_of(make_problem("box-normalised", "detections"))
    elif (boxes[:, 2:] < boxes[:, :2]).any():
        warn_of(make_problem("box-inverted", "detections"))
    if any((one["labels"] < first_label).any() for one in found):
        warn_of(make_problem("label-background", "detections", first=first_label))
    if num_classes is not None and any((one["labels"] >= num_classes).any() for one in found):
        warn_of(make_problem("label-range", "detections", classes=num_classes))


def select_rows(prediction: BoxDict, rows: Tensor) -> Prediction:
    """Values that have no row per box, such as an id, stay as they are."""
    count = len(prediction["boxes"])
    selected = {
        name: value[rows] if isinstance(value, Tensor) and value.shape[:1] == (count,) else value
        for name, value in prediction.items()
    }
    return cast(Prediction, selected)


def with_names(found: Prediction, classes: Sequence[str]) -> Prediction:
    """A label that has no name is named by its number."""
    labels = found["labels"].tolist()
    names = [classes[label] if 0 <= label < len(classes) else str(label) for label in labels]
    return cast(Prediction, {**found, "names": names})


def warn_of_dense_images(adapter: DetectorAdapter, most_boxes: int) -> None:
    cap = traits_of(adapter).max_detections
    if cap is not None and most_boxes > cap:
        warn_of(make_problem("detections-capped", "model", boxes=most_boxes, cap=cap))
