"""Find the thumbnails that share a part, as tiles do, without comparing every pair.

Each light or dark spot is hashed by the pattern around it. Two thumbnails are worth a closer look
if they have several spots with the same hashes, all moved by the same shift.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from lit_collate.io.parallel import map_with_progress
from lit_collate.io.similarity.look_alikes import LookAlike
from lit_collate.io.similarity.thumbnails import SIDE, edges_of

_PATTERN = np.array(
    [at for at in product(range(-5, 6, 2), repeat=2) if at[0] ** 2 + at[1] ** 2 < 49]
)
"""The 32 places around a spot that give the bits of its hash."""
_MARGIN = 6
_MIN_CONTRAST = 1.0
_MANY_IMAGES = 20_000
"""Among more images than this, too many pairs share two spots by chance, so three are needed."""
_NEAR = (1, 2)
"""Only these neighbours with a hash are paired, since all frames of a camera may share it."""
_CHUNK = 32


def sharing_spots(thumbnails: np.ndarray, order: np.ndarray) -> Iterator[LookAlike]:
    """Yield the pairs that are worth a closer look: for each image in ``order``, the best first."""

    def find(start: int) -> np.ndarray:
        return _spots(edges_of(thumbnails[order[start : start + _CHUNK]]), start)

    if len(order) < 2:
        return
    starts = range(0, len(order), _CHUNK)
    spots = np.hstack(list(map_with_progress(find, starts, "Finding overlaps", "batch")))
    hashes, images, rows, columns = spots[:, np.argsort(spots[0], kind="stable")]
    votes, shape = [], (len(order), len(order), SIDE, SIDE)
    for step in _NEAR:
        ones = np.flatnonzero((hashes[step:] == hashes[:-step]) & (images[step:] != images[:-step]))
        shifts = [(at[ones] + SIDE - at[ones + step]) // 2 for at in (rows, columns)]
        vote = images[ones], images[ones + step], *shifts
        votes.append(np.ravel_multi_index(vote, shape))
    found, counts = np.unique(np.concatenate(votes), return_counts=True)
    is_enough = counts >= (3 if len(order) > _MANY_IMAGES else 2)
    ones, others, _, _ = np.unravel_index(found[is_enough], shape)
    best_first = np.lexsort((-counts[is_enough], ones))
    for one, other in dict.fromkeys(zip(ones[best_first].tolist(), others[best_first].tolist())):
        yield LookAlike(int(order[one]), int(order[other]), crop=0, orientation=0)


def _spots(edges: np.ndarray, first: int) -> np.ndarray:
    """Give the hash, image, row and column of each spot. The images are numbered from ``first``."""
    strength = abs(edges)
    tallest = np.maximum(np.maximum(strength[:, :-2], strength[:, 2:]), strength[:, 1:-1])
    tallest = np.maximum(np.maximum(tallest[..., :-2], tallest[..., 2:]), tallest[..., 1:-1])
    is_peak = strength[:, 1:-1, 1:-1] >= np.maximum(tallest, _MIN_CONTRAST)
    inside = slice(_MARGIN - 1, 1 - _MARGIN)
    images, rows, columns = is_peak[:, inside, inside].nonzero()
    rows, columns = rows + _MARGIN, columns + _MARGIN

    # Tiles seldom share a grid of pixels, so each spot is placed between them, by a parabola.
    def offset(down: int, right: int) -> np.ndarray:
        before, at, after = (
            strength[images, rows + i * down, columns + i * right] for i in (-1, 0, 1)
        )
        return (after - before) / (4 * at - 2 * before - 2 * after + 1e-3)

    (top, down), (left, right) = np.divmod(offset(1, 0), 1), np.divmod(offset(0, 1), 1)
    starts = (images * SIDE + rows + top.astype(int)) * SIDE + columns + left.astype(int)
    places, flat = starts + _PATTERN @ [[SIDE], [1]], edges.ravel()
    upper, lower = (
        flat[start:].take(places) * (1 - right) + flat[start + 1 :].take(places) * right
        for start in (0, SIDE)
    )
    hashes = 2 ** np.arange(len(_PATTERN)) @ (upper * (1 - down) + lower * down > 0)
    return np.stack([hashes, first + images, rows, columns]).astype(np.uint32)
