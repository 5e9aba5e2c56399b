"""CVAT for images: one XML file, with the shapes of every image."""

from collections.abc import Iterator
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from lit_collate.io import text
from lit_collate.io.formats.base import FLAGS, FileFormat
from lit_collate.io.formats.cvat_writer import WRITER
from lit_collate.io.formats.drawn_objects import (
    DrawnObject,
    Keypoint,
    add_objects,
    join_parts,
    mask_size,
    placed,
)
from lit_collate.io.formats.figures import Figure, Point, ellipse, polygon, rectangle
from lit_collate.io.index.builder import MAX_BOXES, IndexBuilder, declared_size, too_many_boxes
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.opening import MAX_PIXELS
from lit_collate.io.split_names import is_other_split, split_of_file, split_of_folder
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_number, tag_of
from lit_collate.structures.masks import Mask

_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_WITH_POINTS = ("points", "skeleton")
_LABELS_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


def find(file_index: FileIndex) -> list[str]:
    files = file_index.with_suffix("xml")
    return [
        file
        for file in files
        if (len(files) < 100 or file not in file_index.images)  # or they are VOC's
        and text.root_tag(file_index.full_path(file)) == "annotations"
    ]


def read(builder: IndexBuilder, files: list[str]) -> None:
    builder.many_images_per_file = True
    for file in files:
        with builder.reading_table(file):
            path = builder.full_path(file)
            content = text.read_xml(path, builder.options.encoding, text.MAX_EMBEDDING_BYTES)
            root = text.parse_xml(content, path)
            if _all(root, "track"):
                raise UNREADABLE_ANNOTATION.exception(
                    f"{path} is CVAT for video, whose tracks are not read. Export the task as "
                    '"CVAT for images".'
                )
            builder.categories |= dict.fromkeys(
                name for name, kind in _labels(root) if kind not in _LABELS_WITHOUT_AREA
            )
            declared = root.iterfind("meta//attribute/name")
            builder.fields |= {name.text for name in declared if name.text in FLAGS}
            _require_one_task_per_name(root, path)
            subsets = {_attributes(element).get("subset") for element in _all(root, "image")}
            numbered = _declare_keypoints(builder, root) if builder.options.keypoints else set()
            for element in _all(root, "image"):
                image = _add_image(builder, file, element, has_one_subset=len(subsets) == 1)
                with builder.reading(image):
                    if len(element) > MAX_BOXES:
                        raise too_many_boxes(builder.where(image))
                    with text.errors_at(builder.where(image), "Fix it."):
                        _read_shapes(builder, image, element, numbered)


def _all(element: Element, tag: str) -> list[Element]:
    return [child for child in element if tag_of(child) == tag]


def _attributes(element: Element) -> dict[str, str]:
    return {name.lower(): value.strip() for name, value in element.attrib.items()}


def _labels(root: Element) -> Iterator[tuple[str, str]]:
    """List the name and the type of each declared label."""
    for meta in _all(root, "meta"):
        for label in (element for element in meta.iter() if tag_of(element) == "label"):
            parts = {tag_of(child): (child.text or "").strip() for child in label}
            if parts.get("name"):
                yield parts["name"], parts.get("type", "")


def _declare_keypoints(builder: IndexBuilder, root: Element) -> set[str]:
    """Order the keypoints as their labels are. Give the labels whose shapes have several points."""
    shapes = (_attributes(element) for element in root.iter() if tag_of(element) == "points")
    numbered = {one.get("label", "") for one in shapes if ";" in one.get("points", "").strip(";")}
    names = (name for name, kind in _labels(root) if kind == "points" and name not in numbered)
    builder.shapes.name_keypoints(names)
    return numbered


def _require_one_task_per_name(root: Element, path: str) -> None:
    """Refuse two tasks that share an image name, since their boxes would land on one image."""
    tasks: dict[tuple[str | None, str | None], str | None] = {}
    for stated in map(_attributes, _all(root, "image")):
        name, task = stated.get("name"), stated.get("task_id")
        if (first := tasks.setdefault((stated.get("subset"), name), task)) != task:
            raise UNREADABLE_ANNOTATION.exception(
                f"{path}: the tasks {first} and {task} both have an image {name!r}. Export each "
                "task to a folder of its own, and pass the list of those."
            )


def _add_image(builder: IndexBuilder, file: str, element: Element, has_one_subset: bool) -> int:
    stated = _attributes(element)
    if not stated.get("name"):
        raise UNREADABLE_ANNOTATION.exception(
            f"{builder.full_path(file)}: an <image> has no name. Add it."
        )
    subset = stated.get("subset", "")
    is_split = not has_one_subset or split_of_folder(subset) or is_other_split(subset.lower())
    name = stated["name"] if subset == "default" else builder.in_folder(stated["name"], subset)
    image = builder.add_named_image(name, file, split_of_file(file), 0, subset if is_split else "")
    builder.records[image].declared = declared_size(stated.get("height"), stated.get("width"))
    return image


