"""Carry masks, keypoints, corners and ``per_box`` fields with fastai's three tensors.

They are attached to the tensors, as the records are, so an item or a batch keeps its form. Masks
stay compact until a Learner pads them for its model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from lit_collate.structures.affine import FlipPairs, RowWarps, Size, Warp
from lit_collate.structures.boxes import have_area
from lit_collate.structures.carrier import FIELDS
from lit_collate.structures.devices import cpu_values, to_cpu, to_device
from lit_collate.structures.fields import SHAPE_FIELDS, box_field
from lit_collate.structures.sample import Sample
from lit_collate.transforms.left_behind import FIELDS_MISALIGNED

_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Fields:
    """One image's fields. Their rows are those of its first boxes, and padding may follow."""

    rows: dict[str, np.ndarray]
    size: Size
    flip_pairs: FlipPairs | None
    boxes: np.ndarray
    """The boxes that they belong to, in -1..1, by which a later change is noticed."""
    labels: np.ndarray

    @property
    def shapes(self) -> list[str]:
        return [name for name in self.rows if name in SHAPE_FIELDS]

    def select(self, kept: np.ndarray) -> Self:
        """Keep the objects that a mask marks. It may go on over the padding."""
        kept = kept[: len(self.boxes)]
        rows = {name: box_field(name).select(rows, kept) for name, rows in self.rows.items()}
        return replace(self, rows=rows, boxes=self.boxes[kept], labels=self.labels[kept])

    def stretch(self, size: Size) -> Self:
        if size == self.size:
            return self
        warps = RowWarps.of([Warp.stretch(self.size, size)], [len(self.boxes)])
        rows = {name: box_field(name).warp(rows, warps) for name, rows in self.rows.items()}
        return replace(self, rows=rows, size=size)

    def belong_to(self, boxes: np.ndarray, labels: np.ndarray) -> bool:
        """Whether these are still the same objects, and in the same places if they have shapes."""
        count, is_real = len(self.boxes), have_area(boxes)
        if len(boxes) < count or is_real[count:].any():
            return False
        boxes, labels, is_real = boxes[:count], labels[:count], is_real[:count]
        if np.allclose(boxes[is_real], self.boxes[is_real], atol=_TOLERANCE):
            return True
        return not self.shapes and np.array_equal(labels, self.labels)


def fields_of(samples: Sequence[Sample], targets: Sequence[Tensor]) -> list[Fields]:
    """The fields of samples whose boxes and labels are ``targets``. Empty if they have none.

    Flags are left to the records, which keep them for mAP.
    """
    each = [
        {name: rows for name, rows in sample.fields.items() if not box_field(name).is_flag}
        for sample in samples
    ]
    if not any(each):
        return []
    return [
        Fields(rows, one.size, one.flip_pairs, boxes[: len(one.boxes)], labels[: len(one.boxes)])
        for one, rows, (boxes, labels) in zip(samples, each, objects_of(targets))
    ]


def attach_fields(fields: list[Fields], *parts: object) -> None:
    if fields:
        FIELDS.attach(fields, *parts)


def find_fields(*parts: object) -> list[Fields]:
    """The fields of each image of an item or a batch. Empty if it has only boxes."""
    return cast(list[Fields], FIELDS.find(*parts) or [])


def has_shapes(fields: Sequence[Fields]) -> bool:
    return any(one.shapes for one in fields)


def checked_fields(
    fields: list[Fields], targets: Sequence[Tensor], size: Size, step: str
) -> list[Fields]:
    """The fields after a step that does not know of them. It may only have resized the image."""
    if not fields:
        return []
    objects = objects_of(targets)
    if len(objects) != len(fields) or not all(map(Fields.belong_to, fields, *zip(*objects))):
        raise left_behind_error(fields, step)
    return [one.stretch(size) for one in fields]


def left_behind_error(fields: Sequence[Fields], step: str) -> Exception:
    names = dict.fromkeys(name for one in fields for name in one.rows)
    return FIELDS_MISALIGNED.exception(
        f"{step} moves or replaces the boxes, and their {', '.join(names)} cannot follow it. Use "
        "augment= in its place, which takes an Augment, or a v2 or albumentations transform."
    )


def pad_fields(fields: Sequence[Fields], real: Tensor) -> dict[str, Tensor]:
    """Spread the rows over the places that ``real``, of ``(B, M)``, marks, and on its device."""
    places, padded = cpu_values(real).numpy(), {}
    for name in dict.fromkeys(name for one in fields for name in one.rows):
        having = [one.rows[name] for one in fields if name in one.rows]
        rows = np.concatenate([rows for rows in having if len(rows)] or having[:1])
        values = box_field(name).pad(rows, places, fields[0].size)
        padded[name] = torch.from_numpy(values)
    return to_device(padded, real.device)


def objects_of(targets: Sequence[Tensor]) -> list[tuple[np.ndarray, np.ndarray]]:
    """A copy of each image's boxes and labels. With no labels, every box is of class 1."""
    boxes, *others = (np.array(part.as_subclass(Tensor).tolist()) for part in to_cpu(targets[:2]))
    boxes = boxes.reshape(targets[0].shape)
    labels = others[0].astype(np.int64) if others else have_area(boxes).astype(np.int64)
    return [(boxes, labels)] if boxes.ndim == 2 else list(zip(boxes, labels))
