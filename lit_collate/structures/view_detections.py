"""Bring the detections of an image's views into its own pixels, and join their shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_collate.structures.affine import Window
from lit_collate.structures.arrays import as_array
from lit_collate.structures.boxes import box_corners
from lit_collate.structures.carrier import COLUMNS
from lit_collate.structures.geometry import Geometry
from lit_collate.structures.masks import Patch
from lit_collate.structures.merging import Found, merge
from lit_collate.structures.restoring import RESTORE, restore_masks
from lit_collate.structures.types import BoxDict

POINT_FIELDS = ("keypoints", "corners")


def windows_of(geometries: Sequence[Geometry]) -> np.ndarray:
    """Give the box of the original image that each view shows."""
    warps = (geometry.inverse_warp() for geometry in geometries)
    return np.array([warp.extent((0, 0, *warp.content[::-1])) for warp in warps])


def in_original(found: BoxDict, geometry: Geometry) -> dict[str, np.ndarray]:
    """Give a view's per-box values as arrays, in the original image's pixels."""
    count, columns = len(found["boxes"]), {}
    for name, values in found.items():
        if name == "masks":
            columns[name] = restore_masks(torch.as_tensor(values), geometry)
        elif name in POINT_FIELDS and len(values):
            columns[name] = as_array(RESTORE[name](torch.as_tensor(values), geometry))
        elif name in COLUMNS or (
            isinstance(values, Tensor | np.ndarray) and values.shape[:1] == (count,)
        ):
            columns[name] = as_array(values)
    corners = geometry.affine.inverse().apply(columns["boxes"].reshape(-1, 2))
    return columns | {"boxes": corners.reshape(-1, 4)}


def merge_views(views: list[dict[str, np.ndarray]], geometries: list[Geometry]) -> dict[str, Any]:
    """Give one row for each object. The whole view comes first, and then the tiles."""
    counts = [len(view["boxes"]) for view in views]
    if not any(counts):
        return {
            name: rows
            for name, rows in views[0].items()
            if name not in POINT_FIELDS or rows.ndim == 3
        }
    filled = [view for view, count in zip(views, counts) if count]
    names = [name for name in filled[0] if all(name in view for view in filled)]
    columns = {name: np.concatenate([view[name] for view in filled]) for name in names}
    numbers = np.repeat(np.arange(len(views)), counts)
    boxes, labels, scores = (columns[name] for name in COLUMNS)
    found = Found(boxes, labels, scores, numbers, np.arange(len(numbers)))
    pixels = 1 / np.array([min(geometry.scale) for geometry in geometries])
    merged = merge(found, windows_of(geometries), pixels)
    objects = {name: rows[merged.rows] for name, rows in columns.items()}
    owners, rows = merged.parts[np.argsort(merged.parts[:, 0], kind="stable")].T
    starts = owners.searchsorted(np.arange(len(merged.rows) + 1))
    for number in np.flatnonzero(np.diff(starts) > 1):
        parts = {name: columns[name][rows[starts[number] : starts[number + 1]]] for name in names}
        if "masks" in parts:
            objects["masks"][number] = _union(list(parts["masks"]))
        if numbers[merged.rows[number]] == 0:  # the whole view's points, fitted to the sharper box
            for name in filter(parts.__contains__, POINT_FIELDS):
                points = objects[name][number, :, :2]
                points[:] = _fitted(points, objects["boxes"][number], merged.boxes[number])
        elif "corners" in parts:
            objects["corners"][number] = _extended(objects["corners"][number], parts["corners"])
    return objects | {"boxes": merged.boxes, "scores": merged.scores}


def _fitted(points: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Move points from one box to another."""
    return new[:2] + (points - old[:2]) * (new[2:] - new[:2]) / (old[2:] - old[:2])


def _extended(corners: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Lengthen a rotated box along its own sides, until it holds the corners of all parts."""
    sides = corners[[1, 3]] - corners[0]
    along = (parts.reshape(-1, 2) - corners[0]) @ np.linalg.pinv(np.nan_to_num(sides))
    return corners[0] + box_corners(np.concatenate([along.min(axis=0), along.max(axis=0)])) @ sides


def _union(parts: list[Patch]) -> Patch:
    parts = [part for part in parts if not part.window.is_empty] or parts[:1]
    lefts, tops, rights, bottoms = zip(*(part.window for part in parts))
    window = Window(min(lefts), min(tops), max(rights), max(bottoms))
    pixels = np.zeros(window.size, bool)
    for part in parts:
        place = Window(*np.subtract(part.window, window[:2] * 2))
        pixels[place.slices] |= part.pixels
    return Patch(parts[0].size, window, pixels)
