"""KITTI's object labels: a class and 14 numbers on each line, of which four are the 2D box."""

from lit_collate.io.formats.label_folders import file_format
from lit_collate.io.formats.label_rows import Row, RowFormat, name_and_numbers, wrong_row


def parse(cells: list[str]) -> Row:
    name, values = name_and_numbers(cells)
    if len(values) not in (14, 15):
        raise wrong_row(f"has {len(values)} numbers after its class")
    truncation, _occlusion, _alpha, left, top, right, bottom = values[:7]
    is_region = name.lower() == "dontcare"
    return Row(None if is_region else name, (left, top, right, bottom), truncated=truncation > 0)


ROWS = RowFormat(
    "KITTI",
    "a class name, truncated, occluded, alpha, left, top, right, bottom, 7 numbers of the 3D box, "
    "and optionally a score",
    parse,
    flags=("truncated", "iscrowd"),
    folder=r"label_[23]",
)
FORMAT = file_format(ROWS, "xyxy")
