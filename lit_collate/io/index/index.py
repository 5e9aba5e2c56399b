"""The annotations of a whole dataset, in flat arrays.

A forked worker copies every page on which it touches a reference count, so lists of Python objects
end up copied once per worker. A few large arrays stay shared.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from lit_collate.io.grouping import GroupBy, first_same, link_groups, named_groups
from lit_collate.io.images import check_image
from lit_collate.io.index.cache import cached
from lit_collate.io.index.class_list import (
    BACKGROUND_CLASSES,
    SIMILAR_NAMES,
    CategoryIds,
    note_odd_names,
)
from lit_collate.io.index.findings import IGNORED_REGIONS, Fault, Findings
from lit_collate.io.index.shapes import MaskTable
from lit_collate.io.locate.paths import join_path
from lit_collate.io.seen_images import SeenImages, file_key
from lit_collate.io.similarity.links import Links
from lit_collate.io.splits import (
    LEFT_OUT_OF_TRAINING,
    NO_ROWS,
    Folder,
    GivenSplits,
    LeftOut,
    Splits,
    complete_splits,
)
from lit_collate.io.splitter import HeldOut, Side, hold_out, hold_out_by_names, names_of, sides_in
from lit_collate.problems import INVALID_ARGUMENT, DatasetError
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.fields import box_field
from lit_collate.structures.geometry import Size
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
    """Every other per-box field but the masks. `fields_of` gives them all."""
    masks: MaskTable | None
    shape_kinds: np.ndarray
    """For each box, the `SHAPE_BITS` of what its file gives it, whether that was read or not."""
    keypoint_names: list[str] | None
    flip_pairs: FlipPairs | None
    classes: list[str]
    category_ids: CategoryIds
    folders: Sequence[Folder]
    """One for each path that was read."""
    own_paths: PackedNames
    """Each image's path from the folder that it was read from."""
    own_classes: np.ndarray
    """A row and a class for each box. The class is the files' own, whatever the options drop."""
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
    groups: np.ndarray | None = None
    """Each row's group, if ``group_by=`` names them."""
    seen: SeenImages | None = field(default_factory=SeenImages)
    """The sides that the automatic split keeps. See `split_as_in_training`."""

    def __len__(self) -> int:
        return len(self.paths)

    def grouped_by(self, group_by: GroupBy) -> "Index":
        """Give the same index with other groups. No image is opened."""
        paths = [] if group_by == "auto" else self._files(np.arange(len(self)))
        return replace(self, groups=named_groups(group_by, paths, self.root))

    def split_as_in_training(self, seen: SeenImages | None) -> "Index":
        """Give the same index, in whose automatic split a model's images keep their sides.

        None stands for a model of a release without groups, which split by names.
        """
        return replace(self, seen=seen)

    def _files(self, rows: np.ndarray) -> list[str]:
        """Give the rows' paths. An image that is missing is named by its id."""
        names = (self.paths.text(row) or self.ids.text(row) for row in rows.tolist())
        return [join_path(self.root, name) for name in names]

    def _identify(self) -> np.ndarray:
        """Number the rows, with one number for the same file or the same bytes."""
        same = np.arange(len(self))
        found = np.array([row for row in range(len(self)) if self.paths.text(row)], np.int64)
        is_earlier_release = self.seen is None  # it compared only within each folder
        parts = [found[own] for own in self._by_folder(found)] if is_earlier_release else [found]
        for rows in parts:
            arguments = self._files(rows), is_earlier_release
            same[rows] = rows[cached(["same", *arguments], partial(first_same, *arguments))]
        return same

    @cached_property
    def links(self) -> Links:
        """The links between all rows. Unless ``group_by=`` names groups, images are decoded."""
        return link_groups(self._files(np.arange(len(self))), self.groups)

    def hold_out(
        self, rows: np.ndarray, share: float, seed: int, known: np.ndarray | None = None
    ) -> HeldOut:
        """Split some rows with the one splitter. ``known`` has a `Side` for each of them."""
        if known is not None and known.all():
            return HeldOut(known == Side.VAL)
        if np.array_equal(rows, np.arange(len(self))):
            links = self.links
        else:
            links = link_groups(
                self._files(rows), None if self.groups is None else self.groups[rows]
            )
        names = np.full(len(rows), "", object)
        for own in self._by_folder(rows):
            names[own] = self._names(rows[own])
        owners, classes = self.own_classes.T
        starts, stops = np.searchsorted(owners, [rows, rows + 1])
        labels = [classes[start:stop].tolist() for start, stop in zip(starts, stops)]
        return hold_out(names.tolist(), links, labels, share, seed, known)

    def _by_folder(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield a mask of the rows for each folder that has some of them."""
        return filter(np.any, (np.isin(rows, folder.rows) for folder in self.folders))

    def _names(self, rows: np.ndarray) -> list[str]:
        return names_of([self.own_paths.text(row) for row in rows.tolist()])

    @cached_property
    def _given(self) -> GivenSplits:
        return complete_splits(self.folders, self.labelled, self._identify, self.val_share)

    @cached_property
    def automatic_split(self) -> tuple[np.ndarray, str]:
        """The rows of the automatic validation split, and the splitter's note."""
        given, pool = self._given.rows, self._given.pool
        if self.seen is None:
            mask = np.zeros(len(pool), bool)
            for own in self._by_folder(pool):
                names = self._names(pool[own])
                mask[own] = hold_out_by_names(names, self.val_share, self.split_seed)
            return pool[mask], ""
        sides = np.full(len(self), Side.UNKNOWN)
        sides[given["train"]], sides[given.get("val", NO_ROWS)] = Side.TRAIN, Side.VAL
        rows = np.flatnonzero(sides)  # the pool's groups may reach into another folder's splits
        sides[pool] = (
            sides_in(self.seen, map(file_key, self._files(pool))) if self.seen else Side.UNKNOWN
        )
        mask, note = self.hold_out(rows, self.val_share, self.split_seed, sides[rows])
        return np.intersect1d(rows[mask], pool), note

    @property
    def splits(self) -> Splits:
        """The rows of each split, with ``train``, ``val`` and ``trainval`` filled in."""
        return Splits(self._given, lambda: self.automatic_split[0])

    @property
    def has_automatic_val(self) -> bool:
        """Whether ``val`` is taken from the training images of a folder that declares none."""
        return len(self._given.pool) > 0

    def splits_of(self, rows: np.ndarray) -> list[str]:
        """Name the splits that have some of the rows. A pool that was never divided is in both."""
        splits = self.splits
        rows_of = splits.__getitem__ if "automatic_split" in vars(self) else splits.possible_rows
        return [name for name in splits if np.isin(rows_of(name), rows).any()]

    @cached_property
    def is_ignored_region(self) -> np.ndarray:
        """For each box, whether it only stands for an ignored region, such as ``DontCare``."""
        if not (regions := self.findings.get(IGNORED_REGIONS)):
            return np.zeros(len(self.boxes), bool)
        has_region = np.isin(np.arange(len(self)), regions.images)
        return np.repeat(has_region, np.diff(self.offsets)) & (self.fields["iscrowd"] != 0)

    def boxes_of(self, row: int) -> slice:
        """Give the part of the per-box arrays that belongs to a row."""
        return slice(self.offsets.item(row), self.offsets.item(row + 1))

    def objects_of(self, row: int) -> np.ndarray:
        """Give the positions of a row's boxes, without its ignored regions."""
        own = np.arange(self.offsets[row], self.offsets[row + 1])
        return own[~self.is_ignored_region[own]]

    def fields_of(self, row: int, own: slice | np.ndarray) -> dict[str, np.ndarray]:
        """Give the fields of some of a row's boxes. Each mask is a `Mask`, with no pixels yet."""
        fields = {name: values[own] for name, values in self.fields.items()}
        if self.masks is not None:
            boxes = range(own.start, own.stop) if isinstance(own, slice) else own.tolist()
            fields["masks"] = self.masks.rows(boxes, self.size(row))
        return fields

    @property
    def left_out(self) -> list[LeftOut]:
        """The rows that ``train`` and ``trainval`` lose to a split that is scored."""
        return self._given.left_out

    def note_left_out(self, findings: Findings, split: str | None = None) -> None:
        """Count the images that are left out of one training split, or of either."""
        found = {one.row: one for one in reversed(self.left_out) if split in (None, one.split)}
        examples = (
            f"{self.path(row)} ({one.split}) = {self.path(one.twin)} ({one.twin_split})"
            for row, one in sorted(found.items())
        )
        findings.add_many(LEFT_OUT_OF_TRAINING, sorted(found), examples)

    @property
    def split_names(self) -> list[str]:
        """The names of the splits that can be read."""
        return sorted(self.splits)

    def has_labelled_split(self, name: str) -> bool:
        return name in self.splits and bool(self.labelled[self.splits.possible_rows(name)].all())

    def category_ids_of(self, rows: np.ndarray) -> CategoryIds:
        own = (ids for file_rows, ids in self.own_category_ids if np.isin(rows, file_rows).all())
        return list(next(own, self.category_ids))

    def path(self, row: int) -> str:
        return join_path(self.root, self.paths.text(row))

    def size(self, row: int) -> Size:
        height, width = self.sizes[row].tolist()
        return height, width

    def check_image(self, row: int) -> Size | str:
        """Decode a row's image, and give its size or what is wrong with it."""
        try:
            return check_image(self.path(row), self.exif, self.size(row))
        except DatasetError as error:
            return error.reason


def merge_indexes(indexes: Sequence[Index]) -> Index:
    """Join datasets, matching classes by name. Each keeps its splits, and the first its labels."""
    indexes = _with_same_keypoints(indexes)
    masks = [index.masks for index in indexes if index.masks is not None]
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
        masks=MaskTable.joined(masks) if masks else None,
        shape_kinds=np.concatenate([index.shape_kinds for index in indexes]),
        keypoint_names=indexes[0].keypoint_names,
        flip_pairs=indexes[0].flip_pairs,
        classes=list(classes.names),
        category_ids=_category_ids(indexes, classes),
        own_category_ids=list(_own_category_ids(indexes, first_rows, classes)),
        folders=list(_folders(indexes, first_rows)),
        own_paths=PackedNames([one.own_paths[row] for one in indexes for row in range(len(one))]),
        own_classes=np.concatenate(
            [index.own_classes + np.array([first, 0]) for index, first in zip(indexes, first_rows)]
        ),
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


def _with_same_keypoints(indexes: Sequence[Index]) -> Sequence[Index]:
    """Put each dataset's keypoints into one order: by their names, or else by their positions."""
    posed = [one for one in indexes if "keypoints" in one.fields and one.fields["keypoints"].size]
    if not posed:
        return indexes
    first = next((one for one in posed if one.keypoint_names), posed[0])
    names, count = first.keypoint_names, first.fields["keypoints"].shape[1]
    pairs = next(
        (
            one.flip_pairs
            for one in (first, *posed)
            if one.flip_pairs is not None and one.keypoint_names in (None, names)
        ),
        None,
    )

    def aligned(index: Index) -> Index:
        points, own = index.fields["keypoints"], index.keypoint_names
        if not points.size:
            points = np.zeros((len(points), count, 3), np.float32)
        elif points.shape[1] != count or (own and set(own) != set(names or ())):
            raise INVALID_ARGUMENT.exception(
                f"{first.root} and {index.root} have different keypoints: {names or count} and "
                f"{own or points.shape[1]}. Give both the same, or read them apart.",
                kind=DatasetError,
            )
        elif own and names and own != names:
            points = points[:, [own.index(name) for name in names]]
        fields = {**index.fields, "keypoints": points}
        return replace(index, fields=fields, keypoint_names=names, flip_pairs=pairs)

    return [aligned(index) for index in indexes]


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
    if name == "area":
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


def _folders(indexes: Sequence[Index], first_rows: list[int]) -> Iterator[Folder]:
    for index, first in zip(indexes, first_rows):
        for own, declared, has_missing_val, root in index.folders:
            moved = {name: first + rows for name, rows in declared.items()}
            yield Folder(first + own, moved, has_missing_val, root)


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
