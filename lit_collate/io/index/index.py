"""The annotations of a whole dataset, in flat arrays.

A forked worker copies every page on which it touches a reference count, so lists of Python objects
end up copied once per worker. A few large arrays stay shared.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from lit_collate.io.images import decode
from lit_collate.io.index.class_list import (
    BACKGROUND_CLASSES,
    SIMILAR_NAMES,
    CategoryIds,
    note_odd_names,
)
from lit_collate.io.index.findings import Fault, Findings
from lit_collate.io.locate.paths import join_path
from lit_collate.io.splits import Splits, complete_splits
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.fields import box_field
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.types import ExifRule


class PackedNames:
    """Strings and ints packed into one string."""

    def __init__(self, values: Sequence[str | int]) -> None:
        texts = list(map(str, values))
        self._text = "".join(texts)
        self._offsets = np.cumsum([0, *map(len, texts)])
        self._is_int = np.array([isinstance(value, int) for value in values], bool)

    def __len__(self) -> int:
        return len(self._is_int)

    def text(self, row: int) -> str:
        return self._text[self._offsets.item(row) : self._offsets.item(row + 1)]

    def __getitem__(self, row: int) -> str | int:
        return int(self.text(row)) if self._is_int.item(row) else self.text(row)


@dataclass(frozen=True)
class Index:
    """One row per image. Its boxes are rows ``offsets[i]:offsets[i + 1]`` of the per-box arrays."""

    root: str
    format: str
    exif: ExifRule
    paths: PackedNames
    ids: PackedNames
    sizes: np.ndarray
    offsets: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    fields: dict[str, np.ndarray]
    classes: list[str]
    category_ids: CategoryIds
    declared_splits: dict[str, np.ndarray]
    split_seed: int
    val_share: float
    faults: dict[int, Fault]
    """The rows that cannot be used."""
    split_faults: dict[str, str]
    """For each split that the files name but that does not exist, the message."""
    findings: Findings
    labelled: np.ndarray
    """For each row; False for an image that is only there to be predicted on."""
    own_category_ids: Sequence[tuple[np.ndarray, CategoryIds]] = ()
    """The rows and the ids of each file that has category ids of its own."""

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def _splits(self) -> Splits:
        def path_of(row: int) -> str:
            return self.paths.text(row) or self.ids.text(row)

        share = 0 if "val" in self.split_faults else self.val_share
        labelled = np.flatnonzero(self.labelled)
        return complete_splits(self.declared_splits, labelled, path_of, share, self.split_seed)

    @property
    def splits(self) -> dict[str, np.ndarray]:
        """The rows of each split, with ``train``, ``val`` and ``trainval`` filled in."""
        return self._splits.rows

    @property
    def has_automatic_val(self) -> bool:
        return self._splits.has_automatic_val

    @property
    def split_names(self) -> list[str]:
        """The names of the splits that can be read."""
        return sorted(self.splits)

    def has_labelled_split(self, name: str) -> bool:
        return name in self.splits and bool(self.labelled[self.splits[name]].all())

    def category_ids_of(self, rows: np.ndarray) -> CategoryIds:
        own = (ids for file_rows, ids in self.own_category_ids if np.isin(rows, file_rows).all())
        return list(next(own, self.category_ids))

    def path(self, row: int) -> str:
        return join_path(self.root, self.paths.text(row))

    def size(self, row: int) -> Size:
        height, width = self.sizes[row].tolist()
        return height, width

    def decode(
        self,
        row: int,
        target_size: Size | None = None,
        mode: Mode = "letterbox",
    ) -> tuple[Tensor, Size]:
        """Decode a row's image and give its full size, as `images.decode` does."""
        return decode(self.path(row), self.exif, self.size(row), target_size, mode)


