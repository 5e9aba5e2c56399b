"""Run fastai's transforms so that the boxes end up where the pixels did.

Boxes are clipped after every transform. Once at the end would not do: a box that a crop has cut
must not grow back over the padding that the next transform adds.
"""

import contextlib
import copy
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from fastai.data.transforms import IntToFloatTensor, Normalize, ToTensor
from fastai.torch_core import TensorMultiCategory
from fastai.vision.augment import AffineCoordTfm, RandomResizedCrop, RandomResizedCropGPU, SpaceTfm
from fastai.vision.core import BBoxLabeler, TensorBBox, TensorPoint
from fasttransform import ItemTransform, Pipeline, Transform
from torch import Tensor

from fastai_ext.batches import Item, in_order, plain, size_of, to_pixels, to_unit
from fastai_ext.fields import (
    Fields,
    attach_fields,
    checked_fields,
    find_fields,
    has_shapes,
    objects_of,
)
from fastai_ext.shapes import (
    POINTS,
    check_followable,
    check_stays_in_place,
    follow,
    has_perspective,
    warn_of_perspective,
    without_perspective,
)
from fastai_ext.transforms import SquareResize, without_reflection
from fastai_ext.trials import WHOLE, copy_of, find_frame, follows_paint
from lit_collate.inputs.seeding import SampleSeeder
from lit_collate.structures.box_problems import BOX_OUTSIDE
from lit_collate.structures.boxes import box_corners, have_area, visible_bounds
from lit_collate.structures.carrier import attach_records, find_records
from lit_collate.structures.changes import warn_once
from lit_collate.structures.geometry import Geometry, Size
from lit_collate.structures.record import BatchRecords

PIXELS_ONLY = (ToTensor, IntToFloatTensor, Normalize, SpaceTfm, BBoxLabeler)
_MOVE_EACH_IMAGE = (AffineCoordTfm, RandomResizedCropGPU)
_SLIVER = 0.5
"""An object of which an augmentation leaves less than this many pixels has left the image."""

_TRIALS = 8
_FRAME_AND_POINTS = torch.cat([WHOLE[None], POINTS])


