"""Find the thumbnails that look alike as a whole, without comparing every pair.

Each thumbnail is described by its lowest frequencies, in every orientation and under some crops.
Descriptions that point the same way are likely to share one of several hashes (SimHash).
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from lit_collate.io.parallel import map_with_progress
from lit_collate.io.similarity.thumbnails import SIDE, Span, stretching

_WHOLE: Span = (0.0, 1.0)
_NINE_TENTHS = [(start, start + 0.9) for start in (0.0, 0.025, 0.05, 0.075, 0.1)]
_CROPS = (
    *product([_WHOLE, *_NINE_TENTHS[::2]], repeat=2),
    *product(_NINE_TENTHS[1::2], repeat=2),
    *((span, span) for span in [(0.025, 0.975), (0.1, 0.9)]),
    *product([(0.0, 0.95), (0.05, 1.0)], repeat=2),
)
_ORIENTATIONS = 8
_FREQUENCIES = 8
_HASHES = 20
_BITS = 23
_MIN_COSINE = 0.75
_NEAR = np.arange(-3, 3)
"""Only these neighbours in a table are looked at, since all frames of a camera may share a hash."""
_LOW_HALF = 2**32 - 1
_CHUNK = 128


class LookAlike(NamedTuple):
    """A crop of one thumbnail, and an orientation of another, that look alike."""

    one: int
    other: int
    crop: int
    orientation: int

    def aligned(self, thumbnails: np.ndarray) -> np.ndarray:
        """Give the two thumbnails, cropped and oriented."""
        rows, columns = map(stretching, _CROPS[self.crop])
        cropped = rows @ thumbnails[self.one] @ columns.T
        other = thumbnails[self.other]
        other = other[::-1] if self.orientation & 1 else other
        other = other[:, ::-1] if self.orientation & 2 else other
        return np.stack([cropped, other.T if self.orientation & 4 else other])


def look_alikes(thumbnails: np.ndarray, order: np.ndarray) -> Iterator[LookAlike]:
    """Yield the pairs that are worth a closer look: for each image in ``order``, the best first."""
    starts = range(0, len(order), _CHUNK)
    oriented: np.ndarray = np.zeros((len(order), _ORIENTATIONS, _FREQUENCIES**2), np.float32)
    for chunk in (slice(start, start + _CHUNK) for start in starts):
        oriented[chunk] = _describe_orientations(thumbnails[order[chunk]])
    oriented = oriented.reshape(-1, _FREQUENCIES**2)
    table = _HashTable(oriented)

    def search(start: int) -> np.ndarray:
        cropped = _describe_crops(thumbnails[order[start : start + _CHUNK]])
        own, entries = table.find(cropped, start)
        cosines = np.zeros((len(own), len(_CROPS)), np.float32)
        for i, (first, last) in enumerate(pairwise(own.searchsorted(range(len(cropped) + 1)))):
            cosines[first:last] = oriented[entries[first:last]] @ cropped[i].T
        likeness, (others, orientations) = cosines.max(axis=1), divmod(entries, _ORIENTATIONS)
        found = [order[start + own], order[others], cosines.argmax(axis=1), orientations]
        best_first = np.lexsort((-likeness, own))
        return np.column_stack(found)[best_first[likeness[best_first] >= _MIN_COSINE]]

    for found in map_with_progress(search, starts, "Finding copies", "batch"):
        yield from map(LookAlike._make, found.tolist())


@cache
def _transform(span: Span) -> np.ndarray:
    """Give the matrix that stretches a span, and takes the lowest terms of its cosine transform."""
    angles = np.outer(np.arange(_FREQUENCIES), np.arange(SIDE) + 0.5) * np.pi / SIDE
    return (2 * np.cos(angles) @ stretching(span)).astype(np.float32)


def _frequencies(thumbnails: np.ndarray, rows: Span, columns: Span) -> np.ndarray:
    return _transform(rows) @ thumbnails @ _transform(columns).T


def _describe_crops(thumbnails: np.ndarray) -> np.ndarray:
    values = thumbnails.astype(np.float32)
    return _describe(np.stack([_frequencies(values, *crop) for crop in _CROPS], axis=1))


def _describe_orientations(thumbnails: np.ndarray) -> np.ndarray:
    plain = _frequencies(thumbnails.astype(np.float32), _WHOLE, _WHOLE)
    signs = np.resize(
        np.array([1, -1], np.float32), _FREQUENCIES
    )  # a flip negates the odd frequencies
    flips = [plain, plain * signs[:, None], plain * signs, plain * signs[:, None] * signs]
    return _describe(np.stack([*flips, *(one.swapaxes(1, 2) for one in flips)], axis=1))


def _describe(frequencies: np.ndarray) -> np.ndarray:
    """Give unit vectors in which no frequency dominates, as the lowest do in most images."""
    weights = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES), np.float32))
    values = (frequencies * weights).reshape(len(frequencies), -1, _FREQUENCIES**2)
    values = np.sign(values) * np.sqrt(abs(values))
    return values / (np.linalg.norm(values, axis=2, keepdims=True) + 1e-6)


class _HashTable:
    """The descriptions of all orientations of all images, sorted by each of their hashes."""

    def __init__(self, oriented: np.ndarray) -> None:
        shape = (_HASHES, _FREQUENCIES**2, _BITS)
        # This generator gives the same numbers in every version of NumPy.
        self._planes = np.random.RandomState(0).standard_normal(shape).astype(np.float32)
        entries = np.arange(len(oriented))
        self._keys = [np.sort(_hash(oriented, one) << 32 | entries) for one in self._planes]

    def find(self, cropped: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
        """Pair the images from ``first`` on with other images' entries that share a hash.

        Of the entries with one hash, an image gets those that are nearest to its own.
        """
        own = np.arange(len(cropped)).repeat(len(_CROPS))
        descriptions, pairs = cropped.reshape(len(own), -1), []
        for planes, keys in zip(self._planes, self._keys):
            hashes = _hash(descriptions, planes)
            asked = np.sort(hashes << 32 | (first + own) * _ORIENTATIONS)  # sorted is faster
            near = keys.take(keys.searchsorted(asked)[:, None] + _NEAR, mode="clip")
            hits = near >> 32 == asked[:, None] >> 32
            askers = (asked[hits.nonzero()[0]] & _LOW_HALF) // _ORIENTATIONS - first
            pairs.append(askers << 32 | near[hits] & _LOW_HALF)
        found = np.unique(np.concatenate(pairs))
        own, entries = found >> 32, found & _LOW_HALF
        is_other = first + own != entries // _ORIENTATIONS
        return own[is_other], entries[is_other]


def _hash(descriptions: np.ndarray, planes: np.ndarray) -> np.ndarray:
    bits = (descriptions @ planes > 0).astype(np.float32)
    return (bits @ np.exp2(np.arange(_BITS, dtype=np.float32))).astype(np.int64)
