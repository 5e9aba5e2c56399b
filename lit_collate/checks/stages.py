"""Comparing the images of training with those of validation, test and prediction."""

from collections.abc import Iterator
from typing import NamedTuple

from lit_collate.checks.model_rules import size_ratio
from lit_collate.inputs.batch_view import BatchView
from lit_collate.models.adapters.base import ModelInputs
from lit_collate.problems.codes import Problem
from lit_collate.structures.geometry import Size
from lit_collate.structures.normalisation import BRIGHTEST_NORMALISED, is_flat, is_normalised
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH

_LEAST_SIZE_RATIO = 2.0
"""Training at several scales stays under this."""


class StageSummary(NamedTuple):
    """What a stage's first batch shows. None is for what one batch cannot tell."""

    sizes: set[Size]
    """As the model works on them, after its own resize."""
    has_one_size: bool
    pixels: str | None
    has_boxes: bool

    @classmethod
    def of(cls, batch: BatchView, inputs: ModelInputs | None) -> "StageSummary":
        sizes = {sample.size for sample in batch.samples if sample.image.numel()}
        has_one_size = len(sizes) == 1 and (len(batch.samples) > 1 or inputs is not None)
        if inputs is not None:
            sizes = set(map(inputs.resize, sizes))
        return cls(
            sizes, has_one_size and not batch.is_augmented, _pixel_range(batch), batch.has_boxes
        )


def mismatches(training: StageSummary, other: StageSummary, stage: str) -> Iterator[Problem]:
    if training.pixels and other.pixels and training.pixels != other.pixels:
        yield STAGE_MISMATCH.warning(
            f"pixels are {training.pixels} in training and {other.pixels} in {stage}. Scale and "
            "normalise every split in the same way."
        )
    # Classifiers and segmenters often train on crops of what they are tested on.
    if training.has_boxes and training.has_one_size and other.sizes:
        (trained,) = training.sizes
        found = min(other.sizes, key=lambda size: size_ratio(trained, size))
        if size_ratio(trained, found) >= _LEAST_SIZE_RATIO:
            yield STAGE_MISMATCH.warning(
                f"the model sees images at {trained} in training and at {found} in {stage}. A "
                "detector finds objects of the sizes that it has learnt: use one size."
            )


def _pixel_range(batch: BatchView) -> str | None:
    images = [s.image for s in batch.samples if s.image.ndim == 3 and s.image.numel()]
    if all(map(is_flat, images)):
        return None
    if not images[0].is_floating_point():
        return "in 0..1" if batch.converts_images else "in 0..255"
    low = min(float(image.min()) for image in images)
    high = max(float(image.max()) for image in images)
    if high > BRIGHTEST_NORMALISED:
        return "in 0..255" if low >= 0 else "normalised"
    if any(map(is_normalised, images)):
        return "normalised"
    return "in 0..1" if low > -0.01 and high < 1.01 else None
