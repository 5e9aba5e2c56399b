"""One walk over a dataset's folder."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from lit_collate.core.errors import DatasetError
from lit_collate.data.path_resolver import PathResolver
from lit_collate.data.paths import IMAGE_SUFFIXES, as_posix, folder_of

_SYSTEM_FOLDERS = frozenset(
    ("__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir", "lost+found")
)
_NOT_PHOTOGRAPHS = frozenset(("segmentationclass", "segmentationobject"))


class FileIndex:
    """The files below a root by suffix, as relative paths. Hidden and system files are left out."""

    def __init__(self, root: str, within: Sequence[str] = ("",)) -> None:
        self.root = root
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        pending: list[tuple[str, tuple[str, ...]]] = [(folder, ()) for folder in within]
        while pending:
            folder, above = pending.pop()
            real = os.path.realpath(self.full_path(folder))
            if not any(f"{seen}{os.sep}".startswith(f"{real}{os.sep}") for seen in above):
                pending += [(below, (*above, real)) for below in self._list(folder)]

    def _list(self, folder: str) -> list[str]:
        """Note a folder's files, and return its subfolders."""
        prefix = f"{folder}/" if folder else ""
        folders = []
        try:
            with os.scandir(self.full_path(folder)) as entries:
                for entry in entries:
                    name = entry.name.lower()
                    if name.startswith((".", "~$")) or name in _SYSTEM_FOLDERS:
                        continue
                    try:
                        is_file = entry.is_file()
                    except OSError:  # a loop of links
                        is_file = False
                    if not is_file and os.path.isdir(entry):
                        if name not in _NOT_PHOTOGRAPHS:
                            folders.append(prefix + entry.name)
                    elif is_file or not os.path.exists(entry):  # a broken link is named when read
                        self._by_suffix[name.rpartition(".")[2]].append(prefix + entry.name)
        except OSError as error:
            raise DatasetError(
                f"{self.full_path(folder)} cannot be listed: {error.strerror}."
            ) from None
        return folders

    def full_path(self, path: str) -> str:
        return os.path.join(self.root, path)

    def with_suffix(self, *suffixes: str) -> list[str]:
        return sorted(path for suffix in suffixes for path in self._by_suffix.get(suffix, ()))

    @cached_property
    def images(self) -> PathResolver:
        return PathResolver(self.with_suffix(*IMAGE_SUFFIXES))

    def find_image(self, name: str, near: str, split: str | None = None) -> str | None:
        """The image that the file ``near`` calls ``name``, also by a path that leaves the root."""
        name = as_posix(name)
        if name.startswith(("/", "../")) or name[1:3] == ":/":
            path = os.path.abspath(os.path.join(self.full_path(folder_of(near)), name))
            inside = path.startswith(os.path.join(os.path.abspath(self.root), ""))
            if os.path.isfile(path):
                return as_posix(os.path.relpath(path, self.root) if inside else path)
        return self.images.find(name, near, split)
