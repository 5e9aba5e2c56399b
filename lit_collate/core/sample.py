"""One image with its annotations, and the steps that keep every per-box field aligned."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from lit_collate.core import boxes as rules
from lit_collate.core.boxes import Verdict
from lit_collate.core.errors import BatchError
from lit_collate.core.geometry import Geometry, Size
from lit_collate.core.pixels import place_masks

PER_BOX = ("area", "iscrowd", "difficult", "truncated", "masks", "keypoints")
Truth = dict[str, np.ndarray]
"""Boxes, labels and flags in the original image's pixels: what a metric is measured against."""


def sample_name(position: int | None, image_id: Any) -> str:
    """How a message refers to a sample: ``sample 3 (id '000412')``."""
    name = "a sample" if position is None else f"sample {position}"
    return name if image_id is None else f"{name} (id {image_id!r})"


def plain_id(image_id: Any) -> Any:
    """An id as a Python value, also when it came as a one-element tensor or array."""
    if hasattr(image_id, "reshape"):
        values = image_id.reshape(-1).tolist()
        return values[0] if len(values) == 1 else image_id
    return image_id


@dataclass(slots=True)
class Sample:
    """The one form that every accepted sample is turned into.

    The methods rebind attributes and never write into an array, which may be the user's own.
    """

    image: Tensor
    size: Size
    """The frame of the boxes. ``image`` may be a smaller rendition of it, from a cache."""
    boxes: np.ndarray
    labels: np.ndarray
    fields: dict[str, np.ndarray] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    labelled: bool = True
    mirrored: bool = False
    """Whether ``image`` is still to be flipped, which costs nothing while it is painted."""
    geometry: Geometry | None = None
    truth: Truth | None = None
    changes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def unlabelled(cls, image: Tensor, size: Size, meta: dict[str, Any]) -> "Sample":
        no_boxes = np.zeros((0, 4), np.float32)
        return cls(image, size, no_boxes, np.zeros(0, np.int64), meta=meta, labelled=False)

    @property
    def id(self) -> Any:
        return plain_id(self.meta.get("image_id"))

    def count(self, kind: str, number: int) -> None:
        if number:
            self.changes[kind] = self.changes.get(kind, 0) + int(number)

    def drop(self, rows: np.ndarray, kind: str) -> None:
        """Remove the rows that a mask marks from the boxes and from every field, and count them."""
        if rows.any():
            self.count(kind, rows.sum())
            self.boxes, self.labels = self.boxes[~rows], self.labels[~rows]
            self.fields = {name: values[~rows] for name, values in self.fields.items()}

    def drop_crowds(self) -> None:
        """For training: one box around many objects would teach a detector to merge them."""
        if "iscrowd" in self.fields:
            self.drop(self.fields["iscrowd"] != 0, "crowd")

    def clean(self, on_bad_box: str = "raise", position: int | None = None) -> None:
        """Apply the rules for a valid box: clip, drop or raise."""
        if rules.all_fine(self.boxes, self.size):
            return
        verdicts = rules.judge(self.boxes, self.size)
        worst = Verdict(verdicts.max())
        if worst > Verdict.EMPTY and on_bad_box == "raise":
            found = rules.describe(worst, self.boxes, verdicts == worst, self.size)
            raise BatchError(
                f"[{rules.CODES[worst]}] {sample_name(position, self.id)} {found}\n"
                'If only a few annotations are at fault, on_bad_box="drop" leaves them out.'
            )
        self.count("clipped", (verdicts == Verdict.POKES_OUT).sum())
        self.drop(verdicts > Verdict.EMPTY, "invalid")
        self._trim("empty")

    def cut(self) -> None:
        """Clip the boxes after a crop or an augmentation, and drop those that left the image."""
        if not rules.all_fine(self.boxes, self.size):
            self._trim("cut")
        if (points := self.fields.get("keypoints")) is not None and points.shape[-1] == 3:
            within = (points[..., :2] >= 0) & (points[..., :2] <= self.size[::-1])
            self.fields["keypoints"] = points = points.copy()
            points[..., 2] *= within.all(axis=-1)

    def _trim(self, kind: str) -> None:
        self.reshape(rules.clip(self.boxes, self.size))
        self.drop(rules.judge(self.boxes, self.size) != Verdict.FINE, kind)

    def reshape(self, boxes: np.ndarray) -> None:
        """Replace the boxes row for row; each ``area`` changes as its box does."""
        if "area" in self.fields:
            before, after = rules.areas(self.boxes), rules.areas(boxes)
            ratio = np.divide(after, before, out=np.ones_like(before), where=before > 0)
            self.fields["area"] = (self.fields["area"] * ratio).astype(np.float32)
        self.boxes = boxes

    def remember(self) -> None:
        """Keep the annotations as they are now as the truth, unless an earlier step has."""
        if self.truth is None:
            self.truth = {"boxes": self.boxes, "labels": self.labels}
            for name in ("area", "iscrowd", "difficult"):
                if name in self.fields:
                    self.truth[name] = self.fields[name]

    def unanchor(self) -> None:
        """Before an augmentation: an earlier letterbox's picture may leave the top-left corner."""
        self.remember()
        if self.geometry is not None:
            self.geometry = replace(self.geometry, content=self.geometry.canvas)

    def mirror(self) -> None:
        """Flip left to right. Not for keypoints, whose left and right would have to swap."""
        self.unanchor()
        boxes = self.boxes.copy()
        np.subtract(self.size[1], self.boxes[:, 2::-2], out=boxes[:, 0::2])
        self.boxes, self.mirrored = boxes, not self.mirrored
        if "masks" in self.fields:
            self.fields["masks"] = self.fields["masks"][:, :, ::-1]

    def move(self, geometry: Geometry) -> None:
        """Carry the annotations onto a canvas. The pixels go by `pixels.paint`."""
        self.remember()
        if not geometry.keeps_pixels:
            self.reshape(geometry.apply(self.boxes))
            if "keypoints" in self.fields:
                self.fields["keypoints"] = points = self.fields["keypoints"].copy()
                points[..., :2] = points[..., :2] * geometry.scale + geometry.shift
            self.size = geometry.content
            self.cut()
        if "masks" in self.fields:
            self.fields["masks"] = place_masks(self.fields["masks"], geometry)
        self.size = geometry.canvas
        self.geometry = geometry if self.geometry is None else self.geometry.then(geometry)
