"""Matching detections to true boxes by VOC's protocol, and each class's precision and recall."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lit_collate.evaluation.metrics.base import Arrays, ScoredImage
from lit_collate.structures.boxes import box_areas

MISS, HIT, IGNORED = 0, 1, -1


class Ranking(NamedTuple):
    """One class's detections in falling order of score, without those that count neither way."""

    scores: np.ndarray
    hits: np.ndarray
    to_find: int

    @property
    def precision(self) -> np.ndarray:
        return self.hits.cumsum() / np.arange(1, len(self.hits) + 1)

    @property
    def recall(self) -> np.ndarray:
        return self.hits.cumsum() / max(1, self.to_find)


def ignored_rows(truth: Arrays) -> np.ndarray:
    return (truth["iscrowd"] != 0) | (truth["difficult"] != 0)


def overlaps_with_truth(found: Arrays, truth: Arrays) -> np.ndarray:
    """The IoU of each detection with each true box; with a crowd region, its share inside it."""
    ours, theirs = found["boxes"][:, None], truth["boxes"][None]
    sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])
    shared = sides.clip(min=0).prod(axis=2)
    own = box_areas(found["boxes"])[:, None]
    union = np.where(truth["iscrowd"] != 0, own, own + box_areas(truth["boxes"]) - shared)
    return shared / np.maximum(union, 1e-12)


def match_image(
    found: Arrays, truth: Arrays, iou_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each detection's outcome, and for each true box the detection that hit it, or -1."""
    outcomes, hit_by = np.full(len(found["boxes"]), MISS), np.full(len(truth["boxes"]), -1)
    if not len(truth["boxes"]):
        return outcomes, hit_by
    ignored, crowd = ignored_rows(truth), truth["iscrowd"] != 0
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
    detections, to_find = [np.zeros((0, 3))], [np.zeros(0)]
    for found, truth, _ in images:
        outcomes, _ = match_image(found, truth, iou_threshold)
        detections.append(np.stack([found["labels"], found["scores"], outcomes], axis=1))
        to_find.append(truth["labels"][~ignored_rows(truth)])
    table, true_labels = np.concatenate(detections), np.concatenate(to_find)
    table = table[table[:, 2] != IGNORED]
    found_labels, scores, outcomes = table[np.argsort(-table[:, 1], kind="stable")].T
    rankings = {}
    for label in labels:
        rows = found_labels == label
        rankings[label] = Ranking(
            scores[rows], outcomes[rows] == HIT, int((true_labels == label).sum())
        )
    return rankings
