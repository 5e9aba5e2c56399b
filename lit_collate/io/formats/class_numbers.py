"""Name the classes of formats that store a number for each box."""

from collections.abc import Iterable

from lit_collate.io.index.builder import IndexOptions
from lit_collate.structures.classes import ClassMap, normalise_name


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
