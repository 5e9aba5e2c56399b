"""Where an augmentation does not do what its user expects."""

from collections.abc import Iterator

from lit_collate.core.problems import Problem, make_problem
from lit_collate.core.sample import Sample
from lit_collate.transforms.augment import Augment

# By name, which torchvision and albumentations mostly share.
_RANDOM_SIZES = {"ScaleJitter", "RandomResize", "RandomShortestSize", "RandomScale"}
_IN_PIXELS = {"RandomCrop", "CenterCrop", "Crop", "Pad", "PadIfNeeded", "AtLeastOneBBoxRandomCrop"}
_RESIZES = {"Resize", "RandomResizedCrop", "LongestMaxSize", "SmallestMaxSize", "SquareResize"}
_RESIZES |= _RANDOM_SIZES - {"RandomScale"}


def transform_problems(transform: object, is_cached: bool) -> Iterator[Problem]:
    names = list(_step_names(transform))
    for position, name in enumerate(names):
        earlier, later = set(names[:position]), set(names[position + 1 :])
        if name in _RANDOM_SIZES and not later & _IN_PIXELS:
            yield make_problem("transform-undone", "resize", name=name)
        if is_cached and name in _IN_PIXELS and not earlier & _RESIZES:
            yield make_problem("transform-undone", "cache", name=name)


def normalising_problems(training: object, evaluation: object = None) -> Iterator[Problem]:
    if "Normalize" in _step_names(training) and "Normalize" not in _step_names(evaluation):
        yield make_problem("stage-mismatch", "Normalize")


def unmoved_problem(sample: Sample) -> Problem | None:
    """For an array in ``meta`` that is of the image's size, or has a row for each box."""
    for name, value in sample.meta.items():
        shape = tuple(getattr(value, "shape", ()))
        is_size = "size" in str(name) or "shape" in str(name)
        has_rows = len(sample.boxes) > 1 and shape[:1] == (len(sample.boxes),) and not is_size
        if shape[-2:] == sample.size or has_rows:
            return make_problem("transform-undone", "unmoved", name=name, shape=shape)
    return None


def unflipped_problem(sample: Sample, augment: Augment) -> Problem | None:
    if "keypoints" in sample.fields and (augment.flip or augment.vflip):
        return make_problem("transform-undone", "keypoints")
    return None


def _step_names(transform: object) -> Iterator[str]:
    steps = getattr(transform, "transforms", None)
    if not hasattr(steps, "__iter__"):
        yield type(transform).__name__
        return
    for step in steps:  # type: ignore[union-attr]
        yield from _step_names(step)
