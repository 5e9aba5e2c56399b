"""What a model knows of its training data: the classes, and how the images were prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer

from lit_collate.checks.dataset_checks import declared_classes
from lit_collate.evaluation.preprocessing import Preprocessing
from lit_collate.lightning.datamodule import DetectionDataModule
from lit_collate.loading.loaders import augments
from lit_collate.models.class_names import check_same_meaning, renumbered_class, warn_of_retraining
from lit_collate.problems.codes import make_problem, warn_of
from lit_collate.structures.classes import first_difference, names_by_label
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.torch_private import tree_leaves
from lit_collate.structures.types import SampleTransform
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH

_KEY, _VERSION = "lit_collate", 1
_DATA_MODULE_KEYS = {"version", "classes", "seed", "place"}


class TrainingRecord:
    def __init__(self, num_classes: int, first_label: int) -> None:
        self.num_classes, self.first_label = num_classes, first_label
        self.classes: list[str] | None = None
        self.preprocessing: Preprocessing | None = None
        self.transform: SampleTransform | None = None
        self.given_classes: Any = None
        """What a user has set as the module's ``classes``, which need not be names."""
        self.before_transfer: BatchRecords | None = None
        self.is_lost = False
        """Whether the module came from a checkpoint that this record never saw."""
        self.was_loaded = False

    @property
    def names(self) -> list[str] | None:
        given = self.given_classes
        are_names = isinstance(given, list | tuple) and all(isinstance(one, str) for one in given)
        return (self.by_label(given) if are_names else None) or self.classes

    def __getstate__(self) -> dict[str, Any]:  # a user's transform may be a lambda
        return {**vars(self), "transform": None, "before_transfer": None}

    def by_label(self, classes: Sequence[object] | None) -> list[str] | None:
        if classes is None or not len(classes):
            return None
        if len(classes) == self.num_classes:
            return [str(name) for name in classes]
        return names_by_label(classes, self.first_label)

    def shown_names(self, trainer: Trainer) -> Sequence[str]:
        """For pictures and logs, also of a model that has not been trained yet."""
        of_data = getattr(getattr(trainer, "datamodule", None), "classes", None)
        return self.names or (isinstance(of_data, list | tuple) and self.by_label(of_data)) or ()

    def learn_classes(self, trainer: Trainer) -> None:
        """Training gives the labels the data's meaning, whatever they meant before."""
        if (classes := self._classes_of(trainer, trainer.train_dataloader)) is None:
            return
        warn_of_retraining(classes, self.classes or ())
        self.classes = classes

    def check_classes(self, trainer: Trainer, loaders: Any) -> None:
        if self.classes is not None:
            check_same_meaning(self._classes_of(trainer, loaders) or (), self.classes)

    def warn_of_other_labels(self, trainer: Trainer) -> None:
        classes = self.classes and self._classes_of(trainer, trainer.predict_dataloaders)
        if facts := renumbered_class(classes or (), self.classes or ()):
            warn_of(make_problem("classes-differ", "predicted", None, **facts))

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
        """Validation's, since training's may be augmented."""
        loaders = tree_leaves([trainer.val_dataloaders, trainer.train_dataloader])
        found = next(filter(None, map(Preprocessing.of_loader, loaders)), None)
        data = getattr(trainer, "datamodule", None)
        self.transform = data.val_transforms() if isinstance(data, DetectionDataModule) else None
        if found is None:
            found = Preprocessing() if records is None else Preprocessing.of_batch(records)
        self.preprocessing = replace(
            found,
            channels=channels,
            has_transform=self.transform is not None,
        )

    def save(self, checkpoint: dict[str, Any]) -> None:
        preprocessing = self.preprocessing and self.preprocessing.to_dict()
        checkpoint[_KEY] = {"version": _VERSION, "classes": self.names, "images": preprocessing}

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint.get(_KEY) or _from_data_module(checkpoint)
        if saved["version"] > _VERSION:
            raise ValueError("The checkpoint comes from a newer lit-collate. Upgrade to open it.")
        self.classes = self.by_label(saved["classes"]) or self.classes
        self.was_loaded = True
        if saved["images"]:
            self.preprocessing = Preprocessing.from_dict(saved["images"])

    def _classes_of(self, trainer: Trainer, loaders: Any) -> list[str] | None:
        data = getattr(trainer, "datamodule", None)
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


def _from_data_module(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint without the record holds the same facts in its data module's part."""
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
