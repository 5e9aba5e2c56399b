"""Drawing images onto a canvas and changing their colour, with OpenCV or else with torch.

OpenCV is no dependency, since its several wheels overwrite one another. It serves uint8 RGB. It
does not antialias an image that shrinks by less than half.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import get_worker_info

from lit_collate.structures.geometry import Size
from lit_collate.structures.pixels import GREY, fill_grey, resample
from lit_collate.transforms.placement import Placement

_LONGEST_FOR_OPENCV = 2**15 - 2
_MOST_WITHOUT_ANTIALIASING = 2


class Kernels(Protocol):
    def draw(
        self, canvas: Tensor, placements: Sequence[Placement], colour: np.ndarray | None
    ) -> None:
        """Fill a ``(C, H, W)`` canvas with placements that are in view, and the rest with grey."""


def choose_kernels(images: Sequence[Tensor], canvas: Size) -> Kernels:
    """For one batch, whose images have one dtype and one number of channels."""
    is_rgb = images[0].dtype == torch.uint8 and len(images[0]) == 3
    longest = max(*canvas, *(max(image.shape) for image in images))
    if is_rgb and longest <= _LONGEST_FOR_OPENCV and (cv2 := opencv()) is not None:
        return _OpenCVKernels(cv2, canvas)
    return _TorchKernels()


@cache
def opencv() -> Any:
    try:
        import cv2
    except ImportError:
        return None
    return cv2


def blend(target: Tensor, other: Tensor, share: float) -> None:
    """Mix a ``share`` of ``other`` into ``target``."""
    target.copy_(_cast_like(target.float().lerp(other.float(), share), target))


class _OpenCVKernels:
    """OpenCV needs ``(H, W, C)``, so it draws on one such canvas, which is split at the end."""

    def __init__(self, cv2: Any, canvas: Size) -> None:
        self.cv2, self.scratch = cv2, np.empty((*canvas, 3), np.uint8)
        self._interleaved: dict[int, np.ndarray] = {}
        if get_worker_info() is not None and cv2.getNumThreads() > 1:
            cv2.setNumThreads(0)  # as torch does for itself there

    def draw(
        self, canvas: Tensor, placements: Sequence[Placement], colour: np.ndarray | None
    ) -> None:
        self.scratch.fill(GREY)
        for placement in placements:
            image = placement.sample.image
            if id(image) not in self._interleaved:
                self._interleaved[id(image)] = self._interleave(image)
            target = self.scratch[placement.rows, placement.columns]
            if placement.spans is None:
                self._draw_rotated(target, self._interleaved[id(image)], placement, colour)
            else:
                self._draw_upright(target, self._interleaved[id(image)], placement, colour)
        self.cv2.split(self.scratch, list(canvas.numpy()))

    def _interleave(self, image: Tensor) -> np.ndarray:
        """A view of a decoder's pixels, or a copy of a cache's."""
        planes = image.numpy()
        return planes.transpose(1, 2, 0) if planes.strides[0] == 1 else self.cv2.merge(list(planes))

    def _draw_upright(
        self,
        target: np.ndarray,
        pixels: np.ndarray,
        placement: Placement,
        colour: np.ndarray | None,
    ) -> None:
        assert placement.spans is not None
        cv2, (across, down), (height, width) = self.cv2, placement.spans, target.shape[:2]
        window = self._halve(pixels[down.source, across.source], height, width)
        cv2.resize(window, (width, height), target)
        if across.is_flipped:
            cv2.flip(target, 1, target)
        if down.is_flipped:
            cv2.flip(target, 0, target)
        if colour is not None:
            cv2.transform(target, colour, target)

    def _draw_rotated(
        self,
        target: np.ndarray,
        pixels: np.ndarray,
        placement: Placement,
        colour: np.ndarray | None,
    ) -> None:
        cv2, (xs, ys, inside) = self.cv2, placement.source_points()
        pixels, (height, width) = self._halve(pixels, *placement.scaled_size), placement.sample.size
        xs, ys = xs * (pixels.shape[1] / width) - 0.5, ys * (pixels.shape[0] / height) - 0.5
        rotated = cv2.remap(pixels, xs, ys, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        if colour is not None:
            cv2.transform(rotated, colour, rotated)
        cv2.copyTo(rotated, inside.view(np.uint8), target)

    def _halve(self, pixels: np.ndarray, height: int, width: int) -> np.ndarray:
        """Until it is at most twice that size. Halving averages all pixels, so it antialiases."""
        while True:
            sides = pixels.shape[1], pixels.shape[0]
            halved = tuple(
                -(-side // 2) if side > _MOST_WITHOUT_ANTIALIASING * wanted else side
                for side, wanted in zip(sides, (width, height))
            )
            if halved == sides:
                return pixels
            pixels = self.cv2.resize(pixels, halved)


class _TorchKernels:
    def draw(
        self, canvas: Tensor, placements: Sequence[Placement], colour: np.ndarray | None
    ) -> None:
        fill_grey(canvas)
        for placement in placements:
            image, target = (
                placement.sample.image.detach(),
                canvas[:, placement.rows, placement.columns],
            )
            if placement.spans is None:
                rotated, inside = _sample_rotated(image, placement)
                _signed(target).copy_(
                    _signed(_recolour(rotated, colour)).where(inside, _signed(target))
                )
            else:
                across, down = placement.spans
                window = image[:, down.source, across.source]
                resized = _recolour(resample(window, (target.shape[1], target.shape[2])), colour)
                axes = [axis for axis, span in ((1, down), (2, across)) if span.is_flipped]
                target.copy_(_flip(resized, axes) if axes else resized)


def _sample_rotated(image: Tensor, placement: Placement) -> tuple[Tensor, Tensor]:
    (xs, ys, inside), (height, width) = placement.source_points(), placement.sample.size
    sides = zip(image.shape[1:], placement.scaled_size)
    if any(side > _MOST_WITHOUT_ANTIALIASING * wanted for side, wanted in sides):
        image = resample(image, placement.scaled_size)
    grid = torch.from_numpy(np.stack([xs * (2 / width) - 1, ys * (2 / height) - 1], axis=-1))
    values = F.grid_sample(
        image[None].float(), grid[None], padding_mode="border", align_corners=False
    )
    return _cast_like(values[0], image), torch.from_numpy(inside)


def _recolour(image: Tensor, colour: np.ndarray | None) -> Tensor:
    if colour is None:
        return image
    values = image.float()
    mixed = (torch.from_numpy(colour) @ values.flatten(1)).view(image.shape)
    if image.is_floating_point() and values.min() > -0.01:
        whites = (white for white in (1, 255) if values.max() < 1.01 * white)
        mixed.clamp_(0, next(whites, None))
    return _cast_like(mixed, image)


def _cast_like(values: Tensor, image: Tensor) -> Tensor:
    if image.is_floating_point():
        return values.to(image.dtype)
    limits = torch.iinfo(image.dtype)
    return values.round_().clamp_(limits.min, limits.max).to(image.dtype)


def _flip(image: Tensor, axes: list[int]) -> Tensor:
    return _signed(image).flip(axes).view(image.dtype)


def _signed(image: Tensor) -> Tensor:
    """A view that torch can flip and select from, which it cannot do for uint16."""
    return image.view(torch.int16) if image.dtype == torch.uint16 else image
