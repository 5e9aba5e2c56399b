"""Find related images in two splits, and copies within one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lit_collate.io.index.findings import Finding, Findings
from lit_collate.io.index.index import Index
from lit_collate.io.locate.paths import name_of
from lit_collate.io.similarity.links import Links, Relation, link_files
from lit_collate.io.splits import NO_ROWS
from lit_collate.viz.illustrations import MAX_ILLUSTRATIONS, Illustration, ShownImage

SPLIT_LEAKS = Finding.with_own_code(
    "split-leak",
    "Held-out images that are the same as, or related to, an image of another split",
    "Scores on them are too high, unless the other image is left out of training. Keep related "
    'images in one split, as an automatic split does with `group_by="auto"`.',
    shown=0,
)
DUPLICATE_IMAGES = Finding.with_own_code(
    "duplicate-image",
    "Images that repeat another image of their split",
    "Remove the copies that you did not make on purpose. Neighbouring frames or slices may stay.",
    shown=0,
)

_WORDS = {
    Relation.IDENTICAL: "is identical to",
    Relation.COPY: "is a near-duplicate of",
    Relation.OVERLAP: "shows the same scene as",
    Relation.SERIES: "is of the same video or series as",
}
_LEFT_OUT = "left out of training"
_RANKS = {"train": 0, "trainval": 0, "val": 2, "test": 3}
"""Of two related images, the one whose split ranks higher is counted. Other splits have 1."""


class _Placed(NamedTuple):
    row: int
    split: str


class _Pair(NamedTuple):
    image: _Placed
    relation: Relation
    partner: _Placed


def note_related(
    index: Index, rows: np.ndarray, findings: Findings
) -> dict[Finding, list[Illustration]]:
    """Note the leaks and the duplicates among some rows, and give the first pairs' images."""
    homes = _homes(index)
    images = [_Placed(row, homes[row]) for row in rows.tolist() if row in homes]
    links = link_files([index.path(image.row) for image in images])
    pairs_of = {
        SPLIT_LEAKS: _leaks(index, images, links),
        DUPLICATE_IMAGES: _duplicates(index, images, links),
    }
    shown = {}
    for finding, pairs in pairs_of.items():
        pairs.sort(key=lambda pair: pair.relation)
        texts = (_describe(index, pair) for pair in pairs)
        findings.add_many(finding, [pair.image.row for pair in pairs], texts)
        shown[finding] = [_side_by_side(index, pair) for pair in pairs[:MAX_ILLUSTRATIONS]]
    return shown


def _homes(index: Index) -> dict[int, str]:
    """Give each row one split. Further lists, such as the folds of one dataset, may repeat rows."""
    homes: dict[int, str] = {}
    for name in ("train", "test", "val", *sorted(set(index.splits) - {"trainval"}), "trainval"):
        homes = dict.fromkeys(index.splits.get(name, NO_ROWS).tolist(), name) | homes
    # The twin of a validation image is left out of train, and may still be in trainval.
    left_out = {one.row for one in index.left_out}
    return {row: name for row, name in homes.items() if name != "trainval" or row not in left_out}


def _leaks(index: Index, images: list[_Placed], links: Links) -> list[_Pair]:
    ranks = np.array([_RANKS.get(image.split, 1) for image in images], np.intp)
    leaks: dict[int, _Pair] = {}
    for relation in Relation:
        for one, other in _partners(links, relation, np.zeros_like(ranks), ranks):
            leaks.setdefault(images[one].row, _Pair(images[one], relation, images[other]))
    if index.has_automatic_val and index.groups is None:  # it has cut only where it had to
        for row in index.automatic_split[0].tolist():
            leaks.pop(row, None)
    twins = {one.twin: _Placed(one.row, _LEFT_OUT) for one in index.left_out}
    in_both = np.intersect1d(index.splits.get("val", NO_ROWS), index.splits.get("test", NO_ROWS))
    twins |= {row: _Placed(row, "val") for row in in_both.tolist()}
    for image in images:
        if image.row in twins:
            leaks.setdefault(image.row, _Pair(image, Relation.IDENTICAL, twins[image.row]))
    return list(leaks.values())


def _duplicates(index: Index, images: list[_Placed], links: Links) -> list[_Pair]:
    parts = np.unique([image.split for image in images], return_inverse=True)[1]
    augmented = ("train", "val") if index.has_automatic_val else ("train",)
    sources: set[str] = set()
    is_counted = np.ones(len(images), bool)
    for position, image in enumerate(images):  # one of Roboflow's augmented copies stands for all
        source, is_roboflow, _ = name_of(index.paths.text(image.row)).partition(".rf.")
        if is_roboflow and image.split in augmented:
            is_counted[position] = source not in sources
            sources.add(source)
    duplicates: dict[int, _Pair] = {}
    for relation in (Relation.IDENTICAL, Relation.COPY):
        for one, other in _partners(links, relation, parts, np.arange(len(images))):
            if is_counted[one]:
                duplicates.setdefault(one, _Pair(images[one], relation, images[other]))
    return list(duplicates.values())


def _partners(
    links: Links, loosest: Relation, parts: np.ndarray, ranks: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Pair each image with one of a lower rank in its group and its part, if there is one.

    A group is a chain of links, so a direct link is the better example.
    """
    ones, others = links.pairs[links.relations <= loosest].T
    ones, others = np.concatenate([ones, others]), np.concatenate([others, ones])
    is_usable = (parts[ones] == parts[others]) & (ranks[others] < ranks[ones])
    direct = dict(zip(ones[is_usable].tolist(), others[is_usable].tolist()))
    keys = list(zip(links.groups(loosest).tolist(), parts.tolist()))
    lowest: dict[tuple[int, int], int] = {}
    for position in np.argsort(ranks, kind="stable").tolist():
        other = lowest.setdefault(keys[position], position)
        if ranks[other] < ranks[position]:
            yield position, direct.get(position, other)


def _describe(index: Index, pair: _Pair) -> str:
    image, partner = (f"{index.path(row)} ({split})" for row, split in (pair.image, pair.partner))
    return f"{image} {_WORDS[pair.relation]} {partner}"


def _side_by_side(index: Index, pair: _Pair) -> Illustration:
    images = [ShownImage.of_row(index, row, split=name) for row, name in (pair.image, pair.partner)]
    return Illustration(_describe(index, pair), images)
