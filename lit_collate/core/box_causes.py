"""The likely cause when boxes break the rules: try the usual misreadings, and see which fit."""

import numpy as np

from lit_collate.core.boxes import (
    STATUS_CODES,
    BoxStatus,
    classify_boxes,
    look_normalised,
    to_xyxy,
)
from lit_collate.core.errors import SampleRef
from lit_collate.core.geometry import Size
from lit_collate.core.problems import Problem, make_problem

_READINGS = {
    "xyxy": "corners",
    "xywh": "x, y, width, height",
    "cxcywh": "centre x, centre y, width, height",
}


def box_problem(
    status: BoxStatus, boxes: np.ndarray, at_fault: np.ndarray, size: Size, sample: SampleRef
) -> Problem:
    """The problem of a sample in which the boxes marked ``at_fault`` have ``status``."""
    row = int(at_fault.argmax())
    cause, facts = _likely_cause(status, boxes, size)
    return make_problem(
        STATUS_CODES[status],
        cause,
        sample,
        count=at_fault.sum(),
        total=len(boxes),
        row=row,
        box=_rounded(boxes[row]),
        inequality="x2 < x1" if (boxes[:, 2] < boxes[:, 0]).any() else "y2 < y1",
        height=size[0],
        width=size[1],
        **facts,
    )


def normalised_problem(boxes: np.ndarray, size: Size, sample: SampleRef) -> Problem:
    """The problem of a sample whose boxes `look_normalised`."""
    cause, facts = _likely_cause(BoxStatus.OUTSIDE, boxes, size)
    box = _rounded(boxes[0])
    return make_problem(
        "box-normalised", cause, sample, box=box, height=size[0], width=size[1], **facts
    )


def _likely_cause(status: BoxStatus, boxes: np.ndarray, size: Size) -> tuple[str, dict[str, str]]:
    """A cause in the table of problems, and the facts that its fix needs."""
    if status in (BoxStatus.NOT_FINITE, BoxStatus.EMPTY):
        return "any", {}
    boxes = boxes[np.isfinite(boxes).all(axis=1)].astype(np.float64)
    normalised = look_normalised(boxes, size)
    if status == BoxStatus.OUTSIDE and not normalised:
        swapped = boxes[:, [1, 0, 3, 2]]
        return ("axes swapped" if _fit(swapped, "xyxy", size) else "resized alone"), {}

    suffix = "n" if normalised else ""
    formats = [name for name in _READINGS if _fit(boxes, name + suffix, size)]
    if formats:
        readings = " or as ".join(_READINGS[name] for name in formats)
        if normalised:
            readings += ", normalised to 0..1"
        options = " or ".join(f'box_format="{name}{suffix}"' for name in formats)
        return "other format", {"readings": readings, "options": options}
    if normalised:
        return "some unit format", {}
    reordered = boxes[:, [0, 2, 1, 3]]
    return ("column order" if _fit(reordered, "xyxy", size) else "corner order"), {}


def _fit(boxes: np.ndarray, box_format: str, size: Size) -> bool:
    return not classify_boxes(to_xyxy(boxes, box_format, size), size, slack=1).any()


def _rounded(box: np.ndarray) -> list[float]:
    return [round(value, 3) for value in box.astype(float).tolist()]
