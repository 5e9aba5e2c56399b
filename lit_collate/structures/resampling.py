"""Warp an image's pixels onto a canvas."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.affine import Affine, Size, Warp, Window

GREY = 114
_WHITE = {torch.uint8: 255, torch.uint16: 65535}
_KERNEL_TYPES = (torch.uint8, torch.float32)
_SAME_COLOUR = np.eye(3, dtype=np.float32)


class Scene(NamedTuple):
    """What one canvas shows. The images do not overlap."""

    images: Sequence[tuple[Tensor, Warp]]
    colour: np.ndarray | None = None
    """A float32 ``(3, 3)`` matrix that mixes the channels, in threes."""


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
    """Draw one `Scene` on a canvas of ``(C, H, W)``."""
    draw_batch(canvas[None], [Scene(images, colour)])


def draw_batch(canvases: Tensor, scenes: Sequence[Scene]) -> None:
    """Fill contiguous canvases of ``(B, C, H, W)`` with images of their dtype, on grey."""
    dtype = canvases.dtype
    grey = GREY / 255 if dtype.is_floating_point else GREY * (_WHITE.get(dtype, 255) // 255)
    if dtype in _KERNEL_TYPES:
        _draw_scenes(canvases.numpy(), scenes, grey)
        return
    floats = np.empty((1, *canvases.shape[1:]), np.float32)
    for canvas, (images, colour) in zip(canvases, scenes):
        _draw_scenes(floats, [Scene([(one.float(), warp) for one, warp in images], colour)], grey)
        canvas.copy_(cast_like(torch.from_numpy(floats[0]), canvas))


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


class _Part(NamedTuple):
    """An upright image on the canvas at a position of the batch."""

    position: int
    image: np.ndarray
    warp: Warp
    colour: np.ndarray | None
    fills: bool = False
    """Whether the rest of the canvas is made grey first."""


def _draw_scenes(canvases: np.ndarray, scenes: Sequence[Scene], grey: float) -> None:
    tensors = {id(image): image for scene in scenes for image, _ in scene.images}
    arrays = {key: image.numpy(force=True) for key, image in tensors.items()}  # mosaics share them
    parts = []
    for position, (images, colour) in enumerate(scenes):
        shown = [(image, warp) for image, warp in images if not warp.window.is_empty]
        is_filled = not shown or any(warp.affine.is_rotated for _, warp in shown)
        if is_filled:
            canvases[position].fill(grey)
        for image, warp in shown:
            pixels = arrays[id(image)]
            own = warp.for_size((pixels.shape[1], pixels.shape[2]))
            if own.affine.is_rotated:
                _draw_rotated(canvases[position], pixels, own, colour)
            else:
                parts.append(_Part(position, pixels, own, colour, not is_filled))
                is_filled = True
    _draw_upright(canvases, parts, grey)


def _moves_whole_pixels(affine: Affine) -> bool:
    xx, _, dx, _, yy, dy = affine
    return max(abs(abs(xx) - 1), abs(abs(yy) - 1), abs(dx - round(dx)), abs(dy - round(dy))) <= 1e-9


def _as_planes_or_rgb(image: np.ndarray) -> np.ndarray:
    """Give the image in one of the two layouts that can be resampled."""
    channel_step, _, pixel_step = image.strides
    is_rgb = len(image) == 3 and channel_step == image.itemsize and pixel_step == 3 * channel_step
    return image if is_rgb or pixel_step == image.itemsize else image.copy()


def _draw_upright(canvases: np.ndarray, parts: Sequence[_Part], grey: float = 0) -> None:
    from lit_collate.structures.kernels import JOB, draw_upright

    jobs, kept, size = [], [], canvases.itemsize
    for position, image, warp, colour, fills in parts:
        content = max(1, round(warp.content[0])), max(1, round(warp.content[1]))
        is_whole = content[0] <= image.shape[1] and content[1] <= image.shape[2]
        suits = image.dtype == canvases.dtype and (len(image), *warp.canvas) == canvases.shape[1:]
        if not (is_whole and suits):  # the kernel checks no position
            raise INVALID_ARGUMENT.exception(
                f"An image of {image.shape} does not suit its warp or its canvas."
            )
        copies = colour is None and _moves_whole_pixels(warp.affine)
        pixels = image if copies else _as_planes_or_rgb(image)
        kept.append(pixels)  # since a job holds only their address
        steps = [stride // size for stride in pixels.strides]
        change = warp.affine.inverse(), copies, _SAME_COLOUR if colour is None else colour
        for channel in range(0, len(pixels), 3):
            address = pixels.ctypes.data + channel * pixels.strides[0]
            jobs.append((position, channel, warp.window, fills, address, *steps, content, *change))
    draw_upright(canvases, np.array(jobs, JOB), canvases.dtype.type(grey))
    for position, image, warp, colour, _ in parts:
        if colour is not None and size > 1:
            drawn = canvases[position, :, *warp.window.slices]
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
    small = np.empty((1, len(image), *part.size), image.dtype)
    to_small = Warp(shrink.then(crop), warp.frame, part.size, warp.content)
    _draw_upright(small, [_Part(0, image, to_small, colour)])
    draw_rotated(canvas, tuple(warp.window), small[0], tuple(inverse.then(crop)))
