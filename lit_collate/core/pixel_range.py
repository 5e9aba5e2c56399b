"""Telling from an image's pixels what has been done to them."""

import torch
from torch import Tensor

BRIGHTEST_NORMALISED = 20.0
_LOWEST, _HIGHEST = -0.2, 1.5
"""A resize or mild noise takes pixels of 0..1 no further than this."""
_MOST_NOISE = 0.3
"""``RandomErasing`` fills up to a third of an image, and half of its noise is out of range."""
_LIKE_NEIGHBOURS = 0.7
_FLATTEST = 0.02
"""The range of an image that was divided by 255 twice, also if it was normalised after that."""


def is_normalised(image: Tensor) -> bool:
    """Whether a mean was subtracted. Noise leaves 0..1 too, but in scattered pixels."""
    side = (image > _HIGHEST).to(torch.int8) - (image < _LOWEST).to(torch.int8)
    outside = side != 0
    if not outside.any():
        return False
    like_neighbour = (side == side.roll(1, dims=-1))[outside].float().mean()
    return bool(outside.float().mean() > _MOST_NOISE or like_neighbour > _LIKE_NEIGHBOURS)


def channel_range(image: Tensor) -> float:
    """The widest range of any channel of a ``(C, H, W)`` image."""
    low, high = image.flatten(1).float().aminmax(dim=1)
    return float((high - low).max())


def is_flat(image: Tensor) -> bool:
    return channel_range(image) <= (_FLATTEST if image.is_floating_point() else 1)
