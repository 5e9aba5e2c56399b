"""Find from their names which images follow each other, as frames and tiles do."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from lit_collate.io.split_names import split_of_folder

Pair = tuple[int, int]

_COPY_ENDING = re.compile(
    r"""
        \.rf\.[^/]*$                                # cat_jpg.rf.<hash>, from Roboflow
        | (?<=\d)                                   # cat7_aug2, cat7_flip_rot15, cat7 - Copy
          ([-_. ]+(aug(mented)?|[hv]?flip(ped)?|rot(ated)?|copy)([-_ ]?\d+)?)+$
    """,
    re.IGNORECASE | re.VERBOSE,
)
_ONE_SOURCE = re.compile(
    r"""(
        [^a-z](mp4|mov|avi|mkv|webm)                # holiday_mp4-0012
        | [a-z0-9][-_. ]frame                       # holiday_frame_0012
        | \d[-_. ](tile|patch)                      # field7_tile3
        | (?<![a-z])(vid|video|clip|seq)[-_ ]?\d+   # video3_0012, video3/frame0012
          [-_./ ]+(frame|img)?
    )[-_./ ]*$""",
    re.IGNORECASE | re.VERBOSE,
)
_RANDOM_HEX = re.compile(r"(^|[-_./ ])[0-9a-f]+$", re.IGNORECASE)
_MIN_TILE_STRIDE = 32


class Series(NamedTuple):
    """Images whose names begin alike. Its parts differ in the next word or number, in order.

    ``a_0_0``, ``a_0_1``, ``a_1_0`` and ``a_1_1`` are a series of two parts, and so is each part.
    """

    parts: list[list[int]]
    is_numbered: bool
    is_one_source: bool
    """Whether the names alone show frames of one video, or tiles of one image."""

    def steps(self) -> Iterator[list[Pair]]:
        """For each two parts that follow each other, list some images that may overlap."""
        for one, other in pairwise(self.parts):
            yield list(dict.fromkeys([(one[-1], other[0]), *zip(one[:2], other[:2])]))


def natural_key(name: str) -> list[str | int]:
    """Give a key that sorts ``frame2`` before ``frame10``."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def short_names(paths: Sequence[str]) -> list[str]:
    """Drop the suffix, the folder that all paths share, and the folders that name a split."""
    folders = {folder: folder.split(os.sep) for folder in set(map(os.path.dirname, paths))}
    levels = zip(*(parts for folder, parts in folders.items() if folder))
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    kept = {
        folder: "".join(f"{part}/" for part in parts[shared:] if not split_of_folder(part))
        for folder, parts in folders.items()
    }
    return [kept[folder] + os.path.splitext(name)[0] for folder, name in map(os.path.split, paths)]


def named_copies(names: Sequence[str]) -> Iterator[Pair]:
    """Pair the images whose names make them copies of one source, and that source."""
    sources, copies = {}, defaultdict(list)
    for position, name in enumerate(names):
        if ending := _COPY_ENDING.search(name):
            copies[name[: ending.start()]].append(position)
        else:
            sources[name] = [position]
    for source, positions in copies.items():
        yield from pairwise(sources.get(source, []) + positions)


def find_series(names: Sequence[str]) -> Iterator[Series]:
    keys = [natural_key(_COPY_ENDING.sub("", name)) for name in names]
    waiting = [(0, sorted(range(len(keys)), key=keys.__getitem__))]
    while waiting:
        depth, members = waiting.pop()
        parts = defaultdict(list)
        for member in members:
            if depth < len(keys[member]):
                parts[keys[member][depth]].append(member)
        waiting += [(depth + 1, part) for part in parts.values() if len(part) > 1]
        if len(parts) > 1:
            numbers = [key for key in parts if isinstance(key, int)]
            start = "".join(map(str, keys[members[0]][:depth]))
            is_one_source = bool(numbers and _name_one_source(start, numbers))
            yield Series(list(parts.values()), bool(numbers), is_one_source)


def _name_one_source(start: str, numbers: list[int]) -> bool:
    """Whether the numbers that follow ``start`` count the frames or tiles of one source."""
    if _ONE_SOURCE.search(start):
        return True
    return _are_offsets(numbers) and not _RANDOM_HEX.search(start)


def _are_offsets(numbers: list[int]) -> bool:
    """Whether sorted numbers are the pixels at which tiles start. The last may be moved back."""
    regular = numbers[:-1] if len(numbers) > 2 else numbers
    return numbers[0] == 0 and math.gcd(*regular) >= _MIN_TILE_STRIDE
