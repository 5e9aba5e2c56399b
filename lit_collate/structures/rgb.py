"""Convert any PIL image to 8-bit RGB."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

_NARROW = 1 / 16
"""A 12-bit image that is stored as 16 bits uses this share of their range."""
_BLOCK = 2048
"""A larger PIL image is converted in squares of this side, since each step makes a copy."""


def rgb_array(image: Image.Image) -> np.ndarray:
    """Any PIL image as ``(H, W, 3)`` uint8. Alpha is dropped; 16 bits are scaled, not clipped.

    Values that scaling would make one flat grey are stretched to 0..255. So are those in a narrow
    band above black, as a thermal camera's are. A 12-bit image or a dark frame is only scaled.
    """
    is_wide = image.mode.startswith("I") or image.mode == "F"
    levels = _black_and_span(image) if is_wide else None
    if max(image.size) <= _BLOCK:
        return np.array(_as_rgb(image, levels))
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for left, top, block in _blocks(image):
        pixels[top : top + _BLOCK, left : left + _BLOCK] = np.asarray(_as_rgb(block, levels))
    return pixels


def _blocks(image: Image.Image) -> Iterator[tuple[int, int, Image.Image]]:
    for top in range(0, image.height, _BLOCK):
        for left in range(0, image.width, _BLOCK):
            right, bottom = min(left + _BLOCK, image.width), min(top + _BLOCK, image.height)
            yield left, top, image.crop((left, top, right, bottom))


def _values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, np.float32))


def _black_and_span(image: Image.Image) -> tuple[float, float]:
    """Choose the value that becomes 0, and how far above it lies the one that becomes 255."""
    blocks = (_values(block) for *_, block in _blocks(image))
    ends = np.array([(values.min(), values.max()) for values in blocks])
    low, high, span = float(ends.min()), float(ends.max()), float(np.ptp(ends))
    top = 65535 if image.mode.startswith("I;16") or high > 255 else 255
    if image.mode == "F" and high <= 1:
        top = 1
    if span and top != 255 and (span <= top / 255 or span <= _NARROW * top < low):
        return low, span
    return 0, top


def _as_rgb(image: Image.Image, levels: tuple[float, float] | None) -> Image.Image:
    if levels is not None:
        values = (_values(image) - levels[0]) * (255 / levels[1])
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
