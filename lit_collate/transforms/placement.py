"""Where each image goes on a canvas. Its pixels and annotations all follow one matrix."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lit_collate.structures.geometry import Mode, Size, resize_geometry
from lit_collate.structures.sample import Sample
from lit_collate.transforms.augment import Augment

Row = tuple[float, float, float]
Matrix = tuple[Row, Row]
"""Gives a point's new x and y from ``(x, y, 1)``. For so few numbers, plain floats are fastest."""

IMAGES_IN_A_MOSAIC = 4
_MEETING_POINT = (0.2, 0.8)
"""Where a mosaic's images meet, as a share of the canvas."""
_QUADRANTS = ((-1, -1), (0, -1), (-1, 0), (0, 0))
"""Where each image starts, in its own sizes from that point."""


class Span(NamedTuple):
    """Along one axis: which pixels of the image fill which of the canvas."""

    source: slice
    target: slice
    is_flipped: bool


def content_size(sample: Sample) -> Size:
    """Without the padding of an earlier letterbox."""
    geometry = sample.record.geometry
    if geometry is None or geometry.canvas != sample.size:
        return sample.size
    has_moved_since = (sample.boxes[:, 2:] > np.add(geometry.content[::-1], 0.5)).any()
    return sample.size if has_moved_since else geometry.content


