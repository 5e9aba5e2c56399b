"""The part of `DetectionModule` that holds its `TrainingRecord`, saves it and loads it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, cast

from lightning.pytorch import LightningModule
from torch import distributed, nn

from lit_collate.lightning.batch_classes import ClassMatcher
from lit_collate.lightning.datamodule import DetectionDataModule
from lit_collate.lightning.lightning_private import (
    Checkpoint,
    data_module_of,
    starts_ranks_from_here,
    trainer_of,
)
from lit_collate.lightning.loaders import call_hook
from lit_collate.lightning.split_keeper import data_module_state, saved_split
from lit_collate.models.adapters import find_adapter
from lit_collate.models.adapters.hugging_face import write_class_names
from lit_collate.models.adapters.torchvision import TorchvisionAdapter
from lit_collate.models.detectors import describe_model, settings_to_save, take_saved_settings
from lit_collate.models.training_record import (
    INCOMPLETE_CHECKPOINT,
    READING_OPTIONS,
    TrainingRecord,
)
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.batch import records_of, targets_of
from lit_collate.structures.classes import CLASSES_DIFFER, ClassMap
from lit_collate.structures.devices import to_cpu
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.torch_private import COMPILED_PREFIX
from lit_collate.structures.types import BoxDict

_KEY = "lit_collate"
_FILE_OPTIONS = ("format", "origin", "encoding", "exif", "on_bad_file", "images", "box_format")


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
        return records and _in_order_of(targets_of(batch) or (), records)

    def _name_labels(self, classes: ClassMap | None) -> None:
        if classes is not None and len(classes) != self.class_matcher.num_classes:
            raise INVALID_ARGUMENT.exception(
                f"classes= and the background make {len(classes)} classes, and the model has "
                f"{self.class_matcher.num_classes}. num_classes counts the background too."
            )
        self.training_record.classes, self.class_matcher.are_given = classes, classes is not None

    def _rename_loaded(self, given: ClassMap) -> None:
        """Give a loaded model new names, unless one of its own would move to another label."""
        saved = self.training_record.classes or given
        for label, name in enumerate(given.names):
            if name in saved and saved.name_of(label) != name:
                raise CLASSES_DIFFER.exception(
                    f"classes= makes {name!r} the label {label}, and the checkpoint's weights have "
                    f"it as {saved.label_of(name)}. Leave classes= out: data is matched by name."
                )
        self._name_labels(given)

    def load_record(self, checkpoint: Checkpoint) -> None:
        """Take a checkpoint's record, whose names are those of its weights.

        :meta private:
        """
        saved = checkpoint.get(_KEY) or {"version": 0}
        if is_old := saved["version"] < 2:
            saved = _old_record(checkpoint, saved)
        take_saved_settings(self.model, saved)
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

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """The weights. A forked or spawned rank whose fit is over adds the record, since Lightning
        sends nothing else back to the main process.

        :meta private:
        """
        weights, trainer = super().state_dict(*args, **kwargs), trainer_of(self)
        is_over = trainer is not None and trainer.state.finished and starts_ranks_from_here(trainer)
        if is_over and distributed.is_initialized():
            weights[_KEY] = self.training_record.to_dict()
        return weights

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load weights, and the record that a rank has sent with them.

        :meta private:
        """
        if _KEY in state_dict:
            state_dict = copy.copy(cast(dict[str, Any], state_dict))
            self._take_record_of_ranks(TrainingRecord.from_dict(state_dict.pop(_KEY)))
        return super().load_state_dict(state_dict, *args, **kwargs)

    def _take_record_of_ranks(self, record: TrainingRecord) -> None:
        data = (trainer := trainer_of(self)) and data_module_of(trainer)
        if record.has_transform and isinstance(data, DetectionDataModule):
            record.transform = call_hook(data, "val_transforms")
        if classes := record.classes:
            write_class_names(self.model, classes.names, classes.first_label)
        self.training_record, self.has_lost_record = record, False

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.load_record(checkpoint)
        if weights := checkpoint.get("state_dict"):  # FSDP has taken them out
            # Other parts of the model may be compiled now than when it was saved.
            own = {key.replace(COMPILED_PREFIX, ""): key for key in self.state_dict()}
            for key in list(weights):
                weights[own.get(key.replace(COMPILED_PREFIX, ""), key)] = weights.pop(key)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        # The callback does this too, but Lightning calls none when it saves weights only.
        checkpoint[_KEY] = self.training_record.to_dict() | settings_to_save(self.model)
        saved = checkpoint.setdefault(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        is_users_own = not isinstance(saved.get("model", {}), Mapping)
        if not is_users_own and (description := describe_model(self.model)):
            saved["model"] = description


def _old_record(checkpoint: Checkpoint, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Make a record from what an earlier release stored of the model, or else of the data."""
    settings = checkpoint.get("datamodule_hyper_parameters", {})
    classes, images = saved.get("classes"), saved.get("images")
    if not saved["version"] and (state := data_module_state(checkpoint)):
        classes = state["classes"]
        images = {name: settings[name] for name in ("size", "mode") if name in settings}
    split = saved_split(checkpoint)
    reading = {name: settings[name] for name in READING_OPTIONS + _FILE_OPTIONS if name in settings}
    reading |= {**split["reading"], "has_classes": settings.get("classes") is not None}
    known = {**(images or {}), "knows_images": bool(images), "classes": classes}
    return {**known, **split, "reading": reading}


def _in_order_of(targets: Sequence[BoxDict], records: BatchRecords) -> BatchRecords:
    """The records of targets that a hook has copied, and may have reordered.

    Each target finds its record by its values. If one has been edited, the order is kept.
    """
    if len(targets) != len(records):
        return records
    left, ordered = list(records), BatchRecords()
    for target in to_cpu([{k: one.get(k) for k in ("boxes", "labels")} for one in targets]):
        index = next((i for i, record in enumerate(left) if record.describes(target)), None)
        if index is None:
            return records
        ordered.append(left.pop(index))
    return ordered
