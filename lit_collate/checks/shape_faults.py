"""Compare masks, keypoints and corners with their boxes, in batches, samples and files alike."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lit_collate.io.index.findings import Finding
from lit_collate.problems import Code
from lit_collate.structures.boxes import box_areas, look_normalised
from lit_collate.structures.fields import Shapes, are_visible, extents, visible_part
from lit_collate.structures.geometry import Size

_MOVE_TOGETHER = "Give them in the boxes' order and pixels, and move them with the image."

MASK_EMPTY = Code(
    "mask-empty",
    "warning",
    meaning="An object's mask has no pixel.",
    fix="Redraw or remove the object. After a crop, drop the objects that have no mask left.",
)
MASK_OFF_BOX = Code(
    "mask-off-box", "warning", meaning="Masks lie away from their boxes.", fix=_MOVE_TOGETHER
)
KEYPOINTS_OFF_BOX = Code(
    "keypoints-off-box",
    "warning",
    meaning="Visible keypoints lie far from their object's box.",
    fix=f"{_MOVE_TOGETHER} Give an absent keypoint the visibility 0.",
)
KEYPOINTS_NORMALISED = Code(
    "keypoints-normalised",
    "error",
    meaning="All of an image's visible keypoints lie within its first pixel.",
    fix="Give keypoints in pixels: multiply x by the image's width, and y by its height.",
)
CORNERS_NOT_CONVEX = Code(
    "corners-not-convex",
    "warning",
    meaning="Four corners do not go round a convex box.",
    fix="Give the corners in order round each box, clockwise or anticlockwise.",
)
CORNERS_OFF_BOX = Code(
    "corners-off-box",
    "warning",
    meaning="Corners disagree with `boxes`, which should be the upright boxes around them.",
    fix=_MOVE_TOGETHER,
)

_EMPTY_MASKS = Finding(MASK_EMPTY, "Objects whose mask is empty")
_STRAY_MASKS = Finding(MASK_OFF_BOX, "Objects whose mask lies off their box")
STRAY_KEYPOINTS = Finding(KEYPOINTS_OFF_BOX, "Objects with visible keypoints far from their box")
UNIT_KEYPOINTS = Finding(
    KEYPOINTS_NORMALISED, "Objects whose keypoints look normalised to 0..1", severity="error"
)
_CROSSED_CORNERS = Finding(CORNERS_NOT_CONVEX, "Objects whose corners are no convex box")
_STRAY_CORNERS = Finding(CORNERS_OFF_BOX, "Objects whose corners disagree with their box")

_SLACK = 2.0
"""Pixels by which rounding may set a shape and its box apart."""


class ShapeFault(NamedTuple):
    finding: Finding
    rows: np.ndarray
    """The objects that have it."""


def shape_faults(boxes: np.ndarray, shapes: Shapes, size: Size) -> Iterator[ShapeFault]:
    """Compare one image's masks, keypoints and corners with its boxes, which are valid."""
    marks: dict[Finding, np.ndarray] = {}
    if "masks" in shapes:
        marks |= _check_masks(boxes, extents("masks", shapes["masks"]))
    if "keypoints" in shapes:
        marks |= _check_keypoints(boxes, shapes["keypoints"], size)
    if "corners" in shapes:
        marks |= _check_corners(boxes, shapes["corners"], size, "masks" in shapes)
    for finding, at_fault in marks.items():
        if at_fault.any():
            yield ShapeFault(finding, np.flatnonzero(at_fault))


def _check_masks(boxes: np.ndarray, around: np.ndarray) -> dict[Finding, np.ndarray]:
    """Either may be the larger: a box may include hidden parts, and a mask stray pixels."""
    is_empty = box_areas(around) == 0
    boxes, around = _widened(boxes, _SLACK), _widened(around, _SLACK)
    shared = np.minimum(boxes[:, 2:], around[:, 2:]) - np.maximum(boxes[:, :2], around[:, :2])
    smaller = np.minimum(box_areas(boxes), box_areas(around))
    is_off = shared.clip(0).prod(axis=1) < smaller / 2
    return {_EMPTY_MASKS: is_empty, _STRAY_MASKS: is_off & ~is_empty}


def _check_keypoints(
    boxes: np.ndarray, keypoints: np.ndarray, size: Size
) -> dict[Finding, np.ndarray]:
    """A hidden joint may lie well outside the box of what is seen of a person."""
    visible = are_visible(keypoints)
    has_points, points = np.any(visible, axis=1), keypoints[visible][:, :2]
    if len(points) > 1 and look_normalised(points, size):
        return {UNIT_KEYPOINTS: has_points}
    reach = np.maximum(_longer_sides(boxes) / 2, max(size) / 20)
    is_near = _contains(_widened(boxes, reach), extents("keypoints", keypoints))
    return {STRAY_KEYPOINTS: has_points & ~is_near}


def _check_corners(
    boxes: np.ndarray, corners: np.ndarray, size: Size, has_masks: bool
) -> dict[Finding, np.ndarray]:
    """A box may be around all of the corners, around their part in the image, or around a mask."""
    corners = np.where(np.isfinite(corners).all(axis=(1, 2), keepdims=True), corners, 0)
    sides = np.roll(corners, -1, axis=1) - corners
    following = np.roll(sides, -1, axis=1)
    turns = sides[..., 0] * following[..., 1] - sides[..., 1] * following[..., 0]
    is_convex = abs(turns.sum(axis=1)) > 0.99 * abs(turns).sum(axis=1)  # all turn the same way

    whole = extents("corners", corners)
    slack = _SLACK + _longer_sides(whole) / 10
    agrees = _contains(_widened(whole, slack), boxes)
    if not has_masks:
        windows = np.tile([0.0, 0.0, size[1], size[0]], (len(boxes), 1))
        in_view = visible_part(corners.astype(np.float64), windows, is_convex).boxes
        agrees &= _contains(_widened(boxes, slack), in_view)
    return {_CROSSED_CORNERS: ~is_convex, _STRAY_CORNERS: is_convex & ~agrees}


def _longer_sides(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).max(axis=1)


def _widened(boxes: np.ndarray, margins: float | np.ndarray) -> np.ndarray:
    return boxes + np.multiply.outer(margins, [-1, -1, 1, 1])


def _contains(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    return np.all((outer[:, :2] <= inner[:, :2]) & (inner[:, 2:] <= outer[:, 2:]), axis=1)
