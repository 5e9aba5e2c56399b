"""The callback that fills in a module's `TrainingRecord`, and checks later data against it."""

from collections.abc import Sized

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor

from lit_collate.evaluation.shape_scores import SHAPE_SCORES
from lit_collate.lightning.batch_classes import active_loader
from lit_collate.lightning.datamodule import DetectionDataModule
from lit_collate.lightning.lightning_private import Checkpoint, callbacks_of, data_module_of
from lit_collate.lightning.loaders import call_hook
from lit_collate.lightning.recorded_module import RecordedModule
from lit_collate.loading.collate import DetectionCollate
from lit_collate.loading.loaders import pipeline_of
from lit_collate.models.adapters import find_adapter
from lit_collate.models.adapters.base import check_takes_rect, traits_of
from lit_collate.models.adapters.hugging_face import write_class_names
from lit_collate.models.predictions import leave_evaluation_mode
from lit_collate.models.training_record import (
    TrainingRecord,
)
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.batch import DetectionBatch, targets_of
from lit_collate.structures.canvases import rect_canvas
from lit_collate.structures.geometry import MODES, Mode, Size, resize_geometry
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.targets import SampleTransform
from lit_collate.structures.torch_private import tree_leaves
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH
from lit_collate.transforms.val_transforms import ValTransform

_SCORES = ("val_map", "val_ap_", *(f"val_{name}" for name, _ in SHAPE_SCORES.values()))
"""How the names start of the logged values of which more is better."""


