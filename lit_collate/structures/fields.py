"""The kinds of per-box field, and the fields that are known by name.

A field is an array with one row per object. Its kind selects, warps, pads and encodes those rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lit_collate.structures.affine import RowWarps, Size, Warp
from lit_collate.structures.boxes import box_areas, box_corners, visible_bounds
from lit_collate.structures.flip_pairs import mirrored_order
from lit_collate.structures.masks import Mask, Patch, mask_rows

Shapes = Mapping[str, np.ndarray]
"""Masks, keypoints or corners by name, with one row per box, as their kinds encode them."""

HALF = 0.5
"""Above this value, a soft mask covers a pixel and a keypoint counts as visible."""


class Visible(NamedTuple):
    """What a warp leaves of some objects."""

    boxes: np.ndarray
    shares: np.ndarray
    """How much of each is in view, from 0 to 1. NaN if this field does not tell."""


@dataclass(frozen=True)
class Values:
    """Values that only follow their box. The other kinds change some of these methods."""

    dtype: type[np.generic] | None = None
    """What it is cast to. None keeps the dtype that was given."""
    default: bool | None = None
    """The value for a box that lacks it. None if every box must have one."""
    scored: bool = False
    """Whether metrics read it, so that it is part of the ground truth."""
    is_flag: bool = False
    """Whether it only describes the annotation, so that training does not use it."""

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Turn a user's array into the rows that a sample carries."""
        return values

    def decode(self, rows: np.ndarray, size: Size) -> np.ndarray:
        """Undo `encode`, for an image of this size."""
        return rows

    def select(self, rows: np.ndarray, kept: np.ndarray) -> np.ndarray:
        return rows[kept]

    def warp(self, rows: np.ndarray, warps: RowWarps) -> np.ndarray:
        return rows

    def visible(self, before: np.ndarray, after: np.ndarray, warps: RowWarps) -> Visible | None:
        """Measure warped rows. None for a kind that does not outline its object."""
        return None

    def pad(self, rows: np.ndarray, real: np.ndarray, size: Size, fill: int = 0) -> np.ndarray:
        """Spread a batch's rows over the places that ``real``, of ``(B, M)``, marks."""
        padded = np.full(real.shape + rows.shape[1:], fill, rows.dtype)
        padded[real] = rows
        return padded


class Corners(Values):
    """``(N, 4, 2)``, in order round each box. They are not clipped, and so stay a rectangle."""

    def warp(self, rows: np.ndarray, warps: RowWarps) -> np.ndarray:
        return warps.apply(rows).astype(np.float32)

    def visible(self, before: np.ndarray, after: np.ndarray, warps: RowWarps) -> Visible:
        return visible_part(after, warps.windows, np.ones(len(after), bool))


class Keypoints(Values):
    """``(N, K, 2)``, or ``(N, K, 3)`` with a visibility, which becomes 0 outside the image."""

    def warp(self, rows: np.ndarray, warps: RowWarps) -> np.ndarray:
        points = rows.copy()
        points[..., :2] = warps.apply(rows[..., :2])
        for position, warp in enumerate(warps.warps):
            if warp.affine.determinant < 0 and (own := warps.owners == position).any():
                points[own] = points[own][:, mirrored_order(warp.flip_pairs, points.shape[1])]
        return hide_outside(points, warps.windows[:, None])


class Masks(Values):
    """Each row is a `Mask`, which takes the size of the canvas only when the batch is padded."""

    def encode(self, values: np.ndarray) -> np.ndarray:
        return mask_rows(map(Patch.of, values))

    def decode(self, rows: np.ndarray, size: Size) -> np.ndarray:
        return self.pad(rows, np.ones((1, len(rows)), bool), size)[0]

    def warp(self, rows: np.ndarray, warps: RowWarps) -> np.ndarray:
        return mask_rows(mask.warp(warp) for mask, warp in zip(rows, warps.each()))

    def visible(self, before: np.ndarray, after: np.ndarray, warps: RowWarps) -> Visible:
        shares = [mask.share_in(*moved) for mask, *moved in zip(before, after, warps.each())]
        return Visible(np.reshape([patch.extent for patch in after], (-1, 4)), np.array(shares))

    def pad(self, rows: np.ndarray, real: np.ndarray, size: Size, fill: int = 0) -> np.ndarray:
        patches = [_at_size(mask, size) for mask in rows]
        dtype = np.result_type(*{patch.pixels.dtype for patch in patches} or [np.uint8])
        padded = np.zeros(real.shape + size, dtype)
        for (image, row), patch in zip(np.argwhere(real).tolist(), patches):
            padded[image, row][patch.window.slices] = patch.pixels
        return padded


