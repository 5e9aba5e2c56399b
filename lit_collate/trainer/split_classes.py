"""The classes of a data module whose splits each name their own."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lit_collate.core.classes import BACKGROUND, UNUSED, Classes, is_background
from lit_collate.core.problems import make_problem, warn_of
from lit_collate.loading.class_matching import (
    check_against,
    classes_of_model,
    merge_classes,
    wrapped_classes,
)
from lit_collate.loading.dataset_info import Keys


@dataclass
class SplitClasses:
    get_dataset: Callable[[str], Any]
    built: Mapping[str, Any]
    """The datasets that have been built so far, by split."""
    keys: Keys

    def of_model(self) -> Any:
        """What a model's labels mean: the classes of training, and then any more of validation.

        So training is built even for a test. Where it cannot be, the test's own classes serve.
        """
        splits = [split for split, dataset in self.built.items() if dataset is not None]
        splits = splits or [self._first_split()]
        for split in splits:
            if (own := self.own(split)) is not None:
                return list(self._merged(split) or own)
        names = wrapped_classes(self.get_dataset(splits[0]))
        if names is not None and "train" not in self.built:
            with suppress(Exception):  # it is raised again if training is really needed
                self.get_dataset("train")
                return self.of_model()
        return list(names) if isinstance(names, tuple) else names

    def own(self, split: str) -> Classes | None:
        return merge_classes({split: self.get_dataset(split)}, self.keys)

    def to_match(self, split: str, stated: object, were_given: bool) -> Classes | None:
        """What a split's labels are matched to, when the module's classes are ``stated``."""
        dataset = self.get_dataset(split)
        own = None if were_given else self.own(split)
        classes = tuple(map(str, stated)) if isinstance(stated, list | tuple) else None
        # Names that were set on the module and are not the dataset's only rename its labels.
        if own is not None and not set(own[1:]) <= set(classes or ()):
            classes = self._merged(split, {split: dataset})
        elif own and classes and is_background(own[0]) and not is_background(classes[0]):
            classes = (BACKGROUND, *classes)
        check_against(classes, split, dataset, self.keys)
        if own is not None and split != "train":
            self._compare_with_training(split, own)
        return classes

    def are_of_training(self, names: Sequence[str]) -> bool:
        return "train" in self.built and self.own("train") == tuple(names)

    def _first_split(self) -> str:
        present = (name for name in ("train", "val", "test") if self.get_dataset(name) is not None)
        return next(present, "train")

    def _merged(self, asking_split: str, more: Mapping[str, Any] | None = None) -> Classes | None:
        datasets = {**self._fitting_splits(asking_split), **(more or {})}
        return classes_of_model(datasets, self.keys) if datasets else None

    def _fitting_splits(self, asking_split: str) -> dict[str, Any]:
        datasets = {}
        for name in ("train", "val"):
            try:
                datasets[name] = self.get_dataset(name)
            except Exception as error:  # it is raised again if that split is really needed
                if name == "train":
                    facts = {"error": error, "place": asking_split}
                    warn_of(make_problem("classes-differ", "no training", None, **facts))
        return datasets

    def _compare_with_training(self, split: str, own: Classes) -> None:
        if (training := self.built.get("train")) is None:
            return
        trained = classes_of_model({"train": training}, self.keys)
        if trained is None:
            facts = {"unnamed": "train", "classes": list(own[1:])}
            warn_of(make_problem("classes-differ", "no names", None, **facts))
            return
        names = [name for name in own[1:] if name not in trained and not name.startswith(UNUSED)]
        if names:
            warn_of(make_problem("classes-differ", "not in training", place=split, names=names))
