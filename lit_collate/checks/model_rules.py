"""The rules that need a recognised model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lit_collate.checks.options import Expectations
from lit_collate.inputs.batch_view import BatchView, SampleView
from lit_collate.models.adapters.base import IMAGE_CHANNELS, IMAGE_DTYPE, MODEL_SIZE, ModelInputs
from lit_collate.problems.codes import Code, Problem, make_problem
from lit_collate.structures.geometry import Size
from lit_collate.structures.normalisation import BRIGHTEST_NORMALISED, is_flat, is_normalised
from lit_collate.structures.pixels import is_channels_last
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH

FIELD_MISSING = Code(
    "field-missing",
    "error",
    meaning="The model needs labels, masks or keypoints that the targets lack.",
    fix="TODO",
)

_MOST_ENLARGED = 3.0
"""torchvision's default of 800 px enlarges Pascal VOC's photographs up to 2.7 times."""
_MOST_OFF_BUILT_SIZE = 2.0

_LEAST_SIZE_RATIO = 2.0
"""Training at several scales stays under this."""


def input_problems(
    sample: SampleView, expected: Expectations, converts_images: bool
) -> Iterator[Problem]:
    """What the model would raise on, and boxes that it would misread."""
    if (inputs := expected.inputs) is None or not expected.goes_straight_in:
        return
    image, ref = sample.image, sample.ref
    is_double = image.dtype == torch.float64 and inputs.dtype != torch.float64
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
    elif is_double:
        yield IMAGE_DTYPE.error(
            f"{ref} has an image of torch.float64, and the model's weights are {inputs.dtype}. "
            "NumPy's pixels / 255 gives that: call .float() on the image.",
            ref,
        )
    elif expected.has_failed and image.is_floating_point() and image.dtype != inputs.dtype:
        yield IMAGE_DTYPE.error(
            f"{ref} has an image of {image.dtype}, and the model's weights are {inputs.dtype}. "
            "Without mixed precision they must be the same.",
            ref,
        )
    has_channels_first = image.ndim == 3 and not is_channels_last(tuple(image.shape))
    if has_channels_first and inputs.channels and len(image) not in inputs.channels:
        yield IMAGE_CHANNELS.error(
            f"{ref} has an image of {len(image)} channels, and the model takes "
            f'{max(inputs.channels)}. Open images with .convert("RGB"), or build the model for '
            "these channels.",
            ref,
        )
    if not expected.training or sample.target is None:
        return
    if sample.box_format != "xyxy":
        code = "box-normalised" if sample.box_format.endswith("n") else "box-inverted"
        yield make_problem(code, "not the model's", ref, format=sample.box_format)
    for name in inputs.fields:
        if (value := sample.target.get(name)) is None:
            yield FIELD_MISSING.error(
                f'{ref} has no "{name}", which the model needs in training. It has '
                f"{list(sample.target)}. Add that field, or use a model that does not need it.",
                ref,
            )
        elif not isinstance(value, Tensor):
            code = {"boxes": "box-dtype", "labels": "label-dtype"}.get(name, "field-missing")
            yield make_problem(code, "no tensor", ref, name=name, kind=type(value).__name__)


def size_problems(batch: BatchView, expected: Expectations) -> Iterator[Problem]:
    """Judged by the largest image, since a crop may make any one of them small."""
    sizes = [sample.size for sample in batch.samples if sample.image.numel()]
    if (inputs := expected.inputs) is None or not sizes:
        return
    size = max(sizes, key=mean_side)
    resized, built_for = inputs.resize(size), inputs.built_for
    if mean_side(resized) > _MOST_ENLARGED * mean_side(size):
        yield MODEL_SIZE.warning(
            f"the model enlarges images of {size} to {resized}, which is slow and adds no detail. "
            f"Build it with min_size={min(size)}, max_size={max(size)}, or load larger images."
        )
    elif built_for is not None and size_ratio(size, built_for) > _MOST_OFF_BUILT_SIZE:
        yield MODEL_SIZE.warning(
            f"the model was built for images of {built_for} and gets {size}, so objects are not "
            "of the sizes that it learns or has learnt. Give the data and build_detector the same "
            "size."
        )


def mean_side(size: Size) -> float:
    return math.sqrt(size[0] * size[1])


def size_ratio(one: Size, other: Size) -> float:
    """How many times larger objects are at the larger of two sizes."""
    smaller, larger = sorted([mean_side(one), mean_side(other)])
    return larger / smaller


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
