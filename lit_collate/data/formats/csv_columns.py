"""Finding a CSV file's separator and header, and what each column means."""

import csv
import re
from dataclasses import dataclass
from itertools import takewhile

from lit_collate.core.text_values import parse_number
from lit_collate.data.paths import IMAGE_SUFFIXES

_ALIASES = {  # the first that a file has is taken
    "file": "filename file imagepath imagefile imagefilename imagename filepath path imgpath "
    "imgname image img fname frame imageid imgid",
    "name": "class classname label labelname category categoryname classlabel name labels "
    "classes celltype type classid categoryid labelid",
    "x1": "xmin x1 left bboxxmin bboxx1 bboxleft minx x bboxx",
    "y1": "ymin y1 top bboxymin bboxy1 bboxtop miny y bboxy",
    "x2": "xmax x2 right bboxxmax bboxx2 maxx",
    "y2": "ymax y2 bottom bboxymax bboxy2 maxy",
    "cx": "xcenter centerx xcentre centrex cx xc",
    "cy": "ycenter centery ycentre centrey cy yc",
    "w": "w bboxwidth bboxw boxwidth width",
    "h": "h bboxheight bboxh boxheight height",
    "image_width": "imagewidth imgwidth width",
    "image_height": "imageheight imgheight height",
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
_RETINANET = {"file": 0, "x1": 1, "y1": 2, "x2": 3, "y2": 4, "name": 5}
_IMAGE_NAME = re.compile(rf"\.({'|'.join(IMAGE_SUFFIXES)})\b", re.IGNORECASE)
_SEPARATORS = (",", ";", "\t", "|")


@dataclass(frozen=True)
class Layout:
    separator: str
    skip: int
    """The number of lines before the first row of data."""
    columns: dict[str, int]
    box_format: str = "xyxy"
    header: tuple[str, ...] = ()

    @property
    def box_columns(self) -> list[int]:
        return [self.columns[role] for role in BOX_STYLES[self.box_format]]

    @property
    def is_open_images(self) -> bool:
        return {"imageid", "labelname"} <= set(self.header)


def header_words(cells: list[str]) -> tuple[str, ...]:
    """``X-Min (px)`` and ``x_min`` are both ``xmin``."""
    return tuple(re.sub(r"\(.*\)|[^a-z0-9]", "", cell[:80].lower()) for cell in cells)


def find_layout(head: str) -> Layout | None:
    """Look down the first lines, past any title, for a header or for RetinaNet's bare rows."""
    lines = re.split(r"\r\n|\r|\n", head)[:100]
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            except csv.Error:
                continue
            if layout := _from_header(cells, separator, number + 1):
                return layout
            if _is_retinanet_row(cells):
                # Earlier lines that name an image are damaged rows, not a title.
                titles = takewhile(lambda line: not _IMAGE_NAME.search(line), lines)
                return Layout(separator, len(list(titles)), _RETINANET)
    return None


def column_roles(header: list[str]) -> dict[str, int]:
    """The position of each column whose name says what it holds."""
    words, columns = header_words(header), {}
    for role, aliases in _ALIASES.items():
        if alias := next((alias for alias in aliases.split() if alias in words), None):
            columns[role] = words.index(alias)
    return columns


def _from_header(cells: list[str], separator: str, skip: int) -> Layout | None:
    words, columns = header_words(cells), column_roles(cells)
    style = next((name for name, roles in BOX_STYLES.items() if set(roles) <= set(columns)), None)
    if "file" not in columns and "name" in words:
        columns["file"] = words.index("name")
    if style is None or "file" not in columns:
        return None
    box = {columns[role] for role in BOX_STYLES[style]}
    for role in ("image_width", "image_height", "name"):
        if columns.get(role) in (*box, columns["file"]):
            del columns[role]
    if "name" not in columns:
        named = [
            i for i, word in enumerate(words) if re.search("class|label|categ|type|species", word)
        ]
        spare = [i for i, word in enumerate(words) if word and i not in columns.values()]
        if len(choice := named or spare) == 1:
            columns["name"] = choice[0]
    return Layout(separator, skip, columns, style, words)


def _is_retinanet_row(cells: list[str]) -> bool:
    """``path, x1, y1, x2, y2, class``; all but the path are blank for a background image."""
    if (
        len(cells) < 6
        or any(cell.strip() for cell in cells[6:])
        or not _IMAGE_NAME.search(cells[0])
    ):
        return False
    try:
        numbers = [parse_number(cell) for cell in cells[1:5] if cell.strip()]
    except ValueError:
        return False
    return len(numbers) in (0, 4)
