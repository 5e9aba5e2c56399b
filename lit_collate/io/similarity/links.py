"""Link the images that a model must not be trained on and then scored on."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from lit_collate.io.similarity.identical import first_identical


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
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        ones, others = self.pairs[self.relations <= loosest].T
        graph = coo_array((np.ones(len(ones), bool), (ones, others)), (self.count, self.count))
        return connected_components(graph, directed=False)[1]


def natural_key(name: str) -> list[str | int]:
    """Give a key that sorts ``frame2`` before ``frame10``."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def link_files(paths: Sequence[str]) -> Links:
    """Link image files by their content and names. A file that cannot be read has no content."""
    first = first_identical(paths)
    copies = np.flatnonzero(first != np.arange(len(paths)))
    pairs = np.column_stack([first[copies], copies])
    return Links(len(paths), pairs, np.full(len(pairs), Relation.IDENTICAL))


def link_images(images: Iterable[np.ndarray], names: Sequence[str]) -> Links:
    """Link images that are not files. Each is uint8 ``(H, W, 3)``, and its name may be empty."""
    seen: dict[int, int] = {}
    first = [seen.setdefault(hash(image.tobytes()), i) for i, image in enumerate(images)]
    pairs = np.array([(j, i) for i, j in enumerate(first) if i != j], np.intp).reshape(-1, 2)
    return Links(len(names), pairs, np.full(len(pairs), Relation.IDENTICAL))
