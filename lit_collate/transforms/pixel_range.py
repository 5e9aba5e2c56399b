"""Refusing transforms that give training another range of pixels than validation."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lit_collate.inputs.seeding import seeded
from lit_collate.problems import SampleRef
from lit_collate.structures.normalisation import other_range
from lit_collate.structures.pixels import as_float
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.sample import Sample
from lit_collate.transforms.albumentations import AlbumentationsTransform
from lit_collate.transforms.torchvision_v2 import V2Transform
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH

Adapted = AlbumentationsTransform | V2Transform

_TRIALS = 4
_TOLERANCE = 0.05
_OTHER_MEAN = 0.5
"""Black moves by less than this, after normalising, under a step that evens out the contrast."""


class _Levels(NamedTuple):
    """The darkest and the brightest value that transforms make of a nearly black image."""

    low: float
    high: float

    @property
    def are_rescaled(self) -> bool:
        return self.low < -_TOLERANCE or self.high > 1.5


@dataclass(frozen=True)
class RangeCheck:
    """What trying the transforms on a nearly black image has shown. None is unknown."""

    validation_rescales: bool | None = False
    training_rescales: bool | None = None
    means_differ: bool = False
    """Whether training always subtracts a mean, and validation another one or none."""

    @classmethod
    def of(cls, training: Sequence[Adapted], validation: Sequence[Adapted]) -> Self:
        if (val := _try(validation, seed=0)) is None:
            return cls(validation_rescales=None)
        # A user's function may count or record its calls, so it is tried only with good reason.
        if not val.are_rescaled and not all(step.tells_rows for step in training):
            return cls()
        trials = [levels for seed in range(_TRIALS) if (levels := _try(training, seed))]
        if len(trials) < _TRIALS:
            return cls(val.are_rescaled)
        lows, highs = zip(*trials)
        subtracts = max(highs) < -_TOLERANCE and max(lows) - min(lows) < _TOLERANCE
        means_differ = subtracts and (not val.are_rescaled or abs(lows[0] - val.low) > _OTHER_MEAN)
        return cls(val.are_rescaled, any(one.are_rescaled for one in trials), means_differ)

    def check(self, given: Tensor, result: Tensor, ref: SampleRef) -> None:
        """Judge an image before and after the transforms of training."""
        if self.means_differ:
            fault = f"The augmentation normalises {ref}, and validation does not in the same way."
        elif self.validation_rescales is False and other_range(result) and not other_range(given):
            fault = f"The augmentation leaves {ref} {other_range(result)}, in training only."
        elif self.validation_rescales and self._is_plain(given, result):
            fault = f"val_transforms rescales the pixels, and those of {ref} in training are not."
        else:
            return
        raise STAGE_MISMATCH.exception(
            f"{fault} Take out Normalize, and leave pixels as uint8 or in 0..1. If the model needs "
            "normalised input, pass mean= and std=, which serve every split.",
            ref,
        )

    def _is_plain(self, given: Tensor, result: Tensor) -> bool:
        """Whether neither the transforms nor the dataset itself rescaled the image."""
        if not result.is_floating_point():
            return True
        low, high = as_float(given).aminmax()
        return self.training_rescales is False and bool(low >= 0 and high <= 1)


def _try(transforms: Sequence[Adapted], seed: int) -> _Levels | None:
    """None if the transforms fail on such an image."""
    image = torch.zeros((3, 64, 64), dtype=torch.uint8)
    image[..., 32:] = 2
    boxes, labels = np.array([[16, 16, 48, 48]], np.float32), np.ones(1, np.int64)
    for pixels in (image, image / 255):
        sample = Sample(pixels, (64, 64), boxes, labels, {}, {}, SampleRecord())
        with contextlib.suppress(Exception), seeded(seed):
            for transform in transforms:
                sample = transform.apply(sample, None, ())[0]
            return _Levels(*map(float, as_float(sample.image).aminmax()))
    return None
