"""What a batch form is, and the one view of a batch that every form gives to the rules."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_collate.inputs.annotations import COUNT_MISMATCH
from lit_collate.problems.codes import Code, Problem
from lit_collate.problems.messages import SampleRef
from lit_collate.structures.box_problems import BOX_OUTSIDE
from lit_collate.structures.boxes import to_xyxy
from lit_collate.structures.geometry import Size
from lit_collate.structures.pixels import as_chw, is_channels_last
from lit_collate.structures.record import BatchRecords, SampleRecord
from lit_collate.structures.types import BOX_FORMATS

PADDING = Code(
    "padding",
    "error",
    meaning="Padding is passed as real boxes, or was moved off zero.",
    fix="TODO",
)
NOT_CHECKED = Code(
    "not-checked",
    "warning",
    meaning="The validator could not read the images or the boxes.",
    fix="TODO",
)
IMAGE_SIZE = Code(
    "image-size",
    "error",
    meaning="An image is not of the size given, or its masks are of another.",
    fix="TODO",
)

IMAGE_KEYS = ("image", "images", "pixel_values", "img", "imgs")
BOX_KEYS = ("boxes", "bboxes", "bbox_xyxy", "gt_boxes", "gt_bboxes", "bbox", "box")
KEYS_OF_NO_FORMAT = ("bbox", "box")
"""Libraries use these for several formats, so they are read only with ``box_format=``."""
LABEL_KEYS = (
    *("labels", "label", "class_labels", "gt_labels", "gt_classes", "classes", "cls"),
    *("category_ids", "category_id", "category", "class_ids"),
)
_TARGET_KEYS = ("targets", "target", "labels")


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
    """Whether the boxes' own type says how they are given, so that no option overrides it."""
    image_type: type = Tensor
    """What the image was before it was made a tensor."""
    target: Mapping[str, Any] | None = None
    """What a torchvision detector would get for this image, where that is clear."""
    record: SampleRecord | None = None
    problems: list[Problem] = field(default_factory=list)
    """Faults that only the form can see, such as in the padding, which has been taken out."""

    @property
    def size(self) -> Size:
        shape = tuple(self.image.shape)
        if len(shape) > 2 and is_channels_last(shape):
            return shape[-3], shape[-2]
        return shape[-2], shape[-1]

    def box_numbers(self) -> np.ndarray | None:
        """The boxes as they were given; None unless they are rows of four numbers."""
        if not torch.is_tensor(self.boxes) or self.boxes.shape[1:] != (4,):
            return None
        return self.boxes.cpu().double().numpy()

    def corners(self) -> np.ndarray | None:
        """The boxes as corners in pixels."""
        numbers = self.box_numbers()
        return None if numbers is None else to_xyxy(numbers, self.box_format, self.size)

    def without_target(self) -> "SampleView":
        return SampleView(self.ref, self.image, image_type=self.image_type)


@dataclass
class BatchView:
    samples: list[SampleView]
    problems: list[Problem] = field(default_factory=list)
    """Faults of the form itself."""
    changes: Mapping[str, int] = field(default_factory=dict)
    first_label: int | None = None
    """The form's own lowest class, if it has one."""
    unsure_of: str | None = None
    """Where the boxes are, if only ``box_format=`` can say that they are boxes, and how."""
    converts_images: bool = False
    """Whether the batch makes floats of its images on their way to a model."""
    is_augmented: bool = False
    """Whether `Augment` made it, which chooses sizes and cuts boxes on purpose."""

    @property
    def has_boxes(self) -> bool:
        """Whether it is labelled for detection, even if no image has an object."""
        return any(sample.boxes is not None for sample in self.samples)

    def add_origins(self, records: BatchRecords) -> None:
        if len(records) == len(self.samples):
            self.add_changes(records)
            for sample, record in zip(self.samples, records):
                sample.record = record

    def add_changes(self, records: BatchRecords) -> None:
        self.changes = records.unintended_changes
        self.is_augmented = any(record.cut_on_purpose is not None for record in records)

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


