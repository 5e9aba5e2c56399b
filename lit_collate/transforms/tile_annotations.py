"""Carrying the annotations of a whole batch's tiles onto their canvases, in one pass."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from lit_collate.core.boxes import box_areas
from lit_collate.core.collate import field_rows
from lit_collate.core.fields import box_field
from lit_collate.core.geometry import Size
from lit_collate.core.polygon_clip import visible_bounds
from lit_collate.core.sample import Sample
from lit_collate.transforms.tile import Tile

_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]
_SLIVER = 1.0
"""A box that the border cuts to under this many pixels shows nothing."""


def annotate(canvases: Sequence[Sequence[Tile]], size: Size, min_visibility: float) -> list[Sample]:
    """For each canvas, its first tile's sample with the rows of all its tiles, without those that
    are mostly out of view."""
    tiles = [tile for canvas in canvases for tile in canvas]
    samples = [tile.sample for tile in tiles]
    counts = [len(sample.boxes) for sample in samples]
    given = np.concatenate([sample.boxes for sample in samples])
    matrices = np.array([tile.matrix for tile in tiles]).repeat(counts, axis=0)
    boxes, kept = _move_boxes(given, matrices, tiles, counts, min_visibility)

    boxes, labels = boxes[kept], np.concatenate([sample.labels for sample in samples])[kept]
    fields = {}
    for name in dict.fromkeys(name for sample in samples for name in sample.fields):
        moves = box_field(name).moves
        if moves == "as pixels":
            masks = field_rows(samples, name, any_shape=True)
            fields[name] = _move_masks(masks, tiles, np.split(kept, np.cumsum(counts)[:-1]))
            continue
        fields[name] = values = np.concatenate(field_rows(samples, name))[kept]
        if moves == "with box area":
            values *= box_areas(boxes) / box_areas(given[kept])
        elif moves == "as points":
            _move_points(values, matrices[kept], size)

    rows_before = np.cumsum([0, *(sum(len(t.sample.boxes) for t in tiles) for tiles in canvases)])
    kept_before = np.concatenate([[0], kept.cumsum()])[rows_before].tolist()
    return [
        replace(
            canvas[0].sample,
            size=size,
            boxes=boxes[start:stop],
            labels=labels[start:stop],
            fields={name: values[start:stop] for name, values in fields.items()},
        )
        for canvas, (start, stop) in zip(canvases, pairwise(kept_before))
    ]


def _apply(matrices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """``(N, 2, 3)`` matrices on ``(N, K, 2)`` points."""
    return points @ matrices[:, :, :2].transpose(0, 2, 1) + matrices[:, None, :, 2]


def _move_boxes(
    given: np.ndarray,
    matrices: np.ndarray,
    tiles: Sequence[Tile],
    counts: Sequence[int],
    min_visibility: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The box around what is in view of each, and whether that is enough to keep it."""
    corners = _apply(matrices, given[:, _CORNERS])
    whole = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
    regions = [(t.columns.start, t.rows.start, t.columns.stop, t.rows.stop) for t in tiles]
    limits = np.array(regions).repeat(counts, axis=0)
    boxes = whole.clip(limits[:, [0, 1, 0, 1]], limits[:, [2, 3, 2, 3]])
    is_turned_and_cut = (matrices[:, 0, 1] != 0) & (boxes != whole).any(axis=1)
    if is_turned_and_cut.any():
        half = np.array(tiles[0].canvas[::-1]) / 2
        bounds = visible_bounds(torch.from_numpy(corners[is_turned_and_cut] / half - 1))
        boxes[is_turned_and_cut] = (bounds.numpy().clip(-1, 1) + 1) * np.tile(half, 2)
    sides, whole_sides = boxes[:, 2:] - boxes[:, :2], whole[:, 2:] - whole[:, :2]
    kept = (sides >= np.minimum(_SLIVER, whole_sides * 0.99)).all(axis=1)
    kept &= box_areas(boxes) >= (min_visibility - 1e-6) * box_areas(whole)
    kept &= np.repeat([tile.is_in_view for tile in tiles], counts)
    boxes = boxes.astype(np.float32)
    return boxes, kept & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)


def _move_masks(
    rows: Sequence[np.ndarray], tiles: Sequence[Tile], kept_by_tile: Sequence[np.ndarray]
) -> np.ndarray:
    """Each pixel takes the one under its centre. ``rows`` lacks the tiles with no boxes."""
    placed = np.zeros((sum(map(np.sum, kept_by_tile)), *tiles[0].canvas), rows[0].dtype)
    with_boxes = [(tile, kept) for tile, kept in zip(tiles, kept_by_tile) if len(kept)]
    start = 0
    for masks, (tile, kept) in zip(rows, with_boxes):
        if count := kept.sum():
            xs, ys, inside = tile.source_points()
            values = masks[kept][:, ys[inside].astype(np.intp), xs[inside].astype(np.intp)]
            placed[start : start + count, tile.rows, tile.columns][:, inside] = values
            start += count
    return placed


def _move_points(points: np.ndarray, matrices: np.ndarray, size: Size) -> None:
    points[..., :2] = _apply(matrices, points[..., :2])
    if points.shape[-1] == 3:
        points[..., 2] *= ((points[..., :2] >= 0) & (points[..., :2] <= size[::-1])).all(axis=-1)
