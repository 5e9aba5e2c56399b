"""Parse a YOLO row, which is a box, a box with keypoints after it, or a polygon."""

from array import array
from collections.abc import Sequence

import numpy as np

from lit_collate.io.formats.boxes import (
    Corners,
    around,
    extent,
    obey_box_format,
)
from lit_collate.io.formats.figures import rectangle
from lit_collate.io.formats.readings import Reading, choose_reading, labelled_size
from lit_collate.io.index.builder import MAX_CLASSES, IndexBuilder
from lit_collate.io.index.shapes import SHAPE_BITS, Shapes, four_corners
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
    """Adds rows to the builder. A row that may be either is a polygon until `finish` decides."""

    def __init__(
        self, builder: IndexBuilder, keypoint_values: int | None, values_per_keypoint: int
    ) -> None:
        self._values_per_keypoint = values_per_keypoint
        asked = builder.options.box_format
        self.builder, self.are_polygons = builder, asked == "xyxyn"
        self.are_boxes = keypoint_values is not None or asked == "cxcywhn"
        self._keypoint_values = None if asked == "cxcywhn" else keypoint_values
        self._lengths: set[int] = set()
        """The lengths of the long rows."""
        self._long_rows = self._against_box = self._against_polygon = 0
        self._as_boxes = array("d")
        """For each row that may be either, its place in the builder and its first four values."""
        self._example: tuple[str, list[float]] | None = None
        self._extras = array("d")
        """For each row with a single value after its box: that value, its image, line and box."""

    def add(self, image: int, name: str, values: list[float], line: int) -> None:
        if self._keypoint_values and _is_no_pose(values, self._keypoint_values):
            raise self._wrong_pose_length(values)
        is_long = len(values) >= 6 and not self.are_boxes
        is_box = not is_long or (not self.are_polygons and _is_only_a_box(values))
        if not is_box and len(values) % 2:
            raise UNREADABLE_ANNOTATION.exception(
                "is neither a box nor a polygon. If it starts with a box, pass "
                'box_format="cxcywhn".'
            )
        if max(values[:4] if is_box else values) > _FAR_OUTSIDE:
            raise _not_normalised()
        corners = around(*values[:4]) if is_box else extent(values[0::2], values[1::2])
        shapes = (
            None if len(values) < 6 else self._pose(values) if is_box else self._outline(values)
        )
        row = self.builder.add_box(image, name, corners, line, shapes=shapes)
        if len(values) == 5 and not self.are_boxes:
            self._extras.extend((values[4], image, line, *corners))
        if is_long:
            self._lengths.add(len(values))
        if is_long and self._may_be_boxes():
            fits_box, fits_polygon = (True, False) if is_box else _fitting_readings(values)
            self._long_rows += 1
            self._against_box += not fits_box
            self._against_polygon += not fits_polygon
            if not is_box:
                self._example = self._example or (self.builder.where(image, line), values)
                self._as_boxes.extend((row, *values[:4]))

    def _pose(self, values: list[float]) -> Shapes | None:
        """Read the keypoints after a box. Without ``kpt_shape``, only their flags show them."""
        count = self._keypoint_values or 3 * len(_visibilities(values))
        if not count or not self.builder.options.keypoints:
            return Shapes(keypoints=()) if count else None
        if not 0 <= len(values) - 4 - count <= 2:  # a score and a track id may follow
            raise self._wrong_pose_length(values)
        points = np.reshape(values[4 : 4 + count], (-1, self._values_per_keypoint))
        if points[:, :2].max() > _FAR_OUTSIDE:
            raise _not_normalised()
        if self._values_per_keypoint == 2:
            is_labelled = (points >= 0).all(axis=1) & points.any(axis=1)
            points = np.column_stack([points, 2 * is_labelled])
        return Shapes(keypoints=points)

    def _outline(self, values: list[float]) -> Shapes:
        options = self.builder.options
        if not options.rotated:
            is_rotated = not options.masks and _is_parallelogram(values)
            return Shapes(corners=values) if is_rotated else Shapes([values])
        if (corners := four_corners([values])) is None:
            raise UNREADABLE_ANNOTATION.exception(
                f"has {len(values) // 2} points, and a rotated box has 4. For polygons, pass "
                "masks=True in place of rotated=True."
            )
        return Shapes([values] if options.masks else (), corners=corners)

    def _wrong_pose_length(self, values: list[float]) -> Exception:
        return UNREADABLE_ANNOTATION.exception(
            f"has {len(values) - 4} values after its first four, where kpt_shape asks for "
            f"{self._keypoint_values}. Correct kpt_shape, or remove it for polygons."
        )

    def _may_be_boxes(self) -> bool:
        """Whether the long rows so far leave that open. Those of several lengths must all fit."""
        return not self.are_polygons and (len(self._lengths) == 1 or not self._against_box)

    def finish(self) -> None:
        """Decide what the long rows are."""
        self._refuse_angles()
        if not self._lengths:
            obey_box_format(self.builder, "YOLO", "cxcywhn")
        elif self.builder.options.box_format not in (None, "xyxyn"):
            self.builder.note_unused_box_format("long YOLO rows are xyxyn or cxcywhn")
        if not self._may_be_boxes() or self._example is None:
            return
        where, values = self._example
        polygon, box = extent(values[0::2], values[1::2]), around(*values[:4])
        # A set mostly has one number of keypoints, so several lengths speak against boxes.
        against_box = self._against_box if len(self._lengths) == 1 else self._long_rows // 2
        readings = [
            Reading('box_format="xyxyn", for a polygon,', self._against_polygon, polygon),
            Reading('box_format="cxcywhn", for a box with more after it,', against_box, box),
        ]
        wants_polygons = self.builder.options.masks or self.builder.options.rotated
        if choose_reading(where, readings, self._long_rows, wants_polygons) == 1:
            for start in range(0, len(self._as_boxes), 5):
                row, *numbers = self._as_boxes[start : start + 5]
                self.builder.set_corners(int(row), around(*numbers))
                self.builder.set_shapes(int(row), Shapes())
            self.builder.shapes.found &= SHAPE_BITS["keypoints"]

    def _refuse_angles(self) -> None:
        """Refuse a value after the box that may be an angle, and is no score or track id."""
        table = np.frombuffer(self._extras).reshape(-1, 7)
        values = table[:, 0]
        others = table[(values < 0) | (values > 1)]
        if not len(others) or _are_track_ids(values, table[:, 1]):
            return
        value, image, line, *box = others[0].tolist()
        sides = np.tile(labelled_size(self.builder, self.builder.records[int(image)].path)[::-1], 2)
        rotated = (rectangle(box * sides, value).box / sides).tolist()
        as_angle = f"an angle of {value:g} degrees, for which the file must have four corners,"
        readings = [
            Reading('box_format="cxcywhn", if only the box counts,', 0, box),
            Reading(as_angle, int((abs(values) > 360).sum()), rotated),
        ]
        choose_reading(self.builder.where(int(image), line), readings, len(table))


