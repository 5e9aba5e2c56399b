"""Check that two formats in one folder hold the same annotations."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lit_collate.io.formats.base import Found
from lit_collate.io.formats.readings import labelled_size
from lit_collate.io.index.builder import TWO_READINGS, IndexBuilder
from lit_collate.io.locate.paths import stem_of
from lit_collate.problems import DatasetError, plural
from lit_collate.structures.classes import normalise_name

_COMPARED_IMAGES, _COMPARED_BOXES = 200, 200
_PLAIN_SHARE = 0.1
"""If more than this share of the boxes is in only one of two formats, they plainly disagree."""


class _Box(NamedTuple):
    name: str
    """Empty if the format has no name for its class."""
    corners: list[float]


class _Annotations:
    """What one format says of a folder, by the stem of each image."""

    def __init__(self, builder: IndexBuilder) -> None:
        self.builder = builder
        self.table, self.names = builder.box_rows(), list(builder.names)
        self.rows: dict[str, list[int]] = defaultdict(list)
        for row, image in enumerate(self.table[:, 0].astype(int).tolist()):
            if (path := builder.records[image].path) is not None:
                self.rows[stem_of(path)].append(row)

    def boxes(self, stem: str) -> list[_Box]:
        boxes, sizes = [], {}
        for image, number, *corners in self.table[self.rows.get(stem, []), :6].tolist():
            record, name = self.builder.records[int(image)], self.names[int(number)]
            if record.normalised:
                if image not in sizes:
                    sizes[image] = labelled_size(self.builder, record.path)
                corners = (np.tile(sizes[image][::-1], 2) * corners).tolist()
            has_name = not name.isdecimal() and name != "object"
            boxes.append(_Box(normalise_name(name).casefold() if has_name else "", corners))
        return boxes


def require_agreement(builder: IndexBuilder, chosen: Found, others: list[Found]) -> None:
    """Refuse a folder if another format has other boxes than ``builder`` has read of ``chosen``.

    The other may cover only some of the images.
    """
    ours, options = _Annotations(builder), replace(builder.options, classes=None, origin=None)
    for other, files in others:
        second = IndexBuilder(deepcopy(builder.file_index), options)
        try:
            other.read(second, files)
        except DatasetError:
            continue  # only one of the two can be read
        theirs = _Annotations(second)
        stems = sorted(theirs.rows)
        compared, lone = 0, list[tuple[str, _Box]]()
        for stem in stems[:: max(1, len(stems) // _COMPARED_IMAGES)]:
            one, two = ours.boxes(stem), theirs.boxes(stem)
            for boxes, twins in ((one, two), (two, one)):
                boxes = boxes[:_COMPARED_BOXES]
                compared += len(boxes)
                lone += [(stem, box) for box in boxes if not any(_agree(box, t) for t in twins)]
        if len(lone) > _PLAIN_SHARE * compared:
            stem, box = lone[0]
            raise TWO_READINGS.exception(
                f"{builder.file_index.root} holds two formats that disagree: {chosen[1][0]} and "
                f"{files[0]}. Of {plural(compared, 'box')} compared, {len(lone):,} are in only "
                f"one, such as {box.name or 'the box'} at {np.round(box.corners, 1).tolist()} in "
                f'{stem}. Pass format="{chosen[0].name}" or format="{other.name}".'
            )


def _agree(one: _Box, other: _Box) -> bool:
    """Whether two boxes have one class, and corners within 2 px and a tenth of their size."""
    x1, y1, x2, y2 = one.corners
    margins = (2 + abs(x2 - x1) / 10, 2 + abs(y2 - y1) / 10) * 2
    is_same_class = one.name == other.name or not one.name or not other.name
    return is_same_class and all(
        abs(a - b) <= margin for a, b, margin in zip(one.corners, other.corners, margins)
    )
