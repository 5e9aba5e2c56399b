"""Find the vocab of a user's own datasets. In fastai, label 0 is padding and never a class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from fastai.data.core import Datasets
from fastai.data.transforms import CategoryMap, MultiCategorize
from fasttransform import Pipeline
from torch import Tensor
from tqdm.auto import tqdm

from fastai_ext.options import OPTION_UNUSED
from fastai_ext.records import RecordSource
from lit_collate.checks.box_search import has_place_for_boxes, no_boxes_error, spread_positions
from lit_collate.inputs.annotations import parse_labels
from lit_collate.inputs.class_matching import match_classes
from lit_collate.inputs.datasets import Keys
from lit_collate.inputs.parse import split_parts
from lit_collate.inputs.seeding import seeded
from lit_collate.models.predictions import select_rows
from lit_collate.problems import DatasetError, SampleRef
from lit_collate.structures.arrays import as_names
from lit_collate.structures.classes import (
    BACKGROUND,
    CLASSES_DIFFER,
    UNKNOWN,
    Classes,
    ClassMap,
    Rename,
    check_renamed_exist,
    normalise_name,
)
from lit_collate.structures.types import MapDataset, Prediction


class Labelling(NamedTuple):
    """The classes, background first, and whether the dataset's own labels start at 0."""

    classes: Classes
    counts_from_zero: bool = False

    @property
    def vocab(self) -> list[str]:
        """The classes as fastai's vocab. It would merge equal names, so those get their label."""
        counts = Counter(self.classes)
        names = [
            name if counts[name] == 1 else f"{name} ({label})"
            for label, name in enumerate(self.classes)
        ]
        return ["#na#", *names[1:]]


def set_vocab(train: Datasets, classes: Sequence[str] | None, rename: Rename | None) -> None:
    """Apply ``rename=`` and ``classes=`` to a DataBlock's labels. A dropped class gets label 0."""
    if (tfm := _labeller(train)) is None:
        raise OPTION_UNUSED.exception(
            "classes= and rename= have no effect without a BBoxLblBlock. Add it, or leave them out."
        )
    own = [name for name in tfm.vocab if name != "#na#"]
    found = ClassMap.by_label([BACKGROUND, *own]).renamed(rename)
    vocab = found if classes is None else ClassMap.of(classes)
    tfm.vocab = CategoryMap(Labelling(vocab.names).vocab[1:], sort=False, add_na=True)
    tfm.vocab.o2i |= {name: _label_of(name, vocab, rename, "training") for name in own}
    tfm.own_names = own


def match_vocab(dataset: Datasets, rename: Rename | None, is_split: bool) -> None:
    """Give the names of a DataBlock's further items their labels, or refuse them."""
    if (tfm := _labeller(dataset)) is None or (vocab := classes_of(tfm)) is None:
        return
    column = dataset.tls[2]
    getters = Pipeline(column.tfms.fs[: column.tfms.fs.index(tfm)])
    entries = getattr(column.items, "iloc", column.items)
    own = dict.fromkeys(name for i in range(len(column)) for name in getters(entries[i]))
    for name in own:
        if rename or name not in tfm.vocab.o2i:
            tfm.vocab.o2i[name] = _label_of(name, vocab, rename, "validation or test")
    if rename and is_split:
        tfm.own_names = [*tfm.own_names, *own]
        check_renamed_exist(rename, ClassMap.by_label([BACKGROUND, *tfm.own_names]), "the items")


def _labeller(dataset: Datasets) -> MultiCategorize | None:
    steps = (tfm for column in getattr(dataset, "tls", ())[2:3] for tfm in column.tfms.fs)
    return next((tfm for tfm in steps if isinstance(tfm, MultiCategorize)), None)


def _label_of(own: object, vocab: ClassMap, rename: Rename | None, split: str) -> int:
    name = normalise_name(str(own))
    if (new := (rename or {}).get(name, name)) is None:
        return 0
    if (label := vocab.label_of(new)) is None:
        raise CLASSES_DIFFER.exception(
            f"The {split} items have the class {vocab.describe_unknown(new)}", kind=DatasetError
        )
    return label