class BatchForm(NamedTuple):
    """One way in which a loader may give a batch."""

    matches: Callable[[Any], bool]
    inspect: Callable[[Any], BatchView | None]
    """None if the batch holds no images after all."""


def as_mapping(value: object) -> Mapping[Any, Any]:
    """A dict as it is, and a dataclass by its fields. Anything else has no keys."""
    if dataclasses.is_dataclass(value):
        return {one.name: getattr(value, one.name) for one in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else {}


def first_key(mapping: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    return next((key for key in keys if mapping.get(key) is not None), None)


def first_value(mapping: Mapping[str, Any], keys: Iterable[str]) -> Any:
    key = first_key(mapping, keys)
    return None if key is None else mapping[key]


def batch_parts(batch: Any) -> list[Any]:
    """A batch as ``[images, targets, ...]``, whether it is a tuple, a dict, or a dict and more."""
    if isinstance(batch, tuple | list):
        if batch and first_key(as_mapping(batch[0]), IMAGE_KEYS):
            images, targets = batch_parts(batch[0])
            return [images, *batch[1:]] if targets is None else [images, targets]
        return list(batch)
    if not (named := as_mapping(batch)):
        return [batch]
    if (images := first_value(named, IMAGE_KEYS)) is None:
        return []
    return [images, named if first_key(named, BOX_KEYS) else first_value(named, _TARGET_KEYS)]


def targets_of(batch: object) -> Any:
    parts = batch_parts(batch)
    return parts[1] if len(parts) > 1 else None


def is_list_of_dicts(value: object) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(one, Mapping) for one in value)


def as_plain_tensor(value: object) -> Any:
    """A plain tensor where the value can be one; ragged lists and strings stay as they are."""
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor)
    try:
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError):
        return value


def set_boxes(sample: SampleView, boxes: Any, labels: Any) -> None:
    """Give a sample its rows. torchvision's ``BoundingBoxes`` say their format and their canvas."""
    sample.boxes = as_plain_tensor(boxes)
    sample.labels = None if labels is None else as_plain_tensor(labels)
    if (canvas := getattr(boxes, "canvas_size", None)) is None:
        return
    if (box_format := boxes.format.value.lower()) not in BOX_FORMATS:  # rotated boxes
        sample.boxes = None
        sample.problems.append(
            NOT_CHECKED.warning(
                f"the images were checked, and no boxes were: {f'{box_format} boxes'} could not be "
                'read as boxes. Give batches as (images, targets), with one dict of "boxes" and '
                '"labels" per image, or pass that form to check_batch in your step.',
                cause="part",
            )
        )
        return
    sample.box_format, sample.states_format = box_format, True
    if tuple(canvas) != sample.size:
        sample.problems.append(
            BOX_OUTSIDE.error(
                f"{sample.ref} has boxes for a canvas of {tuple(canvas)} and an image of "
                f"{sample.size}. The image was resized without its boxes: pass both through the "
                "transform.",
                sample.ref,
            )
        )


def view_images(images: Any, has_boxes: bool = True) -> BatchView | None:
    """A view with no targets yet. Without boxes, only what is plainly images counts as images."""
    least_axes = 2 if has_boxes else 3
    images = getattr(images, "tensors", images)  # torchvision's ImageList, DETR's NestedTensor
    if isinstance(images, Tensor | np.ndarray):
        if images.ndim <= least_axes or (images.ndim > 4 and not has_boxes):
            return None
        images = list(images if isinstance(images, np.ndarray) else as_plain_tensor(images))
    elif not isinstance(images, tuple | list) or not images:
        return None
    if not all(_is_image(image, least_axes) for image in images):
        return None
    samples = []
    for position, image in enumerate(images):
        pixels = as_chw(image) if isinstance(image, Image.Image) else as_plain_tensor(image)
        if not isinstance(pixels, Tensor):
            return None
        samples.append(SampleView(SampleRef(position), pixels, image_type=type(image)))
    return BatchView(samples)


def _is_image(value: object, least_axes: int) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= least_axes
