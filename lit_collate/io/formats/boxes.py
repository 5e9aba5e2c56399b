"""Turn the numbers of a file into upright boxes, and infer a box format that it does not state."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from lit_collate.io.formats.readings import (
    MAX_MISTAKES,
    Reading,
    choose_reading,
    labelled_size,
    reading_of,
)
from lit_collate.io.index.builder import AREA, CORNERS, IMAGE, MAX_BOXES, IndexBuilder
from lit_collate.io.index.shapes import Shapes
from lit_collate.io.text import UNREADABLE_ANNOTATION
from lit_collate.problems import INVALID_ARGUMENT, DatasetError

Corners = tuple[float, float, float, float]


def extent(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    return min(xs), min(ys), max(xs), max(ys)


def around(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def check_box_count(boxes: Sequence[object]) -> None:
    if len(boxes) > MAX_BOXES:
        raise UNREADABLE_ANNOTATION.exception(f"over the limit of {MAX_BOXES:,} boxes in one image")


def origin_of_normalised_boxes() -> Exception:
    message = "origin=1 is for boxes in pixels, and these are in 0..1. Leave it out."
    return INVALID_ARGUMENT.exception(message, kind=DatasetError)


def corners_of(values: np.ndarray, layout: str, origin: int | None = None) -> np.ndarray:
    """Convert rows of four numbers. With ``origin=1``, a minimum of 0 stays at the border."""
    low, rest = values[:, :2], values[:, 2:]
    if layout == "cxcywh":
        low = low - rest / 2
    if origin:
        low = low - low.clip(0, 1)
    return np.hstack([low, rest if layout == "xyxy" else low + rest])


def obey_box_format(builder: IndexBuilder, name: str, stated: str) -> None:
    """Read the boxes again as ``box_format=`` says, if they fit that and not the format's own."""
    asked = builder.options.box_format
    if asked is None or asked == stated or not len(rows := builder.box_rows()):
        return
    if (is_normalised := stated.endswith("n")) != asked.endswith("n"):
        unit = "0..1, as formats that end in n are" if is_normalised else "pixels"
        builder.note_unused_box_format(f"{name}'s boxes are in {unit}")
        return
    corners = rows[:, CORNERS]
    sides = corners[:, 2:] - corners[:, :2]
    points = corners[:, :2] + (sides / 2 if stated.startswith("c") else 0)
    other = corners_of(np.hstack([points, sides]), asked.removesuffix("n"))
    sizes = np.ones((len(rows), 2)) if is_normalised else _image_sizes(builder, rows[:, IMAGE])
    if 10 * reading_of(asked, other, sizes).misfits >= reading_of(stated, corners, sizes).misfits:
        builder.note_unused_box_format(
            f"{name} has {stated}, and the boxes do not speak against it"
        )
        return
    is_box_area = np.isclose(rows[:, AREA], sides.prod(axis=1))
    rows[is_box_area, AREA] = (other[:, 2:] - other[:, :2]).prod(axis=1)[is_box_area]
    rows[:, CORNERS] = other


class BoxReader:
    """One file's boxes, whose format `settle_boxes` finds once all files have been read.

    Args:
        layouts: the box formats that the file may have, with the usual one first. A third is
            only tried for boxes in 0..1.
        is_stated: whether its header rules out all others, even as ``box_format=``.
        is_usual_if_normalised: whether the first is the convention for boxes in 0..1 too.
    """

    def __init__(
        self,
        builder: IndexBuilder,
        path: str,
        layouts: tuple[str, ...],
        is_stated: bool = False,
        is_usual_if_normalised: bool = False,
    ) -> None:
        self.builder, self.path, self.layouts = builder, path, layouts
        self.is_stated, self.is_usual_if_normalised = is_stated, is_usual_if_normalised
        self._rows = array("d")

    def add(
        self,
        image: int,
        name: str,
        values: Sequence[float],
        line: int,
        flags: Sequence[bool] = (False, False, False),
        shapes: Shapes | None = None,
    ) -> None:
        row = self.builder.add_box(image, name, values, line, flags, shapes)
        self._rows.extend((row, image, *values))

    @property
    def table(self) -> np.ndarray:
        """For each box: its row in the builder, its image, and its four numbers."""
        return np.frombuffer(self._rows).reshape(-1, 6)


