"""A fastai Pipeline that puts the boxes in order after every transform.

Once at the end would not do: a box that one crop has cut must not grow back over the padding
that the next transform adds.
"""

from dataclasses import replace
from typing import Any

import torch
from fastai.data.transforms import IntToFloatTensor, Normalize, ToTensor
from fastai.torch_core import TensorMultiCategory
from fastai.vision.augment import AffineCoordTfm, RandomResizedCropGPU, SpaceTfm
from fastai.vision.core import BBoxLabeler, TensorBBox
from fasttransform import Pipeline
from torch import Tensor

from fastai_ext.box_transforms import Moved, apply_with_boxes
from fastai_ext.box_units import check_box_units, gets_unit_boxes
from fastai_ext.convert import plain, size_of, to_pixels
from fastai_ext.transforms import SquareResize
from lit_collate.structures.carrier import attach_records, find_records
from lit_collate.structures.changes import warn_once
from lit_collate.structures.geometry import Geometry, Size
from lit_collate.structures.record import BatchRecords

_PIXELS_ONLY = (ToTensor, IntToFloatTensor, Normalize, SpaceTfm, BBoxLabeler)
_MOVE_EACH_IMAGE = (AffineCoordTfm, RandomResizedCropGPU)
_SLIVER = 0.5
"""An object of which an augmentation leaves less than this many pixels has left the image."""


class BoxPipeline(Pipeline):
    """For ``(image, boxes, labels, ...)`` and its beginnings, single or batched."""

    warning_scope: str | None = None
    """Set on the pipeline that runs last, which warns of what was clipped or dropped."""
    _checked: tuple[Any, ...] = ()
    """The user's transforms that were found to suit boxes in -1..1."""

    def __call__(self, item: Any) -> Any:
        if not isinstance(item, tuple | list):
            return super().__call__(item)
        records = find_records(*item)
        item = tuple(item)
        for tfm in self.fs:
            if isinstance(tfm, _PIXELS_ONLY):
                image, *rest = tfm((item[0], *item[3:]), split_idx=self.split_idx)
                item = (image, *item[1:3], *rest)
            elif not getattr(tfm, "moves_boxes", True):
                item = tfm(item, split_idx=self.split_idx)
            elif tfm.name != "noop":
                item = self._move(tfm, item, records)
        if records:
            attach_records(records, *item[:3])
            if self.warning_scope:
                warn_once(records, self.warning_scope)
        return item

    def _move(self, tfm: Any, item: tuple[Any, ...], records: BatchRecords) -> tuple[Any, ...]:
        """Run a transform that may move boxes, and note in ``records`` what it did."""
        before = size_of(item[0])
        was_real = _has_area(plain(item[1])) if len(item) > 1 else None
        item, frame = self._apply(tfm, item)
        step = _frame_geometry(frame, before, size_of(item[0]))
        if records and step:
            # A batch's images each move their own way, so the padding may now be anywhere.
            is_mixed_up = self.split_idx == 0 and isinstance(tfm, _MOVE_EACH_IMAGE)
            for record in records:
                record.add_geometry(step)
                if is_mixed_up and record.geometry:
                    record.geometry = replace(record.geometry, content=step.canvas)
        if was_real is None:
            return item
        item, real = _clip_boxes(item, was_real, 0 if isinstance(tfm, SquareResize) else _SLIVER)
        if records:
            removed = (was_real.sum(dim=-1) - real.sum(dim=-1)).clamp(min=0)
            for record, count in zip(records, removed.reshape(-1).tolist()):
                record.count("cut", count)
        return item

    def _apply(self, tfm: Any, item: tuple[Any, ...]) -> Moved:
        """A user's item transform has its units checked when it first moves something, or fails."""
        is_one_item = len(item) > 1 and item[1].ndim == 2
        if not (is_one_item and gets_unit_boxes(tfm)) or any(tfm is t for t in self._checked):
            return apply_with_boxes(tfm, item, self.split_idx, getattr(tfm, "pixel_boxes", False))
        before = size_of(item[0]), item[1].tolist()
        try:
            moved, frame = apply_with_boxes(tfm, item, self.split_idx)
        except Exception:
            check_box_units(tfm, item, self.split_idx)
            raise
        if (size_of(moved[0]), moved[1].tolist()) != before:
            check_box_units(tfm, item, self.split_idx)
            self._checked += (tfm,)
        return moved, frame


def _has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] != boxes[..., :2]).all(dim=-1)


def _in_order(boxes: Tensor) -> Tensor:
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([low.minimum(high), low.maximum(high)], dim=-1)


def _frame_geometry(frame: Tensor, before: Size, after: Size) -> Geometry | None:
    x1, y1, x2, y2 = to_pixels(_in_order(frame), after).tolist()
    if not (x2 > x1 and y2 > y1):
        return None
    return Geometry(before, after, after, ((x2 - x1) / before[1], (y2 - y1) / before[0]), (x1, y1))


def _clip_boxes(
    item: tuple[Any, ...], was_real: Tensor, sliver: float
) -> tuple[tuple[Any, ...], Tensor]:
    """Clip the boxes. Those that left the image are removed, or in a batch become padding."""
    image, size = item[0], size_of(item[0])
    boxes = _in_order(plain(item[1]).float()).clamp(-1, 1)
    pixels = to_pixels(boxes, size)
    at_border = (boxes[..., :2] <= -1 + 1e-5) | (boxes[..., 2:] >= 1 - 1e-5)
    least_side = torch.where(at_border, sliver, 0)
    real = ~(pixels[..., 2:] - pixels[..., :2] <= least_side).any(dim=-1)
    if was_real.shape == real.shape and not was_real.all():
        # A row that was padding stays so, unless the transform put a labelled box into it.
        filled = _has_area(boxes) & (plain(item[2]) != 0) if len(item) > 2 else False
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
