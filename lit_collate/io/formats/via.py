"""The VGG Image Annotator (VIA), versions 1 and 2: a project, or its annotations as JSON or CSV."""

import math
import re

from lit_collate.io import text
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.boxes import check_box_count
from lit_collate.io.formats.drawn_objects import DrawnObject, shapes_of
from lit_collate.io.formats.figures import Figure, Point, ellipse, polygon, rectangle
from lit_collate.io.formats.regions import (
    Record,
    Region,
    add_regions,
    csv_records,
    find_exports,
    numbers_of,
    path_of_url,
)
from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.split_names import split_of_file
from lit_collate.io.text import UNREADABLE_ANNOTATION

_SIGNS = re.compile(
    r'region[ _-]shape[ _-]attributes|"(shape_attributes|file_attributes|base64_img_data|'
    r'_via_settings|_via_img_metadata)\s*"\s*:',
    re.IGNORECASE,
)
_VERSION_3 = re.compile(r'"vid_list"\s*:|CSV_HEADER = metadata_id')
_WITHOUT_AREA = ("point", "polyline")

_Options = dict[tuple[str, str], str]
"""The description of each numbered option, by its attribute and its number."""


def find(file_index: FileIndex) -> list[str]:
    return find_exports(file_index, lambda head: _SIGNS.search(head) or _VERSION_3.search(head))


def read(builder: IndexBuilder, files: list[str]) -> None:
    builder.many_images_per_file = True
    entries: list[tuple[str, str, Record]] = []
    options: _Options = {}  # those of a project also hold for the exports beside it
    for file in files:
        with builder.reading_table(file):
            entries += [(file, name, entry) for name, entry in _images(builder, file, options)]
    regions: list[Region] = []
    for file, name, entry in entries:
        image = builder.add_named_image(path_of_url(name), file, split_of_file(file))
        with builder.reading(image), text.errors_at(builder.where(image), "Fix it in VIA."):
            regions += _regions(builder, image, entry, options)
    add_regions(builder, regions)


def _images(builder: IndexBuilder, file: str, options: _Options) -> list[tuple[str, Record]]:
    """Read the name and the entry of each image in a file, and add a project's ``options``."""
    path, content = builder.full_path(file), builder.read_text(file, text.MAX_TABLE_BYTES)
    if _VERSION_3.search(builder.file_index.peek(file)):
        raise UNREADABLE_ANNOTATION.exception(
            f"{path} is from VIA 3, and only VIA 1 and 2 are read. Convert it to COCO or CSV."
        )
    if file.lower().endswith(".json"):
        document = text.parse_json(content, path)
    else:
        document = _entries_of_csv(content, path)
    with text.errors_at(path, "Export it again."):
        if isinstance(document, dict):
            project = text.as_record(document, "its content")
            options |= _numbered_options(project)
            document = project.get("_via_img_metadata", document)
        entries = [text.as_record(one, "an image") for one in _members(document, "its content")]
        if not entries:
            raise UNREADABLE_ANNOTATION.exception("it lists no images")
        return [(text.as_name(one.get("filename"), "a filename"), one) for one in entries]


def _entries_of_csv(content: str, path: str) -> list[Record]:
    """Gather rows, which have one region each, into entries like those of the JSON."""
    regions: dict[str, list[Record]] = {}
    sizes: dict[str, object] = {}
    for line, row in csv_records(content, path, ["region_shape_attributes"]):
        where = f"{path}, line {line}"
        with text.errors_at(where, "Fill it in."):
            name = text.as_name(row.get("filename"), "the filename")
        shape, attributes = (
            text.parse_json(str(row.get(column) or "{}"), f"{where}: {column}")
            for column in ("region_shape_attributes", "region_attributes")
        )
        if (size := row.get("file_size")) and sizes.setdefault(name, size) != size:
            raise UNREADABLE_ANNOTATION.exception(
                f"{where}: {name!r} has the file_size {size!r:.40} here, and {sizes[name]!r:.40} "
                "above. Correct the cell. If they are two images, give each its own name."
            )
        own = regions.setdefault(name, [])
        if shape or attributes or str(row.get("region_count", "")).strip("0.,"):
            own.append({"shape_attributes": shape, "region_attributes": attributes})
    return [{"filename": name, "regions": own} for name, own in regions.items()]


def _members(value: object, what: str) -> list[object]:
    """Take a list, or an object's values: VIA 1 numbers its regions with keys."""
    return list(value.values()) if isinstance(value, dict) else text.as_list(value, what)


def _numbered_options(project: Record) -> _Options:
    declared = text.as_record(project.get("_via_attributes") or {}, "_via_attributes")
    options = {}
    for attribute, entry in text.as_record(declared.get("region") or {}, "region").items():
        choices = text.as_record(entry, attribute).get("options") or {}
        for key, description in text.as_record(choices, f"options of {attribute}").items():
            if key.isdecimal() and str(description or "").strip():
                options[attribute, key] = str(description).strip()
    return options


def _regions(builder: IndexBuilder, image: int, entry: Record, options: _Options) -> list[Region]:
    members = _members(entry.get("regions"), "regions")
    check_box_count(members)
    regions = []
    for member in members:
        if member is None:  # JavaScript writes a gap in a list so
            continue
        region = text.as_record(member, "a region")
        shape = text.as_record(region.get("shape_attributes"), "shape_attributes")
        kind = text.as_name(shape.get("name"), "the name of a shape").lower()
        if kind in _WITHOUT_AREA:
            builder.note_unread_shape(image, kind)
            continue
        stated = text.as_record(region.get("region_attributes") or {}, "region_attributes")
        attributes = {
            attribute: [options.get((attribute, name), name) for name in _values(value)]
            for attribute, value in stated.items()
        }
        drawn = DrawnObject("", [_figure(kind, shape)])
        regions.append(Region(image, drawn.box, attributes, shapes_of(builder, image, drawn)))
    return regions


def _values(value: object) -> list[str]:
    """List an attribute's values. A checkbox is an object, whose ticked options are true."""
    if isinstance(value, dict):
        value = [key for key, tick in value.items() if str(tick).lower() in ("true", "1")]
    values = value if isinstance(value, list) else [value]
    filled = (one for one in values if one is not None and str(one).strip())
    return [
        str(int(one) if type(one) is float and one.is_integer() else one).strip() for one in filled
    ]


def _figure(kind: str, shape: Record) -> Figure:
    if kind == "rect":
        x, y, width, height = numbers_of(shape, "x", "y", "width", "height")
        return rectangle((x, y, x + width, y + height))
    if kind == "circle":
        x, y, radius = numbers_of(shape, "cx", "cy", "r")
        return ellipse(x, y, radius, radius)
    if kind == "ellipse":
        x, y, rx, ry, radians = numbers_of({"theta": 0} | shape, "cx", "cy", "rx", "ry", "theta")
        return ellipse(x, y, rx, ry, math.degrees(radians % math.tau))
    if kind == "polygon":
        return polygon(_points(shape))
    raise UNREADABLE_ANNOTATION.exception(f"{kind[:80]!r} is not one of VIA's shapes")


def _points(shape: Record) -> list[Point]:
    xs, ys = (
        [text.as_number(one, f"a value of {key}") for one in text.as_list(shape.get(key), key)]
        for key in ("all_points_x", "all_points_y")
    )
    if not xs or len(xs) != len(ys):
        raise UNREADABLE_ANNOTATION.exception(f"a polygon has {len(xs)} x and {len(ys)} y values")
    return list(zip(xs, ys))


FORMAT = FileFormat("via", ("json", "csv", "tsv"), find, read, has_stem_ids=True, box_format="xywh")
