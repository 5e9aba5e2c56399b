"""Where a sample came from: the one record that travels from the dataset to the metric."""

from collections.abc import Sequence
from typing import Self, cast

import numpy as np
import torch

from lit_collate.core.classes import Classes
from lit_collate.core.geometry import Geometry
from lit_collate.core.problems import Problem
from lit_collate.core.restore import restore_prediction
from lit_collate.core.types import BoxDict, BoxFormat, Frame, Prediction, Target

ORIGIN_KEY = "square_resize"
"""Where a target holds its `Origin`, once a transform has moved it outside the pipeline."""

REPEAT_KEY = "is_repeat"
"""Marks a target that a metric passes over."""

GroundTruth = dict[str, np.ndarray]
"""Boxes, labels and flags in the original image's pixels: what a metric is measured against."""


class Origin:
    """One sample's identity, and what has been done to it.

    It is a plain class, so that transforms and precision plugins do not look inside it.

    Attributes:
        id: the sample's ``image_id`` as a Python value, or None.
        path: its image file, where that is known.
        labelled: False for a bare image, True for one with a target, even an empty one.
        geometry: the map from the original image to the present one. None before any resize.
        ground_truth: the annotations before anything moved them. None until something does.
        changes: how many boxes were clipped or dropped, by reason.
        kept_rows: which of a target's rows a `SquareResize` kept. The collate needs them for
            per-box fields that only it was told about.
        classes: what its labels mean, where a dataset from `read_dataset` has said that.
        keys_without_boxes: the sample's keys, if no form found a place for boxes among them.
        seed: of its augmentation. With None, `Augment` draws one from torch's generator.
        cut_on_purpose: how many of the boxes that were cut `Augment` cut. None if it did not run.
        is_repeat: whether it only keeps its rank in step, and is scored on another.
        warnings: what looked wrong with it. A worker cannot warn once, so its batch does.
    """

    # Most samples have none of these, so they cost nothing until they are set.
    kept_rows: np.ndarray | None = None
    classes: Classes | None = None
    keys_without_boxes: list[str] | None = None
    seed: int | None = None
    cut_on_purpose: int | None = None
    is_repeat = False
    warnings: tuple[Problem, ...] = ()

    def __init__(
        self,
        id: object = None,
        path: str | None = None,
        labelled: bool = True,
        geometry: Geometry | None = None,
        ground_truth: GroundTruth | None = None,
    ) -> None:
        self.id = id
        self.path = path
        self.labelled = labelled
        self.geometry = geometry
        self.ground_truth = ground_truth
        self.changes: dict[str, int] = {}

    def copy(self) -> "Origin":
        """A record to go on with: the first may belong to a sample that a dataset gives again."""
        origin = Origin()
        vars(origin).update(vars(self), changes=dict(self.changes), kept_rows=None)
        return origin

    def warn(self, problem: Problem | None) -> None:
        if problem is not None:
            self.warnings = (*self.warnings, problem)

    def count(self, reason: str, boxes: int) -> None:
        if boxes:
            self.changes[reason] = self.changes.get(reason, 0) + int(boxes)

    def add_geometry(self, step: Geometry) -> None:
        self.geometry = step if self.geometry is None else self.geometry.then(step)

    def to(self, *args: object, **kwargs: object) -> Self:
        """Let loops that move every value of a target to a device go on working."""
        return self


class Origins(list[Origin]):
    """The records of a batch. Its samples have been collated, so each has its geometry."""

    skipped = 0
    """How many samples were left out of the batch because they were None."""

    def copy(self) -> "Origins":
        origins = Origins(origin.copy() for origin in self)
        origins.skipped = self.skipped
        return origins

    @property
    def ids(self) -> list[object]:
        return [origin.id for origin in self]

    @property
    def geometries(self) -> list[Geometry]:
        return [cast(Geometry, origin.geometry) for origin in self]

    @property
    def shared_classes(self) -> Classes | None:
        """What the labels mean, if the dataset of every sample has said the same."""
        first = self[0].classes if self else None
        return first if all(origin.classes == first for origin in self) else None

    @property
    def changes(self) -> dict[str, int]:
        totals = {"none": self.skipped} if self.skipped else {}
        for origin in self:
            for reason, count in origin.changes.items():
                totals[reason] = totals.get(reason, 0) + count
        return totals

    @property
    def unintended_changes(self) -> dict[str, int]:
        changes = self.changes
        if "cut" in changes:
            changes["cut"] -= sum(origin.cut_on_purpose or 0 for origin in self)
        return {reason: count for reason, count in changes.items() if count}

    def restore(
        self,
        predictions: Sequence[BoxDict],
        box_format: BoxFormat = "xyxy",
        relative_to: Frame = "content",
    ) -> list[Prediction]:
        """Predictions in the original images' pixels."""
        return [
            restore_prediction(prediction, geometry, box_format, geometry.frame(relative_to))
            for prediction, geometry in zip(predictions, self.geometries)
        ]

    def restore_with_ids(self, predictions: Sequence[BoxDict]) -> list[Prediction]:
        restored = self.restore(predictions)
        for prediction, origin in zip(restored, self):
            prediction["image_id"] = origin.id
        return [one for one, origin in zip(restored, self) if not origin.is_repeat]

    def original_targets(self) -> list[Target]:
        targets = []
        for origin in self:
            arrays = origin.ground_truth or {}
            tensors = {name: torch.tensor(values) for name, values in arrays.items()}
            flags = {REPEAT_KEY: True} if origin.is_repeat else {}
            targets.append(cast(Target, {**tensors, "image_id": origin.id, **flags}))
        return targets


def plain_id(image_id: object) -> object:
    """An id as a Python value, also when it came as a one-element tensor or array."""
    if hasattr(image_id, "reshape"):
        values = image_id.reshape(-1).tolist()
        return values[0] if len(values) == 1 else image_id
    return image_id