def settle_boxes(
    builder: IndexBuilder, files: Sequence[BoxReader], uses_origin: bool = True
) -> None:
    """Turn the files' numbers into corners. Files with the same layouts are decided together."""
    origin, groups = builder.options.origin if uses_origin else None, defaultdict(list)
    for file in (file for file in files if len(file.table)):
        asked = builder.options.box_format
        if asked and file.is_stated and asked.removesuffix("n") not in file.layouts:
            builder.note_unused_box_format(f"{file.path} states {file.layouts[0]}")
            asked = None
        layouts = (asked.removesuffix("n"),) if asked else file.layouts
        groups[layouts, _is_normalised(file, layouts[0], asked)].append(file)
    for (layouts, is_normalised), group in groups.items():
        if is_normalised and origin:
            raise origin_of_normalised_boxes()
        table = np.concatenate([file.table for file in group])
        for image in np.unique(table[:, 1]).astype(int).tolist():
            builder.records[image].normalised = is_normalised
        layout = _choose_layout(group[0], table, is_normalised) if layouts[1:] else layouts[0]
        if layout != "xyxy" or origin:
            for row, corners in zip(table[:, 0], corners_of(table[:, 2:], layout, origin)):
                builder.set_corners(int(row), corners.tolist())


def _is_normalised(file: BoxReader, layout: str, asked: str | None) -> bool:
    """Choose between pixels, which large numbers speak for, and 0..1, which fractions do."""
    values = file.table[:, 2:]
    is_large = values.max(axis=1) >= 2
    against_unit = int(is_large.sum())
    against_pixels = int((~is_large & (values % 1).any(axis=1)).sum())
    if asked:
        is_asked = asked.endswith("n")
        if (against_unit if is_asked else against_pixels) > len(values) / 2:
            unit, other = ("pixels", layout) if is_asked else ("0..1", f"{layout}n")
            raise INVALID_ARGUMENT.exception(
                f"box_format={asked!r} cannot apply, since the boxes of {file.path} are in {unit}, "
                f"such as {values[0].tolist()}. Pass box_format={other!r}.",
                kind=DatasetError,
            )
        return is_asked
    if not against_unit:
        return bool(values.max() > 0)
    first = corners_of(values[:1], layout)[0]
    height, width = _image_sizes(file.builder, file.table[:1, 1])[0]
    readings = [
        Reading(f'box_format="{layout}"', against_pixels, first.tolist()),
        Reading(
            f'box_format="{layout}n"', against_unit, (first * np.tile([width, height], 2)).tolist()
        ),
    ]
    return choose_reading(file.path, readings, len(values), against_pixels <= MAX_MISTAKES) == 1


def _choose_layout(first: BoxReader, table: np.ndarray, is_normalised: bool) -> str:
    """Choose among the layouts of ``first``, for the boxes of all files that are like it."""
    if is_normalised:
        layouts, suffix, sizes = first.layouts, "n", np.ones((len(table), 2))
    else:
        layouts, suffix, sizes = first.layouts[:2], "", _image_sizes(first.builder, table[:, 1])
    readings = [
        reading_of(f'box_format="{layout}{suffix}"', corners_of(table[:, 2:], layout), sizes)
        for layout in layouts
    ]
    # Most valid boxes fit as centres too, so a few that are cut off by the border prove nothing.
    has_few_misfits = readings[0].misfits <= min(MAX_MISTAKES, len(table) // 2)
    if not is_normalised and layouts[1] == "cxcywh" and has_few_misfits:
        return layouts[0]
    has_convention = first.is_usual_if_normalised or not is_normalised
    return layouts[choose_reading(first.path, readings, len(table), has_convention)]


def _image_sizes(builder: IndexBuilder, images: np.ndarray) -> np.ndarray:
    distinct, positions = np.unique(images.astype(int), return_inverse=True)
    records = (builder.records[image] for image in distinct)
    return np.array([labelled_size(builder, one.path, one.declared) for one in records])[positions]
