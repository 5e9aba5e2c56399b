"""LabelMe: one JSON file per image, with a list of shapes."""

import json
import math
import re
from pathlib import Path

from lit_collate.io import text
from lit_collate.io.formats.base import FLAGS, FileFormat, FileWriter, OutputDataset
from lit_collate.io.formats.boxes import Corners, around, extent
from lit_collate.io.index.builder import (
    MAX_BOXES,
    ImageRecord,
    IndexBuilder,
    declared_size,
    too_many_boxes,
)
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.path_resolver import PathResolver
from lit_collate.io.locate.paths import as_posix, name_of, stem_of
from lit_collate.io.text import UNREADABLE_ANNOTATION

SIGNS = re.compile(r'"(shapes|imagePath|imageData)\s*"\s*:', re.IGNORECASE)
_WITH_AREA = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation")
_IGNORE = "__ignore__"
_VERSION = "5.0.1"
"""The release of LabelMe whose files are written."""

_Object = tuple[str, Corners, list[bool]]
"""A class, a box and its flags."""


def find(file_index: FileIndex) -> list[str]:
    """List LabelMe's files. Other JSON that is named after an image counts as a damaged one."""
    files = file_index.with_suffix("json")
    known = {file for file in files if SIGNS.search(file_index.peek(file))}
    return [file for file in files if file in known or (known and file in file_index.images)]


def read(builder: IndexBuilder, files: list[str]) -> None:
    annotations = PathResolver(files)
    for file in files:
        image, name = builder.add_image(ImageRecord(stem_of(file), file)), name_of(file)
        with builder.reading(image):
            stated = _read_file(builder, image)
            name = builder.image_name(file, stated, annotations)
        builder.locate(image, name)


def _read_file(builder: IndexBuilder, image: int) -> str:
    """Add one file's boxes, and return the image name that it states."""
    path = builder.where(image)
    content = builder.read_text(builder.records[image].source, text.MAX_EMBEDDING_BYTES)
    if content.count('"points"') > MAX_BOXES:
        raise too_many_boxes(path)
    parsed = text.parse_json(content, path)
    with text.errors_at(path, "Save it again in LabelMe."):
        document = text.as_record(parsed, "its content")
        shapes = text.as_list(document.get("shapes"), "shapes")
        for name, corners, flags in _objects(builder, image, shapes):
            builder.add_box(image, name, corners, flags=flags)
    size = declared_size(document.get("imageheight"), document.get("imagewidth"))
    builder.records[image].declared = size
    return as_posix(str(document.get("imagepath") or ""))


def _objects(builder: IndexBuilder, image: int, shapes: list[object]) -> list[_Object]:
    """Read each object's class and box. Polygons of one label and ``group_id`` are one object."""
    objects: dict[object, _Object] = {}
    for number, entry in enumerate(shapes, 1):
        shape = text.as_record(entry, f"shape {number}")
        name = text.as_name(shape.get("label"), f"the label of shape {number}")
        kind = str(shape.get("shape_type") or "polygon").strip().lower()
        if kind not in _WITH_AREA or name == _IGNORE:
            builder.note_unread_shape(image, f"{kind} {name!r}")
            continue
        corners = _corners(
            kind, text.as_list(shape.get("points"), f"points of shape {number}"), number
        )
        is_part = kind == "polygon" and shape.get("group_id") is not None
        key = (name, str(shape["group_id"])) if is_part else number
        if key in objects:
            both = (*objects[key][1], *corners)
            corners = extent(both[0::2], both[1::2])
        objects[key] = name, corners, _flags(builder, shape.get("flags"))
    return list(objects.values())


def _flags(builder: IndexBuilder, stated: object) -> list[bool]:
    flags = stated if isinstance(stated, dict) else {}
    builder.fields |= flags.keys() & FLAGS
    return [flags.get(name) is True for name in FLAGS]


def _corners(kind: str, points: list[object], number: int) -> Corners:
    what = f"a point of shape {number}"
    pairs = [
        [text.as_number(value, what) for value in text.as_list(point, what)] for point in points
    ]
    if len(pairs) < 2 or any(len(pair) != 2 for pair in pairs):
        raise UNREADABLE_ANNOTATION.exception(
            f"shape {number} needs two or more points, each with an x and a y"
        )
    if kind == "circle":
        diameter = 2 * math.dist(pairs[0], pairs[1])
        return around(pairs[0][0], pairs[0][1], diameter, diameter)
    x1, y1, x2, y2 = extent(*zip(*pairs))
    return (x1, y1, x2 + 1, y2 + 1) if kind == "mask" else (x1, y1, x2, y2)  # masks are inclusive


def write(folder: Path, dataset: OutputDataset) -> None:
    for image in dataset.images:
        shapes = [
            {
                "label": dataset.classes[label],
                "points": [box[:2], box[2:]],
                "group_id": None,
                "shape_type": "rectangle",
                "flags": {name: bool(image.fields[name][row]) for name in dataset.fields},
            }
            for row, (label, box) in enumerate(zip(image.labels, image.boxes.tolist()))
        ]
        document: dict[str, object] = {
            "version": _VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": name_of(image.file),
            "imageData": None,
            "imageHeight": image.size[0],
            "imageWidth": image.size[1],
        }
        (folder / image.file).with_suffix(".json").write_text(json.dumps(document), "ascii")


FORMAT = FileFormat(
    "labelme",
    ("json",),
    find,
    read,
    has_file_per_image=True,
    has_stem_ids=True,
    writer=FileWriter(write, FLAGS, image_folder="{split}", reserved_names=(_IGNORE,)),
)
