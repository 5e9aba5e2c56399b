"""The square resize of a batch's samples, straight into one tensor of images."""

import torch
from torch import Tensor

from lit_collate.structures.geometry import Geometry, Mode, Size, padding_geometry, resize_geometry
from lit_collate.structures.pixels import CHANNEL_COUNTS, resize_into
from lit_collate.structures.sample import NOT_STACKABLE, Sample
from lit_collate.structures.transport import new_images


def resize_samples(samples: list[Sample], size: Size | None, mode: Mode) -> Tensor:
    """The images on one canvas; with no ``size``, padded to the largest. The samples' annotations
    are moved onto it."""
    if size is None:
        canvas = largest_size(samples)
        geometries = [padding_geometry(sample.size, canvas) for sample in samples]
    else:
        canvas = size
        geometries = [resize_geometry(sample.size, canvas, mode) for sample in samples]
    images = _stack_images(samples, geometries, canvas)
    for sample, geometry in zip(samples, geometries):
        sample.apply_geometry(geometry)
    return images


def largest_size(samples: list[Sample]) -> Size:
    heights, widths = zip((1, 1), *(sample.size for sample in samples))
    return max(heights), max(widths)


def _stack_images(samples: list[Sample], geometries: list[Geometry], canvas: Size) -> Tensor:
    if not samples:
        return torch.empty((0, 3, *canvas), dtype=torch.uint8)
    unify_images(samples)
    contents = [sample.image for sample in samples]
    images = new_images((len(samples), contents[0].shape[0], *canvas), contents[0].dtype)
    if all(content.shape[1:] == canvas for content in contents) and not any(
        sample.flip_pending or sample.size != canvas or sample.image.requires_grad
        for sample in samples
    ):
        return torch.stack(contents, out=images)
    for slot, content, sample, geometry in zip(images.unbind(), contents, samples, geometries):
        resize_into(slot, content, geometry, sample.flip_pending)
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
