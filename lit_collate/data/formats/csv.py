"""CSV: one row per box, in TensorFlow's, RetinaNet's or Open Images' columns."""

import csv
import io
import re
from collections.abc import Iterator

from lit_collate.core.errors import DatasetError
from lit_collate.core.text_values import may_be_thousands, parse_flag, parse_number
from lit_collate.data import text
from lit_collate.data.file_index import FileIndex
from lit_collate.data.formats.base import FileFormat
from lit_collate.data.formats.csv_columns import Layout, find_layout, header_words
from lit_collate.data.index_builder import ImageRecord, IndexBuilder
from lit_collate.data.limits import MAX_PIXELS, MAX_TABLE_BYTES
from lit_collate.data.paths import as_posix, folder_of, name_of, stem_of
from lit_collate.data.splits import canonical_split, split_of_file, split_of_folder

_FLAGS = ("difficult", "truncated", "iscrowd")
_BLANK = ("", "nan", "na", "n/a", "null", "none")


def find(file_index: FileIndex) -> list[str]:
    """Tables of boxes; and then any other table named after a split, which must be damaged."""
    heads = {
        file: text.peek(file_index.full_path(file)) for file in file_index.with_suffix("csv", "tsv")
    }
    tables = [file for file, head in heads.items() if find_layout(head)]
    forms = {_without_split(file) for file in tables}
    return [file for file in heads if file in tables or _without_split(file) in forms]


def _without_split(file: str) -> str:
    return re.sub(r"train(ing)?|val(id(ation)?)?|test", "", file.lower())


def read(builder: IndexBuilder, files: list[str]) -> None:
    names = _class_names(builder)
    for file in files:
        try:
            _Table(builder, file, names).read()
        except DatasetError as error:
            builder.add_damaged_file(file, error, split_of_file(file))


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
        self.layout = self._find_layout()
        self.images: dict[tuple[str, str | None], int] = {}
        self.largest = 0.0
        self.unclear: tuple[int, str] | None = None
        """The first number, such as 1,234, whose separator may stand for thousands."""
        self.decimal_marks: set[str] = set()

    def _find_layout(self) -> Layout:
        layout = find_layout(self.content[: 2**16])
        if layout is None:
            raise DatasetError(
                f"{self.path} has no header that names an image and a box. "
                "Name the columns filename, class, xmin, ymin, xmax and ymax."
            )
        unused_columns = set(range(len(layout.header))) - set(layout.columns.values())
        if "name" not in layout.columns and unused_columns:
            raise DatasetError(
                f'{self.path}: it is unclear which column is the class. Name it "class".'
            )
        return layout

    def read(self) -> None:
        builder, layout = self.builder, self.layout
        builder.fields |= set(_FLAGS) & set(layout.columns)
        width = len(layout.header) or len(layout.columns)
        for line, cells in _rows(self.path, self.content, layout.separator, layout.skip):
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
                    self._add_box(image, line, cells)
                except ValueError as error:
                    builder.add_fault(image, f"{self.path}, line {line}: {error}")
        self._check_separators()
        if 0 < self.largest <= (2 if layout.is_open_images else 1.01):
            for image in self.images.values():
                builder.records[image].normalised = True

    def _image(self, name: str, line: int, cells: list[str]) -> int:
        builder, columns = self.builder, self.layout.columns
        stated = canonical_split(cells[columns["split"]]) if "split" in columns else None
        if (image := self.images.get((name, stated))) is None:
            record = ImageRecord(stem_of(as_posix(name)), self.file)
            split = stated or split_of_file(self.file)
            image = self.images[name, stated] = builder.add_image(record)
            builder.locate(image, name, split, line)
            if split := split or split_of_folder(folder_of(record.path or "")):
                builder.splits[split].append(image)
            sides = [
                cells[columns[role]] for role in ("image_height", "image_width") if role in columns
            ]
            if len(sides) == 2 and all(re.fullmatch(r"\d{1,9}([.,]0+)?", side) for side in sides):
                height, width = (int(re.split("[.,]", side)[0]) for side in sides)
                record.declared = (height, width) if height * width <= MAX_PIXELS else None
        return image

    def _add_box(self, image: int, line: int, cells: list[str]) -> None:
        layout, columns = self.layout, self.layout.columns
        box = [cells[column] for column in layout.box_columns]
        if all(cell.lower() in _BLANK for cell in box):
            return
        try:
            a, b, c, d = values = [parse_number(cell) for cell in box]
            flags = [role in columns and parse_flag(cells[columns[role]]) for role in _FLAGS]
        except ValueError:
            raise ValueError(
                f"the box {box} or a flag is not made of numbers. Fill in all four coordinates, "
                "or none for an image with no objects."
            ) from None
        if not (name := cells[columns["name"]] if "name" in columns else "object"):
            raise ValueError("the box has no class. Fill it in.")
        for cell in box:
            if not cell.isdecimal():
                if not may_be_thousands(cell):
                    self.decimal_marks.update(re.findall(r"([.,])\d+$", cell))
                elif self.unclear is None:
                    self.unclear = line, cell
        self.largest = max(self.largest, *values)
        if layout.box_format == "cxcywh":
            a, b = a - c / 2, b - d / 2
        if self.builder.options.origin:
            a, b = max(a - 1, min(a, 0)), max(b - 1, min(b, 0))
        if layout.box_format != "xyxy":
            c, d = a + c, b + d
        self.builder.add_box(image, self.names.get(name, name), (a, b, c, d), line, flags)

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


FORMAT = FileFormat("csv", ("csv", "tsv"), find, read)
