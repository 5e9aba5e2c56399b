"""Decode images by their content, whatever their names say, and apply their EXIF rotation.

simplejpeg decodes plain JPEGs, since it is fast. Pillow decodes all other images.
"""

import io
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import simplejpeg
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from lit_collate.io.jpeg import (
    LARGE_FILE_BYTES,
    decode_jpeg,
    jpeg_reduction,
    may_have_exif,
    plain_jpeg_size,
    read_if_jpeg,
    spoils_pixels,
)
from lit_collate.io.opening import UNREADABLE_IMAGE, as_unreadable_image, open_image
from lit_collate.problems import BatchError, Code, DatasetError, SampleRef
from lit_collate.structures.geometry import Mode, Size, TargetSize
from lit_collate.structures.rgb import rgb_array
from lit_collate.structures.types import ExifRule

ORIENTATION_TAG = 0x0112

Decoded = tuple[np.ndarray, Size]
"""uint8 RGB pixels of ``(H, W, 3)``, and the full size of the image."""

_INVERSE = {6: 8, 8: 6}
"""Every other orientation undoes itself."""

_HEADER_BYTES = 8192
_SMALL_FILE_BYTES = 2**19

_LARGE_PIXELS = 25_000_000
_LARGE_IMAGE_LOCK = threading.Lock()

IMAGE_ROTATED = Code(
    "image-rotated",
    "error",
    meaning="An image has an EXIF rotation, and its boxes may be for either orientation.",
    fix='Pass `exif="apply"`, or `exif="ignore"` if the boxes are for the pixels as stored.',
)


def _applied_by_pillow(image: Image.Image) -> int:
    """Give the orientation that Pillow applies to a TIFF by itself. Ask before it is loaded."""
    orientation = image.tag_v2.get(ORIENTATION_TAG, 1) if isinstance(image, TiffImageFile) else 1
    return orientation if orientation in range(1, 9) else 1


def _upright_size(image: Image.Image, exif: ExifRule, declared: Size | None) -> tuple[Size, int]:
    """Give the size that the boxes refer to, and the EXIF orientation that leads to it."""
    applied = _applied_by_pillow(image)
    stored = (image.width, image.height) if applied >= 5 else (image.height, image.width)
    orientation = 1 if exif == "ignore" else max(applied, orientation_of(image))
    if orientation not in (5, 6, 7, 8):
        return stored, orientation
    if exif == "auto" and declared == stored != stored[::-1]:
        return stored, 1  # the labelling tool saw the pixels as they are stored
    return stored[::-1], orientation


def read_size(path: str, exif: ExifRule = "auto", declared: Size | None = None) -> Size:
    """Read from the header the size that `decode` will give."""
    with as_unreadable_image(path), open(path, "rb") as file:
        return _upright_size(open_image(file), exif, declared)[0]


def read_frame(path: str, exif: ExifRule, declared: Size) -> tuple[Size, bool]:
    """Read the size that `decode` gives, and whether that is upright: it ignores no rotation."""
    with as_unreadable_image(path), open(path, "rb", buffering=0) as file:
        head = file.read(_HEADER_BYTES)
    if not may_have_exif(head) and (size := plain_jpeg_size(head)):  # far faster than Pillow
        return size, True
    with as_unreadable_image(path), open(path, "rb") as file:
        image = open_image(file)
        frame = _upright_size(image, exif, declared)
        return frame[0], frame == _upright_size(image, "apply", None)


def decode(
    path: str,
    exif: ExifRule = "auto",
    declared: Size | None = None,
    target_size: TargetSize | None = None,
    mode: Mode = "letterbox",
) -> Decoded:
    """Decode an image file to a uint8 RGB array of ``(H, W, 3)``, and give its full size.

    If it will be resized to ``target_size``, a large JPEG is decoded at a reduced size.
    A corrupt JPEG is refused if it would decode to wrong pixels.
    """
    with _opened(path) as file:
        return _decode(file, path, exif, declared, target_size, mode)


