"""A CSV cell that holds a whole box, or a list of them."""

import re

from lit_collate.io.formats.csv_columns import BOX_STYLES, column_roles
from lit_collate.io.text import parse_number

_INNERMOST = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_NAMED_VALUE = re.compile(r"""["']?(\w+)["']?\s*[:=]\s*["']?([^,"'\s]+)""")
_CLASS_VALUE = re.compile(r"""["'](?:label|class|category)["']\s*:\s*["']?([^,"'}]+)""")


def boxes_in(cell: str) -> list[list[float]]:
    """``[1, 2, 3, 4]``, ``1 2 3 4``, ``{"x": 1, ...}``, or a list of those. Raises ValueError."""
    groups = _INNERMOST.findall(cell) or [cell]
    if _INNERMOST.search(cell) and re.search(r"\d", _INNERMOST.sub("", cell)):
        raise ValueError(cell)
    boxes = [_numbers(group) for group in groups if group.strip()]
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


def _numbers(group: str) -> list[float]:
    if (layout := layout_of(group)) is not None:
        keys, values = zip(*_NAMED_VALUE.findall(group))
        roles = column_roles(list(keys))
        return [parse_number(values[roles[side]]) for side in BOX_STYLES[layout]]
    cells = group.replace(";", " ").split()
    cells = [cell.rstrip(",") for cell in cells] if len(cells) == 4 else group.split(",")
    return [parse_number(cell) for cell in cells]
