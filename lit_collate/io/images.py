"""Decoding images by their content, whatever their names say. Pillow reads all but plain JPEGs."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_collate.io import jpeg
from lit_collate.io.exif import ORIENTATION_TAG, orientation_of
from lit_collate.io.limits import MAX_PIXELS
from lit_collate.problems.errors import DatasetError, DataWarning
from lit_collate.problems.messages import printable
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.pixels import resample, rgb_array
from lit_collate.structures.types import ExifRule

_COMMON = ("JPEG", "PNG")
_OTHERS = ("BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")  # not EPS: Pillow runs Ghostscript on it
_INVERSE = {6: 8, 8: 6}
"""Every other orientation undoes itself."""


@contextmanager
def _errors_that_name(path: str) -> Iterator[None]:
    try:
        yield
    except (DatasetError, MemoryError):
        raise
    except FileNotFoundError:
        raise _unreadable(f"{path} does not exist. Restore it, or correct its name.") from None
    except IsADirectoryError:
        raise _unreadable(f"{path} is a folder. Pass it alone, or list its images.") from None
    except Image.UnidentifiedImageError:
        problem = (
            "is empty" if os.path.isfile(path) and not os.path.getsize(path) else "is not an image"
        )
        raise _unreadable(f"{path} {problem}. Replace or remove it.") from None
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except Exception as error:  # Pillow's plugins raise many types on damaged files
        if re.search("(out of|insufficient|allocate) memory", str(error), re.IGNORECASE):
            raise MemoryError(f"{printable(path)} needs more memory than is free.") from error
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


def _applied_by_pillow(image: Image.Image) -> int:
    """Pillow turns a TIFF by itself. This can be told only before it is loaded."""
    orientation = getattr(image, "tag_v2", {}).get(ORIENTATION_TAG, 1)
    return orientation if orientation in range(1, 9) else 1


def _upright_size(image: Image.Image, exif: ExifRule, declared: Size | None) -> tuple[Size, int]:
    """The size in which the boxes are meant, and the EXIF orientation that leads to it."""
    applied = _applied_by_pillow(image)
    stored = (image.width, image.height) if applied >= 5 else (image.height, image.width)
    orientation = 1 if exif == "ignore" else max(applied, orientation_of(image))
    if orientation not in (5, 6, 7, 8):
        return stored, orientation
    if exif == "auto" and declared == stored != stored[::-1]:
        return stored, 1  # the labelling tool saw the pixels as they are stored
    return stored[::-1], orientation


def read_size(path: str, exif: ExifRule = "auto", declared: Size | None = None) -> Size:
    """The size that `decode` will give, from the header alone."""
    with _errors_that_name(path), _open(path, path) as image:
        return _upright_size(image, exif, declared)[0]


def is_read_upright(path: str, exif: ExifRule, declared: Size) -> bool:
    """False if `decode` passes over the file's EXIF rotation."""
    with _errors_that_name(path), _open(path, path) as image:
        return _upright_size(image, exif, declared) == _upright_size(image, "apply", None)


def decode(
    path: str,
    exif: ExifRule = "auto",
    declared: Size | None = None,
    target_size: Size | None = None,
    mode: Mode = "letterbox",
    strict: bool = False,
) -> tuple[Tensor, Size]:
    """An image as a uint8 RGB tensor of ``(3, H, W)``, and its full size.

    If it will be resized to ``target_size``, a large JPEG is decoded at a reduced size.
    Corrupt data that still gives a picture is a warning, and with ``strict`` an error.
    """
    with _errors_that_name(path), open(path, "rb") as file:
        data = file.read()
    return decode_bytes(data, path, exif, declared, target_size, mode, strict)


def decode_bytes(
    data: bytes,
    path: str = "The image given as bytes",
    exif: ExifRule = "auto",
    declared: Size | None = None,
    target_size: Size | None = None,
    mode: Mode = "letterbox",
    strict: bool = False,
) -> tuple[Tensor, Size]:
    """As `decode`, for a file's content. ``path`` names it in errors."""
    with _errors_that_name(path):
        pixels, orientation, damage = None, 1, None
        if stored := jpeg.plain_size(data):
            size = stored
            if exif != "ignore" and b"Exif\0\0" in data:
                with _open(io.BytesIO(data), path) as image:
                    size, orientation = _upright_size(image, exif, declared)
            factor = 1 if target_size is None else jpeg.reduction(size, target_size, mode)
            try:
                pixels = jpeg.decode(data, stored, factor)
            except jpeg.CorruptJPEGError as error:
                damage = f"{path} is damaged, and part of its picture is wrong ({error})."
        if pixels is None:
            with _open(io.BytesIO(data), path) as image:
                size, orientation = _upright_size(image, exif, declared)
                applied = _applied_by_pillow(image)
                pixels = _upright(rgb_array(image), _INVERSE.get(applied, applied))
    if damage and strict:
        raise _unreadable(f"{damage} Replace or remove it.")
    if damage:
        message = f'{printable(damage)} Replace it, or pass on_bad_file="skip".'
        warnings.warn(message, DataWarning, stacklevel=1)
    return torch.from_numpy(_upright(pixels, orientation).transpose(2, 0, 1)), size


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    if orientation in (5, 6, 7, 8):
        pixels = pixels.transpose(1, 0, 2)
    return np.ascontiguousarray(pixels)


def are_same_picture(one: str, other: str) -> bool:
    """Also if one of them was compressed anew."""
    try:
        (ours, size), (theirs, other_size) = decode(one), decode(other)
    except DatasetError:
        return False
    if size != other_size:
        return False
    small = [resample(image, (64, 64)).int() for image in (ours, theirs)]
    return bool((small[0] - small[1]).abs().max() <= 24)
