"""Decoding images by their content, whatever their names say.

simplejpeg decodes ordinary JPEGs: it is as fast as any decoder that installs without clashes, and
it releases the GIL. Pillow reads EXIF data and every other image.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch import Tensor

from lit_collate.core.errors import DatasetError
from lit_collate.core.exif import orientation_of
from lit_collate.core.geometry import Mode, Size, resize_geometry
from lit_collate.core.pixels import rgb_array
from lit_collate.core.types import ExifRule
from lit_collate.data.limits import MAX_PIXELS

_COMMON = ("JPEG", "PNG")
_OTHERS = ("BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")  # not EPS: Pillow runs Ghostscript on it


@contextmanager
def _errors_that_name(path: str) -> Iterator[None]:
    try:
        yield
    except DatasetError:
        raise
    except FileNotFoundError:
        raise _unreadable(f"{path} does not exist. Restore it, or correct its name.") from None
    except Image.UnidentifiedImageError:
        problem = (
            "is empty" if os.path.isfile(path) and not os.path.getsize(path) else "is not an image"
        )
        raise _unreadable(f"{path} {problem}. Replace or remove it.") from None
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except Exception as error:  # Pillow's plugins raise many types on damaged files
        raise _unreadable(f"{path} cannot be decoded ({error}). Replace or remove it.") from None


def _unreadable(message: str) -> DatasetError:
    return DatasetError(message, code="unreadable-image")


def _too_large(path: str) -> DatasetError:
    return _unreadable(f"{path} is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles.")


def _open(source: str | io.BytesIO, path: str) -> Image.Image:
    try:
        image = Image.open(source, formats=_COMMON)
    except Image.UnidentifiedImageError:
        Image.init()
        image = Image.open(source, formats=[name for name in _OTHERS if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise _too_large(path)
    return image


def _upright_size(image: Image.Image, exif: ExifRule, declared: Size | None) -> tuple[Size, int]:
    """The size in which the boxes are meant, and the EXIF orientation that leads to it."""
    stored = image.height, image.width
    orientation = 1 if exif == "ignore" else orientation_of(image)
    if orientation not in (5, 6, 7, 8):
        return stored, orientation
    if exif == "auto" and declared == stored != stored[::-1]:
        return stored, 1  # the labelling tool saw the pixels as they are stored
    return stored[::-1], orientation


def read_size(path: str, exif: ExifRule = "auto", declared: Size | None = None) -> Size:
    """The size that `decode` will give, from the header alone."""
    with _errors_that_name(path), _open(path, path) as image:
        return _upright_size(image, exif, declared)[0]


def decode(
    path: str,
    exif: ExifRule = "auto",
    declared: Size | None = None,
    target_size: Size | None = None,
    mode: Mode = "letterbox",
) -> tuple[Tensor, Size]:
    """An image as a uint8 RGB tensor of ``(3, H, W)``, and its full size.

    If it will be resized to ``target_size``, a large JPEG is decoded at a reduced size.
    """
    with _errors_that_name(path), open(path, "rb") as file:
        data = file.read()
    return decode_bytes(data, path, exif, declared, target_size, mode)


def decode_bytes(
    data: bytes,
    path: str = "The image given as bytes",
    exif: ExifRule = "auto",
    declared: Size | None = None,
    target_size: Size | None = None,
    mode: Mode = "letterbox",
) -> tuple[Tensor, Size]:
    """As `decode`, for a file's content. ``path`` names it in errors."""
    with _errors_that_name(path):
        pixels, orientation = None, 1
        if stored := _plain_jpeg_size(data):
            size = stored
            if exif != "ignore" and b"Exif\0\0" in data:
                with _open(io.BytesIO(data), path) as image:
                    size, orientation = _upright_size(image, exif, declared)
            factor = 1 if target_size is None else _reduction(size, target_size, mode)
            pixels = _decode_jpeg(data, stored, factor)
        if pixels is None:
            with _open(io.BytesIO(data), path) as image:
                size, orientation = _upright_size(image, exif, declared)
                pixels = rgb_array(image)
    return torch.from_numpy(_upright(pixels, orientation).transpose(2, 0, 1)), size


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    if orientation in (5, 6, 7, 8):
        pixels = pixels.transpose(1, 0, 2)
    return np.ascontiguousarray(pixels)


def _plain_jpeg_size(data: bytes) -> Size | None:
    """The stored size of a grey or colour JPEG within the limit; None for anything else."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # the second for rare kinds of chroma subsampling
        return None
    plain = colours in ("YCbCr", "Gray", "RGB") and height * width <= MAX_PIXELS
    return (height, width) if plain else None


def _reduction(size: Size, canvas: Size, mode: Mode) -> int:
    """By how much the decoder may shrink an image that is resized afterwards."""
    needed = resize_geometry(size, canvas, mode).scaled
    ratio = min(size[0] / needed[0], size[1] / needed[1])
    # An eighth skips the inverse DCT altogether. That is worth falling 3% short of the size, as
    # 12 megapixels do of 512 px, where whole blocks keep every pixel in its place.
    if ratio >= 8 * 0.97 and not size[0] % 8 and not size[1] % 8:
        return 8
    # Otherwise spare pixels keep the shift from a partial last block well under one.
    return next((factor for factor in (8, 4, 2) if 1.5 * factor <= ratio), 1)


def _decode_jpeg(data: bytes, stored: Size, factor: int) -> np.ndarray | None:
    """None for a flawed file: Pillow then reads it if the flaw is harmless, or names the damage."""
    height, width = (-(-side // factor) for side in stored)
    try:
        pixels = simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
    except ValueError:
        return None
    if pixels.shape[:2] != (height, width):  # a tiny image, which it has shrunk further
        return None
    # A last row or column that stands for under half of its pixels would shift the picture.
    return pixels[: round(stored[0] / factor), : round(stored[1] / factor)]
