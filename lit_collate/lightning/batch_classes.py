"""Give each batch the labels of the model's classes, by name."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_collate.inputs.datasets import describe_dataset, parts_of
from lit_collate.io.dataset import index_subset
from lit_collate.lightning.datamodule import DetectionDataModule
from lit_collate.lightning.lightning_private import data_module_of
from lit_collate.lightning.loaders import active_loaders
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import SampleRef
from lit_collate.structures.batch import DetectionBatch, records_of, targets_of
from lit_collate.structures.carrier import attach_records
from lit_collate.structures.classes import CLASSES_DIFFER, ClassMap, is_background
from lit_collate.structures.record import BatchRecords, SampleRecord
from lit_collate.structures.results import class_map
from lit_collate.structures.torch_private import tree_leaves


@dataclass
class ClassMatcher:
    """Matches the data's classes to a module's. Training may also give the module new ones.

    Attributes:
        num_classes: how many labels the model has.
        first_label: the lowest of them that is a class.
        are_given: whether the user has named the model's classes. Training then keeps the names.
    """

    num_classes: int
    first_label: int
    are_given: bool = False
    _may_learn: bool = True
    _has_matched: bool = False
    _declared: dict[tuple[object, int], ClassMap | None] = field(default_factory=dict)

    def start_run(self) -> None:
        self._may_learn, self._has_matched, self._declared = True, False, {}

    def by_label(self, names: Sequence[object] | None) -> ClassMap | None:
        """Read a list of names that may lack the background."""
        if names is None or not len(names):
            return None
        if len(names) == self.num_classes or is_background(str(names[0])):
            return ClassMap.by_label(names, self.first_label)
        return ClassMap.of(names, self.first_label)

    def match(self, batch: object, trainer: Trainer, record: TrainingRecord, index: int) -> object:
        """The batch of a loader, or a copy with the model's labels.

        A class that the model lacks is refused.
        """
        self._has_matched = True
        if not (trainer.training or trainer.validating or trainer.testing):
            return batch  # also in the sanity check, which comes before the classes are learned
        of_images = self._classes_of(batch, trainer, index)
        of_data = next(filter(None, of_images), None)
        if of_data and trainer.training and self._may_learn:
            record.classes, self._may_learn = self._to_train(of_data, record.classes), False
        if (to := record.classes) is None:
            return batch
        to_match = [one if one and one.names != to.names[: len(one)] else None for one in of_images]
        return _relabelled(batch, to_match, to) if any(to_match) else batch

    def require_matched(
        self, batch: object, trainer: Trainer, record: TrainingRecord, index: int
    ) -> None:
        """Refuse a batch that needed `match`, where a hook of the user's has replaced it."""
        if not self._has_matched and self.match(batch, trainer, record, index) is not batch:
            raise CLASSES_DIFFER.exception(
                "The data numbers its classes differently from the model. Give the data "
                "classes=model.classes, or leave transfer_batch_to_device to DetectionModule."
            )
        self._has_matched = False

    def _to_train(self, of_data: ClassMap, own: ClassMap | None) -> ClassMap:
        """A model that has all of the data's classes keeps its labels. Any other starts anew."""
        if own is None:
            return of_data
        has_all = all(name in own or is_background(name) for name in of_data.classes)
        return own if has_all or self.are_given else of_data

    def _classes_of(self, batch: object, trainer: Trainer, index: int) -> list[ClassMap | None]:
        """What each image's labels mean: by the batch, or else by the loader's dataset."""
        records = records_of(batch)
        if isinstance(batch, DetectionBatch):
            lists = [batch.classes or record.classes for record in batch.origins]
        else:
            lists = (
                [one.classes for one in records]
                if records
                else [None] * len(targets_of(batch) or ())
            )
        if any(lists):
            return [class_map(tuple(one), self.first_label) if one else None for one in lists]
        if (key := (trainer.state.stage, index)) not in self._declared:
            self._declared[key] = self._declared_by(trainer, index, records is not None)
        return [self._declared[key]] * len(lists)

    def _declared_by(self, trainer: Trainer, index: int, has_records: bool) -> ClassMap | None:
        if isinstance(data := data_module_of(trainer), DetectionDataModule):
            return self.by_label(data.classes)
        parts = parts_of(getattr(active_loader(trainer, index), "dataset", None))
        # The records of a dataset from read_dataset lack its classes only after an edit.
        own = (part for part in parts if not (has_records and index_subset(part)))
        declared = [one for part in own if (one := self.by_label(describe_dataset(part).classes))]
        longest = max(declared, key=len, default=None)
        for one in declared:
            if longest and (label := one.first_conflict(longest)) is not None:
                raise CLASSES_DIFFER.exception(
                    f"The label {label} is {one.name_of(label)!r} in one part of the loader's "
                    f"dataset, and {longest.name_of(label)!r} in another. Give the joined dataset "
                    "to a data module, which matches its parts by name."
                )
        return longest


def active_loader(trainer: Trainer, dataloader_idx: int) -> object:
    return dict(enumerate(tree_leaves(active_loaders(trainer)))).get(dataloader_idx)


def _relabelled(batch: object, of_images: Sequence[ClassMap | None], to: ClassMap) -> object:
    if isinstance(batch, DetectionBatch):
        batch = copy.copy(batch)
        batch.labels, batch.origins = batch.labels.clone(), batch.origins.copy()
        for position, (own, record) in enumerate(zip(of_images, batch.origins)):
            labels, real = batch.labels[position], batch.mask[position]
            labels[real] = _translate(labels[real], record, own or to, to, position)
        batch.classes = to.names
        return batch
    records, targets = records_of(batch), [dict(target) for target in targets_of(batch) or ()]
    for position, (own, target) in enumerate(zip(of_images, targets)):
        record = records[position] if records else SampleRecord()
        target["labels"] = _translate(target["labels"], record, own or to, to, position)
        if records:
            attach_records(BatchRecords([record]), target["labels"])
    return cast(Sequence[object], batch)[0], targets


def _translate(
    labels: Tensor, record: SampleRecord, own: ClassMap, to: ClassMap, position: int
) -> Tensor:
    """Translate an image's labels, and those that its record holds."""

    def translated(values: Tensor | np.ndarray) -> np.ndarray:
        given = np.array(values.tolist(), np.int64)
        return own.translate(given, to, SampleRef(position, record.id))

    if truth := record.ground_truth:
        record.ground_truth = {**truth, "labels": translated(truth["labels"])}
    if then := record.handed_out:
        record.handed_out = {**then, "labels": torch.from_numpy(translated(then["labels"]))}
    record.classes = to.names
    return torch.from_numpy(translated(labels)).to(labels.device)