def decode_bytes(
    data: bytes,
    path: str = "The image given as bytes",
    exif: ExifRule = "auto",
    declared: Size | None = None,
    target_size: TargetSize | None = None,
    mode: Mode = "letterbox",
) -> Decoded:
    """Decode a file's content, as `decode` does. ``path`` names it in errors."""
    with as_unreadable_image(path):
        return _decode(io.BytesIO(data), path, exif, declared, target_size, mode)


def decode_together(
    files: Iterable[tuple[str, Size]], exif: ExifRule, target_size: TargetSize | None, mode: Mode
) -> list[Decoded]:
    """Decode files as `decode` does, given each one's path and declared size.

    Small JPEGs are all read before any is decoded. Decoding fills the processor's caches, so
    Python that runs between two images is several times slower.
    """
    images: list[_Jpeg | Decoded] = []
    for path, declared in files:
        with _opened(path) as file:
            if (jpeg := _read_jpeg(file, path, exif, declared, target_size, mode)) is None:
                images.append(_decode_with_pillow(file, exif, declared))
            else:
                images.append(jpeg if len(jpeg.data) <= _SMALL_FILE_BYTES else jpeg.decode())
    return [image.decode() if isinstance(image, _Jpeg) else image for image in images]


def _decode(
    file: BinaryIO,
    path: str,
    exif: ExifRule,
    declared: Size | None,
    target_size: TargetSize | None,
    mode: Mode,
) -> Decoded:
    jpeg = _read_jpeg(file, path, exif, declared, target_size, mode)
    return _decode_with_pillow(file, exif, declared) if jpeg is None else jpeg.decode()


def _decode_with_pillow(file: BinaryIO, exif: ExifRule, declared: Size | None) -> Decoded:
    image = open_image(file)
    size, orientation = _upright_size(image, exif, declared)
    applied = _applied_by_pillow(image)
    pixels = _upright(rgb_array(image), _INVERSE.get(applied, applied))
    del image  # before a rotation makes another copy
    return np.ascontiguousarray(_upright(pixels, orientation)), size


@dataclass(slots=True)
class _Jpeg:
    """A plain JPEG whose header has been read."""

    data: bytes
    path: str
    exif: ExifRule
    declared: Size | None
    stored: Size
    size: Size
    orientation: int
    reduction: int

    def decode(self) -> Decoded:
        with as_unreadable_image(self.path):
            try:
                pixels = decode_jpeg(self.data, self.stored, self.reduction)
            except ValueError as error:  # Pillow is more lenient, and reads the file instead
                if spoils_pixels(str(error), self.data):
                    raise UNREADABLE_IMAGE.exception(
                        f"{self.path} is damaged, and some of its pixels are wrong ({error}). "
                        'Replace it, or pass on_bad_file="skip".'
                    ) from None
                pixels = None
            if pixels is None:
                return _decode_with_pillow(io.BytesIO(self.data), self.exif, self.declared)
            return np.ascontiguousarray(_upright(pixels, self.orientation)), self.size


def _read_jpeg(
    file: BinaryIO,
    path: str,
    exif: ExifRule,
    declared: Size | None,
    target_size: TargetSize | None,
    mode: Mode,
) -> _Jpeg | None:
    """None for a file that is not a plain JPEG."""
    if (stored := plain_jpeg_size(data := read_if_jpeg(file))) is None:
        return None
    size, orientation = stored, 1
    if exif != "ignore" and may_have_exif(data):
        size, orientation = _upright_size(open_image(file), exif, declared)
    reduction = 1 if target_size is None else jpeg_reduction(size, target_size, mode)
    return _Jpeg(data, path, exif, declared, stored, size, orientation, reduction)


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    """Open a file to decode it. A small one is read at once: each system call gives up the GIL."""
    with as_unreadable_image(path), open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        is_read = 0 < size <= LARGE_FILE_BYTES and len(data := file.read(size)) == size
        with io.BytesIO(data) if is_read else io.BufferedReader(file) as content:
            yield content


def check_image(path: str, exif: ExifRule, declared: Size) -> Size:
    """Decode an image only to see that it is not damaged, and give its size."""
    with _opened(path) as file, _turn_to_decode(file):
        return _decode(file, path, exif, declared, (256, 256), "letterbox")[1]


