"""One image with its annotations, and the steps that keep every per-box field aligned."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lit_collate.problems import Code, SampleRef
from lit_collate.structures.box_problems import box_error, refuse_far_outside, refuse_normalised
from lit_collate.structures.boxes import (
    BoxStatus,
    all_valid,
    box_areas,
    classify_boxes,
    clip_boxes,
    starts_as_speck,
)
from lit_collate.structures.fields import FIELDS_THAT_MOVE, SCORED_FIELDS, Movement, box_field
from lit_collate.structures.geometry import Geometry, Size
from lit_collate.structures.pixels import resize_masks
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.types import OnBadBox

NOT_STACKABLE = Code(
    "not-stackable",
    "error",
    meaning="Samples cannot be put into one batch, since their shapes or types differ.",
    fix="In place of the default collate use `detection_collate`, or in fastai `SafeBBoxBlock` "
    "and `SquareResize`.",
)

COUNT_MISMATCH = Code(
    "count-mismatch",
    "error",
    meaning="Boxes and their labels or per-box fields differ in number, or images and targets do.",
    fix="Give one row per box in every field, and filter all fields with the same mask.",
)


@dataclass(slots=True)
class Sample:
    """The one form that every accepted sample is turned into.

    The methods rebind attributes and never write into an array, which may be the user's own.
    """

    image: Tensor
    size: Size
    """The frame of the boxes. ``image`` may be a smaller copy of it, from a cache."""
    boxes: np.ndarray
    labels: np.ndarray
    fields: dict[str, np.ndarray]
    """The other per-box fields."""
    meta: dict[str, object]
    """Whatever else the target held."""
    record: SampleRecord
    flip_pending: bool = False
    """Whether ``image`` is still to be flipped, which costs nothing during the resize."""
    box_format: str = "xyxy"
    """How its boxes were read, to name another format if they do not fit."""
    is_in_plain_epoch: bool = False
    """Whether `Augment` goes without mosaic and mixup."""

    def ref(self, position: int | None = None) -> SampleRef:
        return SampleRef(position, self.record.id)

    def fields_that_move(self, how: Movement) -> frozenset[str]:
        return FIELDS_THAT_MOVE[how].intersection(self.fields)

    def drop_boxes(self, dropped: np.ndarray, reason: str) -> None:
        """Remove the rows that a mask marks from the boxes and from every field, and count them."""
        if dropped.any():
            self.record.count(reason, dropped.sum())
            kept = ~dropped
            self.boxes, self.labels = self.boxes[kept], self.labels[kept]
            self.fields = {name: values[kept] for name, values in self.fields.items()}

    def drop_crowds(self) -> None:
        """For training: one box around many objects would teach a detector to merge them."""
        if "iscrowd" in self.fields:
            self.drop_boxes(self.fields["iscrowd"] != 0, "crowd")

    def apply_box_rules(self, on_bad_box: OnBadBox = "raise", position: int | None = None) -> None:
        """Clip boxes to the image, drop empty ones, and raise for or drop invalid ones."""
        is_known_in_pixels = self.record.has_stray_speck or self.record.geometry is not None
        if starts_as_speck(self.boxes) and not is_known_in_pixels:
            refuse_normalised(self.boxes, self.size, self.ref(position), self.box_format)
        if all_valid(self.boxes, self.size):
            return
        statuses = classify_boxes(self.boxes, self.size)
        worst = BoxStatus(statuses.max())
        if on_bad_box == "raise":
            ref = self.ref(position)
            if worst > BoxStatus.EMPTY:
                at_fault = statuses == worst
                raise box_error(worst, self.boxes, at_fault, self.size, ref, self.box_format)
            refuse_far_outside(self.boxes, self.size, ref, self.box_format)
        self.record.count("clipped", (statuses == BoxStatus.EXCEEDS_IMAGE).sum())
        self.drop_boxes(statuses > BoxStatus.EMPTY, "invalid")
        self._clip_and_drop("empty")

    def clip_to_image(self) -> None:
        """After a crop: clip the boxes, drop those that left the image, and hide such keypoints."""
        if not all_valid(self.boxes, self.size):
            self._clip_and_drop("cut")
        for name in self.fields_that_move("as points"):
            if self.fields[name].shape[-1] == 3:
                self.fields[name] = points = self.fields[name].copy()
                inside = (points[..., :2] >= 0) & (points[..., :2] <= self.size[::-1])
                points[..., 2] *= inside.all(axis=-1)

    def _clip_and_drop(self, reason: str) -> None:
        self.set_boxes(clip_boxes(self.boxes, self.size))
        self.drop_boxes(classify_boxes(self.boxes, self.size) != BoxStatus.VALID, reason)

    def set_boxes(self, boxes: np.ndarray) -> None:
        """Replace the boxes row for row; each ``area`` changes as its box does."""
        self.scale_areas(self.boxes, boxes)
        self.boxes = boxes

    def scale_areas(self, old_boxes: np.ndarray, new_boxes: np.ndarray) -> None:
        for name in self.fields_that_move("with box area"):
            before, after = box_areas(old_boxes), box_areas(new_boxes)
            ratio = np.divide(after, before, out=np.ones_like(before), where=before > 0)
            self.fields[name] = (self.fields[name] * ratio).astype(np.float32)

    def snapshot_ground_truth(self) -> None:
        """Keep the annotations as they are now for the metric, unless an earlier step has."""
        if self.record.ground_truth is None:
            truth = {"boxes": self.boxes, "labels": self.labels}
            for name in SCORED_FIELDS:
                if name in self.fields:
                    truth[name] = self.fields[name]
            self.record.ground_truth = truth

    def begin_augmentation(self) -> None:
        """Keep the ground truth, and note that a letterbox's content may now be anywhere."""
        self.snapshot_ground_truth()
        if (geometry := self.record.geometry) is not None:
            self.record.geometry = replace(geometry, content=geometry.canvas)

    def flip_horizontally(self) -> None:
        """Not for samples with keypoints, whose left and right would have to swap."""
        self.begin_augmentation()
        flipped = self.boxes.copy()
        flipped[:, 0::2] = self.size[1] - self.boxes[:, 2::-2]  # x1 from x2, and x2 from x1
        self.boxes = flipped
        self.flip_pending = not self.flip_pending
        for name in self.fields_that_move("as pixels"):
            self.fields[name] = self.fields[name][:, :, ::-1]

    def apply_geometry(self, geometry: Geometry) -> None:
        """Carry the annotations onto a canvas. The pixels go by `pixels.resize_into`."""
        self.snapshot_ground_truth()
        if not geometry.keeps_pixels:
            self.set_boxes(geometry.apply(self.boxes))
            for name in self.fields_that_move("as points"):
                self.fields[name] = points = self.fields[name].copy()
                points[..., :2] = points[..., :2] * geometry.scale + geometry.shift
            self.size = geometry.content
            self.clip_to_image()
        for name in self.fields_that_move("as pixels"):
            self.fields[name] = resize_masks(self.fields[name], geometry)
        self.size = geometry.canvas
        self.record.add_geometry(geometry)


