"""Find the file that an annotation names.

A file is found by its stem, because datasets are moved and their folders renamed. But
``video2/0002.jpg`` is not ``video1/0002.jpg``: `find_misplaced` detects such wrong matches.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import NamedTuple, cast
from urllib.parse import unquote

from lit_collate.io.locate.paths import (
    ANNOTATION_FOLDERS,
    IMAGE_FOLDERS,
    folder_of,
    name_of,
    stem_of,
)
from lit_collate.io.split_names import canonical_split, split_name, split_of_folder
from lit_collate.problems import Code, DatasetError

_GENERIC_FOLDERS = IMAGE_FOLDERS | ANNOTATION_FOLDERS | {".."}
_FEW = 16
"""Up to this many files with the same stem are compared one by one."""

MISSING_IMAGE = Code(
    "missing-image",
    "error",
    meaning="The image that an annotation names does not exist, or its name fits several files.",
    fix="Restore the image, remove its annotation, or pass its folder as `images=`.",
    raises=DatasetError,
)


class AmbiguousNameError(DatasetError):
    """A name fits two files equally well."""

    paths: tuple[str, str]


def _key(path: str) -> str:
    stem = stem_of(path).strip()
    return stem.lower() if stem.isascii() else unicodedata.normalize("NFC", stem).casefold()


def _standard_name(folder: str) -> str:
    """Normalise a folder's name: ``Valid`` is ``val``, but ``train2007`` is not ``train2012``."""
    number = "".join(filter(str.isdecimal, folder)) if split_of_folder(folder) else ""
    return canonical_split(folder) + number


@lru_cache(maxsize=2**16)
def _place(folder: str) -> tuple[str, ...]:
    """Split a folder's path into names, without those like ``images`` and ``labels``."""
    parts = map(_standard_name, filter(None, folder.split("/")))
    return tuple(part for part in parts if part not in _GENERIC_FOLDERS)


class PathResolver:
    """Finds files by their stem, ignoring letter case, suffixes and outdated folder names."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        folders = set()
        self._by_name: dict[str, str | None] = {}
        """None for a name that several files have."""
        for path in self.paths:
            folder, _, name = path.rpartition("/")
            folders.add(folder)
            self._by_name[name] = None if name in self._by_name else path
        self._splits = set(map(split_of_folder, folders))
        self.folder_names = {name for folder in folders for name in folder.lower().split("/")}
        self.folder_names.discard("")

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._by_stem

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self.paths:
            found[_key(path)].append(path)
        return found

    @cached_property
    def _by_place(self) -> dict[tuple[tuple[str, ...], str], list[str]]:
        found = defaultdict(list)
        for path in self.paths:
            found[_place(folder_of(path)), _key(path)].append(path)
        return found

    @cached_property
    def _by_folders(self) -> dict[tuple[tuple[str, ...], str], list[str]]:
        """The files of each very common stem, under each run of folders in their path."""
        found = defaultdict(list)
        for key, paths in self._by_stem.items():
            for path in paths if len(paths) > _FEW else ():
                for run in _runs(folder_of(path)):
                    found[run, key].append(path)
        return found

    def _likeliest(self, key: str, name: str, near: str) -> list[str]:
        """Narrow many files of one stem down to those that share folders with name or ``near``."""
        for folder in (folder_of(name), folder_of(near)):
            groups = [self._by_folders.get((run, key)) for run in _runs(folder)]
            fewest = min(filter(None, groups), key=len, default=None)
            if fewest is not None and len(fewest) <= _FEW:
                return fewest
        raise _ambiguous(name, near, *self._by_stem[key][:2])

    def exact(self, names: Iterable[str], split: str | None) -> list[str | None]:
        """Look up many names at once. Only an exact and unique name is found; others give None."""
        found = list(map(self._by_name.get, names))
        if split is not None and split in self._splits and not self._splits <= {split, None}:
            own = (split, None)
            return [p if p and split_of_folder(folder_of(p)) in own else None for p in found]
        return found

    def find(self, name: str, near: str, split: str | None = None) -> str | None:
        """Find the file that ``near`` calls ``name``: in the named folders, or else the nearest."""
        key = _key(name) if name in self else _key(unquote(name))
        candidates = self._by_stem.get(key, [])
        if len(candidates) > 1:  # frame numbers repeat in every video's folder
            for folder in (f"{folder_of(near)}/{folder_of(name)}", folder_of(name) or "?"):
                if beside := self._by_place.get((_place(folder), key)):
                    candidates = beside
                    break
        if len(candidates) > _FEW:
            candidates = self._likeliest(key, name, near)
        split = split_of_folder(folder_of(name)) or split or split_of_folder(folder_of(near))
        if split is not None and split in self._splits:  # never borrow another split's file
            candidates = [p for p in candidates if split_of_folder(folder_of(p)) in (split, None)]
        if len(candidates) <= 1:
            return candidates[0] if candidates else None
        ranked = sorted((_likeness(path, name, near, split), path) for path in candidates)
        if ranked[-1][0] == ranked[-2][0]:
            raise _ambiguous(name, near, ranked[-2][1], ranked[-1][1])
        return ranked[-1][1]


def _runs(folder: str) -> set[tuple[str, ...]]:
    parts = _place(folder)[-8:]
    return {parts[start:end] for end in range(len(parts) + 1) for start in range(end)}


def _ambiguous(name: str, near: str, one: str, other: str) -> AmbiguousNameError:
    problem = MISSING_IMAGE.error(
        f"{near}: {name!r} may be {one} or {other}. Remove one, or pass the folder that holds the "
        "right one as images=."
    )
    error = cast(AmbiguousNameError, problem.exception(AmbiguousNameError))
    error.paths = one, other
    return error


def _likeness(path: str, name: str, near: str, split: str | None) -> tuple[int, ...]:
    """Rank a candidate for ``name``. Earlier items of the result count more."""
    folder = folder_of(path)
    own, other = set(_place(folder)), set(_place(folder_of(near)))
    endings = zip(folder.lower().split("/")[::-1], name.lower().split("/")[-2::-1])
    return (
        len(list(takewhile(lambda pair: pair[0] == pair[1], endings))),
        split_name(name_of(near).rpartition(".")[0])
        in filter(None, map(split_name, folder.split("/"))),
        split_of_folder(folder) == split,
        len(own & other),
        name_of(path).lower() == name_of(name).lower(),
        stem_of(path) == stem_of(name),
        not IMAGE_FOLDERS.isdisjoint(folder.lower().split("/")),
        -len(own - other),
        folder == folder_of(near),
    )


class Pairing(NamedTuple):
    """The folders involved when an annotation is matched to an image."""

    near: str
    """The folder of the annotation file."""
    named: str
    """The folder that it gives with the image's name."""
    found: str
    """The folder of the image that has this stem."""


