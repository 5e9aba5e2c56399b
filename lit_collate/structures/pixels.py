"""Images as ``(C, H, W)`` tensors, and resizing them onto a canvas."""

import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from lit_collate.problems import SOME_SAMPLE, Code, SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.geometry import Geometry
from lit_collate.structures.transport import empty_on_huge_pages

IMAGE_LAYOUT = Code(
    "image-layout",
    "error",
    meaning="An image is not `(C, H, W)`.",
    fix="Give tensors as `(C, H, W)`, and arrays as `(H, W, C)`.",
)

GREY = 114
CHANNEL_COUNTS = (1, 3, 4)
_MAX_BANDS = 16
"""The most channels that an image is taken to have, when its layout is in doubt."""
_WHITE = {torch.uint8: 255, torch.uint16: 65535}
_NARROW = 1 / 16
"""A 12-bit image that is stored as 16 bits uses this share of their range."""


def rgb_array(image: Image.Image) -> np.ndarray:
    """Any PIL image as ``(H, W, 3)`` uint8. Alpha is dropped; 16 bits are scaled, not clipped.

    Values that scaling would make one flat grey are stretched to 0..255. So are those in a narrow
    band above black, as a thermal camera's are. A 12-bit image or a dark frame is only scaled.
    """
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, np.float32))
        top: float = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255
        if image.mode == "F" and values.max() <= 1:
            top = 1
        low, span = float(values.min()), float(np.ptp(values))
        if span and top != 255 and (span <= top / 255 or span <= _NARROW * top < low):
            values, top = values - low, span
        image = Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a shape that should end in C, H, W ends in H, W, C."""
    first, middle, last = shape[-3:]
    if last in CHANNEL_COUNTS:
        return first > 4
    return last <= _MAX_BANDS and 2 * last <= min(first, middle) and first > 4


def as_chw(image: object, sample: SampleRef = SOME_SAMPLE) -> Tensor:
    """View a PIL image, a CHW tensor or an HWC array as a plain CHW tensor."""
    if isinstance(image, Image.Image):
        image = rgb_array(image)
    if isinstance(image, np.ndarray):
        if image.ndim == 3 and is_channels_last(image.shape[::-1]):
            raise IMAGE_LAYOUT.exception(
                f"{sample} has an image array of shape {image.shape}, but arrays are read as (H, "
                "W, C). Return torch.from_numpy(image) instead.",
                sample,
            )
        pixels = torch.from_numpy(np.require(image, image.dtype.newbyteorder("="), ("C", "W")))
        if pixels.ndim == 3:
            pixels = pixels.permute(2, 0, 1)
    elif isinstance(image, Tensor):
        pixels = image if type(image) is Tensor else image.as_subclass(Tensor)
        if pixels.ndim == 3 and is_channels_last(pixels.shape):
            raise IMAGE_LAYOUT.exception(
                f"{sample} has an image of shape {tuple(pixels.shape)}, with its channels last. "
                "Use image.permute(2, 0, 1), or v2.ToImage().",
                sample,
            )
    else:
        raise UNREADABLE_SAMPLE.exception(
            f"{sample} has a {type(image).__name__} where its image should be. Return a PIL "
            "image, a (C, H, W) tensor or an (H, W, C) array. For a file's path or bytes, name "
            "the parts of the sample with keys=.",
            sample,
        )
    if pixels.ndim not in (2, 3) or not pixels.numel():
        raise IMAGE_LAYOUT.exception(
            f"{sample} has an image of shape {tuple(pixels.shape)}. Give each as (C, H, W).", sample
        )
    return pixels if pixels.ndim == 3 else pixels[None]


def as_float(images: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Cast images to a float type; uint8 and uint16 are rescaled to 0..1."""
    if images.dtype == torch.uint8:
        is_plain_batch = type(images) is Tensor and images.ndim == 4 and images.is_contiguous()
        if is_plain_batch and images.is_cpu and dtype == torch.float32:
            return _to_unit_range(images)
        return images.to(dtype).div_(255)
    if images.dtype == torch.uint16:  # its white is past the largest float16
        return images.float().div_(65535).to(dtype)
    return images.to(dtype)


def _to_unit_range(images: Tensor) -> Tensor:
    """Plane by plane on this thread: torch's pool would compete with the threads that load."""
    floats = empty_on_huge_pages(images.shape, torch.float32)
    for plane, pixels in zip(floats.flatten(0, 1).numpy(), images.flatten(0, 1).numpy()):
        plane[:] = pixels
        plane /= 255
    return floats


