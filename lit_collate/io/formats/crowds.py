"""Decide which of COCO's annotations are crowd regions, which are neither trained on nor missed."""

import numpy as np

from lit_collate.io.index.builder import CROWD, IMAGE, NAME, IndexBuilder
from lit_collate.io.index.findings import CROWD_REGION, Finding
from lit_collate.io.text import MAX_TABLE_BYTES

IGNORED = Finding(
    CROWD_REGION,
    'Annotations with "ignore": 1, which are left out of training and scored as crowd regions',
    'Remove "ignore" to count them as objects, as pycocotools does.',
    shown=0,
)
MASKS = Finding(
    CROWD_REGION,
    "RLE masks that are read as objects, since their whole class has iscrowd=1",
    'Give real crowd regions "ignore": 1.',
    shown=0,
)
_FLAGGED, _IGNORED = 1, 2
"""The values of a crowd region in the builder's column ``iscrowd``."""


def mark_ignored(builder: IndexBuilder, columns: dict[str, np.ndarray], rows: list[int]) -> None:
    """Make crowd regions of some rows of one file's boxes."""
    columns["iscrowd"][rows] = _IGNORED
    images = columns["image"][rows]
    _note(builder, IGNORED, images[images >= 0].tolist())


def unmark_masks(builder: IndexBuilder) -> None:
    """Read a class as objects if it has only crowds, in files with RLE masks.

    Some tools set ``iscrowd`` on every mask. A real crowd has single objects of its class too.
    """
    rows = builder.box_rows()
    names, is_flagged = rows[:, NAME].astype(np.intp), rows[:, CROWD] == _FLAGGED
    counts = np.bincount(names)
    has_only_crowds = np.bincount(names, is_flagged) == counts
    if not (counts[has_only_crowds] > 1).any():  # a lone crowd does not show such a tool
        return
    suspects = has_only_crowds[names]
    images = rows[suspects, IMAGE].astype(int).tolist()
    files = {builder.records[image].source for image in images}
    if all('"counts"' in builder.read_text(file, MAX_TABLE_BYTES) for file in files):
        rows[suspects, CROWD] = 0
        _note(builder, MASKS, images)


def _note(builder: IndexBuilder, finding: Finding, images: list[int]) -> None:
    builder.findings.add_many(finding, images, map(builder.where, images))
