"""Draw at random where the images of one canvas go."""

import math
import random
from collections.abc import Sequence

import numpy as np

from lit_collate.structures.affine import Affine, Size, Warp
from lit_collate.structures.geometry import Mode, resize_geometry
from lit_collate.structures.sample import Sample
from lit_collate.structures.warping import Placement
from lit_collate.transforms.augment import Augment

IMAGES_IN_A_MOSAIC = 4
_MEETING_POINT = (0.2, 0.8)
"""Where a mosaic's images meet, as a share of the canvas."""
_QUADRANTS = ((-1, -1), (0, -1), (-1, 0), (0, 0))
"""Where each image starts, in its own sizes from that point."""


def content_size(sample: Sample) -> Size:
    """Without the padding of an earlier letterbox."""
    geometry = sample.record.geometry
    if geometry is None or geometry.canvas != sample.size:
        return sample.size
    has_moved_since = (sample.boxes[:, 2:] > np.add(geometry.content[::-1], 0.5)).any()
    return sample.size if has_moved_since else geometry.content


def lay_out(
    samples: Sequence[Sample], augment: Augment, canvas: Size, mode: Mode | None, rng: random.Random
) -> list[Placement]:
    """One sample alone, or four as a mosaic. With no ``mode`` images keep their size."""
    height, width = canvas
    zoom, angle = rng.uniform(*augment.scale), math.radians(_either_way(augment.rotate, rng))
    shift = (
        _either_way(augment.translate, rng) * width,
        _either_way(augment.translate, rng) * height,
    )
    contents = [content_size(sample) for sample in samples]
    fitted = [
        size if mode is None else resize_geometry(size, canvas, mode).scaled for size in contents
    ]
    starts: list[tuple[float, float]]
    if len(samples) == 1:  # it starts where the plain resize puts it
        tall, wide = fitted[0]
        starts = [(-(max(0, wide - width) // 2), -(max(0, tall - height) // 2))]
        pivot = starts[0][0] + wide / 2, starts[0][1] + tall / 2
    else:
        pivot = rng.uniform(*_MEETING_POINT) * width, rng.uniform(*_MEETING_POINT) * height
        quadrants = rng.sample(_QUADRANTS, IMAGES_IN_A_MOSAIC)
        starts = [
            (pivot[0] + across * wide, pivot[1] + down * tall)
            for (across, down), (tall, wide) in zip(quadrants, fitted)
        ]
    movement = Affine.about(*pivot, zoom, angle).then(Affine.upright((1, 1), shift))
    placements = []
    for sample, content, size, (left, top) in zip(samples, contents, fitted, starts):
        across, down = size[1] / content[1], size[0] / content[0]
        if rng.random() < augment.flip and sample.may_mirror:
            across, left = -across, left + across * content[1]
        if rng.random() < augment.vflip and sample.may_mirror:
            down, top = -down, top + down * content[0]
        affine = Affine(across, 0.0, left, 0.0, down, top).then(movement)
        warp = Warp(affine, sample.size, canvas, content, sample.flip_pairs or ())
        placements.append(Placement(sample, warp))
    return placements


def _either_way(most: float, rng: random.Random) -> float:
    return rng.uniform(-most, most)
