"""Run a detector and check its detections, in the same way for Lightning and fastai."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from lit_collate.models.adapters import BuiltInAdapter
from lit_collate.models.adapters.base import MODEL_OUTPUT, DetectorAdapter, keeping_modes, traits_of
from lit_collate.models.adapters.hugging_face import is_detector
from lit_collate.models.adapters.torchvision import AnyBatch
from lit_collate.models.precision import MODEL_PRECISION, is_half
from lit_collate.problems import Code
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.box_problems import BOX_INVERTED, BOX_NORMALISED
from lit_collate.structures.classes import LABEL_BACKGROUND, LABEL_RANGE
from lit_collate.structures.types import BoxDict, Prediction

DETECTIONS_CAPPED = Code(
    "detections-capped",
    "warning",
    meaning="An image has more objects than the model returns, or than COCO's mAP counts.",
    fix="Pass a higher `max_detections`. A DETR also needs that many queries.",
)

_FIELDS = ("boxes", "labels", "scores")
_MOST_NORMALISED = 2.0
"""The limit up to which boxes count as normalised. Unclipped ones can exceed 1."""


def checked_detections(
    adapter: DetectorAdapter, batch: AnyBatch, first_label: int = 1
) -> list[Prediction]:
    """Run ``detect``, check its result and drop the background, which some models detect."""
    images = len(batch) if isinstance(batch, DetectionBatch) else len(batch[0])
    found: object = adapter.detect(cast(DetectionBatch, batch)) if images else []
    if (
        not isinstance(found, Sequence)
        or len(found) != images
        or not all(isinstance(one, Mapping) and one.keys() >= set(_FIELDS) for one in found)
    ):
        raise MODEL_OUTPUT.exception(
            f"The model must give a list of {images} dicts, one per image, with boxes, labels and "
            "scores. Give it the members of a DetectorAdapter, and have detect return that."
        )
    if any(is_half(one["boxes"].dtype) for one in found):
        MODEL_PRECISION.warn(
            "The model gives its boxes in half precision, where bfloat16 counts in steps of 4 "
            "pixels past 512. Cast its head's output with .float() before decoding and NMS."
        )
    if found and not isinstance(adapter, BuiltInAdapter):
        _warn_of_other_conventions(found, first_label, adapter.num_classes)
    return [select_rows(one, one["labels"] >= first_label) for one in found]


def _warn_of_other_conventions(
    found: Sequence[BoxDict], first_label: int, num_classes: int | None
) -> None:
    """Warn of a wrong box format or label range, which would otherwise only score low."""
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
    """Select detections. Values with no row per box, such as an id, stay as they are."""
    count = len(prediction["boxes"])
    selected = {
        name: value[rows] if isinstance(value, Tensor) and value.shape[:1] == (count,) else value
        for name, value in prediction.items()
    }
    return cast(Prediction, selected)


def with_names(found: Prediction, classes: Sequence[str]) -> Prediction:
    """Add the ``names`` of the labels. A label without a name gets its number."""
    labels = found["labels"].tolist()
    names = [classes[label] if 0 <= label < len(classes) else str(label) for label in labels]
    return cast(Prediction, {**found, "names": names})


def warn_of_dense_images(adapter: DetectorAdapter, most_boxes: int) -> None:
    warn_of_cap(traits_of(adapter).max_detections, most_boxes)


def warn_of_cap(cap: int | None, most_boxes: int) -> None:
    if cap is not None and most_boxes > cap:
        DETECTIONS_CAPPED.warn(
            f"An image has {most_boxes} objects, and the model gives at most {cap} detections, "
            "which lowers mAP. Pass a higher max_detections. A DETR also needs that many queries."
        )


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
