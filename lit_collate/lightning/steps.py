"""The parts of `DetectionModule`'s steps: unpacking a batch, checking it, scoring it and logging
it, whichever ``output`` the loader has."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from PIL import Image
from torch import Tensor

from lit_collate.checks.box_search import no_boxes_error
from lit_collate.checks.rules import NO_BOXES
from lit_collate.inputs.rebatch import batch_of
from lit_collate.models.adapters.base import DetectorAdapter
from lit_collate.models.adapters.torchvision import AnyBatch, TorchvisionAdapter
from lit_collate.problems import Code, SampleRef
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.record import REPEAT_KEY, BatchRecords, SampleRecord
from lit_collate.structures.types import BoxDict, Target
from lit_collate.viz.drawing import draw_grid

BATCH_RESIZED = Code(
    "batch-resized",
    "warning",
    meaning="A batch was resized after the collate, so detections cannot be mapped back to the "
    "original images.",
    fix="Resize with the `size` of the collate or the data module.",
)


class StepInputs(NamedTuple):
    images: Sequence[Tensor]
    targets: Sequence[Target]
    records: BatchRecords | None
    """None if the images cannot be traced to their originals, as after another collate."""


def unpack_batch(batch: AnyBatch, dtype: torch.dtype, records: BatchRecords | None) -> StepInputs:
    if isinstance(batch, DetectionBatch):
        batch = batch.to(dtype).to_torchvision()
        records = records_of(batch)  # these also know the targets as they were handed out
    images, targets = batch
    if records is not None and not _fits(records, images):
        BATCH_RESIZED.warn(
            "A step after the collate has resized the batch, so detections stay in the batch's "
            "pixels and have no ids. Resize with the collate's size."
        )
        records = None
    return StepInputs(images, targets, records)


def for_adapter(
    adapter: DetectorAdapter, batch: AnyBatch, dtype: torch.dtype, records: BatchRecords | None
) -> DetectionBatch:
    """The batch as an adapter takes it. Torchvision's also takes ``(images, targets)``."""
    if isinstance(batch, DetectionBatch):
        return batch.to(dtype)
    images, targets = batch
    if isinstance(adapter, TorchvisionAdapter) or not len(images):
        return cast(DetectionBatch, batch)
    if records is None or not _fits(records, images):
        return batch_of(images, targets).to(dtype)
    return batch_of(images, targets, records, records.normalisation).to(dtype)


def _fits(records: BatchRecords, images: Sequence[Tensor]) -> bool:
    canvases = [geometry.canvas for geometry in records.geometries]
    return [tuple(image.shape[-2:]) for image in images] == canvases


def require_labels(records: BatchRecords) -> None:
    """Refuse a training batch that has an unlabelled image."""
    for position, record in enumerate(records):
        if record.labelled:
            continue
        if record.keys_without_boxes:
            raise no_boxes_error(record)
        ref = SampleRef(position, record.id)
        raise NO_BOXES.exception(
            f"{ref} is a training image, and is unlabelled. Give it a target, with no boxes if it "
            "has no objects.",
            ref,
        )


def pairs_to_score(
    found: Sequence[BoxDict], inputs: StepInputs
) -> tuple[Sequence[BoxDict], Sequence[BoxDict]]:
    """The detections and the targets for a metric, in the original images' pixels.

    Targets that a hook has edited are scored as edited, in the batch's pixels.
    """
    _, targets, records = inputs
    if records is None:
        return found, targets
    if not all(map(SampleRecord.describes, records, targets)):
        return found, [{**one, REPEAT_KEY: r.is_repeat} for one, r in zip(targets, records)]
    # Masks are slow to restore, and the metric does not read them.
    restored = records.restore(
        [{name: one[name] for name in ("boxes", "labels", "scores")} for one in found]
    )
    truths = records.original_targets()
    scored = [position for position, record in enumerate(records) if record.labelled]
    return [restored[i] for i in scored], [truths[i] for i in scored]


def log_predictions(
    trainer: Trainer, inputs: StepInputs, found: Sequence[BoxDict], classes: Sequence[str]
) -> None:
    """Send a batch, drawn with its detections, to the loggers that take images."""
    images, targets, records = inputs
    if not records or len({image.shape for image in images}) > 1:
        return

    @cache
    def grid() -> Image.Image:
        return draw_grid(torch.stack(list(images)), targets, found, classes)

    key = "test_predictions" if trainer.testing else "val_predictions"
    for logger in trainer.loggers:
        experiment = getattr(logger, "experiment", logger)
        if hasattr(logger, "log_image"):
            logger.log_image(key, [grid()], step=trainer.global_step)
        elif hasattr(experiment, "add_image"):
            experiment.add_image(key, np.asarray(grid()), trainer.global_step, dataformats="HWC")
