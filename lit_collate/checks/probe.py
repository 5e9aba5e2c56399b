"""The probe: loading samples more than once, to see that their annotations move with the image.

Two loads with the same boxes, masks, keypoints or corners are compared by the direction of their
edges, which colour changes, blur and noise leave in place. Being different is not enough: some
flip, rotation, zoom or shift has to fit clearly better than no movement. ``benchmarks/probe.py``
measures how well that works.
"""

import itertools
import math
from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate, pad

from lit_collate.checks.reloading import Reloader
from lit_collate.checks.shape_rules import shapes_of
from lit_collate.inputs.batch_view import SampleView
from lit_collate.problems import Code, Problem, SampleRef
from lit_collate.structures.fields import extents
from lit_collate.structures.pixels import is_channels_last

_MAX_LOADS = 48
_LOADS_PER_SAMPLE = 4

BOXES_LEFT_BEHIND = Code(
    "boxes-left-behind",
    "error",
    meaning="A random transform moves the image and not its boxes, masks, keypoints or corners.",
    fix="Transform both together: `image, target = transforms(image, target)`, with the boxes as "
    "`tv_tensors.BoundingBoxes`, masks as `tv_tensors.Mask`, and points as `tv_tensors.KeyPoints`.",
)

_WRAPPERS = {
    "boxes": "BoundingBoxes",
    "masks": "Mask",
    "keypoints": "KeyPoints",
    "corners": "KeyPoints",
}

_FINE_SIDE = 128
_SIDE, _MARGIN = 48, 8
"""The search runs on thumbnails of this side, with a margin to rotate and shift them in."""
_CANVAS = _SIDE + 2 * _MARGIN
_PEAK_IN_PLACE = 0.1
"""Fine detail that lines up this much better in place than nearby has stayed, even if most of the
image is covered."""
_LEAST_FIT, _LEAST_GAIN = 0.3, 0.15
_LEAST_BOX_SHIFT = 2.0
"""In a thumbnail's pixels. A motion blur shifts an image a little."""
_CLEAR_GAIN, _CLEAR_BOX_SHIFT = 0.45, 4.0


class ProbeResult(NamedTuple):
    problems: list[Problem]
    images: int
    """How many different images were loaded more than once."""


class _Load(NamedTuple):
    ref: SampleRef
    image: Tensor
    extents: dict[str, np.ndarray]
    """The boxes, and the box around each row of the masks, keypoints and corners."""


def probe(reloader: Reloader) -> ProbeResult:
    """Load samples repeatedly, until there is clear evidence or the time or the loads run out."""
    evidence = 0
    repeated: set[int] = set()
    seeds = iter(range(_MAX_LOADS))
    for position in itertools.islice(itertools.cycle(reloader.spread(_MAX_LOADS)), _MAX_LOADS):
        earlier: list[_Load] = []
        for load in _loads(reloader, position, seeds):
            if earlier:
                repeated.add(position)
            twin = next((one for one in reversed(earlier) if _unmoved(one, load)), None)
            if twin is not None and not torch.equal(twin.image, load.image):
                names = _unmoved(twin, load)
                boxes = np.concatenate([load.extents[name] for name in names])
                evidence += _compare(twin.image, load.image, torch.from_numpy(boxes))
                if evidence >= Evidence.CLEAR:
                    return ProbeResult([_problem(load.ref, names)], len(repeated))
            earlier.append(load)
    return ProbeResult([], len(repeated))


def _problem(ref: SampleRef, names: list[str]) -> Problem:
    left = " and ".join(names)
    wrapped = " and ".join(f"the {name} as tv_tensors.{_WRAPPERS[name]}" for name in names)
    return BOXES_LEFT_BEHIND.error(
        f"{ref} of the dataset was loaded more than once, and its image moved while its {left} did "
        "not. A random flip, crop or rotation is applied without them.\n"
        f"Pass them through with it: image, target = transforms(image, target), with {wrapped}.",
        ref,
    )


def _loads(reloader: Reloader, position: int, seeds: Iterator[int]) -> Iterator[_Load]:
    """Load one sample with several seeds. One with no boxes is loaded only once."""
    for seed in itertools.islice(seeds, _LOADS_PER_SAMPLE):
        samples = reloader.load(position, seed) if reloader.has_time else []
        if not samples or (load := _as_load(samples[0])) is None:
            return
        yield load


def _as_load(sample: SampleView) -> _Load | None:
    image, boxes = sample.image, sample.corners()
    if boxes is None or not len(boxes) or image.ndim != 3 or not image.numel():
        return None
    if is_channels_last(tuple(image.shape)):
        image = image.permute(2, 0, 1)
    around = {name: extents(name, rows) for name, rows in shapes_of(sample).items()}
    # The image and the boxes are copied, since the next load may write into them.
    return _Load(sample.ref, image.clone(), {"boxes": boxes.copy(), **around})


def _unmoved(one: _Load, other: _Load) -> list[str]:
    """Name the annotations that are in the same place in both loads."""
    return [
        name
        for name, boxes in one.extents.items()
        if (others := other.extents.get(name)) is not None
        and boxes.any()
        and boxes.shape == others.shape
        and np.allclose(boxes, others, atol=1e-3)
    ]


class Evidence(IntEnum):
    """How sure it is that boxes were left behind. Three weak signs add up to a clear one."""

    NONE = 0
    WEAK = 1
    CLEAR = 3


