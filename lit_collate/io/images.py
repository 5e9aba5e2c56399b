"""Decode images by their content, whatever their names say, and apply their EXIF rotation.

simplejpeg decodes plain JPEGs: it is fast, and releases the GIL. Pillow decodes all other images.
"""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import simplejpeg
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lit_collate.problems.codes import Code, Problem
from lit_collate.problems.errors import BatchError, DatasetError, DataWarning
from lit_collate.problems.messages import SampleRef, printable
from lit_collate.structures.geometry import Mode, Size, resize_geometry
from lit_collate.structures.pixels import resample, rgb_array
from lit_collate.structures.types import ExifRule

MAX_PIXELS = 150_000_000

_COMMON = ("JPEG", "PNG")
_OTHERS = ("BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")  # not EPS: Pillow runs Ghostscript on it
_INVERSE = {6: 8, 8: 6}
"""Every other orientation undoes itself."""

_DAMAGE = re.compile(r"premature end|bad huffman|bad arithmetic|instead of rst", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_MAX_STRAY_BYTES = 16

IMAGE_ROTATED = Code(
    "image-rotated",
    "warning",
    meaning="A photograph's EXIF rotation is not applied.",
    fix='Pass exif="apply", or exif="ignore" if the boxes are for the pixels as stored.',
)
UNREADABLE_IMAGE = Code(
    "unreadable-image",
    "error",
    meaning="An image is damaged, or its file cannot be opened.",
    fix='Replace or remove the file, or pass `on_bad_file="skip"`.',
    raises=DatasetError,
)

ORIENTATION_TAG = 0x0112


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
        if stored := _plain_jpeg_size(data):
            size = stored
            if exif != "ignore" and b"Exif\0\0" in data:
                with _open(io.BytesIO(data), path) as image:
                    size, orientation = _upright_size(image, exif, declared)
            factor = 1 if target_size is None else _jpeg_reduction(size, target_size, mode)
            try:
                pixels = _decode_jpeg(data, stored, factor)
            except _CorruptJPEGError as error:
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


class _CorruptJPEGError(ValueError):
    """The pixel data is damaged. A lenient decoder gives a picture that is wrong from there on."""


def _plain_jpeg_size(data: bytes) -> Size | None:
    """The stored size of a grey or colour JPEG within the limit; None for anything else."""
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # the second for rare kinds of chroma subsampling
        return None
    plain = colours in ("YCbCr", "Gray", "RGB") and height * width <= MAX_PIXELS
    return (height, width) if plain else None


def _jpeg_reduction(size: Size, canvas: Size, mode: Mode) -> int:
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
    """None for a flaw that leaves the pixels whole, which Pillow then reads."""
    height, width = (-(-side // factor) for side in stored)
    try:
        pixels = simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
    except ValueError as error:
        if _spoils_pixels(str(error), data):
            raise _CorruptJPEGError(str(error)) from None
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


def orientation_of(image: Image.Image) -> int:
    """1 for an image that is stored upright. From 5 on, turning it swaps its sides."""
    if "exif" in image.info:
        with suppress(Exception):  # damaged metadata does not spoil the pixels
            orientation = int(image.getexif().get(ORIENTATION_TAG, 1))
            return orientation if 1 <= orientation <= 8 else 1
    return 1


def apply_exif_rule(
    image: Image.Image, exif: str, declared: Size | None, sample: SampleRef
) -> tuple[Image.Image, Problem | None]:
    """The image in the frame of its boxes, and a warning if nothing shows which frame that is."""
    if exif == "ignore" or (orientation := orientation_of(image)) == 1:
        return image, None
    stored = image.height, image.width
    size_tells = orientation >= 5 and stored != stored[::-1]
    if exif == "apply" or (size_tells and declared == stored[::-1]):
        return ImageOps.exif_transpose(image), None
    if size_tells and declared == stored:
        return image, None
    return image, IMAGE_ROTATED.warning(
        f"{sample} has an image with the EXIF orientation {orientation}, which is not applied. "
        "Most labelling tools apply it, and then its boxes are off their objects. Pass "
        'exif="apply", or exif="ignore" if the boxes are for the pixels as stored.',
        sample,
    )


def open_file(file: str | os.PathLike[str] | bytes, sample: SampleRef) -> Image.Image:
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            image.load()
    except OSError as error:
        raise UNREADABLE_IMAGE.exception(
            f"The image of {sample} cannot be read: {error}. Correct its path, or replace it.",
            sample,
            BatchError,
        ) from None
    return image
