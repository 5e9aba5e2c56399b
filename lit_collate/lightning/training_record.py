"""What a model knows of its training data: the classes, and how the images were prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lit_collate.checks.dataset_checks import declared_classes
from lit_collate.evaluation.preprocessing import Preprocessing
from lit_collate.lightning.datamodule import DetectionDataModule
from lit_collate.lightning.lightning_private import Checkpoint, data_module_of
from lit_collate.lightning.loaders import active_loaders, call_hook
from lit_collate.loading.loaders import augments
from lit_collate.models.class_names import (
    check_same_meaning,
    renumbered_class,
    warn_of_retraining,
    write_class_names,
)
from lit_collate.models.detectors import describe_model
from lit_collate.models.predictions import leave_evaluation_mode
from lit_collate.problems import NEWER_FORMAT
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.classes import CLASSES_DIFFER, first_difference, names_by_label
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.torch_private import tree_leaves
from lit_collate.structures.types import SampleTransform
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH

_KEY, _VERSION = "lit_collate", 1
_DATA_MODULE_KEYS = {"version", "classes", "seed", "place"}


class TrainingRecord:
    """The classes and the preprocessing of a model's training, which checkpoints store."""

    def __init__(self, num_classes: int, first_label: int) -> None:
        self.num_classes, self.first_label = num_classes, first_label
        self.classes: list[str] | None = None
        self.preprocessing: Preprocessing | None = None
        self.transform: SampleTransform | None = None
        self.is_lost = False
        """Whether the module was loaded from a checkpoint, and this record was not."""
        self.was_loaded = False

    def __getstate__(self) -> dict[str, object]:  # a user's transform may be a lambda
        return {**vars(self), "transform": None}

    def by_label(self, classes: Sequence[object] | None) -> list[str] | None:
        """One name for each of the model's labels, from a list that may lack the background."""
        if classes is None or not len(classes):
            return None
        if len(classes) == self.num_classes:
            return [str(name) for name in classes]
        return names_by_label(classes, self.first_label)

    def shown_names(self, trainer: Trainer) -> Sequence[str]:
        """The names for drawings and logs. An untrained model takes those of the data."""
        of_data = getattr(data_module_of(trainer), "classes", None)
        return self.classes or (isinstance(of_data, list | tuple) and self.by_label(of_data)) or ()

    def learn_classes(self, trainer: Trainer) -> None:
        """Take the classes of the training data, whatever the labels meant before."""
        if (classes := self._classes_of(trainer, trainer.train_dataloader)) is None:
            return
        warn_of_retraining(classes, self.classes or ())
        self.classes = classes

    def check_classes(self, trainer: Trainer, loaders: object) -> None:
        if self.classes is not None:
            check_same_meaning(self._classes_of(trainer, loaders) or (), self.classes)

    def warn_of_other_labels(self, trainer: Trainer) -> None:
        classes = self.classes and self._classes_of(trainer, trainer.predict_dataloaders)
        if facts := renumbered_class(classes or (), self.classes or ()):
            CLASSES_DIFFER.warn(
                f"The class {facts['name']!r} is the label {facts['label']} in the data and "
                f'{facts["other"]} in the predictions. Go by their "names", or give the data '
                "classes=model.classes for its category_ids."
            )

    def check_preprocessing(self, loader: object, records: BatchRecords | None) -> None:
        if augments(loader):
            STAGE_MISMATCH.warn(
                "A loader that is scored or predicted on augments its images. Detections are not "
                "moved back, so they do not fit the original images. Leave out augment=, or give "
                "the data module this dataset as its validation split."
            )
        if self.preprocessing is None or not records:
            return
        if problem := self.preprocessing.compare(loader, records):
            problem.warn()

    def learn_preprocessing(
        self, trainer: Trainer, records: BatchRecords | None, channels: int
    ) -> None:
        """Note how validation prepares its images. Those of training may be augmented."""
        loaders = tree_leaves([trainer.val_dataloaders, trainer.train_dataloader])
        found = next(filter(None, map(Preprocessing.of_loader, loaders)), None)
        data = data_module_of(trainer)
        self.transform = None
        if isinstance(data, DetectionDataModule):
            self.transform = call_hook(data, "val_transforms")
        if found is None:
            found = Preprocessing() if records is None else Preprocessing.of_batch(records)
        has_transform = self.transform is not None
        self.preprocessing = replace(found, channels=channels, has_transform=has_transform)

    def save(self, checkpoint: Checkpoint) -> None:
        preprocessing = self.preprocessing and self.preprocessing.to_dict()
        checkpoint[_KEY] = {"version": _VERSION, "classes": self.classes, "images": preprocessing}

    def load(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.get(_KEY) or _from_data_module(checkpoint)
        if saved["version"] > _VERSION:
            raise NEWER_FORMAT.exception(
                "The checkpoint comes from a newer lit-collate. Upgrade to open it."
            )
        self.classes = self.by_label(saved["classes"]) or self.classes
        self.was_loaded = True
        if saved["images"]:
            self.preprocessing = Preprocessing.from_dict(saved["images"])

    def _classes_of(self, trainer: Trainer, loaders: object) -> list[str] | None:
        data = data_module_of(trainer)
        if isinstance(data, DetectionDataModule):
            return self.by_label(data.classes)
        declared = [
            names
            for loader in tree_leaves(loaders)
            for names in declared_classes(loader, "").values()
        ]
        if not declared or any(first_difference(declared[0], one) is not None for one in declared):
            return None
        return self.by_label(max(declared, key=len))


def _from_data_module(checkpoint: Checkpoint) -> dict[str, Any]:
    """Make a record for a checkpoint that has none, from the state of its data module."""
    states = (
        state
        for state in checkpoint.values()
        if isinstance(state, Mapping) and state.keys() >= _DATA_MODULE_KEYS
    )
    if (state := next(states, None)) is None:
        return {"version": _VERSION, "classes": None, "images": None}
    settings = checkpoint.get("datamodule_hyper_parameters", {})
    images = {name: settings[name] for name in ("size", "mode") if name in settings}
    return {"version": _VERSION, "classes": state["classes"], "images": images}


class RecordedModule(LightningModule):
    """A module with a `TrainingRecord`, which `RecordKeeper` fills in."""

    model: nn.Module
    training_record: TrainingRecord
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

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        # The callback does this too, but Lightning calls none when it saves weights only.
        _add_record(self, checkpoint)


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


def _add_record(module: RecordedModule, checkpoint: Checkpoint) -> None:
    """Store what `predict` needs, and how to build the model again."""
    module.training_record.save(checkpoint)
    saved = checkpoint.setdefault(module.CHECKPOINT_HYPER_PARAMS_KEY, {})
    is_users_own = not isinstance(saved.get("model", {}), Mapping)
    if not is_users_own and (description := describe_model(module.model)):
        saved["model"] = description


class RecordKeeper(Callback):
    """Keeps a module's record up to date, and checks later data against it.

    It is a callback so that it runs whichever hooks a subclass overrides. The Trainer may later be
    given a module of another kind.
    """

    def __init__(self) -> None:
        self._knows_preprocessing = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, RecordedModule):
            leave_evaluation_mode(pl_module.model)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, RecordedModule):
            record = pl_module.training_record
            record.learn_classes(trainer)
            write_class_names(pl_module.model, record.classes, record.first_label)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._knows_preprocessing = False  # a loader may have been built anew, at another size

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        if isinstance(pl_module, RecordedModule) and not self._knows_preprocessing:
            records = pl_module.records_of(batch)
            pl_module.training_record.learn_preprocessing(trainer, records, _channels(batch))
            self._knows_preprocessing = True

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, RecordedModule) and trainer.state.fn != "fit":
            pl_module.training_record.check_classes(trainer, active_loaders(trainer))

    on_test_start = on_validation_start

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, RecordedModule):
            pl_module.training_record.warn_of_other_labels(trainer)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if isinstance(pl_module, RecordedModule) and batch_idx == 0 and trainer.state.fn != "fit":
            loader = dict(enumerate(tree_leaves(active_loaders(trainer)))).get(dataloader_idx)
            pl_module.training_record.check_preprocessing(loader, pl_module.records_of(batch))

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        if isinstance(pl_module, RecordedModule):
            _add_record(pl_module, checkpoint)


def _channels(batch: object) -> int:
    if isinstance(batch, DetectionBatch):
        return batch.images.shape[1] if len(batch) else 3
    images = batch[0] if isinstance(batch, tuple | list) and len(batch) == 2 else ()
    first = next(iter(images), None)
    return len(first) if isinstance(first, Tensor) and first.ndim == 3 else 3
