"""The callback that notes which images a module is trained on, and refuses to score those."""

import os
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_collate.inputs.datasets import parts_of
from lit_collate.io.dataset import index_subset, without_subset
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.seen_images import SeenImages, file_keys
from lit_collate.io.splits import LEFT_OUT_OF_TRAINING, SEEN_IN_TRAINING
from lit_collate.lightning.lightning_private import Checkpoint, data_module_of
from lit_collate.lightning.loaders import active_loaders, record_of, stage_of
from lit_collate.loading.loaders import pipeline_of
from lit_collate.loading.mapped import MappedDataset
from lit_collate.loading.sources import IndexSource
from lit_collate.models.kept_split import SPLIT_OPTIONS, check_unseen, find_twins, paths_of, seen_in
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import printable
from lit_collate.structures.batch import records_of
from lit_collate.structures.torch_private import tree_leaves
from lit_collate.structures.types import Source

_DATA_MODULE_KEYS = {"version", "classes", "seed", "place"}
_SPLIT_READING = ("splits", "paths", *SPLIT_OPTIONS)
_ADVICE = (
    "Split the images as in training: a FolderDataModule does so when you leave out split_seed=, "
    "val_share= and group_by=. To go on with this split, make a new module around the same "
    "detector, as in DetectionModule(module.model, classes=module.classes)."
)
_OLD_ADVICE = (
    "An earlier release trained it, and split images by their names alone. Give the Trainer a "
    "FolderDataModule, which then does the same, and leave out its split_seed= and val_share=. "
    "Or read the dataset with group_by=None."
)

_records: WeakKeyDictionary[LightningModule, TrainingRecord] = WeakKeyDictionary()
"""The splits of users' own modules, which have no record."""


@runtime_checkable
class _DataModule(Protocol):
    def reading_options(self) -> dict[str, object]: ...

    def hidden_training_images(self) -> IndexSubset | None: ...

    def packed_images(self, split: str) -> frozenset[int]: ...


def split_record_of(trainer: Trainer) -> TrainingRecord:
    """The record that knows the split of the Trainer's module, whatever its class."""
    return record_of(trainer) or _records.setdefault(trainer.lightning_module, TrainingRecord())


def split_state(record: TrainingRecord) -> dict[str, Any]:
    """What a record says of how the data was split and tiled, for a data module's state."""
    reading = {name: one for name, one in record.reading.items() if name in _SPLIT_READING}
    return {
        "reading": reading,
        "seen": record.seen.to_dict(),
        "has_old_split": record.has_old_split,
        "knows_images": record.knows_images,
        "tile_side": record.tile_side,
    }


