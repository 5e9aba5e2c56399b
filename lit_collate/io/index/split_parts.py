"""Find the parts into which the user has divided a dataset: its lists, files and folders."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from lit_collate.io.index.builder import ImageRecord, IndexBuilder
from lit_collate.io.locate.path_resolver import own_folders
from lit_collate.io.locate.paths import folder_of, name_of, stem_of
from lit_collate.io.split_names import (
    is_other_split,
    other_words,
    role_of,
    split_name,
    split_of_folder,
)

_TABLE = "/"
"""Ends the path of a file that annotates many images, in place of its suffix."""


class Part(NamedTuple):
    """The images of one list, one annotation file, one folder or one value of a column."""

    place: str | None
    """The folder that holds it, without names like ``images``. None for a YAML or a column."""
    name: str

    @classmethod
    def at(cls, folder: str, name: str) -> "Part":
        return cls("/".join(own_folders(folder)), split_name(name))

    @property
    def variant(self) -> tuple[str | None, frozenset[str]]:
        """What ``train1`` has in common with ``test1``, and ``a/train`` with ``a/test``."""
        return self.place, other_words(self.name)


Parts = dict[Part, list[int]]
"""The rows of each part."""


def stated_parts(builder: IndexBuilder) -> Parts:
    """Collect the parts that a list, a YAML or a column states."""
    parts: Parts = defaultdict(list)
    for (file, text), rows in builder.stated_splits.items():
        name = split_name(text) or text.lower()
        parts[Part(None if file is None else Part.at(folder_of(file), name).place, name)] += rows
    return parts


def find_parts(builder: IndexBuilder) -> Parts:
    """Give each image its parts. What is stated wins, then its annotation's path, then its own."""
    records, parts = builder.records, stated_parts(builder)
    stated = {part.name for part in parts}
    for role, rows in builder.splits.items():
        for row in rows:
            parts[_part_with_role(role, _source_of(records[row]), _folder_of(records[row]))].append(
                row
            )
    for path_of in (_source_of, _folder_of):
        placed = {row for rows in parts.values() for row in rows}
        if len(placed) == len(records):
            break
        paths = list(map(path_of, records))
        part_of = _parts_of_paths(set(paths))
        for row, path in enumerate(paths):
            if row not in placed and (part := part_of[path]) and part.name not in stated:
                parts[part].append(row)
    _add_links(builder, parts)
    return parts


def _source_of(record: ImageRecord) -> str:
    """The path of a record's annotation file, or its folder if the file is for one image."""
    if stem_of(record.source) in (record.id, stem_of(record.path or "")):
        return folder_of(record.source)
    return record.source.rpartition(".")[0] + _TABLE


def _folder_of(record: ImageRecord) -> str:
    return record.named_folder if record.path is None else folder_of(record.path)


@lru_cache(maxsize=2**16)
def parts_along(path: str) -> tuple[Part, ...]:
    """Make a part of each name in a path, from the top."""
    names = path.removesuffix(_TABLE).split("/")
    return tuple(Part.at("/".join(names[:depth]), name) for depth, name in enumerate(names))


@lru_cache(maxsize=2**16)
def _part_with_role(role: str, *paths: str) -> Part:
    found = (part for path in paths for part in parts_along(path) if role_of(part.name) == role)
    return next(found, Part("", role))


def part_of_folder(folder: str) -> Part | None:
    """Find the part that a folder such as ``train2017/day`` plainly belongs to."""
    role = split_of_folder(folder)
    return next((p for p in parts_along(folder) if role and split_of_folder(p.name) == role), None)


def _parts_of_paths(paths: set[str]) -> dict[str, Part | None]:
    """Find the part of each path. Any name counts beside ``train``; elsewhere, only a split's."""
    everything = {part for path in paths for part in parts_along(path)}
    tables = {parts_along(path)[-1] for path in paths if path.endswith(_TABLE)}
    trains = {part for part in everything if role_of(part.name) in ("train", "trainval")}
    held_out = {part.variant for part in everything if role_of(part.name) in ("val", "test")}
    homes = {
        part.place
        for part in trains
        if split_of_folder(part.name) or part in tables or part.variant in held_out
    }

    def candidates(path: str) -> Iterator[Part]:
        if part := part_of_folder(path.removesuffix(_TABLE)):
            yield part
        yield from (part for part in parts_along(path) if part.name and part.place in homes)
        for part in parts_along(path) if len(paths) > 1 else ():
            if is_other_split(part.name) and not part.name.startswith("dev"):  # may be a device
                yield part

    return {path: next(candidates(path), None) for path in paths}


def _add_links(builder: IndexBuilder, parts: Parts) -> None:
    """Add the parts that are named by a link, such as ``val``, to a folder that is read anyway."""
    roles = {role_of(part.name) for part in parts}
    for link, target in builder.file_index.links.items():
        if (role := split_of_folder(name_of(link))) and role not in roles:
            sources = enumerate(record.source for record in builder.records)
            if rows := [row for row, source in sources if source.startswith(f"{target}/")]:
                parts[Part.at(folder_of(link), name_of(link))] = rows
