"""The options ``mean=`` and ``std=``."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_collate.core.errors import SampleRef
from lit_collate.core.pixel_range import BRIGHTEST_NORMALISED, is_normalised
from lit_collate.core.pixels import as_float
from lit_collate.core.problems import Problem, batch_error, make_problem

PerChannel = float | Sequence[float]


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
            raise ValueError("Pass both mean= and std=, or neither.")
        means, stds = (np.asarray(values, float).reshape(-1) for values in (mean, std))
        if len(means) != len(stds) or not np.isfinite([means, stds]).all() or (stds <= 0).any():
            raise ValueError(
                f"mean={mean!r} and std={std!r} must each have one number per channel, with every "
                "std above 0."
            )
        return cls(tuple(means.tolist()), tuple(stds.tolist()))

    def check(self, images: Tensor) -> None:
        channels = images.shape[-3]
        if len(images) and len(self.mean) not in (1, channels):
            raise batch_error("image-range", "channels", values=len(self.mean), channels=channels)
        if not images.is_floating_point():
            self.check_scale()

    def range_problem(self, image: Tensor, sample: SampleRef) -> Problem | None:
        """A warning for a photograph's mean and std on pixels in 0..255, or normalised already."""
        suits_unit_range = all(0.2 < mean < 0.8 for mean in self.mean) and max(self.std) < 1
        if image.dtype == torch.uint8 or not image.numel() or not suits_unit_range:
            return None
        pixels = as_float(image)
        low, high = (float(value) for value in pixels.aminmax())
        if high < BRIGHTEST_NORMALISED and not (low < -0.9 and is_normalised(pixels)):
            return None
        return make_problem("image-range", "not 0..1", sample, low=low, high=high)

    def check_scale(self) -> None:
        if max(self.mean) > 1:
            raise ValueError(
                f"mean={list(self.mean)} is for pixels in 0..255, and they are rescaled to 0..1 "
                "first. Divide mean and std by 255."
            )

    def apply(self, images: Tensor) -> Tensor:
        if not len(images):
            return images
        mean, std = self._as_tensors(images)
        return (images - mean).div_(std)

    def undo(self, images: Tensor) -> Tensor:
        mean, std = self._as_tensors(images)
        return images * std + mean

    def _as_tensors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = images.new_tensor(self.mean), images.new_tensor(self.std)
        return mean[:, None, None], std[:, None, None]
