"""The square resize as tensor operations, so that one exported graph takes images of any size.

It gives the numbers of `resize_geometry` and the pixels of `warp_image`. Tests hold it to both.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lit_collate.structures.canvases import STRIDE, rect_canvases
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.resampling import GREY
from lit_collate.structures.torch_private import check_in_trace

_BLOCK = 4
"""So many lines are made by one matrix product. They share source lines, which are read once."""


class Placement(NamedTuple):
    """Where an image lies on the canvas. Each tensor is int64, and holds a height and a width."""

    size: Size
    """The image's own size. In a trace these are symbols, which can give a tensor its shape."""
    canvas: Size
    original: Tensor
    """The same as ``size``."""
    scaled: Tensor
    """The size of the whole image after scaling, before any crop."""
    cropped: Tensor
    """How much of that is cut off, above and to the left."""
    content: Tensor
    """The part of the canvas, from its top-left corner, that holds the image."""

    def mask(self) -> Tensor:
        """Tell for each pixel of the canvas whether it holds the image."""
        rows, columns = map(torch.arange, self.canvas)
        return (rows[:, None] < self.content[0]) & (columns < self.content[1])

    def undo(self, points: Tensor) -> Tensor:
        """Move points of ``(..., 2)``, in x and y, from the canvas to the image's own pixels."""
        scale = self.scaled.float() / self.original.float()
        return (points + self.cropped.float().flip(0)) / scale.flip(0)


def place(size: Size, canvas: Size, mode: Mode) -> Placement:
    original = torch.stack([torch.full((), side, dtype=torch.int64) for side in size])
    scaled = limit = torch.tensor(canvas)
    if mode != "stretch":
        ratios = limit.double() / original.double()  # float32 would round some sizes the other way
        ratio = ratios.min() if mode == "letterbox" else ratios.max()
        scaled = (original.double() * ratio + 0.5).long().clamp(min=1)
    content = torch.minimum(scaled, limit)
    return Placement(size, canvas, original, scaled, (scaled - content) // 2, content)


def fit_canvas(placement: Placement) -> Placement:
    """Cut the canvas as `rect_canvas` does. In a trace its sides become symbols."""
    canvases = torch.tensor(rect_canvases(placement.canvas))
    scales = (canvases * placement.original.flip(0)).amin(dim=1)
    first = (scales < scales[-1]).long().argmin(dim=0, keepdim=True)
    chosen = canvases.index_select(0, first)[0]
    sides: list[Any] = []  # symbols, in a trace
    for axis, lengths in enumerate(map(set, zip(*rect_canvases(placement.canvas)))):
        # A trace can follow the sizes of the model's feature maps if it knows this factor.
        step = math.gcd(STRIDE, *lengths)
        count = (chosen[axis] // step).item() if len(lengths) > 1 else max(lengths) // step
        check_in_trace(count >= min(lengths) // step)
        check_in_trace(count <= max(lengths) // step)
        sides.append(count * step)
    return placement._replace(canvas=(sides[0], sides[1]))


def draw(image: Tensor, placement: Placement) -> Tensor:
    """Draw a uint8 image of ``(H, W, C)`` on a grey canvas of ``(C, H, W)``, as whole floats."""
    columns = _resize_axis(image, placement, 0)
    pixels = (_resize_axis(columns, placement, 1) + 0.5).floor()
    (height, width), (_, rows, across) = placement.canvas, pixels.shape
    fitted = F.pad(pixels, (0, width - across, 0, height - rows))
    fitted = fitted.reshape(image.shape[2], height, width)  # tells a trace that the size is fixed
    return torch.where(placement.mask(), fitted, GREY)


def _resize_axis(lines: Tensor, placement: Placement, axis: int) -> Tensor:
    """Resize the first of three dimensions, which is this axis of the image, and make it the last.

    So both passes read whole lines, and transpose a plain matrix. Runtimes do that fastest.
    The last block is filled up with copies of the last line.
    """
    sources, weights = _filter(placement, axis)
    (blocks, taps), (_, second, third) = sources.shape, lines.shape
    taken = lines.index_select(0, sources.flatten()).reshape(blocks, taps, second * third)
    mixed = torch.bmm(weights, taken.float()).flatten(0, 1)
    return mixed.t().reshape(second, third, blocks * _BLOCK)


def _filter(placement: Placement, axis: int) -> tuple[Tensor, Tensor]:
    """Give the source pixels of each block along an axis, and their weights for each of its pixels.

    The filter is a triangle, which widens as the image shrinks. ONNX's Resize is not used, since
    not every runtime antialiases, and it would scale all of an image before a crop.
    """
    length, content = placement.original[axis], placement.content[axis]
    step = length.double() / placement.scaled[axis].double()
    radius = torch.maximum(step, torch.ones_like(step))
    pixels = _count_to((content + _BLOCK - 1) // _BLOCK)[:, None] * _BLOCK + torch.arange(_BLOCK)
    pixels = torch.minimum(pixels, content - 1) + placement.cropped[axis]
    centres = (pixels.double() + 0.5) * step
    taps = torch.minimum(((_BLOCK - 1) * step + 2 * radius).long() + 1, length)
    firsts = torch.minimum((centres[:, :1] - radius + 0.5).long().clamp(min=0), length - taps)
    sources = firsts + _count_to(taps)
    distances = (sources.double()[:, None] + 0.5 - centres[..., None]) / radius
    weights = (1 - distances.float().abs()).clamp(min=0)
    return sources, weights / weights.sum(dim=2, keepdim=True)


def _count_to(count: Tensor) -> Tensor:
    return torch.arange(count.item())
