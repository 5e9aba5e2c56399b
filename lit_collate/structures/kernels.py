"""The loops over pixels, compiled by Numba on first use and then cached. They release the GIL.

Importing Numba is slow, so import this module where it is needed.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, uint64

Function = TypeVar("Function", bound=Callable[..., object])

_ROWS_AT_ONCE = 4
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
) -> tuple[np.ndarray, np.ndarray, int]:
    """Along one axis, give each pixel its first source pixel, their weights, and their number.

    The filter is a triangle, which widens as the image shrinks. That is what torch and Pillow
    call bilinear with antialiasing.
    """
    radius = max(1.0, abs(scale))
    taps = min(math.ceil(2 * radius), length)
    firsts = np.empty(stop - start, np.int64)
    weights = np.zeros((stop - start, taps + _ROWS_AT_ONCE - 1), float32)
    for i in range(stop - start):
        centre = min(max((start + i + 0.5) * scale + shift, 0.5), length - 0.5)
        firsts[i], total = min(max(int(centre - radius + 0.5), 0), length - taps), 0.0
        for tap in range(taps):
            weights[i, tap] = max(0.0, 1 - abs(firsts[i] + tap + 0.5 - centre) / radius)
            total += weights[i, tap]
        for tap in range(taps):
            weights[i, tap] /= total
    return firsts, weights, taps


@numba.njit(inline="always")
def _filter_columns(
    sums: np.ndarray, lines: np.ndarray, start: int, weights: np.ndarray, taps: int
) -> None:
    """Mix the first ``taps`` lines into one, from the column ``start`` on."""
    for first in range(0, taps, _ROWS_AT_ONCE):
        for i in range(len(sums)):
            total = sums[i] if first else float32(0)
            for step in range(_ROWS_AT_ONCE):  # the weights past the last tap are zeros
                tap, column = first + step, uint64(start + i)
                total += weights[tap] * float32(lines[min(tap, taps - 1), column])
            sums[i] = total


@intrinsic
def _add_pixel(typing: Any, total: Any, row: Any, at: Any, weight: Any) -> Any:
    """Give ``total + weight * row[at : at + 4]``, for a tuple of four float32.

    This is one vector operation. Numba would do each channel apart, which is much slower.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, row, at, weight = arguments
        four = ir.VectorType(ir.FloatType(), 4)
        data = context.make_array(signature.args[1])(context, builder, row).data
        pixel = builder.load(builder.bitcast(builder.gep(data, [at]), four.as_pointer()), align=4)
        sums = weights = four(None)
        lanes = [ir.IntType(32)(lane) for lane in range(4)]
        for lane in lanes:
            sums = builder.insert_element(sums, builder.extract_value(total, lane.constant), lane)
            weights = builder.insert_element(weights, weight, lane)
        product = builder.fmul(pixel, weights, flags=["contract"])
        sums = builder.fadd(sums, product, flags=["contract"])
        return cgutils.pack_array(builder, [builder.extract_element(sums, lane) for lane in lanes])

    return total(total, row, at, weight), generate


@numba.njit(inline="always")
def _filter_row(
    mixed: np.ndarray, row: np.ndarray, starts: np.ndarray, weights: np.ndarray, taps: int
) -> None:
    """Mix a row of RGB pixels across. Each result has a fourth number, which means nothing."""
    zero = float32(0)
    for x in range(len(starts)):
        total = zero, zero, zero, zero
        for tap in range(taps):
            total = _add_pixel(total, row, starts[x] + 3 * tap, weights[x, tap])
        mixed[4 * x], mixed[4 * x + 1], mixed[4 * x + 2], mixed[4 * x + 3] = total


@numba.njit(inline="always")
def _store_row(
    canvas: np.ndarray,
    y: int,
    left: int,
    mixed: np.ndarray,
    colour: np.ndarray,
    limits: tuple[float, float],
) -> None:
    low, high = float32(limits[0]), float32(limits[1])
    offset = float32(0.5 if canvas.itemsize == 1 else 0)  # so that bytes are rounded
    for channel in range(len(canvas)):
        red, green, blue = colour[channel, 0], colour[channel, 1], colour[channel, 2]
        target = canvas[channel, y, left:]
        for x in range(len(mixed) // 4):
            value = red * mixed[4 * x] + green * mixed[4 * x + 1] + blue * mixed[4 * x + 2] + offset
            target[x] = low if value < low else high if value > high else value


@_compiled
def draw_upright(
    canvas: np.ndarray,
    window: tuple[int, ...],
    image: np.ndarray,
    content: tuple[int, int],
    inverse: tuple[float, ...],
    colour: np.ndarray,
    limits: tuple[float, float],
) -> None:
    """Scale, flip, shift and recolour an image of up to three channels, in one pass.

    Args:
        canvas: ``(C, H, W)``, whose ``window`` is filled.
        window: left, top, right and bottom.
        image: ``(1, H, W, 3)`` as decoders give it, or ``(C, H, W, 1)``.
        content: the height and width of the part of it that may be read.
        inverse: the affine map from the canvas to the image.
        colour: ``(3, 3)``, with each channel's share of red, green and blue.
        limits: the lowest and the highest value.
    """
    left, top, right, bottom = window
    columns, across, taps = _filter(left, right, inverse[0], inverse[2], content[1])
    rows, down, taps_down = _filter(top, bottom, inverse[4], inverse[5], content[0])
    planes, height, width, depth = image.shape
    lines = image.reshape(planes, height, width * depth)
    first, count = columns.min(), columns.max() + taps - columns.min()
    starts, by_plane = (columns - first) * 3, np.empty((planes, count), float32)
    row, mixed = np.zeros(3 * count + 1, float32), np.empty(4 * (right - left), float32)
    red, green, blue = by_plane[0], by_plane[min(1, planes - 1)], by_plane[planes - 1]
    for y in range(bottom - top):
        if depth == 3:
            _filter_columns(row[:-1], lines[0, rows[y] :], 3 * first, down[y], taps_down)
        else:
            for plane in range(planes):
                _filter_columns(by_plane[plane], lines[plane, rows[y] :], first, down[y], taps_down)
            for x in range(count):
                row[3 * x], row[3 * x + 1], row[3 * x + 2] = red[x], green[x], blue[x]
        # With a constant number of taps the loop is unrolled, which is a third faster.
        if taps == 2:
            _filter_row(mixed, row, starts, across, 2)
        elif taps == 3:
            _filter_row(mixed, row, starts, across, 3)
        elif taps == 4:
            _filter_row(mixed, row, starts, across, 4)
        else:
            _filter_row(mixed, row, starts, across, taps)
        _store_row(canvas, top + y, left, mixed, colour, limits)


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
