"""Turn the regions that a dataset ignores, such as KITTI's ``DontCare``, into crowd boxes."""

from collections import Counter

import numpy as np

from lit_collate.io.index.builder import (
    COLUMNS,
    CORNERS,
    IMAGE,
    MAX_BOXES,
    NAME,
    IndexBuilder,
    too_many_boxes,
)
from lit_collate.io.index.findings import IGNORED_REGIONS, BoxExample
from lit_collate.structures.boxes import BoxStatus, classify_boxes, clip_boxes
from lit_collate.structures.classes import ClassMap


def with_ignored_regions(
    builder: IndexBuilder, rows: np.ndarray, sizes: np.ndarray, classes: ClassMap
) -> np.ndarray:
    """Add each region once for each class, since a crowd only stands for its own class."""
    if not builder.ignored_regions:
        return rows
    labels, found = np.arange(1, len(classes)), []
    counts = Counter(source for source, _ in builder.ignored_regions)
    images = {record.source: image for image, record in enumerate(builder.records)}
    for source, corners in builder.ignored_regions:
        if source not in images or (image := images[source]) in builder.faults:
            continue
        if counts[source] * len(labels) > MAX_BOXES:
            with builder.reading(image):
                raise too_many_boxes(builder.where(image))
        else:
            found.append((image, *corners))
    table = np.array(found).reshape(-1, 5)
    regions, frames = np.zeros((len(table), len(COLUMNS))), sizes[table[:, 0].astype(np.intp)]
    regions[:, IMAGE], regions[:, CORNERS] = table[:, 0], clip_boxes(table[:, 1:], frames)
    regions[:, COLUMNS.index("iscrowd")] = 1
    regions = regions[classify_boxes(regions[:, CORNERS], frames) == BoxStatus.VALID]
    owners = regions[:, IMAGE].astype(np.intp).tolist()
    examples = map(BoxExample.of, map(builder.where, owners), regions[:, CORNERS])
    builder.findings.add_many(IGNORED_REGIONS, owners, examples)
    crowds = regions.repeat(len(labels), axis=0)
    crowds[:, NAME] = np.tile(labels, len(regions))
    rows = np.concatenate([rows, crowds])
    return rows[np.argsort(rows[:, IMAGE], kind="stable")]
