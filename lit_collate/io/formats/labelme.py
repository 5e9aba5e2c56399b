"""LabelMe: one JSON file per image, with a list of shapes."""

import base64
import io
import json
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from lit_collate.io import text
from lit_collate.io.formats.base import (
    DECIMALS,
    FLAGS,
    FileFormat,
    FileWriter,
    OutputDataset,
    OutputImage,
)
from lit_collate.io.formats.boxes import extent
from lit_collate.io.formats.drawn_objects import (
    DrawnObject,
    Keypoint,
    add_objects,
    join_parts,
    mask_size,
    placed,
    read_png,
)
from lit_collate.io.formats.figures import Figure, Point, ellipse, polygon, quadrilateral
from lit_collate.io.index.builder import (
    MAX_BOXES,
    ImageRecord,
    IndexBuilder,
    declared_size,
    too_many_boxes,
)
from lit_collate.io.index.findings import NOT_WRITTEN, Finding
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.path_resolver import PathResolver
from lit_collate.io.locate.paths import as_posix, name_of, stem_of
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.structures.masks import Mask, Patch, Polygons

SIGNS = re.compile(r'"(shapes|imagePath|imageData)\s*"\s*:', re.IGNORECASE)
_WITH_AREA = ("rectangle", "polygon", "circle", "mask", "oriented_rectangle", "rotation")
_IGNORE = "__ignore__"
_VERSION = "5.4.1"
"""The release of LabelMe whose files are written."""
_NAMES = "keypoint_names"
"""A key of ours, which keeps the order of the keypoints. LabelMe saves it again as it is."""
_OTHER_BOXES = Finding(
    NOT_WRITTEN,
    "Boxes that become the extent of their mask, which is over a pixel away",
    "Write COCO or CVAT to keep them.",
)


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
        size = declared_size(document.get("imageheight"), document.get("imagewidth"))
        builder.records[image].declared = size
        if builder.options.keypoints:
            names = text.as_list(document.get(_NAMES) or [], _NAMES)
            builder.shapes.name_keypoints(text.as_name(name, "a keypoint") for name in names)
        _read_shapes(builder, image, text.as_list(document.get("shapes"), "shapes"))
    return as_posix(str(document.get("imagepath") or ""))


def _read_shapes(builder: IndexBuilder, image: int, shapes: list[object]) -> None:
    drawn, keypoints = [], []
    for number, entry in enumerate(shapes, 1):
        shape = text.as_record(entry, f"shape {number}")
        name = text.as_name(shape.get("label"), f"the label of shape {number}")
        kind = str(shape.get("shape_type") or "polygon").strip().lower()
        group = None if shape.get("group_id") is None else str(shape["group_id"])
        flags = stated if isinstance(stated := shape.get("flags"), dict) else {}
        if kind == "point" and builder.options.keypoints:
            x, y = _points(shape, number, fewest=1)[0]
            keypoints.append(Keypoint(name, x, y, 1 if flags.get("occluded") else 2, group))
        elif kind in _WITH_AREA and name != _IGNORE:
            builder.fields |= flags.keys() & FLAGS
            figure = _figure(kind, _points(shape, number, fewest=2))
            if kind == "mask" and shape.get("mask"):
                pixels = partial(_pixels, builder, image, str(shape["mask"]), *figure.box[:2])
                figure = figure._replace(pixels=pixels)
            ticked = [flags.get(flag) is True for flag in FLAGS]
            drawn.append(DrawnObject(name, [figure], group, ticked))
        else:
            builder.note_unread_shape(image, f"{kind} {name!r}")
    add_objects(builder, image, join_parts(drawn), keypoints)


def _points(shape: dict[str, object], number: int, fewest: int) -> list[Point]:
    what = f"a point of shape {number}"
    pairs = [
        [text.as_number(value, what) for value in text.as_list(point, what)]
        for point in text.as_list(shape.get("points"), f"points of shape {number}")
    ]
    if len(pairs) < fewest or any(len(pair) != 2 for pair in pairs):
        raise UNREADABLE_ANNOTATION.exception(
            f"shape {number} needs {fewest} or more points, each with an x and a y"
        )
    return [(x, y) for x, y in pairs]


