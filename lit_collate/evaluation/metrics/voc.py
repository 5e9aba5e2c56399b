"""Pascal VOC's mean average precision, and its matching of detections to true boxes."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_collate.evaluation.metrics.base import DetectionMetric, ScoredImage
from lit_collate.evaluation.overlaps import Arrays, IouType, overlaps_with_truth
from lit_collate.problems import check_choice

MISS, HIT, IGNORED = 0, 1, -1


class Ranking(NamedTuple):
    """One class's detections by descending score, without the ignored ones."""

    scores: np.ndarray
    hits: np.ndarray
    to_find: int

    @property
    def precision(self) -> np.ndarray:
        return self.hits.cumsum() / np.arange(1, len(self.hits) + 1)

    @property
    def interpolated_precision(self) -> np.ndarray:
        """The best precision at each recall or at any higher one."""
        return np.maximum.accumulate(self.precision[::-1])[::-1]

    @property
    def recall(self) -> np.ndarray:
        return self.hits.cumsum() / max(1, self.to_find)


class VOCMeanAP(DetectionMetric):
    """mAP by VOC's protocol, as a torchmetrics ``Metric``.

    In descending order of score, each detection takes the box of its class that it overlaps most. A
    second match to a box is a false positive. Difficult boxes, and detections that match one or lie
    in a crowd region, are ignored. Classes with no box to find are left out of the mean.

    Args:
        num_classes: the number of classes, with the background.
        method: ``"voc07"`` for the 11-point AP, ``"area"`` for the area under the curve.
        iou_threshold: the overlap from which a detection matches.
        first_label: the lowest label that is a class.
        sync: gather from every rank in `compute`, which all ranks must then call.
        iou_type: what is compared, as in `COCOMeanAP`.
        sigmas: the tolerance of each keypoint, as in `COCOMeanAP`.

    Example:
        >>> import lit_collate as lc
        >>> metric = lc.VOCMeanAP(num_classes=2)
        >>> truth = {"boxes": [[0, 0, 10, 10]], "labels": [1]}
        >>> metric.update([{**truth, "scores": [0.9]}], [truth])
        >>> float(metric.compute()["map"])
        1.0
    """

    def __init__(
        self,
        num_classes: int,
        method: Literal["voc07", "area"] = "voc07",
        *,
        iou_threshold: float = 0.5,
        first_label: int = 1,
        sync: bool = True,
        iou_type: IouType = "bbox",
        sigmas: Sequence[float] | None = None,
    ) -> None:
        super().__init__(num_classes, first_label, sync, iou_type, sigmas)
        check_choice("method", method, ("voc07", "area"))
        self.method, self.iou_threshold = method, iou_threshold

    def compute(self) -> dict[str, Tensor]:
        """Return ``map``, and ``map_per_class`` by label with NaN for the classes left out."""
        labels = range(self.first_label, self.num_classes)
        per_class = np.full(self.num_classes, np.nan)
        rankings = rank_detections(self.scored_images(), labels, self.iou_threshold)
        for label, ranking in rankings.items():
            if ranking.to_find:
                per_class[label] = self._average_precision(ranking)
        mean = 0.0 if np.isnan(per_class).all() else np.nanmean(per_class)
        return {
            "map": torch.tensor(mean, dtype=torch.float32),
            "map_per_class": torch.tensor(per_class, dtype=torch.float32),
        }

    def _average_precision(self, ranking: Ranking) -> float:
        if self.method == "area":
            return ranking.interpolated_precision[ranking.hits].sum() / ranking.to_find
        found, precision, to_find = ranking.hits.cumsum(), ranking.precision, ranking.to_find
        # Whole numbers keep the tenths exact: in floats, a recall of 3/10 falls short of 3 * 0.1.
        levels = [precision[found * 10 >= tenth * to_find].max(initial=0) for tenth in range(11)]
        return sum(levels) / 11


def ignored_rows(truth: Arrays) -> np.ndarray:
    return _regions(truth) | (truth["difficult"] != 0)


def _regions(truth: Arrays) -> np.ndarray:
    """Mark the crowds, and where keypoints are scored the objects that have none."""
    if "keypoints" in truth:
        return (truth["iscrowd"] != 0) | ~(truth["keypoints"][..., 2] > 0).any(axis=1)
    return truth["iscrowd"] != 0


def match_image(
    found: Arrays, truth: Arrays, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each detection's outcome, and for each true box the detection that hit it, or -1."""
    outcomes, hit_by = np.full(len(found["boxes"]), MISS), np.full(len(truth["boxes"]), -1)
    if not len(truth["boxes"]):
        return outcomes, hit_by
    ignored, crowd = ignored_rows(truth), _regions(truth)
    overlaps = overlaps_with_truth(found, truth) * (found["labels"][:, None] == truth["labels"])
    outcomes[((overlaps >= iou_threshold) & crowd).any(axis=1)] = IGNORED
    overlaps *= ~crowd
    for row in np.argsort(-found["scores"], kind="stable"):
        best = overlaps[row].argmax()
        if overlaps[row, best] >= iou_threshold:
            if ignored[best]:
                outcomes[row] = IGNORED
            elif hit_by[best] < 0:
                outcomes[row], hit_by[best] = HIT, row
    return outcomes, hit_by


def rank_detections(
    images: Sequence[ScoredImage], labels: range, iou_threshold: float
) -> dict[int, Ranking]:
    """Match the detections of all images, and rank those of each label that occurs."""
    detections, to_find = [np.zeros((0, 3))], [np.zeros(0)]
    for found, truth, _ in images:
        outcomes, _ = match_image(found, truth, iou_threshold)
        detections.append(np.stack([found["labels"], found["scores"], outcomes], axis=1))
        to_find.append(truth["labels"][~ignored_rows(truth)])
    table, counts = np.concatenate(detections), Counter(np.concatenate(to_find).tolist())
    table = table[table[:, 2] != IGNORED]
    found_labels, scores, outcomes = table[np.lexsort((-table[:, 1], table[:, 0]))].T
    rankings = {}
    for label in sorted(map(int, {*found_labels.tolist(), *counts})):
        if label in labels:
            rows = slice(*np.searchsorted(found_labels, [label, label + 1]))
            rankings[label] = Ranking(scores[rows], outcomes[rows] == HIT, counts[label])
    return rankings
