"""Joining the indexes of several datasets into one, with their classes matched by name."""

import os
from collections.abc import Sequence

import numpy as np

from lit_collate.io.index.classes import similar_names
from lit_collate.io.index.findings import Findings
from lit_collate.io.index.index import Index, PackedNames
from lit_collate.problems.codes import Code
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.classes import CLASSES_DIFFER, union_of_classes
from lit_collate.structures.fields import box_field

SIMILAR_CLASSES = Code(
    "similar-classes",
    "warning",
    meaning="Two class names may be spellings of one class.",
    fix="Spell them alike.",
)


def merge_indexes(indexes: Sequence[Index]) -> Index:
    """Each dataset keeps its own splits, and the first keeps its labels."""
    classes = list(union_of_classes([index.classes for index in indexes]))
    for index in indexes:
        if index.classes[1:] and all(name.isdecimal() for name in index.classes[1:]):
            CLASSES_DIFFER.warn(
                f"{index.root} does not name its classes, so its labels are taken to mean "
                f"{index.classes[1:]}. If they do not, give it its class names."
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
        labels=np.concatenate([_labels(index, classes) for index in indexes]),
        fields={
            name: np.concatenate([_field(index, name) for index in indexes]) for name in field_names
        },
        classes=classes,
        category_ids=_category_ids(indexes, classes),
        declared_splits=_splits(indexes, first_rows),
        split_seed=indexes[0].split_seed,
        val_share=indexes[0].val_share,
        split_faults={name: why for index in indexes for name, why in index.split_faults.items()},
        faults={
            first + row: fault
            for index, first in zip(indexes, first_rows)
            for row, fault in index.faults.items()
        },
        findings=_findings(indexes, first_rows, classes),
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
    """If datasets share an id, every id gets its dataset's number in front, as in ``1/0007``."""
    ids = [[index.ids[row] for row in range(len(index))] for index in indexes]
    if len({key for own in ids for key in own}) == sum(len(set(own)) for own in ids):
        return [key for own in ids for key in own]
    return [f"{number}/{key}" for number, own in enumerate(ids) for key in own]


def _labels(index: Index, classes: list[str]) -> np.ndarray:
    label_of = {name: label for label, name in enumerate(classes)}
    return np.array([label_of[name] for name in index.classes], np.int64)[index.labels]


def _field(index: Index, name: str) -> np.ndarray:
    if name in index.fields:
        return index.fields[name]
    if box_field(name).moves == "with box area":
        return box_areas(index.boxes)
    return np.full(len(index.boxes), box_field(name).default)


def _category_ids(indexes: Sequence[Index], classes: list[str]) -> list[int | str | None]:
    """The files' own ids if those agree, and otherwise the labels."""
    pairs = {pair for index in indexes for pair in zip(index.classes, index.category_ids)}
    if len(pairs) == len(classes) == len({original for _, original in pairs}):
        return [dict(pairs)[name] for name in classes]
    return [None, *range(1, len(classes))]


def _splits(indexes: Sequence[Index], first_rows: list[int]) -> dict[str, np.ndarray]:
    rows: dict[str, list[np.ndarray]] = {}
    for index, first in zip(indexes, first_rows):
        for name in index.split_names:
            rows.setdefault(name, []).append(first + index.splits[name])
    return {name: np.concatenate(parts) for name, parts in rows.items()}


def _findings(indexes: Sequence[Index], first_rows: list[int], classes: list[str]) -> Findings:
    findings = Findings()
    for index, first in zip(indexes, first_rows):
        for code, group in index.findings.items():
            rows = [row if row < 0 else first + row for row in group.images]
            if code != "similar-classes":
                findings.add_many(code, rows, group.examples)
    for names in similar_names(classes[1:]):
        findings.add("similar-classes", names)
    return findings
