"""Running ``val_transforms``, so that detections can still be mapped back to the original image."""

from dataclasses import dataclass

import numpy as np

from lit_collate.core.fields import box_field
from lit_collate.core.geometry import Geometry, Size
from lit_collate.core.origin import Origin
from lit_collate.core.problems import batch_error
from lit_collate.core.sample import Sample
from lit_collate.core.seeding import seeded
from lit_collate.core.types import SampleTransform
from lit_collate.transforms.user_transforms import (
    adapt_transform,
    apply_transform,
    fit_frame_to_image,
)

_GRID = 8
_TOLERANCE = 0.51
"""Pixels by which a probe may miss the fitted map: a user's transform may round its boxes."""


@dataclass
class EvaluationTransform:
    """Where the transform moves the picture, it is run again on probe boxes to measure how."""

    transform: SampleTransform
    uses_global_rng: bool = True
    needs_full_size: bool = True

    def __post_init__(self) -> None:
        self.transform = adapt_transform(self.transform)

    def augment(self, sample: Sample, position: int | None, seed: int) -> Sample:
        fit_frame_to_image(sample)
        earlier = sample.origin.geometry
        with seeded(position or 0):
            after, rows = apply_transform(sample, self.transform, position)
        boxes_stayed = rows is not None and np.array_equal(after.boxes, sample.boxes[rows])
        if after.size == sample.size and boxes_stayed and len(after.boxes):
            step = Geometry(sample.size, sample.size, sample.size)
        else:
            step = self._measure(sample, position)
        after.origin.geometry = step if earlier is None else earlier.then(step)
        if rows is not None:
            is_identity = step == Geometry(sample.size, sample.size, sample.size)
            _update_ground_truth(sample, after, rows, drops_on_purpose=is_identity)
        return after

    def _measure(self, sample: Sample, position: int | None) -> Geometry:
        probe = _probe(sample)
        with seeded(position or 0):
            moved, rows = apply_transform(probe, self.transform, position)
        height, width = moved.size
        if (
            rows is not None
            and moved.size == probe.size
            and np.array_equal(moved.boxes, probe.boxes[rows])
        ):
            return Geometry(probe.size, probe.size, probe.size)
        content = moved.origin.geometry.content if moved.origin.geometry else moved.size
        uncut = (moved.boxes > 0).all(axis=1) & (moved.boxes[:, 2:] < (width, height)).all(axis=1)
        if rows is not None and uncut.sum() >= 2:
            before, after = probe.boxes[rows][uncut], moved.boxes[uncut]
            if geometry := _fit_geometry(before, after, probe.size, moved.size, content):
                return geometry
        raise batch_error("unreadable-sample", "val_transforms", sample.ref(position))


def _probe(sample: Sample) -> Sample:
    """The sample's image with a grid of boxes, and two small ones for a crop of the centre."""
    height, width = sample.size
    cells = [(x, y, x + 1, y + 1) for x in range(_GRID) for y in range(_GRID)]
    grid = np.array(cells) * [width, height, width, height] / _GRID
    centre = np.array([[-4, -4, 0, 0], [0, 0, 4, 4]]) + np.array([width, height] * 2) / 2
    boxes = np.concatenate([grid, centre.clip(0, [width, height] * 2)]).astype(np.float32)
    labels = np.resize(sample.labels if len(sample.labels) else np.ones(1, np.int64), len(boxes))
    fields = {
        name: np.zeros((len(boxes), *values.shape[1:]), values.dtype)
        for name, values in sample.fields.items()
        if box_field(name).moves != "as pixels"
    }
    return Sample(sample.image, sample.size, boxes, labels, fields, sample.meta, Origin())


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
    truth = after.origin.ground_truth
    if truth is None or len(truth["boxes"]) != len(before.boxes):
        return
    labels = truth["labels"].copy()
    labels[rows] = after.labels
    truth = {**truth, "labels": labels}
    if drops_on_purpose:
        truth = {name: values[rows] for name, values in truth.items()}
    after.origin.ground_truth = truth
