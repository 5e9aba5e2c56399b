"""Tell whether two ways of running a detector find the same objects.

Two right implementations round differently. That can move a score across a threshold, or swap two
candidates in NMS or top-k. Such a difference is told from a fault in two ways: it goes when a
little noise is added to the image, or else the scores are tied.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Found = dict[str, np.ndarray]
"""One image's detections, best first."""
Finder = Callable[[np.ndarray], Found]
"""Detects objects in a uint8 RGB image of ``(H, W, 3)``."""

_PIXELS = 0.5
_SCORE = 2e-3
_TIE = 1e-5
"""Scores that are this close may be in either order."""
_SHARE_OF_MASK = 0.02
_MOST = 0.8
_RETRIES = 2


class Outcome(NamedTuple):
    same: int
    """How many detections the two sides share."""
    difference: str | None = None


def compare(predict: Finder, other: Finder, image: np.ndarray, min_score: float | None) -> Outcome:
    """Run both on an image. A difference counts only if it stays when noise is added.

    Both keep the scores from ``min_score`` up. With None they do the same arithmetic, so they must
    also break ties alike.
    """
    first, rng = _outcome(predict(image), other(image), min_score), np.random.default_rng(0)
    for _ in range(_RETRIES if first.difference else 0):
        noisy = with_noise(image, 2, rng)
        if not (again := _outcome(predict(noisy), other(noisy), min_score)).difference:
            return again
    return first


def with_noise(image: np.ndarray, levels: int, rng: np.random.Generator) -> np.ndarray:
    noise = rng.integers(-levels, levels + 1, image.shape, np.int16)
    return (image + noise).clip(0, 255).astype(np.uint8)


def _outcome(expected: Found, found: Found, min_score: float | None) -> Outcome:
    """Judge the best detection that has no partner. Those below it may only follow from it."""
    if expected.keys() != found.keys():
        return Outcome(0, f"predict gives {', '.join(expected)}, and the export {', '.join(found)}")
    pairs = _pairs(expected, found)
    sides = expected, found
    left_over = [
        (side["scores"][row], number, row)
        for number, side in enumerate(sides)
        for row in set(range(len(side["scores"]))) - {pair[number] for pair in pairs}
    ]
    if not left_over:
        return Outcome(len(pairs))
    score, number, row = max(left_over)
    own, other = sides[number], sides[1 - number]
    has_equal, has_rival = (np.abs(side["scores"] - score) <= _TIE for side in (own, other))
    is_tied_in_top_k = has_equal.sum() > 1 and has_rival.any()
    has_rival &= other["labels"] == own["labels"][row]
    is_tied = is_tied_in_top_k or (has_rival.any() and len(pairs) > _MOST * len(has_equal))
    if min_score is not None and (is_tied or abs(score - min_score) <= _TIE):
        return Outcome(len(pairs))
    names = ("predict", "the export") if number == 0 else ("the export", "predict")
    return Outcome(len(pairs), _describe(own, row, other, *names))


def _pairs(expected: Found, found: Found) -> list[tuple[int, int]]:
    """Pair the rows that are the same detection. Each row has at most one partner."""
    are_close = (
        (expected["labels"][:, None] == found["labels"])
        & (np.abs(expected["scores"][:, None] - found["scores"]) <= _SCORE)
        & (np.abs(expected["boxes"][:, None] - found["boxes"]).max(axis=2) <= _PIXELS)
    )
    pairs = []
    for row, candidates in enumerate(are_close):
        close = np.flatnonzero(candidates).tolist()
        partners = (i for i in close if _same_shapes(expected, row, found, i))
        if (partner := next(partners, None)) is not None:
            pairs.append((row, partner))
            are_close[:, partner] = False
    return pairs


def _same_shapes(expected: Found, row: int, found: Found, partner: int) -> bool:
    """A few pixels may be at a mask's threshold, and a few heatmaps may have two equal peaks."""
    for name in expected.keys() - {"boxes", "labels", "scores"}:
        one, other = expected[name][row], found[name][partner]
        if one.shape != other.shape:
            return False
        if name == "masks":
            is_same = (one != other).sum() <= 2 + _SHARE_OF_MASK * one.sum()
        else:
            is_same = (np.abs(one - other).max(axis=1) <= _PIXELS).mean() >= _MOST
        if not is_same:
            return False
    return True


def _describe(own: Found, row: int, other: Found, own_name: str, other_name: str) -> str:
    gives = f"{own_name} gives {_detection(own, row)}"
    if not len(other["boxes"]):
        return f"{gives}, and {other_name} gives nothing"
    nearest = int(np.abs(other["boxes"] - own["boxes"][row]).max(axis=1).argmin())
    if not _same_shapes(own, row, other, nearest) and _detection(other, nearest) in gives:
        return f"{gives}, and {other_name} gives it other {list(own)[-1]}"
    return f"{gives}, and the nearest that {other_name} gives is {_detection(other, nearest)}"


def _detection(found: Found, row: int) -> str:
    box = ", ".join(f"{side:.1f}" for side in found["boxes"][row])
    return f"the label {found['labels'][row]} at ({box}) with the score {found['scores'][row]:.3f}"
