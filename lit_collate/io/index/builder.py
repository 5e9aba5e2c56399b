"""Collect the images and boxes that a format's reader finds, just as the files give them."""

import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from lit_collate.io.grouping import GroupBy, check_group_by
from lit_collate.io.index.findings import Fault, Finding, Findings
from lit_collate.io.index.shapes import SHAPE_OPTIONS, ShapeCollector, Shapes
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.path_resolver import MISSING_IMAGE, PathResolver
from lit_collate.io.locate.paths import as_posix, folder_of, name_of, stem_of
from lit_collate.io.opening import MAX_PIXELS, UNREADABLE_IMAGE
from lit_collate.io.split_names import (
    is_held_out,
    is_other_split,
    role_of,
    split_of_file,
    split_of_folder,
)
from lit_collate.io.splits import VAL_SHARE
from lit_collate.io.text import (
    MAX_TEXT_BYTES,
    UNREADABLE_ANNOTATION,
    decode,
    parse_number,
    read_bytes,
)
from lit_collate.problems import INVALID_ARGUMENT, Code, DatasetError, check_choice
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.classes import ClassMap, Rename, checked_rename
from lit_collate.structures.flip_pairs import as_flip_pairs
from lit_collate.structures.geometry import Size
from lit_collate.structures.types import BOX_FORMATS, BoxFormat, ExifRule

MAX_BOXES = 100_000
"""Boxes in one image."""
MAX_CLASSES = 100_000

_FIELDS = ("difficult", "truncated", "iscrowd", "area")
COLUMNS = ("image", "name", "x1", "y1", "x2", "y2", "line", *_FIELDS, "shapes", "kinds")
IMAGE, NAME, CORNERS, LINE, AREA = 0, 1, slice(2, 6), 6, COLUMNS.index("area")
CROWD = COLUMNS.index("iscrowd")
SHAPES, KINDS = COLUMNS.index("shapes"), COLUMNS.index("kinds")
"""A box's number in the `ShapeCollector`, and the `SHAPE_BITS` of all that its file gives it."""

OnBadFile = Literal["raise", "skip"]
OnOtherClass = Literal["raise", "drop"]
OnWrongSize = Literal["auto", "scale", "keep"]

SKIPPED_SHAPES = Finding.with_own_code(
    "unread-shape",
    "Skipped shapes that have no area, such as points and lines",
    "Draw the shapes as boxes to keep them.",
)

DAMAGED_IMAGES = Finding(
    UNREADABLE_IMAGE, "Images that cannot be read", "Replace or remove them.", "error"
)
MISSING_IMAGES = Finding(
    MISSING_IMAGE, "Annotations whose image is missing", "Restore or remove them.", "error"
)
DAMAGED_ANNOTATIONS = Finding(
    UNREADABLE_ANNOTATION, "Annotations that cannot be read", "Fix or remove them.", "error"
)

FILES_LEFT_OUT = Finding.with_own_code(
    "left-out",
    "Files and folders below the path that were not read",
    "Move them out of the dataset, or pass one as the path to read it.",
)

PASSED_OVER = Finding(
    FILES_LEFT_OUT.code,
    "Files and folders that are no part of the data",
    "Nothing, if they are copies, links or a model's output.",
    shown=0,
)

TWO_READINGS = Code(
    "two-readings",
    "error",
    meaning="A file can be read in several ways, or two formats in one folder disagree.",
    fix="Pass the option, or make the change, that the message names.",
    raises=DatasetError,
)


def too_many_boxes(where: str) -> Exception:
    return UNREADABLE_ANNOTATION.exception(
        f"{where}: over the limit of {MAX_BOXES:,} boxes in one image. Cut it into tiles."
    )


def too_many_classes(where: str) -> Exception:
    return UNREADABLE_ANNOTATION.exception(
        f"{where} is over the limit of {MAX_CLASSES:,} classes. Check what names them."
    )


