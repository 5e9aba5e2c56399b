"""Running ``val_transforms``, so that detections can still be mapped back to the original image."""

from collections.abc import Collection

import numpy as np

from lit_collate.inputs.seeding import seeded
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.boxes import clip_boxes
from lit_collate.structures.fields import box_field
from lit_collate.structures.geometry import Geometry, Size
from lit_collate.structures.masks import Polygons, mask_rows
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.sample import Sample
from lit_collate.structures.targets import SampleTransform
from lit_collate.transforms.user_transforms import (
    adapt_transform,
    apply_transform,
    fit_frame_to_image,
    only_filtered,
)

_GRID = 8
_TOLERANCE = 0.51
"""Pixels by which a probe may miss the fitted map: a user's transform may round its boxes."""


class ValTransform:
    """Where the transform moves the image, it is run again on probe boxes to measure how."""

    uses_global_rng = True
    needs_full_size = True

    def __init__(self, transform: SampleTransform) -> None:
        self.given, self.transform = transform, adapt_transform(transform)

    def apply(
        self, sample: Sample, position: int | None, seed: int, per_box: Collection[str]
    ) -> Sample:
        fit_frame_to_image(sample)
        earlier, identity = sample.record.geometry, Geometry(sample.size, sample.size, sample.size)
        after, rows = self._run(sample, position, per_box)
        stayed = len(after.boxes) > 0 and only_filtered(sample, after)
        step = identity if stayed else self._measure(sample, position)
        after.record.geometry = step if earlier is None else earlier.then(step)
        if rows is None:  # a user's function: the boxes' new places tell their rows
            rows = _match_rows(sample, after, step, position)
            _restore_flags(sample, after, rows)
        _update_ground_truth(sample, after, rows, drops_on_purpose=step == identity)
        return after

    def _run(
        self, sample: Sample, position: int | None, per_box: Collection[str] = ()
    ) -> tuple[Sample, np.ndarray | None]:
        with seeded(position or 0):
            return apply_transform(sample, self.transform, position, per_box)

    def _measure(self, sample: Sample, position: int | None) -> Geometry:
        probe = _probe(sample, with_masks=not self.transform.tells_rows)
        moved, rows = self._run(probe, position)
        if only_filtered(probe, moved):
            return Geometry(probe.size, probe.size, probe.size)
        if rows is None and len(moved.boxes) == len(probe.boxes):
            rows = np.arange(len(probe.boxes))
        elif rows is None:  # a user's function has dropped some, so the labels must tell which
            probe.labels = np.arange(len(probe.boxes)) + 1
            try:
                moved = self._run(probe, position)[0]
            except LookupError as error:
                raise _not_reversible(sample, position) from error
            rows = (moved.labels - 1) % len(probe.boxes)
        height, width = moved.size
        content = moved.record.geometry.content if moved.record.geometry else moved.size
        uncut = (moved.boxes > 0).all(axis=1) & (moved.boxes[:, 2:] < (width, height)).all(axis=1)
        if uncut.sum() >= 2:
            before, after = probe.boxes[rows][uncut], moved.boxes[uncut]
            if geometry := _fit_geometry(before, after, probe.size, moved.size, content):
                return geometry
        raise _not_reversible(sample, position)


def _not_reversible(sample: Sample, position: int | None) -> Exception:
    ref = sample.ref(position)
    return UNREADABLE_SAMPLE.exception(
        f"val_transforms flips, rotates or warps {ref}, so detections could not be mapped back to "
        "the original image. Only resize, crop and pad there, and move the boxes with the image.",
        ref,
    )


def _match_rows(before: Sample, after: Sample, step: Geometry, position: int | None) -> np.ndarray:
    """For each new box, the row of the smallest old box that covers it after ``step``."""
    moved = clip_boxes(step.apply(before.boxes), after.size)
    free, rows = np.ones(len(moved), bool), []
    for box, label in zip(after.boxes, after.labels):
        margins = np.hstack([box[:2] - moved[:, :2], moved[:, 2:] - box[2:]])
        candidates = np.flatnonzero(free & (margins >= -2 * _TOLERANCE).all(axis=1))
        if not len(candidates):
            raise _not_reversible(before, position)
        # Of two boxes in one place, the one with this label.
        costs = np.abs(margins[candidates]).sum(axis=1) + 0.01 * (
            before.labels[candidates] != label
        )
        rows.append(candidates[costs.argmin()])
        free[rows[-1]] = False
    return np.array(rows, np.int64)


def _restore_flags(before: Sample, after: Sample, rows: np.ndarray) -> None:
    lost = [name for name in before.fields if box_field(name).is_flag and name not in after.fields]
    after.fields |= {name: before.fields[name][rows] for name in lost}
    if "area" in lost:
        after.scale_areas(before.boxes[rows], after.boxes)


def _probe(sample: Sample, with_masks: bool) -> Sample:
    """The sample's image with a grid of boxes, and two small ones for a crop of the centre.

    Its fields are zeros. Masks are large, and only a user's function may look for them.
    """
    height, width = sample.size
    cells = [(x, y, x + 1, y + 1) for x in range(_GRID) for y in range(_GRID)]
    grid = np.array(cells) * [width, height, width, height] / _GRID
    centre = np.array([[-4, -4, 0, 0], [0, 0, 4, 4]]) + np.array([width, height] * 2) / 2
    boxes = np.concatenate([grid, centre.clip(0, [width, height] * 2)]).astype(np.float32)
    labels = np.resize(sample.labels if len(sample.labels) else np.ones(1, np.int64), len(boxes))
    fields = {
        name: np.zeros((len(boxes), *values.shape[1:]), values.dtype)
        for name, values in sample.fields.items()
        if name != "masks"
    }
    if with_masks and "masks" in sample.fields:
        fields["masks"] = mask_rows([Polygons(sample.size, ())] * len(boxes))
    record = SampleRecord()
    return Sample(
        sample.image, sample.size, boxes, labels, fields, sample.meta, record, flip_pairs=()
    )


def _fit_geometry(
    before: np.ndarray, after: np.ndarray, original: Size, canvas: Size, content: Size
) -> Geometry | None:
    """The scale and shift that take the boxes ``before`` to those ``after``; None if none does."""
    scale_x, shift_x = np.polyfit(before[:, 0::2].ravel(), after[:, 0::2].ravel().astype(float), 1)
    scale_y, shift_y = np.polyfit(before[:, 1::2].ravel(), after[:, 1::2].ravel().astype(float), 1)
    scale, shift = (float(scale_x), float(scale_y)), (float(shift_x), float(shift_y))
    geometry = Geometry(original, canvas, content, scale, shift)
    fits = min(scale) > 0 and np.abs(geometry.apply(before) - after).max() <= 2 * _TOLERANCE
    return geometry if fits else None


def _update_ground_truth(
    before: Sample, after: Sample, rows: np.ndarray, drops_on_purpose: bool
) -> None:
    """The metric goes by the transform's labels. A box that a crop removed is still to be found."""
    truth = after.record.ground_truth
    if truth is None or len(truth["boxes"]) != len(before.boxes):
        return
    labels = truth["labels"].copy()
    labels[rows] = after.labels
    truth = {**truth, "labels": labels}
    if drops_on_purpose:
        truth = {name: values[rows] for name, values in truth.items()}
    after.record.ground_truth = truth