def field_rows(samples: list[Sample], name: str, any_shape: bool = False) -> list[np.ndarray]:
    """One field of every sample. Samples with no boxes may lack it, and do not set its dtype."""
    rows: list[np.ndarray] = []
    default = box_field(name).default
    for position, sample in enumerate(samples):
        if not len(sample.boxes):
            continue
        values = sample.fields.get(name)
        if values is None and default is not None:
            values = np.full(len(sample.boxes), default)
        elif values is None and box_field(name).moves == "with box area" and _are_joined(samples):
            values = box_areas(sample.boxes)
        if values is None or (rows and not any_shape and values.shape[1:] != rows[0].shape[1:]):
            found = "none" if values is None else f"rows of shape {values.shape[1:]}"
            ref = sample.ref(position)
            raise NOT_STACKABLE.exception(
                f'{ref} differs from the others in "{name}": it has {found}. Give that field, in '
                "one row shape, in every sample that has boxes.",
                ref,
            )
        rows.append(values)
    return rows or [next(sample.fields[name] for sample in samples if name in sample.fields)]


def _are_joined(samples: list[Sample]) -> bool:
    """Whether they come from several datasets, going by their keys. One dataset that gives areas
    only at times has a fault."""
    keys = {frozenset({*sample.meta, *sample.fields} - {"area"}) for sample in samples}
    return len(keys) > 1
