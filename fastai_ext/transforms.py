"""The square resize as a fastai transform."""

from typing import Any

import numpy as np
import torch
from fastai.torch_core import TensorImageBase
from fastai.vision.core import PILMask, TensorPoint
from fasttransform import Transform, retain_type
from PIL import Image

from fastai_ext.convert import plain, size_of
from lit_collate.problems.arguments import check_choice
from lit_collate.structures.geometry import (
    MODES,
    Geometry,
    Mode,
    SizeLike,
    as_size,
    resize_geometry,
)
from lit_collate.structures.pixels import as_chw, resize_masks, resize_to_canvas


class SquareResize(Transform):
    """An item transform with the same modes and geometry as `lit_collate.SquareResize`.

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

    def __init__(self, size: SizeLike, mode: Mode = "letterbox") -> None:
        super().__init__()
        check_choice("mode", mode, MODES)
        self.size, self.mode = as_size(size), mode

    def __repr__(self) -> str:
        return f"SquareResize({self.size}, {self.mode!r})"

    def __call__(self, item: Any, **kwargs: Any) -> Any:
        parts = item if isinstance(item, tuple) else (item,)
        geometry = resize_geometry(size_of(parts[0]), self.size, self.mode)
        moved = tuple(_resize_part(part, geometry) for part in parts)
        return moved if isinstance(item, tuple) else moved[0]


def _resize_part(part: Any, geometry: Geometry) -> Any:
    if isinstance(part, PILMask):
        return PILMask(Image.fromarray(resize_masks(np.asarray(part)[None], geometry)[0]))
    if isinstance(part, Image.Image):
        pixels = resize_to_canvas(as_chw(np.array(part) if part.mode == "L" else part), geometry)
        resized = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).contiguous().numpy())
        return retain_type(resized, part)
    if isinstance(part, TensorImageBase):
        return type(part)(resize_to_canvas(plain(part), geometry))
    if isinstance(part, TensorPoint):  # TensorBBox too; both are in -1..1 by now
        pixels = (plain(part).reshape(-1, 2).double() + 1) / 2 * torch.tensor(geometry.scaled[::-1])
        unit = (pixels + torch.tensor(geometry.shift)) * 2 / torch.tensor(geometry.canvas[::-1]) - 1
        return type(part)(unit.reshape(part.shape).float(), img_size=geometry.canvas[::-1])
    return part
