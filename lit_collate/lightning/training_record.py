"""Keep a module's `TrainingRecord`: learn it in training, store it, and hold later data to it."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor, nn

from lit_collate.io.dataset import index_subset, without_subset
from lit_collate.lightning.batch_classes import ClassMatcher, active_loader
from lit_collate.lightning.datamodule import DetectionDataModule
from lit_collate.lightning.lightning_private import Checkpoint, callbacks_of, data_module_of
from lit_collate.lightning.loaders import call_hook
from lit_collate.loading.collate import DetectionCollate
from lit_collate.loading.loaders import pipeline_of
from lit_collate.loading.mapped import MappedDataset
from lit_collate.loading.sources import IndexSource
from lit_collate.models.adapters import find_adapter
from lit_collate.models.adapters.base import traits_of
from lit_collate.models.adapters.torchvision import TorchvisionAdapter
from lit_collate.models.detectors import describe_model
from lit_collate.models.predictions import leave_evaluation_mode
from lit_collate.models.training_record import (
    INCOMPLETE_CHECKPOINT,
    READING_OPTIONS,
    TrainingRecord,
)
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.geometry import MODES, Mode, Size, resize_geometry
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.torch_private import tree_leaves
from lit_collate.structures.types import SampleTransform
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH
from lit_collate.transforms.val_transforms import ValTransform

_KEY = "lit_collate"
_DATA_MODULE_KEYS = {"version", "classes", "seed", "place"}
_FILE_OPTIONS = ("format", "origin", "encoding", "exif", "on_bad_file", "images", "box_format")
_SCORES = ("val_map", "val_ap_")
"""How the names start of the logged values of which more is better."""


class RecordedModule(LightningModule):
    """A module with a `TrainingRecord`, which `RecordKeeper` fills in."""

    model: nn.Module
    training_record: TrainingRecord
    class_matcher: ClassMatcher
    has_lost_record = False
    _has_loaded_record = False
    _records_before_transfer: BatchRecords | None = None

    def records_of(self, batch: object) -> BatchRecords | None:
        """The records of the batch in flight, also if a transfer or a hook has replaced its labels.

        :meta private:
        """
        if records := records_of(batch):
            return records
        records = self._records_before_transfer
        if records and isinstance(batch, tuple | list) and len(batch) == 2:
            return _in_order_of(batch[1], records)
        return records

    def load_record(self, checkpoint: Checkpoint) -> None:
        """Take a checkpoint's record, whose names are those of its weights.

        :meta private:
        """
        saved = checkpoint.get(_KEY) or {"version": 0}
        if is_old := saved["version"] < 2:
            saved = _old_record(checkpoint, saved)
        record, before = TrainingRecord.from_dict(saved), self.training_record
        if is_old:
            record.classes = self.class_matcher.by_label(saved["classes"])
            is_torchvision = isinstance(find_adapter(self), TorchvisionAdapter)
            record.is_normalised_twice = is_torchvision and record.normalisation is not None
        self.class_matcher.are_given &= record.classes is None
        record.classes = record.classes or before.classes
        if record == before:  # as after fit, when the best checkpoint is loaded
            record.transform = before.transform
        self.training_record, self._has_loaded_record, self.has_lost_record = record, True, False

    def require_record(self) -> None:
        """Refuse to predict or score with weights whose record was not loaded.

        :meta private:
        """
        if self.has_lost_record:
            raise INCOMPLETE_CHECKPOINT.exception(
                "The classes and the size of training were not loaded. Call super() in "
                "on_load_checkpoint."
            )

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        # The callback does this too, but Lightning calls none when it saves weights only.
        checkpoint[_KEY] = self.training_record.to_dict()
        saved = checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        is_users_own = not isinstance(saved.get("model", {}), Mapping)
        if not is_users_own and (description := describe_model(self.model)):
            saved["model"] = description


def _old_record(checkpoint: Checkpoint, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Make a record from what an earlier release stored of the model, or else of the data."""
    settings = checkpoint.get("datamodule_hyper_parameters", {})
    classes, images = saved.get("classes"), saved.get("images")
    for state in checkpoint.values() if not saved["version"] else ():
        if isinstance(state, Mapping) and state.keys() >= _DATA_MODULE_KEYS:
            classes = state["classes"]
            images = {name: settings[name] for name in ("size", "mode") if name in settings}
    reading = {name: settings[name] for name in READING_OPTIONS + _FILE_OPTIONS if name in settings}
    if paths := settings.get("path") or settings.get("root"):
        reading["paths"] = list(map(os.path.realpath, tree_leaves(paths)))
        reading["has_classes"] = settings.get("classes") is not None
    return {**(images or {}), "knows_images": bool(images), "classes": classes, "reading": reading}


