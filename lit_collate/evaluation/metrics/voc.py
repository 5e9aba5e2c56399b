"""Pascal VOC's mean average precision."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lit_collate.evaluation.metrics.base import DetectionMetric
from lit_collate.evaluation.metrics.matching import Ranking, rank_detections
from lit_collate.problems.arguments import check_choice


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
    ) -> None:
        super().__init__(num_classes, first_label, sync)
        check_choice("method", method, ("voc07", "area"))
        self.method, self.iou_threshold = method, iou_threshold

    def compute(self) -> dict[str, Tensor]:
        """``map``, and ``map_per_class`` by label with NaN for the classes left out."""
        labels = range(self.first_label, self.num_classes)
        per_class = np.full(self.num_classes, np.nan)
        for label, ranking in rank_detections(
            self.scored_images(), labels, self.iou_threshold
        ).items():
            if ranking.to_find:
                per_class[label] = self._average_precision(ranking)
        mean = 0.0 if np.isnan(per_class).all() else np.nanmean(per_class)
        return {
            "map": torch.tensor(mean, dtype=torch.float32),
            "map_per_class": torch.tensor(per_class, dtype=torch.float32),
        }

    def _average_precision(self, ranking: Ranking) -> float:
        hits, precision, to_find = ranking.hits, ranking.precision, ranking.to_find
        found = hits.cumsum()
        if self.method == "area":
            best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
            return best_from_here[hits].sum() / to_find
        # Whole numbers keep the tenths exact: in floats, a recall of 3/10 falls short of 3 * 0.1.
        levels = [precision[found * 10 >= tenth * to_find].max(initial=0) for tenth in range(11)]
        return sum(levels) / 11
