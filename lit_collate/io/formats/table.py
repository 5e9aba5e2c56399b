"""Read a table of boxes, from a CSV file or a DataFrame. A row has one box, or a list of them."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from lit_collate.io import text
from lit_collate.io.formats.base import FLAGS
from lit_collate.io.formats.boxes import BoxReader, extent, settle_boxes
from lit_collate.io.formats.class_numbers import declare_numbered_classes
from lit_collate.io.formats.table_cells import BLANK, boxes_in, name_in, refuse_angle, values_in
from lit_collate.io.formats.table_columns import CLASS_IN_BOX, Columns, bare_columns, with_class
from lit_collate.io.index.builder import MAX_BOXES, IndexBuilder, declared_size, too_many_boxes
from lit_collate.io.index.findings import Finding
from lit_collate.io.index.shapes import Shapes
from lit_collate.io.locate.paths import as_posix
from lit_collate.io.split_names import split_name, split_of_file
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_flag, parse_number
from lit_collate.problems import DatasetError
from lit_collate.structures.box_problems import BOX_NOT_FINITE
from lit_collate.structures.geometry import Size

_FILLER = re.compile(r"(-1|0)([.,]0*)?")
_NO_NUMBER = (*BLANK, "inf", "-inf")
_IS_VALID = {"true": "val", "1": "val", "yes": "val", "false": "train", "0": "train", "no": "train"}
_INCOMPLETE_BOXES = Finding(BOX_NOT_FINITE, "Boxes dropped for a missing number", shown=0)


@dataclass(frozen=True)
class Table:
    """Rows of text, under a header."""

    source: str
    """Its file, below the dataset's folder."""
    name: str
    """What a message calls it."""
    header: Sequence[str]
    """Empty for bare rows."""
    columns: Columns | None
    """What the header says."""
    rows: Callable[[], Iterator[tuple[int, list[str]]]]
    """Goes through the rows with their line numbers, each time that it is called."""
    place: Callable[[int], str]
    """What a message calls a line."""
    decimal_mark: str = "."
    """The usual one, for a table whose numbers do not show it."""

    def full_rows(self) -> Iterator[tuple[int, list[str]]]:
        width = len(self.header) or 6
        for line, cells in self.rows():
            yield line, cells + [""] * (width - len(cells))


def read_tables(builder: IndexBuilder, tables: Sequence[Table], names: Mapping[str, str]) -> None:
    """Add the tables' images and boxes. ``names`` has the class for each code that stands for one.

    What a header leaves open is decided once, for all tables that have that header.
    """
    settled: dict[tuple[str, ...], Columns] = {}
    boxes: list[BoxReader] = []
    for table in tables:
        if (header := tuple(table.header)) not in settled:
            rows = partial(_rows_of, [one for one in tables if tuple(one.header) == header])
            settled[header] = (
                with_class(builder, table.name, table.columns, rows)
                if table.columns
                else bare_columns(builder, table.name, table.source, rows)
            )
        reader = _RowReader(builder, table, settled[header], names)
        with builder.reading_table(table.source):
            try:
                reader.read()
            except DatasetError as error:  # none of what was read of it can be trusted
                for image in reader.images.values():
                    builder.add_fault(image, error.reason)
                raise
        boxes += reader.boxes.values()
    settle_boxes(builder, boxes)
    # Only a 0 shows where a table's numbers start.
    if builder.options.classes is not None and "0" in builder.names and not builder.categories:
        declare_numbered_classes(builder)


def _rows_of(tables: Sequence[Table]) -> Iterator[list[str]]:
    for table in tables:
        with suppress(DatasetError):  # it is reported when that table is read
            yield from (cells for _, cells in table.full_rows())


