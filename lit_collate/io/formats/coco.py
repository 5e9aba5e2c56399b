"""COCO JSON: the official layout, and one file in each split's folder."""

import json
import os
import re
from contextlib import suppress
from itertools import repeat
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
import numpy as np

from lit_collate.io import text
from lit_collate.io.formats import coco_shapes, coco_writer, crowds, labelme
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.boxes import obey_box_format
from lit_collate.io.formats.figures import rectangle
from lit_collate.io.index.builder import (
    MAX_CLASSES,
    PASSED_OVER,
    ImageRecord,
    IndexBuilder,
    too_many_classes,
)
from lit_collate.io.index.findings import Finding
from lit_collate.io.index.identities import UNANNOTATED_IMAGES
from lit_collate.io.index.shapes import SHAPE_BITS, Shapes
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.path_resolver import own_folders
from lit_collate.io.locate.paths import name_of, stem_of
from lit_collate.io.opening import MAX_PIXELS
from lit_collate.io.split_names import split_of_file
from lit_collate.io.text import MAX_TABLE_BYTES, UNREADABLE_ANNOTATION, as_number, parse_json
from lit_collate.problems import DatasetError
from lit_collate.structures.classes import normalise_name

PARENT_CATEGORIES = Finding.with_own_code(
    "parent-category",
    "Categories left out because they only group others",
    "Name the category in `classes=` to keep it.",
    shown=0,
)


_T = TypeVar("_T")

_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff")
_SIGNS = re.compile(
    r'"images"\s*:\s*\[\s*\{|"annotations"\s*:\s*\[|"licenses"\s*:\s*\[', re.IGNORECASE
)
_NOT_GIVEN = msgspec.Raw()
_NOT_ZERO = re.compile(rb"[1-9]")
_LIKELY_NAME = re.compile(r"instances|coco|annotation|train|val|test", re.IGNORECASE)


# Decoding into these leaves the segmentations, which are most of a file, as text.
# gc=False spares the collector from walking a million records again and again as they are made.
class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None
    width: float | None = None
    height: float | None = None


class _Box(msgspec.Struct, gc=False, array_like=True, forbid_unknown_fields=True):
    x: float
    y: float
    w: float
    h: float


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: _Box
    area: float | None = None
    iscrowd: int | bool | None = 0
    ignore: object = None
    attributes: object = None
    segmentation: msgspec.Raw = _NOT_GIVEN
    keypoints: msgspec.Raw = _NOT_GIVEN


class _Category(msgspec.Struct, gc=False):
    id: int | str
    name: str | int
    supercategory: str | float | None = None
    keypoints: object = None

    @property
    def keypoint_names(self) -> list[str]:
        """Its keypoints' names, if they tell the points apart."""
        names = list(map(str, self.keypoints)) if isinstance(self.keypoints, list) else []
        return names if len(set(names)) == len(names) else []

    def __post_init__(self) -> None:
        if not str(self.name).strip():
            self.name = str(self.id)


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class _Listing(_File):
    """Images with no annotations, as for a challenge's test split: unlabelled, not background."""


class _WithoutBoxes(_File):
    """Annotations for another task, such as the labels of whole images."""


_Faults = list[tuple[int | str, str]]
"""The image id and the message of each annotation that cannot be read."""


def find(file_index: FileIndex) -> list[str]:
    files = [
        file for file in file_index.with_suffix("json") if _is_coco(file_index.full_path(file))
    ]

    def named(*starts: str) -> list[str]:
        return [file for file in files if name_of(file).lower().startswith(starts)]

    others, listings = named(*_OTHER_TASKS), named("image_info")
    boxes = sorted(set(files) - {*others, *listings})
    return (boxes or named("person_key")) + listings


def _keypoint_files(file_index: FileIndex, files: list[str]) -> list[str]:
    """Take the ``person_keypoints`` files in place of ``instances``, which have no keypoints."""
    own = [f for f in file_index.with_suffix("json") if name_of(f).lower().startswith("person_key")]
    listings = [file for file in files if name_of(file).lower().startswith("image_info")]
    return own + listings if own else files


