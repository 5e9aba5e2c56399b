"""The rules that need a recognised model."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lit_collate.checks.batch_forms.base import BatchView, SampleView
from lit_collate.checks.expectations import Expectations
from lit_collate.core.geometry import Size
from lit_collate.core.pixels import is_channels_last
from lit_collate.core.problems import Problem, make_problem

_MOST_ENLARGED = 3.0
"""torchvision's default of 800 px enlarges Pascal VOC's photographs up to 2.7 times."""
_MOST_OFF_BUILT_SIZE = 2.0


def input_problems(
    sample: SampleView, expected: Expectations, converts_images: bool
) -> Iterator[Problem]:
    """What the model would raise on, and boxes that it would misread."""
    if (inputs := expected.inputs) is None or not expected.goes_straight_in:
        return
    image, ref = sample.image, sample.ref
    is_double = image.dtype == torch.float64 and inputs.dtype != torch.float64
    if not issubclass(sample.image_type, Tensor):
        yield make_problem("image-dtype", "no tensor", ref, kind=sample.image_type.__name__)
    elif not converts_images and not image.is_floating_point():
        yield make_problem("image-dtype", "integers", ref, dtype=image.dtype)
    elif is_double:
        yield make_problem("image-dtype", "double", ref, expected=inputs.dtype)
    elif expected.has_failed and image.is_floating_point() and image.dtype != inputs.dtype:
        yield make_problem("image-dtype", "half", ref, dtype=image.dtype, expected=inputs.dtype)
    has_channels_first = image.ndim == 3 and not is_channels_last(tuple(image.shape))
    if has_channels_first and inputs.channels and len(image) not in inputs.channels:
        facts = {"channels": len(image), "expected": max(inputs.channels)}
        yield make_problem("image-channels", "any", ref, **facts)
    if not expected.training or sample.target is None:
        return
    if sample.box_format != "xyxy":
        code = "box-normalised" if sample.box_format.endswith("n") else "box-inverted"
        yield make_problem(code, "not the model's", ref, format=sample.box_format)
    for name in inputs.fields:
        if (value := sample.target.get(name)) is None:
            yield make_problem("field-missing", "any", ref, name=name, keys=list(sample.target))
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
        facts = {"size": size, "resized": resized, "shorter": min(size), "longer": max(size)}
        yield make_problem("model-size", "enlarges", None, **facts)
    elif built_for is not None and size_ratio(size, built_for) > _MOST_OFF_BUILT_SIZE:
        yield make_problem("model-size", "built for another", size=size, built_for=built_for)


def mean_side(size: Size) -> float:
    return math.sqrt(size[0] * size[1])


def size_ratio(one: Size, other: Size) -> float:
    """How many times larger objects are at the larger of two sizes."""
    smaller, larger = sorted([mean_side(one), mean_side(other)])
    return larger / smaller
