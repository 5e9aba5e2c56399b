"""Lay an image and its boxes out in a frame of the HTML report."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lit_collate.problems import DatasetError
from lit_collate.structures.geometry import Size
from lit_collate.viz.illustrations import THUMBNAIL, ShownBox, ShownImage
from lit_collate.viz.overlays import draw_shapes

WIDTH = 400
"""The width of a frame, in the units of its rectangles."""
_MAX_LABELS, _MAX_MARKED, _MAX_CAPTIONS = 150, 30, 5
_TINY = 14
_SHAPE_COLOUR = "gold"
_BYTES_PER_BOX = 100


class Rectangle(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class DrawnBox(NamedTuple):
    place: Rectangle
    role: str
    caption: str
    has_ring: bool
    """Whether the box is too small to see, so that a ring points it out."""


class Thumbnail(NamedTuple):
    image: ShownImage
    jpeg: str
    """In base64. It is empty if the image cannot be read."""
    height: int
    place: Rectangle
    boxes: list[DrawnBox]

    @property
    def bytes_in_page(self) -> int:
        return len(self.jpeg) + _BYTES_PER_BOX * len(self.boxes)


def frame_height(sizes: Sequence[Size]) -> int:
    """Choose one height for frames that stand in a row. It fits most of their images."""
    shape = np.median([height / max(1, width) for height, width in sizes] or [1])
    return round(WIDTH * float(np.clip(shape, 0.5, 1)))


def make_thumbnail(image: ShownImage, height: int) -> Thumbnail:
    """Load an image, and fit it into a frame together with the marked boxes that leave it."""
    finite = [box for box in image.boxes if np.isfinite(box.corners).all()]
    labels = [box for box in finite if box.role == "label"][:_MAX_LABELS]
    if "corners" in (image.shapes or {}):  # their outlines are drawn in place of these
        labels = []
    marked = [box for box in finite if box.role != "label"][:_MAX_MARKED]
    size = np.maximum(image.size[::-1], 1)

    def corners_of(box: ShownBox) -> np.ndarray:
        return np.reshape(box.corners, (2, 2)).clip(-0.5 * size, 1.5 * size)

    outline = np.array([(0, 0), size])
    points = np.concatenate([outline, *map(corners_of, marked)])
    frame = np.array([WIDTH, height])
    zoom = (frame / np.ptp(points, axis=0)).min()
    shift = (frame - zoom * (points.min(axis=0) + points.max(axis=0))) / 2

    def place_of(corners: np.ndarray) -> Rectangle:
        start = corners.min(axis=0) * zoom + shift
        extent = np.maximum(np.ptp(corners, axis=0) * zoom, 0.5)  # SVG draws no empty rectangle
        return Rectangle(*np.concatenate([start, extent]).round(1).tolist())

    boxes = []
    for number, box in enumerate((*labels, *marked), -len(labels)):
        place = place_of(corners_of(box))
        caption = box.caption if 0 <= number < _MAX_CAPTIONS else ""
        is_tiny = max(place.width, place.height) < _TINY
        boxes.append(DrawnBox(place, box.role, caption, is_tiny and box.role != "label"))
    return Thumbnail(image, _jpeg(image), height, place_of(outline), boxes)


def _jpeg(image: ShownImage) -> str:
    try:
        small = image.load()
    except DatasetError:  # it is damaged, or was moved after the audit
        return ""
    small.thumbnail(THUMBNAIL)
    if shapes := image.shapes:
        zoom = max(small.size) / max(image.size)
        for row in range(min(_MAX_LABELS, *map(len, shapes.values()))):
            draw_shapes(small, shapes, row, _SHAPE_COLOUR, zoom, width=2)
    small.save(file := io.BytesIO(), "JPEG", quality=70)
    return base64.b64encode(file.getvalue()).decode()
