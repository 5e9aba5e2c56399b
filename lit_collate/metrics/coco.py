"""COCO's mean average precision, by pycocotools, and COCO's results file."""

import contextlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_collate.core.arguments import import_extra
from lit_collate.core.boxes import box_areas
from lit_collate.core.errors import BatchError
from lit_collate.core.origin import plain_id
from lit_collate.core.types import BoxDict
from lit_collate.metrics.base import PREDICTION_COLUMNS, Arrays, DetectionMetric, as_arrays

_STATS = ("map", "map_50", "map_75", "map_small", "map_medium", "map_large")

NestedPredictions = Iterable["BoxDict | NestedPredictions"]


class COCOMeanAP(DetectionMetric):
    """mAP over IoU 0.5 to 0.95, used like `VOCMeanAP`.

    Crowd regions are ignored regions, and a target's own ``area`` decides its size range.
    """

    def __init__(self, num_classes: int, *, first_label: int = 1, sync: bool = True) -> None:
        super().__init__(num_classes, first_label, sync)
        import_extra("pycocotools", "coco")

    def compute(self) -> dict[str, Tensor]:
        """``map``, ``map_50``, ``map_75`` and the three size ranges; -1 where there is no box."""
        from pycocotools.cocoeval import COCOeval

        images = self._scored_images()
        if not images:
            return dict.fromkeys(_STATS, torch.tensor(-1.0))
        with contextlib.suppress(TypeError):  # pycocotools breaks ties in the order of the ids
            images = sorted(images, key=lambda image: image.id)
        with contextlib.redirect_stdout(io.StringIO()):
            truths = self._as_coco([image.target for image in images])
            detections = self._as_coco([image.prediction for image in images])
            evaluation = COCOeval(truths, detections, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return {name: torch.tensor(float(value)) for name, value in zip(_STATS, evaluation.stats)}

    def _as_coco(self, images: list[Arrays]) -> Any:
        from pycocotools.coco import COCO

        rows = [row for number, image in enumerate(images) for row in _annotations(number, image)]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": number} for number in range(len(images))],
            "categories": [{"id": label} for label in range(self.first_label, self.num_classes)],
            "annotations": [{"id": number, **row} for number, row in enumerate(rows, 1)],
        }
        coco.createIndex()
        return coco


def _as_xywh(boxes: np.ndarray) -> np.ndarray:
    """Rounding takes float32 corners back to a file's decimals, on which an IoU may sit exactly."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).round(3)


def _annotations(image: object, arrays: Arrays) -> Iterator[dict[str, Any]]:
    boxes, unset = arrays["boxes"], np.zeros(len(arrays["boxes"]))
    columns = {
        "bbox": _as_xywh(boxes),
        "category_id": arrays["labels"].astype(int),
        "area": arrays.get("area", box_areas(boxes)),
        "iscrowd": arrays.get("iscrowd", unset).astype(int),
        "score": arrays.get("scores", unset),
    }
    for row in zip(*(values.tolist() for values in columns.values())):
        yield {"image_id": image, **dict(zip(columns, row))}


def write_coco_results(
    predictions: NestedPredictions,
    path: str | os.PathLike[str],
    category_ids: Sequence[int | str | None],
) -> None:
    """Write predictions as COCO results JSON, with the original image and category ids.

    Args:
        predictions: what ``Trainer.predict`` returns, or the first result of ``get_preds``: dicts
            of ``image_id``, ``boxes`` in original pixels, ``labels`` and ``scores``.
        path: the file to write.
        category_ids: the original id of each label, such as ``dataset.category_ids``.
    """
    results = []
    for found in _flatten(predictions):
        if (image_id := plain_id(found.get("image_id"))) is None:
            raise BatchError('A prediction has no "image_id". Give every sample\'s target one.')
        arrays = as_arrays(found, PREDICTION_COLUMNS)
        for row in _annotations(image_id, arrays):
            row["category_id"] = category_ids[row["category_id"]]
            results.append({key: row[key] for key in ("image_id", "category_id", "bbox", "score")})
    Path(path).write_text(json.dumps(results), encoding="utf-8")


def _flatten(predictions: NestedPredictions) -> Iterator[BoxDict]:
    for entry in predictions:
        if isinstance(entry, Mapping):
            yield entry
        else:
            yield from _flatten(entry)
