"""``classes-differ``: a loader's whole dataset against the model and against the other splits."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import torch

from lit_collate.checks.label_index import one_image_per_label
from lit_collate.checks.reloading import Reloader
from lit_collate.inputs.datasets import describe_dataset, parts_of
from lit_collate.io.dataset import index_subset
from lit_collate.loading.collate import DetectionCollate
from lit_collate.loading.mapped import MappedDataset, MappedStream
from lit_collate.problems.codes import Problem
from lit_collate.structures.classes import (
    CLASSES_DIFFER,
    UNUSED,
    Classes,
    first_difference,
    is_background,
    normalise_name,
)

_MAX_SEARCHED_ON_SUSPICION = 5000
_MAX_SEARCHED = 32


def declared_classes(loader: Any, split: str) -> dict[str, Classes]:
    """The names that each part of a loader's data gives its labels, without the background."""
    dataset = getattr(loader, "dataset", None)
    if isinstance(dataset, MappedDataset | MappedStream):
        found = [dataset.pipeline.options.classes]
    elif (vocab := getattr(loader, "vocab", None)) is not None:
        found = [list(vocab)]
    else:
        collate = getattr(loader, "collate_fn", None)
        found = [_classes_of_part(part, collate) for part in parts_of(dataset)]
    declared = {}
    for number, names in enumerate(found):
        if names and all(isinstance(name, str) for name in names):
            first = 1 if is_background(names[0]) else 0
            place = split if len(found) == 1 else f"part {number} of {split}"
            declared[place] = tuple(map(normalise_name, names[first:]))
    return {place: names for place, names in declared.items() if names}


def _classes_of_part(part: Any, collate: object) -> Sequence[str] | None:
    own = describe_dataset(part).classes
    given = collate.pipeline.options.classes if isinstance(collate, DetectionCollate) else None
    is_matched_by_collate = own is None or index_subset(part) is not None
    return given if given and is_matched_by_collate else own


def name_problems(declared: Mapping[str, Classes], first_label: int) -> Iterator[Problem]:
    """The first label that means two things."""
    for (one_place, one), (other_place, other) in combinations(declared.items(), 2):
        in_use = [pair for pair in zip(one, other) if UNUSED not in "".join(pair)]
        if in_use and (row := first_difference(*zip(*in_use))) is not None:
            name, other_name = in_use[row]
            yield CLASSES_DIFFER.error(
                f"the label {one.index(name) + first_label} is {name!r} in {one_place} and "
                f"{other_name!r} in {other_place}. Number the classes from one list. A "
                "DetectionDataModule matches them by name."
            )
            return


def lacking_label_problems(
    reloader: Reloader, dataset: Any, needed: int | None, num_classes: int
) -> list[Problem]:
    """``needed`` is the count that the declared classes ask of a model. It proves nothing, since a
    class may be unused: only a label in a loaded sample is an error."""
    is_worth_more = needed is not None or type(dataset) in (list, tuple)  # suspect, or in memory
    count = _MAX_SEARCHED_ON_SUSPICION if is_worth_more else _MAX_SEARCHED
    positions = one_image_per_label(dataset) or reloader.spread(count)
    for position in positions:
        if not reloader.has_time:
            break
        for sample in reloader.load(position):
            labels = sample.labels
            if torch.is_tensor(labels) and labels.numel() and labels.max() >= num_classes:
                label = int(labels.max())
                return [
                    CLASSES_DIFFER.error(
                        f"{sample.ref} of the dataset has the label {label}, and the model has "
                        f"{num_classes} classes, from 0. num_classes counts the background: use "
                        f"{max(needed or 0, label + 1)}.",
                        sample.ref,
                    )
                ]
    return []
