"""Make a dataset's class list from its files, ``rename=`` and ``classes=``, and check them."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.index.findings import Finding, Findings
from lit_collate.problems import Code, DatasetError
from lit_collate.structures.classes import (
    BACKGROUND,
    CLASSES_DIFFER,
    ClassMap,
    Rename,
    check_renamed_exist,
    is_background,
    normalise_name,
)

CategoryIds = list[int | str | None]
"""For each label, the id that the files give its class."""

OTHER_CLASS = Code(
    "other-class",
    "error or audit",
    meaning="A box has a class that is not in `classes=`, or that `rename=` drops.",
    fix='Add the class to `classes=` to keep its boxes. `on_other_class="drop"` drops them.',
    raises=DatasetError,
)
OTHER_CLASSES = Finding(OTHER_CLASS, "Boxes whose class is not in classes=", severity="error")
DROPPED_CLASSES = Finding(
    OTHER_CLASS, "Boxes dropped for their class", "Nothing, if that is meant.", shown=0
)
TWO_SPELLINGS = Finding(
    CLASSES_DIFFER, "Classes that the splits spell differently", "Use `rename=`.", "error"
)
SIMILAR_NAMES = Finding.with_own_code(
    "similar-classes",
    "Class names that are nearly the same",
    "If they mean one class, merge them with `rename=`.",
    shown=0,
)
BACKGROUND_CLASSES = Finding.with_own_code(
    "background-class",
    "Classes that are named like the background and have no box",
    "Drop the class with `rename=`.",
    shown=0,
)


def _class_map(names: Iterable[str]) -> ClassMap:
    return ClassMap.by_label([BACKGROUND, *dict.fromkeys(map(normalise_name, names))])


def own_classes(builder: IndexBuilder) -> ClassMap:
    """The classes that the files declare or use, in one list for all splits."""
    used = sorted(map(normalise_name, builder.names))
    names = [*map(normalise_name, builder.categories), *used]
    if not builder.ordered:
        names.sort()
        if all(name.isdecimal() and len(name) < 19 for name in names):
            names.sort(key=int)
    return _class_map(name for name in names if name != BACKGROUND or name in used)


def final_classes(builder: IndexBuilder, own: ClassMap) -> ClassMap:
    """The classes of the dataset's labels. None of them can have the name of label 0."""
    renamed = own.renamed(builder.options.rename).names[1:]
    return builder.options.class_map or _class_map(name for name in renamed if name != BACKGROUND)


def category_ids(builder: IndexBuilder, classes: ClassMap) -> CategoryIds:
    """Give each label's id in the files. A class with no id gets its label, if that is free."""
    labels = [None, *range(1, len(classes))]
    return ids_by_label(builder.categories, classes, builder.options.rename, labels)


def category_ids_by_file(
    builder: IndexBuilder, classes: ClassMap, usual: CategoryIds
) -> Iterator[tuple[np.ndarray, CategoryIds]]:
    """Yield the rows and the category ids of each file whose ids are not the ``usual`` ones."""
    rows_of = defaultdict(list)
    for row, record in enumerate(builder.records if len(builder.categories_by_file) > 1 else ()):
        rows_of[record.source].append(row)
    for file, declared in builder.categories_by_file.items():
        ids = ids_by_label(declared, classes, builder.options.rename, usual)
        if ids != usual and file in rows_of:
            yield np.array(rows_of[file]), ids


def ids_by_label(
    declared: Mapping[str, int | str | None],
    classes: ClassMap,
    rename: Rename | None,
    defaults: Sequence[int | str | None],
) -> CategoryIds:
    """Give each label its ``declared`` id, or its default unless another class has that.

    A merged class has the id of the part that keeps its name, or else of its first part.
    """
    taken = set(declared.values())
    ids = [None if default in taken else default for default in defaults]
    known = {normalise_name(name): key for name, key in declared.items() if key is not None}
    labels = _class_map(known).translation(classes, rename)[1:].tolist()
    is_set: set[int] = set()
    for (name, key), label in zip(known.items(), labels):
        if label > 0 and (label not in is_set or name == classes.name_of(label)):
            ids[label] = key
            is_set.add(label)
    return ids


