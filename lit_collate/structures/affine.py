"""The one affine warp, which takes an image and its annotations onto a canvas."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

Size = tuple[int, int]
"""Height and width."""
FlipPairs = Sequence[Sequence[int]]
"""The positions of the keypoints that swap in a mirror, such as the left and the right eye."""


class Affine(NamedTuple):
    """Takes ``x, y`` to ``xx * x + xy * y + dx`` and ``yx * x + yy * y + dy``.

    The corner of the first pixel is 0, 0. For so few numbers, plain floats are fastest.
    """

    xx: float = 1.0
    xy: float = 0.0
    dx: float = 0.0
    yx: float = 0.0
    yy: float = 1.0
    dy: float = 0.0

    @classmethod
    def upright(cls, scale: Sequence[float], shift: Sequence[float] = (0, 0)) -> Self:
        """Scale and then shift. Both are given in x and y."""
        return cls(float(scale[0]), 0.0, float(shift[0]), 0.0, float(scale[1]), float(shift[1]))

    @classmethod
    def mirror(cls, size: Size, across: bool = True, down: bool = False) -> Self:
        """Flip an image of this size."""
        return cls.upright((1 - 2 * across, 1 - 2 * down), (size[1] * across, size[0] * down))

    @classmethod
    def about(cls, x: float, y: float, zoom: float, radians: float) -> Self:
        """Zoom and rotate about a point."""
        cos, sin = zoom * math.cos(radians), zoom * math.sin(radians)
        return cls(cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y)

    @property
    def is_rotated(self) -> bool:
        return bool(self.xy or self.yx)

    @property
    def determinant(self) -> float:
        """The factor by which areas change. It is negative in a mirror."""
        return self.xx * self.yy - self.xy * self.yx

    def then(self, later: "Affine") -> "Affine":
        xx, xy, dx, yx, yy, dy = self
        return Affine(
            later.xx * xx + later.xy * yx,
            later.xx * xy + later.xy * yy,
            later.xx * dx + later.xy * dy + later.dx,
            later.yx * xx + later.yy * yx,
            later.yx * xy + later.yy * yy,
            later.yx * dx + later.yy * dy + later.dy,
        )

    def inverse(self) -> "Affine":
        area = self.determinant
        xx, xy, yx, yy = self.yy / area, -self.xy / area, -self.yx / area, self.xx / area
        dx, dy = -xx * self.dx - xy * self.dy, -yx * self.dx - yy * self.dy
        return Affine(xx, xy, dx, yx, yy, dy)

    def apply(self, points: np.ndarray) -> np.ndarray:
        """Move points of ``(..., 2)``."""
        return points @ [[self.xx, self.yx], [self.xy, self.yy]] + (self.dx, self.dy)


_UNMOVED = Affine()


class Window(NamedTuple):
    """A box of whole pixels."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def is_empty(self) -> bool:
        return self.right <= self.left or self.bottom <= self.top

    def within(self, other: "Window") -> "Window":
        left, top = max(self.left, other.left), max(self.top, other.top)
        right, bottom = min(self.right, other.right), min(self.bottom, other.bottom)
        return Window(left, top, max(left, right), max(top, bottom))


