"""The record that travels with a sample from the dataset to the metric, and the way back that it
gives to the original image."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from lit_collate.problems import Code, Problem, SampleRef
from lit_collate.structures.boxes import to_xyxy
from lit_collate.structures.fields import SHAPE_FIELDS, box_field
from lit_collate.structures.geometry import Geometry, Size
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.restoring import RESTORE, restore_masks, restore_points
from lit_collate.structures.targets import Prediction, Target
from lit_collate.structures.tiling import Tiles
from lit_collate.structures.types import BoxDict, BoxFormat, Frame, Source

TILES_NOT_RUN = Code(
    "tiles-not-run",
    "error",
    meaning="A batch has large images that are cut into tiles, and the model saw only their "
    "shrunken whole views.",
    fix="Run the model through `batch.detect(function)`, or give the data `tile=False`.",
)

REPEAT_KEY = "is_repeat"
"""Marks a target that a metric passes over."""

GroundTruth = dict[str, np.ndarray]
"""The rows of the scored fields, in the original image's pixels: what a metric is measured by."""


class SampleRecord:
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
        source: the dataset that it is of, also behind a wrapper of the user's.
        keys_without_boxes: the sample's keys, if no form found a place for boxes among them.
        has_stray_speck: whether a reader found its boxes tiny, and those around it ordinary.
        seed: of its augmentation. With None, `Augment` draws one from torch's generator.
        cut_on_purpose: how many of the boxes that were cut `Augment` cut. None if it did not run.
        is_repeat: whether it only keeps its rank in step, and is scored on another.
        is_rect: whether ``rect=True`` chose its canvas.
        normalisation: the ``mean`` and ``std`` that its image has as floats.
        irreversible_step: a transform that moved it in a way that ``geometry`` cannot hold.
        handed_out: its boxes or labels as they left the pipeline, to notice later edits.
        field_names: which keys of the target that it was handed out with have one row per box.
        tiles: those of a large image, of which its batch holds only the whole view.
        warnings: what looked wrong with it. A worker cannot warn once, so its batch does.
    """

    # Most samples have none of these, so they cost nothing until they are set.
    kept_rows: np.ndarray | None = None
    classes: tuple[str, ...] | None = None
    source: Source | None = None
    keys_without_boxes: list[str] | None = None
    seed: int | None = None
    cut_on_purpose: int | None = None
    is_repeat = False
    is_rect = False
    has_stray_speck = False
    normalisation: Normalisation | None = None
    irreversible_step: str | None = None
    handed_out: dict[str, Tensor] | None = None
    field_names: tuple[str, ...] | None = None
    tiles: Tiles | None = None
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

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        record = cls.__new__(cls)
        vars(record).update(fields, changes=dict(fields["changes"]))
        return record

    def copy(self) -> Self:
        """A record to go on with: the first may belong to a sample that a dataset gives again."""
        return self.from_fields(vars(self))

    def describes(self, target: BoxDict) -> bool:
        """Whether a target still has the values with which it was handed out."""
        for name, then in (self.handed_out or {}).items():
            now = target.get(name)
            # Lightning's precision settings cast the boxes.
            if not isinstance(now, Tensor) or now.tolist() != then.to(now.dtype).tolist():
                return False
        return True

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


class BatchRecords(list[SampleRecord]):
    """The records of a batch. Its samples have been collated, so each has its geometry."""

    skipped = 0
    """How many samples were left out of the batch because they were None."""

    def copy(self) -> "BatchRecords":
        records = BatchRecords(record.copy() for record in self)
        records.skipped = self.skipped
        return records

    @property
    def ids(self) -> list[object]:
        return [record.id for record in self]

    @property
    def geometries(self) -> list[Geometry]:
        return [cast(Geometry, record.geometry) for record in self]

    @property
    def normalisation(self) -> Normalisation | None:
        return self[0].normalisation if self else None

    @property
    def has_tiles(self) -> bool:
        return any(record.tiles is not None for record in self)

    @property
    def shared_classes(self) -> tuple[str, ...] | None:
        """What the labels mean, if the dataset of every sample has said the same."""
        first = self[0].classes if self else None
        return first if all(record.classes == first for record in self) else None

    @property
    def changes(self) -> dict[str, int]:
        totals = {"none": self.skipped} if self.skipped else {}
        for record in self:
            for reason, count in record.changes.items():
                totals[reason] = totals.get(reason, 0) + count
        return totals

    @property
    def unintended_changes(self) -> dict[str, int]:
        changes = self.changes
        if "cut" in changes:
            changes["cut"] -= sum(record.cut_on_purpose or 0 for record in self)
        return {reason: count for reason, count in changes.items() if count}

    def restore(
        self,
        predictions: Sequence[BoxDict],
        box_format: BoxFormat = "xyxy",
        relative_to: Frame = "content",
    ) -> list[Prediction]:
        """Predictions in the original images' pixels."""
        for position, record in enumerate(self):
            if record.tiles is not None and not record.tiles.were_run:
                ref = SampleRef(position, record.id)
                raise TILES_NOT_RUN.exception(
                    f"{ref} is cut into tiles, and the model has seen only its shrunken whole "
                    "view. Call batch.detect(function), which runs the function on the tiles too, "
                    "or a DetectionModule on the batch. Or give the data tile=False.",
                    ref,
                )
        return [
            restore_prediction(prediction, geometry, box_format, geometry.frame(relative_to))
            for prediction, geometry in zip(predictions, self.geometries)
        ]

    def restore_compactly(self, predictions: Sequence[BoxDict]) -> list[Prediction]:
        """Like `restore`, but each row of ``masks`` is a `Mask`, which holds only its window."""
        others = [{k: v for k, v in one.items() if k != "masks"} for one in predictions]
        restored = self.restore(others)
        for one, given, geometry in zip(restored, predictions, self.geometries):
            if "masks" in given:
                rows = given["masks"]
                if not _are_merged(rows):
                    rows = restore_masks(torch.as_tensor(rows), geometry)
                one["masks"] = cast(Tensor, rows)
        return restored

    def original_targets(self, compact: bool = False) -> list[Target]:
        """The ground truth. With ``compact``, each row of ``masks`` stays a `Mask`."""
        targets = []
        for record, geometry in zip(self, self.geometries):
            tensors = {
                name: rows
                if compact and name == "masks"
                else torch.tensor(box_field(name).decode(rows, geometry.original))
                for name, rows in (record.ground_truth or {}).items()
            }
            flags = {REPEAT_KEY: True} if record.is_repeat else {}
            targets.append(cast(Target, {**tensors, "image_id": record.id, **flags}))
        return targets


