"""Normalising images by ``mean=`` and ``std=``, and telling which range their pixels are in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lit_collate.problems import INVALID_ARGUMENT, Code, SampleRef
from lit_collate.structures.devices import constant
from lit_collate.structures.pixels import as_float, bytes_to_floats, is_byte_batch

IMAGE_RANGE = Code(
    "image-range",
    "error",
    meaning="Pixels are not in the range that the model takes.",
    fix="Give uint8 pixels or floats in 0..1, and normalise them in one place only.",
)

BRIGHTEST_NORMALISED = 20.0
_LOWEST, _HIGHEST = -0.2, 1.5
"""A resize or mild noise takes pixels of 0..1 no further than this."""
_MOST_NOISE = 0.3
"""``RandomErasing`` fills up to a third of an image, and half of its noise is out of range."""
_LIKE_NEIGHBOURS = 0.7
_PLAINLY_NEGATIVE = -0.6
_JUDGED_ROWS = 32
_FLATTEST = 0.02
"""The range of an image that was divided by 255 twice, also if it was normalised after that."""

PerChannel = float | Sequence[float]


def is_normalised(image: Tensor) -> bool:
    """Whether a mean was subtracted. Noise leaves 0..1 too, but in scattered pixels."""
    side = (image > _HIGHEST).to(torch.int8) - (image < _LOWEST).to(torch.int8)
    outside = side != 0
    if not outside.any():
        return False
    like_neighbour = (side == side.roll(1, dims=-1))[outside].float().mean()
    return bool(outside.float().mean() > _MOST_NOISE or like_neighbour > _LIKE_NEIGHBOURS)


def other_range(image: Tensor) -> Literal["normalised", "in 0..255"] | None:
    """The range of an image that is plainly not in 0..1 as floats, judged by some of its rows."""
    if image.dtype in (torch.uint8, torch.uint16) or not image.numel():
        return None
    rows = image.detach()[:, :: max(1, image.shape[1] // _JUDGED_ROWS)].float()
    low, high = (float(value) for value in rows.aminmax())
    if low < _PLAINLY_NEGATIVE and is_normalised(rows):
        return "normalised"
    return "in 0..255" if high > BRIGHTEST_NORMALISED else None


def channel_range(image: Tensor) -> float:
    """The widest range of any channel of a ``(C, H, W)`` image."""
    low, high = image.flatten(1).float().aminmax(dim=1)
    return float((high - low).max())


def is_flat(image: Tensor) -> bool:
    return channel_range(image) <= (_FLATTEST if image.is_floating_point() else 1)


@dataclass(frozen=True)
class Normalisation:
    """``(pixels - mean) / std``, for pixels in 0..1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: PerChannel | None, std: PerChannel | None) -> "Normalisation | None":
        if mean is None and std is None:
            return None
        if mean is None or std is None:
            raise INVALID_ARGUMENT.exception("Pass both mean= and std=, or neither.")
        means, stds = (np.asarray(values, float).reshape(-1) for values in (mean, std))
        if len(means) != len(stds) or not np.isfinite([means, stds]).all() or (stds <= 0).any():
            raise INVALID_ARGUMENT.exception(
                f"mean={mean!r} and std={std!r} must each have one number per channel, with every "
                "std above 0."
            )
        return cls(tuple(means.tolist()), tuple(stds.tolist()))

    def check(self, images: Tensor) -> None:
        channels = images.shape[-3]
        if len(images) and len(self.mean) not in (1, channels):
            raise IMAGE_RANGE.exception(
                f"mean= and std= have {len(self.mean)} values, and the images have {channels} "
                "channels. Give one value per channel."
            )
        if not images.is_floating_point():
            self.check_scale()

    def check_range(self, image: Tensor, sample: SampleRef) -> None:
        """Refuse pixels that are in 0..255 or are normalised, if the mean and std are for 0..1."""
        suits_unit_range = all(0.2 < mean < 0.8 for mean in self.mean) and max(self.std) < 1
        if suits_unit_range and (found := other_range(image)):
            raise IMAGE_RANGE.exception(
                f"{sample} has pixels that are {found}, and mean= and std= are for pixels in 0..1. "
                "Give uint8 pixels or floats in 0..1, and remove any other Normalize.",
                sample,
            )

    def check_scale(self) -> None:
        if max(self.mean) > 1:
            raise INVALID_ARGUMENT.exception(
                f"mean={list(self.mean)} is for pixels in 0..255, and they are rescaled to 0..1 "
                "first. Divide mean and std by 255."
            )

    def apply(self, images: Tensor) -> Tensor:
        if not len(images):
            return images
        mean, std = self._as_tensors(images)
        return (images - mean).div_(std)

    def to_floats(self, images: Tensor) -> Tensor:
        """Give images of any dtype as normalised float32. Bytes on the CPU take only one pass."""
        if is_byte_batch(images) and len(self.mean) in (1, images.shape[1]):
            return bytes_to_floats(images, self.mean, self.std)
        return self.apply(as_float(images))

    def undo(self, images: Tensor) -> Tensor:
        mean, std = self._as_tensors(images)
        return images * std + mean

    def _as_tensors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = constant(self.mean, images), constant(self.std, images)
        return mean[:, None, None], std[:, None, None]
