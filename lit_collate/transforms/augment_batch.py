"""`Augment` on a batch of parsed samples.

A mosaic's other tiles come from the same batch. So each image is decoded once, no more than one
batch of them is held, and a batch depends on its own samples and their seeds alone: it is the same
on any worker and after a resume.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lit_collate.core.collate import largest_size, unify_images
from lit_collate.core.geometry import Mode, Size, as_size, padding_geometry, resize_geometry
from lit_collate.core.origin import Origin
from lit_collate.core.sample import Sample
from lit_collate.core.transport import new_images
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.colour import draw_colour
from lit_collate.transforms.kernels import Kernels, blend, choose_kernels
from lit_collate.transforms.layout import TILES_IN_A_MOSAIC, lay_out
from lit_collate.transforms.tile import Tile
from lit_collate.transforms.tile_annotations import annotate
from lit_collate.transforms.transform_warnings import unflipped_problem, unmoved_problem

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
    for sample in samples:
        sample.origin.warn(unmoved_problem(sample))
        sample.origin.warn(unflipped_problem(sample, augment))
    pool = list(samples)
    if draw_sample is not None and (augment.mosaic or augment.mixup):
        wanted = TILES_IN_A_MOSAIC if augment.mosaic else 2
        pool += filter(None, (draw_sample(rng) for _ in range(wanted - len(samples))))
    unify_images(pool)
    labelled = [sample for sample in pool if sample.origin.labelled]  # others hide their objects
    canvas = size or largest_size(samples)
    kernels = choose_kernels([sample.image for sample in pool], canvas)
    painter = _Painter(augment, canvas, None if size is None else mode, labelled, kernels, rng)
    first = samples[0].image
    images = new_images((len(samples), first.shape[0], *canvas), first.dtype)
    canvases = [painter.augment_into(image, sample) for image, sample in zip(images, samples)]
    results = annotate(canvases, canvas, augment.min_visibility)
    for result, tiles in zip(results, canvases):
        result.origin = _origin_after(tiles, len(result.boxes), painter.mode)
    return images, results


def _origin_after(tiles: list[Tile], boxes_kept: int, mode: Mode | None) -> Origin:
    """The first tile's, whose id and ground truth the canvas keeps."""
    sample, canvas = tiles[0].sample, tiles[0].canvas
    sample.snapshot_ground_truth()
    origin = sample.origin.copy()
    origin.cut_on_purpose = sum(len(tile.sample.boxes) for tile in tiles) - boxes_kept
    origin.count("cut", origin.cut_on_purpose)
    if mode is None:
        origin.add_geometry(padding_geometry(sample.size, canvas))
    else:
        origin.add_geometry(resize_geometry(sample.size, canvas, mode))
    height = max((tile.rows.stop for tile in tiles if tile.is_in_view), default=canvas[0])
    width = max((tile.columns.stop for tile in tiles if tile.is_in_view), default=canvas[1])
    origin.geometry = origin.geometry and replace(origin.geometry, content=(height, width))
    return origin


@dataclass
class _Painter:
    augment: Augment
    canvas: Size
    mode: Mode | None
    pool: list[Sample]
    kernels: Kernels
    rng: random.Random

    def augment_into(self, image: Tensor, sample: Sample) -> list[Tile]:
        """The tiles that it drew, with the sample's own first."""
        tiles = self._paint(image, sample)
        if self.rng.random() < self.augment.mixup and sample.origin.labelled:
            other = torch.empty_like(image)
            tiles += self._paint(other, self._partners(sample, 1)[0])
            blend(image, other, self.rng.betavariate(_MIXUP_BETA, _MIXUP_BETA))
        return tiles

    def _paint(self, image: Tensor, sample: Sample) -> list[Tile]:
        chosen = [sample]
        if self.rng.random() < self.augment.mosaic and sample.origin.labelled:
            chosen += self._partners(sample, TILES_IN_A_MOSAIC - 1)
        tiles = lay_out(chosen, self.augment, self.canvas, self.mode, self.rng)
        colour = draw_colour(self.augment, image.shape[0], self.rng)
        self.kernels.draw(image, [tile for tile in tiles if tile.is_in_view], colour)
        return tiles

    def _partners(self, sample: Sample, count: int) -> list[Sample]:
        """Different images, as far as there are any."""
        others = [other for other in self.pool if other is not sample]
        partners = self.rng.sample(others, min(count, len(others)))
        return partners + self.rng.choices(self.pool, k=count - len(partners))
