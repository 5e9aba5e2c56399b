"""The square resize of a batch's samples, straight into one tensor of images."""

import torch
from torch import Tensor

from lit_collate.structures.geometry import Mode, Size, padding_geometry, resize_geometry
from lit_collate.structures.pixels import CHANNEL_COUNTS
from lit_collate.structures.resampling import Scene, draw_batch
from lit_collate.structures.sample import NOT_STACKABLE, Sample
from lit_collate.structures.transport import new_images
from lit_collate.structures.warping import Placement, warp_annotations


def resize_samples(samples: list[Sample], size: Size | None, mode: Mode) -> Tensor:
    """The images on one canvas; with no ``size``, padded to the largest. The samples' annotations
    are moved onto it."""
    if size is None:
        canvas = largest_size(samples)
        geometries = [padding_geometry(sample.size, canvas) for sample in samples]
    else:
        canvas = size
        geometries = [resize_geometry(sample.size, canvas, mode) for sample in samples]
    if not samples:
        return torch.empty((0, 3, *canvas), dtype=torch.uint8)
    unify_images(samples)
    placements = [
        Placement(sample, geometry.warp(sample.flip_pending, sample.flip_pairs or ()))
        for sample, geometry in zip(samples, geometries)
    ]
    images = _stack_images(placements, canvas)
    warp_annotations([[placement] for placement in placements])
    for sample, geometry in zip(samples, geometries):
        sample.record.add_geometry(geometry)
    return images


def largest_size(samples: list[Sample]) -> Size:
    heights, widths = zip((1, 1), *(sample.size for sample in samples))
    return max(heights), max(widths)


def _stack_images(placements: list[Placement], canvas: Size) -> Tensor:
    contents = [sample.image for sample, _ in placements]
    images = new_images((len(contents), len(contents[0]), *canvas), contents[0].dtype)
    are_ready = all(image.shape[1:] == canvas and not image.requires_grad for image in contents)
    if are_ready and all(warp.frame == canvas and warp.only_pads for _, warp in placements):
        return torch.stack(contents, out=images)
    draw_batch(images, [Scene([(sample.image, warp)]) for sample, warp in placements])
    return images


def unify_images(samples: list[Sample]) -> None:
    """Give all one dtype and one number of channels. Grey or RGBA beside RGB is converted; any
    other mixture is refused."""
    for sample in samples:
        if sample.image.dtype == torch.float64:  # as from pixels / 255; models take float32
            sample.image = sample.image.float()
    if len({(sample.image.dtype, sample.image.shape[0]) for sample in samples}) == 1:
        return
    first = samples[0].image
    for position, sample in enumerate(samples):
        if sample.image.dtype != first.dtype or len(sample.image) not in CHANNEL_COUNTS:
            kinds = sorted({f"{len(one.image)} channels of {one.image.dtype}" for one in samples})
            raise NOT_STACKABLE.exception(
                f"{sample.ref(position)} is in a batch whose images have {' and '.join(kinds)}. "
                "Convert every image in the same way.",
                sample.ref(position),
            )
    for sample in samples:
        sample.image = sample.image[:3].expand(3, -1, -1)
