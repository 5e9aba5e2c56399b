"""Make objects of the figures and points that were drawn on one image in a labelling tool."""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from lit_collate.io.formats.boxes import Corners, extent
from lit_collate.io.formats.figures import Figure, Point, smallest_rectangle
from lit_collate.io.formats.outlines import polygons_of
from lit_collate.io.formats.readings import labelled_size
from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.index.shape_rules import FILLED_BOXES
from lit_collate.io.index.shapes import Shapes
from lit_collate.io.opening import MAX_PIXELS, open_image
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.structures.affine import Size, Warp, Window
from lit_collate.structures.classes import normalise_name
from lit_collate.structures.masks import Mask, Patch, Polygons

UNREAD_MASK = Shapes(polygons=[()])
"""Says that an object has a mask, which was not asked for."""


class Keypoint(NamedTuple):
    name: str
    x: float
    y: float
    visibility: int = 2
    """As in COCO: 0 if it is not labelled, 1 if it is hidden, and 2 if it is visible."""
    group: str | None = None


@dataclass(slots=True)
class DrawnObject:
    name: str
    figures: list[Figure]
    group: str | None = None
    flags: Sequence[bool] = (False, False, False)
    keypoints: list[Keypoint] = field(default_factory=list)

    @property
    def box(self) -> Corners:
        """Its rectangle if it has one, or else the extent of its parts."""
        if len(self.figures) == 1:
            return self.figures[0].box
        rectangles = [one for one in self.figures if one.is_rectangle]
        sides = [side for one in rectangles or self.figures for side in one.box]
        return extent(sides[0::2], sides[1::2])


def join_parts(drawn: Sequence[DrawnObject]) -> list[DrawnObject]:
    """Join the figures of one class and one group. A lone rectangle among them is their box."""
    groups: dict[object, list[DrawnObject]] = defaultdict(list)
    for number, one in enumerate(drawn):
        groups[number if one.group is None else (normalise_name(one.name), one.group)].append(one)
    parts: set[int] = set()
    for members in (members for members in groups.values() if len(members) > 1):
        outlines = [one for one in members if not one.figures[0].is_rectangle]
        joined = members if len(members) - len(outlines) == 1 else outlines
        for part in joined[1:]:
            joined[0].figures += part.figures
            joined[0].flags = [any(both) for both in zip(joined[0].flags, part.flags)]
            parts.add(id(part))
    return [one for one in drawn if id(one) not in parts]


def attach_keypoints(objects: Sequence[DrawnObject], points: Sequence[Keypoint]) -> None:
    """Give each point to the one object of its group, or else to the one whose box it lies in."""
    if not points:
        return
    groups = defaultdict(list)
    for number, one in enumerate(objects):
        if one.group is not None:
            groups[one.group].append(number)
    boxes, everyone = np.array([one.box for one in objects]).reshape(-1, 4), np.arange(len(objects))
    for point in points:
        owners = np.asarray(groups.get(point.group or "", everyone))
        if len(owners) > 1:
            x1, y1, x2, y2 = boxes[owners].T
            owners = owners[(x1 <= point.x) & (point.x <= x2) & (y1 <= point.y) & (point.y <= y2)]
        if len(owners) != 1:
            raise UNREADABLE_ANNOTATION.exception(
                f"the point {point.name!r} at {point.x:g}, {point.y:g} is not grouped with one "
                f"object, and lies in the boxes of {len(owners)}"
            )
        objects[owners[0]].keypoints.append(point)


def shapes_of(builder: IndexBuilder, image: int, drawn: DrawnObject) -> Shapes | None:
    """Give an object's mask, keypoints and corners. Pixels are only decoded if they are needed."""
    builder.shapes.fills_boxes, options = True, builder.options
    parts = [one for one in drawn.figures if not one.is_rectangle]
    if not (parts or drawn.keypoints or drawn.figures[0].corners):
        return None
    whole = next((one for one in drawn.figures if one.is_rectangle), drawn.figures[0])
    corners = whole.corners if whole.is_rectangle or len(parts) == 1 else None
    polygons, mask = [one.polygon for one in parts], None
    if (options.masks or options.rotated) and any(one.pixels for one in parts):
        mask = _union(parts, mask_size(builder, image))
    if options.rotated and corners is None and not whole.is_rectangle:
        corners = _rotated_box(polygons if mask is None else polygons_of(mask))
    elif options.masks and corners and not parts:
        builder.findings.add(FILLED_BOXES, builder.where(image), image)
        polygons = [corners]
    return Shapes(
        polygons if mask is None else (),
        None if mask is None else mask.run_lengths(),
        [(one.x, one.y, one.visibility) for one in drawn.keypoints] or None,
        [one.name for one in drawn.keypoints],
        corners,
    )


def _rotated_box(polygons: Sequence[Sequence[Point] | np.ndarray]) -> list[Point] | None:
    """Four points are the corners themselves: older tools have no other way to draw them."""
    points = [(float(x), float(y)) for polygon in polygons for x, y in polygon]
    if len(points) == 4 or not points:
        return points or None
    return smallest_rectangle(points)


def _union(parts: Sequence[Figure], size: Size) -> Patch:
    if len(parts) == 1 and parts[0].pixels:
        return parts[0].pixels().patch()
    pixels = np.zeros(size, np.uint8)
    for part in parts:
        if max(map(abs, part.box)) > 2 * max(size):
            raise UNREADABLE_ANNOTATION.exception("a part of a mask is far outside the image")
        mask = part.pixels() if part.pixels else Polygons(size, [np.array(part.polygon)])
        patch = mask.patch()
        pixels[patch.window.slices] |= patch.pixels
    return Patch.of(pixels)


def mask_size(builder: IndexBuilder, image: int) -> Size:
    """Give the size of the image that a mask was painted on."""
    record = builder.records[image]
    size = labelled_size(builder, record.path, record.declared)
    if math.prod(size) > MAX_PIXELS:
        raise UNREADABLE_ANNOTATION.exception(
            f"it has a mask, which needs an image size of at most {MAX_PIXELS:,} pixels"
        )
    return size


def read_png(data: bytes) -> Image.Image:
    """Decode the image of a mask."""
    try:
        image = open_image(io.BytesIO(data))
        if image.format == "PNG":
            image.load()
            return image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        pass
    raise UNREADABLE_ANNOTATION.exception(
        f"a mask is damaged, is not a PNG image, or has over {MAX_PIXELS:,} pixels"
    )


def placed(pixels: np.ndarray, left: float, top: float, size: Size) -> Mask:
    """Make a mask of the pixels of a window. What exceeds the image is cut off."""
    if max(abs(left), abs(top)) > 2 * max(size):
        raise UNREADABLE_ANNOTATION.exception("a mask is far outside the image")
    (height, width), left, top = pixels.shape, int(left), int(top)
    window = Window(left, top, left + width, top + height)
    return Patch(size, window, (pixels != 0).astype(np.uint8)).warp(Warp.stretch(size, size))


def add_objects(
    builder: IndexBuilder, image: int, objects: Sequence[DrawnObject], points: Sequence[Keypoint]
) -> None:
    attach_keypoints(objects, points)
    for one in objects:
        builder.add_box(image, one.name, one.box, 0, one.flags, shapes_of(builder, image, one))
