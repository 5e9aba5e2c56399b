"""Turn the results of one Label Studio annotation into regions, with corners in 0..1."""

import math
from collections import Counter, defaultdict

from lit_collate.io import text
from lit_collate.io.formats.boxes import Corners, check_box_count, ellipse_extent, extent
from lit_collate.io.formats.readings import labelled_size
from lit_collate.io.formats.regions import Record, Region, numbers_of
from lit_collate.io.images import read_size
from lit_collate.io.index.builder import IndexBuilder, declared_size
from lit_collate.io.index.sizes import is_nearly
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.structures.geometry import Size

_GEOMETRY = ("x", "y", "width", "height", "radiusx", "radiusy", "rotation", "points")
_NOT_READ = {
    "rle": "a brush mask",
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
    regions = []
    for shape, attributes in shapes:
        if unread := next((kind for key, kind in _NOT_READ.items() if key in shape), None):
            raise UNREADABLE_ANNOTATION.exception(
                f"it has {unread}, and only rectangles, polygons and ellipses are read"
            )
        if _is_keypoint(shape):
            builder.note_unread_shape(image, "keypoint")
        elif not shape.keys().isdisjoint(_GEOMETRY):  # or it is about the whole image
            regions.append(Region(image, _corners(shape, size), attributes))
    return regions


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


def _corners(shape: Record, size: Size) -> Corners:
    """Give a shape's extent. It is rotated in pixels, since 1% of each side is not one length."""
    if "points" in shape:
        x1, y1, x2, y2 = extent(*zip(*_polygon(shape)))
        return x1 / 100, y1 / 100, x2 / 100, y2 / 100
    height, width = size
    degrees = text.as_number(shape.get("rotation") or 0, "the rotation of a region")
    is_ellipse = "radiusx" in shape
    sides = ("radiusx", "radiusy") if is_ellipse else ("width", "height")
    percents = numbers_of(shape, "x", "y", *sides)
    x, y, across, down = (part * side / 100 for part, side in zip(percents, (width, height) * 2))
    if is_ellipse:  # x and y are its centre
        x1, y1, x2, y2 = ellipse_extent(x, y, across, down, degrees)
    else:
        x1, y1, x2, y2 = extent(*zip(*_rectangle(x, y, across, down, degrees)))
    return x1 / width, y1 / height, x2 / width, y2 / height


def _rectangle(
    x: float, y: float, width: float, height: float, degrees: float
) -> list[tuple[float, float]]:
    """Give the corners of a rectangle that is rotated clockwise about its top left corner."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = (0, 0), (width, 0), (width, height), (0, height)
    return [(x + dx * cos - dy * sin, y + dx * sin + dy * cos) for dx, dy in offsets]


def _polygon(shape: Record) -> list[list[float]]:
    points = [
        [text.as_number(number, "a point's value") for number in text.as_list(point, "a point")]
        for point in text.as_list(shape["points"], "points")
    ]
    if not points or any(len(point) != 2 for point in points):
        raise UNREADABLE_ANNOTATION.exception("a polygon needs points, each with an x and a y")
    return points
