"""VisDrone's detection labels: a box, a score, a category and two flags on each line."""

from lit_collate.io.formats.label_folders import file_format
from lit_collate.io.formats.label_rows import Row, RowFormat, numbers_of, wrong_row

CLASSES = (
    *("pedestrian", "people", "bicycle", "car", "van"),
    *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
)
_CATEGORIES = (None, *CLASSES, None)
"""The first is "ignored regions" and the last is "others". The benchmark scores neither."""


def parse(cells: list[str]) -> Row:
    if len(cells) != 8:
        raise wrong_row(f"has {len(cells)} values")
    left, top, width, height, score, category, truncation, _occlusion = numbers_of(cells)
    if not 0 <= score <= 1:
        raise wrong_row(f"has the score {score:g}, which is not in 0..1")
    if category not in range(len(_CATEGORIES)):
        raise wrong_row(f"has the category {category:g}, which is not one of 0 to 11")
    corners = left, top, left + width, top + height
    return Row(_CATEGORIES[int(category)], corners, truncated=truncation > 0, iscrowd=score == 0)


ROWS = RowFormat(
    "VisDrone",
    "left, top, width, height, score, category, truncation and occlusion",
    parse,
    flags=("truncated", "iscrowd"),
    damaged=r"(-?\d+,){4}[01],\d\d?(,-?\d?){0,3}",
)
FORMAT = file_format(ROWS, "xywh", CLASSES)
