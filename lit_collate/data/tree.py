"""One walk over a data set's folder, and finding the file that an annotation means."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from urllib.parse import unquote

from lit_collate.core.errors import DatasetError
from lit_collate.data.splits import canonical, split_of_folder

IMAGE_SUFFIXES = frozenset(
    ("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "tif", "tiff", "webp", "gif", "ppm", "pgm", "avif")
)
_SUFFIXES = IMAGE_SUFFIXES | {"xml", "txt"}
_LITTER = frozenset(
    ("__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir", "lost+found")
)
_NOT_PHOTOGRAPHS = frozenset(("segmentationclass", "segmentationobject"))
IMAGE_FOLDERS = frozenset(("images", "image", "imgs", "img", "jpegimages", "pngimages"))
ANNOTATION_FOLDERS = frozenset(
    ("annotations", "annotation", "anns", "labels", "label", "xml", "xmls")
)


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def stem_of(path: str) -> str:
    """The name less a known suffix; an id such as ``frame.01`` keeps its dot."""
    name = path.rpartition("/")[2]
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and suffix.lower() in _SUFFIXES else name


def as_posix(name: str) -> str:
    return name.strip().replace("\\", "/")


def _key(path: str) -> str:
    stem = stem_of(path).strip()
    return stem.lower() if stem.isascii() else unicodedata.normalize("NFC", stem).casefold()


@lru_cache(maxsize=4096)
def _place(folder: str) -> tuple[str, ...]:
    """A folder's path less the words that only tell images from annotations."""
    parts = map(canonical, filter(None, folder.split("/")))
    return tuple(part for part in parts if part not in IMAGE_FOLDERS | ANNOTATION_FOLDERS)


class Tree:
    """The files below a root by suffix, as sorted relative paths, less hidden files and litter."""

    def __init__(self, root: str, within: Sequence[str] = ("",)) -> None:
        self.root = root
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        pending: list[tuple[str, tuple[str, ...]]] = [(folder, ()) for folder in within]
        while pending:
            folder, above = pending.pop()
            real = os.path.realpath(self.full(folder))
            if not any(f"{seen}{os.sep}".startswith(f"{real}{os.sep}") for seen in above):
                pending += [(below, (*above, real)) for below in self._list(folder)]

    def _list(self, folder: str) -> list[str]:
        prefix, folders = f"{folder}/" if folder else "", []
        try:
            with os.scandir(self.full(folder)) as entries:
                for entry in entries:
                    name = entry.name.lower()
                    if name.startswith((".", "~$")) or name in _LITTER:
                        continue
                    try:
                        is_file = entry.is_file()
                    except OSError:  # a loop of links
                        is_file = False
                    if not is_file and os.path.isdir(entry):
                        folders += [] if name in _NOT_PHOTOGRAPHS else [prefix + entry.name]
                    elif is_file or not os.path.exists(entry):  # a broken link is named when read
                        self._by_suffix[name.rpartition(".")[2]].append(prefix + entry.name)
        except OSError as error:
            raise DatasetError(f"{self.full(folder)} cannot be listed: {error.strerror}.") from None
        return folders

    def full(self, path: str) -> str:
        return os.path.join(self.root, path)

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for suffix in suffixes for path in self._by_suffix.get(suffix, ()))

    @cached_property
    def images(self) -> "Finder":
        return Finder(self.files(*IMAGE_SUFFIXES))

    def find_image(self, name: str, near: str, split: str | None = None) -> str | None:
        """The image that the file ``near`` calls ``name``, also by a path that leaves the root."""
        name = as_posix(name)
        if name.startswith(("/", "../")) or name[1:3] == ":/":
            path = os.path.abspath(os.path.join(self.full(folder_of(near)), name))
            inside = path.startswith(os.path.join(os.path.abspath(self.root), ""))
            if os.path.isfile(path):
                return as_posix(os.path.relpath(path, self.root) if inside else path)
        return self.images.find(name, near, split)


class Finder:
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
        split = split_of_folder(folder_of(name)) or split or split_of_folder(folder_of(near))
        if split is not None and split in self._splits:  # never borrow another split's namesake
            candidates = [p for p in candidates if split_of_folder(folder_of(p)) in (split, None)]
        if len(candidates) <= 1:
            return candidates[0] if candidates else None
        ranked = sorted((_likeness(path, name, near, split), path) for path in candidates)
        if ranked[-1][0] == ranked[-2][0]:
            raise DatasetError(
                f"{near}: {name!r} may be {ranked[-2][1]} or {ranked[-1][1]}. "
                "Remove one, or pass the folder that holds the right one as the path."
            )
        return ranked[-1][1]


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
