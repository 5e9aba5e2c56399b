"""The rules that compare a batch with a recognised detector, and with the other stages."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lit_collate.checks.expectations import Expectations
from lit_collate.checks.sample_rules import BOX_DTYPE, UNLESS_CONVERTED
from lit_collate.inputs.annotations import LABEL_DTYPE
from lit_collate.inputs.batch_view import BatchView, SampleView
from lit_collate.models.adapters.base import (
    FIELD_MISSING,
    IMAGE_CHANNELS,
    IMAGE_DTYPE,
    MODEL_SIZE,
    ModelInputs,
)
from lit_collate.problems import Problem, SampleRef
from lit_collate.structures.box_problems import BOX_INVERTED, BOX_NORMALISED
from lit_collate.structures.geometry import Size
from lit_collate.structures.normalisation import BRIGHTEST_NORMALISED, is_flat, is_normalised
from lit_collate.structures.pixels import is_channels_last
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH

_LIBRARIES = ("lit_collate", "fastai_ext", "lightning", "fastai", "torchvision")
_MOST_ENLARGED = 3.0
"""torchvision's default of 800 px enlarges Pascal VOC's images up to 2.7 times."""
_MOST_OFF_BUILT_SIZE = 2.0

_LEAST_SIZE_RATIO = 2.0
"""Training at several scales stays under this."""


def is_library_code(*definitions: object) -> bool:
    """Whether these classes and methods all belong to libraries that we know to convert no batch.

    The frameworks' validators use it to tell that a batch goes straight into the detector.
    """
    modules = (str(getattr(definition, "__module__", "")) for definition in definitions)
    return all(module.partition(".")[0] in _LIBRARIES for module in modules)


def input_problems(
    sample: SampleView, expected: Expectations, converts_images: bool
) -> Iterator[Problem]:
    """Check that the detector can take a sample.

    If the user's step may convert the batch, what the detector would raise on is reported only once
    it has raised. What it would misread in silence is reported if it gets that unconverted.
    """
    if (inputs := expected.inputs) is None:
        return
    is_certain = expected.goes_straight_in or expected.has_failed
    if is_certain:
        yield from _image_problems(sample, inputs, converts_images, expected.has_failed)
    if expected.training and sample.target is not None:
        yield from _box_format_problems(sample, is_certain)
        if is_certain:
            yield from _field_problems(sample.target, inputs, sample.ref)


def _image_problems(
    sample: SampleView, inputs: ModelInputs, converts_images: bool, has_failed: bool
) -> Iterator[Problem]:
    image, ref = sample.image, sample.ref
    if not issubclass(sample.image_type, Tensor):
        yield IMAGE_DTYPE.error(
            f"{ref} has a {sample.image_type.__name__} as its image, and the model takes tensors. "
            "Use v2.ToImage() and v2.ToDtype(torch.float32, scale=True).",
            ref,
        )
    elif not converts_images and not image.is_floating_point():
        yield IMAGE_DTYPE.error(
            f"{ref} has an image of {image.dtype}, and the model takes floats in 0..1. Use "
            "v2.ToDtype(torch.float32, scale=True).",
            ref,
        )
    elif image.is_floating_point() and image.dtype != inputs.dtype:
        found = f"{ref} has an image of {image.dtype}, and the model's weights are {inputs.dtype}."
        if image.dtype == torch.float64:
            fix = "Dividing NumPy's pixels by 255 gives float64: call .float() on the image."
            yield IMAGE_DTYPE.error(f"{found} {fix}", ref)
        elif has_failed:
            yield IMAGE_DTYPE.error(f"{found} Without mixed precision they must be the same.", ref)
    has_channels_first = image.ndim == 3 and not is_channels_last(tuple(image.shape))
    if has_channels_first and inputs.channels and len(image) not in inputs.channels:
        yield IMAGE_CHANNELS.error(
            f"{ref} has an image of {len(image)} channels, and the model takes "
            f'{max(inputs.channels)}. Open images with .convert("RGB"), or build the model for '
            "these channels.",
            ref,
        )


def _box_format_problems(sample: SampleView, is_certain: bool) -> Iterator[Problem]:
    if sample.box_format == "xyxy":
        return
    code = BOX_NORMALISED if sample.box_format.endswith("n") else BOX_INVERTED
    message = (
        f"{sample.ref} has boxes as {sample.box_format}, and the model reads all boxes as corners "
        "in pixels. Convert them in the dataset, or with the box_format of a DetectionCollate"
    )
    numbers = sample.box_numbers()
    if is_certain:
        yield code.error(f"{message}.", sample.ref)
    elif numbers is not None and len(numbers) and (numbers[:, 2:] > numbers[:, :2]).all():
        # They pass for corners, so the detector would not raise.
        yield code.error(f"{message}.", sample.ref, UNLESS_CONVERTED)


def _field_problems(
    target: Mapping[str, object], inputs: ModelInputs, ref: SampleRef
) -> Iterator[Problem]:
    for name in inputs.fields:
        if (value := target.get(name)) is None:
            yield FIELD_MISSING.error(
                f'{ref} has no "{name}", which the model needs in training. It has '
                f"{list(target)}. Add that field, or use a model that does not need it.",
                ref,
            )
        elif not isinstance(value, Tensor):
            code = {"boxes": BOX_DTYPE, "labels": LABEL_DTYPE}.get(name, FIELD_MISSING)
            yield code.error(
                f'{ref} has a {type(value).__name__} as its "{name}", and the model takes tensors. '
                "Convert it with torch.as_tensor.",
                ref,
            )


def size_problems(batch: BatchView, expected: Expectations) -> Iterator[Problem]:
    """Compare the size of the largest image with the model's. Others may be small crops."""
    sizes = [sample.size for sample in batch.samples if sample.image.numel()]
    if (inputs := expected.inputs) is None or not sizes:
        return
    size = max(sizes, key=_mean_side)
    resized, built_for = inputs.resize(size), inputs.built_for
    if _mean_side(resized) > _MOST_ENLARGED * _mean_side(size):
        yield MODEL_SIZE.warning(
            f"the model enlarges images of {size} to {resized}, which is slow and adds no detail. "
            f"Build it with min_size={min(size)}, max_size={max(size)}, or load larger images."
        )
    elif built_for is not None and _size_ratio(size, built_for) > _MOST_OFF_BUILT_SIZE:
        yield MODEL_SIZE.warning(
            f"the model was built for images of {built_for} and gets {size}, so objects do not "
            "have the sizes that it expects. Give the data and build_detector the same size."
        )