def _not_normalised() -> Exception:
    return UNREADABLE_ANNOTATION.exception(
        "is not in 0..1. Divide the coordinates by the image's width and height."
    )


def _are_track_ids(values: np.ndarray, images: np.ndarray) -> bool:
    """Whether values count up from 1 with few gaps, and no image has one of them twice."""
    ids = np.unique(values)
    is_count = ids[0] >= 1 and ids[-1] <= 10 + 2 * len(ids) and not (ids % 1).any()
    return is_count and len(set(zip(values, images))) == len(values)


def _visibilities(values: Sequence[float]) -> Sequence[float]:
    """Give the flags of Ultralytics' pose row: a box, then x, y and a flag for each point."""
    flags = values[6::3]
    return flags if (len(values) - 4) % 3 == 0 and set(flags) <= {0, 1, 2} else ()


def _is_tracked(values: Sequence[float]) -> bool:
    """Whether a row may be a tracker's: a box, a score and an id."""
    return len(values) == 6 and 0 <= values[4] <= 1 <= values[5] and values[5] % 1 == 0


def _is_only_a_box(values: Sequence[float]) -> bool:
    """Whether a long row has flags or a track id that no polygon can have."""
    if flags := _visibilities(values):
        return 2 in flags or len(values) % 2 == 1
    return _is_tracked(values) and values[5] > 1


def _is_no_pose(values: Sequence[float], keypoint_values: int) -> bool:
    """Whether a long row has another length than ``kpt_shape`` says, and only fits a polygon."""
    if len(values) < 6 or len(values) % 2 or len(values) - keypoint_values in (4, 5):
        return False
    is_tracked = _is_tracked([*values[:4], *values[4 + keypoint_values :]])
    return not (is_tracked or _is_only_a_box(values) or _fitting_readings(values)[0])


def _fitting_readings(values: Sequence[float]) -> tuple[bool, bool]:
    """Tell whether a long row fits a box with more after it, and whether it fits a polygon.

    Keypoints lie in their box, while its width and height, read as a point, mostly do not.
    """
    x, y, width, height = values[:4]
    is_in_image = _holds((-0.05, -0.05, 1.05, 1.05), around(x, y, width, height))
    if not is_in_image or min(width, height) <= 0 or _is_parallelogram(values):
        return False, True
    room, flags = (
        around(x, y, width * (1 + 2 * _MARGIN), height * (1 + 2 * _MARGIN)),
        _visibilities(values),
    )

    def has_points_in_box(step: int) -> bool:
        points = zip(values[4::step], values[5::step])
        return all(_holds(room, point) for point in points if max(point) > 0)  # 0, 0 is hidden

    if not (has_points_in_box(2) or (flags and has_points_in_box(3))):
        return _is_tracked(values), True
    size_is_a_point = _holds(around(x, y, 1.3 * width, 1.3 * height), (width, height))
    return True, len(values) == 6 or (size_is_a_point and len(flags) <= 3)


def _holds(box: Corners, values: Sequence[float]) -> bool:
    return all(box[0] <= x <= box[2] for x in values[0::2]) and all(
        box[1] <= y <= box[3] for y in values[1::2]
    )


def _is_parallelogram(values: Sequence[float]) -> bool:
    """Whether the values are four corners of a parallelogram, as those of a rotated box are."""
    return len(values) == 8 and all(
        abs(values[i] + values[i + 4] - values[i + 2] - values[i + 6]) < 0.004 for i in (0, 1)
    )
