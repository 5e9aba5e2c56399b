"""Images as ``(C, H, W)`` tensors, from any type and layout."""

from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_collate.problems import SOME_SAMPLE, Code, SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.transport import empty_on_huge_pages

IMAGE_LAYOUT = Code(
    "image-layout",
    "error",
    meaning="An image is not `(C, H, W)`.",
    fix="Give tensors as `(C, H, W)`, and arrays as `(H, W, C)`.",
)

CHANNEL_COUNTS = (1, 3, 4)
_MAX_BANDS = 16
"""The most channels that an image is taken to have, when its layout is in doubt."""
_NARROW = 1 / 16
"""A 12-bit image that is stored as 16 bits uses this share of their range."""
_BLOCK = 2048
"""A larger PIL image is converted in squares of this side, since each step makes a copy."""


def rgb_array(image: Image.Image) -> np.ndarray:
    """Any PIL image as ``(H, W, 3)`` uint8. Alpha is dropped; 16 bits are scaled, not clipped.

    Values that scaling would make one flat grey are stretched to 0..255. So are those in a narrow
    band above black, as a thermal camera's are. A 12-bit image or a dark frame is only scaled.
    """
    is_wide = image.mode.startswith("I") or image.mode == "F"
    levels = _black_and_span(image) if is_wide else None
    if max(image.size) <= _BLOCK:
        return np.array(_as_rgb(image, levels))
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for left, top, block in _blocks(image):
        pixels[top : top + _BLOCK, left : left + _BLOCK] = np.asarray(_as_rgb(block, levels))
    return pixels


def _blocks(image: Image.Image) -> Iterator[tuple[int, int, Image.Image]]:
    for top in range(0, image.height, _BLOCK):
        for left in range(0, image.width, _BLOCK):
            right, bottom = min(left + _BLOCK, image.width), min(top + _BLOCK, image.height)
            yield left, top, image.crop((left, top, right, bottom))


def _values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, np.float32))


def _black_and_span(image: Image.Image) -> tuple[float, float]:
    """Choose the value that becomes 0, and how far above it lies the one that becomes 255."""
    blocks = (_values(block) for *_, block in _blocks(image))
    ends = np.array([(values.min(), values.max()) for values in blocks])
    low, high, span = float(ends.min()), float(ends.max()), float(np.ptp(ends))
    top = 65535 if image.mode.startswith("I;16") or high > 255 else 255
    if image.mode == "F" and high <= 1:
        top = 1
    if span and top != 255 and (span <= top / 255 or span <= _NARROW * top < low):
        return low, span
    return 0, top


def _as_rgb(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    if levels is not None:
        values = (_values(image) - levels[0]) * (255 / levels[1])
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a shape that should end in C, H, W ends in H, W, C."""
    first, middle, last = shape[-3:]
    if last in CHANNEL_COUNTS:
        return first > 4
    return last <= _MAX_BANDS and 2 * last <= min(first, middle) and first > 4


def as_chw(image: object, sample: SampleRef = SOME_SAMPLE) -> Tensor:
    """View a PIL image, a CHW tensor or an HWC array as a plain CHW tensor on the CPU.

    An image that was decoded on a device is copied back, since the kernels run only on the CPU.
    """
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
    return (pixels if pixels.ndim == 3 else pixels[None]).cpu()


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