class BoxPipeline(Pipeline):
    """A fastai Pipeline for items or batches that keeps boxes, fields and records up to date."""

    warning_scope: str | None = None
    """Set on the pipeline that runs last, which warns of what was clipped or dropped."""
    cuts_padding = False
    """Whether a `SquareResize` gives each image its own canvas, for ``rect=True``."""
    _checked: tuple[Transform, ...] = ()
    """The user's transforms that were found to suit boxes in -1..1."""
    _in_place: tuple[Transform, ...] = ()
    """Those that were found to move nothing, so that shapes may pass them."""
    _has_warned_of_perspective = False

    def __call__(self, item: object) -> object:
        if not isinstance(item, tuple | list):
            return super().__call__(item)
        records = find_records(*item)
        item = tuple(item)
        fields = find_fields(*item) if len(item) > 1 else []
        fields = checked_fields(fields, item[1:3], size_of(item[0]), "A step") if fields else []
        for tfm in self.fs:
            if isinstance(tfm, PIXELS_ONLY):
                image, *rest = tfm((item[0], *item[3:]), split_idx=self.split_idx)
                item = (image, *item[1:3], *rest)
            elif not getattr(tfm, "moves_boxes", True):
                item = tfm(item, split_idx=self.split_idx)
            elif tfm.name != "noop":
                item, fields = self._move(tfm, item, fields, records)
        attach_fields(fields, *item[:3])
        if records:
            attach_records(records, *item[:3])
            if self.warning_scope:
                warn_once(records, self.warning_scope)
        return item

    def _move(
        self, tfm: Transform, item: Item, fields: list[Fields], records: BatchRecords
    ) -> tuple[Item, list[Fields]]:
        """Run a transform that may move boxes, and note in ``records`` what it did."""
        before = size_of(item[0])
        if self.cuts_padding and isinstance(tfm, SquareResize):
            # A cached image has rounded sides. In training, a crop may have changed the shape.
            is_whole = records and self.split_idx != 0
            tfm = tfm.cut_to(records.geometries[0].original if is_whole else before)
        if has_shapes(fields) and not _is_users(tfm):
            check_followable(tfm, fields)
            tfm = self._affine_part(tfm)
            moved, marks = _apply_with_marks(tfm, item, self.split_idx, _FRAME_AND_POINTS)
            marks = marks.cpu()
            self._note_frame(tfm, marks[0, 0], before, size_of(moved[0]), records)
            return follow(tfm, item, moved, marks[:, 1:], fields, records)
        if has_shapes(fields):
            self._check_in_place(tfm, item, fields)
        was_real = have_area(plain(item[1])) if len(item) > 1 else None
        if records and self.split_idx != 0 and _is_users(tfm):
            item, frame = self._apply_and_follow(tfm, item)
        else:
            item, frame = self._apply(tfm, item)
        after = size_of(item[0])
        self._note_frame(tfm, frame, before, after, records)
        if was_real is None:
            return item, fields
        if _is_users(tfm):
            fields = checked_fields(fields, item[1:3], after, f"The transform {tfm.name}")
        item, real = _clip_boxes(item, was_real, 0 if isinstance(tfm, SquareResize) else _SLIVER)
        if records:
            removed = (was_real.sum(dim=-1) - real.sum(dim=-1)).clamp(min=0)
            for record, count in zip(records, removed.reshape(-1).tolist()):
                record.count("cut", count)
        return item, _fields_left(fields, real, item) if fields else []

    def _affine_part(self, tfm: Transform) -> Transform:
        if not has_perspective(tfm):
            return tfm
        if self.split_idx == 0 and not self._has_warned_of_perspective:
            self._has_warned_of_perspective = True
            warn_of_perspective()
        return without_perspective(tfm)

    def _check_in_place(self, tfm: Transform, item: Item, fields: list[Fields]) -> None:
        if not any(tfm is known for known in self._in_place):
            twin, split_idx = _twin_of(tfm), tfm.split_idx or 0
            check_stays_in_place(
                lambda trial: apply_with_boxes(twin, trial, split_idx)[0], tfm.name, item, fields
            )
            self._in_place += (tfm,)

    def _note_frame(
        self, tfm: Transform, frame: Tensor | None, before: Size, after: Size, records: BatchRecords
    ) -> None:
        step = None if frame is None else _frame_geometry(frame, before, after)
        for record in records if frame is None else ():
            record.irreversible_step = tfm.name
        if records and step:
            # Each image of the batch has moved differently, so its padding may now be anywhere.
            fills_canvas = self.split_idx == 0 and isinstance(tfm, _MOVE_EACH_IMAGE)
            for record in records:
                record.add_geometry(step)
                if fills_canvas and record.geometry:
                    record.geometry = replace(record.geometry, content=step.canvas)

    def _apply_and_follow(self, tfm: Transform, item: Item) -> tuple[Item, Tensor | None]:
        """Run a user's transform, and find by trials where it has put the image."""
        seeded, seed = SampleSeeder(tfm), random.getrandbits(31)

        def run(trial: Item) -> Item:
            with seeded(seed):
                return apply_with_boxes(tfm, trial, self.split_idx)[0]

        with seeded(seed):
            result, claimed = self._apply(tfm, copy_of(item))
        return result, find_frame(run, item, result, claimed.cpu())

    def _apply(self, tfm: Transform, item: Item) -> tuple[Item, Tensor]:
        """Run a transform. A user's is checked when it first moves something, or when it fails."""
        is_one_item = len(item) > 1 and item[1].ndim == 2
        if not (is_one_item and _gets_unit_boxes(tfm)) or any(tfm is t for t in self._checked):
            return apply_with_boxes(tfm, item, self.split_idx)
        before = size_of(item[0]), item[1].tolist()
        try:
            moved, frame = apply_with_boxes(tfm, item, self.split_idx)
        except Exception:
            _check_box_units(tfm, item, self.split_idx)
            raise
        if (size_of(moved[0]), moved[1].tolist()) != before:
            _check_box_units(tfm, item, self.split_idx)
            self._checked += (tfm,)
        return moved, frame


def _fields_left(fields: list[Fields], real: Tensor, item: Item) -> list[Fields]:
    """The fields of the rows that `_clip_boxes` has kept, with their new boxes."""
    kept = map(Fields.select, fields, real.reshape(len(fields), real.shape[-1]).cpu().numpy())
    return [
        replace(
            one,
            size=size_of(item[0]),
            boxes=boxes[: len(one.boxes)],
            labels=labels[: len(one.boxes)],
        )
        for one, (boxes, labels) in zip(kept, objects_of(item[1:3]))
    ]


