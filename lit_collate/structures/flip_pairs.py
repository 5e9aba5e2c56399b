"""The keypoints that swap in a mirror, such as the left and the right eye."""

import operator

import numpy as np

from lit_collate.problems import INVALID_ARGUMENT, SampleRef, plural
from lit_collate.structures.affine import FlipPairs


def as_flip_pairs(given: FlipPairs | None) -> tuple[tuple[int, int], ...] | None:
    """Check the argument ``flip_pairs``, and give it as plain numbers."""
    if given is None:
        return None
    try:
        pairs = tuple((operator.index(left), operator.index(right)) for left, right in given)
        positions = [position for pair in pairs for position in pair]
        if min(positions, default=0) >= 0 and len(set(positions)) == len(positions):
            return pairs
    except (TypeError, ValueError):
        pass
    raise INVALID_ARGUMENT.exception(
        f"flip_pairs={given!r} is not a list of pairs. Give the positions, from 0, of the "
        "keypoints that swap in a mirror, each at most once, as in [(1, 2), (3, 4)]. "
        "Pass [] if none swap."
    )


def check_pairs_fit(pairs: FlipPairs, keypoints: np.ndarray, ref: SampleRef) -> None:
    if len(keypoints) and (last := max(map(max, pairs), default=-1)) >= keypoints.shape[1]:
        raise INVALID_ARGUMENT.exception(
            f"flip_pairs names the position {last}, and {ref} has "
            f"{plural(keypoints.shape[1], 'keypoint')} for each object. Positions count from 0.",
            ref,
        )


def mirrored_order(pairs: FlipPairs, count: int) -> list[int]:
    """For each of ``count`` keypoints, the position of the one that takes its place."""
    order = list(range(count))
    for left, right in pairs:
        order[left], order[right] = right, left
    return order
