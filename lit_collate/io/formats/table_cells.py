"""What one cell of a table may hold: a name, a list of values, or boxes."""

import ast
import re

from lit_collate.io.formats.table_columns import ANGLE, find_sides, header_word
from lit_collate.io.text import UNREADABLE_ANNOTATION

BLANK = ("", "nan", "na", "n/a", "null", "none", "<na>")

_CHANGED_BY_SPREADSHEETS = re.compile(
    r"""'*(
        [-=+@\#].*                                              # a formula
        | (?!0$|[1-9]\d{0,14}$)[\d.,($][-+\d\s.,:/e%)]*([ap]m)?   # a number or date, but no count
        | [-\d\s]*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[-\s]?\d+
        | \d+[-\s]?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}
        | true|false|nan|na|n/a|null|none|<na>|\[.*\]
    )""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^,\s][^,]*""")
_NUMPY_VALUES = re.compile(r"([\d.\s]|True|False)*")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_INNERMOST = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_NAMED_VALUE = re.compile(r"""(?<!\w)(\w+)["']?\s*[:=]\s*["']?([^,"'\s]+)""")


def as_text_cell(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet would run or change."""
    return f"'{name}" if _CHANGED_BY_SPREADSHEETS.fullmatch(name) else name


def name_in(cell: str) -> str:
    """Undo `as_text_cell`. ``3.0`` is ``3``: pandas has floats in a column with gaps."""
    if cell.startswith("'") and _CHANGED_BY_SPREADSHEETS.fullmatch(cell):
        return cell[1:]
    whole, _, fraction = cell.partition(".")
    return whole if fraction == "0" and whole.isdecimal() else cell


def values_in(cell: str, count: int) -> list[str]:
    """Give a value for each of a row's boxes, from a list or from one value for all."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return [name_in(cell)] * count
    inner = _NUMPY_SCALAR.sub(r"\1", cell[1:-1])
    items = inner.split() if _NUMPY_VALUES.fullmatch(inner) else _ITEM.findall(inner)
    if len(items) != count:
        raise UNREADABLE_ANNOTATION.exception(
            f"the row has {count} boxes and {len(items)} values in {cell[:80]}. Give one each."
        )
    return [_unquoted(item.strip()) for item in items]


def _unquoted(item: str) -> str:
    if not item.startswith(("'", '"')):
        return "" if item.lower() in ("none", "nan", "null") else name_in(item.rstrip("."))
    try:
        return str(ast.literal_eval(item))
    except (SyntaxError, ValueError):
        return item


def boxes_in(cell: str) -> list[tuple[list[str], tuple[str, ...] | None]]:
    """Split ``[1, 2, 3, 4]``, ``1 2 3 4``, ``{"x": 1, ...}`` or a list of them into numbers.

    Each box comes with the formats that the cell itself states, if any. Raises ValueError.
    """
    if cell.lower() in BLANK:
        return []
    if "original_width" in cell:  # Label Studio's
        raise UNREADABLE_ANNOTATION.exception(
            "the box is in percent, as Label Studio exports it. Pass the exported file as the path."
        )
    cell = _NUMPY_SCALAR.sub(r"\1", cell)
    groups = _INNERMOST.findall(cell)
    if groups and re.search(r"\d", _INNERMOST.sub("", cell)):
        raise ValueError(cell)
    boxes = [_box_in(group) for group in groups or [cell] if group.strip()]
    if [len(numbers) for numbers, _ in boxes] == [2, 2]:  # two corners
        return [(boxes[0][0] + boxes[1][0], ("xyxy",))]
    if any(len(numbers) != 4 for numbers, _ in boxes):
        raise ValueError(cell)
    return boxes


def _box_in(group: str) -> tuple[list[str], tuple[str, ...] | None]:
    named = [(header_word(key), value) for key, value in _NAMED_VALUE.findall(group)]
    if named and (sides := find_sides([key for key, _ in named])):
        for key, value in named:
            if ANGLE.fullmatch(key):
                refuse_angle(key, value)
        return [named[at][1] for at in sides[0]], sides[1]
    numbers = [number.rstrip(",") for number in group.replace(";", " ").split()]
    is_spaced = len(numbers) == 4 or "," not in group
    return numbers if is_spaced else [number.strip() for number in group.split(",")], None


def refuse_angle(name: str, value: str) -> None:
    if re.search(r"[1-9]", value):
        raise UNREADABLE_ANNOTATION.exception(
            f"the box has the {name} {value[:20]}, whose unit and centre are unknown. Give the "
            "upright box around the object, and remove that column."
        )
