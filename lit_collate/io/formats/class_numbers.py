"""Name the classes of formats that store a number for each box."""

import re
from collections.abc import Iterable

from lit_collate.io.index.builder import IndexBuilder, IndexOptions
from lit_collate.problems import DatasetError
from lit_collate.structures.classes import CLASSES_DIFFER, ClassMap, normalise_name


def names_of_numbers(
    options: IndexOptions, own: dict[int, str], used: Iterable[int]
) -> dict[int, str]:
    """Give the files' ``own`` names, and those of ``classes=`` for the numbers that have none.

    ``classes=`` is only matched by name if it contradicts the files' names, or if it or
    ``rename=`` speaks of the numbers themselves. ``used`` are the boxes' numbers, and may be lazy.
    """
    if options.classes is None or any(old.isdecimal() for old in options.rename or ()):
        return own
    given = dict(enumerate(ClassMap.of(options.classes).classes))
    has_names = any(name != str(number) for number, name in own.items())
    if has_names and any(given.get(number) != normalise_name(name) for number, name in own.items()):
        return own
    if not has_names and all(name.isdecimal() for name in given.values()):
        return given if set(given.values()).isdisjoint(map(str, used)) else own
    return given


def declare_numbered_classes(builder: IndexBuilder) -> None:
    """If all classes are numbers, declare each from 0 on. ``classes=`` may give their names."""
    if not builder.names or not all(
        re.fullmatch(r"0|[1-9]\d{0,4}", name) for name in builder.names
    ):
        return
    used = list(map(int, builder.names))
    names = names_of_numbers(builder.options, {}, used)
    if names and max(used) not in names and builder.options.on_other_class == "drop":
        raise CLASSES_DIFFER.exception(
            f"{builder.file_index.root} has the class numbers up to {max(used)} and no names, and "
            f"classes= names only {len(names)}. Name them all, or pick some with rename=.",
            kind=DatasetError,
        )
    names = {number: str(number) for number in range(max(used) + 1)} | names
    builder.names = {names[int(number)]: row for number, row in builder.names.items()}
    builder.categories, builder.ordered = {name: number for number, name in names.items()}, True