def data_module_state(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    states = (one for one in checkpoint.values() if isinstance(one, Mapping))
    return next((state for state in states if state.keys() >= _DATA_MODULE_KEYS), None)


def saved_split(checkpoint: Checkpoint) -> dict[str, Any]:
    """The `split_state` of a checkpoint. An earlier release stored only the data's settings."""
    if "split" in (state := data_module_state(checkpoint) or {}):
        return state["split"]
    settings = checkpoint.get("datamodule_hyper_parameters", {})
    reading = {name: settings[name] for name in _SPLIT_READING if name in settings}
    if paths := settings.get("path") or settings.get("root"):
        reading["paths"] = [os.path.realpath(os.path.expanduser(p)) for p in tree_leaves(paths)]
    return {"reading": reading, "has_old_split": True}


class SplitKeeper(Callback):
    """Keeps the ``reading`` and the ``seen`` images of a module's record up to date."""

    def __init__(self) -> None:
        self._before_fit = TrainingRecord()
        self._is_resumed = self._is_checked = False
        self._paths_of_batches: dict[str, bool] | None = None
        """Whether each is in the record. It is None unless only the samples tell their files."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_checked, self._paths_of_batches = False, None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        if record_of(trainer) is None and data_module_state(checkpoint):
            _records[pl_module] = TrainingRecord.from_dict(saved_split(checkpoint))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if stage_of(trainer) == "fit":
            _records.pop(pl_module, None)  # its weights may have been reset, as between folds
        self._before_fit = copy(split_record_of(trainer))
        self._is_resumed = stage_of(trainer) == "resume"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        record, data = split_record_of(trainer), data_module_of(trainer)
        parts = list(_images_of(trainer.train_dataloader))
        record.reading = {}
        if isinstance(data, _DataModule):
            record.reading = data.reading_options()
            parts = [hidden] if (hidden := data.hidden_training_images()) else parts
            held_out = data.packed_images("val") - record.seen.trained
            record.seen = record.seen.after_fit(data.packed_images("train"), held_out)
        if record_of(trainer) is None:
            record.reading = split_state(record)["reading"]
            pipeline = pipeline_of(trainer.train_dataloader)
            record.knows_images = True
            record.tile_side = None if pipeline is None else pipeline.options.tile_side
        self._paths_of_batches = {} if None in parts else None
        record.has_old_split = False
        if "paths" not in record.reading:  # a FolderDataModule keeps its splits apart
            _warn_if_scored(parts, _images_of(trainer.val_dataloaders))
        for images in filter(None, parts):
            _note_source(record, images.source)
            self._note_images(record, images)
        self._check(trainer, trainer.val_dataloaders)

    def _note_images(self, record: TrainingRecord, images: IndexSubset) -> None:
        index, used = images.index, images.index.splits_of(images.rows)
        earlier = seen_in(index, self._before_fit, self._is_resumed).trained
        held_out = (
            path
            for name in ("val", "test")
            if name in index.splits and name not in used
            for path in paths_of(index, index.splits[name])
        )
        trained = file_keys(paths_of(index, images.rows))
        seen = record.seen.after_fit(earlier | trained)
        # Those of an earlier fit stay training images, whatever split they are in now.
        record.seen = seen.after_fit((), file_keys(held_out) - (seen.trained - trained))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if self._paths_of_batches is None:
            return
        for one in getattr(pl_module, "records_of", records_of)(batch) or ():
            if one.source and one.path and one.path not in self._paths_of_batches:
                self._paths_of_batches[one.path] = False
                _note_source(split_record_of(trainer), one.source)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (paths := self._paths_of_batches) is None:
            return
        keys = [file_keys(path for path, is_noted in paths.items() if not is_noted)]
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            own, keys = keys[0], keys * trainer.world_size
            torch.distributed.all_gather_object(keys, own)
        self._paths_of_batches, record = dict.fromkeys(paths, True), split_record_of(trainer)
        record.seen = record.seen.after_fit(frozenset().union(*keys))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_end(trainer, pl_module)
        self._check(trainer, active_loaders(trainer))

    on_test_start = on_validation_start

    def _check(self, trainer: Trainer, loaders: object) -> None:
        """Check the held-out splits. A user who asks for training images knows what they are."""
        record, is_fitting = split_record_of(trainer), trainer.state.fn == "fit"
        before = self._before_fit if is_fitting else record
        if self._is_checked:
            return
        if isinstance(data := data_module_of(trainer), _DataModule):
            _check_pack(data, "test" if trainer.testing else "val", before.seen)
        for images in filter(None, _images_of(loaders)):
            if "train" in images.index.splits_of(images.rows):
                continue
            keys = file_keys(paths_of(images.index, images.rows))
            seen = seen_in(images.index, before, self._is_resumed or not is_fitting)
            if keys != seen.trained:  # else the user scores the training set itself
                advice = _OLD_ADVICE if before.has_old_split else _ADVICE
                check_unseen(images, seen.trained - seen.held_out, advice)
            if is_fitting and not trainer.sanity_checking:
                record.seen = record.seen.after_fit((), keys & record.seen.trained)
        self._is_checked = loaders is not None and not trainer.sanity_checking


def _check_pack(data: _DataModule, split: str, seen: SeenImages) -> None:
    keys, train = data.packed_images(split), data.packed_images("train")
    is_asked_for = bool(train) and train <= keys
    if not is_asked_for and (trained := keys & (seen.trained - seen.held_out)):
        raise SEEN_IN_TRAINING.exception(
            f"The model was trained on {len(trained):,} of the {len(keys):,} packed images to "
            "score, so their score would be too high. Give a FolderDataModule the folder that was "
            "packed, where each image keeps its side."
        )


def _warn_if_scored(train: Iterable[IndexSubset | None], val: Iterable[IndexSubset | None]) -> None:
    """A user's loaders cannot be changed. Validating on the training set itself is their choice."""
    files, scored = (
        [path for one in filter(None, parts) for path in paths_of(one.index, one.rows)]
        for parts in (train, val)
    )
    if 0 < len(twins := find_twins(files, scored)) < len(files):
        position, twin = next(iter(twins.items()))
        LEFT_OUT_OF_TRAINING.code.warn(
            f"The validation loader has {len(twins):,} of the training files or their bytes, e.g. "
            f"{printable(files[position])} = {printable(twin)}, so its score will be too high. "
            "Keep each image in one split, as a FolderDataModule does."
        )


def _note_source(record: TrainingRecord, source: Source) -> None:
    """Note how a dataset was read, unless a data module or an earlier dataset has told that."""
    record.reading = {**source["automatic_split"], "paths": [source["root"]], **record.reading}


def _images_of(loaders: object) -> Iterator[IndexSubset | None]:
    """The datasets from `read_dataset` that loaders read. Any other, or a wrapper, gives None."""
    for loader in tree_leaves(loaders):
        dataset = getattr(loader, "dataset", None)
        dataset = dataset.source if isinstance(dataset, MappedDataset) else dataset
        for part in parts_of(without_subset(dataset)):
            yield part.images if isinstance(part, IndexSource) else index_subset(part)
