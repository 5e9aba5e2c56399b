"""The mAP of masks, keypoints and rotated boxes, which training logs beside that of the boxes."""

from collections.abc import Collection, Sequence

from torch import Tensor, distributed

from lit_collate.evaluation.metrics.coco import COCOMeanAP
from lit_collate.evaluation.overlaps import IouType
from lit_collate.models.adapters.base import check_keypoint_count
from lit_collate.structures.types import BoxDict

SHAPE_SCORES: dict[str, tuple[str, IouType]] = {  # the logged name and the iou_type of each field
    "masks": ("mask_map", "segm"),
    "keypoints": ("keypoint_map", "keypoints"),
    "corners": ("rotated_map", "rotated"),
}


def scored_shapes(of_model: Collection[str], of_data: Collection[str]) -> list[str]:
    """Choose the fields to score: those that the model gives and the data has."""
    return [name for name in SHAPE_SCORES if name in of_model and name in of_data]


class ShapeScores:
    """Scores the shapes that both the detections and the targets turn out to have.

    Only its detections say what a user's own model gives, so the choice waits for them.
    """

    def __init__(
        self,
        num_classes: int,
        first_label: int = 1,
        max_detections: int | None = None,
        sigmas: Sequence[float] | None = None,
    ) -> None:
        self.num_classes, self.first_label = num_classes, first_label
        self.max_detections, self.sigmas = max_detections, sigmas
        self.reset()

    def reset(self) -> None:
        self._metrics: dict[str, COCOMeanAP] = {}
        self._waiting: dict[str, list[tuple[BoxDict, BoxDict]]] = {}
        """Images with an empty side, which does not say whether it would have the field."""
        self._lacking: set[str] = set()

    def update(self, found: Sequence[BoxDict], truths: Sequence[BoxDict]) -> None:
        for prediction, truth in zip(found, truths):
            pair, scored = (prediction, truth), scored_shapes(prediction, truth)
            if "keypoints" in scored and all(len(one["boxes"]) for one in pair):
                check_keypoint_count(*(len(one["keypoints"][0]) for one in pair))
            for name in SHAPE_SCORES.keys() - self._lacking:
                if any(name not in one and len(one["boxes"]) for one in pair):
                    self._lacking.add(name)
                elif name in scored:
                    self._metric(name).update([prediction], [truth])
                elif any(len(one["boxes"]) for one in pair):
                    self._waiting.setdefault(name, []).append(pair)

    def compute(self, sync: bool) -> dict[str, Tensor]:
        """Give each mAP by its name, such as ``mask_map``. With ``sync``, all ranks must call."""
        ranks = [(set(self._metrics), self._lacking)]
        if sync and distributed.is_available() and distributed.is_initialized():
            ranks *= distributed.get_world_size()
            distributed.all_gather_object(ranks, ranks[0])
        scored, lacking = (set[str]().union(*sets) for sets in zip(*ranks))
        scores = {}
        for name in filter((scored - lacking).__contains__, SHAPE_SCORES):
            metric = self._metric(name)
            for prediction, truth in self._waiting.pop(name, ()):
                metric.update([prediction], [truth])
            with metric.sync_context(should_sync=sync):
                scores[SHAPE_SCORES[name][0]] = metric.compute()["map"]
        return scores

    def _metric(self, name: str) -> COCOMeanAP:
        if name not in self._metrics:
            self._metrics[name] = COCOMeanAP(
                self.num_classes,
                first_label=self.first_label,
                sync=False,
                max_detections=self.max_detections,
                iou_type=SHAPE_SCORES[name][1],
                sigmas=self.sigmas if name == "keypoints" else None,
            )
        return self._metrics[name]
