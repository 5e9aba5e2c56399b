"""Link the images that a model must not be trained on and then scored on."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, compress, groupby, pairwise

import numpy as np

from lit_collate.io.cache_folder import cached_array
from lit_collate.io.dependencies import files_key
from lit_collate.io.parallel import map_with_progress
from lit_collate.io.similarity.disjoint_sets import DisjointSets, connected_components
from lit_collate.io.similarity.identical import first_identical
from lit_collate.io.similarity.look_alikes import LookAlike, look_alikes
from lit_collate.io.similarity.series import (
    Pair,
    Series,
    find_series,
    named_copies,
    natural_key,
    short_names,
)
from lit_collate.io.similarity.shared_spots import sharing_spots
from lit_collate.io.similarity.thumbnails import (
    SIDE,
    Match,
    are_equal,
    have_same_tones,
    match,
    read_thumbnail,
    thumbnail,
)

_VERSION = 4
"""Of the rules that link images. A new one outdates the cached links."""
_BATCH = 32
_MAX_FAILURES = 4
"""For one image. It bounds the work where thousands look alike and are not, as portraits do."""
_MIN_TILES = 5
"""Images that share only a part, and whose names say nothing, are linked in sets of this size."""


class Relation(IntEnum):
    """How two images are related, from the closest to the loosest."""

    IDENTICAL = 0
    """Their files have the same bytes."""
    COPY = 1
    """One image that was resized, compressed, flipped, recoloured or augmented."""
    OVERLAP = 2
    """They show the same scene, as tiles, bursts and the views of a fixed camera do."""
    SERIES = 3
    """Their names make them frames of one video, or tiles of one image."""


@dataclass(frozen=True)
class Links:
    """Pairs of related images. They are enough to connect each group, and are not all its pairs."""

    count: int
    pairs: np.ndarray
    """``(N, 2)`` positions of images."""
    relations: np.ndarray
    """The `Relation` of each pair."""

    def groups(self, loosest: Relation = Relation.SERIES) -> np.ndarray:
        """Number each image's group. A chain of links up to ``loosest`` connects a group."""
        return connected_components(self.count, self.pairs[self.relations <= loosest])


Link = tuple[int, int, Relation]


def link_files(paths: Sequence[str]) -> Links:
    """Link image files by their content and names. A file that cannot be read has no content."""
    rows = cached_array(f"{_VERSION}-{files_key(paths)}.links", lambda: _link_files(paths))
    return Links(len(paths), rows[:, :2], rows[:, 2])


def link_images(images: Iterable[np.ndarray], names: Sequence[str]) -> Links:
    """Link images that are not files. Each is uint8 ``(H, W, 3)``, and its name may be empty."""
    thumbnails, first = np.zeros((len(names), SIDE, SIDE), np.uint8), np.arange(len(names))
    seen: dict[bytes, int] = {}
    for i, image in enumerate(images):
        thumbnails[i] = thumbnail(image)
        if (image != image[0, 0]).any():
            first[i] = seen.setdefault(hashlib.sha256(image.tobytes()).digest(), i)
    rows = _link(thumbnails, [name or str(i) for i, name in enumerate(names)], first)
    return Links(len(names), rows[:, :2], rows[:, 2])


def _link_files(paths: Sequence[str]) -> np.ndarray:
    thumbnails = np.zeros((len(paths), SIDE, SIDE), np.uint8)
    for i, small in enumerate(map_with_progress(read_thumbnail, paths, "Grouping images")):
        thumbnails[i] = small
    return _link(thumbnails, paths, first_identical(paths))


def _link(thumbnails: np.ndarray, paths: Sequence[str], first: np.ndarray) -> np.ndarray:
    """Give one row for each link. ``first`` has each image's first identical one."""
    names = short_names(paths)
    # Images are compared in the order of their names, so the order of a listing changes nothing.
    order = np.array(sorted(range(len(names)), key=lambda i: natural_key(names[i])), np.intp)
    links = [(int(one), other, Relation.IDENTICAL) for other, one in enumerate(first)]
    links += [(*pair, Relation.COPY) for pair in named_copies(names)]
    links += _link_series(thumbnails, list(find_series(names)))
    links += _link_by_content(thumbnails, order, links)
    rows = np.array([(*sorted(pair), how) for *pair, how in links], np.int64).reshape(-1, 3)
    rows = np.unique(rows[rows[:, 0] != rows[:, 1]], axis=0)
    return rows[np.unique(rows[:, :2], axis=0, return_index=True)[1]]  # a pair's closest relation


def _link_series(thumbnails: np.ndarray, all_series: list[Series]) -> Iterator[Link]:
    """Link the neighbours by name that overlap, and the rest of a video or of a tiled image."""
    pairs = [pair for series in all_series for step in series.steps() for pair in step]
    overlapping = set(compress(pairs, _overlap(thumbnails, pairs)))
    yield from ((*pair, Relation.OVERLAP) for pair in overlapping)
    for series in all_series:
        breaks = [step[0] for step in series.steps() if overlapping.isdisjoint(step)]
        if series.is_one_source:
            yield from ((*pair, Relation.SERIES) for pair in pairwise(chain(*series.parts)))
        elif series.is_numbered and len(breaks) < len(series.parts) / 2:
            # Most frames overlap. Where two do not, the camera moved fast or a new scene began.
            for one, other in breaks:
                if have_same_tones(thumbnails[one], thumbnails[other]):
                    yield one, other, Relation.SERIES


def _overlap(thumbnails: np.ndarray, pairs: list[Pair]) -> Iterator[bool]:
    def compare(start: int) -> list[Match]:
        return match(thumbnails, pairs[start : start + _BATCH])

    starts = range(0, len(pairs), _BATCH)
    for matches in map_with_progress(compare, starts, "Comparing frames", "batch"):
        yield from (found.is_same_scene for found in matches)


def _link_by_content(thumbnails: np.ndarray, order: np.ndarray, known: list[Link]) -> list[Link]:
    """Link the images that prove to match, wherever they are in the list."""
    groups = DisjointSets(len(order))
    for one, other, relation in known:
        if relation <= Relation.OVERLAP:
            groups.merge(one, other)
    links = list(_confirm(look_alikes(thumbnails, order), thumbnails, groups))
    apart = (p for p in sharing_spots(thumbnails, order) if not groups.connected(p.one, p.other))
    partial = list(_confirm(apart, thumbnails, groups))
    return links + [link for link in partial if groups.size(link[0]) >= _MIN_TILES]


def _confirm(
    pairs: Iterable[LookAlike], thumbnails: np.ndarray, groups: DisjointSets
) -> Iterator[Link]:
    """Compare each image with its best candidate, and with those that would join two groups."""
    for _, candidates in groupby(pairs, lambda pair: pair.one):
        failures = 0
        for rank, pair in enumerate(candidates):
            if failures == _MAX_FAILURES or (rank and groups.connected(pair.one, pair.other)):
                continue
            if (relation := _relation_of(pair, thumbnails)) is None:
                failures += 1
            else:
                groups.merge(pair.one, pair.other)
                yield pair.one, pair.other, relation


def _relation_of(pair: LookAlike, thumbnails: np.ndarray) -> Relation | None:
    aligned = pair.aligned(thumbnails)
    (found,) = match(aligned, [(0, 1)])
    if found.is_same_scene:
        return Relation.COPY if found.is_copy else Relation.OVERLAP
    return Relation.COPY if are_equal(thumbnails[pair.one], aligned[1]) else None
