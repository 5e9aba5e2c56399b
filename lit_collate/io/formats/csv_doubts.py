"""What a CSV file's header leaves open: the class column, and what a box's numbers mean."""

import logging
import re
from contextlib import suppress
from dataclasses import replace

from lit_collate.io.formats import csv_cells
from lit_collate.io.formats.box_format import OpenBoxes
from lit_collate.io.formats.csv_columns import CLASS_SECOND, Layout, with_file_in
from lit_collate.io.images import read_size
from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.locate.paths import IMAGE_SUFFIXES
from lit_collate.io.text import parse_number
from lit_collate.problems.codes import Code
from lit_collate.problems.errors import DatasetError
from lit_collate.problems.messages import printable

TWO_READINGS = Code(
    "two-readings",
    "warning",
    meaning="A file can be read in two ways, and an option decides.",
    fix="Each example says what decides.",
)
UNREAD_VALUES = Code(
    "unread-values",
    "warning",
    meaning="A file holds values that the reader does not use.",
    fix="Check that no box depends on them.",
)

log = logging.getLogger("lit_collate")

Rows = list[list[str]]


def settle_layout(builder: IndexBuilder, file: str, layout: Layout, rows: Rows) -> Layout:
    """``rows`` are the file's first."""
    path = builder.file_index.full_path(file)
    if not layout.header:
        return _settle_bare_rows(builder, file, layout, rows)
    if angle := next(
        (word for word in layout.header if re.match("angle|rotation|theta", word)), None
    ):
        builder.findings.add("unread-values", f"{path} has the column {angle!r}; no box is turned")
    if layout.is_in_percent:
        raise DatasetError(f"{path} gives its boxes in percent. Divide them by 100.")
    if "name" in layout.columns and all(
        _holds_file(row, layout.columns["name"]) for row in rows[:9]
    ):
        layout = with_file_in(layout, layout.columns["name"]) if rows else layout
    if layout.class_is_guessed:
        return _settle_guessed_class(builder, path, layout, rows)
    if "name" not in layout.columns:
        if layout.spare_columns and layout.box_format != "cell":
            raise DatasetError(f'{path}: it is unclear which column is the class. Name it "class".')
        _log_no_class(path)
    return layout


def open_boxes(builder: IndexBuilder, path: str, layout: Layout, rows: Rows) -> OpenBoxes:
    if not layout.header:
        return OpenBoxes(builder, path, "xyxy")
    word = layout.header[layout.box_columns[0]]
    if layout.box_format == "cell":
        cells = (row[layout.box_columns[0]] for row in rows if len(row) > layout.box_columns[0])
        named = word if word in ("xyxy", "xywh", "cxcywh") else None
        stated = named or next(filter(None, map(csv_cells.layout_of, cells)), None)
        if stated is None:
            return OpenBoxes(builder, path, "xywh", ("xyxy", "cxcywhn"))
        return OpenBoxes(builder, path, stated, ("cxcywh",) if stated == "xywh" else (), True)
    may_be_centre = layout.box_format == "xywh" and word in ("x", "bboxx")
    boxes = OpenBoxes(builder, path, layout.box_format, ("cxcywh",) if may_be_centre else (), True)
    if layout.is_open_images:
        boxes.largest_normalised = 2
    return boxes


def _holds_file(row: list[str], column: int) -> bool:
    _, dot, suffix = row[column].rpartition(".") if len(row) > column else ("", "", "")
    return bool(dot) and suffix.lower() in IMAGE_SUFFIXES


def _log_no_class(path: str) -> None:
    log.warning('%s has no column "class", so every box is an "object".', printable(path))


def _settle_guessed_class(builder: IndexBuilder, path: str, layout: Layout, rows: Rows) -> Layout:
    """The one column that is left is the class, unless it holds measurements."""
    column = layout.columns["name"]
    if any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", row[column]) for row in rows if len(row) > column):
        _log_no_class(path)
        return replace(layout, columns={k: at for k, at in layout.columns.items() if k != "name"})
    builder.findings.add(
        "two-readings",
        f'{path} has no column "class", so {layout.header[column]!r} is read as one. Rename it to '
        "confirm that, or remove it to have one class",
    )
    return layout


def _settle_bare_rows(builder: IndexBuilder, file: str, layout: Layout, rows: Rows) -> Layout:
    """With a number for the class, it may stand last, as in RetinaNet's files, or second."""
    filled = [row for row in rows if len(row) >= 6 and any(row[1:6])]
    try:
        numbers = [[parse_number(cell) for cell in row[1:6]] for row in filled]
    except ValueError:
        is_second = not all(re.fullmatch(r"[-+\d.,e ]*", row[1]) for row in filled[:1])
        if is_second and layout.skip:
            raise DatasetError(
                f"{builder.file_index.full_path(file)} has no header that names an image and a "
                "box. Name the columns filename, class, and xmin, ymin, xmax, ymax or x, y, w, h."
            ) from None
        return replace(layout, columns=CLASS_SECOND) if is_second else layout
    fits_second = all(k.is_integer() and x1 < x2 and y1 < y2 for k, x1, y1, x2, y2 in numbers)
    if not numbers or not fits_second:
        return layout
    doubt = (
        f"{builder.file_index.full_path(file)} has no header, and its class may be the second "
        "column or the last. Add a first line such as filename,class,xmin,ymin,xmax,ymax"
    )
    if not all(_fits(builder, file, row[0], box[:4]) for row, box in zip(filled, numbers)):
        raise DatasetError(f"{doubt}.")
    builder.findings.add("two-readings", f"{doubt}; the last is read as the class")
    return layout


def _fits(builder: IndexBuilder, file: str, name: str, box: list[float]) -> bool:
    x1, y1, x2, y2 = box
    with suppress(DatasetError):  # it is reported when the row is read
        if image := builder.file_index.find_image(name, file):
            height, width = read_size(builder.file_index.full_path(image))
            return x1 < x2 <= width + 1 and y1 < y2 <= height + 1
    return x1 < x2 and y1 < y2
