"""Carrying the annotations of a whole batch's placements onto their canvases, in one pass."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lit_collate.structures.boxes import box_areas
from lit_collate.structures.fields import box_field
from lit_collate.structures.geometry import Size
from lit_collate.structures.sample import Sample, field_rows
from lit_collate.transforms.placement import Placement

_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]
_SLIVER = 1.0
"""A box that the border cuts to under this many pixels shows nothing."""


def annotate(
    canvases: Sequence[Sequence[Placement]], size: Size, min_visibility: float
) -> list[Sample]:
    """One sample for each canvas: that of its first image, with the objects of all its images.

    Objects that are mostly out of view are dropped.
    """
    placements = [placement for canvas in canvases for placement in canvas]
    samples = [placement.sample for placement in placements]
    counts = [len(sample.boxes) for sample in samples]
    given = np.concatenate([sample.boxes for sample in samples])
    matrices = np.array([placement.matrix for placement in placements]).repeat(counts, axis=0)
    boxes, kept = _move_boxes(given, matrices, placements, counts, min_visibility)

    boxes, labels = boxes[kept], np.concatenate([sample.labels for sample in samples])[kept]
    fields = {}
    for name in dict.fromkeys(name for sample in samples for name in sample.fields):
        moves = box_field(name).moves
        if moves == "as pixels":
            masks = field_rows(samples, name, any_shape=True)
            fields[name] = _move_masks(masks, placements, np.split(kept, np.cumsum(counts)[:-1]))
            continue
        fields[name] = values = np.concatenate(field_rows(samples, name))[kept]
        if moves == "with box area":
            values *= box_areas(boxes) / box_areas(given[kept])
        elif moves == "as points":
            _move_points(values, matrices[kept], size)

    rows_before = np.cumsum(
        [0, *(sum(len(t.sample.boxes) for t in placements) for placements in canvases)]
    )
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
    placements: Sequence[Placement],
    counts: Sequence[int],
    min_visibility: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The box around what is in view of each, and whether that is enough to keep it."""
    corners = _apply(matrices, given[:, _CORNERS])
    whole = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
    regions = [(t.columns.start, t.rows.start, t.columns.stop, t.rows.stop) for t in placements]
    limits = np.array(regions).repeat(counts, axis=0)
    boxes = whole.clip(limits[:, [0, 1, 0, 1]], limits[:, [2, 3, 2, 3]])
    is_rotated_and_cut = (matrices[:, 0, 1] != 0) & (boxes != whole).any(axis=1)
    if is_rotated_and_cut.any():
        half = np.array(placements[0].canvas[::-1]) / 2
        bounds = visible_bounds(torch.from_numpy(corners[is_rotated_and_cut] / half - 1))
        boxes[is_rotated_and_cut] = (bounds.numpy().clip(-1, 1) + 1) * np.tile(half, 2)
    sides, whole_sides = boxes[:, 2:] - boxes[:, :2], whole[:, 2:] - whole[:, :2]
    kept = (sides >= np.minimum(_SLIVER, whole_sides * 0.99)).all(axis=1)
    kept &= box_areas(boxes) >= (min_visibility - 1e-6) * box_areas(whole)
    kept &= np.repeat([placement.is_in_view for placement in placements], counts)
    boxes = boxes.astype(np.float32)
    return boxes, kept & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)


def _move_masks(
    rows: Sequence[np.ndarray],
    placements: Sequence[Placement],
    kept_by_placement: Sequence[np.ndarray],
) -> np.ndarray:
    """Each pixel takes the one under its centre. ``rows`` lacks the placements with no boxes."""
    placed = np.zeros((sum(map(np.sum, kept_by_placement)), *placements[0].canvas), rows[0].dtype)
    with_boxes = [
        (placement, kept) for placement, kept in zip(placements, kept_by_placement) if len(kept)
    ]
    start = 0
    for masks, (placement, kept) in zip(rows, with_boxes):
        if count := kept.sum():
            xs, ys, inside = placement.source_points()
            values = masks[kept][:, ys[inside].astype(np.intp), xs[inside].astype(np.intp)]
            placed[start : start + count, placement.rows, placement.columns][:, inside] = values
            start += count
    return placed


def _move_points(points: np.ndarray, matrices: np.ndarray, size: Size) -> None:
    points[..., :2] = _apply(matrices, points[..., :2])
    if points.shape[-1] == 3:
        points[..., 2] *= ((points[..., :2] >= 0) & (points[..., :2] <= size[::-1])).all(axis=-1)


def corners(boxes: Tensor) -> Tensor:
    """``(..., 4)`` boxes as ``(..., 4, 2)`` corners, in order around each box."""
    return boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]].unflatten(-1, (4, 2))


def visible_bounds(quads: Tensor) -> Tensor:
    """The bounds of each convex quadrilateral's part within -1..1; zeros if there is none.

    Clipping the box around all four corners would not do: it can reach into the image when the
    quadrilateral itself lies outside. The visible part's corners are among its own, the points
    where its edges cross the border, and the image's corners.
    """
    edges = quads.roll(-1, dims=-2) - quads
    candidates = [quads]
    for axis in (0, 1):
        for border in (-1.0, 1.0):
            along = ((border - quads[..., axis]) / edges[..., axis]).nan_to_num(0.0).clamp(0, 1)
            candidates.append(quads + along[..., None] * edges)
    frame = corners(quads.new_tensor([-1, -1, 1, 1])).expand_as(quads)
    offsets = frame[..., :, None, :] - quads[..., None, :, :]
    turns = edges[..., None, :, 0] * offsets[..., 1] - edges[..., None, :, 1] * offsets[..., 0]
    covered = (turns > 0).all(dim=-1) | (turns < 0).all(dim=-1)

    points = torch.cat(candidates, dim=-2)
    seen = torch.cat([(points.abs() <= 1 + 1e-5).all(dim=-1), covered], dim=-1)[..., None]
    points = torch.cat([points, frame], dim=-2)
    low, high = points.where(seen, 2).amin(dim=-2), points.where(seen, -2).amax(dim=-2)
    return torch.cat([low, high], dim=-1).where(seen.any(dim=-2), 0)
