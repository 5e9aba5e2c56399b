"""One image with its annotations, and the steps that keep every per-box field aligned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lit_collate.problems import Code, SampleRef
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.box_problems import box_error, refuse_far_outside, refuse_normalised
from lit_collate.structures.boxes import (
    BoxStatus,
    all_valid,
    box_areas,
    classify_boxes,
    clip_boxes,
    scale_areas,
    starts_as_speck,
)
from lit_collate.structures.fields import box_field, hide_outside
from lit_collate.structures.geometry import Size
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
    """The other per-box fields, as their kinds encode them."""
    meta: dict[str, object]
    """Whatever else the target held."""
    record: SampleRecord
    flip_pending: bool = False
    """Whether it is still to be mirrored, which costs nothing during the resize."""
    flip_pairs: FlipPairs | None = None
    """The keypoints that swap in a mirror. None if they are not known."""
    box_format: str = "xyxy"
    """How its boxes were read, to name another format if they do not fit."""
    is_in_plain_epoch: bool = False
    """Whether `Augment` goes without mosaic and mixup."""

    def ref(self, position: int | None = None) -> SampleRef:
        return SampleRef(position, self.record.id)

    @property
    def may_mirror(self) -> bool:
        """A mirror turns left elbows into right ones, so it must be known which those are."""
        return "keypoints" not in self.fields or self.flip_pairs is not None

    def arrays(self) -> dict[str, np.ndarray]:
        """The fields as users know them, with masks as ``(N, H, W)``."""
        return {name: box_field(name).decode(rows, self.size) for name, rows in self.fields.items()}

    def drop_boxes(self, dropped: np.ndarray, reason: str) -> None:
        """Remove the rows that a mask marks from the boxes and from every field, and count them."""
        if dropped.any():
            self.record.count(reason, dropped.sum())
            kept = ~dropped
            self.boxes, self.labels = self.boxes[kept], self.labels[kept]
            self.fields = {
                name: box_field(name).select(rows, kept) for name, rows in self.fields.items()
            }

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
        if "keypoints" in self.fields:
            window = np.array([0, 0, *self.size[::-1]])
            self.fields["keypoints"] = hide_outside(self.fields["keypoints"].copy(), window)

    def _clip_and_drop(self, reason: str) -> None:
        self.set_boxes(clip_boxes(self.boxes, self.size))
        self.drop_boxes(classify_boxes(self.boxes, self.size) != BoxStatus.VALID, reason)

    def set_boxes(self, boxes: np.ndarray) -> None:
        """Replace the boxes row for row; each ``area`` changes as its box does."""
        self.scale_areas(self.boxes, boxes)
        self.boxes = boxes

    def scale_areas(self, old_boxes: np.ndarray, new_boxes: np.ndarray) -> None:
        if "area" in self.fields:
            self.fields["area"] = scale_areas(self.fields["area"], old_boxes, new_boxes)

    def snapshot_ground_truth(self) -> None:
        """Keep the annotations as they are now for the metric, unless an earlier step has."""
        if self.record.ground_truth is None:
            scored = {name: rows for name, rows in self.fields.items() if box_field(name).scored}
            self.record.ground_truth = {"boxes": self.boxes, "labels": self.labels, **scored}

    def begin_augmentation(self) -> None:
        """Keep the ground truth, and note that a letterbox's content may now be anywhere."""
        self.snapshot_ground_truth()
        if (geometry := self.record.geometry) is not None:
            self.record.geometry = replace(geometry, content=geometry.canvas)


def field_rows(samples: Sequence[Sample], name: str) -> list[np.ndarray]:
    """One field of every sample. Samples with no boxes may lack it, and do not set its dtype."""
    rows: list[np.ndarray] = []
    default = box_field(name).default
    for position, sample in enumerate(samples):
        if not len(sample.boxes):
            continue
        values = sample.fields.get(name)
        if values is None and default is not None:
            values = np.full(len(sample.boxes), default)
        elif values is None and name == "area" and _are_joined(samples):
            values = box_areas(sample.boxes)
        if values is None or (rows and values.shape[1:] != rows[0].shape[1:]):
            found = "none" if values is None else f"rows of shape {values.shape[1:]}"
            ref = sample.ref(position)
            raise NOT_STACKABLE.exception(
                f'{ref} differs from the others in "{name}": it has {found}. Give that field, in '
                "one row shape, in every sample that has boxes.",
                ref,
            )
        rows.append(values)
    return rows or [next(sample.fields[name] for sample in samples if name in sample.fields)]


def _are_joined(samples: Sequence[Sample]) -> bool:
    """Whether they come from several datasets, going by their keys. One dataset that gives areas
    only at times has a fault."""
    keys = {frozenset({*sample.meta, *sample.fields} - {"area"}) for sample in samples}
    return len(keys) > 1
