"""DOTA: four corners, a class and a difficulty on each line."""

from lit_collate.io.formats.figures import quadrilateral
from lit_collate.io.formats.label_folders import file_format
from lit_collate.io.formats.label_rows import (
    Row,
    RowFormat,
    name_and_numbers,
    numbers_of,
    wrong_row,
)

_CUT_BY_TILE = 2
"""The difficulty that the devkit gives an object that lies mostly outside its tile."""


def parse(cells: list[str]) -> Row:
    if len(cells) < 9:
        raise wrong_row(f"has only {len(cells)} values")
    points, (name, rest) = numbers_of(cells[:8]), name_and_numbers(cells[8:])
    if rest and (0 < rest[-1] < 1 or (len(rest) == 2 and not cells[-1].isdecimal())):
        rest.pop()  # a score
    if rest not in ([], [0], [1], [_CUT_BY_TILE]):
        raise wrong_row("does not end in a difficulty of 0, 1 or 2")
    figure = quadrilateral(list(zip(points[0::2], points[1::2])))
    return Row(name, figure.box, any(rest), _CUT_BY_TILE in rest, rotated=figure.corners)


ROWS = RowFormat(
    "DOTA",
    "x and y of four corners, a class name, and optionally a difficulty",
    parse,
    flags=("difficult", "truncated"),
    folder="labeltxt[^/]*",
    header=r"\W?(imagesource|gsd|acquisition dates?)\W?:",
    look_alike=r"(-?\d+,){8}(?!.*,[012]$)",  # ICDAR's corners and text
)
FORMAT = file_format(ROWS, "xyxy")
