"""What both hosts do to a detector's output."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from lit_collate.models.adapters.base import DetectorAdapter, traits_of
from lit_collate.models.adapters.hugging_face import HuggingFaceAdapter, is_detector
from lit_collate.models.adapters.torchvision import TorchvisionAdapter
from lit_collate.models.precision import is_half
from lit_collate.problems.codes import Code
from lit_collate.problems.errors import BatchError, DataWarning
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.box_problems import BOX_INVERTED, BOX_NORMALISED
from lit_collate.structures.classes import LABEL_BACKGROUND, LABEL_RANGE
from lit_collate.structures.types import BoxDict, Prediction

DETECTIONS_CAPPED = Code(
    "detections-capped",
    "warning",
    meaning="An image has more objects than the model gives, or COCO's mAP counts.",
    fix="TODO",
)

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
        BOX_NORMALISED.warn(
            "The model's detect gives boxes that look normalised to 0..1. Give them in the pixels "
            "of batch.images."
        )
    elif (boxes[:, 2:] < boxes[:, :2]).any():
        BOX_INVERTED.warn(
            "The model's detect gives boxes with x2 < x1 or y2 < y1, which can match no object. "
            "Give x1, y1, x2, y2. If it does, an untrained model may still give such boxes."
        )
    if any((one["labels"] < first_label).any() for one in found):
        LABEL_BACKGROUND.warn(
            f"The model's detect gives labels below {first_label}, and those detections are left "
            "out. If its classes count from 0, add 1. If they are background, leave them out in "
            "detect."
        )
    if num_classes is not None and any((one["labels"] >= num_classes).any() for one in found):
        LABEL_RANGE.warn(
            f"The model's detect gives labels of {num_classes} or more, and "
            f"num_classes={num_classes}. Number its detections as the batch's labels are. "
            "num_classes counts the background."
        )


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
        DETECTIONS_CAPPED.warn(
            f"An image has {most_boxes} objects, and the model gives at most {cap} detections, "
            "which lowers mAP. Pass a higher max_detections. A DETR needs as many queries, too."
        )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer has its own mode back, so a frozen BatchNorm stays frozen."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def leave_evaluation_mode(model: nn.Module) -> None:
    """``from_pretrained`` gives a model in evaluation mode, and Lightning would leave it so."""
    for module in model.modules():
        if not module.training and (module is model or is_detector(module)):
            module.train()
