"""Whether large images are cut into tiles, how large those are, and where they lie."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.affine import Size
from lit_collate.structures.boxes import box_areas
from lit_collate.structures.geometry import Geometry

if TYPE_CHECKING:
    from torch import Tensor

Tile = Literal["auto", False] | int
"""What ``tile=`` takes. A number is a tile's longer side, in the image's own pixels."""

OVERLAP = 0.2
"""The least share of a tile that its neighbour in the grid sees too."""
_LEAST_SIDE = 16

# An object's size is the square root of its box's area, in pixels.
SPECK = 4
"""On the canvas, no detector learns a smaller object."""
SMALL = 12
"""A smaller one is learnt badly, which is worth tiles if the images are large."""
LARGE_IMAGE = 1000
_AIM = 24
"""The size at which tiles show the typical object, unless it would have to be enlarged."""

_WHOLE_SHARE, _BACKGROUND_SHARE = 0.1, 0.2
"""Of the training windows. The others lie around an object. An epoch shows an image whole
about once at most, since that costs as much as all of its other windows."""


def check_tile(tile: object) -> None:
    is_side = isinstance(tile, int | np.integer) and tile >= _LEAST_SIDE
    if not (is_side or tile is False or tile == "auto"):
        raise INVALID_ARGUMENT.exception(
            f"tile={tile!r} must be \"auto\", False, or a tile's side in the image's own pixels, "
            f"from {_LEAST_SIDE} up."
        )


def choose_side(objects: np.ndarray, images: np.ndarray, canvas: Size) -> int | None:
    """Give the side of tiles in which the typical object can be learnt. None if it needs none.

    ``objects`` are the sizes of boxes, and ``images`` the height and width of each one's image.
    """
    if not len(objects):
        return None
    shrunk = float(np.median(objects * (np.divide(canvas, images)).min(axis=1)))
    typical, length = float(np.median(objects)), float(np.median(images.max(axis=1)))
    if shrunk >= (SMALL if length >= LARGE_IMAGE else SPECK) or shrunk > typical / 1.5:
        return None
    aim = min(_AIM, max(typical, SMALL))
    side = max(1, round(max(canvas) * typical / aim / _LEAST_SIDE)) * _LEAST_SIDE
    return side if side < length else None


def side_for(images: list[tuple[Size, np.ndarray]], canvas: Size) -> int | None:
    """`choose_side` for images that are given as their size and their boxes."""
    if not images:
        return None
    sizes, boxes = zip(*images)
    objects = np.sqrt(box_areas(np.concatenate(boxes)))
    return choose_side(objects, np.repeat(sizes, list(map(len, boxes)), axis=0), canvas)


@dataclass(frozen=True)
class Tiling:
    """Tiles that fill a canvas. Each shows ``side`` pixels of the image along its longer side."""

    side: int
    canvas: Size

    def scaled(self, size: Size) -> Size:
        """The size of a whole image at the scale of its tiles."""
        scale = max(self.canvas) / self.side
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))

    def kept(self, size: Size) -> Size:
        """The size at which an image is held while its tiles are cut. It is never enlarged."""
        return min(size, self.scaled(size))

    def decoded_for(self, size: Size) -> Size:
        """The size to which an image is going to be resized."""
        return self.kept(size) if self.cuts(size) else self.canvas

    def kept_pixels(self, size: Size) -> int:
        return math.prod(self.kept(size)) if self.cuts(size) else 0

    def cuts(self, size: Size) -> bool:
        """Whether an image is larger than one tile. Others are only resized."""
        return any(length > most for length, most in zip(self.scaled(size), self.canvas))

    def window_count(self, size: Size) -> float:
        """How many training windows cover about the whole of an image."""
        sides = zip(self.scaled(size), self.canvas)
        tiles = math.prod(max(1, length / most) for length, most in sides)
        return min(tiles / (1 - _WHOLE_SHARE), tiles + 1) if self.cuts(size) else 1

    def most_objects(self, size: Size, boxes: np.ndarray) -> int:
        """The most of an image's boxes that one tile of its grid shows."""
        if not self.cuts(size):
            return len(boxes)
        in_view = []
        for axis, length, tile in zip((1, 0), self.scaled(size), self.canvas):
            low, high = boxes[:, axis::2].T * length / size[1 - axis]
            starts = np.array(_starts(length, tile))[:, None]
            in_view.append(((high > starts) & (low < starts + tile)).astype(np.float32))
        return int((in_view[0] @ in_view[1].T).max())

    def grid(self, size: Size) -> list[Geometry]:
        """List an image's overlapping tiles, row by row."""
        tops, lefts = map(_starts, self.scaled(size), self.canvas)
        return [self._at(size, left, top) for top in tops for left in lefts]

    def draw_window(self, size: Size, boxes: np.ndarray, rng: random.Random) -> Geometry | None:
        """Choose a training window. None is the whole image, where large objects are learnt."""
        chance = rng.random()
        if not self.cuts(size) or chance < min(_WHOLE_SHARE, 1 / self.window_count(size)):
            return None
        scaled, canvas = np.array(self.scaled(size)[::-1]), np.array(self.canvas[::-1])
        last = (scaled - canvas).clip(min=0)
        ends = -canvas / 4, last + canvas / 4  # or the borders would hardly ever be in view
        if len(boxes) and chance >= _WHOLE_SHARE + _BACKGROUND_SHARE:
            low, high = boxes[rng.randrange(len(boxes))].reshape(2, 2) * scaled / size[::-1]
            ends = high - canvas, low
        left, top = (round(rng.uniform(*pair)) for pair in zip(*ends))
        return self._at(size, min(max(left, 0), int(last[0])), min(max(top, 0), int(last[1])))

    def _at(self, size: Size, left: int, top: int) -> Geometry:
        height, width = self.scaled(size)
        content = min(height, self.canvas[0]), min(width, self.canvas[1])
        return Geometry(
            size, self.canvas, content, (width / size[1], height / size[0]), (-left, -top)
        )


def _starts(length: int, tile: int) -> list[int]:
    last = max(0, length - tile)
    count = 1 + math.ceil(last / (tile * (1 - OVERLAP)))
    return np.linspace(0, last, count).round().astype(int).tolist()


@dataclass(eq=False)
class Tiles:
    """What a sample that is scored or predicted on carries beside its whole view."""

    image: "Tensor"
    """The whole image, from which the tiles are cut."""
    grid: list[Geometry]
    """From the frame that the whole view was resized from, to each tile's canvas."""
    earlier: Geometry | None = None
    """From the original image to that frame, if a transform has moved it."""
    finish: Callable[["Tensor"], "Tensor"] | None = None
    """Does to a stack of tiles what a framework's own steps did to the resized whole view."""
    were_run: bool = False
