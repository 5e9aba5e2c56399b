"""A data module's datasets, and the one list of classes that they share."""

from collections.abc import Sequence
from typing import Any

from lit_collate.inputs.class_matching import ClassMatch, listed_classes, match_classes
from lit_collate.lightning.settings import DataSettings
from lit_collate.problems import DatasetError
from lit_collate.structures.classes import (
    CLASSES_DIFFER,
    ClassMap,
    Rename,
    checked_rename,
)
from lit_collate.structures.types import (
    AnyDataset,
)

_SPLITS = ("train", "val", "test", "predict")


class SplitDatasets(DataSettings):
    """The part of a data module that builds each split once, and knows what its labels mean."""

    _datasets: dict[str, AnyDataset | None]
    _num_classes: int | None = None
    _checkpoint_classes: list[str] | None = None
    _model_classes: ClassMap | None = None
    """The model's classes, where they stand in for ``classes=``."""
    _reads_files = False

    def build_dataset(self, split: str) -> AnyDataset | None:
        """Return the dataset of a split, or None if there is none. It is called once per split.

        It may be map-style or iterable, and give samples in any form that the collate takes.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define build_dataset(self, split).")

    def get_dataset(self, split: str) -> Any:
        """Get the dataset of a split. `build_dataset` builds it on first use.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        if split not in self._datasets:
            self._datasets[split] = self.build_dataset(split)
        return self._datasets[split]

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, background first.

        They are the datasets' own, unless they are set. Setting them is the same as ``classes=``.
        """
        found = self._find_classes()
        return self._checkpoint_classes if found is None else found

    @classes.setter
    def classes(self, names: Sequence[str] | None) -> None:
        if names is not None:
            ClassMap.of(names)  # it refuses all but a list of different names
        self._given_classes = None if names is None else list(names)

    @property
    def num_classes(self) -> int:
        """The number of classes, with the background."""
        if self._num_classes is not None:
            return self._num_classes
        if self.classes is None:
            raise AttributeError(
                f"{type(self).__name__} does not know its classes. Pass their names as classes=."
            )
        return len(self.classes)

    @num_classes.setter
    def num_classes(self, count: int) -> None:
        self._num_classes = count

    def _stated_classes(self) -> ClassMap | None:
        """The classes that the user or the model gave."""
        if self._given_classes is not None:
            return ClassMap.of(self._given_classes)
        return self._model_classes

    def _find_classes(self, prefer: ClassMap | None = None) -> list[str] | None:
        if (stated := self._stated_classes()) is not None:
            return list(stated.names)
        built = [name for name in _SPLITS if self._datasets.get(name) is not None]
        present = (name for name in _SPLITS[:3] if self.get_dataset(name) is not None)
        split = built[0] if built else next(present, "train")
        if (classes := self._match(split, None, prefer).classes) is not None and classes.classes:
            return list(classes.names)
        names = listed_classes(self.get_dataset(split), self.keys)
        return None if names is None else list(names)

    def _match(
        self, split: str, given: ClassMap | None, prefer: ClassMap | None = None
    ) -> ClassMatch:
        """Match a split by name to ``given``, or else to the classes of training and validation."""
        dataset, rename = self.get_dataset(split), self._rename_of_samples()
        is_named = len(listed_classes(dataset, self.keys) or ()) > 1
        checks_rename = bool(rename) and not self._is_left_out("rename") and not self._reads_files
        needs_training = given is None and is_named and split != "predict"
        if checks_rename or (given is None and (is_named or split == "train")):
            for name in _SPLITS[:2]:
                try:
                    self.get_dataset(name)
                except Exception as error:  # it is raised again if that split is really needed
                    checks_rename = False
                    if name == "train" and needs_training:
                        raise CLASSES_DIFFER.exception(
                            f"The training data cannot be built ({error!r}), so it is unknown "
                            f"which labels the classes of {split} had there. Pass classes= with "
                            "those that the model was trained on.",
                            kind=DatasetError,
                        ) from error
        splits = {name: self._datasets.get(name) for name in (*_SPLITS[:2], split)}
        return match_classes(
            splits, self.keys, given, rename, prefer=prefer, checks_rename=checks_rename
        )

    def _match_for_loader(self, split: str) -> ClassMatch:
        given = self._stated_classes()
        if type(self).classes is not SplitDatasets.classes and self.classes is not None:
            given = ClassMap.of(self.classes)  # a subclass hides the property
        return self._match(split, given)

    def _rename_of_samples(self) -> Rename | None:
        """The part of ``rename=`` that is left for the pipeline to apply."""
        return checked_rename(self.rename)