def _at_size(mask: Mask, size: Size) -> Patch:
    return mask.patch() if mask.size == size else mask.warp(Warp.stretch(mask.size, size))


BOX_FIELDS = {
    "area": Values(np.float32, scored=True, is_flag=True),
    "iscrowd": Values(default=False, scored=True, is_flag=True),
    "difficult": Values(default=False, scored=True, is_flag=True),
    "truncated": Values(default=False, is_flag=True),
    "keypoints": Keypoints(np.float32, scored=True),
    "corners": Corners(np.float32, scored=True),
    "masks": Masks(scored=True),  # of the fields that outline an object, the last gives its box
}
SHAPE_FIELDS = tuple(name for name, kind in BOX_FIELDS.items() if type(kind) is not Values)
"""The fields that lie on the image, and move with it."""
SCORED_FLAGS = tuple(name for name, kind in BOX_FIELDS.items() if kind.scored and kind.is_flag)
USERS_OWN = Values()


def box_field(name: str) -> Values:
    """The row of the table; a user's own field only follows its box."""
    return BOX_FIELDS.get(name, USERS_OWN)


def warp_boxes(boxes: np.ndarray, warps: RowWarps) -> Visible:
    """Give the box around what is in view of each box. A rotated one grows."""
    return visible_part(warps.apply(box_corners(boxes)), warps.windows, warps.are_rotated)


def visible_part(corners: np.ndarray, windows: np.ndarray, are_rotated: np.ndarray) -> Visible:
    """Measure the part of each quadrilateral that lies in its window, by the box around it."""
    whole = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
    boxes = whole.clip(windows[:, [0, 1, 0, 1]], windows[:, [2, 3, 2, 3]])
    if (cut := are_rotated & (boxes != whole).any(axis=1) & (box_areas(boxes) > 0)).any():
        low, high = windows[cut, None, :2], windows[cut, None, 2:]
        bounds = visible_bounds((corners[cut] - low) / (high - low) * 2 - 1, np)
        units = (bounds.reshape(-1, 2, 2).clip(-1, 1) + 1) / 2
        boxes[cut] = (low + units * (high - low)).reshape(-1, 4)
    with np.errstate(invalid="ignore"):
        return Visible(boxes, box_areas(boxes) / box_areas(whole))


def hide_outside(points: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Set the visibility of keypoints outside their window to 0, in place."""
    if points.shape[-1] == 3:
        xy = points[..., :2]
        points[..., 2] *= ((xy >= windows[..., :2]) & (xy <= windows[..., 2:])).all(axis=-1)
    return points


def are_visible(keypoints: np.ndarray) -> np.ndarray:
    """Mark the visible keypoints. With no third number, zeros, -1 and NaN stand for absent ones."""
    if keypoints.shape[-1] == 3:
        return keypoints[..., 2] > HALF
    return keypoints.max(axis=-1) > 0


def extents(name: str, rows: np.ndarray) -> np.ndarray:
    """Give the box around each row. It is zeros for an empty mask, or with no visible keypoint."""
    if name == "masks":
        return np.array([mask.extent for mask in rows], np.float64).reshape(-1, 4)
    counted = are_visible(rows) if name == "keypoints" else np.ones(rows.shape[:2], bool)
    points = rows[..., :2].astype(np.float64)
    low = points.min(axis=1, where=counted[..., None], initial=np.inf)
    high = points.max(axis=1, where=counted[..., None], initial=-np.inf)
    return np.where(counted.any(axis=1, keepdims=True), np.hstack([low, high]), 0)
