"""The loops over pixels, compiled by Numba on first use and then cached. They release the GIL.

Importing Numba is slow, so import this module where it is needed.
"""

import math
from collections.abc import Callable
from typing import TypeVar, cast

import numba
import numpy as np
from numpy import float32

from lit_collate.structures.vectors import LANES, stream_unit_range, transpose, weighted_sum

Function = TypeVar("Function", bound=Callable[..., object])

_COLUMN = 3 * LANES
"""The floats in one column of a band: a vector for each of red, green and blue."""
_SUBPIXELS = 5
"""Polygons are traced on a grid that is this much finer, as pycocotools traces them."""


def _compiled(function: Function) -> Function:
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # no folder for the cache can be written to
        return cast(Function, numba.njit(**options)(function))


@_compiled
def _filter(
    start: int, stop: int, scale: float, shift: float, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, give each pixel its first source pixel, and the weights from there on.

    The filter is a triangle, which widens as the image shrinks. That is what torch and Pillow
    call bilinear with antialiasing.
    """
    radius = max(1.0, abs(scale))
    taps = min(math.ceil(2 * radius), length)
    firsts, weights = np.empty(stop - start, np.int64), np.empty((stop - start, taps), float32)
    for i in range(stop - start):
        centre = min(max((start + i + 0.5) * scale + shift, 0.5), length - 0.5)
        firsts[i], total = min(max(int(centre - radius + 0.5), 0), length - taps), 0.0
        for tap in range(taps):
            weights[i, tap] = max(0.0, 1 - abs(firsts[i] + tap + 0.5 - centre) / radius)
            total += weights[i, tap]
        for tap in range(taps):
            weights[i, tap] /= total
    return firsts, weights


@_compiled
def _before_cache_line(floats: np.ndarray) -> int:
    """Count the floats before the first that starts a cache line."""
    return int(-(np.int64(floats.ctypes.data) // 4) % LANES)


@_compiled
def _scratch(size: int) -> np.ndarray:
    """Give room for floats, in which no vector lies across two cache lines."""
    room = np.empty(size + LANES, float32)
    return room[_before_cache_line(room) :]


@_compiled
def _pitch(length: int) -> int:
    """Give a row an odd number of whole vectors, so that rows do not compete for the cache."""
    return (length // LANES + 1 | 1) * LANES


@_compiled
def draw_upright(
    canvas: np.ndarray,
    window: tuple[int, ...],
    image: np.ndarray,
    content: tuple[int, int],
    inverse: tuple[float, ...],
    colour: np.ndarray,
) -> None:
    """Scale, flip, shift and recolour an image of up to three channels, in one pass.

    It makes a band of `LANES` rows at a time. Mixing whole rows suits vectors, and mixing the
    neighbours in a row does not. So the band is transposed for that, and then transposed back.

    Args:
        canvas: ``(C, H, W)``, whose ``window`` is filled.
        window: left, top, right and bottom.
        image: ``(1, H, W, 3)`` as decoders give it, or ``(C, H, W, 1)``.
        content: the height and width of the part of it that may be read.
        inverse: the affine map from the canvas to the image.
        colour: ``(3, 3)``, with each channel's share of red, green and blue.
    """
    left, top, right, bottom = window
    lefts, across = _filter(left, right, inverse[0], inverse[2], content[1])
    tops, down = _filter(top, bottom, inverse[4], inverse[5], content[0])
    (planes, height, width, depth), (channels, canvas_height, canvas_width) = (
        image.shape,
        canvas.shape,
    )
    first, count = min(lefts[0], lefts[-1]), right - left
    span = (max(lefts[0], lefts[-1]) + across.shape[1] - first) * depth  # what is read of a row
    pitch, new_pitch, step = _pitch(span), _pitch(count), _COLUMN // depth
    rows, columns = _scratch(LANES * pitch), _scratch(step * pitch)
    new_columns, new_rows = _scratch(_COLUMN * LANES), _scratch(_COLUMN * new_pitch)
    rows[(bottom - top) * pitch :] = 0  # stray bits in the unused rows could be slow to multiply

    for band in range(0, bottom - top, LANES):
        band_height = min(LANES, bottom - top - band)
        for plane in range(3 // depth):  # mix down
            for y in range(band_height):
                start = ((min(plane, planes - 1) * height + tops[band + y]) * width + first) * depth
                weights = down[band + y, : down.shape[1] - (down[band + y, -1] == 0)]
                weighted_sum(rows, y * pitch, image, start, width * depth, weights, span)
            for x in range(0, span, LANES):
                transpose(columns, x * step + plane * LANES, step, rows, x, pitch)

        for block in range(0, count, LANES):  # mix across
            for x in range(min(LANES, count - block)):
                start, weights = (lefts[block + x] - first) * _COLUMN, across[block + x]
                weighted_sum(new_columns, x * _COLUMN, columns, start, _COLUMN, weights, _COLUMN)
            for channel in range(3):
                at = channel * new_pitch + block
                transpose(new_rows, at, 3 * new_pitch, new_columns, channel * LANES, _COLUMN)

        for channel in range(channels):  # mix the colours
            for y in range(band_height):
                at = (channel * canvas_height + top + band + y) * canvas_width + left
                start = 3 * y * new_pitch
                weighted_sum(canvas, at, new_rows, start, new_pitch, colour[channel], count)


@_compiled
def to_unit_range(floats: np.ndarray, pixels: np.ndarray) -> None:
    """Set ``floats`` to ``pixels / 255``. Both are flat."""
    start = min(_before_cache_line(floats), len(floats))
    stop = len(floats) - (len(floats) - start) % LANES
    stream_unit_range(floats, pixels, start, stop)
    for ends in (range(start), range(stop, len(floats))):
        for i in ends:
            floats[i] = float32(pixels[i]) / float32(255)


@_compiled
def draw_rotated(
    canvas: np.ndarray,
    window: tuple[int, ...],
    image: np.ndarray,
    inverse: tuple[float, ...],
) -> None:
    """Sample an image of ``(C, H, W)`` bilinearly. Pixels outside it are left as they are."""
    (left, top, right, bottom), (xx, xy, dx, yx, yy, dy) = window, inverse
    channels, height, width = image.shape
    rounding = 0.5 if image.itemsize == 1 else 0.0
    for y in range(top, bottom):
        for x in range(left, right):
            u, v = xx * (x + 0.5) + xy * (y + 0.5) + dx, yx * (x + 0.5) + yy * (y + 0.5) + dy
            if 0 <= u < width and 0 <= v < height:
                u, v = max(u - 0.5, 0.0), max(v - 0.5, 0.0)
                x1, y1 = int(u), int(v)
                x2, y2 = min(x1 + 1, width - 1), min(y1 + 1, height - 1)
                u, v = u - x1, v - y1
                for c in range(channels):
                    upper = image[c, y1, x1] * (1 - u) + image[c, y1, x2] * u
                    lower = image[c, y2, x1] * (1 - u) + image[c, y2, x2] * u
                    canvas[c, y, x] = upper * (1 - v) + lower * v + rounding


@_compiled
def fill_polygon(pixels: np.ndarray, left: int, top: int, points: np.ndarray) -> None:
    """Set the pixels whose centres are inside a polygon. ``pixels`` start at ``left`` and ``top``.

    Where the outline crosses the middle of a column, all pixels below change sides.
    """
    height, width = pixels.shape
    crossings, middle = np.zeros((height + 1, width), np.uint8), _SUBPIXELS // 2
    fine = (points * _SUBPIXELS + 0.5).astype(np.int64)
    for i in range(len(fine)):
        x1, y1, x2, y2 = fine[i - 1, 0], fine[i - 1, 1], fine[i, 0], fine[i, 1]
        is_steep = abs(y2 - y1) > abs(x2 - x1)
        if y2 < y1 if is_steep else x2 < x1:
            x1, y1, x2, y2 = x2, y2, x1, y1
        steps, x, y = y2 - y1 if is_steep else x2 - x1, x1, y1
        for step in range(1, steps + 1):
            before, above = x, y
            x = int(x1 + (x2 - x1) / steps * step + 0.5) if is_steep else x + 1
            y = y + 1 if is_steep else int(y1 + (y2 - y1) / steps * step + 0.5)
            column, place = divmod(min(x, before), _SUBPIXELS)
            if x != before and place == middle and 0 <= column - left < width:
                row = (min(y, above) + middle) // _SUBPIXELS - top
                crossings[min(max(row, 0), height), column - left] ^= 1
    inside = np.zeros(width, np.uint8)
    for y in range(height):
        for x in range(width):
            inside[x] ^= crossings[y, x]
            pixels[y, x] |= inside[x]