def note_two_spellings(builder: IndexBuilder, images: np.ndarray, numbers: np.ndarray) -> None:
    """Note a class that a split spells otherwise than the training split, or than ``classes=``.

    Each box is in one of ``images``, and has the name at one of ``numbers`` in ``builder.names``.
    """
    options, names = builder.options, list(builder.names)
    if options.classes is not None and options.on_other_class == "raise":
        return  # a name that is not listed is refused anyway
    members = {name: set(rows) for name, rows in builder.splits.items() if rows}
    held_out = members.get("val", set()) | members.get("test", set())
    train = members.pop("train", None) or set(range(len(builder.records))) - held_out
    known = options.class_map
    place = "the split train" if known is None else "classes="
    for split, rows in {"train": train, **members}.items():
        used = [names[number] for number in np.unique(numbers[np.isin(images, list(rows))])]
        files = {builder.records[row].source for row in rows} & builder.categories_by_file.keys()
        listed = [name for file in files for name in builder.categories_by_file[file]]
        found = _class_map([*used, *(listed if files else builder.categories)])
        found = found.renamed(options.rename)
        known = known or found
        try:
            known.joined(found, (place, f"the split {split} of {builder.file_index.root}"))
        except DatasetError as error:
            builder.findings.add(TWO_SPELLINGS, error.reason)
            return


def note_odd_names(findings: Findings, classes: ClassMap, labels: np.ndarray) -> None:
    """Note names that differ only in letter case or separators, and unused background classes."""
    groups = defaultdict(list)
    for name in classes.classes:
        groups[_letters(name)].append(name)
        if is_background(name) and (label := classes.label_of(name)) not in labels:
            findings.add(BACKGROUND_CLASSES, f"{name!r} is the label {label}")
    for group in groups.values():
        if len(group) > 1:
            findings.add(SIMILAR_NAMES, " and ".join(map(repr, sorted(group))))


def check_class_options(builders: Sequence[IndexBuilder]) -> None:
    """Refuse a name in ``rename=`` or ``classes=`` that must be a typing error.

    All folders of a dataset are taken together, since each may have only some of its classes.
    """
    used = _class_map(name for builder in builders for name in builder.names)
    if not used.classes:
        return
    options, place = builders[0].options, " and ".join(one.file_index.root for one in builders)
    found = _class_map([*used.classes, *(name for one in builders for name in one.categories)])
    check_renamed_exist(options.rename, found, place)
    if (given := options.class_map) is None or options.on_other_class == "raise":
        return
    found, used = found.renamed(options.rename), used.renamed(options.rename)
    dropped = [name for name in used.classes if name not in given]
    for name in (name for name in given.classes if name not in found):
        if dropped and len(dropped) == len(used.classes):
            raise CLASSES_DIFFER.exception(
                f"classes= has {name!r}, and the boxes of {place} have {used.nearest(name)}, so "
                "all of them would be dropped. Correct classes=, or rename a class with rename=.",
                kind=DatasetError,
            )
        for other in (other for other in dropped if _is_near_spelling(name, other)):
            raise CLASSES_DIFFER.exception(
                f"classes= has {name!r}, which {place} lacks, and {other!r} would be dropped. "
                f"Correct classes=, or pass rename={{{other!r}: {name!r}}}. If they are two "
                f"classes, pass rename={{{other!r}: None}}.",
                kind=DatasetError,
            )


def unnamed_numbers(builder: IndexBuilder) -> list[str]:
    """The classes of a folder whose boxes have only numbers, without those that are renamed."""
    if not all(name.isdecimal() for name in builder.names):
        return []
    return sorted(builder.names.keys() - (builder.options.rename or {}).keys())


def _letters(name: str) -> str:
    return re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", name)).casefold() or name


def _is_near_spelling(name: str, other: str) -> bool:
    """Whether two names differ as by a typing error. ``class1`` and ``class2`` do not."""
    name, other = _letters(name), _letters(other)
    if re.findall(r"\d+", name) != re.findall(r"\d+", other):
        return False
    similarity = difflib.SequenceMatcher(None, name, other).ratio
    return sorted(name) == sorted(other) or (
        abs(len(name) - len(other)) < 3 and similarity() >= 0.8
    )
