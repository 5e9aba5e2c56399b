"""Box formats, the rules for a valid box, and the likely cause when boxes break them."""

from enum import IntEnum
from typing import TypeVar

import numpy as np
from torch import Tensor

from lit_collate.core.geometry import Size

BOX_FORMATS = ("xyxy", "xywh", "cxcywh", "xyxyn", "xywhn", "cxcywhn")
ROUNDING = 0.01
"""Pixels by which a box may pass the border and be trimmed without being counted."""

Array = TypeVar("Array", np.ndarray, Tensor)


class Verdict(IntEnum):
    """What is wrong with a box, mildest first."""

    FINE = 0
    POKES_OUT = 1
    EMPTY = 2
    OUTSIDE = 3
    INVERTED = 4
    NOT_FINITE = 5


CODES = {
    Verdict.NOT_FINITE: "box-not-finite",
    Verdict.INVERTED: "box-inverted",
    Verdict.OUTSIDE: "box-outside",
    Verdict.EMPTY: "box-empty",
    Verdict.POKES_OUT: "box-clipped",
}


def to_xyxy(boxes: Array, box_format: str, size: Size) -> Array:
    """Convert float ``(N, 4)`` boxes to corners in pixels. The input is left alone."""
    if box_format == "xyxy":
        return boxes
    corners = boxes * 1
    if box_format.startswith("cxcywh"):
        corners[:, :2] -= boxes[:, 2:] / 2
    if "wh" in box_format:
        corners[:, 2:] += corners[:, :2]
    if box_format.endswith("n"):
        corners[:, 0::2] *= size[1]
        corners[:, 1::2] *= size[0]
    return corners


def all_fine(boxes: np.ndarray, size: Size) -> bool:
    """The quick test that nearly every sample passes; plain Python wins for a few boxes."""
    height, width = size
    for x1, y1, x2, y2 in boxes.tolist():
        if not (0 <= x1 < x2 <= width and 0 <= y1 < y2 <= height):
            return False
    return True


def judge(boxes: np.ndarray, size: Size | np.ndarray, slack: float = ROUNDING) -> np.ndarray:
    """One `Verdict` a box. ``size`` is that of the image, or ``(N, 2)`` with one row a box."""
    height, width = np.asarray(size).T
    x1, y1, x2, y2 = boxes.T
    verdicts = np.zeros(len(boxes), np.int8)
    pokes = (x1 < -slack) | (y1 < -slack) | (x2 > width + slack) | (y2 > height + slack)
    verdicts[pokes] = Verdict.POKES_OUT
    verdicts[(x2 <= 0) | (y2 <= 0) | (x1 >= width) | (y1 >= height)] = Verdict.OUTSIDE
    verdicts[(x2 == x1) | (y2 == y1)] = Verdict.EMPTY
    verdicts[(x2 < x1) | (y2 < y1)] = Verdict.INVERTED
    verdicts[~np.isfinite(boxes).all(axis=1)] = Verdict.NOT_FINITE
    return verdicts


def clip(boxes: np.ndarray, size: Size | np.ndarray) -> np.ndarray:
    """Cut boxes back to the image."""
    return np.clip(boxes, 0, np.tile(np.asarray(size, boxes.dtype)[..., ::-1], 2))


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def look_normalised(boxes: np.ndarray, size: Size) -> bool:
    """Whether all boxes lie within the first pixel of an image far larger than that."""
    return len(boxes) > 0 and min(size) > 4 and bool(0 < np.abs(boxes).max() <= 1 + ROUNDING)


def describe(verdict: Verdict, boxes: np.ndarray, at_fault: np.ndarray, size: Size) -> str:
    """Finish a sentence that starts with a sample's name, and go on to the cause and the fix."""
    found = {
        Verdict.NOT_FINITE: "with NaN or infinite coordinates",
        Verdict.INVERTED: "with x2 < x1" if (boxes[:, 2] < boxes[:, 0]).any() else "with y2 < y1",
        Verdict.EMPTY: "of zero width or height",
    }.get(verdict, f"outside its image ({size[1]} wide, {size[0]} high)")
    first = int(at_fault.argmax())
    example = [round(value, 3) for value in boxes[first].astype(float).tolist()]
    return (
        f"has {at_fault.sum()} of {len(boxes)} boxes {found}, e.g. box {first}: {example}.\n"
        f"{likely_cause(verdict, boxes, size)}"
    )


_READINGS = {"xywh": "x, y, width, height", "cxcywh": "centre x, centre y, width, height"}


def likely_cause(verdict: Verdict, boxes: np.ndarray, size: Size) -> str:
    """Try the usual misreadings, and name those under which every box fits the image."""
    if verdict == Verdict.NOT_FINITE:
        return "Look for a blank cell in the annotations, or a division by zero in a transform."
    if verdict == Verdict.EMPTY:
        return "A stray click or a crop leaves such boxes. Remove them; detection_collate does."
    boxes = boxes[np.isfinite(boxes).all(axis=1)].astype(np.float64)
    unit = "n" if look_normalised(boxes, size) else ""

    def fits(candidate: np.ndarray, box_format: str = "xyxy") -> bool:
        return not judge(to_xyxy(candidate, box_format + unit, size), size, slack=1).any()

    if verdict == Verdict.INVERTED or unit:
        if formats := [name for name in ("xyxy", *_READINGS) if fits(boxes, name)]:
            readings = " or as ".join(_READINGS.get(name, "corners") for name in formats)
            options = " or ".join(f'box_format="{name}{unit}"' for name in formats)
            scale = ", normalised to 0..1" if unit else ""
            return f"They fit the image when read as {readings}{scale}. Pass {options}."
        if unit:
            return 'They look normalised to 0..1. Pass box_format="xyxyn", "xywhn" or "cxcywhn".'
        if fits(boxes[:, [0, 2, 1, 3]]):
            return "They fit when read as x1, x2, y1, y2. Reorder them: boxes[:, [0, 2, 1, 3]]."
        return (
            "The corners are in the wrong order, as after a flip that only mirrored the numbers. "
            "Give x1, y1, x2, y2 with the smaller values first."
        )
    resized = (
        "the image was resized or cropped without its boxes: use SquareResize, or wrap them as "
        "tv_tensors.BoundingBoxes so that v2 transforms move them."
    )
    if fits(boxes[:, [1, 0, 3, 2]]):
        return (
            "They fit with the axes swapped (y1, x1, y2, x2): reorder them with "
            f"boxes[:, [1, 0, 3, 2]], or check the EXIF rotation. Otherwise {resized}"
        )
    return f"Most likely {resized}"