class Placement:
    """``matrix`` takes the sample's boxes to the canvas, where it fills ``rows`` and ``columns``.

    Unless the image is rotated, the part in view is a window of whole pixels on both sides, its
    ``spans``, so that a plain resize draws it. The matrix is corrected to match that exactly.
    """

    def __init__(self, sample: Sample, content: Size, matrix: Matrix, canvas: Size) -> None:
        self.sample, self.content, self.matrix, self.canvas = sample, content, matrix, canvas
        self.spans: tuple[Span, Span] | None = None
        (xx, xy, dx), (yx, yy, dy) = matrix
        if xy or yx:
            self.columns, self.rows = self._extent(matrix[0], 1), self._extent(matrix[1], 0)
        else:
            across, xx, dx = self._fit_span(xx, dx, 1)
            down, yy, dy = self._fit_span(yy, dy, 0)
            self.matrix, self.spans = ((xx, 0, dx), (0, yy, dy)), (across, down)
            self.columns, self.rows = across.target, down.target
        self.is_in_view = (
            self.rows.stop > self.rows.start and self.columns.stop > self.columns.start
        )

    @property
    def scaled_size(self) -> Size:
        """That of the whole image at the placement's scale, before it is rotated."""
        ((xx, xy, _), (yx, yy, _)), (height, width) = self.matrix, self.sample.size
        return math.ceil(height * math.hypot(xy, yy)), math.ceil(width * math.hypot(xx, yx))

    def source_points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where the centre of each pixel that it fills lies in the sample's frame, and whether
        that is inside the image."""
        matrix = np.array(self.matrix)
        inverse = np.linalg.inv(matrix[:, :2]).astype(np.float32)
        x, y = (
            (np.arange(span.start, span.stop) + 0.5 - shift).astype(np.float32)
            for span, shift in zip((self.columns, self.rows), matrix[:, 2])
        )
        xs, ys = (across * x + down * y[:, None] for across, down in inverse)
        return xs, ys, (xs >= 0) & (ys >= 0) & (xs < self.content[1]) & (ys < self.content[0])

    def _extent(self, row: Row, axis: int) -> slice:
        height, width = self.content
        ends = [row[0] * x + row[1] * y + row[2] for x in (0, width) for y in (0, height)]
        return slice(max(0, round(min(ends))), min(self.canvas[axis], round(max(ends))))

    def _fit_span(self, scale: float, shift: float, axis: int) -> tuple[Span, float, float]:
        """The span, with the scale and the shift that it really has. ``axis`` is 0 for rows."""
        side = self.content[axis]
        one_end, other_end = sorted((shift, shift + scale * side))
        start, stop = max(0, round(one_end)), min(self.canvas[axis], round(other_end))
        if stop <= start:
            return Span(slice(0, 0), slice(0, 0), False), scale, shift
        # An image from the cache is smaller than the frame of its boxes.
        density = self.sample.image.shape[1 + axis] / self.sample.size[axis]
        length = max(1, round(side * density))
        low, high = sorted(((start - shift) / scale * density, (stop - shift) / scale * density))
        first = min(max(0, round(low)), length - 1)
        last = min(max(first + 1, round(high)), length)
        span, ratio = (
            Span(slice(first, last), slice(start, stop), scale < 0),
            (stop - start) / (last - first),
        )
        if span.is_flipped:
            return span, -ratio * density, stop + first * ratio
        return span, ratio * density, start - first * ratio


def lay_out(
    samples: Sequence[Sample], augment: Augment, canvas: Size, mode: Mode | None, rng: random.Random
) -> list[Placement]:
    """One sample alone, or four as a mosaic. With no ``mode`` images keep their size."""
    height, width = canvas
    zoom, angle = rng.uniform(*augment.scale), math.radians(_either_way(augment.rotate, rng))
    shift = (
        _either_way(augment.translate, rng) * width,
        _either_way(augment.translate, rng) * height,
    )
    contents = [content_size(sample) for sample in samples]
    fitted = [
        size if mode is None else resize_geometry(size, canvas, mode).scaled for size in contents
    ]
    starts: list[tuple[float, float]]
    if len(samples) == 1:  # it starts where the plain resize puts it
        tall, wide = fitted[0]
        starts = [(-(max(0, wide - width) // 2), -(max(0, tall - height) // 2))]
        pivot = starts[0][0] + wide / 2, starts[0][1] + tall / 2
    else:
        pivot = rng.uniform(*_MEETING_POINT) * width, rng.uniform(*_MEETING_POINT) * height
        quadrants = rng.sample(_QUADRANTS, IMAGES_IN_A_MOSAIC)
        starts = [
            (pivot[0] + across * wide, pivot[1] + down * tall)
            for (across, down), (tall, wide) in zip(quadrants, fitted)
        ]
    movement, placements = _about(pivot, zoom, angle, shift), []
    for sample, content, size, start in zip(samples, contents, fitted, starts):
        # A flip turns left elbows into right ones, and only the user knows which those are.
        may_flip = "keypoints" not in sample.fields
        flips = [rng.random() < chance and may_flip for chance in (augment.flip, augment.vflip)]
        matrix = _after_placing(movement, content, size, start, flips)
        placements.append(Placement(sample, content, matrix, canvas))
    return placements


def _either_way(most: float, rng: random.Random) -> float:
    return rng.uniform(-most, most)


def _about(
    pivot: tuple[float, float], zoom: float, angle: float, shift: tuple[float, float]
) -> Matrix:
    """Zoom and rotate about a point, and then shift."""
    cos, sin, (x, y) = zoom * math.cos(angle), zoom * math.sin(angle), pivot
    return (
        (cos, -sin, x - cos * x + sin * y + shift[0]),
        (sin, cos, y - sin * x - cos * y + shift[1]),
    )


def _after_placing(
    movement: Matrix, content: Size, fitted: Size, start: tuple[float, float], flips: Sequence[bool]
) -> Matrix:
    """Resize the image to ``fitted``, flip it, put it at ``start``, and then move it."""
    across, down, (left, top) = fitted[1] / content[1], fitted[0] / content[0], start
    if flips[0]:
        across, left = -across, left + fitted[1]
    if flips[1]:
        down, top = -down, top + fitted[0]
    (xx, xy, dx), (yx, yy, dy) = movement
    return (
        (xx * across, xy * down, xx * left + xy * top + dx),
        (yx * across, yy * down, yx * left + yy * top + dy),
    )
