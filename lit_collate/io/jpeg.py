"""Read the header of a plain JPEG and decode it with simplejpeg, which releases the GIL."""

import os
import re
from typing import BinaryIO

import numpy as np
import simplejpeg

from lit_collate.io.opening import MAX_PIXELS, open_image
from lit_collate.structures.geometry import Mode, Size, TargetSize, resize_geometry

LARGE_FILE_BYTES = 2**24
"""A larger file is not read before its header has been checked."""

_DAMAGE = re.compile(r"premature end|bad huffman|bad arithmetic|instead of rst", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_MAX_STRAY_BYTES = 16
_JPEG_START = b"\xff\xd8"
_JPEG_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xdb-\xfe](..)", re.DOTALL)
"""The marker and the length of a part of the header."""
_JPEG_SCAN = b"\xff\xda"


def read_if_jpeg(file: BinaryIO) -> bytes:
    """Read all of a JPEG, and nothing of another file: Pillow reads those piece by piece."""
    file.seek(0)
    if file.read(len(_JPEG_START)) != _JPEG_START:
        return b""
    if file.seek(0, os.SEEK_END) > LARGE_FILE_BYTES:
        open_image(file)  # refuses an image past the limit before it is read
    file.seek(0)
    return file.read()


def plain_jpeg_size(data: bytes) -> Size | None:
    """Read the stored size of a grey or colour JPEG within the limit. None for other files."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # the second for rare kinds of chroma subsampling
        return None
    plain = colours in ("YCbCr", "Gray", "RGB") and height * width <= MAX_PIXELS
    return (height, width) if plain else None


def may_have_exif(jpeg: bytes) -> bool:
    """Search a JPEG's header, or all of it if the header does not lead straight to the pixels."""
    end = len(_JPEG_START)
    while segment := _JPEG_SEGMENT.match(jpeg, end):
        end += 2 + int.from_bytes(segment[1])
    return b"Exif\0\0" in (jpeg[:end] if jpeg.startswith(_JPEG_SCAN, end) else jpeg)


def jpeg_reduction(size: Size, canvas: TargetSize, mode: Mode) -> int:
    """Choose the factor by which the decoder may shrink an image that is resized afterwards."""
    needed = resize_geometry(size, canvas(size) if callable(canvas) else canvas, mode).scaled
    ratio = min(size[0] / needed[0], size[1] / needed[1])
    # An eighth skips the inverse DCT altogether. That is worth falling 3% short of the size, as
    # 12 megapixels do of 512 px, where whole blocks keep every pixel in its place.
    if ratio >= 8 * 0.97 and not size[0] % 8 and not size[1] % 8:
        return 8
    # Otherwise spare pixels keep the shift from a partial last block well under one.
    return next((factor for factor in (8, 4, 2) if 1.5 * factor <= ratio), 1)


def decode_jpeg(data: bytes, stored: Size, factor: int) -> np.ndarray | None:
    """Decode with simplejpeg, which raises ValueError on any flaw. None leaves it to Pillow."""
    height, width = (-(-side // factor) for side in stored)
    pixels = simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
    if pixels.shape[:2] != (height, width):  # a tiny image, which it has shrunk further
        return None
    # A last row or column that stands for under half of its pixels would shift the image.
    return pixels[: round(stored[0] / factor), : round(stored[1] / factor)]


def spoils_pixels(message: str, data: bytes) -> bool:
    """Whether a decoder's complaint means wrong pixels, and not just a camera's padding."""
    if (left_over := _LEFT_OVER.search(message)) is None:
        return _DAMAGE.search(message) is not None
    count, end = int(left_over[1]), data.rfind(b"\xff\xd9")
    is_padding = len(set(data[max(0, end - count) : end])) == 1
    return count > _MAX_STRAY_BYTES and not is_padding
