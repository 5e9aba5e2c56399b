"""The checks that look at a loader's whole dataset: its classes, its labels and the probe."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from lit_collate.checks.expectations import Expectations
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.probe import BOXES_LEFT_BEHIND, ProbeResult, probe
from lit_collate.checks.reloading import (
    Reloader,
    dataset_of,
    run_forked,
    runs_only_our_code,
    with_reloader,
)
from lit_collate.inputs.datasets import describe_dataset, has_own_transform, parts_of
from lit_collate.io.dataset import index_subset
from lit_collate.loading.collate import DetectionCollate
from lit_collate.loading.mapped import MappedDataset, MappedStream
from lit_collate.loading.sources import DescribedSource, IndexSource
from lit_collate.problems import Problem
from lit_collate.structures.classes import CLASSES_DIFFER, ClassMap

_PROBE_SECONDS = 1.1
_SEARCH_SECONDS = 0.3

_MAX_SEARCHED_ON_SUSPICION = 5000
_MAX_SEARCHED = 32


class DatasetChecks:
    """Checks each loader's dataset once, and compares the class names of all loaders."""

    def __init__(self, options: CheckOptions) -> None:
        self.options = options
        self.probed_images: int | None = None
        """None if no loader needed the probe."""
        self._classes: dict[str, dict[str, ClassMap]] = {}
        """What `declared_classes` gave for each loader."""

    def check(
        self, loaders: Mapping[str, object], place: str, expected: Expectations, share: float = 1.0
    ) -> list[Problem]:
        """Check ``loaders[place]``, in a ``share`` of the time that the first step may take.

        The other loaders only give their class names, so that a clash is found before an epoch.
        """
        loader, ignore = loaders[place], self.options.ignore
        problems: list[Problem] = []
        num_classes = needed = None
        if CLASSES_DIFFER.name not in ignore:
            problems += self._compare_classes(loaders, expected.first_label)
            num_classes = None if problems else expected.num_classes
            if declared := self._classes[place]:
                needed = max(map(len, declared.values())) - 1 + expected.first_label
        may_load = expected.training and BOXES_LEFT_BEHIND.name not in ignore
        searches = num_classes is not None and (needed > num_classes if needed else may_load)
        probes = may_load and not runs_only_our_code(loader)

        def load_samples(reloader: Reloader) -> tuple[Problem | None, ProbeResult]:
            too_high = None
            if searches and num_classes is not None:
                reloader.allow(_SEARCH_SECONDS * share)
                too_high = _find_high_label(reloader, dataset_of(loader), needed, num_classes)
            reloader.allow(_PROBE_SECONDS * share if probes else 0)
            return too_high, probe(reloader)

        result = None
        if searches or probes:
            result = with_reloader(loader, self.options.box_format, load_samples)
        too_high, probed = result or (None, ProbeResult([], 0))
        if probes:
            self.probed_images = (self.probed_images or 0) + probed.images
        if too_high is not None:
            problems.append(too_high)
        return problems + probed.problems

    def _compare_classes(self, loaders: Mapping[str, object], first_label: int) -> list[Problem]:
        for place, loader in loaders.items():
            read = partial(declared_classes, loader, place)
            # A Hugging Face dataset with a transform is described by loading a sample.
            loads = any(map(has_own_transform, parts_of(dataset_of(loader))))
            self._classes[place] = (run_forked(read, loader) or {}) if loads else read()
        parts = {part: names for found in self._classes.values() for part, names in found.items()}
        return name_problems(parts, first_label)


def declared_classes(loader: object, split: str) -> dict[str, ClassMap]:
    """The names that each part of a loader's data gives its labels."""
    dataset = dataset_of(loader)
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
            place = split if len(found) == 1 else f"part {number} of {split}"
            declared[place] = ClassMap.from_one(names)
    return {place: names for place, names in declared.items() if names.classes}


def _classes_of_part(part: object, collate: object) -> Sequence[str] | None:
    own = describe_dataset(part).classes
    if not isinstance(collate, DetectionCollate):
        return own
    given = collate.pipeline.options.classes
    if collate.pipeline.options.rename:  # its own names no longer hold
        return given
    is_matched_by_collate = own is None or index_subset(part) is not None
    return given if given and is_matched_by_collate else own


