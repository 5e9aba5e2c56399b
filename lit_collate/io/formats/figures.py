"""The geometry of what labelling tools draw: rectangles, ellipses and polygons.

Angles are in degrees, clockwise on the screen.
"""

import cmath
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lit_collate.io.formats.boxes import Corners, around, extent
from lit_collate.structures.masks import Mask

Point = tuple[float, float]

_ELLIPSE_POINTS = 64
_TOLERANCE = 0.1
"""How many pixels a rectangle's corner may be off, since files round their numbers."""


class Figure(NamedTuple):
    """One thing that was drawn. An upright rectangle has only its box."""

    box: Corners
    """Its extent."""
    polygon: Sequence[Point] = ()
    corners: Sequence[Point] | None = None
    """Those of its rotated box."""
    pixels: Callable[[], Mask] | None = None
    """Decodes it, if it was painted."""

    @property
    def is_rectangle(self) -> bool:
        return not self.polygon and self.pixels is None


def _rotate(points: Sequence[Point], degrees: float, about: Point) -> list[Point]:
    angle, (x0, y0) = math.radians(degrees % 360), about
    cos, sin = round(math.cos(angle), 12), round(math.sin(angle), 12)  # so that 90 is exact
    offsets = ((x - x0, y - y0) for x, y in points)
    return [(x0 + dx * cos - dy * sin, y0 + dx * sin + dy * cos) for dx, dy in offsets]


def polygon(points: Sequence[Point]) -> Figure:
    return Figure(extent(*zip(*points)), points)


def quadrilateral(corners: Sequence[Point]) -> Figure:
    """Make a rotated box from its corners."""
    return Figure(extent(*zip(*corners)), corners=corners)


def rectangle(
    box: Sequence[float], degrees: float | None = None, about: Point | None = None
) -> Figure:
    """Rotate a box, by default about its centre, where an inverted one stays as it is.

    With no angle it is an upright box. With the angle 0 it is a rotated box that happens to be one.
    """
    x1, y1, x2, y2 = box
    if degrees is None or (about is None and (x2 < x1 or y2 < y1)):
        return Figure((x1, y1, x2, y2))
    about = about or ((x1 + x2) / 2, (y1 + y2) / 2)
    return quadrilateral(_rotate([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], degrees, about))


def ellipse(x: float, y: float, rx: float, ry: float, degrees: float = 0) -> Figure:
    """Make an ellipse's polygon. It has the outermost points, so its extent is exact."""
    along, across = _rotate([(rx, 0), (0, ry)], degrees, (0, 0))
    outermost = [math.atan2(b, a) + half for a, b in zip(along, across) for half in (0, math.pi)]
    even = [math.tau * step / _ELLIPSE_POINTS for step in range(_ELLIPSE_POINTS)]
    angles = sorted({round(angle % math.tau, 9) for angle in even + outermost})
    points = [(x + rx * math.cos(angle), y + ry * math.sin(angle)) for angle in angles]
    corners = rectangle(around(x, y, 2 * rx, 2 * ry), degrees or None).corners
    return polygon(_rotate(points, degrees, (x, y)))._replace(corners=corners)


def smallest_rectangle(points: Sequence[Point] | np.ndarray) -> list[Point]:
    """Give the corners of the rectangle with the least area around some points.

    One of its sides lies along an edge of their convex hull.
    """
    places = np.asarray(points, float) @ [1, 1j]
    directions = np.exp(1j * np.radians(np.arange(360)))
    hull = places[[(places * direction).real.argmax() for direction in directions]]

    def box_along(angle: float) -> Corners:
        upright = places * cmath.rect(1, -angle)
        return upright.real.min(), upright.imag.min(), upright.real.max(), upright.imag.max()

    angles = np.unique(np.angle(hull - np.roll(hull, 1)) % (math.pi / 2))
    boxes = np.array([box_along(angle) for angle in angles])
    best = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1).argmin()
    x1, y1, x2, y2 = boxes[best].tolist()
    return _rotate([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], math.degrees(angles[best]), (0, 0))


def box_and_angle(corners: Sequence[Point] | np.ndarray) -> tuple[Corners, float, bool]:
    """Undo `rectangle`. The last value says whether the corners are those of a rectangle."""
    a, b, c, d = (complex(x, y) for x, y in corners)
    is_exact = max(abs(a + c - b - d), abs(abs(a - c) - abs(b - d))) <= 2 * _TOLERANCE
    if not is_exact:
        a, b, c, d = (complex(x, y) for x, y in smallest_rectangle(corners))
    centre, along, across = (a + b + c + d) / 4, (b - a + c - d) / 2, (d - a + c - b) / 2
    box = around(centre.real, centre.imag, abs(along), abs(across))
    return box, math.degrees(cmath.phase(along)) % 360, is_exact
