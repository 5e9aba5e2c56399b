"""Count a dataset's boxes by class and split, by size and by place, for the HTML report."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lit_collate.io.index.index import Index
from lit_collate.structures.geometry import Size

SIZE_STEPS = (0, 2, 4, 8, 16, 32, 64, 128, 256, 512)
"""Where each range of sizes starts, in pixels. The last range has no end."""
GRID = 16


@dataclass(frozen=True)
class Distributions:
    """How the boxes of a dataset are spread. Its size does not grow with their number."""

    classes: dict[str, dict[str, int]]
    """For each split, the number of boxes of each class."""
    sizes: list[int]
    """The number of boxes whose shorter side is in each range of `SIZE_STEPS`."""
    places: list[list[int]]
    """The number of box centres in each cell of a grid over the image, by rows."""
    canvas: Size | None
    """The training size, or None if the sizes are in the images' own pixels."""

    @classmethod
    def of_boxes(
        cls, boxes: np.ndarray, sizes: np.ndarray, canvas: Size | None, tile_side: int | None = None
    ) -> "Distributions":
        """Count boxes by size and place. ``sizes`` has the size of each box's image."""
        usable = np.isfinite(boxes).all(axis=1) & (sizes > 0).all(axis=1)
        boxes, sizes = boxes[usable].astype(float), sizes[usable]
        zoom = 1 if canvas is None else (np.array(canvas) / sizes).min(axis=1)
        if canvas is not None and tile_side is not None:  # an image within one tile is only resized
            zoom = np.maximum(zoom, max(canvas) / tile_side)
        sides = abs(boxes[:, 2:] - boxes[:, :2]).min(axis=1) * zoom
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 / sizes[:, ::-1]).clip(0, 1).T
        by_size = np.histogram(sides, [*SIZE_STEPS, np.inf])[0]
        by_place = np.histogram2d(y, x, GRID, [(0, 1), (0, 1)])[0]
        return cls({}, by_size.tolist(), by_place.astype(int).tolist(), canvas)

    @classmethod
    def of_index(
        cls,
        index: Index,
        rows: np.ndarray,
        splits: Mapping[str, np.ndarray],
        canvas: Size | None,
        tile_side: int | None,
    ) -> "Distributions":
        """Count the boxes of some rows. ``splits`` has the rows of each split to show."""
        row_of_box = np.repeat(np.arange(len(index)), np.diff(index.offsets))
        chosen = np.isin(row_of_box, rows) & ~index.is_ignored_region
        sizes = index.sizes[row_of_box[chosen]]
        counted = cls.of_boxes(index.boxes[chosen], sizes, canvas, tile_side)
        for name, own in splits.items():
            labels = index.labels[chosen & np.isin(row_of_box, own)]
            counts = np.bincount(labels, minlength=len(index.classes))
            counted.classes[name] = dict(zip(index.classes[1:], counts[1:].tolist()))
        return counted
