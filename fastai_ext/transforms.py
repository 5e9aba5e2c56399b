"""The square resize as a fastai transform, and the settings of fastai's own that harm detection."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Self

import numpy as np
import torch
from fastai.torch_core import TensorImageBase
from fastai.vision.augment import (
    AffineCoordTfm,
    CropPad,
    RandomCrop,
    RandomResizedCrop,
    RandomResizedCropGPU,
    Resize,
    flip_mat,
)
from fastai.vision.core import PILMask, TensorPoint
from fasttransform import Transform, retain_type
from PIL import Image

from fastai_ext.batches import plain, size_of
from lit_collate.problems import Code, check_choice
from lit_collate.structures.canvases import rect_canvas
from lit_collate.structures.fields import box_field
from lit_collate.structures.geometry import (
    MODES,
    Geometry,
    Mode,
    Size,
    SizeLike,
    as_size,
    resize_geometry,
)
from lit_collate.structures.masks import Patch, mask_rows
from lit_collate.structures.pixels import as_chw
from lit_collate.structures.resampling import warp_image

HARMFUL_TRANSFORM = Code(
    "harmful-transform",
    "warning",
    meaning="A fastai transform crops validation images. The score is true of what the model was "
    "shown: objects that were cropped out count as missed. `predict` sees the whole image.",
    fix="Use `SquareResize(size)` to resize.",
)
_CROPS = "crops objects out of validation images"


class SquareResize(Transform):
    """Resize an item's image and boxes, with the modes and geometry of `lit_collate.SquareResize`.

    Args:
        size: an int for a square, or ``(height, width)``.
        mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.

    Example:
        >>> from fastai.vision.all import PILImage
        >>> from PIL import Image
        >>> from fastai_ext import SquareResize
        >>> SquareResize(64)(PILImage.create(Image.new("RGB", (200, 100)))).size
        (64, 64)
    """

    order = 2  # after fastai's crops, before ToTensor
    is_default = False
    """Whether the user gave no size, so that loaded weights may bring their own."""

    def __init__(self, size: SizeLike, mode: Mode = "letterbox") -> None:
        super().__init__()
        check_choice("mode", mode, MODES)
        self.size, self.mode = as_size(size), mode

    def __repr__(self) -> str:
        return f"SquareResize({self.size}, {self.mode!r})"

    def cut_to(self, image: Size) -> Self:
        """A copy whose canvas is the one that ``rect=True`` gives an image of this size.

        :meta private:
        """
        resize = copy.copy(self)
        resize.size = rect_canvas([image], self.size)
        return resize

    def __call__(self, item: object, **kwargs: object) -> object:
        parts = item if isinstance(item, tuple) else (item,)
        geometry = resize_geometry(size_of(parts[0]), self.size, self.mode)
        moved = tuple(_resize_part(part, geometry) for part in parts)
        return moved if isinstance(item, tuple) else moved[0]


def _resize_part(part: object, geometry: Geometry) -> object:
    if isinstance(part, PILMask):
        moved = mask_rows([Patch.of(np.asarray(part)).warp(geometry.warp())])
        return PILMask(Image.fromarray(box_field("masks").decode(moved, geometry.canvas)[0]))
    if isinstance(part, Image.Image):
        pixels = warp_image(as_chw(np.array(part) if part.mode == "L" else part), geometry.warp())
        resized = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).contiguous().numpy())
        return retain_type(resized, part)
    if isinstance(part, TensorImageBase):
        return type(part)(warp_image(plain(part), geometry.warp()))
    if isinstance(part, TensorPoint):  # TensorBBox too; both are in -1..1 by now
        pixels = (plain(part).reshape(-1, 2).double() + 1) / 2 * torch.tensor(geometry.scaled[::-1])
        unit = (pixels + torch.tensor(geometry.shift)) * 2 / torch.tensor(geometry.canvas[::-1]) - 1
        return type(part)(unit.reshape(part.shape).float(), img_size=geometry.canvas[::-1])
    return part


def warn_of_crops(tfms: Iterable[Transform]) -> None:
    """Give one warning for all settings that crop validation images, each with its fix."""
    if found := list(_crops(tfms)):
        HARMFUL_TRANSFORM.warn("\n".join(found))


def _crops(tfms: Iterable[Transform]) -> Iterator[str]:
    for tfm in tfms:
        name = type(tfm).__name__
        if isinstance(tfm, Resize) and tfm.method == "crop":
            yield f'Resize {_CROPS}. Use SquareResize(size), or Resize(size, method="squish").'
        elif isinstance(tfm, SquareResize) and tfm.mode == "crop":
            yield f'SquareResize(mode="crop") {_CROPS}. Use mode="letterbox".'
        elif isinstance(tfm, RandomResizedCrop) and tfm.val_xtra:
            yield f"{name} {_CROPS}. Pass val_xtra=0."
        elif isinstance(tfm, RandomResizedCropGPU) and tfm.valid_scale < 1:
            yield f"{name} {_CROPS}. Pass valid_scale=1."
        elif isinstance(tfm, CropPad | RandomCrop) and tfm.split_idx != 0:
            yield f"{name} {_CROPS} larger than it. Pass split_idx=0, and add SquareResize(size)."


def without_reflection(tfm: Transform) -> Transform:
    """The transform, or a copy that pads with zeros: a mirrored object would have no box."""
    if getattr(tfm, "pad_mode", None) == "reflection" and _shows_border(tfm):
        tfm = copy.copy(tfm)
        tfm.pad_mode = "zeros"
    return tfm


def _shows_border(tfm: Transform) -> bool:
    if isinstance(tfm, AffineCoordTfm):
        return len(tfm.coord_fs) > 0 or any(step is not flip_mat for step in affine_steps(tfm))
    return isinstance(tfm, CropPad) or (isinstance(tfm, Resize) and tfm.method == "pad")


def affine_steps(tfm: Transform) -> list[object]:
    """The functions that draw a batch transform's matrices, such as ``flip_mat``."""
    steps = tfm.aff_fs if isinstance(tfm, AffineCoordTfm) else ()
    return [step.func if isinstance(step, partial) else step for step in steps]
