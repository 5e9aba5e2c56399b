"""The rules for one image of a batch."""

import math
from collections.abc import Iterator

from lit_collate.checks.batch_forms.base import SampleView
from lit_collate.checks.expectations import Expectations
from lit_collate.core.pixel_range import BRIGHTEST_NORMALISED, is_normalised
from lit_collate.core.pixels import is_channels_last
from lit_collate.core.problems import Problem, make_problem


def image_problems(sample: SampleView, expected: Expectations) -> Iterator[Problem]:
    image, shape, ref = sample.image, tuple(sample.image.shape), sample.ref
    if image.ndim != 3 or not image.numel():
        yield make_problem("image-layout", "axes", ref, shape=shape)
        return
    if is_channels_last(shape):
        yield make_problem("image-layout", "channels last", ref, shape=shape)
    if expected.size not in (None, sample.size):
        yield make_problem("image-size", "other", ref, size=sample.size, expected=expected.size)
    if not image.is_floating_point():
        return
    low, high = (float(value) for value in image.aminmax())
    # Without boxes or a detector this may be no photograph, so the range must fit 0..255.
    photograph = expected.normalises or sample.boxes is not None or (low >= 0 and high <= 256)
    if not (math.isfinite(low) and math.isfinite(high)):
        yield make_problem("image-not-finite", "any", ref)
    elif expected.inputs is not None and not expected.inputs.takes_unit_range:
        return
    elif photograph and high > BRIGHTEST_NORMALISED:
        yield make_problem("image-range", "0..255", ref, low=low, high=high)
    elif expected.normalises and is_normalised(image):
        yield make_problem("image-range", "normalised", ref, low=low, high=high)
