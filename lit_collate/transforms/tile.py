"""One picture on a canvas. Its pixels, boxes, masks and keypoints all follow one matrix."""

import math
from typing import NamedTuple

import numpy as np

from lit_collate.core.geometry import Size
from lit_collate.core.sample import Sample

Row = tuple[float, float, float]
Matrix = tuple[Row, Row]
"""Gives a point's new x and y from ``(x, y, 1)``. For so few numbers, plain floats are fastest."""


class Span(NamedTuple):
    """Along one axis: which pixels of the image fill which of the canvas."""

    source: slice
    target: slice
    is_flipped: bool


def picture_size(sample: Sample) -> Size:
    """Without the padding of an earlier letterbox."""
    geometry = sample.origin.geometry
    if geometry is None or geometry.canvas != sample.size:
        return sample.size
    has_moved_since = (sample.boxes[:, 2:] > np.add(geometry.content[::-1], 0.5)).any()
    return sample.size if has_moved_since else geometry.content


class Tile:
    """``matrix`` takes the sample's boxes to the canvas, where it fills ``rows`` and ``columns``.

    Unless the tile is turned, the part in view is a window of whole pixels on both sides, its
    ``spans``, so that a plain resize draws it. The matrix is corrected to match that exactly.
    """

    def __init__(self, sample: Sample, picture: Size, matrix: Matrix, canvas: Size) -> None:
        self.sample, self.picture, self.matrix, self.canvas = sample, picture, matrix, canvas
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
        """That of the whole image at the tile's scale, before it is turned."""
        ((xx, xy, _), (yx, yy, _)), (height, width) = self.matrix, self.sample.size
        return math.ceil(height * math.hypot(xy, yy)), math.ceil(width * math.hypot(xx, yx))

    def source_points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where the centre of each of the tile's pixels lies in the sample's frame, and whether
        that is inside the picture."""
        matrix = np.array(self.matrix)
        inverse = np.linalg.inv(matrix[:, :2]).astype(np.float32)
        x, y = (
            (np.arange(span.start, span.stop) + 0.5 - shift).astype(np.float32)
            for span, shift in zip((self.columns, self.rows), matrix[:, 2])
        )
        xs, ys = (across * x + down * y[:, None] for across, down in inverse)
        return xs, ys, (xs >= 0) & (ys >= 0) & (xs < self.picture[1]) & (ys < self.picture[0])

    def _extent(self, row: Row, axis: int) -> slice:
        height, width = self.picture
        ends = [row[0] * x + row[1] * y + row[2] for x in (0, width) for y in (0, height)]
        return slice(max(0, round(min(ends))), min(self.canvas[axis], round(max(ends))))

    def _fit_span(self, scale: float, shift: float, axis: int) -> tuple[Span, float, float]:
        """The span, with the scale and the shift that it really has. ``axis`` is 0 for rows."""
        side = self.picture[axis]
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
