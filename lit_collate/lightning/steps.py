"""The parts of `DetectionModule`'s steps: unpacking a batch, checking it, scoring it and logging
it, whichever ``output`` the loader has."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from PIL import Image
from torch import Tensor

from lit_collate.checks.box_search import no_boxes_error
from lit_collate.inputs.rebatch import batch_of
from lit_collate.io.index.findings import NO_BOXES
from lit_collate.lightning.loaders import SHARDED_MODELS
from lit_collate.loading.loaders import augments
from lit_collate.models.adapters.base import AnyBatch, DetectorAdapter
from lit_collate.models.adapters.torchvision import TorchvisionAdapter
from lit_collate.problems import Code, SampleRef
from lit_collate.structures.batch import DetectionBatch, records_of, targets_of
from lit_collate.structures.carrier import COLUMNS, attach_records
from lit_collate.structures.devices import to_cpu, to_device
from lit_collate.structures.fields import SHAPE_FIELDS
from lit_collate.structures.record import REPEAT_KEY, BatchRecords, SampleRecord
from lit_collate.structures.results import original_targets
from lit_collate.structures.targets import Target
from lit_collate.structures.tile_detection import CANNOT_RUN_TILES, changed_error
from lit_collate.structures.types import BoxDict
from lit_collate.viz.drawing import draw_grid

BATCH_MOVED = Code(
    "batch-moved",
    "error",
    meaning="A batch to predict on was augmented, or resized after the collate, so detections "
    "cannot be mapped back to the original images.",
    fix="Leave out `augment=`, and resize with the `size` of the collate or the data module.",
)

_TOLERANCE = 2.0
"""Pixels by which a transform may round a box."""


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
    return StepInputs(images, targets, records)


def transfer_pair(batch: object, device: torch.device) -> object:
    """Move ``(images, targets)`` in a few transfers. The targets keep their records."""
    if targets_of(batch) is None or (moved := to_device(batch, device)) is batch:
        return batch
    for target, record in zip(targets_of(moved) or (), records_of(batch) or ()):
        attach_records(BatchRecords([record]), target["labels"])
    return moved


def _boxes_on_cpu(targets: Sequence[BoxDict]) -> list[dict[str, Tensor]]:
    return to_cpu([{k: one[k] for k in ("boxes", "labels") if k in one} for one in targets])


def is_moved(inputs: StepInputs, loader: object) -> bool:
    """Whether the images have moved in a way that their records cannot undo."""
    images, targets, records = inputs
    if records is None:
        return False
    if augments(loader) or not _fits(records, images):
        return True
    return any(map(_has_left, _boxes_on_cpu(targets), records))


def _has_left(target: BoxDict, record: SampleRecord) -> bool:
    """Whether a box of the target is no part of an annotated one, as after a hook's flip."""
    if not record.ground_truth or record.geometry is None or not len(target["boxes"]):
        return False
    if record.describes(target) and target["boxes"].dtype != torch.float32:
        return False  # Lightning's precision has rounded them
    boxes = target["boxes"].detach().cpu().double().numpy()[:, None]
    annotated = record.geometry.apply(record.ground_truth["boxes"])
    margins = np.dstack([boxes[..., :2] - annotated[:, :2], annotated[:, 2:] - boxes[..., 2:]])
    return bool(margins.min(axis=2).max(axis=1, initial=-np.inf).min() < -_TOLERANCE)


def for_adapter(
    adapter: DetectorAdapter, batch: AnyBatch, dtype: torch.dtype, records: BatchRecords | None
) -> DetectionBatch:
    """The batch as an adapter takes it. Torchvision's also takes ``(images, targets)``."""
    if isinstance(batch, DetectionBatch):
        return batch.to(dtype)
    images, targets = batch
    if records and records.has_tiles and not _fits(records, images):
        raise changed_error(records[0])
    if isinstance(adapter, TorchvisionAdapter) or not len(images):
        are_needed = records and (records.normalisation or records.has_tiles)
        if records and are_needed and not records_of(batch):  # a hook has copied the targets
            for target, record in zip(targets, records):
                attach_records(BatchRecords([record]), target["labels"])
        return cast(DetectionBatch, batch)
    fitting = records if records and _fits(records, images) else None
    return batch_of(images, targets, fitting, records.normalisation if records else None).to(dtype)


