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
from lit_collate.io.formats.boxes import OpenBoxes, extent
from lit_collate.io.formats.csv_columns import (
    BOX_STYLES,
    Layout,
    Rows,
    column_roles,
    find_layout,
    header_words,
    settle_layout,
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
from lit_collate.io.splits import canonical_split, split_of_file
from lit_collate.io.text import MAX_TABLE_BYTES, may_be_thousands, parse_flag, parse_number
from lit_collate.problems.errors import DatasetError

_FLAGS = ("difficult", "truncated", "iscrowd")
_BLANK = ("", "nan", "na", "n/a", "null", "none")
_HEAD, _SAMPLED_ROWS = 2**16, 200

_INNERMOST = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_NAMED_VALUE = re.compile(r"""["']?(\w+)["']?\s*[:=]\s*["']?([^,"'\s]+)""")
_CLASS_VALUE = re.compile(r"""["'](?:label|class|category)["']\s*:\s*["']?([^,"'}]+)""")


def find(file_index: FileIndex) -> list[str]:
    """Tables of boxes; and then any other table named after a split, which must be damaged."""
    files = file_index.with_suffix("csv", "tsv")
    tables = (file for file in files if find_layout(text.peek(file_index.full_path(file))))
    forms = {_without_split(file) for file in tables}
    return [file for file in files if _without_split(file) in forms]


def _without_split(file: str) -> str:
    return re.sub(r"train(ing)?|val(id(ation)?)?|test", "", file.lower())


def read(builder: IndexBuilder, files: list[str]) -> None:
    names = _class_names(builder)
    builder.is_only_called_test = [file.lower() for file in files] in (["test.csv"], ["test.tsv"])
    for file in files:
        with builder.reading_table(file):
            _Table(builder, file, names).read()


def _rows(
    path: str, content: str, separator: str, skip: int = 0
) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(content, newline="")
    for _ in range(skip):
        lines.readline()
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and not cells[0].startswith("# "):
                yield reader.line_num + skip, cells
    except csv.Error as error:
        raise DatasetError(
            f"{path}, line {reader.line_num + skip}: {error}. Check its quotes."
        ) from None


def _class_names(builder: IndexBuilder) -> dict[str, str]:
    """Read RetinaNet's ``name,id`` list; return Open Images' names for its codes."""
    names = {}
    for file in builder.file_index.with_suffix("csv"):
        path, name = builder.file_index.full_path(file), name_of(file).lower()
        if name == "classes.csv" or "class-descriptions" in name:
            rows = _rows(path, text.read_text(path, builder.options.encoding), ",")
            for first, second in (cells for _, cells in rows if len(cells) == 2):
                if first.startswith("/"):
                    names[first] = second
                elif re.fullmatch(r"\d{1,9}", second):
                    builder.categories[first] = int(second)
    return names


class _Table:
    """One file, while it is read."""

    def __init__(self, builder: IndexBuilder, file: str, names: dict[str, str]) -> None:
        self.builder, self.file, self.names = builder, file, names
        self.path = builder.file_index.full_path(file)
        self.content = text.read_text(self.path, builder.options.encoding, MAX_TABLE_BYTES)
        head = self.content[:_HEAD]
        if (layout := find_layout(head)) is None:
            raise DatasetError(
                f"{self.path} has no header that names an image and a box. "
                "Name the columns filename, class, xmin, ymin, xmax and ymax."
            )
        rows = [cells for _, cells in islice(self._rows(layout), _SAMPLED_ROWS)]
        self.layout = settle_layout(builder, file, layout, rows)
        self.box_columns = self.layout.box_columns
        self.boxes = open_boxes(builder, self.path, self.layout, rows)
        self.images: dict[tuple[str, str | None], int] = {}
        self.unclear: tuple[int, str] | None = None
        """The first number, such as 1,234, whose separator may stand for thousands."""
        self.decimal_marks: set[str] = set()

    def _rows(self, layout: Layout) -> Iterator[tuple[int, list[str]]]:
        return _rows(self.path, self.content, layout.separator, layout.skip)

    def read(self) -> None:
        builder, layout = self.builder, self.layout
        builder.fields |= set(_FLAGS) & set(layout.columns)
        width = len(layout.header) or len(layout.columns)
        self._check_limits()
        for line, cells in self._rows(layout):
            surplus = any(cells[width:])
            cells += [""] * (width - len(cells))
            name = cells[layout.columns["file"]]
            if not name:
                error = DatasetError(f"{self.path}, line {line}: the row names no image. Fix it.")
                builder.add_damaged_file(self.file, error, split_of_file(self.file))
            elif name.rpartition(".")[1] or header_words(cells[:width]) != layout.header:
                image = self._image(name, line, cells)
                try:
                    if surplus:
                        raise ValueError(
                            f"the row has over {width} cells. Quote those with a separator."
                        )
                    self._add_boxes(image, line, cells)
                except ValueError as error:
                    builder.add_fault(image, f"{self.path}, line {line}: {error}")
        self._check_separators()
        self.boxes.finish()

    def _check_limits(self) -> None:
        """A quick pass over a long file's names, ahead of the work."""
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
                        raise DatasetError(too_many_boxes(f"{self.path}, image {name!r}"))
                    if len(classes) > MAX_CLASSES + self.layout.skip:
                        raise DatasetError(too_many_classes(self.path))

    def _image(self, name: str, line: int, cells: list[str]) -> int:
        columns = self.layout.columns
        stated = canonical_split(cells[columns["split"]]) if "split" in columns else None
        if "folder" in columns:
            name = self.builder.in_folder(name, cells[columns["folder"]])
        if (image := self.images.get((name, stated))) is None:
            split = stated or split_of_file(self.file)
            image = self.builder.add_named_image(name, self.file, split, line)
            self.images[name, stated] = image
            self.builder.records[image].declared = self._declared_size(cells)
        return image

    def _declared_size(self, cells: list[str]) -> tuple[int, int] | None:
        """``width`` and ``height`` beside corners may be the box's own."""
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
        if all(cell.lower() in _BLANK for cell in box):
            return
        try:
            boxes = boxes_in(box[0]) if len(box) == 1 else [self._numbers(box, line)]
            flags = [role in columns and parse_flag(cells[columns[role]]) for role in _FLAGS]
        except ValueError:
            raise ValueError(
                f"the box {str(box)[:200]} or a flag is not made of numbers. Fill in all four "
                "coordinates, or none for an image with no objects."
            ) from None
        name = cells[columns["name"]] if "name" in columns else "object"
        if boxes and not name:
            raise ValueError("the box has no class. Fill it in.")
        names = names_in(name, len(boxes)) if len(box) == 1 else [name]
        if "name" not in columns and len(inner := names_beside_boxes(box[0])) == len(boxes):
            names = inner
        for name, values in zip(names, boxes):
            self.boxes.add(image, self.names.get(name, name), values, line, flags)

    def _numbers(self, box: list[str], line: int) -> Sequence[float]:
        """Four corners give their extent."""
        values = [parse_number(cell) for cell in box]
        for cell in box:
            if not cell.isdecimal():
                if not may_be_thousands(cell):
                    self.decimal_marks.update(re.findall(r"([.,])\d+$", cell))
                elif self.unclear is None:
                    self.unclear = line, cell
        return values if len(values) == 4 else extent(values[0::2], values[1::2])

    def _check_separators(self) -> None:
        """``1,234`` is a decimal only where the file shows that commas mark its decimals."""
        if self.unclear is None:
            return
        line, cell = self.unclear
        usual = self.decimal_marks or {"," if self.layout.separator == ";" else "."}
        if not usual & set(cell):
            raise DatasetError(
                f"{self.path}, line {line}: {cell!r} may be a decimal or hold a thousands "
                "separator. Save the file with plain numbers."
            )


FORMAT = FileFormat(
    "csv", ("csv", "tsv"), find, read, has_stem_ids=True, box_format=None, heeds_origin=True
)


def open_boxes(builder: IndexBuilder, path: str, layout: Layout, rows: Rows) -> OpenBoxes:
    if not layout.header:
        return OpenBoxes(builder, path, "xyxy")
    word = layout.header[layout.box_columns[0]]
    if layout.box_format == "cell":
        cells = (row[layout.box_columns[0]] for row in rows if len(row) > layout.box_columns[0])
        named = word if word in ("xyxy", "xywh", "cxcywh") else None
        stated = named or next(filter(None, map(layout_of, cells)), None)
        if stated is None:
            return OpenBoxes(builder, path, "xywh", ("xyxy", "cxcywhn"))
        return OpenBoxes(builder, path, stated, ("cxcywh",) if stated == "xywh" else (), True)
    may_be_centre = layout.box_format == "xywh" and word in ("x", "bboxx")
    boxes = OpenBoxes(builder, path, layout.box_format, ("cxcywh",) if may_be_centre else (), True)
    if layout.is_open_images:
        boxes.largest_normalised = 2
    return boxes


def boxes_in(cell: str) -> list[list[float]]:
    """``[1, 2, 3, 4]``, ``1 2 3 4``, ``{"x": 1, ...}``, or a list of those. Raises ValueError."""
    groups = _INNERMOST.findall(cell) or [cell]
    if _INNERMOST.search(cell) and re.search(r"\d", _INNERMOST.sub("", cell)):
        raise ValueError(cell)
    boxes = [_numbers_in(group) for group in groups if group.strip()]
    if all(len(box) == 2 for box in boxes) and len(boxes) == 2:  # two corners
        boxes = [[*boxes[0], *boxes[1]]]
    if any(len(box) != 4 for box in boxes):
        raise ValueError(cell)
    return boxes


def layout_of(cell: str) -> str | None:
    """What the keys of a box say of its meaning, if it has keys."""
    if (
        len(groups := _INNERMOST.findall(cell)) == 2
        and len(re.split(r"[,\s]+", groups[0].strip())) == 2
    ):
        return "xyxy"  # two corners
    roles = column_roles([key for key, _ in _NAMED_VALUE.findall(cell)])
    return next((name for name, sides in BOX_STYLES.items() if set(sides) <= set(roles)), None)


def names_beside_boxes(cell: str) -> list[str]:
    """The classes that stand among the keys of the boxes themselves."""
    return _CLASS_VALUE.findall(cell)


def names_in(cell: str, count: int) -> list[str]:
    """One class for all of a row's boxes, or a list with one for each."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return [cell] * count
    names = [name.strip(" '\"") for name in cell[1:-1].split(",") if name.strip()]
    if len(names) != count:
        raise ValueError(f"the row has {count} boxes and {len(names)} classes. Give one each.")
    return names


def _numbers_in(group: str) -> list[float]:
    if (layout := layout_of(group)) is not None:
        keys, values = zip(*_NAMED_VALUE.findall(group))
        roles = column_roles(list(keys))
        return [parse_number(values[roles[side]]) for side in BOX_STYLES[layout]]
    cells = group.replace(";", " ").split()
    cells = [cell.rstrip(",") for cell in cells] if len(cells) == 4 else group.split(",")
    return [parse_number(cell) for cell in cells]