class Warp:
    """Where an image lands on a canvas. Its pixels and all its annotations follow this.

    Attributes:
        frame: the size of the image that the affine map starts from.
        content: the part of the frame, from its top-left corner, that is not padding.
        window: the pixels of the canvas that the image fills, or that lie around it if it is
            rotated.
    """

    __slots__ = ("affine", "canvas", "content", "flip_pairs", "frame", "window")

    def __init__(
        self,
        affine: Affine,
        frame: Size,
        canvas: Size,
        content: tuple[float, float],
        flip_pairs: FlipPairs = (),
        window: Window | None = None,
    ) -> None:
        self.affine, self.frame, self.canvas = affine, frame, canvas
        self.content, self.flip_pairs = content, flip_pairs
        self.window = window or self._find_window()

    @classmethod
    def stretch(cls, frame: Size, canvas: Size) -> Self:
        scale = canvas[1] / frame[1], canvas[0] / frame[0]
        return cls(Affine.upright(scale), frame, canvas, frame)

    def _find_window(self) -> Window:
        x1, y1, x2, y2 = self.extent((0, 0, self.content[1], self.content[0]))
        left, top = max(round(x1), 0), max(round(y1), 0)
        right, bottom = min(round(x2), self.canvas[1]), min(round(y2), self.canvas[0])
        return Window(left, top, max(left, right), max(top, bottom))

    @property
    def only_pads(self) -> bool:
        return self.affine == _UNMOVED and self.window.size == self.frame

    def extent(self, box: Sequence[float]) -> tuple[float, float, float, float]:
        """Give the box around a box of the frame, once that is on the canvas."""
        xx, xy, dx, yx, yy, dy = self.affine
        x1, y1, x2, y2 = box
        xs = sorted((xx * x1 + xy * y1, xx * x1 + xy * y2, xx * x2 + xy * y1, xx * x2 + xy * y2))
        ys = sorted((yx * x1 + yy * y1, yx * x1 + yy * y2, yx * x2 + yy * y1, yx * x2 + yy * y2))
        return xs[0] + dx, ys[0] + dy, xs[-1] + dx, ys[-1] + dy

    def for_size(self, size: Size) -> "Warp":
        """Give the same warp for a copy of the image at another size, such as a cached one.

        It keeps the window, so that rounding cannot move that.
        """
        if size == self.frame:
            return self
        across, down = self.frame[1] / size[1], self.frame[0] / size[0]
        xx, xy, dx, yx, yy, dy = self.affine
        affine = Affine(xx * across, xy * down, dx, yx * across, yy * down, dy)
        content = self.content[0] / down, self.content[1] / across
        return Warp(affine, size, self.canvas, content, self.flip_pairs, self.window)

    def sources(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Give the row and the column of the frame under each pixel's centre. They broadcast."""
        xx, xy, dx, yx, yy, dy = self.affine.inverse()
        x = np.arange(window.left, window.right) + 0.5
        y = np.arange(window.top, window.bottom)[:, None] + 0.5
        rows, columns = yy * y + dy, xx * x + dx
        if self.affine.is_rotated:
            rows, columns = rows + yx * x, columns + xy * y
        return np.floor(rows).astype(np.intp), np.floor(columns).astype(np.intp)


class RowWarps(NamedTuple):
    """The warp of each object of a batch, so that a field is moved in one pass."""

    warps: Sequence[Warp]
    owners: np.ndarray
    """For each row, the position of its warp."""
    matrices: np.ndarray
    windows: np.ndarray

    @classmethod
    def of(cls, warps: Sequence[Warp], counts: Sequence[int]) -> Self:
        """``counts`` is the number of rows that each warp has."""
        owners = np.arange(len(warps)).repeat(counts)
        matrices = np.array([value for warp in warps for value in warp.affine]).reshape(-1, 2, 3)
        windows = np.array([side for warp in warps for side in warp.window]).reshape(-1, 4)
        return cls(warps, owners, matrices[owners], windows[owners])

    def each(self) -> list[Warp]:
        return [self.warps[owner] for owner in self.owners.tolist()]

    def select(self, rows: np.ndarray) -> "RowWarps":
        return RowWarps(self.warps, self.owners[rows], self.matrices[rows], self.windows[rows])

    @property
    def are_rotated(self) -> np.ndarray:
        return self.matrices[:, 0, 1] != 0

    def apply(self, points: np.ndarray) -> np.ndarray:
        """Move points of ``(N, K, 2)``."""
        return points @ self.matrices[:, :, :2].transpose(0, 2, 1) + self.matrices[:, None, :, 2]