@dataclass(frozen=True, kw_only=True)
class IndexOptions:
    """The options of `read_dataset` that apply once the format is known."""

    classes: Sequence[str] | None = None
    rename: Rename | None = None
    origin: int | None = None
    encoding: str | None = None
    exif: ExifRule = "auto"
    on_bad_file: OnBadFile = "raise"
    on_other_class: OnOtherClass = "raise"
    on_wrong_size: OnWrongSize = "auto"
    split_seed: int = 0
    images: str | os.PathLike[str] | None = None
    box_format: BoxFormat | None = None
    val_share: float = VAL_SHARE
    group_by: GroupBy = "auto"
    masks: bool = False
    keypoints: bool = False
    rotated: bool = False
    flip_pairs: FlipPairs | None = None

    def __post_init__(self) -> None:
        check_choice("origin", self.origin, (None, 0, 1))
        check_choice("exif", self.exif, get_args(ExifRule))
        check_choice("on_bad_file", self.on_bad_file, get_args(OnBadFile))
        check_choice("on_other_class", self.on_other_class, get_args(OnOtherClass))
        check_choice("on_wrong_size", self.on_wrong_size, get_args(OnWrongSize))
        check_choice("box_format", self.box_format, (None, *BOX_FORMATS))
        if not isinstance(self.val_share, int | float) or not 0 <= self.val_share < 1:
            raise INVALID_ARGUMENT.exception(
                f"val_share={self.val_share!r} must be from 0 to under 1."
            )
        check_group_by(self.group_by)
        object.__setattr__(self, "flip_pairs", as_flip_pairs(self.flip_pairs))
        for option in SHAPE_OPTIONS.values():
            check_choice(option, getattr(self, option), (False, True))
        if self.classes is not None:
            ClassMap.of(self.classes)
        object.__setattr__(self, "rename", checked_rename(self.rename))
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise INVALID_ARGUMENT.exception(
                f"encoding={self.encoding!r} is not known to Python."
            ) from None

    @property
    def shape_fields(self) -> list[str]:
        """Which of ``masks``, ``keypoints`` and ``corners`` are asked for."""
        return [name for name, option in SHAPE_OPTIONS.items() if getattr(self, option)]

    @property
    def class_map(self) -> ClassMap | None:
        return None if self.classes is None else ClassMap.of(self.classes)

    @property
    def names(self) -> list[str] | None:
        """The names in ``classes``, without the background."""
        return None if self.class_map is None else list(self.class_map.names[1:])