def merge_indexes(indexes: Sequence[Index]) -> Index:
    """Join datasets, matching classes by name. Each keeps its splits, and the first its labels."""
    maps = [ClassMap.by_label(index.classes) for index in indexes]
    classes = maps[0]
    for count, (index, own) in enumerate(zip(indexes, maps)):
        earlier = " or ".join(one.root for one in indexes[:count])
        classes = classes.joined(own, (earlier, index.root))
    labels = np.concatenate(
        [own.translation(classes)[index.labels] for index, own in zip(indexes, maps)]
    )
    first_rows = np.cumsum([0, *map(len, indexes)]).tolist()
    box_counts = np.concatenate([np.diff(index.offsets) for index in indexes])
    field_names = sorted({name for index in indexes for name in index.fields})
    return Index(
        root=_common_folder(indexes),
        format=" and ".join(dict.fromkeys(index.format for index in indexes)),
        exif=indexes[0].exif,
        paths=PackedNames([path for index in indexes for path in _full_paths(index)]),
        ids=PackedNames(_distinct_ids(indexes)),
        sizes=np.concatenate([index.sizes for index in indexes]),
        offsets=np.concatenate([[0], box_counts.cumsum()]),
        boxes=np.concatenate([index.boxes for index in indexes]),
        labels=labels,
        fields={
            name: np.concatenate([_field(index, name) for index in indexes]) for name in field_names
        },
        classes=list(classes.names),
        category_ids=_category_ids(indexes, classes),
        own_category_ids=list(_own_category_ids(indexes, first_rows, classes)),
        declared_splits=_splits(indexes, first_rows),
        split_seed=indexes[0].split_seed,
        val_share=indexes[0].val_share,
        split_faults={name: why for index in indexes for name, why in index.split_faults.items()},
        faults={
            first + row: fault
            for index, first in zip(indexes, first_rows)
            for row, fault in index.faults.items()
        },
        findings=_findings(indexes, first_rows, classes, labels),
        labelled=np.concatenate([index.labelled for index in indexes]),
    )


def _common_folder(indexes: Sequence[Index]) -> str:
    try:
        return os.path.commonpath([index.root for index in indexes])
    except ValueError:  # they are on different drives
        return indexes[0].root


def _full_paths(index: Index) -> list[str]:
    return [index.path(row) if index.paths.text(row) else "" for row in range(len(index))]


def _distinct_ids(indexes: Sequence[Index]) -> list[str | int]:
    """List all ids. If datasets share one, each id gets its dataset's number, as in ``1/0007``."""
    ids = [[index.ids[row] for row in range(len(index))] for index in indexes]
    if len({key for own in ids for key in own}) == sum(len(set(own)) for own in ids):
        return [key for own in ids for key in own]
    return [f"{number}/{key}" for number, own in enumerate(ids) for key in own]


def _field(index: Index, name: str) -> np.ndarray:
    if name in index.fields:
        return index.fields[name]
    if box_field(name).moves == "with box area":
        return box_areas(index.boxes)
    return np.full(len(index.boxes), box_field(name).default)


def _category_ids(indexes: Sequence[Index], classes: ClassMap) -> CategoryIds:
    """Keep the files' category ids if the datasets agree on them. Otherwise use the labels."""
    pairs = {pair for index in indexes for pair in zip(index.classes, index.category_ids)}
    pairs = {(name, key) for name, key in pairs if key is not None}
    ids = dict(pairs)
    if len(pairs) == len(ids) == len(set(ids.values())):
        return [ids.get(name) for name in classes.names]
    return [None, *range(1, len(classes))]


def _own_category_ids(
    indexes: Sequence[Index], first_rows: list[int], classes: ClassMap
) -> Iterator[tuple[np.ndarray, CategoryIds]]:
    """Yield the rows and ids of each COCO file, since results are scored against that file."""
    for index, first in zip(indexes, first_rows):
        files = [*index.own_category_ids, (np.arange(len(index)), index.category_ids)]
        for rows, ids in files if index.format == "coco" else ():
            yield first + rows, list(map(dict(zip(index.classes, ids)).get, classes.names))


def _splits(indexes: Sequence[Index], first_rows: list[int]) -> dict[str, np.ndarray]:
    rows = defaultdict(list)
    for index, first in zip(indexes, first_rows):
        for name in index.split_names:
            rows[name].append(first + index.splits[name])
    return {name: np.concatenate(parts) for name, parts in rows.items()}


def _findings(
    indexes: Sequence[Index], first_rows: list[int], classes: ClassMap, labels: np.ndarray
) -> Findings:
    findings = Findings()
    for index, first in zip(indexes, first_rows):
        for finding, group in index.findings.items():
            rows = [row if row < 0 else first + row for row in group.images]
            if finding not in (SIMILAR_NAMES, BACKGROUND_CLASSES):
                findings.add_many(finding, rows, group.examples)
    note_odd_names(findings, classes, labels)
    return findings
