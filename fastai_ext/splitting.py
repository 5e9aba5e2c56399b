"""Divide a dataset with ``valid_pct`` or a ``splitter``, and keep training and scoring apart."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from fastai_ext.records import to_pil
from lit_collate.inputs.datasets import places_of
from lit_collate.inputs.seeding import SampleSeeder
from lit_collate.io.dataset import index_subset, select_split, without_subset
from lit_collate.io.grouping import GroupBy, check_group_by, link_groups, named_groups
from lit_collate.io.parallel import progress_bar
from lit_collate.io.samples import load_target
from lit_collate.io.seen_images import SeenImages, file_key, key_of
from lit_collate.io.similarity.links import Links, Relation, link_images
from lit_collate.io.splits import LEFT_OUT_OF_TRAINING, SEEN_IN_TRAINING, VAL_SHARE
from lit_collate.io.splitter import HeldOut, hold_out, names_of, sides_in
from lit_collate.models.kept_split import find_twins, warn_of_twins
from lit_collate.problems import INVALID_ARGUMENT, plural
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import MapDataset

Splitter = Callable[[Any], Sequence[Sequence[int]]]
SampleReader = Callable[[MapDataset], Callable[[int], Sample | None]]

_BLANK = np.zeros((8, 8, 3), np.uint8)

log = logging.getLogger("lit_collate")


@dataclass(frozen=True)
class SplitOptions:
    """How to divide a dataset.

    Where a method takes ``seen``, a model's images keep their sides. None stands for a model of a
    release without groups, and gives that release's split.
    """

    valid_pct: float | None
    splitter: Splitter | None
    seed: int
    group_by: GroupBy = "auto"
    reader: SampleReader | None = None
    """Opens a dataset that does not name its files."""

    def __post_init__(self) -> None:
        check_group_by(self.group_by)
        if self.splitter is not None and self.valid_pct is not None:
            raise INVALID_ARGUMENT.exception("Pass valid_pct or splitter, not both.")
        if self.splitter is not None and self.group_by != "auto":
            raise INVALID_ARGUMENT.exception("Pass group_by or splitter, not both.")
        if not 0 <= self.share < 1:
            raise INVALID_ARGUMENT.exception(
                f"valid_pct={self.valid_pct!r} must be at least 0, and below 1."
            )

    @property
    def share(self) -> float:
        return VAL_SHARE if self.valid_pct is None else self.valid_pct

    def divide_beside(
        self, pool: MapDataset, others: Sequence[MapDataset], seen: SeenImages | None
    ) -> list[MapDataset]:
        """Give the datasets of training and validation, and then the others."""
        datasets = [*self._divide(pool, seen), *others]
        return self.keep_apart(datasets, seen) if others or self.splitter else datasets

    def _divide(self, pool: MapDataset, seen: SeenImages | None) -> list[MapDataset]:
        """A ``splitter`` gets the images' paths, or the dataset if it has no files."""
        if self.splitter is not None:
            images = index_subset(pool)
            paths = None if images is None else [Path(images.path(i)) for i in range(len(images))]
            parts = self.splitter(pool if paths is None else paths)
            return [subset(pool, part) for part in parts]
        mask = np.zeros(len(pool), bool)
        if seen is None:
            order = np.random.default_rng(self.seed).permutation(len(pool))
            mask[order[: int(self.share * len(pool))]] = True
        elif self.share:
            known = sides_in(seen, keys_of(subset(pool, ~mask))) if seen else None
            mask, note = self._hold_out(pool, known)
            if note:
                log.warning(note)
        return [subset(pool, ~mask), subset(pool, mask)]

    def keep_apart(self, datasets: list[MapDataset], seen: SeenImages | None) -> list[MapDataset]:
        """Leave the files that are scored out of training.

        If that would leave nothing, or if a model was trained on them, they are not scored.
        """
        train, *others = datasets
        files, scored = paths_of(train), [paths_of(one) for one in others]
        twins = find_twins(files, [path for paths in scored for path in paths])
        if not twins:
            return datasets
        if seen is not None and len(twins) < len(files):
            warn_of_twins(files, twins)
            return [subset(train, [i not in twins for i in range(len(files))]), *others]
        for number, paths in enumerate(scored):
            trained = find_twins(paths, files)
            others[number] = subset(others[number], [i not in trained for i in range(len(paths))])
        if len(others[0]) or not scored[0]:
            LEFT_OUT_OF_TRAINING.code.warn(
                f"{plural(len(twins), 'training image')} are also among those to score, and are "
                "not scored. Keep each image in one split."
            )
            return [train, *others]
        if seen is None:
            raise all_trained_on()
        log.warning(
            "The validation images are those of training, so a fifth of them is set aside. "
            "learn.validate(ds_idx=0) scores the training images."
        )
        return [*self._divide(train, seen), *others[1:]]

    def _hold_out(self, pool: MapDataset, known: np.ndarray | None) -> HeldOut:
        if (images := index_subset(without_subset(pool))) is not None:
            index = images.index
            index = index if self.group_by == "auto" else index.grouped_by(self.group_by)
            return index.hold_out(images.rows, self.share, self.seed, known)
        has_files = all(paths_of(pool))
        names, links, labels = self._of_files(pool) if has_files else self._of_samples(pool)
        return hold_out(names, links, labels, self.share, self.seed, known)

    def _of_files(self, pool: MapDataset) -> tuple[list[str], Links, list[list[object]]]:
        """Give the names, links and labels of the images of several datasets of files."""
        own_paths, labels = [], []
        for part, i in places_of(pool):
            images = index_subset(part)
            assert images is not None
            own_paths.append(images.index.own_paths.text(images.rows[i]))
            labels.append(
                [images.index.classes[label] for label in load_target(images, i)["labels"]]
            )
        paths = paths_of(pool)
        return names_of(own_paths), link_groups(paths, named_groups(self.group_by, paths)), labels

    def _of_samples(self, pool: MapDataset) -> tuple[list[str], Links, list[list[object]]]:
        """The same for any dataset, from one pass over it. An image is named by its position."""
        if self.group_by not in ("auto", None):
            raise INVALID_ARGUMENT.exception(
                f"group_by={self.group_by!r} needs the images' paths, and only datasets from "
                "read_dataset give them. Leave it out, or pass a splitter."
            )
        assert self.reader is not None
        sample_at, labels = self.reader(pool), []

        def images() -> Iterator[np.ndarray]:
            for i in progress_bar("Grouping images", range(len(pool)), delay=1):
                sample = sample_at(i)
                labels.append([] if sample is None else sample.labels.tolist())
                yield _BLANK if sample is None else np.asarray(to_pil(sample.image))

        with SampleSeeder(pool)(0):
            links = link_images(images(), [""] * len(pool))
        if self.group_by is None:
            is_identical = links.relations == Relation.IDENTICAL
            links = Links(links.count, links.pairs[is_identical], links.relations[is_identical])
        return list(map(str, range(len(pool)))), links, labels


