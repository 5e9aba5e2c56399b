"""Box formats, and the rules for a valid box."""

from enum import IntEnum
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from lit_collate.structures.geometry import Size

if TYPE_CHECKING:
    from torch import Tensor

ROUNDING = 0.01
"""Pixels by which a box may pass the border and be trimmed without being counted."""

Array = TypeVar("Array", np.ndarray, "Tensor")


class BoxStatus(IntEnum):
    """What is wrong with a box, mildest first."""

    VALID = 0
    EXCEEDS_IMAGE = 1
    EMPTY = 2
    OUTSIDE = 3
    INVERTED = 4
    NOT_FINITE = 5


def to_xyxy(boxes: Array, box_format: str, size: Size) -> Array:
    """Convert float ``(N, 4)`` boxes to corners in pixels. The input is left alone."""
    if box_format == "xyxy":
        return boxes
    corners = boxes.copy() if isinstance(boxes, np.ndarray) else boxes.clone()
    if box_format.startswith("cxcywh"):
        corners[:, :2] -= boxes[:, 2:] / 2
    if "wh" in box_format:
        corners[:, 2:] += corners[:, :2]
    if box_format.endswith("n"):
        corners[:, 0::2] *= size[1]
        corners[:, 1::2] *= size[0]
    return corners


def from_xyxy(corners: np.ndarray, box_format: str, size: Size) -> np.ndarray:
    """The inverse of `to_xyxy`."""
    boxes = corners.copy()
    if box_format.endswith("n"):
        boxes[:, 0::2] /= size[1]
        boxes[:, 1::2] /= size[0]
    if "wh" in box_format:
        boxes[:, 2:] -= boxes[:, :2]
    if box_format.startswith("cxcywh"):
        boxes[:, :2] += boxes[:, 2:] / 2
    return boxes


def all_valid(boxes: np.ndarray, size: Size) -> bool:
    """The quick test that nearly every sample passes; plain Python wins for a few boxes."""
    height, width = size
    if len(boxes) > 100:
        x1, y1, x2, y2 = boxes.T
        is_valid = (x1 >= 0) & (x1 < x2) & (x2 <= width) & (y1 >= 0) & (y1 < y2) & (y2 <= height)
        return bool(is_valid.all())
    for x1, y1, x2, y2 in boxes.tolist():
        if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            return False
    return True


def classify_boxes(
    boxes: np.ndarray, size: Size | np.ndarray, slack: float = ROUNDING
) -> np.ndarray:
    """One `BoxStatus` per box. ``size`` is the image's, or ``(N, 2)`` with one row per box."""
    height, width = np.asarray(size).T
    x1, y1, x2, y2 = boxes.T
    statuses = np.zeros(len(boxes), np.int8)
    exceeds = (x1 < -slack) | (y1 < -slack) | (x2 > width + slack) | (y2 > height + slack)
    statuses[exceeds] = BoxStatus.EXCEEDS_IMAGE
    statuses[(x2 <= 0) | (y2 <= 0) | (x1 >= width) | (y1 >= height)] = BoxStatus.OUTSIDE
    statuses[(x2 == x1) | (y2 == y1)] = BoxStatus.EMPTY
    statuses[(x2 < x1) | (y2 < y1)] = BoxStatus.INVERTED
    statuses[~np.isfinite(boxes).all(axis=1)] = BoxStatus.NOT_FINITE
    return statuses


def clip_boxes(boxes: np.ndarray, size: Size | np.ndarray) -> np.ndarray:
    """Cut boxes back to the image."""
    return np.clip(boxes, 0, np.tile(np.asarray(size, boxes.dtype)[..., ::-1], 2))


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def have_area(boxes: Array) -> Array:
    """Mark the ``(..., 4)`` boxes that have both a width and a height."""
    return (boxes[..., 2] != boxes[..., 0]) & (boxes[..., 3] != boxes[..., 1])


def starts_as_speck(boxes: np.ndarray) -> bool:
    """The quick test ahead of `look_normalised`, for numbers in 0..1 read in any format."""
    return len(boxes) > 0 and boxes.item(2) <= 2 + ROUNDING


def look_normalised(boxes: np.ndarray, size: Size) -> bool:
    """Whether all boxes lie within the first pixel of an image far larger than that."""
    return len(boxes) > 0 and min(size) > 4 and bool(0 < np.abs(boxes).max() <= 1 + ROUNDING)


def scale_areas(areas: np.ndarray, old_boxes: np.ndarray, new_boxes: np.ndarray) -> np.ndarray:
    """Change each area as its box has changed."""
    before, after = box_areas(old_boxes), box_areas(new_boxes)
    ratio = np.divide(after, before, out=np.ones_like(before), where=before > 0)
    return (areas * ratio).astype(np.float32)


def box_corners(boxes: Array) -> Array:
    """``(..., 4)`` boxes as ``(..., 4, 2)`` corners, in order around each box."""
    return boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]].reshape(*boxes.shape[:-1], 4, 2)


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def visible_bounds(quads: Array, xp: ModuleType) -> Array:
    """The bounds of each convex quadrilateral's part within -1..1; zeros if there is none.

    Clipping the box around all four corners would not do: it can reach into the image when the
    quadrilateral itself lies outside. The visible part's corners are among its own, the points
    where its edges cross the border, and the image's corners.

    ``xp`` is the library of ``quads``: NumPy or torch.
    """
    edges = xp.roll(quads, -1, -2) - quads
    candidates = [quads]
    for axis in (0, 1):
        for border in (-1.0, 1.0):
            along = xp.nan_to_num((border - quads[..., axis]) / edges[..., axis]).clip(0, 1)
            candidates.append(quads + along[..., None] * edges)
    frame = xp.ones_like(quads)
    frame[..., ::3, 0] *= -1
    frame[..., :2, 1] *= -1
    offsets = frame[..., :, None, :] - quads[..., None, :, :]
    turns = edges[..., None, :, 0] * offsets[..., 1] - edges[..., None, :, 1] * offsets[..., 0]
    covered = (turns > 0).all(-1) | (turns < 0).all(-1)

    points = xp.concatenate(candidates, -2)
    seen = xp.concatenate([(abs(points) <= 1 + 1e-5).all(-1), covered], -1)[..., None]
    points = xp.concatenate([points, frame], -2)
    low, high = xp.amin(xp.where(seen, points, 2), -2), xp.amax(xp.where(seen, points, -2), -2)
    return xp.where(seen.any(-2), xp.concatenate([low, high], -1), 0)
