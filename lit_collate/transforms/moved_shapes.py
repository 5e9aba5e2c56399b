"""Keep masks, corners and keypoints right after a user's transform has moved them."""

import numpy as np

from lit_collate.problems import SampleRef
from lit_collate.structures.affine import FlipPairs, RowWarps, Warp
from lit_collate.structures.fields import SHAPE_FIELDS, Visible, box_field
from lit_collate.structures.flip_pairs import mirrored_order
from lit_collate.structures.sample import Sample
from lit_collate.structures.warping import is_enough
from lit_collate.transforms.left_behind import FIELDS_MISALIGNED

_ROUNDING = 1.0
"""Pixels by which a resized mask may differ from what its box predicts."""
_EXACT = 0.05
"""Pixels by which points may miss an affine map that has moved them."""


def fit_boxes_to_shapes(before: Sample, after: Sample, rows: np.ndarray | None) -> None:
    """Give each cut or rotated object the box around what is left of it, or drop it.

    A transform does not say what it did. An object that was only scaled, shifted or flipped still
    fills the same share of its box. ``rows`` are those that the objects had, if they are known.
    """
    boxes, dropped = after.boxes.copy(), np.zeros(len(after.boxes), bool)
    for name in SHAPE_FIELDS:
        old, new = _extents(before, name), _extents(after, name)
        if old is None or new is None:
            continue
        if name == "corners":  # they do not show a crop that was padded again
            new = new.clip(after.boxes[:, [0, 1, 0, 1]], after.boxes[:, [2, 3, 2, 3]])
        expected = _sides(old) / _sides(before.boxes) * _sides(after.boxes)[:, None]
        is_whole = (abs(_sides(new)[:, None] - expected) <= _ROUNDING).all(axis=2)
        is_whole &= np.all(_sides(new), axis=1)[:, None] == _sides(old).all(axis=1)
        matches = is_whole | (new[:, None] == old).all(axis=2)
        changed = ~(matches.any(axis=1) if rows is None else matches[np.arange(len(rows)), rows])
        boxes[changed] = new[changed]
        dropped |= changed & ~is_enough(Visible(new, np.zeros(len(new))), min_visibility=0)
    after.set_boxes(boxes)
    after.drop_boxes(dropped, "cut")


def _extents(sample: Sample, name: str) -> np.ndarray | None:
    """The box around each shape's part in the image. None if the field outlines no object."""
    if (rows := sample.fields.get(name)) is None or not len(rows):
        return None
    in_place = RowWarps.of([Warp.stretch(sample.size, sample.size)], [len(rows)])
    visible = box_field(name).visible(rows, rows, in_place)
    return None if visible is None else visible.boxes


def _sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2:] - boxes[:, :2]


def order_after_mirror(
    pairs: FlipPairs | None, shape: tuple[int, ...], ref: SampleRef
) -> list[int]:
    """The order that swaps left and right in keypoints of this shape. Unknown pairs are refused."""
    objects, count = shape[:2]
    if not objects or count < 2:
        return list(range(count))
    if pairs is None:
        raise FIELDS_MISALIGNED.exception(
            f"The transform mirrors {ref}, and it is not known which of its keypoints are left and "
            "right. Pass flip_pairs=[(1, 2), ...], or flip_pairs=[] if none swap; or leave the "
            "flip out.",
            ref,
        )
    return mirrored_order(pairs, count)


def check_sides_swapped(
    before: np.ndarray, after: np.ndarray, shown: np.ndarray, pairs: FlipPairs, ref: SampleRef
) -> None:
    """Refuse ``(N, K, 2)`` keypoints that a user's function has mirrored, and not swapped."""
    matrix = fit_affine(before[shown], after[shown])
    if matrix is None or np.linalg.det(matrix[:2]) > 0:
        return
    mirrored = before @ matrix[:2] + matrix[2]
    swapped = mirrored[:, mirrored_order(pairs, before.shape[1])]
    if abs(mirrored - after)[shown].max() < _EXACT < abs(swapped - after)[shown].max():
        raise FIELDS_MISALIGNED.exception(
            f"The transform mirrors the keypoints of {ref}, and does not swap left and right. Swap "
            'each of flip_pairs in target["keypoints"] and target["keypoint_visibility"], or flip '
            "with a step of its own, such as v2.RandomHorizontalFlip.",
            ref,
        )


def fit_affine(before: np.ndarray, after: np.ndarray) -> np.ndarray | None:
    """The ``(3, 2)`` matrix that best takes ``x, y, 1`` to ``after``. None for points in a line."""
    points = np.column_stack([before, np.ones(len(before))])
    matrix, _, rank, _ = np.linalg.lstsq(points, after, rcond=1e-6)
    return matrix if rank == 3 else None
