"""Images that a user's dataset gives as a PIL image or a file, and their EXIF rotation."""

import io
import os
from contextlib import suppress

from PIL import Image, ImageOps

from lit_collate.problems.codes import Code, Problem
from lit_collate.problems.messages import SampleRef
from lit_collate.structures.geometry import Size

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
    fix="TODO",
)

ORIENTATION_TAG = 0x0112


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
        ) from None
    return image