def _read_shapes(builder: IndexBuilder, image: int, element: Element, numbered: set[str]) -> None:
    drawn, skeletons, points = [], [], []
    for number, shape in enumerate(element, 1):
        kind, values = tag_of(shape), _attributes(shape)
        if kind not in _WITH_AREA and not (builder.options.keypoints and kind in _WITH_POINTS):
            if kind != "tag":  # it labels the whole image
                builder.note_unread_shape(image, f"{kind} {values.get('label')!r}")
            continue
        try:
            if not (name := values["label"]):
                raise KeyError("label")
            group = values.get("group_id", "").lstrip("0") or None
            if kind == "points":
                points += _keypoints(values, group, numbered)
            elif kind == "skeleton":
                parts = map(_attributes, _all(shape, "points"))
                own = [point for part in parts for point in _keypoints(part, group, numbered)]
                skeletons.append(DrawnObject(name, [], group, _flags(shape), own))
            else:
                figure = _figure(builder, image, kind, values)
                drawn.append(DrawnObject(name, [figure], group, _flags(shape)))
        except (KeyError, ValueError) as error:
            is_missing = isinstance(error, KeyError)
            problem = f"no {error}" if is_missing else "a value that is not a number"
            raise UNREADABLE_ANNOTATION.exception(
                f"shape {number}, a <{kind}>, has {problem}"
            ) from None
    objects, groups = join_parts(drawn), {one.group for one in drawn} - {None}
    for skeleton in skeletons:
        places = [(point.x, point.y) for point in skeleton.keypoints if point.visibility]
        if skeleton.group in groups:
            points += [point for point in skeleton.keypoints if point.visibility]
        elif places:  # it is an object of its own
            skeleton.figures.append(Figure(polygon(places).box))
            objects.append(skeleton)
        builder.shapes.name_keypoints(point.name for point in skeleton.keypoints)
    add_objects(builder, image, objects, points)


def _flags(shape: Element) -> list[bool]:
    """Read the checkboxes that are named like a flag."""
    ticked = [one.get("name") for one in shape if (one.text or "").strip().lower() == "true"]
    return [name in ticked for name in FLAGS]


def _points(values: dict[str, str]) -> list[Point]:
    points = (point.split(",") for point in values["points"].strip(";").split(";"))
    return [(parse_number(x), parse_number(y)) for x, y in points]


def _keypoints(values: dict[str, str], group: str | None, numbered: set[str]) -> list[Keypoint]:
    name = values["label"]
    visibility = 0 if values.get("outside") == "1" else 1 if values.get("occluded") == "1" else 2
    return [
        Keypoint(f"{name} {number}" if name in numbered else name, x, y, visibility, group)
        for number, (x, y) in enumerate(_points(values), 1)
    ]


def _figure(builder: IndexBuilder, image: int, kind: str, values: dict[str, str]) -> Figure:
    def numbers(*names: str) -> list[float]:
        return [parse_number(values[name]) for name in names]

    degrees = parse_number(values.get("rotation") or "0")
    if kind == "box":
        return rectangle(
            numbers("xtl", "ytl", "xbr", "ybr"), degrees if "rotation" in values else None
        )
    if kind == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        return ellipse(x, y, rx, ry, degrees)
    if kind == "polygon":
        return polygon(_points(values))
    x, y, width, height = window = numbers("left", "top", "width", "height")
    pixels = partial(_pixels, builder, image, values.get("rle", ""), window)
    return Figure((x, y, x + width, y + height), pixels=pixels)


def _pixels(builder: IndexBuilder, image: int, rle: str, window: list[float]) -> Mask:
    """Decode the runs of 0 and of 1 in turn, which go along the rows of the mask's window."""
    left, top, width, height = map(int, window)
    runs = [int(run) for run in map(str.strip, rle.split(",")) if run.isdecimal() and len(run) < 12]
    if min(width, height) < 1 or not sum(runs) == width * height <= MAX_PIXELS:
        raise UNREADABLE_ANNOTATION.exception(
            f"a <mask> of {width} x {height} pixels has runs of {sum(runs):,} pixels"
        )
    pixels = (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(height, width)
    return placed(pixels, left, top, mask_size(builder, image))


FORMAT = FileFormat("cvat", ("xml",), find, read, has_stem_ids=True, writer=WRITER)
