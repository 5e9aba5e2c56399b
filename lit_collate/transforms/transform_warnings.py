"""Steps of a user's transform that do not do here what their author expects."""

from collections.abc import Iterator

from lit_collate.core.problems import Problem, make_problem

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


def _step_names(transform: object) -> Iterator[str]:
    steps = getattr(transform, "transforms", None)
    if not hasattr(steps, "__iter__"):
        yield type(transform).__name__
        return
    for step in steps:  # type: ignore[union-attr]
        yield from _step_names(step)
