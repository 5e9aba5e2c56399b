"""Running one fastai transform so that the boxes end up where the pixels did."""

from functools import partial
from typing import Any

import torch
from fastai.vision.augment import AffineCoordTfm, RandomResizedCrop, RandomResizedCropGPU
from fastai.vision.core import TensorBBox, TensorPoint
from fasttransform import ItemTransform
from torch import Tensor

from fastai_ext.convert import plain, size_of, to_pixels, to_unit
from lit_collate.structures.geometry import Size
from lit_collate.transforms.warp_annotations import corners, visible_bounds

Moved = tuple[tuple[Any, ...], Tensor]


def apply_with_boxes(
    tfm: Any, item: tuple[Any, ...], split_idx: int | None, in_pixels: bool = False
) -> Moved:
    """The transformed item, and where the whole frame went, as a box in -1..1.

    Boxes may come back outside the image, or with their corners swapped by a flip. With
    ``in_pixels`` the transform gets them in pixels; the result is in -1..1 all the same.
    """
    image = item[0]
    batched = isinstance(image, Tensor) and image.ndim == 4
    frame = torch.tensor([[-1.0, -1, 1, 1]], device=image.device if batched else None)
    takes_whole_item = isinstance(tfm, ItemTransform)
    if in_pixels:
        tfm = partial(_call_in_pixels, tfm)
    if takes_whole_item:  # it unpacks the tuple, so nothing can be added to it
        return tuple(tfm(item, split_idx=split_idx)), frame[0]
    frame = frame.expand(len(image), 1, 4).contiguous() if batched else frame
    boxes = [plain(item[1]), frame] if len(item) > 1 else [frame]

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
    return (image, *boxes[:-1], *rest), boxes[-1].reshape(-1, 4)[0]


def _call_in_pixels(tfm: Any, item: tuple[Any, ...], split_idx: int | None) -> tuple[Any, ...]:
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
    tfm: Any, image: Any, boxes: list[Tensor], rest: Any, split_idx: int | None
) -> tuple[Any, list[Tensor], Any]:
    quads = corners(torch.cat(boxes, dim=1))
    if tfm.align_corners:
        quads = quads / quads.new_tensor(_pixel_centre_scale(size_of(image)))
    points = TensorPoint(quads.flatten(1, 2).contiguous())
    image, points, *rest = tfm((image, points, *rest), split_idx=split_idx)
    quads = plain(points).unflatten(1, (-1, 4))
    if tfm.align_corners:
        quads = quads * quads.new_tensor(_pixel_centre_scale(size_of(image)))
    frame = torch.cat([quads[:, -1:].amin(dim=2), quads[:, -1:].amax(dim=2)], dim=-1)
    if len(boxes) == 1:  # an unlabelled batch has only the frame
        return image, [frame], rest
    return image, [visible_bounds(quads[:, :-1]), frame], rest


def _crop_window(tfm: Any, size: Size) -> tuple[list[float], list[float]]:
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
