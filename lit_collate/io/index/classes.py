"""One class list for all splits, whatever the order of the files."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from lit_collate.io.index.builder import IndexBuilder, TooManyClassesError
from lit_collate.io.limits import MAX_CLASSES
from lit_collate.structures.classes import BACKGROUND, normalise_name


def class_list(builder: IndexBuilder) -> tuple[list[str], list[int | str | None]]:
    """The classes from the background on, and the original id of each."""
    if max(len(builder.names), len(builder.categories)) > MAX_CLASSES:
        raise TooManyClassesError
    declared = {normalise_name(name): original for name, original in builder.categories.items()}
    names = builder.options.names
    if names is None:
        met = set(map(normalise_name, builder.names))
        if builder.ordered:
            names = [*declared, *sorted(met - declared.keys())]
        else:
            names = sorted(met | declared.keys())
            if all(name.isdecimal() and len(name) < 19 for name in names):
                names.sort(key=int)
    originals = [declared.get(normalise_name(name)) for name in names]
    numbered = [
        label if original is None else original for label, original in enumerate(originals, 1)
    ]
    return [BACKGROUND, *names], [None, *numbered]


def declare_numbered_classes(builder: IndexBuilder) -> None:
    """Classes that are numbers from 0 keep their gaps, and ``classes=`` gives them names."""
    if not builder.names or not all(
        re.fullmatch(r"0|[1-9]\d{0,4}", name) for name in builder.names
    ):
        return
    names = [str(number) for number in range(max(map(int, builder.names)) + 1)]
    given = builder.options.names
    if given and set(given).isdisjoint(names):
        names[: len(given)] = given
        builder.names = {names[int(number)]: row for number, row in builder.names.items()}
    builder.categories, builder.ordered = {name: number for number, name in enumerate(names)}, True


def own_category_ids(
    builder: IndexBuilder, classes: list[str], usual: list[int | str | None]
) -> Iterator[tuple[np.ndarray, list[int | str | None]]]:
    """The rows and the ids of each file whose ids are not the ``usual`` ones.

    A class that the file lacks has no id there, if its usual one means another class.
    """
    rows_of = defaultdict(list)
    for row, record in enumerate(builder.records if len(builder.categories_by_file) > 1 else ()):
        rows_of[record.source].append(row)
    for file, declared in builder.categories_by_file.items():
        taken = set(declared.values())
        ids = [
            declared.get(normalise_name(name), None if original in taken else original)
            for name, original in zip(classes, usual)
        ]
        if ids != usual and file in rows_of:
            yield np.array(rows_of[file]), ids


def similar_names(names: Iterable[str]) -> list[str]:
    """Each group of names that differ only in letter case, spaces or separators."""
    groups = defaultdict(set)
    for name in names:
        groups[re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", name)).casefold()].add(name)
    return [" and ".join(map(repr, sorted(group))) for group in groups.values() if len(group) > 1]
