"""One picture on a canvas. Its pixels, boxes, masks and keypoints all follow one matrix."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lit_collate.core.boxes import box_areas, clip_boxes
from lit_collate.core.geometry import Size
from lit_collate.core.polygon_clip import visible_bounds
from lit_collate.core.sample import Sample
from lit_collate.transforms import kernels

_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]
_SLIVER = 1.0
"""A box that the border cuts to under this many pixels shows nothing."""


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
    """``matrix`` takes the sample's boxes to the canvas, and is 2 x 3.

    Unless the tile is turned, the part in view is a window of whole pixels on both sides, so that
    a plain resize draws it. The matrix is corrected to match that window exactly.
    """

    def __init__(self, sample: Sample, matrix: np.ndarray, canvas: Size) -> None:
        self.sample, self.matrix, self.canvas = sample, matrix, canvas
        self.picture = picture_size(sample)
        _, height, width = sample.image.shape  # an image from the cache is smaller than its frame
        self.density = width / sample.size[1], height / sample.size[0]
        self.spans: tuple[Span, Span] | None = None
        if matrix[0, 1] or matrix[1, 0]:
            whole = np.array([[0, 0, self.picture[1], self.picture[0]]], np.float64)
            left, top, right, bottom = (
                clip_boxes(self._bounds(whole), canvas)[0].round().astype(int)
            )
            self.rows, self.columns = slice(top, bottom), slice(left, right)
        else:
            self.spans = across, down = self._fit_span(0), self._fit_span(1)
            self.rows, self.columns = down.target, across.target
        self.is_in_view = (
            self.rows.stop > self.rows.start and self.columns.stop > self.columns.start
        )

    def draw(self, canvas: torch.Tensor, colour: np.ndarray | None) -> None:
        """Resample the part in view, straight into ``canvas``."""
        if not self.is_in_view:
            return
        image, target = self.sample.image, canvas[:, self.rows, self.columns]
        if self.spans is not None:
            across, down = self.spans
            window = image[:, down.source, across.source]
            kernels.resize_window(target, window, across.is_flipped, down.is_flipped, colour)
        else:
            xs, ys, inside = self._source_points()
            step = np.linalg.norm(np.linalg.inv(self.matrix[:, :2]), axis=1) * self.density
            points = xs * np.float32(self.density[0]), ys * np.float32(self.density[1])
            kernels.sample_points(target, image, *points, inside, step, colour)

    def annotations(self, min_visibility: float) -> Sample:
        """The sample's rows on the canvas, without those that are mostly out of view."""
        sample = self.sample
        if not len(sample.boxes) or not self.is_in_view:
            boxes, kept = sample.boxes[:0], np.zeros(len(sample.boxes), bool)
        else:
            whole = self._bounds(sample.boxes)
            boxes = self._part_in_view(sample.boxes, whole)
            sides, whole_sides = boxes[:, 2:] - boxes[:, :2], whole[:, 2:] - whole[:, :2]
            kept = (sides >= np.minimum(_SLIVER, whole_sides * 0.99)).all(axis=1)
            kept &= box_areas(boxes) >= (min_visibility - 1e-6) * box_areas(whole)
            boxes = boxes[kept].astype(np.float32)
            if not (is_valid := (boxes[:, 2:] > boxes[:, :2]).all(axis=1)).all():  # in float32 too
                boxes, kept[kept] = boxes[is_valid], is_valid
        fields = {name: values[kept] for name, values in sample.fields.items()}
        moved = replace(sample, size=self.canvas, labels=sample.labels[kept], fields=fields)
        moved.boxes = sample.boxes[kept]
        moved.set_boxes(boxes)
        for name in moved.fields_that_move("as pixels"):
            moved.fields[name] = self._move_masks(fields[name])
        for name in moved.fields_that_move("as points"):
            moved.fields[name] = self._move_points(fields[name])
        return moved

    def _fit_span(self, axis: int) -> Span:
        """``axis`` is 0 for x and 1 for y."""
        scale, shift = self.matrix[axis, axis].item(), self.matrix[axis, 2].item()
        density, side, room = self.density[axis], self.picture[1 - axis], self.canvas[1 - axis]
        ends = sorted([shift, shift + scale * side])
        start, stop = max(0, round(ends[0])), min(room, round(ends[1]))
        if stop <= start:
            return Span(slice(0, 0), slice(0, 0), False)
        length = max(1, round(side * density))
        low, high = sorted((edge - shift) / scale * density for edge in (start, stop))
        first = min(max(0, round(low)), length - 1)
        last = min(max(first + 1, round(high)), length)
        exact = (stop - start) / (last - first)
        if scale > 0:
            self.matrix[axis, axis], self.matrix[axis, 2] = exact * density, start - first * exact
        else:
            self.matrix[axis, axis], self.matrix[axis, 2] = -exact * density, stop + first * exact
        return Span(slice(first, last), slice(start, stop), scale < 0)

    def _apply(self, points: np.ndarray) -> np.ndarray:
        return points @ self.matrix[:, :2].T + self.matrix[:, 2]

    def _bounds(self, boxes: np.ndarray) -> np.ndarray:
        corners = self._apply(boxes[:, _CORNERS])
        return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)

    def _part_in_view(self, boxes: np.ndarray, whole: np.ndarray) -> np.ndarray:
        low, high = (self.columns.start, self.rows.start), (self.columns.stop, self.rows.stop)
        clipped = np.minimum(np.maximum(whole, low * 2), high * 2)
        if self.spans is None and (is_cut := (clipped != whole).any(axis=1)).any():
            half = np.array(self.canvas[::-1]) / 2
            quads = torch.from_numpy(self._apply(boxes[is_cut][:, _CORNERS]) / half - 1)
            clipped[is_cut] = (visible_bounds(quads).numpy().clip(-1, 1) + 1) * np.tile(half, 2)
        return clipped

    def _source_points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where the centre of each of the tile's pixels lies in the sample's frame, and whether
        that is inside the picture."""
        inverse = np.linalg.inv(self.matrix[:, :2]).astype(np.float32)
        x, y = (
            (np.arange(span.start, span.stop) + 0.5 - shift).astype(np.float32)
            for span, shift in zip((self.columns, self.rows), self.matrix[:, 2])
        )
        xs, ys = (across * x + down * y[:, None] for across, down in inverse)
        return xs, ys, (xs >= 0) & (ys >= 0) & (xs < self.picture[1]) & (ys < self.picture[0])

    def _move_masks(self, masks: np.ndarray) -> np.ndarray:
        """Each pixel takes the one under its centre."""
        placed = np.zeros((len(masks), *self.canvas), masks.dtype)
        if len(masks):
            xs, ys, inside = self._source_points()
            rows, columns = ys[inside].astype(np.intp), xs[inside].astype(np.intp)
            placed[:, self.rows, self.columns][:, inside] = masks[:, rows, columns]
        return placed

    def _move_points(self, given: np.ndarray) -> np.ndarray:
        points = given.copy()
        points[..., :2] = self._apply(given[..., :2])
        if points.shape[-1] == 3:
            in_view = (points[..., :2] >= 0) & (points[..., :2] <= self.canvas[::-1])
            points[..., 2] *= in_view.all(axis=-1)
        return points
