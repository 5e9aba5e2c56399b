"""Pascal VOC's mean average precision."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lit_collate.core.arguments import check_choice
from lit_collate.core.boxes import box_areas
from lit_collate.metrics.base import Arrays, DetectionMetric

_MISS, _HIT, _IGNORED = 0, 1, -1


class VOCMeanAP(DetectionMetric):
    """mAP by VOC's protocol, as a torchmetrics ``Metric``.

    In falling order of score, each detection takes the box of its class that it overlaps most. A
    second match to a box is a false positive. Difficult boxes, and detections that match one or lie
    in a crowd region, count neither way. Classes with no box to find are left out of the mean.

    Args:
        num_classes: the number of classes, with the background.
        method: ``"voc07"`` for the 11-point AP, ``"area"`` for the area under the curve.
        iou_threshold: the overlap from which a detection matches.
        first_label: the lowest label that is a class.
        sync: gather from every rank in `compute`, which all ranks must then call.

    Example:
        >>> metric = VOCMeanAP(num_classes=2)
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
    ) -> None:
        super().__init__(num_classes, first_label, sync)
        check_choice("method", method, ("voc07", "area"))
        self.method, self.iou_threshold = method, iou_threshold

    def compute(self) -> dict[str, Tensor]:
        """``map``, and ``map_per_class`` by label with NaN for the classes left out."""
        to_find = np.zeros(self.num_classes, np.int64)
        detections = [np.zeros((0, 3))]
        for found, truth, _ in self._scored_images():
            crowd = truth["iscrowd"] != 0
            ignored = crowd | (truth["difficult"] != 0)
            counted = truth["labels"][~ignored & (truth["labels"] >= self.first_label)]
            to_find += np.bincount(counted.astype(np.int64), minlength=self.num_classes)
            outcomes = self._match(found, truth, ignored, crowd)
            detections.append(np.stack([found["labels"], found["scores"], outcomes], axis=1))
        labels, scores, outcomes = np.concatenate(detections).T

        per_class = np.full(self.num_classes, np.nan)
        for label in np.flatnonzero(to_find):
            rows = (labels == label) & (outcomes != _IGNORED)
            hits = outcomes[rows][np.argsort(-scores[rows], kind="stable")] == _HIT
            per_class[label] = self._average_precision(hits, to_find[label])
        mean = np.nanmean(per_class) if to_find.any() else 0.0
        return {
            "map": torch.tensor(mean, dtype=torch.float32),
            "map_per_class": torch.tensor(per_class, dtype=torch.float32),
        }

    def _match(
        self, found: Arrays, truth: Arrays, ignored: np.ndarray, crowd: np.ndarray
    ) -> np.ndarray:
        outcomes = np.full(len(found["boxes"]), _MISS)
        if not len(truth["boxes"]):
            return outcomes
        ours, theirs = found["boxes"][:, None], truth["boxes"][None]
        sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(
            ours[..., :2], theirs[..., :2]
        )
        shared = sides.clip(min=0).prod(axis=2) * (found["labels"][:, None] == truth["labels"])
        own = box_areas(found["boxes"])[:, None]
        overlaps = shared / np.maximum(own + box_areas(truth["boxes"]) - shared, 1e-12) * ~crowd
        in_crowd = (shared / np.maximum(own, 1e-12) >= self.iou_threshold) & crowd
        outcomes[in_crowd.any(axis=1)] = _IGNORED
        taken = set()
        for row in np.argsort(-found["scores"], kind="stable"):
            best = overlaps[row].argmax()
            if overlaps[row, best] >= self.iou_threshold:
                if ignored[best]:
                    outcomes[row] = _IGNORED
                elif best not in taken:
                    outcomes[row] = _HIT
                    taken.add(best)
        return outcomes

    def _average_precision(self, hits: np.ndarray, to_find: int) -> float:
        found = hits.cumsum()
        precision = found / np.arange(1, len(hits) + 1)
        if self.method == "area":
            best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
            return best_from_here[hits].sum() / to_find
        # Whole numbers keep the tenths exact: in floats, a recall of 3/10 falls short of 3 * 0.1.
        levels = [precision[found * 10 >= tenth * to_find].max(initial=0) for tenth in range(11)]
        return sum(levels) / 11
