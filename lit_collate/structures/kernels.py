"""The loops over pixels, compiled by Numba on first use and then cached. They release the GIL.

Importing Numba is slow, so import this module where it is needed.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy import float32, uint64

from lit_collate.structures.vectors import (
    LANES,
    pointer_to,
    stream_floats,
    transpose,
    weighted_sum,
)

Function = TypeVar("Function", bound=Callable[..., object])

VECTORS_CHECKSUM = 0xF03B0005
"""The CRC-32 of ``vectors.py``, which a test compares. Numba's cache watches only this file."""

JOB = np.dtype(
    [
        ("canvas", np.intp),  # its position in the batch
        ("channel", np.intp),  # the first of up to three that are drawn
        ("window", np.intp, 4),  # left, top, right and bottom
        ("fills", np.intp),  # whether the rest of the canvas is made grey first
        ("address", np.intp),  # of the first pixel of that channel of the image
        ("channel_step", np.intp),
        ("row_step", np.intp),
        ("pixel_step", np.intp),  # unless it copies: 1, or 3 with a channel step of 1
        ("content", np.intp, 2),  # the height and width of the part that may be read
        ("inverse", np.float64, 6),  # the affine map from the canvas to the image
        ("copies", np.intp),  # whether pixels are only flipped and shifted
        ("colour", float32, (3, 3)),  # each channel's share of red, green and blue
    ],
    align=True,
)
"""One image to draw. A table of these lets a whole batch be drawn without taking the GIL back."""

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
def draw_upright(canvases: np.ndarray, jobs: np.ndarray, grey: float) -> None:
    """Do each `JOB` on canvases of ``(B, C, H, W)``. The images have their dtype."""
    for job in jobs:
        canvas = canvases[job.canvas, job.channel : job.channel + 3]
        image = numba.carray(pointer_to(job.address, canvases), 1)  # reads go past this length
        if job.fills:
            _fill_around(canvas, job, grey)
        if job.copies:
            _copy(canvas, image, job)
        else:
            _resample(canvas, image, job)


@_compiled
def _fill_around(canvas: np.ndarray, job: Any, grey: float) -> None:
    (left, top, right, bottom), (channels, height, width) = job.window, canvas.shape
    for channel in range(channels):
        for y in range(height):
            for x in range(left if top <= y < bottom else right):
                canvas[channel, y, uint64(x)] = grey
            for x in range(right, width):
                canvas[channel, y, uint64(x)] = grey


@_compiled
def _copy(canvas: np.ndarray, image: np.ndarray, job: Any) -> None:
    """Flip and shift an image."""
    (left, top, right, bottom), (xx, _, dx, _, yy, dy) = job.window, job.inverse
    first, step = int((left + 0.5) * xx + dx) * job.pixel_step, round(xx) * job.pixel_step
    for channel in range(len(canvas)):
        for y in range(top, bottom):
            start = channel * job.channel_step + int((y + 0.5) * yy + dy) * job.row_step + first
            row = canvas[channel, y, left:right]
            if step == 1:  # with a constant step the loop is vectorised
                _copy_row(row, image, start, 1)
            elif step == -1:
                _copy_row(row, image, start, -1)
            else:
                _copy_row(row, image, start, step)


@numba.njit(inline="always")
def _copy_row(row: np.ndarray, image: np.ndarray, start: int, step: int) -> None:
    for x in range(len(row)):
        row[x] = image[uint64(start + x * step)]


@_compiled
def _resample(canvas: np.ndarray, image: np.ndarray, job: Any) -> None:
    """Scale, flip, shift and recolour an image, in one pass.

    It makes a band of `LANES` rows at a time. Mixing whole rows suits vectors, and mixing the
    neighbours in a row does not. So the band is transposed for that, and then transposed back.
    """
    (left, top, right, bottom), (xx, _, dx, _, yy, dy) = job.window, job.inverse
    (channels, height, width), depth, colour = canvas.shape, job.pixel_step, job.colour
    lefts, across = _filter(left, right, xx, dx, job.content[1])
    tops, down = _filter(top, bottom, yy, dy, job.content[0])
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
                start = min(plane, channels - 1) * job.channel_step + first * depth
                start += tops[band + y] * job.row_step
                weights = down[band + y, : down.shape[1] - (down[band + y, -1] == 0)]
                weighted_sum(rows, y * pitch, image, start, job.row_step, weights, span)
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
            # A share of 0 is left out, since it would still bring a NaN from another channel.
            is_alone = colour[channel, channel - 1] == colour[channel, channel - 2] == 0
            low, high = (channel, channel + 1) if is_alone else (0, 3)
            shares = colour[channel, low:high]
            for y in range(band_height):
                at = (channel * height + top + band + y) * width + left
                start = (3 * y + low) * new_pitch
                weighted_sum(canvas, at, new_rows, start, new_pitch, shares, count)


@_compiled
def to_floats(floats: np.ndarray, pixels: np.ndarray, means: np.ndarray, stds: np.ndarray) -> None:
    """Set ``floats`` to ``(pixels / 255 - mean) / std``. Each row is a channel of one image."""
    for row in range(len(floats)):
        target, source = floats[row], pixels[row]
        mean, std = means[row % len(means)], stds[row % len(stds)]
        start = min(_before_cache_line(target), len(target))
        stop = len(target) - (len(target) - start) % LANES
        stream_floats(target, source, start, stop, mean, std)
        for ends in (range(start), range(stop, len(target))):
            for i in ends:
                target[i] = (float32(source[i]) / float32(255) - mean) / std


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
