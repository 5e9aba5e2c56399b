"""Take relative paths apart, and know the usual names of images and their folders."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

IMAGE_SUFFIXES = frozenset(
    ("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "tif", "tiff", "webp", "gif", "ppm", "pgm", "avif")
)
_SUFFIXES = IMAGE_SUFFIXES | {"xml", "txt", "json"}
IMAGE_FOLDERS = frozenset(("images", "image", "imgs", "img", "jpegimages", "pngimages"))
ANNOTATION_FOLDERS = frozenset(
    ("annotations", "annotation", "anns", "labels", "label", "xml", "xmls")
)


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def stem_of(path: str) -> str:
    """The file's name without a known suffix. An id such as ``frame.01`` keeps its dot."""
    name = path.rpartition("/")[2]
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and suffix.lower() in _SUFFIXES else name


def as_posix(name: str) -> str:
    return name.strip().replace("\\", "/")


def join_path(root: str, path: str) -> str:
    """Join paths. One that starts with ``..`` is resolved from the root's real location."""
    if path.startswith(".."):
        return os.path.normpath(os.path.join(os.path.realpath(root), path))
    return os.path.join(root, path)


def distinct_ids(paths: Sequence[str]) -> list[str]:
    """Make an id for each file: its stem, with as many folders as are needed to be unique."""
    paths = [as_posix(path) for path in paths]
    stems = Counter(stem_of(path) for path in set(paths))
    shared = [path for path in set(paths) if stems[stem_of(path)] > 1]
    folders = zip(*(path.split("/")[:-1] for path in shared))
    start = sum(len(names[0]) + 1 for names in takewhile(lambda n: len(set(n)) == 1, folders))
    without_suffix = Counter(path.rpartition(".")[0] for path in shared)

    def image_id(path: str) -> str:
        if stems[stem_of(path)] == 1:
            return stem_of(path)
        bare = path.rpartition(".")[0]
        return (bare if without_suffix[bare] == 1 else path)[start:]

    return [image_id(path) for path in paths]
