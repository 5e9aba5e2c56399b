"""Find a CSV file's separator and header, and what each column means."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from lit_collate.io.formats.boxes import corners_of
from lit_collate.io.formats.readings import choose_reading, labelled_size, reading_of
from lit_collate.io.index.builder import TWO_READINGS, IndexBuilder
from lit_collate.io.locate.paths import IMAGE_SUFFIXES
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_number
from lit_collate.problems import DatasetError
from lit_collate.structures.classes import normalise_name

_ALIASES = {  # the first that a file has is taken
    "file": "filename file imagepath imagefile imagefilename imagename filepath path imgpath "
    "imgname image img fname frame imageid imgid",
    "name": "class classname label labelname category categoryname classlabel name labels "
    "classes celltype species type classid categoryid labelid",
    "x1": "xmin x1 left bboxxmin bboxx1 bboxleft minx x bboxx",
    "y1": "ymin y1 top bboxymin bboxy1 bboxtop miny y bboxy",
    "x2": "xmax x2 right bboxxmax bboxx2 maxx",
    "y2": "ymax y2 bottom bboxymax bboxy2 maxy",
    "cx": "xcenter centerx xcentre centrex cx xc",
    "cy": "ycenter centery ycentre centrey cy yc",
    "w": "w bboxwidth bboxw boxwidth boxw bbwidth bbw objwidth objectwidth width",
    "h": "h bboxheight bboxh boxheight boxh bbheight bbh objheight objectheight height",
    "image_width": "imagewidth imgwidth width",
    "image_height": "imageheight imgheight height",
    "box": "bbox box boxes bboxes boundingbox boundingboxes xywh xyxy cxcywh rect annotations",
    "folder": "video videoid videoname sequence folder",
    "split": "split set subset",
    "difficult": "difficult",
    "truncated": "truncated istruncated",
    "iscrowd": "iscrowd isgroupof",
}
BOX_STYLES = {
    "xyxy": ("x1", "y1", "x2", "y2"),
    "cxcywh": ("cx", "cy", "w", "h"),
    "xywh": ("x1", "y1", "w", "h"),
}
_QUADS = [[f"{axis}{n}" for n in range(first, first + 4) for axis in "xy"] for first in (1, 0)]
_NO_CLASS = re.compile(
    r"score|conf|prob|area|source|occlu|track|date|time|angle|rotat|theta|index|unnamed|url|"
    r"annotator|depth|channels|fold|frame|^(id|idx|no|size|(box|bbox|ann|annotation|object|video)id)$"
)
_CLASS = re.compile(r"\w*(class|category|species|label|type)(es|s|name|id|index|idx|number)?")
_ANGLE = re.compile(r"(b?box|rot|rotation)?(angle|rotation|theta)(in)?(deg(rees?)?|rad(ians?)?)?")
_CLASS_SECOND = {"file": 0, "name": 1, "x1": 2, "y1": 3, "x2": 4, "y2": 5}
_RETINANET = {"file": 0, "x1": 1, "y1": 2, "x2": 3, "y2": 4, "name": 5}
CLASS_VALUE = re.compile(r"""["'](?:label|class|category)["']\s*:\s*["']?([^,"'}]+)""")
_DECIMAL = re.compile(r"-?\d*[.,]\d*[1-9]\d*$")
_IMAGE_NAME = re.compile(rf"\.({'|'.join(IMAGE_SUFFIXES)})\b", re.IGNORECASE)
_SEPARATORS = (",", ";", "\t", "|")


Rows = list[list[str]]


@dataclass(frozen=True)
class Layout:
    separator: str
    skip: int
    """The number of lines before the first row of data."""
    columns: dict[str, int]
    box_format: str = "xyxy"
    """Or ``"cell"``, for a box in one column."""
    header: tuple[str, ...] = ()
    is_in_percent: bool = False

    @property
    def box_columns(self) -> list[int]:
        if self.box_format == "cell":
            return [self.columns["box"]]
        for quad in _QUADS:
            if set(quad) <= set(self.header):
                return [self.header.index(word) for word in quad]
        return [self.columns[role] for role in BOX_STYLES[self.box_format]]

    @property
    def angle_columns(self) -> list[int]:
        """The columns that may rotate a box. Four corners are rotated already."""
        return angle_columns(self.header) if len(self.box_columns) < 8 else []

    @property
    def spare_columns(self) -> list[int]:
        """The columns that have no role yet, and may hold the class."""
        used = {*self.columns.values(), *self.box_columns}
        words = enumerate(self.header)
        spare = ((i, word) for i, word in words if word and i not in used)
        return [i for i, word in spare if _CLASS.fullmatch(word) or not _NO_CLASS.search(word)]

    @property
    def without_class(self) -> dict[str, int]:
        return {role: at for role, at in self.columns.items() if role != "name"}


def angle_columns(header: Sequence[str]) -> list[int]:
    return [i for i, word in enumerate(header_words(header)) if _ANGLE.fullmatch(word)]


def refuse_angle(column: str, cell: str, kind: type[Exception] = DatasetError) -> None:
    """Refuse a row whose box is rotated, as a cell in one of the `angle_columns` shows."""
    if re.search(r"[1-9]", cell):
        raise UNREADABLE_ANNOTATION.exception(
            f"the box has the {column} {cell[:20]}, whose unit and centre are unknown. Give the "
            "upright box around the object, and remove that column.",
            kind=kind,
        )


def header_words(cells: Sequence[str]) -> tuple[str, ...]:
    """Normalise a header, so that ``X-Min (px)`` and ``x_min`` are both ``xmin``."""
    return tuple(map(_header_word, cells))


def _header_word(cell: str) -> str:
    """Normalise one cell. A remark in brackets is dropped, unless it states the box format."""
    cell = cell[:80].lower()
    word, whole = re.sub(r"\(.*\)|[^a-z0-9]", "", cell), re.sub(r"[^a-z0-9]", "", cell)
    if re.fullmatch(r"b?box(es)?(xyxy|x1y1x2y2|xminyminxmaxymax)", whole):
        return "xyxy"
    return whole if re.fullmatch(r"[xy]cent(er|re)", whole) else word


def find_layout(head: str) -> Layout | None:
    """Search the first lines, past any title, for a header or for RetinaNet's bare rows."""
    lines = re.split(r"\r\n|\r|\n", head)[:100]
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            except csv.Error:
                continue
            if layout := _from_header(cells, separator, number + 1):
                return layout
            if columns := _columns_of_bare_row(cells):
                # Earlier lines that name an image are damaged rows, not a title.
                titles = takewhile(lambda line: not _IMAGE_NAME.search(line), lines)
                return Layout(separator, len(list(titles)), columns)
    return None


def column_roles(header: list[str]) -> dict[str, int]:
    """Find the position of each column whose name says what it holds."""
    words, columns = header_words(header), {}
    for role, aliases in _ALIASES.items():
        if alias := next((alias for alias in aliases.split() if alias in words), None):
            columns[role] = words.index(alias)
    for sides in (("x0", "y0", "x1", "y1"), ("x", "y", "x1", "y1")):
        if set(sides) <= set(words) and not {"x2", "y2"} <= columns.keys():
            columns |= {role: words.index(word) for role, word in zip(BOX_STYLES["xyxy"], sides)}
    if (start := columns.get("x1", columns.get("cx"))) is not None:
        for role, word in (("w", "width"), ("h", "height")):  # of two, the box's follows its x
            if words.count(word) > 1 and word in words[start:]:
                columns[role] = words.index(word, start)
    return columns


def _from_header(cells: list[str], separator: str, skip: int) -> Layout | None:
    words, columns = header_words(cells), column_roles(cells)
    style = next((name for name, roles in BOX_STYLES.items() if set(roles) <= set(columns)), None)
    if style is None and "box" in columns:
        style = "cell"
        columns = {role: at for role, at in columns.items() if role not in ("w", "h")}
    if "file" not in columns and "name" in words:
        columns["file"] = words.index("name")
    if style is None or "file" not in columns:
        return None
    layout = Layout(separator, skip, columns, style, words)
    layout = replace(layout, is_in_percent=any("%" in cells[i] for i in layout.box_columns))
    for role in ("image_width", "image_height", "name"):
        if columns.get(role) in (*layout.box_columns, columns["file"]):
            del columns[role]
    return layout if "name" in columns else _with_class(layout)


def _with_class(layout: Layout) -> Layout:
    """Take the one column that is named like a class. That of a "type" must be confirmed."""
    named = [i for i in layout.spare_columns if _CLASS.fullmatch(layout.header[i])]
    if len(named) != 1 or layout.header[named[0]].endswith("type"):
        return layout
    return replace(layout, columns={**layout.columns, "name": named[0]})


def _columns_of_bare_row(cells: list[str]) -> dict[str, int] | None:
    """Find the columns of a row in a file that has no header.

    It is RetinaNet's ``path, x1, y1, x2, y2, class``, or the same with the class second. For a
    background image all but the path are blank.
    """
    if len(cells) < 6 or any(map(str.strip, cells[6:])) or not _IMAGE_NAME.search(cells[0]):
        return None
    for columns, box in ((_RETINANET, cells[1:5]), (_CLASS_SECOND, cells[2:6])):
        with suppress(ValueError):
            if len([parse_number(cell) for cell in box if cell.strip()]) in (0, 4):
                return columns
    return None


def confirm_layout(builder: IndexBuilder, file: str, layout: Layout, rows: Rows) -> Layout:
    """Check a layout against the file's first ``rows``, and correct or refuse it."""
    path = builder.full_path(file)
    if not layout.header:
        return _confirm_bare_rows(builder, file, layout, rows)
    if layout.is_in_percent:
        raise UNREADABLE_ANNOTATION.exception(
            f"{path} gives its boxes in percent. Divide them by 100."
        )
    column = layout.columns.get("name")  # it may turn out to hold the file names
    if column is not None and rows and all(_holds_file(row, column) for row in rows[:9]):
        columns = {**layout.without_class, "file": column}
        layout = _with_class(replace(layout, columns=columns))
    if "name" in layout.columns:
        return layout
    column = _spare_class_column(builder, path, layout, rows)
    return layout if column is None else replace(layout, columns={**layout.columns, "name": column})


def _holds_file(row: list[str], column: int) -> bool:
    _, dot, suffix = row[column].rpartition(".") if len(row) > column else ("", "", "")
    return bool(dot) and suffix.lower() in IMAGE_SUFFIXES


def _spare_class_column(builder: IndexBuilder, path: str, layout: Layout, rows: Rows) -> int | None:
    """Find the class in the spare columns. None if there is no class, and each box is an object."""
    rows = [row for row in rows if len(row) >= len(layout.header)]
    spare = {i: {normalise_name(row[i]) for row in rows} - {""} for i in layout.spare_columns}
    spare = {
        i: cells for i, cells in spare.items() if cells and not any(map(_DECIMAL.match, cells))
    }
    asked = {*(builder.options.names or ()), *(builder.options.rename or ())}
    has_own_class = any(CLASS_VALUE.search(row[layout.box_columns[0]]) for row in rows)
    if len(named := [i for i, cells in spare.items() if cells & asked]) == 1:
        return named[0]
    if not spare or "object" in asked or has_own_class:
        return None
    file = layout.columns["file"]
    image_count = len({row[file] for row in rows})
    types = [i for i in spare if layout.header[i].endswith("type")]
    per_box = [i for i in types if len({(row[file], row[i]) for row in rows}) > image_count]
    if len(per_box) == 1:
        return per_box[0]
    found = ", ".join(f"{layout.header[i]!r} with {sorted(spare[i])[:3]}" for i in spare)
    raise TWO_READINGS.exception(
        f'{path} has no column "class", and these may be it: {found[:400]}. Name the right one '
        '"class", or pass its values as classes=. For a single class, pass classes=["object"].'
    )


def _confirm_bare_rows(builder: IndexBuilder, file: str, layout: Layout, rows: Rows) -> Layout:
    """Decide whether the class of rows without a header is their last or their second cell."""
    filled = [row for row in rows if len(row) >= 6 and any(row[1:6])]
    try:
        numbers = [[parse_number(cell) for cell in row[1:6]] for row in filled]
    except ValueError:
        is_second = not all(re.fullmatch(r"[-+\d.,e ]*", row[1]) for row in filled[:1])
        if is_second and layout.skip:
            raise UNREADABLE_ANNOTATION.exception(
                f"{builder.full_path(file)} has no header that names an image and a "
                "box. Name the columns filename, class, and xmin, ymin, xmax, ymax or x, y, w, h."
            ) from None
        return replace(layout, columns=_CLASS_SECOND) if is_second else layout
    table = np.array(numbers).reshape(-1, 5)
    if not numbers or (table[:, 0] % 1).any():
        return layout
    if (table[:, 4] % 1).any():
        return replace(layout, columns=_CLASS_SECOND)
    sizes = np.array([_size_of(builder, file, row[0]) for row in filled])
    asked = builder.options.box_format
    for style in (asked.removesuffix("n"),) if asked else ("xyxy", "xywh"):
        box = "xmin,ymin,xmax,ymax" if style == "xyxy" else "x,y,w,h"
        headers = {f"{box},class": table[:, :4], f"class,{box}": table[:, 1:]}
        readings = [
            reading_of(f"the first line filename,{header}", corners_of(values, style), sizes)
            for header, values in headers.items()
        ]
        if min(reading.misfits for reading in readings) <= len(table) / 2:
            break
    where = f"{builder.full_path(file)}, which has no header,"
    is_second = choose_reading(where, readings, len(table)) == 1
    return replace(layout, columns=_CLASS_SECOND) if is_second else layout


def _size_of(builder: IndexBuilder, file: str, name: str) -> tuple[int, int]:
    with suppress(DatasetError):  # it is reported when the row is read
        return labelled_size(builder, builder.file_index.find_image(name, file))
    return labelled_size(builder, None)