def _figure(kind: str, points: list[Point]) -> Figure:
    if kind == "circle":
        radius = math.dist(points[0], points[1])
        return ellipse(*points[0], radius, radius)
    if kind == "polygon":
        return polygon(points)
    if kind in ("oriented_rectangle", "rotation") and len(points) == 4:
        return quadrilateral(points)
    x1, y1, x2, y2 = extent(*zip(*points))
    last = kind == "mask"  # its second point is its last pixel
    return Figure((x1, y1, x2 + last, y2 + last))


def _pixels(builder: IndexBuilder, image: int, encoded: str, left: float, top: float) -> Mask:
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        data = b""
    png = read_png(data)
    pixels = np.asarray(png if len(png.getbands()) == 1 else png.convert("L"))
    return placed(pixels, left, top, mask_size(builder, image))


def _shape(kind: str, points: object) -> dict[str, object]:
    return {"points": np.round(np.asarray(points), DECIMALS).tolist(), "shape_type": kind}


def _mask_shape(patch: Patch) -> dict[str, object]:
    (left, top, right, bottom), png = patch.window, io.BytesIO()
    Image.fromarray(patch.pixels).save(png, "PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    return _shape("mask", [[left, top], [right - 1, bottom - 1]]) | {"mask": encoded}


def _outlines(dataset: OutputDataset, image: OutputImage, row: int) -> list[dict[str, object]]:
    """Draw an object. It gets no rectangle beside a mask: LabelMe's tools would fill that too."""
    if "corners" in dataset.shapes:
        return [_shape("polygon", image.shapes["corners"][row])]
    if "masks" not in dataset.shapes:
        return [{"points": image.boxes[row].reshape(2, 2).tolist(), "shape_type": "rectangle"}]
    mask = image.shapes["masks"][row]
    if abs(np.clip(mask.extent, 0, image.size[::-1] * 2) - image.boxes[row]).max() > 1:
        dataset.findings.add(_OTHER_BOXES, f"{image.file}, object {row + 1}")
    if isinstance(mask, Polygons):
        return [_shape("polygon", part) for part in mask.parts]
    return [_mask_shape(mask.patch())]


def _shapes(dataset: OutputDataset, image: OutputImage) -> Iterator[dict[str, object]]:
    for row, label in enumerate(image.labels):
        outlines = _outlines(dataset, image, row)
        points = image.shapes["keypoints"][row].tolist() if "keypoints" in dataset.shapes else []
        group = {"group_id": row + 1 if points or len(outlines) > 1 else None}
        flags = {name: bool(image.fields[name][row]) for name in dataset.fields}
        for outline in outlines:
            yield {"label": dataset.classes[label], **outline, **group, "flags": flags}
        for name, (x, y, visibility) in zip(dataset.keypoint_names, points):
            if visibility:
                own = {"occluded": visibility == 1}
                yield {"label": name, **_shape("point", [[x, y]]), **group, "flags": own}


def write(folder: Path, dataset: OutputDataset) -> None:
    for image in dataset.images:
        document: dict[str, object] = {
            "version": _VERSION,
            "flags": {},
            "shapes": list(_shapes(dataset, image)),
            "imagePath": name_of(image.file),
            "imageData": None,
            "imageHeight": image.size[0],
            "imageWidth": image.size[1],
        }
        if "keypoints" in dataset.shapes:
            document[_NAMES] = dataset.keypoint_names
        (folder / image.file).with_suffix(".json").write_text(json.dumps(document), "ascii")


FORMAT = FileFormat(
    "labelme",
    ("json",),
    find,
    read,
    has_file_per_image=True,
    has_stem_ids=True,
    writer=FileWriter(
        write,
        FLAGS,
        image_folder="{split}",
        reserved_names=(_IGNORE,),
        shapes=(("masks", "corners"), ("keypoints",)),
    ),
)
