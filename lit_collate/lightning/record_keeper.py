"""Keeping a `DetectionModule`'s record up to date. As a callback it runs whichever of the module's
hooks a subclass replaces."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer

from lit_collate.lightning.training_record import TrainingRecord
from lit_collate.models.class_names import write_class_names
from lit_collate.models.detectors import describe_model
from lit_collate.models.predictions import leave_evaluation_mode
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.torch_private import tree_leaves


class RecordKeeper(Callback):
    def __init__(self) -> None:
        self._knows_preprocessing = False

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if _record_of(pl_module):
            leave_evaluation_mode(pl_module.model)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if record := _record_of(pl_module):
            record.learn_classes(trainer)
            write_class_names(pl_module.model, record.classes, record.first_label)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._knows_preprocessing = False  # a loader may have been built anew, at another size

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._knows_preprocessing and (record := _record_of(pl_module)):
            records = records_of(batch) or record.before_transfer
            record.learn_preprocessing(trainer, records, _channels(batch))
            self._knows_preprocessing = True

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit" and (record := _record_of(pl_module)):
            record.check_classes(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        if record := _record_of(pl_module):
            record.check_classes(trainer, trainer.test_dataloaders)

    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        if record := _record_of(pl_module):
            record.warn_of_other_labels(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0 and trainer.state.fn != "fit":
            _check_first_batch(pl_module, trainer.val_dataloaders, dataloader_idx, batch)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:
            _check_first_batch(pl_module, trainer.test_dataloaders, dataloader_idx, batch)

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0:
            _check_first_batch(pl_module, trainer.predict_dataloaders, dataloader_idx, batch)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        add_record(pl_module, checkpoint)


def add_record(module: Any, checkpoint: dict[str, Any]) -> None:
    """What `predict` needs, and how to build the model again."""
    if (record := _record_of(module)) is None:
        return
    record.save(checkpoint)
    saved = checkpoint.setdefault(module.CHECKPOINT_HYPER_PARAMS_KEY, {})
    is_users_own = not isinstance(saved.get("model", {}), Mapping)
    if not is_users_own and (description := describe_model(module.model)):
        saved["model"] = description


def _check_first_batch(module: object, loaders: Any, number: int, batch: Any) -> None:
    if record := _record_of(module):
        loader = dict(enumerate(tree_leaves(loaders))).get(number)
        record.check_preprocessing(loader, records_of(batch) or record.before_transfer)


def _record_of(module: object) -> TrainingRecord | None:
    """The Trainer may go on to another kind of module."""
    return getattr(module, "_training_record", None)


def _channels(batch: Any) -> int:
    images = batch.images if isinstance(batch, DetectionBatch) else None
    if isinstance(batch, tuple | list) and len(batch) == 2:
        images = batch[0]
    shape: Any = getattr(next(iter(images if images is not None else ()), None), "shape", ())
    return shape[0] if len(shape) == 3 else 3