@torch.no_grad()
def _compare(first: Tensor, second: Tensor, boxes: Tensor) -> Evidence:
    """Judge whether two ``(C, H, W)`` images differ by a movement that should move ``boxes``."""
    longest = max(*first.shape[1:], *second.shape[1:])
    if _has_detail_in_place(first, second, longest):
        return Evidence.NONE
    scale = _SIDE / longest
    target = _edge_directions(_thumbnail(first, scale, _SIDE))
    candidates = _edge_directions(_moved_every_way(_thumbnail(second, scale, _SIDE)))
    fits = _fit_by_shift(target, candidates)
    gain = fits.max() - _around_no_shift(fits[0], 1).max()
    if not (fits.max() > _LEAST_FIT and gain > _LEAST_GAIN):
        return Evidence.NONE
    movement, down, right = torch.unravel_index(fits.argmax(), fits.shape)
    shift = (torch.stack([right, down]) + _CANVAS // 2) % _CANVAS - _CANVAS // 2
    size = torch.tensor([first.shape[2], first.shape[1]]) * scale
    box_shift = _box_shift(boxes.float().cpu() * scale, size, _movements()[movement], shift)
    if gain > _CLEAR_GAIN and box_shift > _CLEAR_BOX_SHIFT:
        return Evidence.CLEAR
    return Evidence.WEAK if box_shift > _LEAST_BOX_SHIFT else Evidence.NONE


def _has_detail_in_place(first: Tensor, second: Tensor, longest: int) -> bool:
    side = min(_FINE_SIDE, longest)
    one, other = (_edge_directions(_thumbnail(x, side / longest, side)) for x in (first, second))
    fits = _around_no_shift(_fit_by_shift(one, other), 3)
    in_place, ring = fits[3, 3], torch.cat([fits[0], fits[-1], fits[:, 0], fits[:, -1]])
    return bool(in_place - ring.max() > _PEAK_IN_PLACE)


def _thumbnail(image: Tensor, scale: float, side: int) -> Tensor:
    """A small grey copy in a square with a margin. The padding is NaN, and so has no edges."""
    grey = image.cpu().float().mean(dim=0)
    height, width = (max(1, round(length * scale)) for length in grey.shape)
    small = interpolate(grey[None, None], (height, width), mode="bilinear", antialias=True)[0, 0]
    small = (small - small.mean()) / (small.std() + 1e-6)
    borders = (_MARGIN, _MARGIN + side - width, _MARGIN, _MARGIN + side - height)
    return pad(small, borders, value=math.nan)


def _edge_directions(images: Tensor) -> Tensor:
    """A complex number per pixel. Squaring makes dark-to-light the same as light-to-dark."""
    across = (images.roll(-1, -1) - images.roll(1, -1)).nan_to_num()
    down = (images.roll(-1, -2) - images.roll(1, -2)).nan_to_num()
    strength = across.square() + down.square() + 1e-3
    real, imaginary = (across.square() - down.square()) / strength, 2 * across * down / strength
    norm = (real.square() + imaginary.square()).sum(dim=(-2, -1), keepdim=True).sqrt() + 1e-6
    return torch.complex(real / norm, imaginary / norm)


def _fit_by_shift(target: Tensor, candidates: Tensor) -> Tensor:
    """The correlation, at most 1, for every shift of each candidate. Shifts wrap around."""
    return torch.fft.ifft2(torch.fft.fft2(target) * torch.fft.fft2(candidates).conj()).real


def _around_no_shift(fits: Tensor, reach: int) -> Tensor:
    return fits.roll((reach, reach), (0, 1))[: 2 * reach + 1, : 2 * reach + 1]


@cache
def _movements() -> Tensor:
    """2 x 2 matrices about the centre: no movement first, then flips, rotations and zooms."""
    matrices: list[list[list[float]]] = [[[1, 0], [0, 1]]]
    matrices += [[[-1, 0], [0, 1]], [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1], [-1, 0]]]
    for degrees in range(6, 360, 6):
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        matrices.append([[cos, -sin], [sin, cos]])
    for across, down in itertools.product(range(-4, 5), repeat=2):
        if abs(across - down) <= 2:
            matrices.append([[1.13**across, 0], [0, 1.13**down]])
    return torch.tensor(matrices, dtype=torch.float32)


def _moved_every_way(image: Tensor) -> Tensor:
    count = len(_movements())
    grid = affine_grid(pad(_movements(), (0, 1)), [count, 1, _CANVAS, _CANVAS], align_corners=False)
    images = image.expand(count, 1, -1, -1)
    return grid_sample(images, grid, padding_mode="border", align_corners=False)[:, 0]


def _box_shift(boxes: Tensor, size: Tensor, matrix: Tensor, shift: Tensor) -> float:
    """The furthest that the movement takes a side of a box.

    A side on the image's border does not count, since it may have been clipped there.
    """
    corners = boxes[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2) - _SIDE / 2
    moved = corners @ matrix.inverse().T + shift + _SIDE / 2
    sides = torch.cat([moved.amin(dim=1), moved.amax(dim=1)], dim=1)
    is_inside = (boxes > 1) & (boxes < size.repeat(2) - 1)
    return float(((sides - boxes).abs() * is_inside).max())
