"""The square resize, and the record of it that leads back to the original image."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, get_args

import numpy as np

from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.affine import Affine, FlipPairs, Warp
from lit_collate.structures.affine import Size as Size

SizeLike = int | Sequence[int]
TargetSize = Size | Callable[[Size], Size]
"""The canvas that an image is decoded for, which may depend on its own size."""
Mode = Literal["letterbox", "stretch", "crop"]
MODES: tuple[Mode, ...] = get_args(Mode)


def as_size(size: SizeLike) -> Size:
    """Read an int (a square), a one-item list or a ``(height, width)`` pair."""
    listed = isinstance(size, list | tuple) or getattr(size, "ndim", 0) == 1
    sides: list[Any] = list(size) if listed else [size]  # type: ignore[arg-type]
    try:
        whole = [operator.index(side) for side in sides if not isinstance(side, bool)]
    except TypeError:
        whole = []
    if len(whole) != len(sides) or len(whole) not in (1, 2) or min(whole) < 1:
        raise INVALID_ARGUMENT.exception(
            f"size={size!r} is not a size. Pass a positive int for a square, or (height, width)."
        )
    return whole[0], whole[-1]


@dataclass(frozen=True)
class Geometry:
    """The map from an original image to a canvas: ``point * scale + shift``, in x and y."""

    original: Size
    canvas: Size
    content: Size
    """The part of the canvas, from its top-left corner, that holds the image."""
    scale: tuple[float, float] = (1.0, 1.0)
    shift: tuple[float, float] = (0.0, 0.0)

    @cached_property
    def scaled(self) -> Size:
        """The size of the whole image after scaling, before any crop."""
        return round(self.original[0] * self.scale[1]), round(self.original[1] * self.scale[0])

    @property
    def keeps_pixels(self) -> bool:
        """Whether the image is neither scaled nor cropped, but at most padded."""
        return self.original == self.scaled == self.content

    @property
    def affine(self) -> Affine:
        return Affine.upright(self.scale, self.shift)

    def frame(self, relative_to: str) -> Size:
        """What coordinates in 0..1 refer to: the ``"content"`` or the whole ``"canvas"``."""
        return self.content if relative_to == "content" else self.canvas

    def warp(self, mirrored: bool = False, flip_pairs: FlipPairs = ()) -> Warp:
        affine = Affine.mirror(self.original).then(self.affine) if mirrored else self.affine
        return Warp(affine, self.original, self.canvas, self.original, flip_pairs)

    def inverse_warp(self) -> Warp:
        return Warp(self.affine.inverse(), self.canvas, self.original, self.content)

    def apply(self, boxes: np.ndarray) -> np.ndarray:
        """Move ``(N, 4)`` boxes from original pixels to the canvas."""
        return self.affine.apply(boxes.reshape(-1, 2)).reshape(-1, 4).astype(np.float32)

    def then(self, later: "Geometry") -> "Geometry":
        """The geometry of this step followed by ``later``."""
        (sx, sy), (dx, dy) = later.scale, later.shift
        height = min(later.content[0], max(1, round(self.content[0] * sy + dy)))
        width = min(later.content[1], max(1, round(self.content[1] * sx + dx)))
        return Geometry(
            self.original,
            later.canvas,
            (height, width),
            (self.scale[0] * sx, self.scale[1] * sy),
            (self.shift[0] * sx + dx, self.shift[1] * sy + dy),
        )


@lru_cache(maxsize=4096)
def padding_geometry(original: Size, canvas: Size) -> Geometry:
    """An image laid as it is in the top-left corner of a canvas."""
    return Geometry(original, canvas, original)


@lru_cache(maxsize=4096)
def resize_geometry(original: Size, canvas: Size, mode: Mode) -> Geometry:
    """The square resize. Boxes use the scales that result after rounding to whole pixels.

    A letterbox sits top-left, not centred: models of the DETR family measure the image along the
    first row and column of the pixel mask, and a centred one gives Deformable DETR NaN boxes.
    """
    height, width = canvas
    if mode != "stretch":
        pick = min if mode == "letterbox" else max
        ratio = pick(canvas[0] / original[0], canvas[1] / original[1])
        height, width = (max(1, int(side * ratio + 0.5)) for side in original)
    top, left = max(0, height - canvas[0]) // 2, max(0, width - canvas[1]) // 2
    return Geometry(
        original,
        canvas,
        content=(min(height, canvas[0]), min(width, canvas[1])),
        scale=(width / original[1], height / original[0]),
        shift=(-left, -top),
    )
