"""The base of both metrics, which collects every image's boxes from every rank."""

import json
from collections.abc import Callable, Sequence
from functools import wraps
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from torchmetrics import Metric

from lit_collate.evaluation.class_matching import check_comparable, named_detections
from lit_collate.evaluation.pairing import pair_up
from lit_collate.problems import check_count, plural
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.classes import LABEL_RANGE
from lit_collate.structures.fields import SCORED_FLAGS
from lit_collate.structures.record import REPEAT_KEY, plain_id
from lit_collate.structures.results import labels_of, noted_classes
from lit_collate.structures.sample import COUNT_MISMATCH
from lit_collate.structures.types import BoxDict

TORCHMETRICS_PRIVATE = ("_wrap_compute", "_sync_dist", "_apply", "_to_sync", "_should_unsync")
"""The private names of ``Metric`` that `DetectionMetric` overrides or reads. A test checks each."""

PREDICTION_COLUMNS = ("labels", "scores")
_TARGET_COLUMNS = ("labels", *SCORED_FLAGS)
_STATES = ("prediction_rows", "target_rows", "image_ids")

Arrays = dict[str, np.ndarray]


class ScoredImage(NamedTuple):
    """One image's prediction and target, as float64 arrays by name."""

    prediction: Arrays
    target: Arrays
    id: object


class DetectionMetric(Metric):
    """Keeps predictions and targets until `compute`: a mean of batches' APs is not the mAP."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    prediction_rows: list[Tensor]
    """For each image, one row per box: the corners, and then the other columns."""
    target_rows: list[Tensor]
    image_ids: list[Tensor]
    """Each id as JSON bytes, because a state must hold tensors and an id may be text."""

    def __init__(self, num_classes: int, first_label: int, sync: bool) -> None:
        super().__init__(sync_on_compute=sync)
        check_count("num_classes", num_classes)
        self.num_classes, self.first_label = num_classes, first_label
        for name in _STATES:
            self.add_state(name, default=[])

    def update(self, preds: Sequence[BoxDict], targets: Sequence[BoxDict]) -> None:
        """Add some images.

        Args:
            preds: one dict of ``boxes``, ``scores`` and ``labels`` per image.
            targets: one dict of ``boxes`` and ``labels`` per image, in the same pixels. It may also
                hold ``difficult``, ``iscrowd``, ``area`` and ``image_id``.
        """
        for prediction, target in zip(pair_up(preds, targets), targets):
            if target.get(REPEAT_KEY):
                continue
            truth = as_arrays(target, _TARGET_COLUMNS)
            highest = int(truth["labels"].max(initial=0))
            if highest >= self.num_classes:
                raise LABEL_RANGE.exception(
                    f"A target has the label {highest}, and num_classes={self.num_classes}. "
                    "num_classes counts the background too."
                )
            truth.setdefault("area", box_areas(truth["boxes"]))
            for name in SCORED_FLAGS:
                values = truth.get(name, np.zeros(1))
                truth[name] = values.repeat(len(truth["boxes"])) if len(values) == 1 else values
            target_rows = _as_rows(truth, _TARGET_COLUMNS)
            found = _detections_for(target, prediction)
            image_id = json.dumps(plain_id(target.get("image_id")), default=str)
            self.prediction_rows.append(_without_nan(_as_rows(found, PREDICTION_COLUMNS)))
            self.target_rows.append(target_rows)
            self.image_ids.append(torch.tensor(list(image_id.encode()), dtype=torch.uint8))

    def scored_images(self) -> list[ScoredImage]:
        states = zip(self.prediction_rows, self.target_rows, self.image_ids)
        return [
            ScoredImage(
                _as_columns(found, PREDICTION_COLUMNS),
                _as_columns(truth, _TARGET_COLUMNS),
                json.loads(bytes(image_id.tolist())),
            )
            for found, truth, image_id in states
        ]

    def _wrap_compute(self, compute: Callable[[], object]) -> Callable[[], object]:
        """Gather and compute, without squeezing or caching the result as torchmetrics does.

        With a cached result, one rank could skip the gather in which the others wait.
        """

        @wraps(compute)
        def compute_over_ranks() -> object:
            with self.sync_context(should_sync=self._to_sync, should_unsync=self._should_unsync):
                return compute()

        return compute_over_ranks

    def _sync_dist(
        self, dist_sync_fn: object = None, process_group: ProcessGroup | None = None
    ) -> None:
        """Gather from ranks with different numbers of images, which torchmetrics cannot do."""
        group = process_group or self.process_group
        own = {name: [rows.numpy() for rows in getattr(self, name)] for name in _STATES}
        shards = [own] * distributed.get_world_size(group)
        distributed.all_gather_object(shards, own, group)
        for name in _STATES:
            setattr(self, name, [torch.tensor(rows) for shard in shards for rows in shard[name]])

    def _apply(
        self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = ""
    ) -> nn.Module:
        """Keep the states on the CPU in float64, whatever the model's device and dtype."""
        return super()._apply(fn, exclude_state=_STATES)


def _detections_for(target: BoxDict, prediction: BoxDict) -> Arrays:
    """All detections, with the labels of the target's classes if both sides have names."""
    classes = noted_classes(target)
    whole, own = named_detections(prediction, classes)
    found = as_arrays(whole, PREDICTION_COLUMNS)
    if own and classes and own != classes:
        if own == noted_classes(prediction):  # its names alone are not all of the model's classes
            check_comparable(own, classes)
        found["labels"] = own.relabel(labels_of(whole), classes).astype(np.float64)
    return found


def as_arrays(values: BoxDict, columns: Sequence[str]) -> Arrays:
    """Convert the boxes, and those ``columns`` that are present, to float64 arrays."""
    arrays = {}
    for name in ("boxes", *columns):
        if name in values:
            value = values[name]
            if torch.is_tensor(value):
                value = value.detach().cpu().double().numpy()
            arrays[name] = np.array(value, np.float64).reshape((-1, 4) if name == "boxes" else -1)
    return arrays


def finite_rows(found: Arrays) -> np.ndarray:
    return np.isfinite(found["boxes"]).all(axis=1) & np.isfinite(found["scores"])


def _without_nan(rows: Tensor) -> Tensor:
    """Turn a detection that is not finite into an empty box, which matches nothing."""
    rows[~rows.isfinite().all(dim=1), :4] = 0
    return rows.nan_to_num(0, 1, 0)


def _as_rows(arrays: Arrays, columns: Sequence[str]) -> Tensor:
    boxes = arrays["boxes"]
    others = [arrays.get(name, np.zeros(0)) for name in columns]
    for name, values in zip(columns, others):
        if len(values) != len(boxes):
            raise COUNT_MISMATCH.exception(
                f"An image has {plural(len(boxes), 'box')} and {plural(len(values), 'value')} of "
                f'"{name}". Give the metric one value per box.'
            )
    return torch.from_numpy(np.column_stack([boxes, *others]))


def _as_columns(rows: Tensor, columns: Sequence[str]) -> Arrays:
    table = rows.numpy()
    return {"boxes": table[:, :4], **dict(zip(columns, table[:, 4:].T))}


def as_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert corners to COCO's format. Rounding undoes float32's error at exact IoU thresholds."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).round(3)
