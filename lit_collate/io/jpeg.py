"""Decoding ordinary JPEGs with simplejpeg: it is as fast as any decoder that installs without
clashes, and it releases the GIL."""

import re

import numpy as np
import simplejpeg

from lit_collate.io.limits import MAX_PIXELS
from lit_collate.structures.geometry import Mode, Size, resize_geometry

_DAMAGE = re.compile(r"premature end|bad huffman|bad arithmetic|instead of rst", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_MAX_STRAY_BYTES = 16


class CorruptJPEGError(ValueError):
    """The pixel data is damaged. A lenient decoder gives a picture that is wrong from there on."""


def plain_size(data: bytes) -> Size | None:
    """The stored size of a grey or colour JPEG within the limit; None for anything else."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # the second for rare kinds of chroma subsampling
        return None
    plain = colours in ("YCbCr", "Gray", "RGB") and height * width <= MAX_PIXELS
    return (height, width) if plain else None


def reduction(size: Size, canvas: Size, mode: Mode) -> int:
    """By how much the decoder may shrink an image that is resized afterwards."""
    needed = resize_geometry(size, canvas, mode).scaled
    ratio = min(size[0] / needed[0], size[1] / needed[1])
    # An eighth skips the inverse DCT altogether. That is worth falling 3% short of the size, as
    # 12 megapixels do of 512 px, where whole blocks keep every pixel in its place.
    if ratio >= 8 * 0.97 and not size[0] % 8 and not size[1] % 8:
        return 8
    # Otherwise spare pixels keep the shift from a partial last block well under one.
    return next((factor for factor in (8, 4, 2) if 1.5 * factor <= ratio), 1)


def decode(data: bytes, stored: Size, factor: int) -> np.ndarray | None:
    """None for a flaw that leaves the pixels whole, which Pillow then reads."""
    height, width = (-(-side // factor) for side in stored)
    try:
        pixels = simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
    except ValueError as error:
        if _spoils_pixels(str(error), data):
            raise CorruptJPEGError(str(error)) from None
        return None
    if pixels.shape[:2] != (height, width):  # a tiny image, which it has shrunk further
        return None
    # A last row or column that stands for under half of its pixels would shift the picture.
    return pixels[: round(stored[0] / factor), : round(stored[1] / factor)]


def _spoils_pixels(message: str, data: bytes) -> bool:
    """Damage may also make the picture end before its data does. Cameras only pad the data."""
    if (left_over := _LEFT_OVER.search(message)) is None:
        return _DAMAGE.search(message) is not None
    count, end = int(left_over[1]), data.rfind(b"\xff\xd9")
    is_padding = len(set(data[max(0, end - count) : end])) == 1
    return count > _MAX_STRAY_BYTES and not is_padding