def _is_coco(path: str) -> bool:
    """Whether a file is COCO's: by its first keys, or by its name if those do not show it."""
    head = text.peek(path).strip()
    if head.startswith("[") or labelme.SIGNS.search(head[:4096]):
        return False
    if _SIGNS.search(head):
        return True
    likely = '"categories"' in head or _LIKELY_NAME.search(os.path.basename(path)) is not None
    return likely and not head.endswith("}")


def _has_own_keys(path: str) -> bool:
    head = text.peek(path)
    return bool(_SIGNS.search(head) or re.search(r'"(categories|info)"', head))


def read(builder: IndexBuilder, files: list[str]) -> None:
    if builder.options.keypoints and not builder.one_file:
        files = _keypoint_files(builder.file_index, files)
    builder.fields |= {"iscrowd", "area"}
    builder.ordered = builder.trust_sizes = builder.many_images_per_file = True
    builder.states_every_box = True
    builder.one_split_is_whole = len(files) == 1 and split_of_file(files[0]) is None
    categories: list[_Category] = []
    listings: dict[str, _File] = {}
    without_boxes = {}
    for file in files:
        with builder.reading_table(file):
            path = builder.full_path(file)
            content, faults = _load(path, builder.options.encoding)
            is_info = name_of(file).lower().startswith("image_info")
            if isinstance(content, _Listing) or (
                is_info and not content.annotations and not faults
            ):
                listings[file] = content
            elif isinstance(content, _WithoutBoxes) and len(files) > 1:
                without_boxes[file] = content, faults
            else:
                _read_file(builder, file, content, faults)
                categories += content.categories
    for file, (content, faults) in without_boxes.items():
        if builder.splits.get(split_of_file(file) or "") or (
            builder.records and not builder.splits
        ):
            builder.findings.add(PASSED_OVER, f"{builder.full_path(file)}, which has no boxes")
        else:
            with builder.reading_table(file):
                _read_file(builder, file, content, faults)
    is_alone = len(listings) == len(files)
    for file, listing in listings.items():
        _read_listing(builder, file, listing, is_alone)
        if is_alone:
            categories += listing.categories
    _declare_categories(builder, categories)
    crowds.unmark_masks(builder)
    obey_box_format(builder, "COCO", "xywh")


def _declare_categories(builder: IndexBuilder, categories: list[_Category]) -> None:
    """Declare the classes by id, without the parent that Roboflow adds for its project."""
    parents = {c.supercategory for c in categories if c.supercategory != c.name}
    dropped: set[str] = set()
    for category in sorted(categories, key=lambda c: (_order(c.id), str(c.name))):
        only_a_parent = category.name in parents and str(category.name) not in builder.names
        if not only_a_parent:
            name = normalise_name(str(category.name))
            ids = (
                of_file[name] for of_file in builder.categories_by_file.values() if name in of_file
            )
            builder.categories.setdefault(name, min(ids, key=_order, default=category.id))
        elif str(category.name) not in dropped:
            dropped.add(str(category.name))
            builder.findings.add(PARENT_CATEGORIES, f"{category.name!r}, with the id {category.id}")


def _category_ids(content: _File) -> dict[str, int | str]:
    """Give each name's id. Of two, as with Roboflow's dummy 0, it is the one that is in use."""
    used = set(map(_same_id, {annotation.category_id for annotation in content.annotations}))
    ids: dict[str, int | str] = {}
    for category in sorted(content.categories, key=lambda c: _order(c.id)):
        name = normalise_name(str(category.name))
        if name not in ids or _same_id(ids[name]) not in used:
            ids[name] = category.id
    return ids


def _order(key: int | str) -> tuple[int, int | str]:
    key = _same_id(key)
    return (0, key) if isinstance(key, int) else (1, key)


