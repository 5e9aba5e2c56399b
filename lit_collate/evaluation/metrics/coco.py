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
from lit_collate.problems import check_count, import_extra

COCO_MAX_DETECTIONS = 100
_CLASSES_AT_ONCE = 100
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
        max_detections: how many detections of one class count in each image. None is COCO's 100,
            or all of them if an image has more than 100 objects of one class.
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
        max_detections: int | None = None,
        per_class: bool = False,
    ) -> None:
        super().__init__(num_classes, first_label, sync)
        check_count("max_detections", max_detections)
        self.max_detections, self.per_class = max_detections, per_class
        import_backend()

    def compute(self) -> dict[str, Tensor]:
        """Return ``map``, ``map_50``, ``map_75`` and three size ranges; -1 if there is no box."""
        labels, aps = self._average_precisions(self.scored_images())
        result = {
            name: torch.tensor(_mean(aps[iou, :, area], -1.0), dtype=torch.float32)
            for name, (iou, area) in _STATS.items()
        }
        if self.per_class:
            by_label = np.full(self.num_classes, np.nan)
            by_label[labels] = [_mean(values, np.nan) for values in aps[..., 0].T]
            result["map_per_class"] = torch.tensor(by_label, dtype=torch.float32)
        return result

    def _average_precisions(self, images: list[ScoredImage]) -> tuple[list[int], np.ndarray]:
        """The labels that have a box, and the AP by IoU threshold, label and size range, or -1."""
        parts = [np.zeros((10, 0, 4))]
        if not images:
            return [], parts[0]
        with contextlib.suppress(TypeError):  # COCO breaks ties in the order of the ids
            images = sorted(images, key=attrgetter("id"))
        truths = _table([image.target for image in images], ("area", "iscrowd"))
        found = _table([image.prediction for image in images], ("scores",))
        labels = [int(label) for label in np.unique(truths[:, -1]) if label >= self.first_label]
        cap = self.max_detections or COCO_MAX_DETECTIONS
        if self.max_detections is None and _most_of_one_class(truths[truths[:, -2] == 0]) > cap:
            cap = max(cap, _most_of_one_class(found))
        for start in range(0, len(labels), _CLASSES_AT_ONCE):  # COCO's tables grow with the classes
            some = labels[start : start + _CLASSES_AT_ONCE]
            own_truths, own_found = (rows[np.isin(rows[:, -1], some)] for rows in (truths, found))
            parts.append(coco_precision(some, own_truths, own_found, cap))
        return labels, np.concatenate(parts, axis=1)


def _most_of_one_class(table: np.ndarray) -> int:
    """The most rows that share an image and a label."""
    return max(Counter(zip(table[:, 0].tolist(), table[:, -1].tolist())).values(), default=0)


def _table(images: Sequence[Arrays], columns: Sequence[str]) -> np.ndarray:
    """One row per box: its image's number, x, y, width, height, the ``columns`` and its label."""
    joined = {name: np.concatenate([one[name] for one in images]) for name in images[0]}
    numbers = np.repeat(np.arange(len(images)), [len(one["boxes"]) for one in images])
    others = [joined[name] for name in (*columns, "labels")]
    return np.column_stack([numbers, as_xywh(joined["boxes"]), *others])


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
    labels: list[int], truths: np.ndarray, detections: np.ndarray, max_detections: int
) -> np.ndarray:
    """Run COCO's evaluation, for the AP by IoU threshold, class and size range.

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
            "images": [
                {"id": int(number)} for number in np.union1d(truths[:, 0], detections[:, 0])
            ],
            "categories": [{"id": label, "name": str(label)} for label in labels],
            "annotations": annotations,
        }
        truth.createIndex()
        found = truth.loadRes(detections) if len(detections) else coco_class()
        evaluation = evaluation_class(truth, found, "bbox")
        evaluation.params.maxDets = [max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"])[..., 0].mean(axis=1)
