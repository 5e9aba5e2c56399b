"""Correct or drop a dataset's few invalid boxes, and refuse a split whose boxes are misread."""

from dataclasses import replace

import numpy as np

from lit_collate.io.formats.readings import Reading, choose_reading, reading_of
from lit_collate.io.index.builder import (
    AREA,
    CORNERS,
    CROWD,
    IMAGE,
    KINDS,
    LINE,
    IndexBuilder,
    select_rows,
)
from lit_collate.io.index.findings import CROWDS, BoxExample, Finding
from lit_collate.io.index.shapes import SHAPE_BITS
from lit_collate.structures.box_problems import (
    BOX_CLIPPED,
    BOX_EMPTY,
    BOX_INVERTED,
    BOX_NOT_FINITE,
    BOX_OUTSIDE,
)
from lit_collate.structures.boxes import BoxStatus, classify_boxes, clip_boxes

_REDRAW = "Redraw or remove them."
_SWAPPED = Finding(
    BOX_INVERTED, "Boxes whose corners were swapped", "Nothing, if they were drawn so.", shown=0
)
_FINDINGS = {
    BoxStatus.NOT_FINITE: Finding(BOX_NOT_FINITE, "Boxes dropped as not finite", _REDRAW, "error"),
    BoxStatus.OUTSIDE: Finding(
        BOX_OUTSIDE, "Boxes dropped as outside their image", _REDRAW, "error"
    ),
    BoxStatus.EMPTY: Finding(BOX_EMPTY, "Boxes dropped for zero width or height", _REDRAW, shown=0),
    BoxStatus.EXCEEDS_IMAGE: Finding(
        BOX_CLIPPED, "Boxes clipped to their image", "Check them if there are many.", shown=0
    ),
}
_SEVERAL, _MANY = 3, 10


def apply_box_rules(builder: IndexBuilder, rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Order each box's corners, clip it, and drop it if nothing is left. Each change is counted."""
    images, boxes = rows[:, IMAGE].astype(np.intp), rows[:, CORNERS]
    frames = sizes.T.take(images, axis=1).T
    normalised = np.array([record.normalised for record in builder.records], bool)[images]
    boxes[normalised] *= np.tile(frames[normalised, ::-1], 2)
    statuses = classify_boxes(boxes, frames)
    if statuses.any():
        splits = [np.isin(images, members) for members in builder.splits.values()]
        in_no_split = ~np.any([*splits, np.zeros(len(rows), bool)], axis=0)
        for split in (*splits, in_no_split):
            _refuse_if_misread(builder, rows[split], frames[split])

    inverted = statuses == BoxStatus.INVERTED
    _note(builder, _SWAPPED, rows[inverted])
    boxes[inverted] = np.sort(boxes[inverted].reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    rows[inverted, AREA] = abs(rows[inverted, AREA])
    statuses[inverted] = classify_boxes(boxes[inverted], frames[inverted])

    clipped = clip_boxes(boxes, frames).astype(np.float32)
    has_vanished = classify_boxes(clipped, frames) != BoxStatus.VALID
    statuses[has_vanished & (statuses < BoxStatus.EMPTY)] = BoxStatus.EMPTY
    for status, finding in _FINDINGS.items():
        shown = 0 if builder.drops_invalid_boxes else finding.shown
        _note(builder, replace(finding, shown=shown), rows[statuses == status])
    rows[:, CORNERS] = clipped
    rows = select_rows(rows, statuses <= BoxStatus.EXCEEDS_IMAGE)
    _note(builder, CROWDS, rows[rows[:, CROWD] != 0])
    return rows


def _refuse_if_misread(builder: IndexBuilder, rows: np.ndarray, frames: np.ndarray) -> None:
    """Mark a split's images as unusable if its numbers mean something else than the file states.

    That is so if most boxes are invalid, or if over a tenth are wrong and another reading fits.
    A box that is only the extent of an outline has no format, so it does not count for that.
    """
    boxes = rows[:, CORNERS]
    is_invalid = classify_boxes(boxes, frames) > BoxStatus.EMPTY
    overshoot = abs(boxes - clip_boxes(boxes, frames)) / np.tile(frames[:, ::-1], 2)
    is_wrong = is_invalid | (overshoot > 0.1).any(axis=1)
    if not _are_several(is_wrong):
        return
    count, first = int(is_wrong.sum()), int(is_wrong.argmax())
    stated = Reading("the stated format", count, boxes[first])
    others = _mistaken_readings(np.roll(boxes, -first, 0), np.roll(frames, -first, 0), count)
    other = min(others, key=lambda reading: reading.misfits)
    if (
        builder.options.box_format is None
        and _are_several(is_wrong & _have_format(builder, rows))
        and choose_reading("", [stated, other], len(rows), True)
    ):
        advice = (
            f"They fit if {other.choice}, which gives {np.round(other.example, 2).tolist()}. "
            "Correct the file, or name the format that it has with box_format=."
        )
    elif count >= _MANY and is_invalid.mean() > 0.5:
        advice = (
            "Check the order and the meaning of the coordinates, which box_format= sets, "
            "and whether the images were resized after they were labelled."
        )
    else:
        return
    message = (
        f"{_describe(builder, rows[first])} is one of {count:,} boxes, out of "
        f"{len(rows):,}, that are inverted or outside their image. {advice}"
    )
    for image in np.unique(rows[:, IMAGE]).astype(int).tolist():
        builder.add_fault(image, message)


def _are_several(marks: np.ndarray) -> bool:
    return bool(marks.sum() >= _SEVERAL and marks.sum() > len(marks) / 10)


def _have_format(builder: IndexBuilder, rows: np.ndarray) -> np.ndarray:
    """Tell which boxes the file gives as four numbers."""
    outlines = rows[:, KINDS].astype(np.uint8) & (SHAPE_BITS["masks"] | SHAPE_BITS["corners"])
    return (outlines == 0) | builder.states_every_box


def _mistaken_readings(boxes: np.ndarray, frames: np.ndarray, wrong: int) -> list[Reading]:
    """List what the numbers mean if the file was written in another box format than it states."""
    first, last = boxes[:, :2], boxes[:, 2:]
    size, centre = last - first, (first + last) / 2
    corners = {
        "the last two numbers are a size": np.hstack([first, first + last]),
        "the last two numbers are a corner": np.hstack([first, size]),
        "the numbers are two corners": np.hstack([centre, size]),
        "the numbers are x1, x2, y1, y2": boxes[:, [0, 2, 1, 3]],
    }
    if wrong >= _MANY:  # a few boxes at one border fit these by chance
        corners["the first two numbers are a corner"] = boxes + np.tile(size / 2, 2)
        corners["the first two numbers are a centre"] = boxes - np.tile(size / 2, 2)
    return [reading_of(name, values, frames) for name, values in corners.items()]


def _describe(builder: IndexBuilder, row: np.ndarray) -> str:
    return BoxExample.of(builder.where(int(row[IMAGE]), row[LINE]), row[CORNERS])


def _note(builder: IndexBuilder, finding: Finding, rows: np.ndarray) -> None:
    examples = (_describe(builder, row) for row in rows)
    builder.findings.add_many(finding, rows[:, IMAGE].astype(np.int64).tolist(), examples)
