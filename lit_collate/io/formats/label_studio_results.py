"""Turn the results of one Label Studio annotation into regions, with corners in 0..1."""

import io
from collections import Counter, defaultdict

import numpy as np

from lit_collate.io import text
from lit_collate.io.formats.boxes import check_box_count, extent
from lit_collate.io.formats.drawn_objects import (
    DrawnObject,
    Keypoint,
    attach_keypoints,
    mask_size,
    shapes_of,
)
from lit_collate.io.formats.figures import Figure, Point, ellipse, polygon, rectangle
from lit_collate.io.formats.readings import labelled_size
from lit_collate.io.formats.regions import Record, Region, numbers_of
from lit_collate.io.images import read_size
from lit_collate.io.index.builder import IndexBuilder, declared_size
from lit_collate.io.index.sizes import is_nearly
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.structures.geometry import Size
from lit_collate.structures.masks import Patch

_GEOMETRY = ("x", "y", "width", "height", "radiusx", "radiusy", "rotation", "points", "rle")
_NOT_READ = {
    "imagedataurl": "a bitmask",
    "vertices": "a vector path",
    "sequence": "a track in a video",
}


def read_regions(builder: IndexBuilder, image: int, results: list[object]) -> list[Region]:
    """Read an annotation's regions, and note the image size that they declare."""
    records = [text.as_record(result, "a result") for result in results]
    if len({str(one.get("to_name")) for one in records if "original_width" in one}) > 1:
        raise UNREADABLE_ANNOTATION.exception("the task has regions on several images")
    shapes = _shapes(records)
    check_box_count(shapes)
    size = _image_size(builder, image, [shape for shape, _ in shapes])
    objects, classes, points = [], [], []
    for shape, attributes in shapes:
        if unread := next((kind for key, kind in _NOT_READ.items() if key in shape), None):
            raise UNREADABLE_ANNOTATION.exception(
                f"it has {unread}, and only rectangles, polygons, ellipses and brush masks are read"
            )
        if _is_keypoint(shape):
            if builder.options.keypoints:
                points.append(_keypoint(shape, attributes, size))
            else:
                builder.note_unread_shape(image, "keypoint")
        elif not shape.keys().isdisjoint(_GEOMETRY):  # or it is about the whole image
            is_brush = "rle" in shape
            figure = _brush(shape, mask_size(builder, image)) if is_brush else _figure(shape, size)
            objects.append(DrawnObject("", [figure], str(shape.get("id") or "") or None))
            classes.append(attributes)
    attach_keypoints(objects, points)
    return [_region(builder, image, *pair, size) for pair in zip(objects, classes)]


def _region(
    builder: IndexBuilder,
    image: int,
    drawn: DrawnObject,
    attributes: dict[str, list[str]],
    size: Size,
) -> Region:
    """Scale an object from pixels to 0..1."""
    (height, width), (x1, y1, x2, y2) = size, drawn.box
    shapes = shapes_of(builder, image, drawn)
    if shapes and builder.options.shape_fields:
        points, corners = shapes.keypoints, shapes.corners
        shapes = shapes._replace(
            polygons=[np.reshape(part, (-1, 2)) / (width, height) for part in shapes.polygons],
            keypoints=None if points is None else np.divide(points, (width, height, 1)),
            corners=None if corners is None else np.divide(corners, (width, height)),
        )
    return Region(image, (x1 / width, y1 / height, x2 / width, y2 / height), attributes, shapes)


