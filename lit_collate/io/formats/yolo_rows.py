"""Parse a YOLO row, which is a box, a box with keypoints after it, or a polygon."""

from array import array
from collections import Counter
from collections.abc import Sequence

from lit_collate.io.formats.boxes import UNUSED_VALUES, Corners, around, extent
from lit_collate.io.index.builder import AMBIGUITIES, MAX_CLASSES, IndexBuilder
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_number

_FAR_OUTSIDE = 2.0
"""A value over this is in pixels. Smaller ones over 1 only exceed the image a little."""
_MARGIN = 0.5
"""By how much of a box's size a keypoint may lie outside it."""


def parse_row(row: str) -> tuple[int, list[float]]:
    """Split a row into its class number and its values. An error's text follows the quoted row."""
    row = row.partition("#")[0]
    cells = row.replace(";", " ").split()
    cells = [cell.rstrip(",") for cell in cells] if len(cells) >= 5 else row.split(",")
    try:
        number, *values = map(parse_number, cells)
    except ValueError:
        number, values = 0, []
    if len(values) < 4:
        raise UNREADABLE_ANNOTATION.exception(
            "is not a class followed by x, y, width and height, or by a polygon."
        )
    if not number.is_integer() or not 0 <= number < MAX_CLASSES:
        raise UNREADABLE_ANNOTATION.exception(
            f"does not start with a class number from 0 to {MAX_CLASSES - 1:,}."
        )
    return int(number), values


class RowReader:
    """Adds rows to the builder. Long rows are polygons, unless `finish` finds them to be boxes."""

    def __init__(self, builder: IndexBuilder, has_keypoints: bool) -> None:
        asked = builder.options.box_format
        self.builder, self.are_polygons = builder, asked == "xyxyn"
        self.are_boxes = has_keypoints or asked == "cxcywhn"
        if asked not in (None, "xyxyn", "cxcywhn"):
            builder.note_unused_box_format("YOLO's boxes are a centre and a size, in 0..1")
        self._votes: Counter[str] = Counter()
        self._lengths: set[int] = set()
        self._as_boxes = array("d")
        """For each long row, its place in the builder and the box that it may start with."""
        self._example = ""

    def add(self, image: int, name: str, values: list[float], line: int) -> None:
        is_box = len(values) < 6 or self.are_boxes
        if not is_box and not self.are_polygons and _ends_in_keypoints(values):
            is_box = True
        elif not is_box and len(values) % 2:
            raise UNREADABLE_ANNOTATION.exception(
                "is neither a box nor a polygon. If it starts with a box, pass "
                'box_format="cxcywhn".'
            )
        if max(values[:4] if is_box else values) > _FAR_OUTSIDE:
            raise UNREADABLE_ANNOTATION.exception(
                "is not in 0..1. Divide the coordinates by the image's width and height."
            )
        if is_box:
            self.builder.add_box(image, name, around(*values[:4]), line)
            if (
                len(values) > 4
                and not self.are_boxes
                and UNUSED_VALUES not in self.builder.findings
            ):
                number = "a number, such as a score, a track or an angle"
                extra = number if len(values) == 5 else "keypoints"
                self.builder.findings.add(
                    UNUSED_VALUES,
                    f"{self.builder.where(image, line)} has {extra} after its box. "
                    'box_format="cxcywhn" confirms that only the box counts',
                )
            return
        row = self.builder.add_box(image, name, extent(values[0::2], values[1::2]), line)
        self._lengths.add(len(values))
        if len(self._lengths) == 1 and not self.are_polygons:
            self._example = self._example or self.builder.where(image, line)
            self._votes[_reading_of(values)] += 1
            self._as_boxes.extend((row, *around(*values[:4])))

    def finish(self) -> None:
        """Decide what the long rows are. Rows of several lengths cannot be keypoints."""
        votes = self._votes
        if len(self._lengths) != 1 or not votes or votes["polygon"] > votes["box"]:
            return
        readings = [
            'a polygon (box_format="xyxyn")',
            'a box and then points (box_format="cxcywhn")',
        ]
        if votes["box"] > votes["polygon"]:
            readings.reverse()
            for start in range(0, len(self._as_boxes), 5):
                row, *corners = self._as_boxes[start : start + 5]
                self.builder.set_corners(int(row), corners)
        message = f"{self._example} is read as {readings[0]}, and may be {readings[1]}"
        self.builder.findings.add(AMBIGUITIES, message)


def _ends_in_keypoints(values: Sequence[float]) -> bool:
    """Whether a row is Ultralytics' pose row: a box, then x, y and visibility for each point."""
    flags = values[6::3]
    if (len(values) - 4) % 3 or not flags or not set(flags) <= {0, 1, 2}:
        return False
    return 2 in flags or len(values) % 2 == 1 or len(flags) > 3  # a polygon may touch the border


def _reading_of(values: Sequence[float]) -> str:
    """Tell whether a long row looks like a "box" with points, a "polygon", or "either".

    Keypoints lie in their box, while its width and height, read as a point, mostly do not.
    """
    x, y, width, height = values[:4]
    points = [point for point in zip(values[4::2], values[5::2]) if max(point) > 0]  # not hidden
    room = around(x, y, width * (1 + 2 * _MARGIN), height * (1 + 2 * _MARGIN))
    is_in_image = _holds((-0.05, -0.05, 1.05, 1.05), around(x, y, width, height))
    if not is_in_image or _is_parallelogram(values) or not all(_holds(room, p) for p in points):
        return "polygon"
    size_is_a_point = _holds(around(x, y, 1.3 * width, 1.3 * height), (width, height))
    return "either" if size_is_a_point or len(values) < 8 else "box"


def _holds(box: Corners, values: Sequence[float]) -> bool:
    return all(box[0] <= x <= box[2] for x in values[0::2]) and all(
        box[1] <= y <= box[3] for y in values[1::2]
    )


def _is_parallelogram(values: Sequence[float]) -> bool:
    """Whether the values are four corners of a parallelogram, as those of a rotated box are."""
    return len(values) == 8 and all(
        abs(values[i] + values[i + 4] - values[i + 2] - values[i + 6]) < 0.004 for i in (0, 1)
    )
