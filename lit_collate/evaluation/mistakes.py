"""Where a detector goes wrong at its best score threshold: by class, and by image."""

from collections.abc import Iterable

import numpy as np

from lit_collate.evaluation.metrics.base import Arrays
from lit_collate.evaluation.metrics.matching import (
    MISS,
    Ranking,
    ignored_rows,
    match_image,
    overlaps_with_truth,
)

NOTHING = -1
_DEFAULT_THRESHOLD = 0.5


def best_threshold(rankings: Iterable[Ranking]) -> float:
    """The score from which to keep detections for the best F1 over all classes together."""
    rankings = list(rankings)
    scores = np.concatenate([ranking.scores for ranking in rankings])
    hits = np.concatenate([ranking.hits for ranking in rankings])
    if not hits.any():
        return _DEFAULT_THRESHOLD
    order = np.argsort(-scores, kind="stable")
    scores, found = scores[order], hits[order].cumsum()
    f1 = 2 * found / (np.arange(1, len(found) + 1) + sum(one.to_find for one in rankings))
    ends_its_score = np.append(scores[1:] != scores[:-1], True)  # no threshold divides a tie
    return float(scores[(f1 * ends_its_score).argmax()])


def from_threshold(found: Arrays, threshold: float) -> Arrays:
    return {name: values[found["scores"] >= threshold] for name, values in found.items()}


def label_pairs(found: Arrays, truth: Arrays, iou_threshold: float) -> list[tuple[int, int]]:
    """The true and the predicted label of each object and each detection that counts.

    Hits are the metric's own. A false detection that covers a missed object of another class is
    paired with it; what is left over stands beside `NOTHING`.
    """
    outcomes, hit_by = match_image(found, truth, iou_threshold)
    true, predicted = truth["labels"].astype(int).tolist(), found["labels"].astype(int).tolist()
    pairs = [(label, label) for label, row in zip(true, hit_by) if row >= 0]
    is_missed = (hit_by < 0) & ~ignored_rows(truth)
    overlaps = overlaps_with_truth(found, truth) * (found["labels"][:, None] != truth["labels"])
    for row in np.argsort(-found["scores"], kind="stable"):
        if outcomes[row] != MISS:
            continue
        candidates = overlaps[row] * is_missed
        if candidates.max(initial=0) >= iou_threshold:
            is_missed[candidates.argmax()] = False
            pairs.append((true[candidates.argmax()], predicted[row]))
        else:
            pairs.append((NOTHING, predicted[row]))
    return pairs + [(true[box], NOTHING) for box in np.flatnonzero(is_missed)]
