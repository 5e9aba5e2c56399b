"""Telling a folder name that has gone stale from one that means another image.

An image is found by its stem, since datasets are moved and their folders renamed. But
``video2/0002.jpg`` is not ``video1/0002.jpg``. Other annotations show which folders are current.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from lit_collate.data.paths import ANNOTATION_FOLDERS, IMAGE_FOLDERS
from lit_collate.data.splits import split_of_folder


class Pairing(NamedTuple):
    near: str
    """The folder of the annotation file."""
    named: str
    """The folder that it gives with the image's name."""
    found: str
    """The folder of the image that has this stem."""


@lru_cache(maxsize=2**16)
def own_folders(folder: str) -> tuple[str, ...]:
    """A path without the names that any dataset has: those of splits, images and annotations."""
    usual = IMAGE_FOLDERS | ANNOTATION_FOLDERS | {"", ".", ".."}
    names = (name.strip() for name in folder.lower().split("/"))
    return tuple(name for name in names if name not in usual and not split_of_folder(name))


def find_misplaced(pairings: Iterable[Pairing], image_folders: Iterable[str] = ()) -> set[Pairing]:
    """Those whose image is another folder's namesake."""
    distinct = set(pairings)
    current = {name for one in distinct for name in _stated(one) & set(own_folders(one.found))}
    existing = {name for folder in image_folders for name in own_folders(folder)[-1:]}
    return {one for one in distinct if _is_misplaced(one, current, existing)}


def has_other_name(pairing: Pairing) -> bool:
    """Whether a relative folder is named, and the image lies in one that is called otherwise."""
    named, found = own_folders(pairing.named), own_folders(pairing.found)
    is_absolute = pairing.named.startswith("/") or pairing.named[1:2] == ":"
    return bool(named and found) and not is_absolute and set(named).isdisjoint(found)


def _stated(pairing: Pairing) -> set[str]:
    return {*own_folders(pairing.near), *own_folders(pairing.named)}


def _is_misplaced(pairing: Pairing, current: set[str], existing: set[str]) -> bool:
    named, found = own_folders(pairing.named), own_folders(pairing.found)
    if found and named[-len(found) :] == found:
        return False
    stated = _stated(pairing)
    # Where the name has folders of its own, the annotation file may lie anywhere.
    lacking = (set(named) or stated) - set(found)
    others = set(found) - stated
    if lacking & current or (others and set(named[-1:]) & lacking & existing):
        return True
    if {_without_numbers(name) for name in lacking} & set(map(_without_numbers, others)):
        return True
    mirrors_images = not ANNOTATION_FOLDERS.isdisjoint(pairing.near.lower().split("/")[:-1])
    return bool(lacking and others & current and (named or mirrors_images))


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)
