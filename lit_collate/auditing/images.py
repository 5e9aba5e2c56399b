"""What an audit asks of each image file."""

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from lit_collate.core.errors import DatasetError
from lit_collate.core.geometry import Size
from lit_collate.data.index import Index

_FEW_LEVELS = 16
"""Twelve bits that are stored as sixteen leave this many of 256 levels."""


class Inspection(NamedTuple):
    digest: bytes
    size: Size
    flatness: str | None
    """Said of an image of over 8 bits of which next to nothing is left at 8."""


def inspect_image(index: Index, row: int) -> Inspection | DatasetError:
    try:
        image, size = index.decode(row, strict=True)
    except DatasetError as error:
        return error
    pixels = image.permute(1, 2, 0).numpy()
    digest = hashlib.sha1(pixels.data, usedforsecurity=False).digest()
    is_flat = int(pixels.max()) - int(pixels.min()) <= _FEW_LEVELS
    return Inspection(digest, size, _lost_range(index.path(row)) if is_flat else None)


def _lost_range(path: str) -> str | None:
    with Image.open(path) as image:
        if not image.mode.startswith(("I", "F")):
            return None
        values = np.nan_to_num(np.asarray(image))
    return f"{path} spans {values.min():g} to {values.max():g}" if np.ptp(values) else None
