"""Score how strongly a model's detections contradict an image's labels."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from lit_collate.evaluation.metrics.base import Arrays
from lit_collate.evaluation.overlaps import overlaps_with_truth
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.types import MIN_SCORE

_SAME_OBJECT = 0.5
"""The IoU from which two boxes are on one object, as in VOC's metric."""
_SAME_BOX = 0.8
"""The IoU under which a detection may be a second object, as a rider is on a detected horse."""
_NEAR = 0.1
"""The IoU from which a box may be meant for a detected object."""
_DISCOUNT = 0.25
"""The share of a score that is lost as the model comes close to agreeing with the box."""
_SMALL_DISCOUNT, _SMALL_SIDE = 0.1, 64
"""People often leave small objects unlabelled on purpose, so those lose up to this share."""


class Doubt(NamedTuple):
    """A detection that contradicts the labels. Its score is its confidence, less a discount."""

    score: float
    kind: Literal["no box", "other class", "badly placed"]
    detection: int
    box: int | None = None
    """The labelled box that it contradicts."""


def strongest_doubt(found: Arrays, truth: Arrays) -> Doubt | None:
    """Find the detection that contradicts an image's labels most.

    Both sides have the model's labels. A box of a class that the model lacks has a negative one.
    A box that the model misses is no doubt, since models miss many.
    """
    return max(_doubts(found, truth), key=lambda doubt: doubt.score, default=None)


def _doubts(found: Arrays, truth: Arrays) -> Iterator[Doubt]:
    overlaps = overlaps_with_truth(found, truth)
    is_same_class = found["labels"][:, None] == truth["labels"]
    agrees = is_same_class & (overlaps >= _SAME_OBJECT)
    overlaps[:, truth["iscrowd"] != 0] = 0  # a crowd only stands for objects of its own class
    # For each box, the score of the best detection that agrees with it.
    support = (agrees * found["scores"][:, None]).max(axis=0, initial=0)
    may_be_judged = (truth["labels"] >= 0) & (truth["difficult"] == 0)
    sides = np.sqrt(box_areas(found["boxes"]).clip(min=0))
    for detection in np.flatnonzero(~agrees.any(axis=1)).tolist():
        score, own = float(found["scores"][detection]), overlaps[detection]
        on_it = np.flatnonzero(own >= np.where(support < MIN_SCORE, _SAME_OBJECT, _SAME_BOX))
        near = np.flatnonzero(is_same_class[detection] & (own >= _NEAR) & (support < MIN_SCORE))
        if len(on_it):
            box = int(on_it[support[on_it].argmin()])
            if may_be_judged[box] and support[box] < score:
                yield Doubt(score * (1 - _DISCOUNT * support[box]), "other class", detection, box)
        elif len(near):
            box = int(near[own[near].argmax()])
            if may_be_judged[box]:
                yield Doubt(score * (1 - _DISCOUNT * own[box]), "badly placed", detection, box)
        else:
            discount = _SMALL_DISCOUNT * math.exp(-sides[detection] / _SMALL_SIDE)
            yield Doubt(score * (1 - discount), "no box", detection)
