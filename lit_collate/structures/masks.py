"""One object's mask, as polygons, run lengths or pixels. Each is warped straight onto a canvas."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lit_collate.structures.affine import Size, Warp, Window

Box = tuple[float, float, float, float]


class Mask(ABC):
    size: Size
    """That of its image."""

    @property
    @abstractmethod
    def area(self) -> float: ...

    @property
    @abstractmethod
    def extent(self) -> Box:
        """The box around it. Zeros if it is empty."""

    @abstractmethod
    def _sample(self, warp: Warp, window: Window) -> np.ndarray:
        """Give its pixels in a window of the canvas."""

    def warp(self, warp: Warp) -> "Patch":
        """Give its pixels on the canvas. One that is only too small to hit a pixel gets one."""
        warp = warp.for_size(self.size)
        x1, y1, x2, y2 = warp.extent(self.extent)
        whole = Window(math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2))
        window = whole.within(warp.window)
        pixels = self._sample(warp, window)
        if window == whole and pixels.size and not pixels.any() and self.area:
            pixels[pixels.shape[0] // 2, pixels.shape[1] // 2] = 1
        return Patch(warp.canvas, window, pixels)

    def share_in(self, warped: "Mask", warp: Warp) -> float:
        """How much of it a warp has left in view, from 0 to 1. NaN if it is empty."""
        if not self.area:
            return math.nan
        warp = warp.for_size(self.size)
        (x1, y1, x2, y2), (left, top, right, bottom) = warp.extent(self.extent), warp.window
        if left <= x1 and x2 <= right and top <= y1 and y2 <= bottom:
            return 1  # counting the pixels of a small mask would only come near that
        return warped.area / (self.area * abs(warp.affine.determinant))

    def patch(self) -> "Patch":
        """Give its pixels at the size of its image."""
        return self.warp(Warp.stretch(self.size, self.size))


@dataclass(frozen=True, eq=False)
class Polygons(Mask):
    """The union of polygons. At its image's size it has the pixels that pycocotools gives it."""

    size: Size
    parts: Sequence[np.ndarray]
    """Each is ``(P, 2)`` points."""

    @cached_property
    def area(self) -> float:
        doubled = 0.0
        for part in self.parts:
            x, y = (part - part[:1]).T  # so the edge that closes it adds nothing
            doubled += abs(float(x[:-1] @ y[1:] - x[1:] @ y[:-1]))
        return doubled / 2

    @cached_property
    def extent(self) -> Box:
        if not len(self.parts):
            return 0, 0, 0, 0
        xs, ys = np.concatenate(self.parts).T.tolist()
        return min(xs), min(ys), max(xs), max(ys)

    def _sample(self, warp: Warp, window: Window) -> np.ndarray:
        from lit_collate.structures.kernels import fill_polygon

        pixels = np.zeros(window.size, np.uint8)
        for part in self.parts:
            fill_polygon(pixels, window.left, window.top, warp.affine.apply(part))
        return pixels


@dataclass(frozen=True, eq=False)
class RunLengths(Mask):
    """COCO's RLE: the lengths of the runs of 0 and of 1 in turn, going down each column."""

    size: Size
    counts: np.ndarray

    @property
    def area(self) -> float:
        return float(self.counts[1::2].sum())

    @cached_property
    def _ends(self) -> np.ndarray:
        return self.counts.cumsum(dtype=np.int64)

    @cached_property
    def extent(self) -> Box:
        height, lengths = self.size[0], self.counts[1::2]
        ends = self._ends[1::2][lengths > 0]
        if not len(ends):
            return 0, 0, 0, 0
        lefts, tops = np.divmod(ends - lengths[lengths > 0], height)
        rights, bottoms = np.divmod(ends - 1, height)
        top, bottom = (0, height) if (rights > lefts).any() else (tops.min(), bottoms.max() + 1)
        return int(lefts[0]), int(top), int(rights[-1]) + 1, int(bottom)

    def _sample(self, warp: Warp, window: Window) -> np.ndarray:
        (rows, columns), (height, width) = warp.sources(window), self.size
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        runs = self._ends.searchsorted((columns * height + rows).T, side="right").T
        return (runs & is_inside).astype(np.uint8, order="C")


@dataclass(frozen=True, eq=False)
class Patch(Mask):
    """The pixels in a window of the image. All others are 0."""

    size: Size
    window: Window
    pixels: np.ndarray

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Patch":
        """Cut the object out of a mask of ``(H, W)``."""
        window = _filled_window(pixels)
        return cls((pixels.shape[0], pixels.shape[1]), window, pixels[window.slices].copy())

    @property
    def area(self) -> float:
        return float(np.count_nonzero(self.pixels))

    @cached_property
    def extent(self) -> Box:
        filled, (left, top, _, _) = _filled_window(self.pixels), self.window
        if filled.is_empty:
            return 0, 0, 0, 0
        return left + filled.left, top + filled.top, left + filled.right, top + filled.bottom

    def patch(self) -> "Patch":
        return self

    def run_lengths(self) -> RunLengths:
        height, width = self.size
        changes = np.diff(self.pixels.T != 0, axis=1, prepend=False, append=False)
        columns, rows = changes.nonzero()
        places = (columns + self.window.left) * height + rows + self.window.top
        # A run that ends at the bottom of a column may go on at the top of the next.
        places, repeats = np.unique(places, return_counts=True)
        places = places[(repeats == 1) & (places < height * width)]
        return RunLengths(self.size, np.diff(places, prepend=0, append=height * width))

    def _sample(self, warp: Warp, window: Window) -> np.ndarray:
        (rows, columns), (height, width) = warp.sources(window), self.pixels.shape
        bordered = np.zeros((height + 2, width + 2), self.pixels.dtype)
        bordered[1:-1, 1:-1] = self.pixels
        rows, columns = rows + (1 - self.window.top), columns + (1 - self.window.left)
        if warp.affine.is_rotated:
            return bordered[rows.clip(0, height + 1), columns.clip(0, width + 1)]
        return bordered.take(rows[:, 0], axis=0, mode="clip").take(columns, axis=1, mode="clip")

    def __reduce__(self) -> tuple[object, ...]:
        """A mask of two values crosses from a worker with one bit for each pixel of its window."""
        value = self.pixels.max(initial=0)
        if np.count_nonzero(self.pixels == value) != self.area:
            return Patch, (self.size, self.window, self.pixels)
        return _unpack, (self.size, self.window, np.packbits(self.pixels != 0).tobytes(), value)


def _unpack(size: Size, window: Window, bits: bytes, value: np.generic) -> Patch:
    pixels = np.unpackbits(np.frombuffer(bits, np.uint8), count=math.prod(window.size))
    return Patch(size, window, pixels.reshape(window.size).astype(value.dtype, copy=False) * value)


def _filled_window(pixels: np.ndarray) -> Window:
    if not len(rows := np.flatnonzero(pixels.any(axis=1))):
        return Window(0, 0, 0, 0)
    columns = np.flatnonzero(pixels[rows[0] : rows[-1] + 1].any(axis=0))
    return Window(int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)


def mask_rows(masks: Iterable[Mask]) -> np.ndarray:
    """Put masks into an array with one row for each, which is indexed as any other field is."""
    return np.fromiter(masks, object)
