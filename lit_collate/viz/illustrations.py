"""The images and boxes that illustrate a problem in the HTML report."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from PIL import Image

from lit_collate.io.images import decode
from lit_collate.io.index.index import Index
from lit_collate.structures.fields import SHAPE_FIELDS, Shapes
from lit_collate.structures.geometry import Size
from lit_collate.structures.types import ExifRule

MAX_ILLUSTRATIONS = 12
"""How many of a problem's examples are shown with their images."""
THUMBNAIL = (480, 480)


class ShownBox(NamedTuple):
    """A box as ``x1, y1, x2, y2`` in the pixels of the full image."""

    corners: Sequence[float]
    caption: str = ""
    role: Literal["label", "fault", "detection"] = "fault"


class ShownImage(NamedTuple):
    """An image with its boxes. ``load`` is called only when the HTML is made."""

    name: str
    size: Size
    load: Callable[[], Image.Image]
    boxes: Sequence[ShownBox] = ()
    split: str = ""
    shapes: Shapes | None = None

    @classmethod
    def of_row(
        cls, index: Index, row: int, marked: Sequence[ShownBox] = (), split: str = ""
    ) -> "ShownImage":
        """A row's image with all of its boxes, and the ``marked`` ones on top of them."""
        own = index.objects_of(row)
        boxes = [
            ShownBox(corners, index.classes[label], "label")
            for corners, label in zip(index.boxes[own].tolist(), index.labels[own].tolist())
        ]
        path, size = index.path(row), index.size(row)
        load = partial(_decode_small, path, index.exif, size)
        shapes = {k: rows for k, rows in index.fields_of(row, own).items() if k in SHAPE_FIELDS}
        return cls(path, size, load, [*boxes, *marked], split, shapes)

    @classmethod
    def of_image(
        cls, name: str, image: Image.Image, boxes: Sequence[ShownBox], shapes: Shapes | None = None
    ) -> "ShownImage":
        """An RGB image that cannot be loaded again, so that a small copy is kept."""
        (small := image.copy()).thumbnail(THUMBNAIL)
        return cls(name, (image.height, image.width), small.copy, boxes, shapes=shapes)


class Illustration(NamedTuple):
    """One example of a problem, in words and in images. Several images stand side by side."""

    text: str
    images: Sequence[ShownImage]


def _decode_small(path: str, exif: ExifRule, size: Size) -> Image.Image:
    return Image.fromarray(decode(path, exif, size, THUMBNAIL)[0])
