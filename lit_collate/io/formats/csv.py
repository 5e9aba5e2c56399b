"""CSV: one row per box, in TensorFlow's, RetinaNet's or Open Images' columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from lit_collate.io import text
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.boxes import BoxReader, extent, settle_boxes
from lit_collate.io.formats.class_numbers import declare_numbered_classes
from lit_collate.io.formats.csv_columns import (
    BOX_STYLES,
    CLASS_VALUE,
    Layout,
    Rows,
    column_roles,
    confirm_layout,
    find_layout,
    header_words,
    refuse_angle,
)
from lit_collate.io.images import MAX_PIXELS
from lit_collate.io.index.builder import (
    MAX_BOXES,
    MAX_CLASSES,
    IndexBuilder,
    too_many_boxes,
    too_many_classes,
)
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.paths import name_of
from lit_collate.io.split_names import split_name, split_of_file
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_flag, parse_number
from lit_collate.problems import DatasetError

_FLAGS = ("difficult", "truncated", "iscrowd")
_BLANK = ("", "nan", "na", "n/a", "null", "none")
_FILLER = re.compile(r"(-1|0)([.,]0*)?")
_HEAD, _SAMPLED_ROWS = 2**16, 200

_INNERMOST = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_NAMED_VALUE = re.compile(r"""["']?(\w+)["']?\s*[:=]\s*["']?([^,"'\s]+)""")


def find(file_index: FileIndex) -> list[str]:
    """List the tables of boxes. A file that differs from one only by its split counts too."""
    files = file_index.with_suffix("csv", "tsv")
    tables = (file for file in files if find_layout(file_index.peek(file)))
    forms = {_without_split(file) for file in tables}
    return [file for file in files if _without_split(file) in forms]


def _without_split(file: str) -> str:
    return re.sub(r"train(ing)?|val(id(ation)?)?|test", "", file.lower())


def read(builder: IndexBuilder, files: list[str]) -> None:
    names = _class_names(builder)
    if [file.lower() for file in files] in (["test.csv"], ["test.tsv"]):
        roles = map(split_of_file, builder.file_index.with_suffix("csv", "tsv"))
        builder.one_split_is_whole = {"train", "trainval"}.isdisjoint(roles)
    readers = []
    for file in files:
        with builder.reading_table(file):
            table = _Table(builder, file, names)
            readers.append(table.boxes)
            table.read()
    settle_boxes(builder, readers)
    # Only a 0 shows where a table's numbers start.
    if builder.options.classes is not None and "0" in builder.names and not builder.categories:
        declare_numbered_classes(builder)


def _rows(path: str, content: str, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    lines = islice(io.StringIO(content, newline=""), layout.skip, None)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and not cells[0].startswith("# "):
                yield reader.line_num + layout.skip, cells
    except csv.Error as error:
        raise UNREADABLE_ANNOTATION.exception(
            f"{path}, line {reader.line_num + layout.skip}: {error}. Check its quotes."
        ) from None


def _class_names(builder: IndexBuilder) -> dict[str, str]:
    """Declare the classes of RetinaNet's list, and return Open Images' name for each code."""
    names = {}
    for file in builder.file_index.with_suffix("csv"):
        path, name = builder.full_path(file), name_of(file).lower()
        if name == "classes.csv" or "class-descriptions" in name:
            rows = _rows(path, builder.read_text(file), Layout(",", skip=0, columns={}))
            for first, second in (cells for _, cells in rows if len(cells) == 2):
                if first.startswith("/"):
                    names[first] = second
                elif re.fullmatch(r"\d{1,9}", second):
                    builder.categories[first] = int(second)
    return names


class _Table:
    """Reads one file into the builder."""

    def __init__(self, builder: IndexBuilder, file: str, names: dict[str, str]) -> None:
        self.builder, self.file, self.names = builder, file, names
        self.path = builder.full_path(file)
        self.content = builder.read_text(file, text.MAX_TABLE_BYTES)
        if (layout := find_layout(self.content[:_HEAD])) is None:
            raise UNREADABLE_ANNOTATION.exception(
                f"{self.path} has no header that names an image and a box. "
                "Name the columns filename, class, xmin, ymin, xmax and ymax."
            )
        rows = [cells for _, cells in islice(_rows(self.path, self.content, layout), _SAMPLED_ROWS)]
        self.layout = confirm_layout(builder, file, layout, rows)
        self.box_columns = self.layout.box_columns
        self.angle_columns = self.layout.angle_columns
        self.boxes = _box_reader(builder, self.path, self.layout, rows)
        self.images: dict[tuple[str, str], int] = {}
        self.unclear: tuple[int, str] | None = None
        """The first number, such as 1,234, whose separator may stand for thousands."""
        self.decimal_marks: set[str] = set()

    def read(self) -> None:
        builder, layout = self.builder, self.layout
        builder.fields |= set(_FLAGS) & set(layout.columns)
        width = len(layout.header) or len(layout.columns)
        self._check_limits()
        for line, cells in _rows(self.path, self.content, layout):
            surplus = any(cells[width:])
            cells += [""] * (width - len(cells))
            name = cells[layout.columns["file"]]
            if not name:
                message = f"{self.path}, line {line}: the row names no image. Fix it."
                builder.add_damaged_file(self.file, message, split_of_file(self.file))
            elif name.rpartition(".")[1] or header_words(cells[:width]) != layout.header:
                image = self._image(name, line, cells)
                try:
                    if surplus:
                        raise UNREADABLE_ANNOTATION.exception(
                            f"the row has over {width} cells. Quote those with a separator."
                        )
                    self._add_boxes(image, line, cells)
                except DatasetError as error:
                    builder.add_fault(image, f"{self.path}, line {line}: {error.reason}")
        self._check_separators()

    def _check_limits(self) -> None:
        """Count a long file's boxes and classes in a quick pass, before its rows are parsed."""
        if not text.has_more_lines(self.content, MAX_BOXES):
            return
        file_column = self.layout.columns["file"]
        class_column = self.layout.columns.get("name", file_column)
        boxes: Counter[str] = Counter()
        classes = set()
        with suppress(csv.Error):  # it is reported with its line when the rows are read
            for cells in csv.reader(io.StringIO(self.content, ""), delimiter=self.layout.separator):
                if len(cells) > max(file_column, class_column) and (name := cells[file_column]):
                    boxes[name] += 1
                    classes.add(cells[class_column] if class_column != file_column else "")
                    if boxes[name] > MAX_BOXES:
                        raise too_many_boxes(f"{self.path}, image {name!r}")
                    if len(classes) > MAX_CLASSES + self.layout.skip:
                        raise too_many_classes(self.path)

    def _image(self, name: str, line: int, cells: list[str]) -> int:
        columns = self.layout.columns
        stated = cells[columns["split"]].lower() if "split" in columns else ""
        stated = "" if stated in _BLANK else split_name(stated) or stated
        if "folder" in columns:
            name = self.builder.in_folder(name, cells[columns["folder"]])
        if (image := self.images.get((name, stated))) is None:
            split = split_of_file(self.file)
            image = self.builder.add_named_image(name, self.file, split, line, stated)
            self.images[name, stated] = image
            self.builder.records[image].declared = self._declared_size(cells)
        return image

    def _declared_size(self, cells: list[str]) -> tuple[int, int] | None:
        """Read the image's size from a row, unless ``width`` and ``height`` are the box's own."""
        columns = self.layout.columns
        sides = [
            cells[columns[role]] for role in ("image_height", "image_width") if role in columns
        ]
        if len(sides) < 2 or not all(re.fullmatch(r"\d{1,9}([.,]0+)?", side) for side in sides):
            return None
        height, width = (int(re.split("[.,]", side)[0]) for side in sides)
        with suppress(ValueError):
            x1, y1, x2, y2 = (parse_number(cells[column]) for column in self.box_columns)
            if max(abs(x2 - x1 - width), abs(y2 - y1 - height)) <= 1:
                return None
        return (height, width) if height * width <= MAX_PIXELS else None

    def _add_boxes(self, image: int, line: int, cells: list[str]) -> None:
        columns = self.layout.columns
        box = [cells[column] for column in self.box_columns]
        if all(cell.lower() in _BLANK for cell in box) or all(map(_FILLER.fullmatch, box)):
            return
        for column in self.angle_columns:
            refuse_angle(self.layout.header[column], cells[column])
        try:
            boxes = _boxes_in(box[0]) if len(box) == 1 else [self._numbers(box, line)]
            flags = [role in columns and parse_flag(cells[columns[role]]) for role in _FLAGS]
        except ValueError:
            raise UNREADABLE_ANNOTATION.exception(
                f"the box {str(box)[:200]} or a flag is not made of numbers. Fill in all four "
                "coordinates, or none for an image with no objects."
            ) from None
        name = cells[columns["name"]] if "name" in columns else "object"
        if boxes and not name:
            raise UNREADABLE_ANNOTATION.exception("the box has no class. Fill it in.")
        names = _names_in(name, len(boxes)) if len(box) == 1 else [name]
        if "name" not in columns and len(inner := CLASS_VALUE.findall(box[0])) == len(boxes):
            names = inner
        for name, values in zip(names, boxes):
            self.boxes.add(image, self.names.get(name, name), values, line, flags)

    def _numbers(self, box: list[str], line: int) -> Sequence[float]:
        """Parse a box's cells. Eight numbers are four corners, which give their extent."""
        values = [parse_number(cell) for cell in box]
        for cell in box:
            if not cell.isdecimal():
                if not text.may_be_thousands(cell):
                    self.decimal_marks.update(re.findall(r"([.,])\d+$", cell))
                elif self.unclear is None:
                    self.unclear = line, cell
        return values if len(values) == 4 else extent(values[0::2], values[1::2])

    def _check_separators(self) -> None:
        """Refuse a number like ``1,234``, unless the file shows which mark its decimals have."""
        if self.unclear is None:
            return
        line, cell = self.unclear
        usual = self.decimal_marks or {"," if self.layout.separator == ";" else "."}
        if not usual & set(cell):
            raise UNREADABLE_ANNOTATION.exception(
                f"{self.path}, line {line}: {cell!r} may be a decimal or hold a thousands "
                "separator. Save the file with plain numbers."
            )


def _box_reader(builder: IndexBuilder, path: str, layout: Layout, rows: Rows) -> BoxReader:
    """Choose the box formats that a file's header and its first rows allow."""
    if not layout.header:
        return BoxReader(builder, path, ("xyxy", "xywh"), is_usual_if_normalised=True)
    word = layout.header[layout.box_columns[0]]
    if layout.box_format == "cell":
        cells = (row[layout.box_columns[0]] for row in rows if len(row) > layout.box_columns[0])
        named = word if word in ("xyxy", "xywh", "cxcywh") else None
        stated = named or next(filter(None, map(_layout_of, cells)), None)
        if stated is None:
            return BoxReader(builder, path, ("xywh", "xyxy", "cxcywh"))
        may_be_centre = stated == "xywh"
    else:
        stated = layout.box_format
        may_be_centre = stated == "xywh" and word in ("x", "bboxx")
    layouts = (stated, "cxcywh") if may_be_centre else (stated,)
    boxes = BoxReader(builder, path, layouts, is_stated=True)
    if {"imageid", "labelname"} <= set(layout.header):  # Open Images
        boxes.largest_normalised = 2
    return boxes


def _boxes_in(cell: str) -> list[list[float]]:
    """Parse ``[1, 2, 3, 4]``, ``1 2 3 4``, ``{"x": 1, ...}`` or a list. Raises ValueError."""
    groups = _INNERMOST.findall(cell) or [cell]
    if _INNERMOST.search(cell) and re.search(r"\d", _INNERMOST.sub("", cell)):
        raise ValueError(cell)
    boxes = [_numbers_in(group) for group in groups if group.strip()]
    if all(len(box) == 2 for box in boxes) and len(boxes) == 2:  # two corners
        boxes = [[*boxes[0], *boxes[1]]]
    if any(len(box) != 4 for box in boxes):
        raise ValueError(cell)
    return boxes


def _layout_of(cell: str) -> str | None:
    """Infer the box format from the keys in a cell, or from its two pairs of numbers."""
    groups = _INNERMOST.findall(cell)
    if len(groups) == 2 and len(re.split(r"[,\s]+", groups[0].strip())) == 2:
        return "xyxy"  # two corners
    roles = column_roles([key for key, _ in _NAMED_VALUE.findall(cell)])
    return next((name for name, sides in BOX_STYLES.items() if set(sides) <= set(roles)), None)


def _names_in(cell: str, count: int) -> list[str]:
    """Read the class of each of a row's boxes, from a list or from one name for all."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return [cell] * count
    names = [name.strip(" '\"") for name in cell[1:-1].split(",") if name.strip()]
    if len(names) != count:
        raise UNREADABLE_ANNOTATION.exception(
            f"the row has {count} boxes and {len(names)} classes. Give one each."
        )
    return names


def _numbers_in(group: str) -> list[float]:
    if (layout := _layout_of(group)) is not None:
        keys, values = zip(*_NAMED_VALUE.findall(group))
        roles = column_roles(list(keys))
        return [parse_number(values[roles[side]]) for side in BOX_STYLES[layout]]
    cells = group.replace(";", " ").split()
    cells = [cell.rstrip(",") for cell in cells] if len(cells) == 4 else group.split(",")
    return [parse_number(cell) for cell in cells]


FORMAT = FileFormat(
    "csv", ("csv", "tsv"), find, read, has_stem_ids=True, box_format=None, uses_origin=True
)
