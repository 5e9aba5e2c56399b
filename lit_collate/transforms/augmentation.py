"""What the pipeline asks of a transform that runs on one sample, ahead of the resize."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol, cast

from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.sample import Sample
from lit_collate.structures.targets import SampleTransform
from lit_collate.transforms.augment import Augment

AugmentLike = Augment | Mapping[str, Any] | SampleTransform
"""What ``augment=`` takes: an `Augment`, its arguments, or a v2 or albumentations transform."""


class PipelineTransform(Protocol):
    uses_global_rng: bool
    """Whether it draws from the global generators, which threads cannot share."""
    needs_full_size: bool
    """Whether it may enlarge a part of the image, which must then be decoded at its full size."""

    def apply(
        self, sample: Sample, position: int | None, seed: int, per_box: Collection[str]
    ) -> Sample:
        """``per_box`` names the fields that the user's step needs."""


def checked_augment(value: object) -> Augment | SampleTransform | None:
    if isinstance(value, Mapping):
        return Augment(**value)
    lacks_brackets = isinstance(value, type) or getattr(value, "__self__", None) is Augment
    if value is None or (callable(value) and not lacks_brackets):
        return cast(Augment | SampleTransform | None, value)
    raise INVALID_ARGUMENT.exception(
        f"augment={value!r} is no augmentation. Pass Augment(...), Augment.strong(), or a "
        "transform of torchvision's v2 or of albumentations, with several steps in their Compose. "
        "For none at all, pass Augment(flip=0).",
        kind=TypeError,
    )


def split_transforms(
    *given: Augment | SampleTransform | None, val_transforms: SampleTransform | None = None
) -> tuple[PipelineTransform | None, Augment | None]:
    """What runs on each sample, in the order given, and what runs on the batch. The default flip
    gives way to any other augmentation. ``val_transforms`` must leave pixels in the same range."""
    steps = [step for step in given if step is not None]
    augments = [step for step in steps if isinstance(step, Augment)]
    if len(augments) > 1:
        raise INVALID_ARGUMENT.exception(
            "There is an Augment in train_transforms and in augment=. Keep one."
        )
    augment = augments[0] if augments else None
    if len(steps) == len(augments) and val_transforms is None:
        return None, augment
    # torchvision is slow to import
    from lit_collate.transforms.pixel_range import RangeCheck
    from lit_collate.transforms.user_transforms import DefaultFlip, UserTransforms, adapt_transform

    transforms = [step for step in steps if not isinstance(step, Augment | DefaultFlip)]
    is_default = len(steps) == 1 and isinstance(steps[0], DefaultFlip)
    own = UserTransforms(steps if is_default else transforms)
    validation = [] if val_transforms is None else [adapt_transform(val_transforms)]
    own.range_check = RangeCheck.of(own.transforms if transforms else [], validation)
    if transforms or own.range_check.validation_rescales:
        return own, augment
    return cast(DefaultFlip, steps[0]) if is_default else None, augment
