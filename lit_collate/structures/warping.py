"""Warp the annotations of a whole batch onto their canvases, in one pass."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lit_collate.structures.affine import RowWarps, Warp
from lit_collate.structures.boxes import scale_areas
from lit_collate.structures.fields import SHAPE_FIELDS, Visible, box_field, warp_boxes
from lit_collate.structures.geometry import Geometry
from lit_collate.structures.sample import Sample, field_rows

_SLIVER = 1.0
"""An object that the border cuts to under this many pixels shows nothing."""
_ALL = 1 - 1e-6


class Placement(NamedTuple):
    """A sample on a canvas. A mosaic has four."""

    sample: Sample
    warp: Warp


def move_onto(sample: Sample, geometry: Geometry) -> None:
    """Carry one sample's annotations onto a canvas, and note the way back."""
    warp_annotations([[Placement(sample, geometry.warp())]])
    sample.record.add_geometry(geometry)


def warp_annotations(canvases: Sequence[Sequence[Placement]], min_visibility: float = 0) -> None:
    """Give the first sample of each canvas the objects of all its placements.

    Objects with less than ``min_visibility`` in view are dropped, and counted.
    """
    samples, each = zip(*(placement for canvas in canvases for placement in canvas))
    for sample in samples:
        sample.snapshot_ground_truth()
    names = dict.fromkeys(name for sample in samples for name in sample.fields)
    is_one_each = len(samples) == len(canvases)
    if (
        is_one_each
        and all(warp.only_pads for warp in each)
        and names.keys().isdisjoint(SHAPE_FIELDS)
    ):
        for sample, warp in zip(samples, each):
            sample.size = warp.canvas
        return

    counts = [len(sample.boxes) for sample in samples]
    boxes, fields, rows = _warp_objects(
        np.concatenate([sample.boxes for sample in samples]),
        {name: np.concatenate(field_rows(samples, name)) for name in names},
        RowWarps.of(each, counts),
        min_visibility,
    )
    labels = np.concatenate([sample.labels for sample in samples])[rows]
    given = [sum(len(placement.sample.boxes) for placement in canvas) for canvas in canvases]
    starts = rows.searchsorted(np.cumsum([0, *given])).tolist()
    for ((sample, warp), *_), count, (start, stop) in zip(canvases, given, pairwise(starts)):
        sample.size, sample.boxes, sample.labels = (
            warp.canvas,
            boxes[start:stop],
            labels[start:stop],
        )
        sample.fields = {name: values[start:stop] for name, values in fields.items()}
        sample.record.count("cut", count - (stop - start))


def _warp_objects(
    given: np.ndarray, fields: dict[str, np.ndarray], warps: RowWarps, min_visibility: float
) -> tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]:
    """Give the new boxes and fields, and the row that each had."""
    boxes, shares = seen = warp_boxes(given, warps)
    rows = np.flatnonzero(is_enough(seen, min_visibility))
    boxes, warps = boxes[rows], warps.select(rows)
    before = {name: box_field(name).select(values, rows) for name, values in fields.items()}
    after = {name: box_field(name).warp(values, warps) for name, values in before.items()}

    # After a crop or a rotation, an object's own shape tells what is left of it.
    changed = np.flatnonzero((shares[rows] < _ALL) | warps.are_rotated)
    kept = np.ones(len(rows), bool)
    for name in filter(fields.__contains__, SHAPE_FIELDS):
        pair = before[name][changed], after[name][changed]
        if (shape := box_field(name).visible(*pair, warps.select(changed))) is not None:
            tells = ~np.isnan(shape.shares)
            boxes[changed[tells]] = shape.boxes[tells]
            kept[changed[tells]] &= is_enough(shape, min_visibility)[tells]

    boxes, rows = boxes[kept].astype(np.float32), rows[kept]
    after = {name: box_field(name).select(values, kept) for name, values in after.items()}
    if "area" in after:
        after["area"] = scale_areas(after["area"], given[rows], boxes)
    return boxes, after, rows


def is_enough(visible: Visible, min_visibility: float) -> np.ndarray:
    """Whether so much of each object is in view that it is kept."""
    boxes = visible.boxes.astype(np.float32)
    least_side = (boxes[:, 2:] - boxes[:, :2]).min(axis=1)
    is_no_sliver = (least_side >= _SLIVER) | ((least_side > 0) & (visible.shares >= 0.99))
    return is_no_sliver & (visible.shares >= min_visibility * _ALL)