def subset(dataset: MapDataset, chosen: Sequence[int] | np.ndarray) -> MapDataset:
    """Choose by positions, or by a mask."""
    values = np.asarray(list(chosen))
    positions = np.flatnonzero(values) if values.dtype == bool else values.astype(int)
    return Subset(cast(Dataset[object], dataset), positions.tolist())


def positions_in(whole: MapDataset, part: MapDataset) -> list[int]:
    """Give the positions that `subset` has chosen."""
    if part is whole:
        return list(range(len(whole)))
    chosen = cast(Subset[object], part)
    positions = positions_in(whole, cast(MapDataset, chosen.dataset))
    return [positions[i] for i in chosen.indices]


def as_in_training(dataset: MapDataset, seen: SeenImages | None) -> MapDataset:
    """Select a side of a folder's automatic split again, as a model had it."""
    if seen == SeenImages():
        return dataset
    if type(dataset) is ConcatDataset:
        parts: list[Any] = dataset.datasets
        return ConcatDataset([cast(Dataset[object], as_in_training(one, seen)) for one in parts])
    images = index_subset(dataset)
    if images is not None and images.index.has_automatic_val:
        sides = [name for name in images.index.splits_of(images.rows) if name in ("train", "val")]
        if len(sides) == 1 and np.array_equal(images.rows, images.index.splits[sides[0]]):
            return select_split(images.index.split_as_in_training(seen), sides[0])
    return dataset


def paths_of(dataset: MapDataset) -> list[str]:
    """Give each image's file. It is empty for an image that is not from `read_dataset`."""
    return [
        "" if (images := index_subset(part)) is None else images.path(i)
        for part, i in places_of(dataset)
    ]


def keys_of(dataset: MapDataset) -> list[int | None]:
    """Identify each image by its file, or else by its place in the dataset that was divided."""
    keys: list[int | None] = []
    for path, (part, i) in zip(paths_of(dataset), places_of(dataset)):
        if path or not isinstance(dataset, Subset):
            keys.append(file_key(path) if path else None)
        else:
            keys.append(key_of((type(part).__name__, len(part), i)))
    return keys


def all_trained_on() -> Exception:
    return SEEN_IN_TRAINING.exception(
        "The model was trained on all of the validation images. Validate on other images. To go "
        "on with this split, make a new detection_learner(learn.dls, learn.model)."
    )
