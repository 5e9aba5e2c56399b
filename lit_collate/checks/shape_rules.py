"""The rules for masks, keypoints and corners: one set for batches, samples and files."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lit_collate.checks.options import Expectations
from lit_collate.inputs.annotations import row_count_problem
from lit_collate.inputs.batch_view import IMAGE_SIZE, SampleView
from lit_collate.io.index.findings import Finding
from lit_collate.problems import Code, Problem
from lit_collate.structures.boxes import box_areas, look_normalised
from lit_collate.structures.fields import Shapes, are_visible, extents, visible_part
from lit_collate.structures.geometry import Size
from lit_collate.structures.shapes import FIELD_SHAPE, describe_misfit, read_shapes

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
_STRAY_KEYPOINTS = Finding(KEYPOINTS_OFF_BOX, "Objects with visible keypoints far from their box")
_UNIT_KEYPOINTS = Finding(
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
        return {_UNIT_KEYPOINTS: has_points}
    reach = np.maximum(_longer_sides(boxes) / 2, max(size) / 20)
    is_near = _contains(_widened(boxes, reach), extents("keypoints", keypoints))
    return {_STRAY_KEYPOINTS: has_points & ~is_near}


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


def shapes_of(sample: SampleView) -> Shapes:
    """Give those of a sample's masks, keypoints and corners that fit its boxes and its image."""
    boxes = sample.box_numbers()
    return {} if boxes is None else read_shapes(sample.fields, len(boxes), sample.size)[0]


def shape_problems(
    sample: SampleView, expected: Expectations, has_valid_boxes: bool
) -> Iterator[Problem]:
    """Check the form of a sample's shapes, and compare them with its boxes if those are valid."""
    if not sample.fields or sample.image.ndim != 3 or (boxes := sample.corners()) is None:
        return
    shapes, misfits = read_shapes(sample.fields, len(boxes), sample.size)
    for name, shape in misfits.items():
        yield _misfit_problem(sample, name, shape, len(boxes), expected)
    if not has_valid_boxes or not shapes:
        return
    problems: dict[Finding, Problem] = {}
    for own, own_shapes, size in _annotations(sample, boxes, shapes):
        for finding, rows in shape_faults(own, own_shapes, size):
            report = finding.code.error if finding.severity == "error" else finding.code.warning
            message = (
                f"{sample.ref}: {finding.summary.lower()}: {len(rows)} of {len(own)}, e.g. box "
                f"{rows[0]}: {own[rows[0]].astype(float).round(2).tolist()}.\n{finding.code.fix}"
            )
            problems.setdefault(finding, report(message, sample.ref))
    if _UNIT_KEYPOINTS in problems:
        problems.pop(_STRAY_KEYPOINTS, None)
    yield from problems.values()


def _annotations(
    sample: SampleView, boxes: np.ndarray, shapes: Shapes
) -> Iterator[tuple[np.ndarray, Shapes, Size]]:
    """Give the annotations as the dataset gave them, where that is known, and as they are now.

    A resize would hide keypoints in 0..1. `Augment` cuts objects on purpose, also inside a mosaic.
    """
    record = sample.record
    if record and record.ground_truth and record.geometry:
        yield record.ground_truth["boxes"], record.ground_truth, record.geometry.original
        if record.cut_on_purpose is not None:
            return
    yield boxes, shapes, sample.size


def _misfit_problem(
    sample: SampleView, name: str, shape: tuple[int, ...], count: int, expected: Expectations
) -> Problem:
    ref = sample.ref
    if len(shape) == 3 and shape[0] != count:
        return row_count_problem(ref, count, name, shape[0])
    if len(shape) == 3 and name == "masks":
        return IMAGE_SIZE.error(
            f"{ref} has masks of shape {shape} and an image of {sample.size}. Wrap them as "
            "tv_tensors.Mask, so that v2 transforms move them with the image.",
            ref,
        )
    message = f"{ref} has {describe_misfit(name, shape, count, sample.size)}"
    # A model of the user's own may take them in another form.
    is_needed = expected.inputs is not None and name in expected.inputs.fields
    report = FIELD_SHAPE.error if is_needed and expected.goes_straight_in else FIELD_SHAPE.warning
    return report(message, ref)
