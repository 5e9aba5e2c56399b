"""Drawing the parameters of one canvas, and composing them into one geometry per tile."""

import math
import random
from collections.abc import Sequence

from lit_collate.core.geometry import Mode, Size, resize_geometry
from lit_collate.core.sample import Sample
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.tile import Matrix, Tile, picture_size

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
    pictures = [picture_size(sample) for sample in samples]
    fitted = [
        size if mode is None else resize_geometry(size, canvas, mode).scaled for size in pictures
    ]
    starts: list[tuple[float, float]]
    if len(samples) == 1:  # it starts where the plain resize puts it
        tall, wide = fitted[0]
        starts = [(-(max(0, wide - width) // 2), -(max(0, tall - height) // 2))]
        pivot = starts[0][0] + wide / 2, starts[0][1] + tall / 2
    else:
        pivot = rng.uniform(*_MEETING_POINT) * width, rng.uniform(*_MEETING_POINT) * height
        quadrants = rng.sample(_QUADRANTS, TILES_IN_A_MOSAIC)
        starts = [
            (pivot[0] + across * wide, pivot[1] + down * tall)
            for (across, down), (tall, wide) in zip(quadrants, fitted)
        ]
    movement, tiles = _about(pivot, zoom, angle, shift), []
    for sample, picture, size, start in zip(samples, pictures, fitted, starts):
        # A flip turns left elbows into right ones, and only the user knows which those are.
        may_flip = "keypoints" not in sample.fields
        flips = [rng.random() < chance and may_flip for chance in (augment.flip, augment.vflip)]
        matrix = _after_placing(movement, picture, size, start, flips)
        tiles.append(Tile(sample, picture, matrix, canvas))
    return tiles


def _either_way(most: float, rng: random.Random) -> float:
    return rng.uniform(-most, most)


def _about(
    pivot: tuple[float, float], zoom: float, angle: float, shift: tuple[float, float]
) -> Matrix:
    """Zoom and turn about a point, and then shift."""
    cos, sin, (x, y) = zoom * math.cos(angle), zoom * math.sin(angle), pivot
    return (
        (cos, -sin, x - cos * x + sin * y + shift[0]),
        (sin, cos, y - sin * x - cos * y + shift[1]),
    )


def _after_placing(
    movement: Matrix, picture: Size, fitted: Size, start: tuple[float, float], flips: Sequence[bool]
) -> Matrix:
    """Resize the picture to ``fitted``, flip it, put it at ``start``, and then move it."""
    across, down, (left, top) = fitted[1] / picture[1], fitted[0] / picture[0], start
    if flips[0]:
        across, left = -across, left + fitted[1]
    if flips[1]:
        down, top = -down, top + fitted[0]
    (xx, xy, dx), (yx, yy, dy) = movement
    return (
        (xx * across, xy * down, xx * left + xy * top + dx),
        (yx * across, yy * down, yx * left + yy * top + dy),
    )