def _in_order_of(targets: object, records: BatchRecords) -> BatchRecords:
    """The records of targets that a hook has copied, and may have reordered.

    Each target finds its record by its values. If one has been edited, the order is kept.
    """
    if not isinstance(targets, tuple | list) or len(targets) != len(records):
        return records
    if not all(isinstance(target, Mapping) for target in targets):
        return records
    left, ordered = list(records), BatchRecords()
    for target in targets:
        index = next((i for i, record in enumerate(left) if record.describes(target)), None)
        if index is None:
            return records
        ordered.append(left.pop(index))
    return ordered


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
        if isinstance(pl_module, RecordedModule):
            record = pl_module.training_record
            record.reading = _reading_of(trainer)
            if isinstance(data := data_module_of(trainer), DetectionDataModule):
                record.most_objects = max(record.most_objects, data.most_objects())

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_new_epoch = True  # a loader may have been built anew, at another size

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if not isinstance(pl_module, RecordedModule):
            return
        pl_module.class_matcher.require_matched(batch, pl_module, 0)
        record, records = pl_module.training_record, pl_module.records_of(batch)
        record.most_objects = max([record.most_objects, *_object_counts(batch, records)])
        if self._is_new_epoch and (channels := _channels(batch)):
            record.channels = channels
            _learn_images(record, trainer, records)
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
        pl_module.class_matcher.require_matched(batch, pl_module, dataloader_idx)
        if batch_idx == 0 and not trainer.sanity_checking:
            loader, records = active_loader(trainer, dataloader_idx), pl_module.records_of(batch)
            _check_normalisation(pl_module, records)
            if trainer.state.fn != "fit":
                pl_module.require_record()
                _check_plain_loader(pl_module.training_record, loader, records)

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


def _reading_of(trainer: Trainer) -> dict[str, object]:
    """How the training files were read and split, as far as that can be told."""
    data = data_module_of(trainer)
    reading = data.reading_options() if isinstance(data, DetectionDataModule) else {}
    dataset = getattr(trainer.train_dataloader, "dataset", None)
    dataset = without_subset(dataset.source if isinstance(dataset, MappedDataset) else dataset)
    images = dataset.images if isinstance(dataset, IndexSource) else index_subset(dataset)
    if images is None or "split_seed" in reading:
        return reading
    index = images.index
    seen = [name for name, rows in index.splits.items() if np.isin(rows, images.rows).any()]
    splits: dict[str, str | None] = {"train": "trainval"} if "val" in seen else {}
    if "test" in seen:
        splits["test"] = None
    automatic = {"split_seed": index.split_seed, "val_share": index.val_share}
    return {**reading, **automatic, "splits": splits, "paths": [os.path.realpath(index.root)]}


def _object_counts(batch: object, records: BatchRecords | None) -> list[int]:
    """The objects in each image as it was annotated. A mosaic holds those of several."""
    if records is not None:
        return [len(one.ground_truth["boxes"]) for one in records if one.ground_truth]
    targets = batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else ()
    return [len(target.get("boxes", ())) for target in targets if isinstance(target, Mapping)]


def _channels(batch: object) -> int | None:
    """None for a batch without images."""
    if isinstance(batch, DetectionBatch):
        return batch.images.shape[1] if len(batch) else None
    images = batch[0] if isinstance(batch, tuple | list) and len(batch) == 2 else ()
    first = next(iter(images), None)
    return len(first) if isinstance(first, Tensor) and first.ndim == 3 else 3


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


def _check_plain_loader(
    record: TrainingRecord, loader: object, records: BatchRecords | None
) -> None:
    """Refuse a loader that lacks a step of training. A size that it was given is obeyed."""
    pipeline = pipeline_of(loader)
    if pipeline and not isinstance(getattr(loader, "collate_fn", None), DetectionCollate):
        return  # a data module has taken them from the record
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
