"""The upright extent of shapes that are no upright boxes."""

import math
from collections.abc import Sequence

Corners = tuple[float, float, float, float]


def extent(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    return min(xs), min(ys), max(xs), max(ys)


def around(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def turned_box(corners: Sequence[float], degrees: float) -> Corners:
    """A box that is turned about its centre. An inverted one stays so, to be reported."""
    x1, y1, x2, y2 = corners
    if not degrees or x2 < x1 or y2 < y1:
        return x1, y1, x2, y2
    cos, sin = _cos_and_sin(degrees)
    width, height = x2 - x1, y2 - y1
    sides = width * cos + height * sin, width * sin + height * cos
    return around((x1 + x2) / 2, (y1 + y2) / 2, *sides)


def turned_ellipse(x: float, y: float, rx: float, ry: float, degrees: float) -> Corners:
    cos, sin = _cos_and_sin(degrees)
    return around(x, y, 2 * math.hypot(rx * cos, ry * sin), 2 * math.hypot(rx * sin, ry * cos))


def _cos_and_sin(degrees: float) -> tuple[float, float]:
    """Rounded, so that a quarter turn is exact."""
    angle = math.radians(degrees)
    return round(abs(math.cos(angle)), 12), round(abs(math.sin(angle)), 12)
