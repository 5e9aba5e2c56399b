"""COCO's mean average precision."""

import contextlib
import importlib.util
import io
import os
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_collate.evaluation.metrics.base import DetectionMetric, ScoredImage, as_xywh
from lit_collate.evaluation.overlaps import (
    SHAPES,
    Arrays,
    IouType,
    overlaps_with_truth,
    sigmas_for,
)
from lit_collate.evaluation.pairing import NOT_SCORABLE
from lit_collate.problems import check_count

COCO_MAX_DETECTIONS, _MAX_WITH_KEYPOINTS = 100, 20
_CLASSES_AT_ONCE = 100
_THRESHOLDS, _AT_50, _AT_75 = 10, 0, 5
_SIZES = ("small", "medium", "large")

Group = tuple[int, float]
"""An image's number and a label: only the rows of one group can match."""

_hotcoco_process: int | None = None
"""The process in which hotcoco has started its threads. In a fork of it, hotcoco would hang."""


class COCOMeanAP(DetectionMetric):
    """mAP over IoU 0.5 to 0.95, used like `VOCMeanAP`.

    Crowd regions are ignored regions, and a target's own ``area`` decides its size range.

    Args:
        num_classes: the number of classes, with the background.
        first_label: the lowest label that is a class.
        sync: gather from every rank in `compute`, which all ranks must then call.
        max_detections: how many detections of one class count in each image. None is COCO's 100
            (20 for keypoints), or all of them if an image has more objects of one class.
        per_class: also give ``map_per_class``, by label, with NaN for classes that have no box.
        iou_type: what is compared: ``"bbox"`` for the ``boxes``, ``"segm"`` for the ``masks``,
            ``"keypoints"``, or ``"rotated"`` for the ``corners``.
        sigmas: the tolerance of each keypoint, as a share of its object's size. None is COCO's
            for 17 keypoints, and 0.05 each for any other number.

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
        iou_type: IouType = "bbox",
        sigmas: Sequence[float] | None = None,
    ) -> None:
        super().__init__(num_classes, first_label, sync, iou_type, sigmas)
        check_count("max_detections", max_detections)
        self.max_detections, self.per_class = max_detections, per_class

    def compute(self) -> dict[str, Tensor]:
        """Return ``map``, ``map_50``, ``map_75`` and the size ranges; -1 if there is no box."""
        sizes = _SIZES[1:] if self.iou_type == "keypoints" else _SIZES  # COCO labels no small ones
        labels, parts = self._average_precisions(self.scored_images())
        aps = np.concatenate([np.zeros((_THRESHOLDS, 0, 1 + len(sizes))), *parts], axis=1)
        chosen = {"map": aps[..., 0], "map_50": aps[_AT_50, :, 0], "map_75": aps[_AT_75, :, 0]}
        chosen |= {f"map_{size}": aps[..., place] for place, size in enumerate(sizes, 1)}
        result = {
            name: torch.tensor(_mean(values, -1.0), dtype=torch.float32)
            for name, values in chosen.items()
        }
        if self.per_class:
            by_label = np.full(self.num_classes, np.nan)
            by_label[labels] = [_mean(values, np.nan) for values in aps[..., 0].T]
            result["map_per_class"] = torch.tensor(by_label, dtype=torch.float32)
        return result

    def _average_precisions(self, images: list[ScoredImage]) -> tuple[list[int], list[np.ndarray]]:
        """The labels that have a box, and the AP by IoU threshold, label and size range, or -1."""
        if not images:
            return [], []
        with contextlib.suppress(TypeError):  # COCO breaks ties in the order of the ids
            images = sorted(images, key=attrgetter("id"))
        sigmas = self._sigmas_of(images) if self.iou_type == "keypoints" else None
        truths = _joined([image.target for image in images])
        found = _joined([image.prediction for image in images])
        labels = [int(label) for label in np.unique(truths["labels"]) if label >= self.first_label]
        usual = _MAX_WITH_KEYPOINTS if self.iou_type == "keypoints" else COCO_MAX_DETECTIONS
        cap, objects = self.max_detections or usual, _select(truths, truths["iscrowd"] == 0)
        if self.max_detections is None and _most_of_one_class(objects) > cap:
            cap = max(cap, _most_of_one_class(found))
        parts = []
        for start in range(0, len(labels), _CLASSES_AT_ONCE):  # COCO's tables grow with the classes
            some = labels[start : start + _CLASSES_AT_ONCE]
            theirs, ours = (_select(one, np.isin(one["labels"], some)) for one in (truths, found))
            parts.append(_precision(theirs, ours, cap, self.iou_type, sigmas))
        return labels, parts

    def _sigmas_of(self, images: list[ScoredImage]) -> np.ndarray | None:
        sides = (side["keypoints"] for image in images for side in (image.prediction, image.target))
        if len(counts := {points.shape[1] for points in sides if len(points)}) > 1:
            raise NOT_SCORABLE.exception(
                f"Objects have {sorted(counts)} keypoints. Give all of them the same number, with "
                "a visibility of 0 for those that an object lacks."
            )
        return sigmas_for(counts.pop(), self.sigmas) if counts else None


def _joined(images: Sequence[Arrays]) -> Arrays:
    """The rows of all images, each with the number of its ``image``."""
    filled = [one for one in images if len(one["boxes"])] or images[:1]
    joined = {name: np.concatenate([one[name] for one in filled]) for name in filled[0]}
    numbers = np.repeat(np.arange(len(images)), [len(one["boxes"]) for one in images])
    return {**joined, "image": numbers}


def _select(rows: Arrays, kept: np.ndarray | list[int]) -> Arrays:
    return {name: values[kept] for name, values in rows.items()}


def _groups(rows: Arrays) -> dict[Group, list[int]]:
    groups = defaultdict(list)
    for row, key in enumerate(zip(rows["image"].tolist(), rows["labels"].tolist())):
        groups[key].append(row)
    return groups


def _most_of_one_class(rows: Arrays) -> int:
    return max(map(len, _groups(rows).values()), default=0)


def _mean(precision: np.ndarray, if_empty: float) -> float:
    known = precision[precision > -1]
    return float(known.mean()) if known.size else if_empty


def import_backend(iou_type: IouType = "bbox") -> tuple[type, type]:
    """Import the classes ``COCO`` and ``COCOeval``, from hotcoco or else from pycocotools.

    hotcoco's rotated boxes must be rectangles, and ours may be any quadrilateral.
    """
    global _hotcoco_process
    is_safe = _hotcoco_process in (None, os.getpid())
    if iou_type != "rotated" and is_safe and importlib.util.find_spec("hotcoco"):
        import hotcoco

        _hotcoco_process = os.getpid()
        return hotcoco.COCO, hotcoco.COCOeval
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    return COCO, COCOeval


def _precision(
    truths: Arrays, found: Arrays, cap: int, iou_type: IouType, sigmas: np.ndarray | None
) -> np.ndarray:
    """Run COCO's evaluation, for the AP by IoU threshold, class and size range."""
    coco_class, evaluation_class = import_backend(iou_type)
    images = _images(truths, found)
    labels = np.unique(truths["labels"]).astype(int).tolist()

    def indexed(rows: Arrays, **columns: np.ndarray) -> Any:
        coco = coco_class()
        coco.dataset = {
            "info": {},
            "images": images,
            "categories": [{"id": label, "name": str(label)} for label in labels],
            "annotations": _annotations(rows, columns, iou_type),
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        truth = indexed(truths, area=truths["area"], iscrowd=(truths["iscrowd"] != 0).astype(int))
        if shapes := SHAPES.get(iou_type):
            results = indexed(found, area=shapes.areas(found[shapes.field]), score=found["scores"])
        else:  # a table is loaded faster than dicts are
            columns = [found["image"], as_xywh(found["boxes"]), found["scores"], found["labels"]]
            table = np.column_stack(columns)
            results = truth.loadRes(table) if len(table) else coco_class()
        evaluation = evaluation_class(truth, results, "bbox" if iou_type == "rotated" else iou_type)
        evaluation.params.maxDets = [cap]
        if sigmas is not None:
            evaluation.params.kpt_oks_sigmas = sigmas
        if iou_type == "rotated":
            overlaps = _overlaps_by_group(truths, found, cap)
            evaluation.computeIoU = lambda image, label: overlaps.get((image, label), [])
        evaluation.evaluate()
        evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"])[..., 0].mean(axis=1)


def _images(*sides: Arrays) -> list[dict[str, int]]:
    """COCO's list of the images. Only masks need their sizes."""
    images = {number: {"id": number} for rows in sides for number in rows["image"].tolist()}
    for rows in sides:
        for number, mask in zip(rows["image"].tolist(), rows.get("masks", ())):
            images[number].update(height=int(mask.size[0]), width=int(mask.size[1]))
    return [images[number] for number in sorted(images)]


def _annotations(rows: Arrays, others: Arrays, iou_type: IouType) -> list[dict[str, object]]:
    columns = {
        "id": np.arange(1, len(rows["boxes"]) + 1),
        "image_id": rows["image"],
        "category_id": rows["labels"].astype(int),
        "bbox": as_xywh(rows["boxes"]),
        **others,
    }
    if iou_type == "keypoints":
        columns["num_keypoints"] = (rows["keypoints"][..., 2] > 0).sum(axis=1)
    lists = {name: values.tolist() for name, values in columns.items()}
    if shapes := SHAPES.get(iou_type):
        lists[shapes.coco_key] = shapes.as_coco(rows[shapes.field])
    return [dict(zip(lists, values)) for values in zip(*lists.values())]


def _overlaps_by_group(truths: Arrays, found: Arrays, cap: int) -> dict[Group, np.ndarray]:
    """What ``COCOeval.computeIoU`` gives: the best detections against the objects in order."""
    found = _select(found, np.argsort(-found["scores"], kind="stable"))
    ours, theirs = _groups(found), _groups(truths)
    return {
        key: overlaps_with_truth(_select(found, ours[key][:cap]), _select(truths, theirs[key]))
        for key in ours.keys() & theirs.keys()
    }