def plain_id(image_id: object) -> object:
    """An id as a Python value, also when it came as a one-element tensor or array."""
    if hasattr(image_id, "reshape"):
        values = image_id.reshape(-1).tolist()
        return values[0] if len(values) == 1 else image_id
    return image_id


def restore_prediction(
    prediction: BoxDict, geometry: Geometry, box_format: BoxFormat, frame: Size
) -> Prediction:
    """A copy of one image's prediction in original pixels. ``frame`` is what 0..1 refers to."""
    restored = dict(prediction)
    boxes = _full_precision(prediction["boxes"]).reshape(-1, 4)
    corners = restore_points(to_xyxy(boxes, box_format, frame).reshape(-1, 2), geometry)
    limit = boxes.new_tensor(geometry.original[::-1])
    restored["boxes"] = corners.clamp(min=0).minimum(limit).reshape(-1, 4)
    for name in filter(prediction.__contains__, SHAPE_FIELDS):
        if _are_merged(rows := prediction[name]):
            pixels = box_field(name).decode(rows, geometry.original)
            restored[name] = torch.from_numpy(pixels).bool().to(boxes.device)
            continue
        values = torch.as_tensor(prediction[name]).as_subclass(Tensor)
        is_blank = values.shape == (0,)  # as from an empty list
        restored[name] = values if is_blank else RESTORE[name](values, geometry)
    return cast(Prediction, restored)


def _are_merged(masks: object) -> bool:
    """Whether these are the masks of a tiled image: rows of `Mask`, already at its own size."""
    return isinstance(masks, np.ndarray) and masks.dtype == object


def _full_precision(values: object) -> Tensor:
    tensor = torch.as_tensor(values).as_subclass(Tensor)
    return tensor if tensor.dtype == torch.float64 else tensor.float()
