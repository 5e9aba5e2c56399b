"""Noticing a user's transform that was written for boxes in pixels.

With fastai's ``BBoxBlock`` an item transform of the default order gets pixels. Here it gets -1..1,
and its sums on them can give boxes that are valid and wrong. So the transform is tried on a painted
rectangle, in both units.
"""

import contextlib
from typing import Any

import numpy as np
import torch
from fastai.torch_core import TensorMultiCategory
from fasttransform import retain_type
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from fastai_ext.box_transforms import apply_with_boxes
from fastai_ext.convert import plain, size_of, to_pixels, to_unit
from lit_collate.inputs.seeding import seeded
from lit_collate.structures.box_problems import BOX_OUTSIDE
from lit_collate.structures.pixels import as_chw

_RECTANGLE = (0.15, 0.3, 0.55, 0.85)
"""In 0..1. It is off both middles, so that any flip moves it."""
_DRAWS = 8
_LEAST_OVERLAP = 0.8


def gets_unit_boxes(tfm: Any) -> bool:
    """Whether it is a user's transform that has not asked for pixels."""
    is_ours_or_fastais = type(tfm).__module__.startswith(("fastai.", "fastai_ext."))
    return not is_ours_or_fastais and not getattr(tfm, "pixel_boxes", False)


def check_box_units(tfm: Any, item: tuple[Any, ...], split_idx: int | None) -> None:
    """Raise if the box follows the paint in pixels, on a draw on which in -1..1 it does not."""
    painted = _painted_item(item)
    for seed in range(_DRAWS):
        if _follows_paint(tfm, painted, split_idx, seed, in_pixels=False):
            continue
        if _follows_paint(tfm, painted, split_idx, seed, in_pixels=True):
            raise BOX_OUTSIDE.exception(
                f"The transform {tfm.name} is written for boxes in pixels, and SafeBBoxBlock "
                "gives it -1..1, so the boxes would leave their objects. Set pixel_boxes = True "
                "on the transform or in its class, and it gets pixels."
            )


def _painted_item(item: tuple[Any, ...]) -> tuple[Any, ...]:
    height, width = size = size_of(item[0])
    box = (torch.tensor([_RECTANGLE]) * torch.tensor([width, height] * 2)).round()
    x1, y1, x2, y2 = box[0].int().tolist()
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[y1:y2, x1:x2, 0] = 255
    image = as_chw(pixels) if isinstance(item[0], Tensor) else Image.fromarray(pixels)
    labels = [TensorMultiCategory([1]) for _ in item[2:3]]
    return retain_type(image, item[0]), to_unit(box, size), *labels, *item[3:]


def _follows_paint(
    tfm: Any, item: tuple[Any, ...], split_idx: int | None, seed: int, in_pixels: bool
) -> bool:
    """False as well if the transform fails on this item, or leaves none of the paint."""
    image = item[0].clone() if isinstance(item[0], Tensor) else retain_type(item[0].copy(), item[0])
    with contextlib.suppress(Exception), seeded(seed):
        moved, _ = apply_with_boxes(tfm, (image, item[1].clone(), *item[2:]), split_idx, in_pixels)
        red, green = as_chw(moved[0]).float()[:2]
        ys, xs = (red - green > (red - green).max() / 2).nonzero().T
        paint = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
        boxes = to_pixels(plain(moved[1]).clamp(-1, 1), size_of(moved[0])).reshape(-1, 2, 2)
        corners = boxes.sort(dim=1).values.reshape(-1, 4)
        return bool(box_iou(paint[None].float(), corners).max() > _LEAST_OVERLAP)
    return False
