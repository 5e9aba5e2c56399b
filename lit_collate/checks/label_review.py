"""Rank a dataset's images by how strongly a model contradicts their labels."""

import os
from collections.abc import Iterator
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch

from lit_collate.checks.label_scores import Doubt, strongest_doubt
from lit_collate.evaluation.class_matching import check_comparable
from lit_collate.evaluation.metrics.base import PREDICTION_COLUMNS, Arrays, as_arrays
from lit_collate.evaluation.predict import predict
from lit_collate.io.dataset import DetectionDataset
from lit_collate.io.index.findings import Finding, Findings
from lit_collate.io.index.index import Index
from lit_collate.models.adapters import Detector, adapter_for_training, as_module
from lit_collate.models.adapters.base import AdapterOptions, traits_of
from lit_collate.models.predictions import checked_detections, evaluating
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.classes import CLASSES_DIFFER, ClassMap
from lit_collate.structures.results import noted_classes
from lit_collate.structures.targets import Detections, Prediction
from lit_collate.structures.types import MIN_SCORE
from lit_collate.viz.illustrations import MAX_ILLUSTRATIONS, Illustration, ShownBox, ShownImage

LABEL_SUSPECTS = Finding.with_own_code(
    "label-suspect",
    "Images whose labels the model contradicts",
    "Look at the first ones, which are the most likely to be wrong. The model makes mistakes too.",
    shown=0,
)

_WEAKEST = 0.05
"""Weaker detections say nothing about a label."""


class Predictor(Protocol):
    """A `DetectionModule`, or a Learner from ``detection_learner``."""

    @property
    def training_record(self) -> TrainingRecord: ...

    @property
    def detector_adapter(self) -> object: ...

    def predict(self, images: DetectionDataset, /, *, min_score: float) -> list[Detections]: ...


class _BareDetector:
    """Predicts with a detector that no framework holds, as its family does by default."""

    def __init__(self, model: Detector) -> None:
        self._module, options = as_module(model, AdapterOptions())
        self._first_label = options.first_label
        self.detector_adapter = adapter_for_training(self._module, options)
        traits = traits_of(self.detector_adapter)
        classes = ClassMap.by_label(traits.classes, options.first_label) if traits.classes else None
        self.training_record = TrainingRecord(
            classes, traits.size, traits.mode, channels=traits.channels
        )

    def predict(self, images: DetectionDataset, /, *, min_score: float) -> list[Detections]:
        device = next(self._module.parameters(), torch.empty(0)).device

        def detect(batch: DetectionBatch) -> list[Prediction]:
            return checked_detections(self.detector_adapter, batch.to(device), self._first_label)

        with evaluating(self._module):
            return cast(list[Detections], predict(detect, self.training_record, images, min_score))


def as_predictor(model: Predictor | Detector) -> Predictor:
    if isinstance(model, str | os.PathLike):
        raise INVALID_ARGUMENT.exception(
            f"model={os.fspath(model)!r} is a path. Pass the model that "
            "DetectionModule.load_from_checkpoint or fastai's load_learner opens from it.",
            kind=TypeError,
        )
    if hasattr(model, "predict") and hasattr(model, "detector_adapter"):
        return cast(Predictor, model)
    return _BareDetector(model)


class _Verdict(NamedTuple):
    row: int
    score: float
    reason: str = ""
    marked: tuple[ShownBox, ...] = ()


def review_labels(
    index: Index, rows: np.ndarray, model: Predictor, findings: Findings
) -> tuple[dict[str, float], list[Illustration]]:
    """Note the suspects. Give each image's score, highest first, and the first suspects' images."""
    verdicts = sorted(_verdicts(index, rows, model), key=lambda verdict: -verdict.score)
    suspects = [verdict for verdict in verdicts if verdict.score >= MIN_SCORE]
    texts = [f"{index.path(suspect.row)}: {suspect.reason}" for suspect in suspects]
    findings.add_many(LABEL_SUSPECTS, [suspect.row for suspect in suspects], texts)
    shown = [
        Illustration(text, [ShownImage.of_row(index, suspect.row, suspect.marked)])
        for suspect, text in zip(suspects[:MAX_ILLUSTRATIONS], texts)
    ]
    return {index.path(verdict.row): round(verdict.score, 5) for verdict in verdicts}, shown


def _verdicts(index: Index, rows: np.ndarray, model: Predictor) -> Iterator[_Verdict]:
    own, dataset = ClassMap.by_label(index.classes), DetectionDataset(index, rows, [])
    known, to_model = _match_classes(own, model)
    for position, result in enumerate(model.predict(dataset, min_score=_WEAKEST)):
        found = as_arrays(result, PREDICTION_COLUMNS)
        labels = found["labels"].astype(np.int64)
        found["labels"] = (noted_classes(result) or known).relabel(labels, known)
        is_annotated = np.isin(found["labels"], to_model[to_model >= 0])
        found = {name: values[is_annotated] for name, values in found.items()}
        target = as_arrays(dataset.target(position), ("labels", "difficult", "iscrowd"))
        no_flags = np.zeros(len(target["boxes"]))
        truth = {"difficult": no_flags, "iscrowd": no_flags, **target}
        truth["labels"] = to_model[target["labels"].astype(np.int64)]
        if (doubt := strongest_doubt(found, truth)) is None:
            yield _Verdict(rows.item(position), 0.0)
        else:
            reason, marked = _explain(doubt, found, known, target, own)
            yield _Verdict(rows.item(position), float(doubt.score), reason, marked)


def _match_classes(own: ClassMap, model: Predictor) -> tuple[ClassMap, np.ndarray]:
    """Give the model's classes, and its label for each of the data's. That may be negative."""
    record = model.training_record
    if (known := record.classes) is None:
        count = getattr(model.detector_adapter, "num_classes", None)
        if count not in (None, len(own)):
            raise CLASSES_DIFFER.exception(
                f"The model has no class names, and its {count} labels are not the data's "
                f"{len(own)}. Name them: DetectionModule takes classes=."
            )
        known = own
    of_training = record.reading.get("rename") or {}
    rename = {old: new for old, new in of_training.items() if old not in known}
    check_comparable(known, own.renamed(rename))
    return known, own.translation(known, rename)


def _explain(
    doubt: Doubt, found: Arrays, known: ClassMap, target: Arrays, own: ClassMap
) -> tuple[str, tuple[ShownBox, ...]]:
    """Say a doubt in words, and give the boxes to draw for it."""
    name = known.name_of(int(found["labels"][doubt.detection]))
    box, score = found["boxes"][doubt.detection], found["scores"][doubt.detection]
    finds = f"the model finds {name!r} ({score:.2f}) at {box.round().astype(int).tolist()}"
    detection = ShownBox(box.tolist(), f"{name} {score:.2f}", "detection")
    if doubt.box is None:
        return f"a box may be missing: {finds}", (detection,)
    name, box = own.name_of(int(target["labels"][doubt.box])), target["boxes"][doubt.box]
    fault = "have the wrong class" if doubt.kind == "other class" else "be badly placed"
    reason = f"the box of {name!r} at {box.round().astype(int).tolist()} may {fault}: {finds}"
    return reason, (ShownBox(box.tolist(), name), detection)
