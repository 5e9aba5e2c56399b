"""Which differences between two runs of a detector are faults."""

import numpy as np
import pytest

from lit_collate.exporting.comparison import compare


def found(lefts, scores, **shapes):
    boxes = np.array([[left, 0, left + 20, 20] for left in lefts], float).reshape(-1, 4)
    return {"boxes": boxes, "labels": np.ones(len(lefts), int), "scores": np.array(scores)} | shapes


def differs(one, other, min_score=0.1):
    image = np.zeros((4, 4, 3), np.uint8)
    both = [
        compare(lambda _, a=a: a, lambda _, b=b: b, image, min_score)
        for a, b in [(one, other), (other, one)]
    ]
    (answer,) = {bool(outcome.difference) for outcome in both}
    return answer


SCORES = [0.9, 0.8, 0.7, 0.6, 0.5, 0.4]
TIES = {
    "in top-k": (found([0, 30, 60], [0.9, 0.4, 0.4]), found([0, 90, 120], [0.9, 0.4, 0.4])),
    "in NMS": (found([0, 30, 60, 90, 120, 150], SCORES), found([0, 30, 64, 90, 120, 150], SCORES)),
    "at the threshold": (found([0, 30], [0.9, 0.1]), found([0], [0.9])),
}


@pytest.mark.parametrize("tie", TIES)
def test_a_tie_is_a_fault_only_where_the_arithmetic_is_the_same(tie):
    assert not differs(*TIES[tie])
    assert differs(*TIES[tie], min_score=None)


@pytest.mark.parametrize("other", [found([], []), found([1], [0.9]), found([0], [0.89])])
def test_one_lost_or_changed_detection_is_a_fault(other):
    assert differs(found([0], [0.9]), other)


def test_tied_detections_may_not_all_be_lost():
    assert differs(found([0, 30, 60], [0.9, 0.4, 0.4]), found([0], [0.9]))


def test_masks_and_keypoints_are_compared():
    masks, points = np.zeros((1, 30, 30), bool), np.ones((1, 3, 3))
    masks[:, 5:15, 5:15] = True
    one = found([0], [0.9], masks=masks, keypoints=points)
    assert not differs(one, one | {"keypoints": points + 0.01})
    assert differs(one, one | {"keypoints": points + 1})
    assert differs(one, one | {"masks": np.roll(masks, 1, axis=2)})
    assert differs(one, found([0], [0.9], masks=masks))
