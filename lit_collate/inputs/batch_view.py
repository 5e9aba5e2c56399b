"""The one view of a batch that every batch form gives to the validator's rules."""

import dataclasses
from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_collate.problems import Code, Problem, SampleRef
from lit_collate.structures.boxes import to_xyxy
from lit_collate.structures.geometry import Size
from lit_collate.structures.pixels import as_chw, is_channels_last
from lit_collate.structures.record import BatchRecords, SampleRecord
from lit_collate.structures.sample import COUNT_MISMATCH
from lit_collate.structures.types import BoxDict

PADDING = Code(
    "padding",
    "error",
    meaning="Padding rows are marked as real boxes, or a step has moved them off zero.",
    fix="Pad after augmenting. Give padding rows zeros, the label -1 (0 in fastai) and mask False.",
)
NOT_CHECKED = Code(
    "not-checked",
    "warning",
    meaning="The validator could not find or read the images, the boxes or the labels.",
    fix="Give batches as `(images, targets)`, or pass that form to `check_batch` in your step.",
)
IMAGE_SIZE = Code(
    "image-size",
    "error",
    meaning="An image does not have the expected size, or its masks have another size.",
    fix="Resize every image with `size=`, and pass masks through the same transforms as the image.",
)

USE_A_KNOWN_FORM = (
    'Give batches as (images, targets), with one dict of "boxes" and "labels" per image, or pass '
    "that form to check_batch in your step."
)


@dataclass
class SampleView:
    """One sample as the batch holds it. Nothing is repaired, so its parts may be of any type."""

    ref: SampleRef
    image: Tensor
    boxes: Any = None
    """The real rows, in ``box_format``. None if the sample is not labelled for detection."""
    labels: Any = None
    """None if the boxes have no classes."""
    box_format: str = "xyxy"
    states_format: bool = False
    """Whether the batch itself states its box format, so that no option overrides it."""
    image_type: type = Tensor
    """The image's type before it was converted to a tensor."""
    target: BoxDict | None = None
    """What a torchvision detector would get for this image, where that is clear."""
    fields: BoxDict = field(default_factory=dict)
    """What stands beside the boxes, such as masks and ``iscrowd``, without padding."""
    record: SampleRecord | None = None
    is_rect: bool = False
    """Whether ``rect=True`` chose its canvas."""
    problems: list[Problem] = field(default_factory=list)
    """Faults that only the form can see, such as those in padding that it has removed."""

    @property
    def size(self) -> Size:
        shape = tuple(self.image.shape)
        if len(shape) > 2 and is_channels_last(shape):
            return shape[-3], shape[-2]
        return shape[-2], shape[-1]

    def box_numbers(self) -> np.ndarray | None:
        """The boxes as they were given; None unless they are rows of four numbers."""
        if not isinstance(self.boxes, Tensor) or self.boxes.shape[1:] != (4,):
            return None
        return self.boxes.cpu().double().numpy()

    def corners(self) -> np.ndarray | None:
        """The boxes as corners in pixels."""
        numbers = self.box_numbers()
        return None if numbers is None else to_xyxy(numbers, self.box_format, self.size)


@dataclass
class BatchView:
    """A batch as a list of samples, whatever its form."""

    samples: list[SampleView]
    problems: list[Problem] = field(default_factory=list)
    """Faults of the form itself."""
    changes: Mapping[str, int] = field(default_factory=dict)
    first_label: int | None = None
    """The form's own lowest class, if it has one."""
    unsure_of: str | None = None
    """The part that may be boxes. It is read as boxes only if ``box_format=`` is given."""
    converts_images: bool = False
    """Whether the batch converts its images to floats before a model gets them."""
    is_augmented: bool = False
    """Whether `Augment` made it, which chooses sizes and cuts boxes on purpose."""

    @property
    def has_boxes(self) -> bool:
        """Whether it is labelled for detection, even if no image has an object."""
        return any(sample.boxes is not None for sample in self.samples)

    def add_records(self, records: BatchRecords) -> None:
        """Give each sample its record, if there is one for each."""
        if len(records) == len(self.samples):
            self.add_changes(records)
            for sample, record in zip(self.samples, records):
                sample.record = record

    def add_changes(self, records: BatchRecords) -> None:
        self.changes = records.unintended_changes
        self.is_augmented = any(record.cut_on_purpose is not None for record in records)
        for sample, record in zip(self.samples, records):
            sample.is_rect = record.is_rect

    def add_ids(self, ids: object) -> None:
        ids = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
        if isinstance(ids, list | tuple) and len(ids) == len(self.samples):
            for position, (sample, image_id) in enumerate(zip(self.samples, ids)):
                sample.ref = SampleRef(position, image_id)

    def has_one_per_image(self, *columns: Sized) -> bool:
        """Whether each column is as long as the batch. If not, that is noted as a problem."""
        for column in columns:
            if len(column) != len(self.samples):
                self.problems.append(
                    COUNT_MISMATCH.error(
                        f"the batch has {len(self.samples)} images and {len(column)} targets. Give "
                        "one target per image."
                    )
                )
                return False
        return True


def boxes_not_checked(where: str) -> Problem:
    """The warning for a part of a batch that may hold boxes, and that no form can read."""
    return NOT_CHECKED.warning(
        f"the images were checked, and no boxes were: {where} could not be read as boxes. "
        f"{USE_A_KNOWN_FORM}",
        cause="part",
    )


def shape_of(value: object) -> tuple[int, ...]:
    """The shape of a tensor, an array or a table; ``()`` for anything else."""
    shape = getattr(value, "shape", None)
    return tuple(shape) if isinstance(shape, tuple) else ()


def as_mapping(value: object) -> BoxDict:
    """A dict as it is, and a dataclass by its fields. Anything else has no keys."""
    if dataclasses.is_dataclass(value):
        return {one.name: getattr(value, one.name) for one in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else {}


def as_plain_tensor(value: object) -> Any:
    """A plain tensor where the value can be one; ragged lists and strings stay as they are."""
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor)
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        return value


def view_images(images: object, has_boxes: bool = True) -> BatchView | None:
    """A view of the images, with no targets yet; None if they are not images.

    Without boxes beside them, tensors count as images only if they have a channel axis.
    """
    least_axes = 2 if has_boxes else 3
    images = getattr(images, "tensors", images)  # torchvision's ImageList, DETR's NestedTensor
    if isinstance(images, Tensor | np.ndarray):
        if images.ndim <= least_axes or (images.ndim > 4 and not has_boxes):
            return None
        images = list(images if isinstance(images, np.ndarray) else as_plain_tensor(images))
    elif not isinstance(images, tuple | list) or not images:
        return None
    if not all(isinstance(one, Image.Image) or len(shape_of(one)) >= least_axes for one in images):
        return None
    samples = []
    for position, image in enumerate(images):
        pixels = as_chw(image) if isinstance(image, Image.Image) else as_plain_tensor(image)
        if not isinstance(pixels, Tensor):
            return None
        samples.append(SampleView(SampleRef(position), pixels, image_type=type(image)))
    return BatchView(samples)
