"""What both hosts do to a detector's output."""

import warnings
from collections.abc import Mapping, Sequence
from typing import cast

from torch import Tensor

from lit_collate.core.errors import BatchError, DataWarning
from lit_collate.core.problems import make_problem, warn_of
from lit_collate.core.types import BoxDict, Prediction
from lit_collate.models.adapters.base import DetectorAdapter, traits_of
from lit_collate.models.precision import is_half

_FIELDS = ("boxes", "labels", "scores")


def checked_detections(found: object, images: int, first_label: int = 1) -> list[Prediction]:
    """What ``detect`` gave, without the background, which RetinaNet and FCOS score like a class."""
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
    return [select_rows(one, one["labels"] >= first_label) for one in found]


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
