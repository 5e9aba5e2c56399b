"""Find the vocab of a user's own datasets. In fastai, label 0 is padding and never a class."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tqdm.auto import tqdm

from fastai_ext.records import RecordSource
from lit_collate.checks.box_search import has_place_for_boxes, no_boxes_error, spread_positions
from lit_collate.inputs.annotations import parse_labels
from lit_collate.inputs.class_matching import check_against, classes_of_model
from lit_collate.inputs.datasets import Keys
from lit_collate.inputs.parse import split_parts
from lit_collate.inputs.seeding import seeded
from lit_collate.problems import DatasetError, SampleRef
from lit_collate.structures.arrays import as_names
from lit_collate.structures.classes import (
    BACKGROUND,
    CLASSES_DIFFER,
    Classes,
    is_background,
    normalise_name,
    with_background,
)
from lit_collate.structures.types import MapDataset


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


def find_labelling(
    splits: Mapping[str, MapDataset], keys: Keys, given: Sequence[str] | None
) -> Labelling:
    """Find the classes. The samples are read only if the datasets do not give each one's label."""
    classes = classes_of_model(splits, keys) if given is None else with_background(given)
    has_labels = classes is not None and is_background(classes[0])
    for split, dataset in splits.items():
        check_against(classes if has_labels else None, split, dataset, keys)
    return Labelling(classes) if classes and has_labels else _from_samples(splits, keys, classes)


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