def _frame_geometry(frame: Tensor, before: Size, after: Size) -> Geometry | None:
    """The scale and shift that take the whole image to the box ``frame``."""
    x1, y1, x2, y2 = to_pixels(in_order(frame), after).tolist()
    if not (x2 > x1 and y2 > y1):
        return None
    return Geometry(before, after, after, ((x2 - x1) / before[1], (y2 - y1) / before[0]), (x1, y1))


def _clip_boxes(item: Item, was_real: Tensor, sliver: float) -> tuple[Item, Tensor]:
    """Clip the boxes. Those that left the image are removed, or in a batch become padding."""
    image, size = item[0], size_of(item[0])
    boxes = in_order(plain(item[1]).float()).clamp(-1, 1)
    pixels = to_pixels(boxes, size)
    at_border = (boxes[..., :2] <= -1 + 1e-5) | (boxes[..., 2:] >= 1 - 1e-5)
    least_side = torch.where(at_border, sliver, 0)
    real = ~(pixels[..., 2:] - pixels[..., :2] <= least_side).any(dim=-1)
    if was_real.shape == real.shape and (boxes.ndim == 3 or not was_real.all()):
        # A row that was padding stays so, unless the transform put a labelled box into it.
        filled = have_area(boxes) & (plain(item[2]) != 0) if len(item) > 2 else False
        real &= was_real | filled
    labels = [plain(part).long() for part in item[2:3]]
    if boxes.ndim == 2:
        boxes, labels = boxes[real], [part[real] for part in labels]
    else:
        order = real.logical_not().byte().argsort(dim=1, stable=True)
        boxes = boxes.where(real[..., None], 0).take_along_dim(order[..., None], dim=1)
        labels = [(part * real).take_along_dim(order, dim=1) for part in labels]
    return (
        image,
        TensorBBox(boxes, img_size=size[::-1]),
        *map(TensorMultiCategory, labels),
        *item[3:],
    ), real


def apply_with_boxes(
    tfm: Transform, item: Item, split_idx: int | None, in_pixels: bool = False
) -> tuple[Item, Tensor]:
    """Transform an item, and also return where the whole image went, as a box in -1..1.

    Boxes may come back outside the image, or with their corners swapped by a flip. With
    ``in_pixels``, or if it has ``pixel_boxes``, the transform gets them in pixels.
    """
    item, marks = _apply_with_marks(tfm, item, split_idx, WHOLE[None], in_pixels)
    return item, marks[0, 0]


def _apply_with_marks(
    tfm: Transform, item: Item, split_idx: int | None, marks: Tensor, in_pixels: bool = False
) -> tuple[Item, Tensor]:
    """Transform an item and some further boxes. Those come back as ``(images, marks, 4)``."""
    image, tfm = item[0], without_reflection(tfm)
    batched = isinstance(image, Tensor) and image.ndim == 4
    marks = marks.to(image.device if batched else "cpu")[None]
    takes_whole_item = isinstance(tfm, ItemTransform)
    if in_pixels or getattr(tfm, "pixel_boxes", False):
        tfm = partial(_call_in_pixels, tfm)
    if takes_whole_item:  # it unpacks the tuple, so nothing can be added to it
        return tuple(tfm(item, split_idx=split_idx)), marks
    marks = marks.repeat(len(image), 1, 1) if batched else marks[0]
    boxes = [plain(item[1]), marks] if len(item) > 1 else [marks]

    if isinstance(tfm, AffineCoordTfm):
        image, boxes, rest = _apply_affine(tfm, image, boxes, item[2:], split_idx)
    elif isinstance(tfm, RandomResizedCropGPU) or (
        isinstance(tfm, RandomResizedCrop) and split_idx
    ):
        # The first would slice boxes as if they were pixels; the second crops twice in
        # validation, with a stale size for the boxes. So their windows are applied here.
        before = size_of(image)
        image, *rest = tfm((image, *item[2:]), split_idx=split_idx)
        centre, half = _crop_window(tfm, before)
        boxes = [(rows - rows.new_tensor(centre)) / rows.new_tensor(half) for rows in boxes]
    else:
        sized = [TensorBBox(rows.clone(), img_size=size_of(image)[::-1]) for rows in boxes]
        image, *others = tfm((image, *sized, *item[2:]), split_idx=split_idx)
        boxes, rest = [plain(rows) for rows in others[: len(boxes)]], others[len(boxes) :]
    return (image, *boxes[:-1], *rest), boxes[-1].reshape(len(marks) if batched else 1, -1, 4)