def _fits(records: BatchRecords, images: Sequence[Tensor]) -> bool:
    canvases = [geometry.canvas for geometry in records.geometries]
    return [tuple(image.shape[-2:]) for image in images] == canvases


def shards_model(trainer: Trainer) -> bool:
    return trainer.world_size > 1 and isinstance(trainer.strategy, SHARDED_MODELS)


def refuse_sharded_tiles(trainer: Trainer, records: BatchRecords | None) -> None:
    """A sharded model needs as many forward passes on each rank, and images differ in tiles."""
    if shards_model(trainer) and records and records.has_tiles:
        raise CANNOT_RUN_TILES.exception(
            f"{type(trainer.strategy).__name__} needs every rank to run the model equally often, "
            'and large images have different numbers of tiles. Use strategy="ddp", or give the '
            "data tile=False."
        )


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
    found: Sequence[BoxDict], inputs: StepInputs, loader: object
) -> tuple[Sequence[BoxDict], Sequence[BoxDict]]:
    """The detections and the targets for a metric, in the original images' pixels, on the CPU.

    A batch that was augmented, resized or edited is scored as it is, in its own pixels.
    """
    images, targets, records = inputs
    if records is None or len(records) != len(targets):
        return to_cpu((found, targets))
    truths: Sequence[BoxDict]
    boxes = _boxes_on_cpu(targets)
    has_moved = is_moved(StepInputs(images, cast(list[Target], boxes), records), loader)
    if has_moved and records.has_tiles:
        raise changed_error(next(record for record in records if record.tiles))
    if has_moved or not all(map(SampleRecord.describes, records, boxes)):
        found, targets = to_cpu((found, targets))
        truths = [{**one, REPEAT_KEY: r.is_repeat} for one, r in zip(targets, records)]
    else:
        truths = original_targets(records, compact=True)
        names = {*COLUMNS, *(name for one in truths for name in one if name in SHAPE_FIELDS)}
        found = records.restore_compactly(
            to_cpu([{k: one[k] for k in names & one.keys()} for one in found])
        )
    scored = [position for position, record in enumerate(records) if record.labelled]
    return [found[i] for i in scored], [truths[i] for i in scored]


def log_scores(
    module: LightningModule, stage: str, values: dict[str, Tensor], classes: Sequence[str] | None
) -> None:
    """Log a metric's values. Unless ``classes`` is None, each class's AP is logged too."""
    per_class = values.pop("map_per_class", ())
    if classes is not None:
        names = dict(enumerate(classes))
        scored = ((label, ap) for label, ap in enumerate(per_class) if not ap.isnan())
        values |= {f"ap_{names.get(label, label)}": ap for label, ap in scored}
    for name, value in values.items():
        if not value.ndim:  # every rank holds the same value; saying so quiets Lightning
            module.log(
                f"{stage}_{name}",
                value.to(module.device),
                prog_bar=name == "map" or name.endswith("_map"),
                sync_dist=True,
                reduce_fx="max",
            )


def log_predictions(
    trainer: Trainer, inputs: StepInputs, found: Sequence[BoxDict], classes: Sequence[str]
) -> None:
    """Send a batch, drawn with its detections, to the loggers that take images."""
    images, targets, records = inputs
    if not records or len({image.shape for image in images}) > 1:
        return

    @cache
    def grid() -> Image.Image:
        return draw_grid(*to_cpu((torch.stack(list(images)), targets, found)), classes)

    key = "test_predictions" if trainer.testing else "val_predictions"
    for logger in trainer.loggers:
        experiment = getattr(logger, "experiment", logger)
        if hasattr(logger, "log_image"):
            logger.log_image(key, [grid()], step=trainer.global_step)
        elif hasattr(experiment, "add_image"):
            experiment.add_image(key, np.asarray(grid()), trainer.global_step, dataformats="HWC")