def classes_of(loaders: object) -> ClassMap | None:
    """The vocab of a loader or of ``DataLoaders``, if it has one."""
    vocab = getattr(loaders, "vocab", None)
    return _by_label(tuple(vocab)) if vocab is not None and len(vocab) else None


_by_label = lru_cache(maxsize=16)(ClassMap.by_label)  # it is asked for at every batch


def has_same_names(one: ClassMap | None, other: ClassMap) -> bool:
    return one is not None and (one == other or set(one.classes) == set(other.classes))


class Matching(NamedTuple):
    """Takes labels between a model and a loader, by name."""

    classes: ClassMap | None
    """What the labels of the detections mean, after `to_data`."""
    model: ClassMap | None = None
    """The model's classes, if they differ from those."""

    @classmethod
    def between(cls, model: ClassMap | None, data: ClassMap | None, is_labelled: bool) -> Self:
        """Detections get the loader's labels, unless they are not scored and would lose a class."""
        if model is None or data is None or model == data:
            return cls(model or data)
        if model.first_conflict(data) is None:
            return cls(max(model, data, key=len))
        if not is_labelled:
            return cls(data, model) if set(model.classes) <= set(data.classes) else cls(model)
        if unknown := [name for name in data.classes if name not in model]:
            raise CLASSES_DIFFER.exception(
                f"The data has the class {unknown[0]!r}, and the model's classes are "
                f"{model.nearest(unknown[0])}. Train the model on it first, or make the loaders "
                "with rename= to rename or drop it."
            )
        return cls(data, model)

    def to_model(self, labels: Tensor) -> Tensor:
        if self.model is None or self.classes is None:
            return labels
        return labels.new_tensor(self.classes.translation(self.model))[labels].where(
            labels > 0, labels
        )

    def to_data(self, found: Prediction) -> Prediction:
        """Detections of a class that the loader lacks are left out."""
        if self.model is None or self.classes is None:
            return found
        table = found["labels"].new_tensor([*self.model.translation(self.classes), UNKNOWN])
        labels = table[found["labels"].clamp(max=len(self.model))]
        return select_rows({**found, "labels": labels}, labels > 0)


def find_labelling(
    splits: Mapping[str, MapDataset], keys: Keys, given: Sequence[str] | None
) -> Labelling:
    """Find the classes. The samples are read only if the datasets do not give each one's label."""
    stated = None if given is None else ClassMap.of(given)
    classes = match_classes(splits, keys, stated, from_one=True).classes
    return Labelling(classes.names) if classes else _from_samples(splits, keys, None)


def require_boxes(source: RecordSource) -> None:
    """Raise unless some sample of a `RecordSource` has a place for boxes."""
    record = None
    with seeded(0):
        for position in spread_positions(len(source)):
            if (sample := source[position]) is not None:
                record = sample.record
                if has_place_for_boxes(record):
                    return
    if record is not None:
        raise no_boxes_error(record)


def _from_samples(
    splits: Mapping[str, MapDataset], keys: Keys, listed: Classes | None
) -> Labelling:
    """Find the classes from every sample's labels. ``listed`` are names without the background."""
    names: set[str] = set()
    numbers: set[int] = set()
    with seeded(0):
        for dataset in splits.values():
            for i in tqdm(range(len(dataset)), "Reading labels", leave=False, delay=1):
                if (raw := dataset[i]) is None:
                    continue
                parts = split_parts(raw, keys, i)
                labels = parts.target.get("labels")
                if (own := as_names(labels)) is not None:
                    names.update(map(normalise_name, own))
                else:
                    shift = 1 if parts.counts_from_zero else 0
                    numbers.update((parse_labels(labels, SampleRef(i)) + shift).tolist())
    if not numbers:
        return Labelling((BACKGROUND, *(listed or sorted(names))))
    if listed is None:
        first = 0 if 0 in numbers else 1
        return Labelling((BACKGROUND, *map(str, range(first, max(numbers) + 1))), first == 0)
    if 0 in numbers or max(numbers) == len(listed):
        return Labelling((BACKGROUND, *listed), counts_from_zero=0 in numbers)
    raise CLASSES_DIFFER.exception(
        f"The dataset's classes are {list(listed)}, and its labels fit them when counted from 0 "
        "and when counted from 1. Number the labels from 1, and pass the names as classes=.",
        kind=DatasetError,
    )
