"""The library that does COCO's matching: hotcoco, or pycocotools where that cannot run."""

import contextlib
import importlib.util
import io
import os
from typing import Any

import numpy as np

from lit_collate.core.arguments import import_extra

_hotcoco_process: int | None = None
"""Where hotcoco has started its threads. In a fork of that process it would wait for ever."""


def import_backend() -> tuple[Any, Any]:
    """The classes ``COCO`` and ``COCOeval``."""
    if _hotcoco_process in (None, os.getpid()) and importlib.util.find_spec("hotcoco"):
        hotcoco = import_extra("hotcoco", "coco")
        return hotcoco.COCO, hotcoco.COCOeval
    coco = import_extra("pycocotools.coco", "coco")
    return coco.COCO, import_extra("pycocotools.cocoeval", "coco").COCOeval


def coco_precision(
    images: int, labels: range, truths: np.ndarray, detections: np.ndarray, max_detections: int
) -> np.ndarray:
    """Precision by IoU threshold, recall, class and size range.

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