@lru_cache(maxsize=2**16)
def own_folders(folder: str) -> tuple[str, ...]:
    """Split a path into names, without the generic ones of splits, images and annotations."""
    names = (name.strip() for name in folder.lower().split("/"))
    own = (name for name in names if name not in _GENERIC_FOLDERS and name not in ("", "."))
    return tuple(name for name in own if not split_of_folder(name) or re.search(r"\d", name))


def find_misplaced(
    pairings: Iterable[Pairing], images: Iterable[str] = (), is_list: bool = False
) -> set[Pairing]:
    """Find the pairings whose image has the right stem but belongs to another folder.

    Give one pairing per annotated image. ``is_list`` is for a split's list, which names only a part
    of a folder, so that its length cannot show whether the folder was renamed.
    """
    counts, sizes = Counter(pairings), Counter(map(folder_of, images))
    current = {name for one in counts for name in _stated(one) & set(own_folders(one.found))}
    existing = {name for folder in sizes for name in own_folders(folder)[-1:]}
    claims = Counter(one.found for one in counts)
    misplaced = set()
    for one, count in counts.items():
        is_whole = is_list or count >= max(2, sizes[one.found] / 2)
        is_renamed = is_whole and claims[one.found] == 1
        if _names_other_folder(one, current, existing) or (is_sibling(one) and not is_renamed):
            misplaced.add(one)
    return misplaced


def _stated(pairing: Pairing) -> set[str]:
    return {*own_folders(pairing.near), *own_folders(pairing.named)}


def _differences(pairing: Pairing) -> tuple[set[str], set[str]]:
    """Give the named folders that the image's path lacks, and those that only it has."""
    named, found = own_folders(pairing.named), own_folders(pairing.found)
    if found and named[-len(found) :] == found:
        return set(), set()
    stated = _stated(pairing)
    # Where the name has folders of its own, the annotation file may lie anywhere.
    return (set(named) or stated) - set(found), set(found) - stated


def _names_other_folder(pairing: Pairing, current: set[str], existing: set[str]) -> bool:
    (lacking, others), named = _differences(pairing), own_folders(pairing.named)
    if lacking & current or (others and set(named[-1:]) & lacking & existing):
        return True
    mirrors_images = not ANNOTATION_FOLDERS.isdisjoint(pairing.near.lower().split("/"))
    return bool(lacking and others & current and (named or mirrors_images))


def is_sibling(pairing: Pairing) -> bool:
    """Whether the two folders are of a series, like ``video1`` and ``video2``, or two splits."""
    lacking, others = ({re.sub(r"\d+", "0", n) for n in names} for names in _differences(pairing))
    splits = {split_of_folder(pairing.named), split_of_folder(pairing.found)} - {None}
    return bool(lacking & others) or (len(splits) == 2 and "trainval" not in splits)
