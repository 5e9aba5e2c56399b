"""COCO's mean average precision."""

import contextlib
import importlib.util
import io
import os
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from lit_collate.evaluation.metrics.base import Arrays, DetectionMetric, ScoredImage, as_xywh
from lit_collate.models.predictions import DETECTIONS_CAPPED
from lit_collate.problems import check_count, import_extra

COCO_MAX_DETECTIONS = 100
_ALL = slice(None)
_STATS: dict[str, tuple[int | slice, int]] = {  # the IoU threshold and the size range of each
    "map": (_ALL, 0),
    "map_50": (0, 0),
    "map_75": (5, 0),
    "map_small": (_ALL, 1),
    "map_medium": (_ALL, 2),
    "map_large": (_ALL, 3),
}

_hotcoco_process: int | None = None
"""The process in which hotcoco has started its threads. In a fork of it, hotcoco would hang."""


class COCOMeanAP(DetectionMetric):
    """mAP over IoU 0.5 to 0.95, used like `VOCMeanAP`. It needs the extra ``coco``.

    Crowd regions are ignored regions, and a target's own ``area`` decides its size range.

    Args:
        num_classes: the number of classes, with the background.
        first_label: the lowest label that is a class.
        sync: gather from every rank in `compute`, which all ranks must then call.
        max_detections: how many detections of one class count in each image.
        per_class: also give ``map_per_class``, by label, with NaN for classes that have no box.

    Example:
        >>> import lit_collate as lc
        >>> metric = lc.COCOMeanAP(num_classes=2)
        >>> truth = {"boxes": [[0, 0, 10, 10]], "labels": [1]}
        >>> metric.update([{**truth, "scores": [0.9]}], [truth])
        >>> float(metric.compute()["map"])
        1.0
    """

    def __init__(
        self,
        num_classes: int,
        *,
        first_label: int = 1,
        sync: bool = True,
        max_detections: int = COCO_MAX_DETECTIONS,
        per_class: bool = False,
    ) -> None:
        super().__init__(num_classes, first_label, sync)
        check_count("max_detections", max_detections)
        self.max_detections, self.per_class = max_detections, per_class
        import_backend()

    def compute(self) -> dict[str, Tensor]:
        """Return ``map``, ``map_50``, ``map_75`` and three size ranges; -1 if there is no box."""
        precision = self._precision(self.scored_images())
        result = {
            name: torch.tensor(_mean(precision[iou, :, :, area], -1.0), dtype=torch.float32)
            for name, (iou, area) in _STATS.items()
        }
        if self.per_class:
            by_class = [_mean(values, np.nan) for values in np.moveaxis(precision[..., 0], 2, 0)]
            by_label = [np.nan] * self.first_label + by_class
            result["map_per_class"] = torch.tensor(by_label, dtype=torch.float32)
        return result

    def _precision(self, images: list[ScoredImage]) -> np.ndarray:
        """Compute precision by IoU threshold, recall, class and size range; -1 without boxes."""
        labels = range(self.first_label, self.num_classes)
        if not images:
            return np.full((10, 1, len(labels), 4), -1.0)
        with contextlib.suppress(TypeError):  # COCO breaks ties in the order of the ids
            images = sorted(images, key=attrgetter("id"))
        self._warn_of_cap(images)
        truths = _table([image.target for image in images], ("area", "iscrowd"), labels)
        detections = _table([image.prediction for image in images], ("scores",), labels)
        return coco_precision(len(images), labels, truths, detections, self.max_detections)

    def _warn_of_cap(self, images: Sequence[ScoredImage]) -> None:
        dense = (one for one in images if len(one.target["labels"]) > self.max_detections)
        counts = (max(Counter(one.target["labels"]).values()) for one in dense)
        if (most := max(counts, default=0)) > self.max_detections:
            DETECTIONS_CAPPED.warn(
                f"An image has {most} objects of one class, and COCO's mAP counts "
                f"{self.max_detections} detections of each, which lowers it. Pass a higher "
                "max_detections."
            )


def _table(images: Sequence[Arrays], columns: Sequence[str], labels: range) -> np.ndarray:
    """One row per box: its image's number, x, y, width, height, the ``columns`` and its label."""
    joined = {name: np.concatenate([one[name] for one in images]) for name in images[0]}
    numbers = np.repeat(np.arange(len(images)), [len(one["boxes"]) for one in images])
    others = [joined[name] for name in (*columns, "labels")]
    table = np.column_stack([numbers, as_xywh(joined["boxes"]), *others])
    return table[np.isin(table[:, -1], labels)]


def _mean(precision: np.ndarray, if_empty: float) -> float:
    known = precision[precision > -1]
    return float(known.mean()) if known.size else if_empty


def import_backend() -> tuple[type, type]:
    """Import the classes ``COCO`` and ``COCOeval``, from hotcoco or else from pycocotools."""
    if _hotcoco_process in (None, os.getpid()) and importlib.util.find_spec("hotcoco"):
        hotcoco = import_extra("hotcoco", "coco")
        return hotcoco.COCO, hotcoco.COCOeval
    coco = import_extra("pycocotools.coco", "coco")
    return coco.COCO, import_extra("pycocotools.cocoeval", "coco").COCOeval


def coco_precision(
    images: int, labels: range, truths: np.ndarray, detections: np.ndarray, max_detections: int
) -> np.ndarray:
    """Run COCO's evaluation, for the precision by IoU threshold, recall, class and size range.

    A row of ``truths`` is the image's number, x, y, width, height, area, iscrowd and the label.
    One of ``detections`` has the score in place of the area and iscrowd.
    """
    global _hotcoco_process
    coco_class, evaluation_class = import_backend()
    _hotcoco_process = _hotcoco_process or os.getpid()
    annotations = [
        {
            "id": number,
            "image_id": int(image),
            "category_id": int(label),
            "bbox": box,
            "area": area,
            "iscrowd": int(crowd != 0),
        }
        for number, (image, *box, area, crowd, label) in enumerate(truths.tolist(), 1)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = coco_class()
        truth.dataset = {
            "info": {},
            "images": [{"id": number} for number in range(images)],
            "categories": [{"id": label, "name": str(label)} for label in labels],
            "annotations": annotations,
        }
        truth.createIndex()
        found = truth.loadRes(detections) if len(detections) else coco_class()
        evaluation = evaluation_class(truth, found, "bbox")
        evaluation.params.maxDets = [max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"])[..., 0]
