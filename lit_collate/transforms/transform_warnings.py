"""Where an augmentation does not do what its user expects."""

from collections.abc import Iterator

from lit_collate.problems import Code, Problem

TRANSFORM_UNDONE = Code(
    "transform-undone",
    "warning",
    meaning="A step of the augmentation does not do what it seems to.",
    fix="Use the option or the step that the message names.",
)
STAGE_MISMATCH = Code(
    "stage-mismatch",
    "error or warning",
    meaning="Images are prepared differently in training and in another stage. Another range of "
    "pixels is an error, and 2 times the size is a warning.",
    fix="Prepare the images in the same way in every stage.",
)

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
            yield TRANSFORM_UNDONE.warning(
                f"{name} changes the image's size, and the resize that follows changes it back. "
                "Use augment=Augment(scale=(0.5, 1.5)), or crop to a fixed size after it.",
                cause="resize",
            )
        if is_cached and name in _IN_PIXELS and not earlier & _RESIZES:
            yield TRANSFORM_UNDONE.warning(
                f"{name} counts in pixels, and with cache=True it gets the resized image, so it "
                "covers another share of the image than without the cache. Use Augment(scale=, "
                "translate=), resize first, or leave the cache off.",
                cause="cache",
            )


def _step_names(transform: object) -> Iterator[str]:
    steps = getattr(transform, "transforms", None)
    if not hasattr(steps, "__iter__"):
        yield type(transform).__name__
        return
    for step in steps:  # type: ignore[union-attr]
        yield from _step_names(step)
