"""What the pipeline asks of an augmentation."""

from typing import Protocol

from lit_collate.core.sample import Sample
from lit_collate.core.types import SampleTransform


class Augmentation(Protocol):
    uses_global_rng: bool
    """Whether it draws from the global generators, which threads cannot share."""
    needs_full_size: bool
    """Whether it may enlarge a part of the image, which must then be decoded at its full size."""

    def augment(self, sample: Sample, position: int | None, seed: int) -> Sample: ...


def as_augmentation(transform: SampleTransform | None) -> Augmentation | None:
    """What a user gave as a transform, in the form that the pipeline calls."""
    from lit_collate.transforms.flip import DefaultFlip  # torchvision is slow to import
    from lit_collate.transforms.torchvision_v2 import V2Augmentation

    if transform is None or isinstance(transform, DefaultFlip):
        return transform
    return V2Augmentation(transform)
