"""The base of both metrics, which collects every image's boxes from every rank."""

import json
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from torchmetrics import Metric

from lit_collate.evaluation.class_matching import check_comparable, named_detections
from lit_collate.evaluation.overlaps import SHAPES, Arrays, IouType, Shapes, sigmas_for
from lit_collate.evaluation.pairing import pair_up
from lit_collate.problems import INVALID_ARGUMENT, check_choice, check_count, plural
from lit_collate.structures.arrays import as_array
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


class ScoredImage(NamedTuple):
    """One image's prediction and target, as float64 arrays by name, and masks as RLE."""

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
    shapes: list[Tensor]
    """The masks' run lengths, the keypoints or the corners of both sides, as pickled bytes."""

    iou_type: IouType = "bbox"

    def __init__(
        self,
        num_classes: int,
        first_label: int,
        sync: bool,
        iou_type: IouType,
        sigmas: Sequence[float] | None,
    ) -> None:
        super().__init__(sync_on_compute=sync)
        check_count("num_classes", num_classes)
        check_choice("iou_type", iou_type, get_args(IouType))
        if sigmas is not None and iou_type != "keypoints":
            raise INVALID_ARGUMENT.exception('sigmas= goes with iou_type="keypoints". Pass both.')
        self.num_classes, self.first_label = num_classes, first_label
        self.iou_type = iou_type
        self.sigmas = checked_sigmas(sigmas)
        for name in (*_STATES, "shapes") if iou_type in SHAPES else _STATES:
            self.add_state(name, default=[])

    def update(self, preds: Sequence[BoxDict], targets: Sequence[BoxDict]) -> None:
        """Add some images.

        Args:
            preds: one dict of ``boxes``, ``scores`` and ``labels`` per image.
            targets: one dict of ``boxes`` and ``labels`` per image, in the same pixels. It may also
                hold ``difficult``, ``iscrowd``, ``area`` and ``image_id``. Both sides need the
                ``masks``, ``keypoints`` or ``corners`` that ``iou_type`` compares.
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
            whole, found = _detections_for(target, prediction)
            prediction_rows = _as_rows(found, PREDICTION_COLUMNS)
            areas, packed = box_areas(truth["boxes"]), None
            if shapes := SHAPES.get(self.iou_type):
                ours, theirs = shapes.read(whole, "prediction"), shapes.read(target, "target")
                shapes.check_comparable(ours, theirs)
                shapes.erase(ours, ~finite_rows(found))
                packed = self._pack(shapes, ours, theirs)
                # Keypoints do not outline their object.
                if self.iou_type != "keypoints" and "area" not in truth:
                    areas = shapes.areas(theirs)
            truth.setdefault("area", areas)
            for name in SCORED_FLAGS:
                values = truth.get(name, np.zeros(1))
                truth[name] = values.repeat(len(truth["boxes"])) if len(values) == 1 else values
            self.target_rows.append(_as_rows(truth, _TARGET_COLUMNS))
            self.prediction_rows.append(_without_nan(prediction_rows))
            image_id = json.dumps(plain_id(target.get("image_id")), default=str)
            self.image_ids.append(_as_tensor(image_id.encode()))
            if packed is not None:
                self.shapes.append(packed)

    def _pack(self, shapes: Shapes, ours: np.ndarray, theirs: np.ndarray) -> Tensor:
        truth = {shapes.field: theirs}
        if self.iou_type == "keypoints" and len(theirs):
            truth["sigmas"] = np.tile(sigmas_for(theirs.shape[1], self.sigmas), (len(theirs), 1))
        return _as_tensor(pickle.dumps(({shapes.field: ours}, truth)))

    def scored_images(self) -> list[ScoredImage]:
        states = zip(self.prediction_rows, self.target_rows, self.image_ids)
        images = [
            ScoredImage(
                _as_columns(found, PREDICTION_COLUMNS),
                _as_columns(truth, _TARGET_COLUMNS),
                json.loads(image_id.numpy().tobytes()),
            )
            for found, truth, image_id in states
        ]
        if self.iou_type in SHAPES:
            for image, packed in zip(images, self.shapes):
                ours, theirs = pickle.loads(packed.numpy().tobytes())
                image.prediction.update(ours)
                image.target.update(theirs)
        return images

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
        own = {name: [rows.numpy() for rows in getattr(self, name)] for name in self.metric_state}
        shards = [own] * distributed.get_world_size(group)
        distributed.all_gather_object(shards, own, group)
        for name in own:
            setattr(self, name, [torch.tensor(rows) for shard in shards for rows in shard[name]])

    def _apply(
        self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = ""
    ) -> nn.Module:
        """Keep the states on the CPU in float64, whatever the model's device and dtype."""
        return super()._apply(fn, exclude_state=list(self.metric_state))


@contextmanager
def on_this_rank(metric: Metric) -> Iterator[None]:
    """Let a metric compute without the other ranks of a process group."""
    before, metric._to_sync = metric._to_sync, False  # noqa: SLF001
    try:
        yield
    finally:
        metric._to_sync = before  # noqa: SLF001


def checked_sigmas(sigmas: Sequence[float] | None) -> list[float] | None:
    if sigmas is None:
        return None
    values = as_array(sigmas)
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not (values > 0).all():
        raise INVALID_ARGUMENT.exception(
            f"sigmas={sigmas!r} must be one number above 0 for each keypoint."
        )
    return [float(sigma) for sigma in values]


def _as_tensor(data: bytes) -> Tensor:
    return torch.tensor(np.frombuffer(data, np.uint8))


def _detections_for(target: BoxDict, prediction: BoxDict) -> tuple[BoxDict, Arrays]:
    """All detections, and their columns in the target's classes if both sides have names."""
    classes = noted_classes(target)
    whole, own = named_detections(prediction, classes)
    found = as_arrays(whole, PREDICTION_COLUMNS)
    if own and classes and own != classes:
        if own == noted_classes(prediction):  # its names alone are not all of the model's classes
            check_comparable(own, classes)
        found["labels"] = own.relabel(labels_of(whole), classes).astype(np.float64)
    return whole, found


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
