"""The rules for one image of a batch."""

import math
from collections.abc import Iterator

from lit_collate.checks.expectations import Expectations
from lit_collate.inputs.batch_view import IMAGE_SIZE, SampleView
from lit_collate.problems.codes import Code, Problem
from lit_collate.structures.normalisation import BRIGHTEST_NORMALISED, IMAGE_RANGE, is_normalised
from lit_collate.structures.pixels import IMAGE_LAYOUT, is_channels_last

IMAGE_NOT_FINITE = Code(
    "image-not-finite",
    "error",
    meaning="A pixel is NaN or infinite.",
    fix="Look for a division by zero, such as a std of 0.",
)


def image_problems(sample: SampleView, expected: Expectations) -> Iterator[Problem]:
    image, shape, ref = sample.image, tuple(sample.image.shape), sample.ref
    if image.ndim != 3 or not image.numel():
        yield IMAGE_LAYOUT.error(
            f"{ref} has an image of shape {shape}. Give each as (C, H, W).", ref
        )
        return
    if is_channels_last(shape):
        yield IMAGE_LAYOUT.error(
            f"{ref} has an image of shape {shape}, with its channels last. Use image.permute(2, "
            "0, 1), or v2.ToImage().",
            ref,
        )
    if expected.size not in (None, sample.size):
        yield IMAGE_SIZE.error(
            f"{ref} has an image of {sample.size}, not {expected.size}. Resize(n) scales only the "
            f"shorter side: use SquareResize({expected.size}).",
            ref,
        )
    if not image.is_floating_point():
        return
    low, high = (float(value) for value in image.aminmax())
    # Without boxes or a detector this may be no photograph, so the range must fit 0..255.
    photograph = expected.normalises or sample.boxes is not None or (low >= 0 and high <= 256)
    if not (math.isfinite(low) and math.isfinite(high)):
        yield IMAGE_NOT_FINITE.error(
            f"{ref} has NaN or infinite pixels. Look for a division by zero, such as a std of 0.",
            ref,
        )
    elif expected.inputs is not None and not expected.inputs.takes_unit_range:
        return
    elif photograph and high > BRIGHTEST_NORMALISED:
        yield IMAGE_RANGE.error(
            f"{ref} has float pixels from {low:.3g} to {high:.3g}: they look like 0..255. Divide "
            "by 255, or use v2.ToDtype(torch.float32, scale=True).",
            ref,
        )
    elif expected.normalises and is_normalised(image):
        yield IMAGE_RANGE.error(
            f"{ref} has float pixels from {low:.3g} to {high:.3g}: they look normalised, and the "
            "model normalises them again. Remove Normalize; this model takes 0..1.",
            ref,
        )
