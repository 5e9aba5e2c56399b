"""Running a user's transforms, whichever library they are written for."""

import contextlib
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torchvision.transforms import v2

from lit_collate.inputs.seeding import is_albumentations, seeded
from lit_collate.problems import INVALID_ARGUMENT, SampleRef
from lit_collate.structures.geometry import resize_geometry
from lit_collate.structures.normalisation import other_range
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import SampleTransform
from lit_collate.transforms.albumentations import AlbumentationsTransform
from lit_collate.transforms.left_behind import image_sized, unmoved_error
from lit_collate.transforms.torchvision_v2 import V2Transform
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH

Adapted = AlbumentationsTransform | V2Transform
_ROWS = "rows after the transform"


class UserTransforms:
    """The transforms of training, one after the other."""

    uses_global_rng = True
    needs_full_size = True

    val_range: str | None = None  # one that an earlier release stored lacks it

    def __init__(self, transforms: Sequence[SampleTransform], val_range: str | None = None) -> None:
        self.val_range = val_range
        """What `range_after` gave for ``val_transforms``."""
        self.transforms = [adapt_transform(transform) for transform in transforms]
        self.own_code = [transform for transform in transforms if not is_albumentations(transform)]
        """Where a `SampleSeeder` finds the albumentations pipelines that they hold."""

    def apply(
        self, sample: Sample, position: int | None, seed: int, per_box: Collection[str]
    ) -> Sample:
        given = sample.image
        for transform in self.transforms:
            fit_frame_to_image(sample)
            if not transform.tells_rows and "iscrowd" not in per_box:
                sample.drop_crowds()  # their flag is about to be lost
            before, sample = sample, apply_transform(sample, transform, position, per_box)[0]
            for name in image_sized(before):
                if sample.meta.get(name) is before.meta[name] and not only_filtered(before, sample):
                    raise unmoved_error(before, name)
        self._check_range(given, sample.image, sample.ref(position))
        return sample

    def _check_range(self, given: torch.Tensor, result: torch.Tensor, ref: SampleRef) -> None:
        """Refuse to give training another range of pixels than validation gets."""
        if self.val_range is None and (found := other_range(result)) and not other_range(given):
            fault = f"The augmentation leaves the pixels of {ref} {found}, in training only."
        elif self.val_range == "normalised" and result.dtype == torch.uint8:
            fault = f"val_transforms normalises the pixels, and those of {ref} in training are not."
        else:
            return
        raise STAGE_MISMATCH.exception(
            f"{fault} Take out Normalize, and leave pixels as uint8 or in 0..1. If the model needs "
            "normalised input, pass mean= and std=, which serve every split.",
            ref,
        )


def range_after(transform: SampleTransform) -> str | None:
    """The `other_range` of what a transform makes of a black and white image."""
    image = torch.zeros((3, 64, 64), dtype=torch.uint8)
    image[..., 32:] = 255
    boxes, labels = np.array([[16, 16, 48, 48]], np.float32), np.ones(1, np.int64)
    for pixels in (image, image / 255):
        sample = Sample(pixels, (64, 64), boxes, labels, {}, {}, SampleRecord())
        with contextlib.suppress(Exception), seeded(0):
            return other_range(adapt_transform(transform).apply(sample, None, ())[0].image)
    return "unknown"


def only_filtered(before: Sample, after: Sample) -> bool:
    """Whether the image has its size, and every box that is left is where it was."""
    known = set(map(tuple, before.boxes.tolist()))
    return after.size == before.size and known.issuperset(map(tuple, after.boxes.tolist()))


def adapt_transform(transform: SampleTransform) -> Adapted:
    if type(transform).__module__ == "torchvision.transforms.transforms":
        raise INVALID_ARGUMENT.exception(
            f"{type(transform).__name__} is of torchvision's first transforms, which cannot move "
            "boxes. Import it from torchvision.transforms.v2.",
            kind=TypeError,
        )
    if is_albumentations(transform):
        return AlbumentationsTransform(transform)
    return V2Transform(transform)


def fit_frame_to_image(sample: Sample) -> None:
    """An image from the cache is smaller than the frame of its boxes."""
    sample.begin_augmentation()
    image_size = sample.image.shape[1], sample.image.shape[2]
    if image_size != sample.size:
        sample.apply_geometry(resize_geometry(sample.size, image_size, "stretch"))


def apply_transform(
    sample: Sample, transform: Adapted, position: int | None, per_box: Collection[str]
) -> tuple[Sample, np.ndarray | None]:
    """What a transform leaves of a valid sample, and the rows that it kept, if those are known."""
    after, rows = transform.apply(sample, position, per_box)
    _carry_record_over(sample, after)
    after.fields[_ROWS] = np.arange(len(after.boxes))
    after.clip_to_image()
    in_view = after.fields.pop(_ROWS)
    return after, None if rows is None else rows[in_view]


def _carry_record_over(before: Sample, after: Sample) -> None:
    """Give the new sample the old one's record, with what the transform did added to it."""
    inside, record = after.record, before.record  # a SquareResize in the transform makes a record
    removed = len(before.boxes) - len(after.boxes)
    for reason, count in inside.changes.items():
        record.count(reason, count)
        if reason != "clipped":
            removed -= count
    record.count("cut", max(0, removed))
    if inside.geometry is not None or after.size != before.size:
        record.geometry = inside.geometry
    if inside.id is not None:
        record.id = inside.id
    if len(after.boxes) and record.keys_without_boxes is not None:  # the transform read them
        record.keys_without_boxes = None
    after.record = record


class DefaultFlip(v2.RandomHorizontalFlip):
    """A flip that costs nothing in the pipeline, because it is done during the resize.

    It is also an ordinary v2 transform, for a subclass that composes it with others.
    """

    uses_global_rng = False
    needs_full_size = False

    def apply(
        self, sample: Sample, position: int | None, seed: int, per_box: Collection[str]
    ) -> Sample:
        # A flip turns left elbows into right ones, and only the user knows which those are.
        if "keypoints" in sample.fields:
            return sample
        if name := next(image_sized(sample), None):
            if sample.record.keys_without_boxes is None:
                raise unmoved_error(sample, name)
        elif seed % 2:  # a sample for segmentation is left as it is
            sample.flip_horizontally()
        return sample