class RecordKeeper(Callback):
    """Keeps a module's record up to date, and checks later data against it.

    It is a callback so that it runs whichever hooks a subclass overrides. The Trainer may later be
    given a module of another kind.
    """

    def __init__(self) -> None:
        self._is_new_epoch = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(pl_module, RecordedModule):
            pl_module.class_matcher.start_run()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, RecordedModule):
            leave_evaluation_mode(pl_module.model)
            _check_monitors(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, RecordedModule):
            return
        if isinstance(data := data_module_of(trainer), DetectionDataModule):
            record = pl_module.training_record
            pipeline = pipeline_of(trainer.train_dataloader)
            most = data.most_objects(None if pipeline is None else pipeline.options.tiling)
            record.most_objects = max(record.most_objects, most)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_new_epoch = True  # a loader may have been built anew, at another size

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if not isinstance(pl_module, RecordedModule):
            return
        record, records = pl_module.training_record, pl_module.records_of(batch)
        pl_module.class_matcher.require_matched(batch, trainer, record, 0)
        record.most_objects = max([record.most_objects, *_object_counts(batch, records)])
        if self._is_new_epoch and (channels := _channels(batch)):
            _check_rect(pl_module, trainer.train_dataloader)
            record.channels = channels
            _learn_images(record, trainer, records)
            if classes := record.classes:
                write_class_names(pl_module.model, classes.names, classes.first_label)
            self._is_new_epoch = pl_module.has_lost_record = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, RecordedModule) and trainer.world_size > 1:
            most = torch.tensor(pl_module.training_record.most_objects, device=pl_module.device)
            most = trainer.strategy.reduce(most, reduce_op="max")
            pl_module.training_record.most_objects = int(most)

    on_validation_start = on_train_epoch_end

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not isinstance(pl_module, RecordedModule):
            return
        record = pl_module.training_record
        pl_module.class_matcher.require_matched(batch, trainer, record, dataloader_idx)
        if batch_idx == 0:
            _check_rect(pl_module, active_loader(trainer, dataloader_idx))
        if batch_idx == 0 and not trainer.sanity_checking:
            loader, records = active_loader(trainer, dataloader_idx), pl_module.records_of(batch)
            _check_normalisation(pl_module, records)
            if trainer.state.fn != "fit":
                pl_module.require_record()
                _check_plain_loader(record, loader, records)
        if record.rect and trainer.state.fn != "fit":  # the first batches may have no padding
            _check_padding(
                record, active_loader(trainer, dataloader_idx), pl_module.records_of(batch)
            )

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        if isinstance(pl_module, RecordedModule):
            RecordedModule.on_save_checkpoint(pl_module, checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        if isinstance(pl_module, RecordedModule):
            pl_module.load_record(checkpoint)


def _learn_images(record: TrainingRecord, trainer: Trainer, records: BatchRecords | None) -> None:
    """Note how validation prepares its images. Those of training may be augmented."""
    loaders = tree_leaves([trainer.val_dataloaders, trainer.train_dataloader])
    options = (pipeline.options for pipeline in map(pipeline_of, loaders) if pipeline is not None)
    if (sized := next((one for one in options if one.canvas), None)) is None:
        record.size, record.mode = _resize_of(records)
    else:
        record.size, record.mode = sized.canvas, sized.mode
    record.tile_side = None if sized is None else sized.tile_side
    record.rect = sized is not None and sized.cuts_padding
    source = records or sized
    record.normalisation = None if source is None else source.normalisation
    if isinstance(data := data_module_of(trainer), DetectionDataModule):
        record.transform = call_hook(data, "val_transforms")
    else:
        record.transform = next((t for t in map(_transform_of, loaders) if t is not None), None)
    record.has_transform, record.knows_images = record.transform is not None, True


def _resize_of(records: BatchRecords | None) -> tuple[Size | None, Mode]:
    """Infer the size and the mode of a `SquareResize` that ran before the collate, if any."""
    geometries = records.geometries if records else []
    for mode in () if all(one.keeps_pixels for one in geometries) else MODES:
        if all(one == resize_geometry(one.original, one.canvas, mode) for one in geometries):
            return geometries[0].canvas, mode
    return None, "letterbox"


def _transform_of(loader: object) -> SampleTransform | None:
    transform = getattr(pipeline_of(loader), "transform", None)
    return transform.given if isinstance(transform, ValTransform) else None


def _object_counts(batch: object, records: BatchRecords | None) -> list[int]:
    """The objects in each image as it was annotated. A mosaic holds those of several."""
    if records is not None:
        return [len(one.ground_truth["boxes"]) for one in records if one.ground_truth]
    labels = (target.get("labels") for target in targets_of(batch) or ())
    return [len(values) for values in labels if isinstance(values, Sized)]


def _channels(batch: object) -> int | None:
    """None for a batch without images."""
    if isinstance(batch, DetectionBatch):
        return batch.images.shape[1] if len(batch) else None
    images = batch[0] if isinstance(batch, tuple | list) and len(batch) == 2 else ()
    first = next(iter(images), None)
    return len(first) if isinstance(first, Tensor) and first.ndim == 3 else 3


def _check_rect(module: RecordedModule, loaders: object) -> None:
    pipelines = filter(None, map(pipeline_of, tree_leaves(loaders)))
    if any(pipeline.options.cuts_padding for pipeline in pipelines):
        check_takes_rect(find_adapter(module))


def _check_normalisation(module: RecordedModule, records: BatchRecords | None) -> None:
    """Refuse another mean and std than in training, unless the adapter undoes them."""
    record = module.training_record
    if not record.knows_images or not records or records.normalisation == record.normalisation:
        return
    if not traits_of(find_adapter(module)).undoes_normalisation:
        trained, given = (
            "no mean= and std=" if one is None else f"mean={list(one.mean)}, std={list(one.std)}"
            for one in (record.normalisation, records.normalisation)
        )
        raise STAGE_MISMATCH.exception(
            f"The model was trained with {trained}, and this data has {given}. Give the data the "
            "options of training."
        )


def _follows_record(loader: object) -> bool:
    """Whether it is a data module's loader, which takes from the record what it was not given."""
    is_plain = isinstance(getattr(loader, "collate_fn", None), DetectionCollate)
    return pipeline_of(loader) is not None and not is_plain


def _check_plain_loader(
    record: TrainingRecord, loader: object, records: BatchRecords | None
) -> None:
    """Refuse a loader that lacks a step of training. A size that it was given is obeyed."""
    if _follows_record(loader):
        return
    pipeline = pipeline_of(loader)
    record.check_transform(is_given=False)
    if record.size is None or not records:
        return
    if pipeline is None or pipeline.options.canvas is None:
        is_unresized = all(geometry.keeps_pixels for geometry in records.geometries)
        differs = is_unresized and records.geometries[0].canvas != record.size
    else:
        differs = pipeline.options.mode == "letterbox" != record.mode
    if differs:
        raise STAGE_MISMATCH.exception(
            f"The model was trained with size={record.size}, mode={record.mode!r}, and this "
            "loader's collate lacks them. Pass them to DetectionCollate, or use a data module, "
            "which takes them from the model unless it is given others."
        )


def _check_padding(record: TrainingRecord, loader: object, records: BatchRecords | None) -> None:
    """Refuse a plain loader's batch with padding that ``rect=True`` cut off in training."""
    if _follows_record(loader) or not records or (size := record.size) is None:
        return
    contents = (geometry.content for geometry in records.geometries if geometry.canvas == size)
    if any(rect_canvas([content], size) != size for content in contents):
        raise STAGE_MISMATCH.exception(
            f"The model was trained with rect=True, and this loader pads every image to {size}, "
            "which changes the detections. Use a data module or model.predict, which follow the "
            "model. To keep this loader, set model.training_record.rect = False."
        )


def _check_monitors(trainer: Trainer) -> None:
    """Refuse to keep, or to wait for, the lowest mAP."""
    watchers = [
        (type(one).__name__, one.monitor, one.mode)
        for one in callbacks_of(trainer)
        if isinstance(one, ModelCheckpoint | EarlyStopping)
    ] + [
        (type(one.scheduler).__name__, one.monitor, getattr(one.scheduler, "mode", "max"))
        for one in trainer.lr_scheduler_configs
    ]
    for name, monitor, mode in watchers:
        if mode == "min" and str(monitor).startswith(_SCORES):
            raise INVALID_ARGUMENT.exception(
                f'{name} monitors {monitor} with mode="min", so it takes the worst model for the '
                'best. Pass mode="max".'
            )