def _same_id(key: int | str) -> int | str:
    """Normalise an id, so that ``7`` and ``"7"`` are equal."""
    return int(key) if isinstance(key, str) and re.fullmatch(r"\s*-?\d{1,18}\s*", key) else key


def _load(path: str, encoding: str | None) -> tuple[_File, _Faults]:
    """Decode a file, in one fast pass if it is regular."""
    data = text.read_bytes(path, MAX_TABLE_BYTES)
    try:
        content = text.decode(data, path, encoding) if encoding else data  # msgspec reads UTF-8
        return msgspec.json.decode(content, type=_File, strict=False), []
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _load_slowly(path, parse_json(text.decode(data, path, encoding), path))


def _load_slowly(path: str, document: object) -> tuple[_File, _Faults]:
    """Convert an irregular or damaged file record by record, so that errors can name each."""
    top = _tidy_record(document)
    is_listing = "images" in top and not any(key.startswith("anno") for key in top)
    if is_listing:
        top = {"categories": [], **top, "annotations": []}
    lists: dict[str, list[Any]] = {}
    faults = []
    for key, kind in (("images", _Image), ("annotations", _Annotation), ("categories", _Category)):
        if not isinstance(top.get(key), list):
            raise UNREADABLE_ANNOTATION.exception(
                f'{path} has no list of "{key}". A COCO file has images, annotations and '
                "categories."
            )
        lists[key] = []
        for position, record in enumerate(map(_tidy_record, top[key])):
            try:
                lists[key].append(msgspec.convert(record, kind, strict=False))
            except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
                message = f"{path}: {key}[{position}] cannot be read: {error}. Fix or remove it."
                if kind is not _Annotation or not isinstance(record.get("image_id"), int | str):
                    raise UNREADABLE_ANNOTATION.exception(message) from None
                faults.append((record["image_id"], message))
    if is_listing:
        return _Listing(**lists), faults
    has_boxes = not faults or any("bbox" in _tidy_record(one) for one in top["annotations"])
    return (_File if has_boxes else _WithoutBoxes)(**lists), faults


def _tidy_record(record: object) -> dict[str, Any]:
    if not isinstance(record, dict):
        return {}
    record = {key.strip().lower(): value for key, value in record.items()}
    for key, value in record.items():
        if key.endswith("id") and isinstance(value, float) and value.is_integer():
            record[key] = int(value)
        elif key in ("width", "height", "area", "iscrowd") and isinstance(value, str):
            record[key] = value.strip() or None
        elif key in ("segmentation", "keypoints"):
            record[key] = msgspec.Raw(json.dumps(value).encode())
        elif key == "bbox" and isinstance(value, list):
            with suppress(ValueError):  # the record is then named as it is
                record[key] = [as_number(v, key) if isinstance(v, str) else v for v in value]
    return record


def _read_listing(builder: IndexBuilder, file: str, listing: _File, is_alone: bool) -> None:
    """Add a file that only lists images. Beside annotated files it must be a test split."""
    name, split = name_of(file).lower(), split_of_file(file)
    if not is_alone:
        found = set(builder.file_index.images.exact(_files(listing), split)) - {None}
        annotated = {record.path for record in builder.records if record.labelled}
        is_for_testing = split == "test" or name.startswith("image_info")
        if not is_for_testing or not found or found & annotated:
            if not name.startswith("image_info"):
                builder.findings.add(UNANNOTATED_IMAGES, f"those in {builder.full_path(file)}")
            return
    rows = _add_images(builder, file, listing, split, labelled=False)
    has_labelled_test = any(builder.records[row].labelled for row in builder.splits["test"])
    own_split = "test" if split == "test" and not has_labelled_test else "unlabelled"
    builder.splits["test-dev" if "test-dev" in name and not is_alone else own_split] += rows


def _files(content: _File) -> list[str]:
    return [record.file_name or name_of(record.coco_url or "") for record in content.images]