def _shapes(results: list[Record]) -> list[tuple[Record, dict[str, list[str]]]]:
    """Join the results of each region, and give its fields and its attributes.

    Each tag that describes a region writes a result with the region's id. JSON-MIN has no ids, but
    repeats the geometry.
    """
    fields: dict[object, Record] = defaultdict(dict)
    attributes: dict[object, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    seen: Counter[tuple[str, str]] = Counter()
    for result in results:
        if result.get("type") == "relation":
            continue
        value = text.as_record(result.get("value"), "the value of a result")
        region = str(result.get("id") or [value.get(key) for key in _GEOMETRY])
        tag = str(result.get("from_name"))
        seen[region, tag] += 1  # a tag that comes again describes another region
        key = region, seen[region, tag]
        fields[key] |= result | value
        for name in value:
            if name.endswith("labels"):
                attributes[key]["label"] += _names(value[name], name)
            elif name in ("choices", "taxonomy"):
                attributes[key][f"{name} of {tag}"] += _names(value[name], name)
    return [(fields[key], attributes[key]) for key in fields]


def _names(values: object, what: str) -> list[str]:
    """Read a list of names. A taxonomy gives the path to each, which ends with the name."""
    listed = [values] if isinstance(values, str) else text.as_list(values, what)
    ends = (one[-1] if isinstance(one, list) and one else one for one in listed)
    return [text.as_name(one, f"one of {what}") for one in ends]


def _image_size(builder: IndexBuilder, image: int, shapes: list[Record]) -> Size:
    """Give the size that the percentages refer to.

    ``image_rotation`` only rotates the view. But early versions rotated the regions too, and
    swapped the declared sides.
    """
    record, options = builder.records[image], builder.options
    sizes = (declared_size(one.get("original_height"), one.get("original_width")) for one in shapes)
    # Label Studio declares 1 x 1 for an image that it has not loaded yet.
    record.declared = declared = next((size for size in sizes if size and size != (1, 1)), None)
    record.normalised = True
    if declared and record.path and options.on_wrong_size == "auto":
        real = labelled_size(builder, record.path)
        is_swapped = real == declared[::-1] and not is_nearly(real, declared)
        if is_swapped and read_size(builder.full_path(record.path), options.exif, declared) == real:
            raise UNREADABLE_ANNOTATION.exception(
                f"it was labelled rotated, at {declared[1]} x {declared[0]}, and the file has "
                f"{real[1]} x {real[0]} pixels. Rotate the file to match, or pass "
                'on_wrong_size="scale" if only the declared size is wrong'
            )
    return declared or labelled_size(builder, record.path)


def _is_keypoint(shape: Record) -> bool:
    """Whether a shape is a point. Its ``width`` is that of the dot that shows it."""
    kind = str(shape.get("type", "")).lower()
    is_bare = {"x", "y"} <= shape.keys() and shape.keys().isdisjoint(("height", "radiusx"))
    is_rectangle = kind.startswith("rectangle") or "rectanglelabels" in shape
    return kind.startswith("keypoint") or (is_bare and not is_rectangle)


def _keypoint(shape: Record, attributes: dict[str, list[str]], size: Size) -> Keypoint:
    x, y = numbers_of(shape, "x", "y")
    name, parent = (attributes.get("label") or ["point"])[0], str(shape.get("parentid") or "")
    return Keypoint(name, x * size[1] / 100, y * size[0] / 100, group=parent or None)


def _brush(shape: Record, size: Size) -> Figure:
    try:
        data = bytes(text.as_list(shape["rle"], "rle"))  # type: ignore[arg-type]
        alpha = _brush_values(data, 4 * size[0] * size[1])[3::4].reshape(size)
    except (ValueError, TypeError, OverflowError):
        raise UNREADABLE_ANNOTATION.exception(
            f"it has a brush mask that is damaged, or is not of {size[1]} x {size[0]} pixels"
        ) from None
    mask = Patch.of((alpha > alpha.max() // 2).view(np.uint8))  # a stroke's edge is soft
    return Figure(mask.extent, pixels=lambda: mask)


def _brush_values(data: bytes, count: int) -> np.ndarray:
    """Decode the RGBA values of a brush mask. Raises ValueError.

    The header has their number, their width in bits, and four widths for the length of a run. A
    run says whether it repeats one value or lists its values, and which width its length has.
    """
    stream = io.StringIO(f"{int.from_bytes(data):0{8 * len(data)}b}")

    def take(bits: int) -> int:
        return int(stream.read(bits), 2)

    if take(32) != count:
        raise ValueError
    value_bits, length_bits = take(5) + 1, [take(4) + 1 for _ in range(4)]
    values, start = np.zeros(count, np.uint8), 0
    while start < count:
        is_repeat, length = take(1), take(length_bits[take(2)]) + 1
        run = [take(value_bits) for _ in range(1 if is_repeat else length)]
        values[start : start + length] = run
        start += length
    return values


def _figure(shape: Record, size: Size) -> Figure:
    """Give a shape in pixels. It is rotated there, since 1% of each side is not one length."""
    height, width = size
    if "points" in shape:
        return polygon([(x * width / 100, y * height / 100) for x, y in _points(shape)])
    degrees = text.as_number(shape.get("rotation") or 0, "the rotation of a region")
    is_ellipse = "radiusx" in shape
    sides = ("radiusx", "radiusy") if is_ellipse else ("width", "height")
    percents = numbers_of(shape, "x", "y", *sides)
    x, y, across, down = (part * side / 100 for part, side in zip(percents, (width, height) * 2))
    if is_ellipse:  # x and y are its centre
        return ellipse(x, y, across, down, degrees)
    box = extent((x, x + across), (y, y + down))
    return rectangle(box, degrees or None, about=(x, y))


def _points(shape: Record) -> list[Point]:
    points = [
        [text.as_number(number, "a point's value") for number in text.as_list(point, "a point")]
        for point in text.as_list(shape["points"], "points")
    ]
    if not points or any(len(point) != 2 for point in points):
        raise UNREADABLE_ANNOTATION.exception("a polygon needs points, each with an x and a y")
    return [(x, y) for x, y in points]
