"""Find out what a user's transform does to pixels, by running it on images made for that."""

from collections.abc import Callable

import numpy as np
import torch
from fasttransform import retain_type
from PIL import Image
from torch import Tensor

from fastai_ext.batches import AnyImage, plain, size_of
from lit_collate.structures.pixels import as_chw, as_float

_COLOUR = (0.3, 0.5, 0.7)
_TOLERANCE = 0.01


def image_like(pixels: Tensor, like: AnyImage) -> AnyImage:
    """RGB pixels in 0..1, as an image of another's type."""
    if isinstance(like, Tensor) and like.is_floating_point():
        return type(like)(pixels.to(like.dtype))
    pixels = (pixels * 255).round().byte()
    if isinstance(like, Tensor):
        return type(like)(pixels)
    image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
    return retain_type(image.convert(like.mode), like)


def flat_like(image: AnyImage) -> AnyImage:
    return image_like(torch.tensor(_COLOUR)[:, None, None].repeat(1, *size_of(image)), image)


def is_recoloured(flat: AnyImage, result: AnyImage) -> bool:
    """Whether the colour of a flat image is nowhere in what a transform made of it."""
    before, after = _pixels(flat), _pixels(result)
    if len(before) != len(after):
        return True
    colour = before[:, before.shape[1] // 2, before.shape[2] // 2, None, None]
    has_padding_only = not colour.any()  # an earlier step has padded past the centre
    return not has_padding_only and not ((after - colour).abs() < _TOLERANCE).all(dim=0).any()


def measured_frame(run: Callable[[AnyImage], AnyImage], like: AnyImage) -> Tensor | None:
    """Where a resize, crop or pad puts the whole image, as a box in -1..1. None if that is unclear.

    It is run on an image whose red is each pixel's x, and whose green is its y.
    """
    flat = flat_like(like)
    if is_recoloured(flat, run(flat_like(like))):
        return None
    height, width = size_of(like)
    ys, xs = torch.meshgrid(_centres(height), _centres(width), indexing="ij")
    moved = _pixels(run(image_like(torch.stack([xs, ys, torch.full_like(xs, 0.5)]), like)))
    is_image = (moved[-1] - 0.5).abs() < _TOLERANCE / 2  # and not padding
    places = torch.meshgrid(*map(_centres, is_image.shape), indexing="ij")[::-1]
    ends = []
    for axis, channel in zip(places, moved):
        place, source = axis[is_image].numpy(), channel[is_image].numpy()
        if len(place) < 4 or not np.ptp(place):
            return None
        slope, start = np.polyfit(place, source, 1)
        if slope <= 0 or np.abs(slope * place + start - source).mean() > _TOLERANCE:
            return None
        ends.append([-start / slope, (1 - start) / slope])
    return torch.tensor(ends).T.flatten().float() * 2 - 1 if len(ends) == 2 else None


def _centres(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count


def _pixels(image: AnyImage) -> Tensor:
    """``(C, H, W)`` floats of an image, or of the first of a batch."""
    if isinstance(image, Tensor):
        return as_float(plain(image)[0] if image.ndim == 4 else plain(image)).cpu()
    return as_float(as_chw(image))