def _add_images(
    builder: IndexBuilder, file: str, content: _File, split: str | None, labelled: bool = True
) -> range:
    builder.categories_by_file[file] = _category_ids(content)
    first, files = len(builder.records), _files(content)
    if builder.file_index.has_image_folder(stem_of(file)) and own_folders(stem_of(file)):
        files = [builder.in_folder(name, stem_of(file)) for name in files]
    paths = builder.file_index.images.exact(files, split)
    for record, name, found in zip(content.images, files, paths):
        height, width = record.height or 0, record.width or 0
        known = height >= 1 and width >= 1 and height * width <= MAX_PIXELS
        declared = (round(height), round(width)) if known else None
        image = builder.add_image(ImageRecord(record.id, file, found, declared, labelled=labelled))
        if found is None:
            builder.locate(image, name, split)
    return range(first, len(builder.records))


def _read_file(builder: IndexBuilder, file: str, content: _File, faults: _Faults) -> None:
    path, split = builder.full_path(file), split_of_file(file)
    if len(content.categories) > MAX_CLASSES:
        raise too_many_classes(path)
    shape_kinds = _shape_kinds(content.annotations)
    if not builder.shapes.fields:
        for one in content.annotations:  # their text keeps the whole file in memory
            one.segmentation = one.keypoints = _NOT_GIVEN
    names = _by_id(path, "categories", [(c.id, str(c.name)) for c in content.categories])
    first = len(builder.records)
    images = _by_id(path, "images", [(i.id, row) for row, i in enumerate(content.images, first)])
    rows = _add_images(builder, file, content, split)
    if split is not None:
        builder.splits[split] += rows

    annotations = content.annotations
    owners = _look_up(images, [a.image_id for a in annotations])
    category_ids = [a.category_id for a in annotations]
    numbers = {
        key: builder.name_number(names[key] if key in names else names[_same_id(key)])
        for key in sorted(set(category_ids), key=_order)
        if key in names or _same_id(key) in names
    }
    kinds = _look_up(numbers, category_ids)
    for position in np.flatnonzero((owners < 0) | (kinds < 0)).tolist():
        bad = annotations[position]
        key = "image_id" if owners[position] < 0 else "category_id"
        what = f"{key} {getattr(bad, key)!r}"
        message = f"{path}: an annotation has the {what}, which the file does not declare."
        faults.append((bad.image_id, f"{message} Declare it, or remove the annotation."))
    for image_id, message in faults:
        if (image := int(_look_up(images, [image_id])[0])) >= 0:
            builder.add_fault(image, message)
        else:
            builder.add_damaged_file(file, message, split)

    boxes = [a.bbox for a in annotations]
    x, y, w, h = (np.fromiter(map(attrgetter(side), boxes), float, len(boxes)) for side in "xywh")
    x, y = x - (builder.options.origin or 0), y - (builder.options.origin or 0)
    area = np.array([a.area for a in annotations], float)
    columns = {
        "image": owners,
        "name": kinds,
        "x1": x,
        "y1": y,
        "x2": x + w,
        "y2": y + h,
        "iscrowd": np.array([a.iscrowd for a in annotations], bool).astype(np.int8),
        "area": np.where(np.isfinite(area), area, w * h),
    }
    wanted, rotated = (owners >= 0) & (kinds >= 0), _apply_rotations(annotations, columns)
    shape_kinds[list(rotated)] += SHAPE_BITS["corners"]
    columns["kinds"] = shape_kinds
    if builder.shapes.fields:
        _add_shapes(builder, content, columns, wanted, rotated)
    ignored = [row for row, a in enumerate(annotations) if a.ignore in (1, "1", "true")]
    crowds.mark_ignored(builder, columns, ignored)
    builder.add_boxes(columns, wanted)


