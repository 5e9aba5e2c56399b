"""Telling a folder name that has gone stale from one that means another image.

An image is found by its stem, since datasets are moved and their folders renamed. But
``video2/0002.jpg`` is not ``video1/0002.jpg``. Other annotations show which folders are current.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from lit_collate.io.locate.paths import ANNOTATION_FOLDERS, IMAGE_FOLDERS, folder_of
from lit_collate.io.splits import split_of_folder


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
    return tuple(name for name in names if name not in usual and not _is_plain_split(name))


def _is_plain_split(name: str) -> bool:
    return split_of_folder(name) is not None and not re.search(r"\d", name)


def find_misplaced(
    pairings: Iterable[Pairing], images: Iterable[str] = (), is_list: bool = False
) -> set[Pairing]:
    """Those whose image is another folder's namesake. Give one pairing per annotated image.

    A split's list names only a part of a folder, so its size says nothing of a renaming.
    """
    counts, sizes = Counter(pairings), Counter(map(folder_of, images))
    current = {name for one in counts for name in _stated(one) & set(own_folders(one.found))}
    existing = {name for folder in sizes for name in own_folders(folder)[-1:]}
    claims = Counter(one.found for one in counts)
    misplaced = set()
    for one, count in counts.items():
        is_whole = is_list or count >= max(2, sizes[one.found] / 2)
        is_renamed = is_whole and claims[one.found] == 1
        if _names_other_folder(one, current, existing) or (_is_sibling(one) and not is_renamed):
            misplaced.add(one)
    return misplaced


def has_other_name(pairing: Pairing) -> bool:
    """Whether the image lies in a folder that is called otherwise than the one that is named."""
    named, found = own_folders(pairing.named), own_folders(pairing.found)
    is_absolute = pairing.named.startswith("/") or pairing.named[1:2] == ":"
    is_unrelated = bool(named and found) and not is_absolute and set(named).isdisjoint(found)
    return is_unrelated or _is_sibling(pairing)


def _stated(pairing: Pairing) -> set[str]:
    return {*own_folders(pairing.near), *own_folders(pairing.named)}


def _differences(pairing: Pairing) -> tuple[set[str], set[str]]:
    """The folders that are named and not in the image's path, and the reverse."""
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


def _is_sibling(pairing: Pairing) -> bool:
    """As ``video1`` is of ``video2``, and ``train`` of ``val``."""
    lacking, others = (set(map(_without_numbers, names)) for names in _differences(pairing))
    splits = {split_of_folder(pairing.named), split_of_folder(pairing.found)} - {None}
    return bool(lacking & others) or (len(splits) == 2 and "trainval" not in splits)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)