def decode_preview(path: str, side: int) -> np.ndarray:
    """Decode an image as cheaply as possible, to at least ``side`` pixels. It may be grey.

    It is as stored, with no EXIF rotation. A large image is shrunk to a square.
    """
    with _opened(path) as file, _turn_to_decode(file):
        if plain_jpeg_size(data := read_if_jpeg(file)):
            with suppress(ValueError):
                return simplejpeg.decode_jpeg(data, "GRAY", min_height=side, min_width=side)[..., 0]
        pixels, size = _decode(file, path, "ignore", None, None, "letterbox")
        return _shrunk(pixels, 8 * side) if math.prod(size) > _LARGE_PIXELS else pixels


def _shrunk(pixels: np.ndarray, side: int) -> np.ndarray:
    """Average an image into ``side`` rows and columns. Pillow gets strips, since it copies them."""
    strips = map(Image.fromarray, np.array_split(pixels, min(side, len(pixels))))
    return np.vstack([np.asarray(one.resize((side, 1), Image.Resampling.BOX)) for one in strips])


def _turn_to_decode(file: BinaryIO) -> AbstractContextManager[object]:
    """Let the threads that look through a dataset decode only one large image at a time."""
    file.seek(0)
    size = plain_jpeg_size(file.read(_HEADER_BYTES)) or open_image(file).size
    return _LARGE_IMAGE_LOCK if math.prod(size) > _LARGE_PIXELS else nullcontext()


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    if orientation in (5, 6, 7, 8):
        pixels = pixels.transpose(1, 0, 2)
    return pixels


def are_same_image(one: str, other: str) -> bool:
    """Whether two files show the same image, even if one was compressed again."""
    try:
        (ours, size), (theirs, other_size) = _decode_small(one), _decode_small(other)
    except DatasetError:
        return False
    return size == other_size and bool(abs(ours - theirs).max() <= 24)


def _decode_small(path: str) -> tuple[np.ndarray, Size]:
    pixels, size = decode(path)
    return np.asarray(
        Image.fromarray(pixels).resize((64, 64), Image.Resampling.BILINEAR), int
    ), size


def orientation_of(image: Image.Image) -> int:
    """Read the EXIF orientation. 1 is upright, and from 5 on width and height are swapped."""
    if "exif" in image.info:
        with suppress(Exception):  # damaged metadata does not spoil the pixels
            orientation = int(image.getexif().get(ORIENTATION_TAG, 1))
            return orientation if 1 <= orientation <= 8 else 1
    return 1


def apply_exif_rule(
    image: Image.Image,
    exif: ExifRule,
    declared: Size | None,
    sample: SampleRef,
    boxes: object = None,
) -> Image.Image:
    """Rotate a user's PIL image to match its ``boxes``. One with no boxes is made upright."""
    if exif == "ignore" or (orientation := orientation_of(image)) == 1:
        return image
    stored = image.height, image.width
    size_decides = orientation >= 5 and stored != stored[::-1]
    if exif == "auto" and size_decides and declared == stored:
        return image
    has_boxes = isinstance(boxes, Sized) and len(boxes) > 0
    if exif == "apply" or not has_boxes or (size_decides and declared == stored[::-1]):
        return ImageOps.exif_transpose(image)
    raise IMAGE_ROTATED.exception(
        f"{sample} has an image with the EXIF orientation {orientation}, and its boxes may be "
        'for either orientation. Pass exif="apply" if the labelling tool showed it upright, as '
        'most do, or exif="ignore" if the boxes are for the pixels as stored.',
        sample,
    )


def open_file(file: str | os.PathLike[str] | bytes, sample: SampleRef) -> Image.Image:
    """Load the image that a user's sample gives as a path or as bytes."""
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as opened:
            image = open_image(opened, any_format=True)
            image.load()
    except (OSError, Image.DecompressionBombError) as error:
        raise UNREADABLE_IMAGE.exception(
            f"The image of {sample} cannot be read: {error}. Correct its path, or replace it.",
            sample,
            BatchError,
        ) from None
    return image
