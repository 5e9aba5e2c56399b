"""Open an image file with Pillow, within our limit on its size, and say why one cannot be read.

Pillow's own limit is lower, and is a global that belongs to the user's code. It is left as it is.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from lit_collate.io.dependencies import note_error, watch
from lit_collate.problems import Code, DatasetError, printable

MAX_PIXELS = 20_000 * 20_000

_OTHER_FORMATS = ("BMP", "WEBP", "GIF", "PPM", "AVIF")  # not EPS, which runs Ghostscript

UNREADABLE_IMAGE = Code(
    "unreadable-image",
    "error",
    meaning="An image is damaged, or its file cannot be opened.",
    fix='Replace or remove the file, or pass `on_bad_file="skip"`.',
    raises=DatasetError,
)
IMAGES_SKIPPED = Code(
    "images-skipped",
    "warning",
    meaning="Some images in a folder to predict on cannot be read, so they have no result.",
    fix="Replace or remove the files that it lists, or convert them to JPEG or PNG.",
)

UNSUPPORTED_SUFFIXES = (
    *("heic", "heif", "hif", "jxl", "jp2", "exr", "dcm", "psd"),
    *("dng", "cr2", "cr3", "nef", "arw", "raf", "orf", "rw2"),  # cameras' raw files
)


@contextmanager
def as_unreadable_image(path: str) -> Iterator[None]:
    watch(path)
    try:
        yield
    except (DatasetError, MemoryError):
        raise
    except Image.DecompressionBombError:
        problem = (
            f"is too large. The limit is {MAX_PIXELS:,} pixels (20,000 a side) for JPEG, PNG and "
            "TIFF, and Pillow's own for other formats. Cut it into parts."
        )
    except FileNotFoundError:
        problem = "does not exist. Restore it, or correct its name."
    except IsADirectoryError:
        problem = "is a folder. Pass it alone, or list its images."
    except Image.UnidentifiedImageError:
        is_empty = os.path.isfile(path) and not os.path.getsize(path)
        problem = f"is {'empty' if is_empty else 'not an image'}. Replace or remove it."
    except Exception as error:  # Pillow's plugins raise many types on damaged files
        note_error(error)
        if re.search("(out of|insufficient|allocate) memory", str(error), re.IGNORECASE):
            message = f"{printable(path)} needs more memory than is free."
            raise UNREADABLE_IMAGE.exception(message, kind=MemoryError) from error
        problem = f"cannot be decoded ({error}). Replace or remove it."
    else:
        return
    raise UNREADABLE_IMAGE.exception(f"{path} {problem}") from None


class _Tiff(TiffImageFile):
    def load_prepare(self) -> None:
        """Make room for the pixels, since Pillow applies its limit again if it has to."""
        stored = self.tag_v2[IMAGEWIDTH], self.tag_v2[IMAGELENGTH]
        self.im = Image.new(self.mode, stored, None).im
        super().load_prepare()


def open_image(file: BinaryIO, any_format: bool = False) -> Image.Image:
    """Read an image's header. Past the limit, it raises Pillow's ``DecompressionBombError``."""
    image = _identify(file, any_format)
    if (pixels := image.width * image.height) > MAX_PIXELS:
        raise Image.DecompressionBombError(f"it has {pixels:,} pixels, of at most {MAX_PIXELS:,}")
    return image


def _identify(file: BinaryIO, any_format: bool) -> Image.Image:
    for image_class in (JpegImageFile, PngImageFile, _Tiff):  # Image.open would apply its limit
        file.seek(0)
        with suppress(SyntaxError):  # it is of another format
            return image_class(file)
    Image.init()
    formats = None if any_format else [name for name in _OTHER_FORMATS if name in Image.OPEN]
    return Image.open(file, formats=formats)