def _call_in_pixels(tfm: Callable[..., Item], item: Item, split_idx: int | None) -> Item:
    size, parts = size_of(item[0]), list(item)
    with_boxes = [i for i, part in enumerate(item) if isinstance(part, TensorBBox)]
    for i in with_boxes:
        parts[i] = TensorBBox(to_pixels(parts[i], size), img_size=size[::-1])
    parts = list(tfm(tuple(parts), split_idx=split_idx))
    for i in with_boxes:
        parts[i] = to_unit(torch.as_tensor(parts[i]).float(), size_of(parts[0]))
    return tuple(parts)


def _pixel_centre_scale(size: Size) -> list[float]:
    """With ``align_corners``, -1 and 1 are the outer pixels' centres, not the image's edges."""
    return [max(side - 1, 1) / side for side in size[::-1]]


def _apply_affine(
    tfm: Transform, image: Tensor, boxes: list[Tensor], rest: Item, split_idx: int | None
) -> tuple[Tensor, list[Tensor], Item]:
    quads = box_corners(torch.cat(boxes, dim=1))
    if tfm.align_corners:
        quads = quads / quads.new_tensor(_pixel_centre_scale(size_of(image)))
    points = TensorPoint(quads.flatten(1, 2).contiguous())
    image, points, *rest = tfm((image, points, *rest), split_idx=split_idx)
    quads = plain(points).unflatten(1, (-1, 4))
    if tfm.align_corners:
        quads = quads * quads.new_tensor(_pixel_centre_scale(size_of(image)))
    first_mark = quads.shape[1] - boxes[-1].shape[1]
    marks = torch.cat(quads[:, first_mark:].aminmax(dim=2), dim=-1)
    if len(boxes) == 1:  # an unlabelled batch has only the marks
        return image, [marks], rest
    return image, [visible_bounds(quads[:, :first_mark], torch), marks], rest


def _crop_window(tfm: Transform, size: Size) -> tuple[list[float], list[float]]:
    """The centre and the half sides of what a crop has just kept, in -1..1, as x, y, x, y."""
    if isinstance(tfm, RandomResizedCropGPU):
        whole, start, kept = size[::-1], tfm.tl[::-1], tfm.cp_size[::-1]
        spans = [
            k * a / b
            for k, a, b in zip(
                kept, _pixel_centre_scale(tfm.cp_size), _pixel_centre_scale(tfm.size)
            )
        ]
    else:
        whole, kept, spans = tfm.final_size, tfm.size, list(tfm.size)
        start = [(side - part) // 2 for side, part in zip(whole, kept)]
    centre = [(2 * s + k) / side - 1 for s, k, side in zip(start, kept, whole)]
    return centre * 2, [span / side for span, side in zip(spans, whole)] * 2


def _is_users(tfm: Transform) -> bool:
    return not type(tfm).__module__.startswith(("fastai.", "fastai_ext."))


def _gets_unit_boxes(tfm: Transform) -> bool:
    return _is_users(tfm) and not getattr(tfm, "pixel_boxes", False)


def _twin_of(tfm: Transform) -> Transform:
    """A copy for trials, since a transform may keep the images that it sees."""
    with contextlib.suppress(Exception):  # the original serves, if it cannot be copied
        return copy.deepcopy(tfm)
    return tfm


def _check_box_units(tfm: Transform, item: Item, split_idx: int | None) -> None:
    """Refuse a transform that was written for boxes in pixels, as ``BBoxBlock`` gives them.

    On boxes in -1..1 its results may be valid and still wrong. So it is tried on a painted
    rectangle in both units, and refused if the box follows the paint only in pixels.
    """
    tfm = _twin_of(tfm)

    def suits(in_pixels: bool, seed: int) -> bool:
        run = partial(apply_with_boxes, tfm, split_idx=split_idx, in_pixels=in_pixels)
        return follows_paint(lambda painted: run(painted)[0], item, seed)

    if any(not suits(False, seed) and suits(True, seed) for seed in range(_TRIALS)):
        raise BOX_OUTSIDE.exception(
            f"The transform {tfm.name} is written for boxes in pixels, and SafeBBoxBlock gives it "
            "-1..1, so the boxes would leave their objects. Set pixel_boxes = True on the "
            "transform or in its class, and it gets pixels."
        )
