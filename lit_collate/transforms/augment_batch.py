"""`Augment` on a batch of parsed samples.

A mosaic's other tiles come from the same batch. So each image is decoded once, no more than one
batch of them is held, and a batch depends on its own samples and their seeds alone: it is the same
on any worker and after a resume.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lit_collate.core.collate import field_rows, largest_size, unify_images
from lit_collate.core.geometry import Mode, Size, as_size, padding_geometry, resize_geometry
from lit_collate.core.pixels import fill_grey
from lit_collate.core.sample import Sample
from lit_collate.core.transport import new_images
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.colour import draw_colour
from lit_collate.transforms.kernels import blend
from lit_collate.transforms.layout import TILES_IN_A_MOSAIC, lay_out
from lit_collate.transforms.tile import Tile

DrawSample = Callable[[random.Random], Sample | None]
"""Loads one more training sample at random, for a batch that is too small for a mosaic."""

_MIXUP_BETA = 32
"""Both parameters of the Beta distribution: the shares stay near a half, so no object fades out."""


def augment_batch(
    samples: list[Sample],
    augment: Augment,
    size: Size | None,
    mode: Mode,
    draw_sample: DrawSample | None = None,
) -> tuple[Tensor, list[Sample]]:
    """The images, and the samples with their annotations on them."""
    seeds = [sample.origin.seed for sample in samples]
    rng = random.Random(int(torch.randint(2**62, ())) if None in seeds else str(seeds))
    if samples[0].is_in_plain_epoch:
        augment = replace(augment, mosaic=0, mixup=0)
    if augment.sizes:
        size = as_size(rng.choice(augment.sizes))
    pool = list(samples)
    if draw_sample is not None and (augment.mosaic or augment.mixup):
        wanted = TILES_IN_A_MOSAIC if augment.mosaic else 2
        pool += filter(None, (draw_sample(rng) for _ in range(wanted - len(samples))))
    unify_images(pool)
    labelled = [sample for sample in pool if sample.origin.labelled]  # others hide their objects
    canvas = size or largest_size(samples)
    painter = _Painter(augment, canvas, None if size is None else mode, labelled, rng)
    first = samples[0].image
    images = new_images((len(samples), len(first), *canvas), first.dtype)
    return images, [painter.augment_into(image, sample) for image, sample in zip(images, samples)]


@dataclass
class _Painter:
    augment: Augment
    canvas: Size
    mode: Mode | None
    pool: list[Sample]
    rng: random.Random

    def augment_into(self, image: Tensor, sample: Sample) -> Sample:
        tiles = self._paint(image, sample)
        if self.rng.random() < self.augment.mixup and sample.origin.labelled:
            other = torch.empty_like(image)
            tiles += self._paint(other, self._partners(sample, 1)[0])
            blend(image, other, self.rng.betavariate(_MIXUP_BETA, _MIXUP_BETA))
        return self._join(sample, tiles)

    def _paint(self, image: Tensor, sample: Sample) -> list[Tile]:
        chosen = [sample]
        if self.rng.random() < self.augment.mosaic and sample.origin.labelled:
            chosen += self._partners(sample, TILES_IN_A_MOSAIC - 1)
        tiles = lay_out(chosen, self.augment, self.canvas, self.mode, self.rng)
        colour = draw_colour(self.augment, len(image), self.rng)
        fill_grey(image)
        for tile in tiles:
            tile.draw(image, colour)
        return tiles

    def _partners(self, sample: Sample, count: int) -> list[Sample]:
        """Different images, as far as there are any."""
        others = [other for other in self.pool if other is not sample]
        partners = self.rng.sample(others, min(count, len(others)))
        return partners + self.rng.choices(self.pool, k=count - len(partners))

    def _join(self, sample: Sample, tiles: list[Tile]) -> Sample:
        """The rows of every tile, under the sample's own id and ground truth."""
        parts = [tile.annotations(self.augment.min_visibility) for tile in tiles]
        names = dict.fromkeys(name for part in parts for name in part.fields)
        sample.snapshot_ground_truth()
        joined = replace(
            parts[0],
            boxes=np.concatenate([part.boxes for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            fields={name: np.concatenate(field_rows(parts, name)) for name in names},
            origin=sample.origin.copy(),
        )
        origin = joined.origin
        origin.cut_on_purpose = sum(len(tile.sample.boxes) for tile in tiles) - len(joined.boxes)
        origin.count("cut", origin.cut_on_purpose)
        if self.mode is None:
            origin.add_geometry(padding_geometry(sample.size, self.canvas))
        else:
            origin.add_geometry(resize_geometry(sample.size, self.canvas, self.mode))
        in_view = [tile for tile in tiles if tile.is_in_view]
        height = max((int(tile.rows.stop) for tile in in_view), default=self.canvas[0])
        width = max((int(tile.columns.stop) for tile in in_view), default=self.canvas[1])
        origin.geometry = origin.geometry and replace(origin.geometry, content=(height, width))
        return joined
