"""Make masks, keypoints and corners follow fastai's transforms, or refuse the transform.

Three points go through a transform beside the boxes. Where they land gives its affine map, and
the one warp does the rest.
"""

import copy
from contextlib import suppress

import numpy as np
import torch
from fastai.torch_core import TensorMultiCategory
from fastai.vision.augment import AffineCoordTfm, DihedralItem, FlipItem, dihedral_mat, flip_mat
from fasttransform import Transform
from torch import Tensor

from fastai_ext.batches import Item, size_of, to_pixels, to_unit, with_facts_of
from fastai_ext.fields import Fields, fields_of, left_behind_error, objects_of
from fastai_ext.options import OPTION_UNUSED
from fastai_ext.transforms import affine_steps
from fastai_ext.trials import Run, copy_of, keeps_boxes, with_trial_boxes
from lit_collate.inputs.seeding import seeded
from lit_collate.structures.affine import Affine, RowWarps, Size, Warp
from lit_collate.structures.devices import to_device
from lit_collate.structures.fields import warp_boxes
from lit_collate.structures.record import BatchRecords, SampleRecord
from lit_collate.structures.sample import Sample
from lit_collate.structures.warping import Placement, warp_annotations
from lit_collate.transforms.left_behind import FIELDS_MISALIGNED

POINTS = torch.tensor([[-1.0, -1], [1, -1], [-1, 1]]).repeat(1, 2)
"""The image's top-left, top-right and bottom-left corners, each as a box with no area."""
_TRIALS = 32
_LIMITS = "limits of the box"


def has_perspective(tfm: Transform) -> bool:
    return isinstance(tfm, AffineCoordTfm) and len(tfm.coord_fs) > 0


def without_perspective(tfm: Transform) -> Transform:
    """A copy with only the affine steps. ``aug_transforms()`` joins `Warp` to the others."""
    tfm = copy.copy(tfm)
    tfm.coord_fs = tfm.coord_fs[:0]
    return tfm


def warn_of_perspective() -> None:
    OPTION_UNUSED.warn(
        "The perspective warp in batch_tfms is left out, since masks, keypoints and corners cannot "
        "follow it. The other transforms apply. Remove Warp, as aug_transforms(max_warp=0) does."
    )


def check_followable(tfm: Transform, fields: list[Fields]) -> None:
    """Refuse a transform of fastai's that would mix up left and right."""
    mirrors = {flip_mat, dihedral_mat}.intersection(affine_steps(tfm))
    if mirrors or isinstance(tfm, FlipItem | DihedralItem):
        _check_may_mirror(tfm, fields)


def _check_may_mirror(tfm: Transform, fields: list[Fields]) -> None:
    if any("keypoints" in one.rows and one.flip_pairs is None for one in fields):
        raise FIELDS_MISALIGNED.exception(
            f"{type(tfm).__name__} mirrors images, and it is not known which keypoints are left "
            "and right. Pass flip_pairs=[(1, 2), ...], or flip_pairs=[] if none swap. Or leave "
            "the flip out, as aug_transforms(do_flip=False) does, or use augment=Augment(...)."
        )


def check_stays_in_place(run: Run, name: str, item: Item, fields: list[Fields]) -> None:
    """Refuse a user's transform that moves boxes at times, since it may do so in any way."""
    trial = (*with_trial_boxes(item[0])[: len(item)], *item[3:])
    for seed in range(_TRIALS):
        result = trial
        with suppress(Exception), seeded(seed):  # it may need other labels
            result = run(copy_of(trial))
        if not keeps_boxes(trial, result):
            raise left_behind_error(fields, f"The transform {name}")


def follow(
    tfm: Transform,
    before: Item,
    after: Item,
    points: Tensor,
    fields: list[Fields],
    records: BatchRecords,
) -> tuple[Item, list[Fields]]:
    """Warp the objects of ``before`` onto the image of ``after``, where `POINTS` have landed."""
    frame, canvas = fields[0].size, size_of(after[0])
    landed = to_pixels(points, canvas)[..., :2].double().numpy()
    affines = [_affine_through(one, frame) for one in landed]
    if any(affine.determinant < 0 for affine in affines):
        _check_may_mirror(tfm, fields)
    owners = records or [SampleRecord() for _ in fields]
    samples = list(map(_as_sample, fields, objects_of(before[1:3]), owners))
    for sample, affine in zip(samples, affines):
        _warp(sample, Warp(affine, frame, canvas, frame, sample.flip_pairs or ()))
    targets = _as_targets(samples, before[1])[: len(before) - 1]
    moved = to_device(targets, before[1].device)
    return (after[0], *with_facts_of(targets, moved), *after[3:]), fields_of(samples, targets)


def _warp(sample: Sample, warp: Warp) -> None:
    """Corners are not clipped, so a box that an earlier crop has cut must not grow back to them."""
    warps = RowWarps.of([warp], [len(sample.boxes)])
    sample.fields[_LIMITS] = warp_boxes(sample.boxes, warps).boxes.astype(np.float32)
    warp_annotations([[Placement(sample, warp)]])
    limits = sample.fields.pop(_LIMITS)
    if "corners" in sample.fields and "masks" not in sample.fields:
        sample.boxes = sample.boxes.clip(limits[:, [0, 1, 0, 1]], limits[:, [2, 3, 2, 3]])
        sample.drop_boxes(np.any(sample.boxes[:, 2:] <= sample.boxes[:, :2], axis=1), "cut")


def _affine_through(points: np.ndarray, frame: Size) -> Affine:
    """Rounding removes the noise of float32, so that an upright map is known to be one."""
    origin, right, down = points.round(3)
    (xx, yx), (xy, yy) = (right - origin) / frame[1], (down - origin) / frame[0]
    return Affine(*map(float, (xx, xy, origin[0], yx, yy, origin[1])))


def _as_sample(
    fields: Fields, objects: tuple[np.ndarray, np.ndarray], record: SampleRecord
) -> Sample:
    boxes, labels = objects
    real = np.all(boxes[:, 2:] > boxes[:, :2], axis=1)
    pixels = to_pixels(torch.from_numpy(boxes[real]), fields.size).numpy()
    rows = fields.select(real).rows
    sample = Sample(torch.empty(0), fields.size, pixels, labels[real], rows, {}, record)
    sample.flip_pairs = fields.flip_pairs
    return sample


def _as_targets(samples: list[Sample], like: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes and labels of an item, or of a batch with as many rows as ``like``, on the CPU."""
    size, is_batch = samples[0].size, like.ndim == 3
    rows = like.shape[1] if is_batch else len(samples[0].boxes)
    centre = torch.tensor(size[::-1] * 2) / 2  # which is 0 in -1..1, as padding is
    boxes = centre.repeat(len(samples), rows, 1)
    labels = torch.zeros((len(samples), rows), dtype=torch.int64)
    for position, sample in enumerate(samples):
        boxes[position, : len(sample.boxes)] = torch.from_numpy(sample.boxes)
        labels[position, : len(sample.boxes)] = torch.from_numpy(sample.labels)
    if not is_batch:
        boxes, labels = boxes[0], labels[0]
    return to_unit(boxes, size), TensorMultiCategory(labels)
