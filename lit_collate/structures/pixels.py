"""Images as ``(C, H, W)`` tensors, from any type and layout."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_collate.problems import SOME_SAMPLE, Code, SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.rgb import rgb_array
from lit_collate.structures.transport import empty_on_huge_pages

IMAGE_LAYOUT = Code(
    "image-layout",
    "error",
    meaning="An image is not `(C, H, W)`.",
    fix="Give tensors as `(C, H, W)`, and arrays as `(H, W, C)`.",
)

CHANNEL_COUNTS = (1, 3, 4)
_LEAST_TO_STREAM = 2**20
"""Fewer floats than this are best left in the processor's cache."""
_MAX_BANDS = 16
"""The most channels that an image is taken to have, when its layout is in doubt."""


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
        if dtype == torch.float32 and is_byte_batch(images):
            return bytes_to_floats(images)
        return images.to(dtype).div_(255)
    if images.dtype == torch.uint16:  # its white is past the largest float16
        return images.float().div_(65535).to(dtype)
    return images.to(dtype)


def is_byte_batch(images: Tensor) -> bool:
    """Whether `bytes_to_floats` takes these images."""
    is_plain = type(images) is Tensor and images.is_cpu and images.is_contiguous()
    return is_plain and images.ndim == 4 and images.dtype == torch.uint8


def bytes_to_floats(
    images: Tensor, mean: Sequence[float] = (0,), std: Sequence[float] = (1,)
) -> Tensor:
    """Give ``(images / 255 - mean) / std``, with one mean and std, or one for each channel.

    It works on this thread: torch's pool would compete with the threads that load.
    """
    floats = empty_on_huge_pages(images.shape, torch.float32)
    target, pixels = floats.numpy(), images.numpy()
    means, stds = np.array([mean, std], np.float32)
    if pixels.size < _LEAST_TO_STREAM:
        np.divide(pixels, np.float32(255), out=target)
        if means.any() or (stds != 1).any():
            target -= means[:, None, None]
            target /= stds[:, None, None]
    else:
        from lit_collate.structures.kernels import to_floats

        planes = -1, pixels[0, 0].size
        to_floats(target.reshape(planes), pixels.reshape(planes), means, stds)
    return floats
