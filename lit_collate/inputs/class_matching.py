"""Making one list of classes for several datasets: the splits, and the parts of each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from lit_collate.inputs.datasets import Keys, coco_classes, describe_dataset, parts_of
from lit_collate.problems import DatasetError
from lit_collate.structures.classes import (
    BACKGROUND,
    CLASSES_DIFFER,
    UNUSED,
    Classes,
    first_difference,
    is_background,
    union_of_classes,
)


def classes_by_place(splits: Mapping[str, object], keys: Keys) -> dict[str, Classes | None]:
    """Each part's own classes, under a name for messages such as ``part 1 of train``."""
    found = {}
    for split, dataset in splits.items():
        parts = [] if dataset is None else list(parts_of(dataset))
        for number, part in enumerate(parts):
            place = split if len(parts) == 1 else f"part {number} of {split}"
            found[place] = describe_dataset(part, keys).classes
    return found


def merge_classes(splits: Mapping[str, object], keys: Keys) -> Classes | None:
    """Join the classes of several datasets; None if none names its classes.

    The first dataset keeps its labels, and the classes that only later ones have follow.
    """
    named = {place: names for place, names in classes_by_place(splits, keys).items() if names}
    if not named:
        return None
    if not _check_matchable(named):
        return max(named.values(), key=len)
    first, *others = named.values()
    return union_of_classes([first, *([n for n in o if not n.startswith(UNUSED)] for o in others)])


def classes_of_model(splits: Mapping[str, object], keys: Keys) -> Classes | None:
    """Like `merge_classes`, but the classes behind a wrapper around the first split come first."""
    merged, (name, first) = merge_classes(splits, keys), next(iter(splits.items()))
    if first is None or merge_classes({name: first}, keys):
        return merged
    behind = wrapped_classes(first)
    if not isinstance(behind, list | tuple) or not behind or not is_background(str(behind[0])):
        return merged
    return union_of_classes([behind, merged or ()])


def check_against(classes: Classes | None, split: str, dataset: object, keys: Keys) -> None:
    """Raise for a part that cannot be matched to ``classes``, and warn of a doubtful one."""
    _warn_of_clash_behind_wrappers(split, dataset, keys)
    if classes is None:
        return
    own = classes_by_place({split: dataset}, keys)
    for place, names in own.items():
        if names and not is_background(names[0]) and names[0] != classes[0]:
            _check_matchable({"classes=": classes[1:], place: names})
        nameless = names is None or all(name.isdecimal() for name in names[1:])
        if nameless and len(own) > 1 and any(own.values()):
            shown = list(classes[1:])
            CLASSES_DIFFER.warn(
                f"{place} does not name its classes, so its labels are taken to mean {shown}. If "
                "they do not, give it its class names."
            )


def _warn_of_clash_behind_wrappers(split: str, dataset: object, keys: Keys) -> None:
    wrappers = [part for part in parts_of(dataset) if not describe_dataset(part, keys).classes]
    hidden = [names for wrapper in wrappers for names in _classes_behind(wrapper, keys)]
    for one, other in combinations(dict.fromkeys(hidden), 2):
        if (label := first_difference(one, other)) is not None:
            CLASSES_DIFFER.warn(
                f"The label {label} is {one[label]!r} in one dataset of {split} and "
                f"{other[label]!r} in another. Your own code gives their samples, so they may not "
                "be matched by name. Wrap each dataset alone, give each wrapper its classes, "
                "background first, and join the wrappers with ConcatDataset."
            )
            return


def _classes_behind(wrapper: Any, keys: Keys) -> Iterator[Classes]:
    """The classes of each dataset in a wrapper, or of a subclass of ``CocoDetection``."""
    if getattr(getattr(wrapper, "coco", None), "cats", None):
        yield coco_classes(wrapper.coco)[0] or ()
    elif (inner := getattr(wrapper, "dataset", wrapper)) is not wrapper:
        for part in parts_of(inner):
            names = describe_dataset(part, keys).classes
            yield from [names] if names else _classes_behind(part, keys)


def _check_matchable(named: Mapping[str, Sequence[str]]) -> bool:
    """Whether any labels differ in meaning. It raises if those cannot be matched by name."""
    unclear = [place for place, names in named.items() if not is_background(names[0])]
    for (one_place, one), (other_place, other) in combinations(named.items(), 2):
        if (position := first_difference(one, other)) is None:
            continue
        if not unclear:
            return True
        raise CLASSES_DIFFER.exception(
            f"Class {position} is {one[position]!r} in {one_place} and {other[position]!r} in "
            f"{other_place}. They cannot be matched by name, because the classes of {unclear[-1]} "
            "do not start with the background, so it is unclear which label each has. Give each "
            'dataset classes that start with "__background__", with labels from 1.',
            kind=DatasetError,
        )
    return False


def wrapped_classes(dataset: object) -> Any:
    """The ``classes`` of the dataset inside a user's wrapper.

    Labels are never matched to these, since the wrapper may have changed the labels.
    """
    for part in parts_of(dataset):
        if (classes := getattr(part, "classes", None)) is not None:
            return classes
        if (inner := getattr(part, "dataset", None)) is not None and inner is not part:
            return merge_classes({"the wrapped dataset": inner}, None) or wrapped_classes(inner)
    return None


@dataclass
class SplitClasses:
    """The classes of a data module's splits, which are built only when they are needed."""

    get_dataset: Callable[[str], object]
    built: Mapping[str, object]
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
        """The classes to match a split's labels to. ``stated`` are the data module's classes."""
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

    def _merged(
        self, asking_split: str, more: Mapping[str, object] | None = None
    ) -> Classes | None:
        datasets = {**self._fitting_splits(asking_split), **(more or {})}
        return classes_of_model(datasets, self.keys) if datasets else None

    def _fitting_splits(self, asking_split: str) -> dict[str, object]:
        datasets = {}
        for name in ("train", "val"):
            try:
                datasets[name] = self.get_dataset(name)
            except Exception as error:  # it is raised again if that split is really needed
                if name == "train":
                    CLASSES_DIFFER.warn(
                        f"The training data cannot be built ({error!r}), so the labels of "
                        f"{asking_split} follow its own classes. Pass classes= with those that "
                        "the model was trained on."
                    )
        return datasets

    def _compare_with_training(self, split: str, own: Classes) -> None:
        if (training := self.built.get("train")) is None:
            return
        trained = classes_of_model({"train": training}, self.keys)
        if trained is None:
            CLASSES_DIFFER.warn(
                "train does not name its classes, so its labels are taken to mean "
                f"{list(own[1:])}. If they do not, give it its class names."
            )
            return
        names = [name for name in own[1:] if name not in trained and not name.startswith(UNUSED)]
        if names:
            CLASSES_DIFFER.warn(
                f"{split} has classes that training lacks: {names}. They get the labels after "
                "those of training. If they are other spellings of its classes, spell them alike."
            )
