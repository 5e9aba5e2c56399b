"""List the files of a dataset's folder, in one walk."""

import bisect
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import cached_property

from lit_collate.io.dependencies import watch
from lit_collate.io.images import are_same_image
from lit_collate.io.locate.path_resolver import AmbiguousNameError, PathResolver
from lit_collate.io.locate.paths import IMAGE_SUFFIXES, as_posix, folder_of, join_path
from lit_collate.io.output import RUN_FILE
from lit_collate.io.split_names import split_of_folder
from lit_collate.io.text import peek
from lit_collate.problems import Code, DatasetError

_SYSTEM_FOLDERS = frozenset(
    ("__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir", "lost+found")
)
_MASK_FOLDERS = frozenset(("segmentationclass", "segmentationobject"))
_MODEL_OUTPUT = re.compile(
    r"(.*/)?(runs/(detect|segment|pose|obb|classify|(train|val)/exp\d*)|predict\d*/labels)",
    re.IGNORECASE,
)

UNREADABLE_DATASET = Code(
    "unreadable-dataset",
    "error",
    meaning="The path cannot be read as a dataset at all.",
    fix="Pass the folder that holds the images and their annotations, in a supported format.",
    raises=DatasetError,
)


class FileIndex:
    """The files below a root, as relative paths. Hidden and system files are left out.

    So are the folders that ``lit-collate train`` wrote.

    Attributes:
        left_out: the skipped folders that the user should hear of, each with the reason.
        links: each link to a folder that was walked under another name, and that name.
        copies: the images that `find_image` found a second time, under another suffix.
    """

    def __init__(self, root: str, within: Sequence[str] = ("",), images: str | None = None) -> None:
        """Walk the folders ``within`` the root. If ``images`` is given, no other images count."""
        self.root = root
        self.left_out: dict[str, str] = {}
        self.links: dict[str, str] = {}
        self.copies: set[str] = set()
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        self._walked: dict[str, str] = {}
        """The relative path of each folder, by its real one."""
        self.image_folder: str | None = None
        self._known_as: dict[str, str] = {}
        self.full_path("")  # paths that leave the root start from where it really is
        self._walk(within)
        if named := self._links_that_name_splits():
            self._known_as = {os.path.realpath(self.full_path(link)): link for link in named}
            for found in (self._by_suffix, self._walked, self.links, self.left_out):
                found.clear()
            self._walk(within)
        if images is not None:
            self.image_folder = self.include(images)

    def _links_that_name_splits(self) -> list[str]:
        """Find links like ``images/train -> ../pool/day``, whose target names no split itself."""
        with_role = {link: target for link, target in self.links.items() if split_of_folder(link)}
        counts = Counter(with_role.values())
        return [k for k, to in with_role.items() if counts[to] == 1 and not split_of_folder(to)]

    def through_links(self, name: str) -> str:
        """Translate a path through a link into the path under which the file was walked."""
        folder, _, file = name.rpartition("/")
        return f"{self.links[folder]}/{file}" if folder in self.links else name

    def has_image_folder(self, name: str) -> bool:
        return name.lower() in self.images.folder_names

    def include(self, folder: str) -> str:
        """Walk a folder that may lie outside the root, and return its relative path."""
        real = os.path.realpath(watch(folder))
        if real not in self._walked:
            self._walk([self._relative(real)])
            for name in ("images", "_by_lower_case"):
                vars(self).pop(name, None)
        return self._walked.get(real, self._relative(real))

    def include_file(self, path: str) -> str:
        folder, name = os.path.split(path)
        real = os.path.realpath(watch(folder))
        return f"{self._walked.get(real, self._relative(real))}/{name}".lstrip("/")

    def _relative(self, real: str) -> str:
        root = os.path.realpath(self.root)
        if os.path.splitdrive(real)[0] != os.path.splitdrive(root)[0]:
            return as_posix(real)
        return "" if real == root else as_posix(os.path.relpath(real, root))

    def _walk(self, tops: Sequence[str]) -> None:
        """Walk each folder once. Links come last, so that a folder is known by its own name."""
        pending, above = deque(tops), os.path.join(os.path.realpath(self.root), "")
        while pending:
            folder = pending.popleft()
            real = os.path.realpath(self.full_path(folder))
            leads_up = folder not in tops and above.startswith(os.path.join(real, ""))
            if self._known_as.get(real, folder) != folder:
                self.links[folder] = self._known_as[real]
            elif real in self._walked or leads_up:
                if not leads_up and os.path.islink(self.full_path(folder)):
                    self._note_link(folder, self._walked[real])
            elif folder not in tops and _MODEL_OUTPUT.fullmatch(folder):
                self.left_out[folder] = "which holds a model's output"
            elif folder in tops or not os.path.exists(watch(os.path.join(real, RUN_FILE))):
                self._walked[real] = folder
                folders, links = self._list(folder)
                pending.extendleft(folders)
                pending.extend(sorted(links))

    def _note_link(self, link: str, target: str) -> None:
        if not f"{link}/".startswith(f"{target}/"):  # a link to a folder above it adds nothing
            self.links[link] = target
            self.left_out[link] = f"a link to {target}, which is read once"

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        """Note a folder's files, and return its subfolders and its links to folders."""
        prefix = f"{folder}/" if folder else ""
        folders, links = list[str](), list[str]()
        try:
            with os.scandir(self.full_path(folder)) as entries:
                for entry in entries:
                    name = entry.name.lower()
                    if name.startswith((".", "~$")) or name in _SYSTEM_FOLDERS:
                        continue
                    if entry.is_symlink():  # the folder does not change with the link's target
                        watch(entry.path)
                    try:
                        is_file = entry.is_file()
                    except OSError:  # a loop of links
                        is_file = False
                    if not is_file and os.path.isdir(entry):
                        if name not in _MASK_FOLDERS:
                            (links if entry.is_symlink() else folders).append(prefix + entry.name)
                    elif is_file or not os.path.exists(entry):  # a broken link is named when read
                        self._by_suffix[name.rpartition(".")[2]].append(prefix + entry.name)
        except OSError as error:
            raise UNREADABLE_DATASET.exception(
                f"{self.full_path(folder)} cannot be listed: {error.strerror}."
            ) from None
        return folders, links

    def full_path(self, path: str) -> str:
        """Give the path to open. A cached index then depends on that file or folder."""
        return watch(join_path(self.root, path))

    def peek(self, file: str) -> str:
        return peek(self.full_path(file))

    def with_suffix(self, *suffixes: str) -> list[str]:
        return sorted(path for suffix in suffixes for path in self._by_suffix.get(suffix, ()))

    def numbered_files(self) -> list[str]:
        """List the files whose whole name is a number."""
        paths = self.with_suffix(*filter(str.isdecimal, self._by_suffix))
        return [path for path in paths if path.rpartition("/")[2].isdecimal()]

    @cached_property
    def images(self) -> PathResolver:
        paths = self.with_suffix(*IMAGE_SUFFIXES)
        return PathResolver(
            paths if self.image_folder is None else _below(paths, self.image_folder)
        )

    def required_images(self) -> list[str]:
        """List the images of a folder to predict on, which must have some."""
        if not self.images.paths:
            suffixes = ", ".join(sorted(IMAGE_SUFFIXES))
            raise UNREADABLE_DATASET.exception(f"{self.root} holds no images ({suffixes}).")
        return self.images.paths

    def images_below(self, folder: str) -> list[str]:
        """List the images below a folder, also those that its links lead to."""
        linked = (target for link, target in self.links.items() if link.startswith(f"{folder}/"))
        found = (path for top in (folder, *linked) for path in _below(self.images.paths, top))
        return list(dict.fromkeys(found))

    def existing(self, path: str) -> str | None:
        """Find a folder or a list file below the root, ignoring the letter case of its path."""
        if os.path.exists(watch(path)):
            return path
        found = self._by_lower_case.get(as_posix(path).lower())
        return None if found is None else self.full_path(found)

    @cached_property
    def _by_lower_case(self) -> dict[str, str]:
        paths = (*self._walked.values(), *self._by_suffix.get("txt", ()))
        return {as_posix(self.full_path(path)).lower(): path for path in paths}

    def find_image(self, name: str, near: str, split: str | None = None) -> str | None:
        """Find the image that the file ``near`` calls ``name``. It may lie outside the root."""
        name = self.through_links(as_posix(name))
        leaves_root = name.startswith(("/", "../")) or name[1:3] == ":/"
        if leaves_root and self.image_folder is None:
            path = os.path.abspath(os.path.join(self.full_path(folder_of(near)), name))
            if os.path.isfile(watch(path)):
                is_walked = os.path.realpath(watch(os.path.dirname(path))) in self._walked
                return self.include_file(path) if is_walked else as_posix(path)
        try:
            return self.images.find(name, near, split)
        except AmbiguousNameError as error:
            first, second = error.paths
            is_beside = folder_of(first) == folder_of(second)
            if not is_beside or not are_same_image(*map(self.full_path, error.paths)):
                raise
            self.copies.add(first)
            return second


def _below(paths: list[str], folder: str) -> list[str]:
    """Select those of the sorted ``paths`` that lie in a folder or in its subfolders."""
    if not folder:
        return [path for path in paths if not path.startswith("../")]
    return paths[bisect.bisect(paths, f"{folder}/") : bisect.bisect(paths, f"{folder}0")]