def _mean_side(size: Size) -> float:
    return math.sqrt(size[0] * size[1])


def _size_ratio(one: Size, other: Size) -> float:
    """How many times larger objects are at the larger of two sizes."""
    smaller, larger = sorted([_mean_side(one), _mean_side(other)])
    return larger / smaller


class StageSummary(NamedTuple):
    """What a stage's first batch shows about its images."""

    sizes: set[Size]
    """As the model works on them, after its own resize."""
    has_one_size: bool
    pixels: str | None
    """Their range in words, or None if one batch cannot tell."""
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


def stage_mismatches(training: StageSummary, other: StageSummary, stage: str) -> Iterator[Problem]:
    """Compare the images of training with those of validation, test or prediction."""
    if training.pixels and other.pixels and training.pixels != other.pixels:
        yield STAGE_MISMATCH.error(
            f"pixels are {training.pixels} in training and {other.pixels} in {stage}. Scale and "
            "normalise every split in the same way."
        )
    # Classifiers and segmenters often train on crops of what they are tested on.
    if training.has_boxes and training.has_one_size and other.sizes:
        (trained,) = training.sizes
        found = min(other.sizes, key=lambda size: _size_ratio(trained, size))
        if _size_ratio(trained, found) >= _LEAST_SIZE_RATIO:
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
