"""Turn any mask into polygons that have the same pixels, for formats that hold only those."""

from collections.abc import Sequence

import numpy as np
from contourpy import FillType, contour_generator

from lit_collate.structures.masks import Mask, Polygons


def polygons_of(mask: Mask) -> list[np.ndarray]:
    """Give a polygon for each part. A line with no width joins each hole to its part's outline."""
    if isinstance(mask, Polygons):
        return list(mask.parts)
    patch = mask.patch()
    if not patch.area:
        return []
    contours = contour_generator(z=np.pad(patch.pixels != 0, 1), fill_type=FillType.OuterOffset)
    origin = np.array([patch.window.left, patch.window.top]) - 0.5
    return [
        _joined([_turning_points(ring[:-1]) for ring in np.split(points, starts[1:-1])]) + origin
        for points, starts in zip(*contours.filled(0.5, 2))
    ]


def one_polygon(mask: Mask) -> np.ndarray:
    """Give a single polygon, in which lines with no width join the parts of a mask."""
    parts = polygons_of(mask)
    polygon = _joined(parts)
    if isinstance(mask, Polygons) and len(parts) > 1:
        patch = mask.patch()
        if Polygons(mask.size, [polygon]).patch().area != patch.area:  # parts overlap, and cancel
            return _joined(polygons_of(patch))
    return polygon


def _turning_points(ring: np.ndarray) -> np.ndarray:
    steps = ring - np.roll(ring, 1, axis=0)
    return ring[(steps != np.roll(steps, -1, axis=0)).any(axis=1)]


def _joined(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Go round each ring in turn, and return along the lines between them."""
    if len(rings) < 2:
        return rings[0] if rings else np.zeros((0, 2))
    closed, near = [], rings[1].mean(axis=0)
    for ring in rings:
        start = int(abs(ring - near).sum(axis=1).argmin())
        closed.append(np.concatenate([ring[start:], ring[: start + 1]]))
        near = ring[start]
    return np.concatenate([*closed, *(ring[:1] for ring in closed[-2:0:-1])])
