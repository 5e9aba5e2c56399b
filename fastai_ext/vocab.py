"""Turn classes into fastai's vocab, and match it to a model. Label 0 is padding, never a class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from fastai.data.core import Datasets
from fastai.data.transforms import CategoryMap, MultiCategorize
from fasttransform import Pipeline
from torch import Tensor

from fastai_ext.options import OPTION_UNUSED
from fastai_ext.records import RecordSource
from lit_collate.checks.box_search import MAX_SEARCHED, no_boxes_error
from lit_collate.inputs.class_matching import ClassMatch, match_classes
from lit_collate.inputs.datasets import Keys
from lit_collate.inputs.labels import SeenLabels
from lit_collate.inputs.parse import ParseOptions, parse_sample, split_parts
from lit_collate.inputs.seeding import seeded
from lit_collate.inputs.unread import has_place_for_boxes
from lit_collate.io.parallel import progress_bar, spread_positions
from lit_collate.models.predictions import select_in_each
from lit_collate.problems import DatasetError
from lit_collate.structures.arrays import as_names
from lit_collate.structures.classes import (
    BACKGROUND,
    CLASSES_DIFFER,
    ClassMap,
    Rename,
    check_renamed_exist,
    normalise_name,
)
from lit_collate.structures.devices import cpu_values, to_cpu, to_device
from lit_collate.structures.results import class_map
from lit_collate.structures.targets import Prediction
from lit_collate.structures.types import MapDataset


def as_vocab(classes: ClassMap) -> list[str]:
    """fastai would merge equal names, so those get their label."""
    counts = Counter(classes.names)
    names = [
        name if counts[name] == 1 else f"{name} ({label})"
        for label, name in enumerate(classes.names)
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
    tfm.vocab = CategoryMap(as_vocab(vocab)[1:], sort=False, add_na=True)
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
    return class_map(tuple(vocab)) if vocab is not None and len(vocab) else None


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

    def labels(self) -> list[int] | None:
        """The label that `to_data` gives for each of the model's. None if it changes none."""
        if self.model is None or self.classes is None:
            return None
        return _relabel(torch.arange(len(self.model)), self.model, self.classes).tolist()

    def to_model(self, labels: Tensor) -> Tensor:
        if self.model is None or self.classes is None:
            return labels
        return _relabel(labels, self.classes, self.model).where(labels > 0, labels)

    def to_data(self, found: list[Prediction]) -> list[Prediction]:
        """Detections of a class that the loader lacks are left out."""
        if self.model is None or self.classes is None:
            return found
        given = to_cpu([one["labels"] for one in found])
        labels = [_relabel(rows, self.model, self.classes) for rows in given]
        moved = to_device(labels, found[0]["labels"].device) if found else []
        relabelled = [{**one, "labels": rows} for one, rows in zip(found, moved)]
        return select_in_each(relabelled, [rows > 0 for rows in labels])


def _relabel(labels: Tensor, own: ClassMap, to: ClassMap) -> Tensor:
    return labels.new_tensor(own.relabel(cpu_values(labels).numpy(), to))


def match_datasets(
    splits: Mapping[str, MapDataset], keys: Keys, given: Sequence[str] | None, rename: Rename | None
) -> ClassMatch:
    """Find the classes. fastai needs a vocab, so if no dataset lists any, the samples tell them."""
    classes = None if given is None else ClassMap.of(given)
    match = match_classes(splits, keys, classes, rename, from_one=True)
    if match.classes is not None:
        return match
    names, of_numbers = _classes_in_samples(splits, keys)
    if of_numbers is not None:
        names = {"the datasets": of_numbers} | names
    everywhere = tuple(name for own in names.values() for name in own.classes)
    check_renamed_exist(rename, ClassMap(everywhere, 0), "the datasets")
    classes = ClassMap((BACKGROUND,))
    for split, own in names.items():
        classes = classes.joined(own.renamed(rename), (next(iter(names)), split))
    if of_numbers is None:
        return ClassMatch(ClassMap.by_label([BACKGROUND, *sorted(classes.classes)]), match.infos)
    return ClassMatch(
        classes, {key: one._replace(own=of_numbers) for key, one in match.infos.items()}
    )


def require_boxes(source: RecordSource) -> None:
    """Raise unless some sample of a `RecordSource` has a place for boxes."""
    record = None
    with seeded(0):
        for position in spread_positions(len(source), MAX_SEARCHED):
            if (sample := source[position]) is not None:
                record = sample.record
                if has_place_for_boxes(record):
                    return
    if record is not None:
        raise no_boxes_error(record)


def _classes_in_samples(
    splits: Mapping[str, MapDataset], keys: Keys
) -> tuple[dict[str, ClassMap], ClassMap | None]:
    """The names in each split's labels, and what the labels mean that are numbers."""
    names: dict[str, set[str]] = {split: set() for split in splits}
    numbers: set[int] = set()
    options = ParseOptions(keys=keys, seen=(seen := SeenLabels()))
    with seeded(0):
        for split, dataset in splits.items():
            for i in progress_bar("Reading labels", range(len(dataset)), delay=1):
                if (raw := dataset[i]) is None:
                    continue
                if (own := as_names(split_parts(raw, keys, i).target.get("labels"))) is not None:
                    names[split].update(own)
                else:
                    numbers.update(parse_sample(raw, options, i).labels.tolist())
    by_split = {split: ClassMap.by_label(sorted(own), 0) for split, own in names.items()}
    if seen.classes or not numbers:  # samples of read_dataset know their classes
        return by_split, max(seen.classes, key=len, default=None)
    if any(names.values()):
        raise CLASSES_DIFFER.exception(
            "Some samples give their labels as names, and others as bare numbers. Pass vocab=[...] "
            "to say what the numbers mean, from 1.",
            kind=DatasetError,
        )
    return by_split, ClassMap.by_label(range(max(numbers) + 1), int(0 not in numbers))
