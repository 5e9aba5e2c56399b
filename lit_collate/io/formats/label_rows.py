"""What DOTA, KITTI and VisDrone share: a text file per image, with a row in pixels per object."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from lit_collate.io import text
from lit_collate.io.formats.boxes import Corners
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_number
from lit_collate.problems import DatasetError

_FEWEST_CELLS = 6
_FIRST_ROWS = 6
_SEPARATOR = re.compile(r" *[;\t] *|,? +")


class Row(NamedTuple):
    """One object, or one ignored region if it has no name."""

    name: str | None
    corners: Corners
    difficult: bool = False
    truncated: bool = False
    iscrowd: bool = False
    rotated: Sequence[tuple[float, float]] | None = None
    """The four corners of its rotated box."""


@dataclass(frozen=True)
class RowFormat:
    """How one format writes its rows."""

    title: str
    columns: str
    """The columns in words, for a message."""
    parse: Callable[[list[str]], Row]
    """Reads the cells of a row. An error's text follows the quoted row."""
    flags: tuple[str, ...]
    folder: str | None = None
    """A pattern for the name of a folder that only this format uses."""
    header: str | None = None
    """A pattern for the start of a line that describes the image."""
    look_alike: str | None = None
    """A pattern for the rows of another format that ``parse`` would accept."""
    damaged: str | None = None
    """A pattern for rows that ``parse`` refuses, and that no other format has."""

    def is_header(self, line: str) -> bool:
        """Whether a line describes the image, names the columns, or has only empty cells."""
        if self.header and re.match(self.header, line, re.IGNORECASE):
            return True
        cells = cells_of(line)
        return not cells or (len(cells) >= _FEWEST_CELLS and all(map(_is_column_name, cells)))

    def is_own_folder(self, folder: str) -> bool:
        return bool(self.folder and re.search(rf"(?i)(^|/)({self.folder})(/|$)", folder))

    def fits(self, head: str) -> bool:
        """Whether one of a file's first rows is in this format, and cannot be YOLO's."""
        for line in first_lines(head):
            if self.header and re.match(self.header, line, re.IGNORECASE):
                return True
            if self.look_alike and re.match(self.look_alike, line):
                return False
            if self.damaged and re.fullmatch(self.damaged, line) and not is_yolo_row(line):
                return True
            with suppress(DatasetError):
                row = self.parse(cells_of(line))
                if not is_yolo_row(line) and not is_number(row.name or ""):
                    return True
        return False


def first_lines(head: str) -> list[str]:
    return [line for _, line in text.numbered_lines(head.lstrip()[:2000])[:_FIRST_ROWS]]


def cells_of(line: str) -> list[str]:
    """Split a row. A comma separates its cells only if nothing else does."""
    cells = _SEPARATOR.split(line)
    if len(cells) < _FEWEST_CELLS and line.count(",") >= len(cells):
        cells = line.split(",")
    cells = [cell.strip().strip('"') for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_column_name(cell: str) -> bool:
    return cell.lstrip("#<")[:1].isalpha()


def is_number(cell: str) -> bool:
    try:
        parse_number(cell)
    except ValueError:
        return False
    return True


def is_yolo_row(line: str) -> bool:
    """Whether a line starts with a number and then four values in about 0..1."""
    cells = cells_of(line)[:5]
    are_numbers = len(cells) == 5 and all(map(is_number, cells))
    return are_numbers and max(numbers_of(cells[1:])) < 2


def numbers_of(cells: list[str]) -> list[float]:
    values = []
    for cell in cells:
        try:
            values.append(parse_number(cell))
        except ValueError:
            raise wrong_row(f"has {cell[:40]!r} in place of a number") from None
    return values


def name_and_numbers(cells: list[str]) -> tuple[str, list[float]]:
    """Read a class name, which may have several words, and the numbers after it."""
    end = next((i for i in range(1, len(cells)) if not _is_column_name(cells[i])), len(cells))
    if not cells or not cells[0]:
        raise wrong_row("has no class name")
    return " ".join(cells[:end]), numbers_of(cells[end:])


def wrong_row(cause: str) -> Exception:
    return UNREADABLE_ANNOTATION.exception(cause)