def _apply_rotations(
    annotations: list[_Annotation], columns: dict[str, np.ndarray]
) -> dict[int, np.ndarray]:
    """Replace each box that has CVAT's ``rotation`` by its extent, and give those rows' corners."""
    found = {}
    corners = [columns[name] for name in ("x1", "y1", "x2", "y2")]
    for row, annotation in enumerate(annotations):
        if isinstance(annotation.attributes, dict) and annotation.attributes.get("rotation"):
            with suppress(ValueError):  # a user's own attribute of that name
                degrees = as_number(annotation.attributes["rotation"], "rotation")
                figure = rectangle([column[row] for column in corners], degrees)
                if figure.corners:
                    found[row] = np.array(figure.corners)
                for column, value in zip(corners, figure.box):
                    column[row] = value
    return found


def _shape_kinds(annotations: list[_Annotation]) -> np.ndarray:
    """Tell which annotations have a mask or keypoints, without parsing them."""
    texts = map(attrgetter("segmentation"), annotations)
    has_mask = np.fromiter(map(len, texts), np.int64, len(annotations)) >= len("[0,0,1,1,2,2]")
    posed = [i for i, a in enumerate(annotations) if a.keypoints and _NOT_ZERO.search(a.keypoints)]
    kinds = has_mask * SHAPE_BITS["masks"]
    kinds[posed] += SHAPE_BITS["keypoints"]
    return kinds


def _add_shapes(
    builder: IndexBuilder,
    content: _File,
    columns: dict[str, np.ndarray],
    wanted: np.ndarray,
    rotated: dict[int, np.ndarray],
) -> None:
    """Parse the shapes that are asked for."""
    options, origin = builder.options, builder.options.origin or 0
    names = {_same_id(c.id): c.keypoint_names for c in content.categories}
    columns["shapes"] = np.zeros(len(wanted))
    for row in np.flatnonzero(wanted).tolist():
        annotation, shapes = content.annotations[row], Shapes()
        try:
            if options.masks or options.rotated:
                shapes = coco_shapes.read_segmentation(annotation.segmentation, origin)
            if row in rotated:
                shapes = shapes._replace(corners=rotated[row])
            elif options.rotated and not annotation.iscrowd:
                shapes = shapes._replace(corners=coco_shapes.corners_of(shapes, bool(rotated)))
                if not rotated:  # the polygon is no mask
                    columns["kinds"][row] &= ~SHAPE_BITS["masks"]
            if options.keypoints:
                own = names[_same_id(annotation.category_id)]
                points = coco_shapes.read_keypoints(annotation.keypoints, origin)
                builder.shapes.name_keypoints(() if points is None else own)
                shapes = shapes._replace(keypoints=points, keypoint_names=own)
            columns["shapes"][row] = builder.shapes.add(shapes)
        except DatasetError as error:
            image = int(columns["image"][row])
            builder.add_fault(image, f"{builder.where(image)}, annotations[{row}]: {error.reason}")


def _by_id(path: str, what: str, pairs: list[tuple[int | str, _T]]) -> dict[int | str, _T]:
    table: dict[int | str, _T] = {}
    for key, value in pairs:
        if table.setdefault(key, value) != value:
            raise UNREADABLE_ANNOTATION.exception(
                f"{path}: two {what} have the id {key!r}. Give each its own."
            )
    return {_same_id(key): value for key, value in table.items() if type(key) is str} | table


def _look_up(table: dict[int | str, int], keys: list[int | str]) -> np.ndarray:
    """Look up many ids. A missing one gives -1."""
    found = np.fromiter(map(table.get, keys, repeat(-1)), np.int64, len(keys))
    for position in np.flatnonzero(found < 0).tolist():
        found[position] = table.get(_same_id(keys[position]), -1)
    return found


FORMAT = FileFormat(
    "coco",
    ("json",),
    find,
    read,
    images_optional=True,
    is_own_file=_has_own_keys,
    box_format=None,
    uses_origin=True,
    writer=coco_writer.WRITER,
)
