"""Running a user's transforms, whichever library they are written for."""

from collections.abc import Collection, Sequence

import numpy as np
from torchvision.transforms import v2

from lit_collate.inputs.seeding import is_albumentations
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.box_problems import BOX_NORMALISED, are_normalised
from lit_collate.structures.fields import SHAPE_FIELDS
from lit_collate.structures.geometry import resize_geometry
from lit_collate.structures.sample import Sample
from lit_collate.structures.targets import SampleTransform
from lit_collate.structures.warping import move_onto
from lit_collate.transforms.albumentations import AlbumentationsTransform
from lit_collate.transforms.left_behind import image_sized, unmoved_error
from lit_collate.transforms.moved_shapes import fit_boxes_to_shapes
from lit_collate.transforms.pixel_range import Adapted, RangeCheck
from lit_collate.transforms.torchvision_v2 import V2Transform

_ROWS = "rows after the transform"


class UserTransforms:
    """The transforms of training, one after the other."""

    uses_global_rng = True
    needs_full_size = True

    range_check = RangeCheck()  # one that an earlier release stored lacks it

    def __init__(self, transforms: Sequence[SampleTransform]) -> None:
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
        self.range_check.check(given, sample.image, sample.ref(position))
        return sample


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
        move_onto(sample, resize_geometry(sample.size, image_size, "stretch"))


def apply_transform(
    sample: Sample, transform: Adapted, position: int | None, per_box: Collection[str]
) -> tuple[Sample, np.ndarray | None]:
    """What a transform leaves of a valid sample, and the rows that it kept, if those are known."""
    after, rows = transform.apply(sample, position, per_box)
    ran_own_function = rows is None
    if (
        ran_own_function
        and not sample.record.has_stray_speck
        and are_normalised(after.boxes, after.size)
    ):
        ref = sample.ref(position)
        raise BOX_NORMALISED.exception(
            f"The transform returns boxes in 0..1 for {ref}. Return corners in pixels. "
            "batch.to_detr() gives normalised boxes to a model that needs them.",
            ref,
        )
    _carry_record_over(sample, after)
    after.fields[_ROWS] = np.arange(len(after.boxes))
    after.clip_to_image()
    if not after.fields.keys().isdisjoint(SHAPE_FIELDS):
        fit_boxes_to_shapes(sample, after, None if rows is None else rows[after.fields[_ROWS]])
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
    after.record, after.flip_pairs = record, before.flip_pairs


class DefaultFlip(v2.RandomHorizontalFlip):
    """A flip that costs nothing in the pipeline, because it is done during the resize.

    It is also an ordinary v2 transform, for a subclass that composes it with others.
    """

    uses_global_rng = False
    needs_full_size = False

    def apply(
        self, sample: Sample, position: int | None, seed: int, per_box: Collection[str]
    ) -> Sample:
        # Only the user knows how their own arrays are flipped.
        if seed % 2 and sample.may_mirror and not any(image_sized(sample)):
            sample.begin_augmentation()
            sample.flip_pending = True
        return sample
