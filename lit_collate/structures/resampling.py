"""Warp an image's pixels onto a canvas."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lit_collate.structures.affine import Affine, Size, Warp, Window

GREY = 114
_WHITE = {torch.uint8: 255, torch.uint16: 65535}
_KERNEL_TYPES = (torch.uint8, torch.float32)
_SAME_COLOUR = np.eye(3, dtype=np.float32)


def resample(image: Tensor, size: Size) -> Tensor:
    """Stretch an image of ``(C, H, W)`` to a size, with antialiasing."""
    if image.shape[1:] == size:
        return image
    return warp_image(image, Warp.stretch((image.shape[1], image.shape[2]), size))


def warp_image(image: Tensor, warp: Warp) -> Tensor:
    """Warp an image onto a canvas of its own."""
    canvas = torch.empty((len(image), *warp.canvas), dtype=image.dtype)
    draw(canvas, [(image, warp)])
    return canvas


def draw(
    canvas: Tensor, images: Sequence[tuple[Tensor, Warp]], colour: np.ndarray | None = None
) -> None:
    """Fill a contiguous canvas of ``(C, H, W)`` with images of its dtype, and the rest with grey.

    ``colour`` is a float32 ``(3, 3)`` matrix that mixes the channels, in threes.
    """
    dtype = canvas.dtype
    grey = GREY / 255 if dtype.is_floating_point else GREY * (_WHITE.get(dtype, 255) // 255)
    # NumPy works on the calling thread, where torch would wake a pool for each small copy.
    target = canvas.numpy() if dtype in _KERNEL_TYPES else np.empty(canvas.shape, np.float32)
    _fill_around(target, images, grey)
    for image, warp in images:
        if not warp.window.is_empty:
            pixels = (image if dtype in _KERNEL_TYPES else image.float()).numpy(force=True)
            _draw_one(target, pixels, warp.for_size((image.shape[1], image.shape[2])), colour)
    if dtype not in _KERNEL_TYPES:
        canvas.copy_(cast_like(torch.from_numpy(target), canvas))


def cast_like(values: Tensor, image: Tensor) -> Tensor:
    """Give floats the dtype of an image."""
    if image.is_floating_point() or image.dtype == torch.bool:
        return values.to(image.dtype)
    limits = torch.iinfo(image.dtype)
    return values.round().clamp_(limits.min, limits.max).to(image.dtype)


@cache
def load_kernels() -> None:
    """Load the usual kernel now, so that forked workers need not each load it, in every epoch."""
    resample(torch.zeros((3, 2, 2), dtype=torch.uint8), (1, 1))


def _fill_around(canvas: np.ndarray, images: Sequence[tuple[Tensor, Warp]], grey: float) -> None:
    """Make grey at least what the images will not cover."""
    if len(images) != 1 or (warp := images[0][1]).affine.is_rotated or warp.window.is_empty:
        canvas.fill(grey)
        return
    left, top, right, bottom = warp.window
    beside = canvas[:, top:bottom]
    for margin in (canvas[:, :top], canvas[:, bottom:], beside[..., :left], beside[..., right:]):
        margin.fill(grey)


def _draw_one(canvas: np.ndarray, image: np.ndarray, warp: Warp, colour: np.ndarray | None) -> None:
    if warp.affine.is_rotated:
        _draw_rotated(canvas, image, warp, colour)
    elif colour is None and (same := _same_pixels(image, warp)) is not None:
        canvas[:, *warp.window.slices] = same
    else:
        _draw_upright(canvas, image, warp, colour)


def _same_pixels(image: np.ndarray, warp: Warp) -> np.ndarray | None:
    """Give a view of the pixels for the window, if they need only be flipped and shifted."""
    xx, _, dx, _, yy, dy = warp.affine
    if max(abs(abs(xx) - 1), abs(abs(yy) - 1), abs(dx - round(dx)), abs(dy - round(dy))) > 1e-9:
        return None
    (height, width), window = warp.frame, warp.window
    left, top = round(dx) - width * (xx < 0), round(dy) - height * (yy < 0)
    flipped = image[:, :: round(yy), :: round(xx)]
    return flipped[
        :, window.top - top : window.bottom - top, window.left - left : window.right - left
    ]


def _draw_upright(
    canvas: np.ndarray, image: np.ndarray, warp: Warp, colour: np.ndarray | None
) -> None:
    from lit_collate.structures.kernels import draw_upright

    mixing = _SAME_COLOUR if colour is None else colour
    content = max(1, round(warp.content[0])), max(1, round(warp.content[1]))
    window, inverse = tuple(warp.window), tuple(warp.affine.inverse())
    for first in range(0, len(image), 3):
        planes, target = image[first : first + 3], canvas[first : first + 3]
        if len(planes) == 3 and (interleaved := planes.transpose(1, 2, 0)).flags.c_contiguous:
            pixels = interleaved[None]
        else:
            pixels = np.ascontiguousarray(planes)[..., None]
        draw_upright(target, window, pixels, content, inverse, mixing)
    if colour is not None and image.itemsize > 1:
        drawn = canvas[:, *warp.window.slices]
        drawn.clip(*_float_limits(image), out=drawn)


def _float_limits(image: np.ndarray) -> tuple[float, float]:
    """A change of colour keeps floats in 0..1 or 0..255, if they were."""
    if image.min() < -0.01:
        return -math.inf, math.inf
    return 0.0, next((white for white in (1.0, 255.0) if image.max() < 1.01 * white), math.inf)


def _draw_rotated(
    canvas: np.ndarray, image: np.ndarray, warp: Warp, colour: np.ndarray | None
) -> None:
    """Shrink and recolour the part that is in view, which antialiases it. Then rotate that."""
    from lit_collate.structures.kernels import draw_rotated

    (xx, xy, _, yx, yy, _), (height, width) = warp.affine, warp.content
    scale = min(1, math.hypot(xx, yx)), min(1, math.hypot(xy, yy))
    size = max(1, round(height * scale[1])), max(1, round(width * scale[0]))
    shrink = Affine.upright((size[1] / width, size[0] / height))
    inverse = warp.affine.inverse().then(shrink)
    x1, y1, x2, y2 = map(int, Warp(inverse, warp.canvas, size, warp.canvas).extent(warp.window))
    part = Window(x1 - 2, y1 - 2, x2 + 2, y2 + 2).within(Window(0, 0, size[1], size[0]))
    if part.is_empty:
        return
    crop = Affine.upright((1, 1), (-part.left, -part.top))
    small = np.empty((len(image), *part.size), image.dtype)
    _draw_one(small, image, Warp(shrink.then(crop), warp.frame, part.size, warp.content), colour)
    draw_rotated(canvas, tuple(warp.window), small, tuple(inverse.then(crop)))
