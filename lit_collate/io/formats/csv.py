"""CSV: one row per box, in TensorFlow's, RetinaNet's or Open Images' columns."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple

from lit_collate.io import text
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.csv_writer import WRITER
from lit_collate.io.formats.table import Table, read_tables
from lit_collate.io.formats.table_cells import BLANK, name_in
from lit_collate.io.formats.table_columns import named_columns, no_header
from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.paths import IMAGE_SUFFIXES, name_of
from lit_collate.io.split_names import split_of_file
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_number

_IMAGE_NAME = re.compile(rf"\.({'|'.join(IMAGE_SUFFIXES)})\b", re.IGNORECASE)


class _Layout(NamedTuple):
    separator: str
    skip: int
    """The number of lines before the first row of data."""
    header: list[str]


def find(file_index: FileIndex) -> list[str]:
    """List the tables of boxes. A file that differs from one only by its split counts too."""
    heads = {file: file_index.peek(file) for file in file_index.with_suffix("csv", "tsv")}
    forms = {_without_split(file) for file, head in heads.items() if _find_layout(head)}
    files = (file for file in heads if _without_split(file) in forms)
    return [file for file in files if '"original_width"' not in heads[file]]  # Label Studio's


def _without_split(file: str) -> str:
    return re.sub(r"train(ing)?|val(id(ation)?)?|test", "", file.lower())


def read(builder: IndexBuilder, files: list[str]) -> None:
    names = _class_names(builder)
    if [file.lower() for file in files] in (["test.csv"], ["test.tsv"]):
        roles = map(split_of_file, builder.file_index.with_suffix("csv", "tsv"))
        builder.one_split_is_whole = {"train", "trainval"}.isdisjoint(roles)
    tables = []
    for file in files:
        with builder.reading_table(file):
            tables.append(_open_table(builder, file))
    read_tables(builder, tables, names)


def _open_table(builder: IndexBuilder, file: str) -> Table:
    path, content = builder.full_path(file), builder.read_text(file, text.MAX_TABLE_BYTES)
    if (layout := _find_layout(content[: 2**16])) is None:
        raise no_header(path)
    if layout.skip and not layout.header:  # its title may be a header that gives another order
        rows = islice(_rows(path, content, layout), 1)
        if not all(re.fullmatch(r"[-+\d.,e ]*", "".join(cells[1:2])) for _, cells in rows):
            raise no_header(path)
    return Table(
        source=file,
        name=path,
        header=layout.header,
        columns=named_columns(layout.header),
        rows=partial(_rows, path, content, layout),
        place=lambda line: f"{path}, line {line}",
        decimal_mark="," if layout.separator == ";" else ".",
    )


def _find_layout(head: str) -> _Layout | None:
    """Search the first lines, past any title, for a header or for RetinaNet's bare rows."""
    lines = re.split(r"\r\n|\r|\n", head)[:100]
    for number, line in enumerate(lines):
        for separator in ",;\t|":
            with suppress(csv.Error):
                row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                cells = [cell.strip() for cell in row]
                if named_columns(cells):
                    return _Layout(separator, number + 1, cells)
                if len(cells) >= 6 and not any(cells[6:]) and _IMAGE_NAME.search(cells[0]):
                    # Earlier lines that name an image are damaged rows, not a title.
                    titles = list(takewhile(lambda line: not _IMAGE_NAME.search(line), lines))
                    if _is_box(cells[1:5]) or _is_box(cells[2:6]):
                        return _Layout(separator, len(titles), [])
    return None


def _is_box(cells: list[str]) -> bool:
    with suppress(ValueError):
        return len([parse_number(cell) for cell in cells if cell.lower() not in BLANK]) in (0, 4)
    return False


def _rows(path: str, content: str, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows with their lines, without blank ones, comments and repeats of the header."""
    lines = islice(io.StringIO(content, newline=""), layout.skip, None)
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            is_header = layout.header and cells[1:] == layout.header[1:]
            if any(cells) and not cells[0].startswith("# ") and not is_header:
                yield reader.line_num + layout.skip, cells
    except csv.Error as error:
        raise UNREADABLE_ANNOTATION.exception(
            f"{path}, line {reader.line_num + layout.skip}: {error}. Check its quotes."
        ) from None


def _class_names(builder: IndexBuilder) -> dict[str, str]:
    """Declare the classes of ``classes.csv``, and return Open Images' name for each code.

    RetinaNet's list has no header. With the header ``class,label``, it also orders the classes.
    """
    names = {}
    for file in builder.file_index.with_suffix("csv"):
        path, name = builder.full_path(file), name_of(file).lower()
        if name == "classes.csv" or "class-descriptions" in name:
            content = builder.read_text(file)
            header = re.match(r'"?class"?([,;\t])"?label"?\s', content)
            rows = _rows(path, content, _Layout(header[1] if header else ",", 0, []))
            for first, second in (cells for _, cells in rows if len(cells) == 2):
                if first.startswith("/") and not header:
                    names[first] = second
                elif re.fullmatch(r"\d{1,9}", second):
                    builder.categories[name_in(first)] = int(second)
            builder.ordered |= bool(header)
    return names


FORMAT = FileFormat(
    "csv",
    ("csv", "tsv"),
    find,
    read,
    has_stem_ids=True,
    box_format=None,
    uses_origin=True,
    writer=WRITER,
)
