"""`Augment` on a batch of parsed samples.

A mosaic's other images come from the same batch. So each image is decoded once, no more than one
batch of them is held, and a batch depends on its own samples and their seeds alone: it is the same
on any worker and after a resume.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lit_collate.structures.canvases import rect_canvas
from lit_collate.structures.geometry import (
    Geometry,
    Mode,
    Size,
    as_size,
    padding_geometry,
    resize_geometry,
)
from lit_collate.structures.resampling import Scene, cast_like, draw, draw_batch
from lit_collate.structures.sample import Sample
from lit_collate.structures.transport import new_images
from lit_collate.structures.warping import Placement, warp_annotations
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.left_behind import image_sized, unmoved_error
from lit_collate.transforms.placement import IMAGES_IN_A_MOSAIC, lay_out
from lit_collate.transforms.resize import largest_size, unify_images

DrawSample = Callable[[random.Random], Sample | None]
"""Loads one more training sample at random, for a batch that is too small for a mosaic."""

_MIXUP_BETA = 32
"""Both parameters of the Beta distribution: the shares stay near a half, so no object fades out."""

_LUMA = np.array([[0.299, 0.587, 0.114]] * 3)
_GREY_AXIS = np.full((3, 3), 1 / 3)
_RIGHT_ANGLE = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


def apply_augment(
    samples: list[Sample],
    augment: Augment,
    size: Size | None,
    mode: Mode,
    draw_sample: DrawSample | None = None,
    rect: bool = False,
) -> Tensor:
    """Give the images. The samples' annotations are moved onto them."""
    seeds = [sample.record.seed for sample in samples]
    rng = random.Random(int(torch.randint(2**62, ())) if None in seeds else str(seeds))
    if samples[0].is_in_plain_epoch:
        augment = replace(augment, mosaic=0, mixup=0)
    if augment.sizes:
        size = as_size(rng.choice(augment.sizes))
    for sample in samples:
        if _moves_pixels(augment) and (name := next(image_sized(sample), None)):
            raise unmoved_error(sample, name)
    pool = list(samples)
    if draw_sample is not None and (augment.mosaic or augment.mixup):
        wanted = IMAGES_IN_A_MOSAIC if augment.mosaic else 2
        pool += filter(None, (draw_sample(rng) for _ in range(wanted - len(samples))))
    unify_images(pool)
    labelled = [sample for sample in pool if sample.record.labelled]  # others hide their objects
    if rect and size is not None:
        size = rect_canvas((sample.size for sample in pool), size)
    canvas = size or largest_size(samples)
    painter = _Painter(augment, canvas, None if size is None else mode, labelled, rng)
    first = samples[0].image
    images = new_images((len(samples), first.shape[0], *canvas), first.dtype)
    canvases = painter.paint(images, samples)
    geometries = [_geometry_of(placements, painter.mode) for placements in canvases]
    cut_before = [sample.record.changes.get("cut", 0) for sample in samples]
    warp_annotations(canvases, augment.min_visibility)
    for sample, geometry, before in zip(samples, geometries, cut_before):
        sample.record.geometry = geometry
        sample.record.cut_on_purpose = sample.record.changes.get("cut", 0) - before
    return images


def _moves_pixels(augment: Augment) -> bool:
    moves = (augment.flip, augment.vflip, augment.translate, augment.rotate)
    return any((*moves, augment.mosaic, augment.mixup)) or tuple(augment.scale) != (1, 1)


def _geometry_of(placements: list[Placement], mode: Mode | None) -> Geometry:
    """That of a plain resize of the first sample, whose id and ground truth the canvas keeps."""
    (sample, warp), windows = placements[0], [warp.window for _, warp in placements]
    size, canvas, earlier = sample.size, warp.canvas, sample.record.geometry
    step = padding_geometry(size, canvas) if mode is None else resize_geometry(size, canvas, mode)
    ends = [(window.bottom, window.right) for window in windows if not window.is_empty]
    heights, widths = zip(*ends or [canvas])
    return replace(earlier.then(step) if earlier else step, content=(max(heights), max(widths)))


@dataclass
class _Painter:
    augment: Augment
    canvas: Size
    mode: Mode | None
    pool: list[Sample]
    rng: random.Random

    def paint(self, images: Tensor, samples: list[Sample]) -> list[list[Placement]]:
        """Draw the batch. Give each canvas's placements, with the sample's own first."""
        canvases, scenes, mixups = [], [], []
        for position, sample in enumerate(samples):
            placements, scene = self._compose(sample)
            if self.rng.random() < self.augment.mixup and sample.record.labelled:
                more, other = self._compose(self._partners(sample, 1)[0])
                placements += more
                share = self.rng.betavariate(_MIXUP_BETA, _MIXUP_BETA)
                mixups.append((images[position], other, share))
            canvases.append(placements)
            scenes.append(scene)
        draw_batch(images, scenes)
        for image, scene, share in mixups:
            second = torch.empty_like(image)
            draw(second, *scene)
            image.copy_(cast_like(image.float().lerp(second.float(), share), image))
        return canvases

    def _compose(self, sample: Sample) -> tuple[list[Placement], Scene]:
        chosen = [sample]
        if self.rng.random() < self.augment.mosaic and sample.record.labelled:
            chosen += self._partners(sample, IMAGES_IN_A_MOSAIC - 1)
        placements = lay_out(chosen, self.augment, self.canvas, self.mode, self.rng)
        colour = draw_colour(self.augment, sample.image.shape[0], self.rng)
        return placements, Scene([(one.image, warp) for one, warp in placements], colour)

    def _partners(self, sample: Sample, count: int) -> list[Sample]:
        """Different images, as far as there are any."""
        others = [other for other in self.pool if other is not sample]
        partners = self.rng.sample(others, min(count, len(others)))
        return partners + self.rng.choices(self.pool, k=count - len(partners))


def draw_colour(augment: Augment, channels: int, rng: random.Random) -> np.ndarray | None:
    """None for no change. Images that are not RGB change only in brightness."""
    amounts = (augment.hue, augment.saturation, augment.brightness)
    hue, saturation, brightness = (rng.uniform(-most, most) for most in amounts)
    if not any(amounts):
        return None
    matrix = np.eye(3)
    if channels == 3:
        angle = 2 * math.pi * hue
        rotation = (
            _GREY_AXIS + math.cos(angle) * (matrix - _GREY_AXIS) + math.sin(angle) * _RIGHT_ANGLE
        )
        matrix = (_LUMA + (1 + saturation) * (matrix - _LUMA)) @ rotation
    return ((1 + brightness) * matrix).astype(np.float32)
