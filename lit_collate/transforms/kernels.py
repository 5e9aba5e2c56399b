"""Resampling a tile and changing its colour: with OpenCV where it is installed, or else torch.

OpenCV is no dependency, since its several wheels overwrite one another. It serves uint8 RGB, about
twice as fast. Neither antialiases a tile that shrinks by less than half.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import get_worker_info

from lit_collate.core.pixels import resample

_LONGEST_FOR_OPENCV = 2**15 - 2
_MOST_WITHOUT_ANTIALIASING = 2


def resize_window(
    target: Tensor, window: Tensor, flip_across: bool, flip_down: bool, colour: np.ndarray | None
) -> None:
    """Fill ``target`` with ``window``. Both are ``(C, H, W)``."""
    size = target.shape[1], target.shape[2]
    if cv2 := _opencv_for(window):
        pixels = _resize_with_opencv(cv2, window.numpy(), size)
        if flip_across or flip_down:
            pixels = cv2.flip(pixels, -1 if flip_across and flip_down else int(flip_across))
        if colour is not None:
            cv2.transform(pixels, colour, pixels)
        cv2.split(pixels, list(target.numpy()))
    else:
        resized = _recolour(resample(window.detach(), size), colour)
        axes = [axis for axis, flip in ((1, flip_down), (2, flip_across)) if flip]
        target.copy_(_flip(resized, axes) if axes else resized)


def sample_points(
    target: Tensor,
    image: Tensor,
    xs: np.ndarray,
    ys: np.ndarray,
    inside: np.ndarray,
    step: np.ndarray,
    colour: np.ndarray | None,
) -> None:
    """Give the pixels of ``target`` that are ``inside`` the image's values at these points, which
    are ``step`` pixels apart in x and y."""
    _, height, width = image.shape
    if step.max() > _MOST_WITHOUT_ANTIALIASING:
        size = max(1, round(height / max(1, step[1]))), max(1, round(width / max(1, step[0])))
        image = resample(image, size)
    if cv2 := _opencv_for(image):
        xs, ys = xs * (image.shape[2] / width) - 0.5, ys * (image.shape[1] / height) - 0.5
        pixels = _interleaved(cv2, image.numpy())
        pixels = cv2.remap(pixels, xs, ys, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        if colour is not None:
            cv2.transform(pixels, colour, pixels)
        for plane, values in zip(target.numpy(), cv2.split(pixels)):
            cv2.copyTo(values, inside.view(np.uint8), plane)
    else:
        grid = torch.from_numpy(np.stack([xs * (2 / width) - 1, ys * (2 / height) - 1], axis=-1))
        values = F.grid_sample(
            image.detach()[None].float(), grid[None], padding_mode="border", align_corners=False
        )
        sampled = _recolour(_cast_like(values[0], image), colour)
        target.copy_(sampled.where(torch.from_numpy(inside), target))


def blend(target: Tensor, other: Tensor, share: float) -> None:
    """Mix a ``share`` of ``other`` into ``target``."""
    target.copy_(_cast_like(target.float().lerp(other.float(), share), target))


def _cast_like(values: Tensor, image: Tensor) -> Tensor:
    if image.is_floating_point():
        return values.to(image.dtype)
    limits = torch.iinfo(image.dtype)
    return values.round_().clamp_(limits.min, limits.max).to(image.dtype)


@cache
def opencv() -> Any:
    try:
        import cv2
    except ImportError:
        return None
    return cv2


def _opencv_for(image: Tensor) -> Any:
    suits = image.dtype == torch.uint8 and len(image) == 3
    if not suits or max(image.shape) > _LONGEST_FOR_OPENCV or (cv2 := opencv()) is None:
        return None
    if get_worker_info() is not None and cv2.getNumThreads() > 1:
        cv2.setNumThreads(0)  # as torch does for itself there
    return cv2


def _resize_with_opencv(cv2: Any, window: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    pixels = _interleaved(cv2, window)
    while True:  # halving averages all the pixels, which is the antialiasing
        height, width = (
            max(wanted, -(-side // _MOST_WITHOUT_ANTIALIASING))
            for wanted, side in zip(size, pixels.shape)
        )
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
        if (height, width) == size:
            return pixels


def _interleaved(cv2: Any, planes: np.ndarray) -> np.ndarray:
    """``(H, W, C)``: a view of a decoder's pixels, or a copy of a cache's."""
    return planes.transpose(1, 2, 0) if planes.strides[0] == 1 else cv2.merge(list(planes))


def _recolour(image: Tensor, colour: np.ndarray | None) -> Tensor:
    if colour is None:
        return image
    values = image.float()
    mixed = (torch.from_numpy(colour) @ values.flatten(1)).view(image.shape)
    if image.is_floating_point() and values.min() > -0.01 and values.max() < 1.01:
        mixed.clamp_(0, 1)
    return _cast_like(mixed, image)


def _flip(image: Tensor, axes: list[int]) -> Tensor:
    if image.dtype == torch.uint16:  # torch cannot flip these
        return image.view(torch.int16).flip(axes).view(torch.uint16)
    return image.flip(axes)
