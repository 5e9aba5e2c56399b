"""Finding the file that an annotation means by a name."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import takewhile
from urllib.parse import unquote

from lit_collate.io.locate.paths import (
    ANNOTATION_FOLDERS,
    IMAGE_FOLDERS,
    folder_of,
    name_of,
    stem_of,
)
from lit_collate.io.splits import canonical_split, split_of_folder
from lit_collate.problems.errors import DatasetError

_IDLE_FOLDERS = IMAGE_FOLDERS | ANNOTATION_FOLDERS | {".."}
_FEW = 16
"""How many namesakes are compared one by one."""


class AmbiguousNameError(DatasetError):
    paths: tuple[str, str]


def _key(path: str) -> str:
    stem = stem_of(path).strip()
    return stem.lower() if stem.isascii() else unicodedata.normalize("NFC", stem).casefold()


def _standard_name(folder: str) -> str:
    """``Valid`` is ``val``, and ``train2007`` is not ``train2012``."""
    number = "".join(filter(str.isdecimal, folder)) if split_of_folder(folder) else ""
    return canonical_split(folder) + number


@lru_cache(maxsize=2**16)
def _place(folder: str) -> tuple[str, ...]:
    """A folder's path without the words that only tell images from annotations."""
    parts = map(_standard_name, filter(None, folder.split("/")))
    return tuple(part for part in parts if part not in _IDLE_FOLDERS)


class PathResolver:
    """Files by stem, whatever the letter case, the suffix or the stale folders before it."""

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
        self.folder_names = {name for folder in folders for name in folder.lower().split("/")} - {
            ""
        }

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
        """Under each run of neighbouring folders of its path."""
        found = defaultdict(list)
        for key, paths in self._by_stem.items():
            for path in paths if len(paths) > _FEW else ():
                for run in _runs(folder_of(path)):
                    found[run, key].append(path)
        return found

    def _likeliest(self, key: str, name: str, near: str) -> list[str]:
        """Of very many namesakes, the fewest that share folders with the name or with ``near``."""
        for folder in (folder_of(name), folder_of(near)):
            groups = [self._by_folders.get((run, key)) for run in _runs(folder)]
            fewest = min(filter(None, groups), key=len, default=None)
            if fewest is not None and len(fewest) <= _FEW:
                return fewest
        raise _ambiguous(name, near, *self._by_stem[key][:2])

    def exact(self, names: Iterable[str], split: str | None) -> list[str | None]:
        """Many at once: each file that alone has exactly that name. `find` settles the others."""
        found = list(map(self._by_name.get, names))
        if split is not None and split in self._splits and not self._splits <= {split, None}:
            own = (split, None)
            return [p if p and split_of_folder(folder_of(p)) in own else None for p in found]
        return found

    def find(self, name: str, near: str, split: str | None = None) -> str | None:
        """The file that ``near`` means by ``name``: by the folders named, then the nearest."""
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
        if split is not None and split in self._splits:  # never borrow another split's namesake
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
    error = AmbiguousNameError(
        f"{near}: {name!r} may be {one} or {other}. Remove one, or pass the folder that holds the "
        "right one as images=."
    )
    error.paths = one, other
    return error


def _likeness(path: str, name: str, near: str, split: str | None) -> tuple[int, ...]:
    folder = folder_of(path)
    own, other = set(_place(folder)), set(_place(folder_of(near)))
    endings = zip(folder.lower().split("/")[::-1], name.lower().split("/")[-2::-1])
    return (
        len(list(takewhile(lambda pair: pair[0] == pair[1], endings))),
        split_of_folder(folder) == split,
        len(own & other),
        name_of(path).lower() == name_of(name).lower(),
        stem_of(path) == stem_of(name),
        not IMAGE_FOLDERS.isdisjoint(folder.lower().split("/")),
        -len(own - other),
        folder == folder_of(near),
    )