def name_problems(declared: Mapping[str, ClassMap], first_label: int) -> list[Problem]:
    """Report the first label that has two different names."""
    for (one_place, one), (other_place, other) in combinations(declared.items(), 2):
        if (label := one.first_conflict(other)) is not None:
            message = (
                f"the label {label - 1 + first_label} is {one.name_of(label)!r} in {one_place} and "
                f"{other.name_of(label)!r} in {other_place}. Number the classes from one list. A "
                "DetectionDataModule matches them by name."
            )
            return [CLASSES_DIFFER.error(message)]
    return []


def _find_high_label(
    reloader: Reloader, dataset: object, needed: int | None, num_classes: int
) -> Problem | None:
    """Search for a sample with a label that the model lacks.

    ``needed`` is the count that the declared classes ask for. It alone is no proof of an error,
    since a class may be unused.
    """
    is_in_memory = type(dataset) in (list, tuple)
    count = _MAX_SEARCHED_ON_SUSPICION if needed or is_in_memory else _MAX_SEARCHED
    for position in _one_image_per_label(dataset) or reloader.spread(count):
        if not reloader.has_time:
            break
        for sample in reloader.load(position):
            labels = sample.labels
            if torch.is_tensor(labels) and labels.numel() and labels.max() >= num_classes:
                label = int(labels.max())
                return CLASSES_DIFFER.error(
                    f"{sample.ref} of the dataset has the label {label}, and the model has "
                    f"{num_classes} classes, from 0. num_classes counts the background: use "
                    f"{max(needed or 0, label + 1)}.",
                    sample.ref,
                )
    return None


def _one_image_per_label(dataset: object) -> list[int]:
    """The position of one image for each label, highest label first, with no image loaded.

    It is empty unless the annotations of every part of the dataset are in memory.
    """
    if (rows := _annotations(dataset)) is None:
        return []
    _, first = np.unique(rows[:, 1:], axis=0, return_index=True)
    return list(dict.fromkeys(rows[first[::-1], 0].tolist()))


def _annotations(dataset: Any, part: int = 0) -> np.ndarray | None:
    """One row per box: its image's position, its label in its own part, and that part."""
    if isinstance(dataset, MappedDataset):
        return _annotations(dataset.source)
    if isinstance(dataset, DescribedSource):
        return _annotations(dataset.dataset, part)
    if isinstance(dataset, Subset):
        rows = _annotations(dataset.dataset, part)
        return None if rows is None else _select(rows, dataset.indices, len(dataset.dataset))  # type: ignore[arg-type]
    if isinstance(dataset, ConcatDataset):
        parts = [_annotations(one, part + i) for i, one in enumerate(dataset.datasets)]
        starts = [0, *dataset.cumulative_sizes]
        moved = [
            rows + np.array([start, 0, 0]) for rows, start in zip(parts, starts) if rows is not None
        ]
        return np.concatenate(moved) if len(moved) == len(parts) else None
    images = dataset.images if isinstance(dataset, IndexSource) else index_subset(dataset)
    if images is not None:
        index = images.index
        image_of_box = np.repeat(np.arange(len(index)), np.diff(index.offsets))
        rows = np.stack([image_of_box, index.labels, np.full(len(image_of_box), part)], axis=1)
        return _select(rows[~index.is_ignored_region], images.rows, len(index))
    if hasattr(getattr(dataset, "coco", None), "catToImgs") and hasattr(dataset, "ids"):
        position_of = {image_id: i for i, image_id in enumerate(dataset.ids)}
        pairs = ((label, image) for label, ids in dataset.coco.catToImgs.items() for image in ids)
        listed = [
            (position_of[image], label, part) for label, image in pairs if image in position_of
        ]
        return np.array(listed, np.int64).reshape(-1, 3)
    return None


def _select(rows: np.ndarray, chosen: Sequence[int] | np.ndarray, length: int) -> np.ndarray:
    new_position = np.full(length, -1)
    new_position[np.asarray(chosen, np.int64)] = np.arange(len(chosen))
    rows = np.column_stack([new_position[rows[:, 0]], rows[:, 1:]])
    return rows[rows[:, 0] >= 0]