class _RowReader:
    """Reads one table's rows into the builder."""

    def __init__(
        self, builder: IndexBuilder, table: Table, columns: Columns, names: Mapping[str, str]
    ) -> None:
        self.builder, self.table, self.columns, self.names = builder, table, columns, names
        self.roles, self.split = columns.roles, split_of_file(table.source)
        self.boxes: dict[tuple[str, ...] | None, BoxReader] = {}
        """The boxes, by the formats that their own cell states."""
        self.root = f"{as_posix(builder.file_index.root)}/"
        self.images: dict[tuple[str, str], int] = {}
        """Each image by its plain path and its split, so that ``./a.jpg`` is ``a.jpg``."""
        self.box_counts: Counter[int] = Counter()
        self.checksums: Counter[int] = Counter()
        """Of each image's boxes, in any order."""
        self.decimal_marks: set[str] = set()
        self.unclear: dict[str, tuple[int, str]] = {}
        """For each mark, the first number such as 1,234, where it may separate thousands."""

    def read(self) -> None:
        builder, table = self.builder, self.table
        if table.header and any("%" in table.header[at] for at in self.columns.box):
            raise UNREADABLE_ANNOTATION.exception(
                f"{table.name} gives its boxes in percent. Divide them by 100."
            )
        builder.fields |= self.roles.keys() & FLAGS
        for line, cells in table.full_rows():
            try:
                image = self._image(line, cells)
            except DatasetError as error:
                message = f"{table.place(line)}: {error.reason}"
                builder.add_damaged_file(table.source, message, self.split)
                continue
            try:
                self._add_boxes(image, line, cells)
            except DatasetError as error:
                builder.add_fault(image, f"{builder.where(image, line)}: {error.reason}")
            if self.box_counts[image] > MAX_BOXES:
                raise too_many_boxes(builder.where(image, line))
        self._check_repeated_images()
        for mark, (line, cell) in self.unclear.items():
            if mark not in (self.decimal_marks or table.decimal_mark):
                raise UNREADABLE_ANNOTATION.exception(
                    f"{table.place(line)}: {cell!r} may be a decimal or hold a thousands "
                    "separator. Save the file with plain numbers."
                )

    def _check_repeated_images(self) -> None:
        """Refuse an image whose boxes are divided between splits, as by a random split of rows."""
        first: dict[str, tuple[str, int]] = {}
        for (name, split), image in self.images.items():
            other_split, other = first.setdefault(name, (split, image))
            if self.checksums[image] != self.checksums[other]:
                message = (
                    f"{self.table.name} has some boxes of {name} in the split {other_split!r} and "
                    f"others in {split!r}. Give all rows of an image the same split."
                )
                self.builder.add_fault(image, message)
                self.builder.add_fault(other, message)

    def _image(self, line: int, cells: list[str]) -> int:
        name, stated = name_in(cells[self.roles["file"]]), self._stated_split(cells)
        if not name:
            raise UNREADABLE_ANNOTATION.exception("the row names no image. Fix it.")
        if "folder" in self.roles:
            name = self.builder.in_folder(name, name_in(cells[self.roles["folder"]]))
        key = posixpath.normpath(as_posix(name)).removeprefix(self.root), stated
        if (image := self.images.get(key)) is None:
            image = self.builder.add_named_image(name, self.table.source, self.split, line, stated)
            self.images[key] = image
            self.builder.records[image].declared = self._declared_size(cells)
        return image

    def _stated_split(self, cells: list[str]) -> str:
        if (at := self.roles.get("is_valid", self.roles.get("split"))) is None:
            return ""
        cell = cells[at].lower()
        stated = "" if cell in BLANK else name_in(cell)
        if "is_valid" in self.roles:
            if not stated:
                raise UNREADABLE_ANNOTATION.exception(
                    f"its {self.table.header[at]!r} is blank. Give True, False or a split's name."
                )
            stated = _IS_VALID.get(stated, stated)
        return split_name(stated) or stated

    def _declared_size(self, cells: list[str]) -> Size | None:
        """Read the image's size from a row, unless ``width`` and ``height`` are the box's own."""
        if not {"image_height", "image_width"} <= self.roles.keys():
            return None
        size = declared_size(cells[self.roles["image_height"]], cells[self.roles["image_width"]])
        with suppress(ValueError, DatasetError):
            for numbers, _ in self._boxes_of(cells) if size else ():
                x1, y1, x2, y2 = map(parse_number, numbers)
                sides = [(y2 - y1, x2 - x1), *([(y2, x2)] if len(self.columns.box) == 1 else [])]
                if size and any(max(abs(h - size[0]), abs(w - size[1])) <= 1 for h, w in sides):
                    return None
        return size

    def _boxes_of(self, cells: list[str]) -> list[tuple[list[str], tuple[str, ...] | None]]:
        numbers = [cells[at] for at in self.columns.box]
        return boxes_in(numbers[0]) if len(numbers) == 1 else [(numbers, None)]

    def _add_boxes(self, image: int, line: int, cells: list[str]) -> None:
        if any(cells[(width := len(self.columns.words)) :]):
            raise UNREADABLE_ANNOTATION.exception(
                f"the row has over {width} cells. Quote those with a separator."
            )
        try:
            boxes = self._boxes_of(cells)
            if all(_is_no_box(numbers) for numbers, _ in boxes):
                return
            for at in self.columns.angles:
                refuse_angle(self.columns.words[at], cells[at])
            names, flags = self._classes(cells, len(boxes)), self._flags(cells, len(boxes))
            for (numbers, formats), name, own_flags in zip(boxes, names, flags):
                if self.builder.drops_invalid_boxes and any(
                    n.lower() in _NO_NUMBER for n in numbers
                ):
                    where = self.builder.where(image, line)
                    self.builder.findings.add(_INCOMPLETE_BOXES, where, image)
                elif not _is_no_box(numbers):
                    values = self._parse(numbers, line)
                    if not name:
                        raise UNREADABLE_ANNOTATION.exception("the box has no class. Fill it in.")
                    box, shapes = self._box_and_shapes(values)
                    self._reader(formats).add(image, name, box, line, own_flags, shapes)
                    self.box_counts[image] += 1
                    self.checksums[image] += hash((name, *values))
        except ValueError as error:
            if isinstance(error, DatasetError):
                raise
            given = [cells[at] for at in self.columns.box]
            raise UNREADABLE_ANNOTATION.exception(
                f"the box {str(given)[:200]} or a flag is not made of numbers. Fill in all four "
                "coordinates, or none for an image with no objects."
            ) from None

    def _classes(self, cells: list[str], count: int) -> list[str]:
        if "class" not in self.roles:
            names = CLASS_IN_BOX.findall(cells[self.columns.box[0]])
            return names if len(names) == count else ["object"] * count
        cell = cells[self.roles["class"]]
        may_be_list = len(self.columns.box) == 1 or cell.startswith("['")
        names = values_in(cell, count) if may_be_list else [name_in(cell)]
        return [self.names.get(name, name) for name in names]

    def _flags(self, cells: list[str], count: int) -> list[list[bool]]:
        flags = [[False] * len(FLAGS) for _ in range(count)]
        for position, flag in enumerate(FLAGS):
            if flag in self.roles:
                for own, value in zip(flags, values_in(cells[self.roles[flag]], count)):
                    own[position] = value.lower() not in BLANK and parse_flag(value)
        return flags

    def _parse(self, numbers: list[str], line: int) -> Sequence[float]:
        values = [parse_number(cell) for cell in numbers]
        for cell in (cell for cell in numbers if not cell.isdecimal()):
            if text.may_be_thousands(cell):
                self.unclear.setdefault(cell[-4], (line, cell))
            else:
                self.decimal_marks.update(re.findall(r"([.,])\d+$", cell))
        return values

    def _box_and_shapes(self, values: Sequence[float]) -> tuple[Sequence[float], Shapes | None]:
        """Eight numbers are the corners of a rotated box, which give their extent."""
        if len(values) == 4:
            return values, None
        corners = [value - (self.builder.options.origin or 0) for value in values]
        return extent(values[0::2], values[1::2]), Shapes(corners=corners)

    def _reader(self, formats: tuple[str, ...] | None) -> BoxReader:
        if formats not in self.boxes:
            self.boxes[formats] = BoxReader(
                self.builder,
                self.table.name,
                formats or self.columns.formats,
                is_stated=bool(formats) or self.columns.is_stated,
                is_usual_if_normalised=not self.table.header,
            )
        return self.boxes[formats]


def _is_no_box(numbers: list[str]) -> bool:
    """Whether the cells are blank or a filler, as for an image with no objects."""
    return all(cell.lower() in BLANK for cell in numbers) or all(map(_FILLER.fullmatch, numbers))