def select_rows(rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Select ``rows[wanted]``, without copying a large table if all rows are wanted."""
    return rows if wanted.all() else rows[wanted]


def declared_size(height: object, width: object) -> Size | None:
    """Parse the image size that a file declares. None if it is missing or absurd."""
    try:
        size = round(parse_number(str(height))), round(parse_number(str(width)))
    except ValueError:
        return None
    return size if min(size) > 0 and max(size) <= MAX_PIXELS else None


class TooManyClassesError(Exception):
    """Ends the reading. It is no `DatasetError`, which a reader would blame on one image."""


@dataclass(slots=True)
class ImageRecord:
    """An annotated image. ``path`` is None until it has been found."""

    id: str | int
    source: str
    path: str | None = None
    declared: Size | None = None
    normalised: bool = False
    """Whether its boxes are in 0..1."""
    named_folder: str = ""
    """The folder that its annotation gives with its name."""
    labelled: bool = True
    """False for an image that is only listed, as in a challenge's test split."""


class IndexBuilder:
    """Collects what a reader parses.

    `build_index` then applies the same sizes, classes, splits and box rules to every format.
    """

    def __init__(
        self, file_index: FileIndex, options: IndexOptions, one_file: bool = False
    ) -> None:
        self.file_index, self.options = file_index, options
        self.one_file = one_file
        """Whether the user named an annotation file, and not a folder."""
        self.records: list[ImageRecord] = []
        self.splits: dict[str, list[int]] = defaultdict(list)
        """The images of each split, as the names of files and folders give them."""
        self.stated_splits: dict[tuple[str | None, str], list[int]] = defaultdict(list)
        """The images of each list file and its name. The file is None for a YAML or a column."""
        self.faults: dict[int, Fault] = {}
        self.split_faults: dict[str, str] = {}
        """For each split that the files name but that does not exist, the message."""
        self.findings = Findings()
        self.names: dict[str, int] = {}
        """The boxes' class names as they are spelled, each with its number in the box rows."""
        self.categories: dict[str, int | str | None] = {}
        """The classes that the files declare, with their original ids."""
        self.categories_by_file: dict[str, dict[str, int | str]] = {}
        """Each file's own ids, which may differ from another's."""
        self.ordered = False
        """Whether ``categories`` fixes the order of the classes; otherwise they are sorted."""
        self.fields: set[str] = set()
        self.shapes = ShapeCollector(options.shape_fields)
        self.ignored_regions: list[tuple[str, Sequence[float]]] = []
        """The regions where no class is scored: their image's annotation file, and corners."""
        self.trust_sizes = False
        """Whether declared sizes are taken after opening only some of the images."""
        self.states_every_box = False
        """Whether an object with a mask or corners has a box of its own, and not their extent."""
        self.many_images_per_file = False
        self.one_split_is_whole = False
        """Whether a lone split is the whole dataset, as BCCD's ``test.csv`` is."""
        self.unnamed_folders: set[str] = set()
        """Folders of labelled images that are left out, since a YAML does not name them."""
        self.left_out_stems: set[str] = set()
        """The annotated images that the reader has left out and counted."""
        self.has_other_tasks = False
        """Whether annotated images that no split lists may be for another task, as in VOC2012."""
        self.drops_invalid_boxes = False
        """Whether the user asked to drop invalid boxes, so that they need no warning."""
        self.unused_options: dict[str, str] = {}
        """The options that have no effect on these files, each with the reason."""
        self._boxes = array("d")
        self._tables: list[np.ndarray] = []
        """A reader adds either single boxes or whole tables."""

    def full_path(self, file: str) -> str:
        return self.file_index.full_path(file)

    def read_text(self, file: str, limit: int = MAX_TEXT_BYTES) -> str:
        """Read one of the dataset's files, in the encoding that the options give."""
        path = self.full_path(file)
        return decode(read_bytes(path, limit), path, self.options.encoding)

    def add_image(self, record: ImageRecord, split: str | None = None) -> int:
        self.records.append(record)
        if split is not None:
            self.splits[split].append(len(self.records) - 1)
        return len(self.records) - 1

    def add_named_image(
        self, name: str, source: str, split: str | None, line: int = 0, stated: str = ""
    ) -> int:
        """Add an image that a table names, and find its file.

        ``split`` is that of the table, and ``stated`` is the one that the image's own row gives.
        """
        image = self.add_image(ImageRecord(stem_of(as_posix(name)), source))
        role = role_of(stated)
        self.locate(image, name, role or split, line)
        if stated:
            self.stated_splits[None, stated].append(image)
        is_subset = role is None and not is_other_split(stated)  # such as "night" in test.csv
        if split and (not stated or (is_subset and is_held_out(split))):
            self.splits[split].append(image)
        return image

    def in_folder(self, name: str, folder: str) -> str:
        """Put ``folder`` before a bare image name, if the dataset has images in such a folder."""
        is_folder_name = "/" not in as_posix(name) and not split_of_folder(folder)
        if is_folder_name and self.file_index.has_image_folder(folder):
            return f"{folder}/{name}"
        return name

    def image_name(self, file: str, stated: str, annotations: PathResolver) -> str:
        """Choose the name of the image that a per-image annotation file belongs to.

        It is the file's own stem, since the name ``stated`` inside is often outdated. That name is
        used only if no image has the stem and no other file annotates it.
        """
        name = name_of(file)
        is_orphan = name not in self.file_index.images and stated not in annotations
        return stated if stated and (is_orphan or stem_of(stated) == stem_of(name)) else name

    def refuse_unannotated_split(self, split: str, folder: str) -> None:
        self.split_faults[split] = (
            f"{self.full_path(folder)} has images of the split {split}, and none of them has an "
            "annotation. Restore the annotations, or remove the split."
        )

    def locate(self, image: int, name: str, split: str | None = None, line: int = 0) -> None:
        """Find a record's image file, or note that it cannot be used."""
        record = self.records[image]
        record.named_folder = folder_of(self.file_index.through_links(as_posix(name)))
        try:
            record.path = self.file_index.find_image(name, record.source, split)
        except DatasetError as error:
            self.add_fault(image, error.reason, MISSING_IMAGES)
        if record.path is None:
            where = f"{self.where(image, line)}: the image {name!r}"
            place = self.options.images or self.file_index.root
            fix = "Restore it, or pass the images' folder as images=."
            self.add_fault(image, f"{where} is nowhere in {place}. {fix}", MISSING_IMAGES)

    def add_fault(self, image: int, message: str, finding: Finding = DAMAGED_ANNOTATIONS) -> None:
        """Mark an image as unusable. That raises only if its split is asked for."""
        self.faults.setdefault(image, Fault(finding, message))

    @contextmanager
    def reading(self, image: int) -> Iterator[None]:
        """Turn an error in one image's annotations into a fault of that image."""
        try:
            yield
        except DatasetError as error:
            self.add_fault(image, error.reason)

    @contextmanager
    def reading_table(self, file: str) -> Iterator[None]:
        """Turn an error in a file of many images into a fault of its split."""
        try:
            yield
        except DatasetError as error:
            if error.code == TWO_READINGS.name:  # the file is not damaged
                raise
            self.add_damaged_file(file, error.reason, split_of_file(file))

    def add_damaged_file(self, source: str, message: str, split: str | None) -> None:
        """Record damage that belongs to no single image. With no ``split``, it may raise now."""
        if self.options.on_bad_file == "raise" and split is None:
            raise UNREADABLE_ANNOTATION.exception(message) from None
        self.add_fault(self.add_image(ImageRecord(source, source), split), message)

    def note_unread_shape(self, image: int, shape: str) -> None:
        self.findings.add(SKIPPED_SHAPES, f"{self.where(image)}: {shape}", image)

    def note_unused_box_format(self, reason: str) -> None:
        self.unused_options["box_format"] = reason

    def name_number(self, name: str) -> int:
        if len(self.names) > MAX_CLASSES:
            raise TooManyClassesError
        return self.names.setdefault(name, len(self.names))

    def add_box(
        self,
        image: int,
        name: str,
        corners: Sequence[float],
        line: int = 0,
        flags: Sequence[bool] = (False, False, False),
        shapes: Shapes | None = None,
    ) -> int:
        """Add a box, and return its row. ``flags`` are difficult, truncated and iscrowd."""
        self._boxes.extend((image, self.name_number(name), *corners, line, *flags, 0, 0, 0))
        row = len(self._boxes) // len(COLUMNS) - 1
        if shapes is not None:
            self.set_shapes(row, shapes)
        return row

    def set_shapes(self, row: int, shapes: Shapes) -> None:
        """Give a box its shapes. Of those that are not asked for, only the kind is kept."""
        start = row * len(COLUMNS)
        self._boxes[start + KINDS] = shapes.bits
        try:
            self._boxes[start + SHAPES] = self.shapes.add(shapes)
        except DatasetError as error:
            image = int(self._boxes[start + IMAGE])
            self.add_fault(image, f"{self.where(image, self._boxes[start + LINE])}: {error.reason}")

    def set_corners(self, row: int, corners: Sequence[float]) -> None:
        start = row * len(COLUMNS) + COLUMNS.index("x1")
        self._boxes[start : start + 4] = array("d", corners)

    def add_boxes(self, columns: dict[str, np.ndarray], wanted: np.ndarray) -> None:
        """Add the ``wanted`` rows of a table of boxes, whose columns are named as in `COLUMNS`."""
        rows = np.zeros((len(wanted), len(COLUMNS)), order="F")
        for name, values in columns.items():
            rows[:, COLUMNS.index(name)] = values
        self._tables.append(select_rows(rows, wanted))

    def box_rows(self) -> np.ndarray:
        """Give all boxes as a table of `COLUMNS`, sorted by image and then in the files' order."""
        tables = self._tables or [np.frombuffer(self._boxes).reshape(-1, len(COLUMNS))]
        rows = tables[0] if len(tables) == 1 else np.concatenate(tables)
        self._tables = [rows]
        if (np.diff(rows[:, 0]) < 0).any():
            order = np.argsort(rows[:, 0], kind="stable")
            for column in rows.T:
                column[:] = column[order]
        return rows

    def where(self, image: int, line: float = 0) -> str:
        """Name an image's annotation for a message: the file, and the line or the image in it."""
        record = self.records[image]
        source = self.full_path(record.source)
        if line:
            return f"{source}, line {line:.0f}"
        if self.many_images_per_file:
            return f"{source}, image {record.id!r}"
        return source