def resample(image: Tensor, size: tuple[int, int]) -> Tensor:
    """An antialiased bilinear resize that keeps the dtype."""
    shape = image.shape
    if shape[1:] == size:
        return image
    if image.dtype not in (torch.uint8, torch.float32, torch.float64):
        smooth = resample(image.float(), size)
        return (smooth if image.is_floating_point() else smooth.round()).to(image.dtype)
    # With this stride on the batch axis, unlike with image[None], torch recognises a decoder's
    # channels-last layout, for which its uint8 kernel needs no repacking.
    batch = image.as_strided((1, *shape), (shape.numel(), *image.stride()))
    return F.interpolate(batch, size, mode="bilinear", antialias=True)[0]


def resize_into(canvas: Tensor, image: Tensor, geometry: Geometry, flip: bool = False) -> None:
    """Resample ``image`` once, straight into ``canvas``, and fill the rest with grey."""
    (height, width), (left, top) = geometry.content, (-int(shift) for shift in geometry.shift)
    if (top or left) and _scales_far_past_both(geometry, image):
        scaled = _enlarge_window(image.flip(-1) if flip else image, geometry)
        top, left, flip = 0, 0, False
    else:
        scaled = resample(image, geometry.scaled)
    # NumPy copies on the calling thread, where torch would wake a pool for each small copy.
    # It has no bfloat16, so those images are copied by torch.
    target: Any
    source: Any
    if canvas.dtype == torch.bfloat16:
        target, source = canvas, (scaled.flip(-1) if flip else scaled).detach()
    else:
        target, source = canvas.numpy(), scaled.numpy(force=True)
        if flip:
            source = source[:, :, ::-1]
    target[:, :height, :width] = source[:, top : top + height, left : left + width]
    grey = _grey(canvas.dtype)
    if height < geometry.canvas[0]:
        target[:, height:] = grey
    if width < geometry.canvas[1]:
        target[:, :height, width:] = grey


def fill_grey(canvas: Tensor) -> None:
    if canvas.dtype == torch.bfloat16:
        canvas.fill_(_grey(canvas.dtype))
    else:
        canvas.numpy().fill(_grey(canvas.dtype))


def _grey(dtype: torch.dtype) -> float:
    return GREY / 255 if dtype.is_floating_point else GREY * (_WHITE.get(dtype, 255) // 255)


def resize_to_canvas(image: Tensor, geometry: Geometry) -> Tensor:
    """`resize_into` a canvas of its own, for an image that is not yet in a batch."""
    canvas = image.new_empty((len(image), *geometry.canvas))
    resize_into(canvas, image, geometry)
    return canvas


def _scales_far_past_both(geometry: Geometry, image: Tensor) -> bool:
    """Whether the whole image, scaled, is far larger than both the image and the canvas."""
    return math.prod(geometry.scaled) > 16 * max(image[0].numel(), math.prod(geometry.canvas))


def _enlarge_window(image: Tensor, geometry: Geometry) -> Tensor:
    """Sample only what a crop keeps: a 1x3000 strip, enlarged whole, would take gigabytes."""
    (height, width), (dx, dy) = geometry.content, geometry.shift
    ys = (torch.arange(height).double() + 0.5 - dy) / geometry.scaled[0] * 2 - 1
    xs = (torch.arange(width).double() + 0.5 - dx) / geometry.scaled[1] * 2 - 1
    grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)[None]
    window = F.grid_sample(image[None].double(), grid, padding_mode="border", align_corners=False)
    return (window if image.is_floating_point() else window.round())[0].to(image.dtype)


def resize_masks(masks: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Move ``(N, H, W)`` masks onto the canvas: each pixel takes the one under its centre."""
    (height, width), (dx, dy) = geometry.content, geometry.shift
    rows = ((np.arange(height) + 0.5 - dy) / geometry.scale[1]).astype(np.intp)
    columns = ((np.arange(width) + 0.5 - dx) / geometry.scale[0]).astype(np.intp)
    placed = np.zeros((len(masks), *geometry.canvas), masks.dtype)
    placed[:, :height, :width] = masks.take(rows, 1, mode="clip").take(columns, 2, mode="clip")
    return placed
