"""Running a user's transforms, whichever library they are written for."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_collate.core.geometry import resize_geometry
from lit_collate.core.origin import Origin
from lit_collate.core.sample import Sample
from lit_collate.transforms.albumentations import AlbumentationsTransform, is_albumentations
from lit_collate.transforms.torchvision_v2 import apply_v2
from lit_collate.transforms.transform_warnings import unmoved_problem

_ROWS = "rows after the transform"


class UserTransforms:
    uses_global_rng = True
    needs_full_size = True

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.transforms = [adapt_transform(transform) for transform in transforms]

    def augment(self, sample: Sample, position: int | None, seed: int) -> Sample:
        for transform in self.transforms:
            if isinstance(transform, AlbumentationsTransform):
                sample.origin.warn(unmoved_problem(sample))
            fit_frame_to_image(sample)
            sample = apply_transform(sample, transform, position)[0]
        return sample


def adapt_transform(transform: Any) -> Any:
    """The form that `apply_transform` takes."""
    if type(transform).__module__ == "torchvision.transforms.transforms":
        raise TypeError(
            f"{type(transform).__name__} is of torchvision's first transforms, which cannot move "
            "boxes. Import it from torchvision.transforms.v2."
        )
    return AlbumentationsTransform(transform) if is_albumentations(transform) else transform


def fit_frame_to_image(sample: Sample) -> None:
    """An image from the cache is smaller than the frame of its boxes."""
    sample.begin_augmentation()
    image_size = sample.image.shape[1], sample.image.shape[2]
    if image_size != sample.size:
        sample.apply_geometry(resize_geometry(sample.size, image_size, "stretch"))


def apply_transform(
    sample: Sample, transform: Any, position: int | None
) -> tuple[Sample, np.ndarray | None]:
    """What a transform leaves of a valid sample, and the rows that it kept, if those are known."""
    rows: np.ndarray | None
    if isinstance(transform, AlbumentationsTransform):
        after, rows = transform.apply(sample, position)
        after.origin = Origin(sample.origin.id)
    else:
        after, rows = apply_v2(sample, transform, position)
    _carry_origin_over(sample, after)
    after.fields[_ROWS] = np.arange(len(after.boxes))
    after.clip_to_image()
    in_view = after.fields.pop(_ROWS)
    return after, None if rows is None else rows[in_view]


def _carry_origin_over(before: Sample, after: Sample) -> None:
    """Give the new sample the old one's record, with what the transform did added to it."""
    inside, origin = after.origin, before.origin  # a SquareResize in the transform makes a record
    removed = len(before.boxes) - len(after.boxes)
    for reason, count in inside.changes.items():
        origin.count(reason, count)
        if reason != "clipped":
            removed -= count
    origin.count("cut", max(0, removed))
    if inside.geometry is not None or after.size != before.size:
        origin.geometry = inside.geometry
    if inside.id is not None:
        origin.id = inside.id
    if len(after.boxes) and origin.keys_without_boxes is not None:  # the transform read them
        origin.keys_without_boxes, origin.warnings = None, ()
    after.origin = origin
