"""Find the files that have the same bytes, while reading as little as possible."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import numpy as np

from lit_collate.io.dependencies import note_error, watch
from lit_collate.io.images import decode
from lit_collate.problems import DatasetError

_SAMPLE_BYTES = 256


def first_identical(paths: Sequence[str]) -> np.ndarray:
    """Give each file the position of the first one with the same bytes, which may be its own.

    Images of one colour are placeholders that show nothing, so each of them stands alone.
    """
    candidates = [list(range(len(paths)))]
    for key_of in (os.path.getsize, _middle_bytes, _digest):  # from the cheapest to the surest
        candidates = [alike for some in candidates for alike in _alike(some, paths, key_of)]
    first = np.arange(len(paths))
    for same in candidates:
        if shows_something(paths[same[0]]):
            first[same] = same[0]
    return first


def _alike(
    positions: list[int], paths: Sequence[str], key_of: Callable[[str], Hashable]
) -> list[list[int]]:
    """List the sets of two or more files that have the same key."""
    by_key = defaultdict(list)
    for position in positions:
        try:
            by_key[key_of(watch(paths[position]))].append(position)
        except OSError as error:  # a missing file is reported when its split is read
            note_error(error)
    return [alike for alike in by_key.values() if len(alike) > 1]


def _middle_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return file.read(_SAMPLE_BYTES)


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def shows_something(path: str) -> bool:
    with suppress(DatasetError):
        image = decode(path, target_size=(64, 64))[0]
        return bool((image != image[0, 0]).any())
    return False
