"""Drawing the parameters of one canvas, and composing them into one geometry per tile."""

import math
import random
from collections.abc import Sequence

import numpy as np

from lit_collate.core.geometry import Mode, Size, padding_geometry, resize_geometry
from lit_collate.core.sample import Sample
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.tile import Tile, picture_size

TILES_IN_A_MOSAIC = 4
_MEETING_POINT = (0.2, 0.8)
"""Where a mosaic's tiles meet, as a share of the canvas."""
_QUADRANTS = ((-1, -1), (0, -1), (-1, 0), (0, 0))
"""Where each tile starts, in tile sizes from that point."""


def lay_out(
    samples: Sequence[Sample], augment: Augment, canvas: Size, mode: Mode | None, rng: random.Random
) -> list[Tile]:
    """One sample alone, or four as a mosaic. With no ``mode`` images keep their size."""
    height, width = canvas
    zoom, angle = rng.uniform(*augment.scale), math.radians(_either_way(augment.rotate, rng))
    shift = (
        _either_way(augment.translate, rng) * width,
        _either_way(augment.translate, rng) * height,
    )
    fitted = [_fitted_size(sample, canvas, mode) for sample in samples]
    if len(samples) == 1:  # it starts where the plain resize puts it
        tall, wide = fitted[0]
        starts = [(-(max(0, wide - width) // 2), -(max(0, tall - height) // 2))]
        pivot = starts[0][0] + wide / 2, starts[0][1] + tall / 2
    else:
        pivot = rng.uniform(*_MEETING_POINT) * width, rng.uniform(*_MEETING_POINT) * height
        quadrants = rng.sample(_QUADRANTS, TILES_IN_A_MOSAIC)
        starts = [
            (pivot[0] + across * wide, pivot[1] + down * tall)  # type: ignore[misc]
            for (across, down), (tall, wide) in zip(quadrants, fitted)
        ]
    movement = _about(pivot, zoom, angle, shift)
    return [
        Tile(sample, movement @ _placement(sample, size, start, augment, rng), canvas)
        for sample, size, start in zip(samples, fitted, starts)
    ]


def _either_way(most: float, rng: random.Random) -> float:
    return rng.uniform(-most, most)


def _fitted_size(sample: Sample, canvas: Size, mode: Mode | None) -> Size:
    """The whole picture's size after the plain resize."""
    size = picture_size(sample)
    geometry = (
        padding_geometry(size, canvas) if mode is None else resize_geometry(size, canvas, mode)
    )
    return geometry.scaled


def _placement(
    sample: Sample, fitted: Size, start: tuple[float, float], augment: Augment, rng: random.Random
) -> np.ndarray:
    """Resize, flip and place, as a 3 x 3 matrix."""
    (height, width), (left, top) = picture_size(sample), start
    across, down = fitted[1] / width, fitted[0] / height
    # A flip turns left elbows into right ones, and only the user knows which those are.
    may_flip = "keypoints" not in sample.fields
    if rng.random() < augment.flip and may_flip:
        across, left = -across, left + fitted[1]
    if rng.random() < augment.vflip and may_flip:
        down, top = -down, top + fitted[0]
    return np.array([[across, 0, left], [0, down, top], [0, 0, 1]])


def _about(
    pivot: tuple[float, float], zoom: float, angle: float, shift: tuple[float, float]
) -> np.ndarray:
    """Zoom and turn about a point and then shift, as a 2 x 3 matrix."""
    cos, sin, (x, y) = zoom * math.cos(angle), zoom * math.sin(angle), pivot
    return np.array(
        [
            [cos, -sin, x - cos * x + sin * y + shift[0]],
            [sin, cos, y - sin * x - cos * y + shift[1]],
        ]
    )
