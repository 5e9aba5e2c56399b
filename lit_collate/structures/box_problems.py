"""The likely cause when boxes break the rules: try the usual misreadings, and see which fit."""

from collections.abc import Collection

import numpy as np

from lit_collate.problems.codes import Code, Problem, make_problem
from lit_collate.problems.errors import BatchError
from lit_collate.problems.messages import SampleRef
from lit_collate.structures.boxes import (
    STATUS_CODES,
    BoxStatus,
    classify_boxes,
    clip_boxes,
    from_xyxy,
    look_normalised,
    to_xyxy,
)
from lit_collate.structures.geometry import Size
from lit_collate.structures.types import BOX_FORMATS

BOX_NOT_FINITE = Code(
    "box-not-finite",
    "error",
    meaning="A coordinate is NaN or infinite.",
    fix="TODO",
)
BOX_INVERTED = Code(
    "box-inverted",
    "error or warning",
    meaning="A box has `x2 < x1` or `y2 < y1`.",
    fix="TODO",
)
BOX_OUTSIDE = Code(
    "box-outside",
    "error",
    meaning="A box is outside its image: wholly for the collate and the readers, which clip the "
    "others, and by more than one pixel for the validators.",
    fix="TODO",
)
BOX_EMPTY = Code(
    "box-empty",
    "error or warning",
    meaning="A box has zero width or height.",
    fix="TODO",
)
BOX_CLIPPED = Code(
    "box-clipped",
    "warning",
    meaning="A box pokes out of its image.",
    fix="TODO",
)
BOX_NORMALISED = Code(
    "box-normalised",
    "error or warning",
    meaning="All of an image's boxes lie within its first pixel.",
    fix="TODO",
)

FORMAT_CAUSES = ("other format", "some unit format")
_FAR = 0.5
"""The share of the image's side by which a box must pass the border to be far outside."""
_READINGS = {
    "xyxy": "corners",
    "xywh": "x, y, width, height",
    "cxcywh": "centre x, centre y, width, height",
}


def box_problem(
    status: BoxStatus,
    boxes: np.ndarray,
    at_fault: np.ndarray,
    size: Size,
    sample: SampleRef,
    read_as: str = "xyxy",
    formats: Collection[str] = BOX_FORMATS,
) -> Problem:
    """The problem of a sample in which the boxes marked ``at_fault`` have ``status``. Its message
    suggests no other ``formats`` than these."""
    row = int(at_fault.argmax())
    cause, facts = _likely_cause(status, boxes, size, formats)
    was_converted = status == BoxStatus.OUTSIDE and read_as != "xyxy"
    if was_converted and (other := _other_formats(boxes, size, read_as, formats)):
        cause, facts = "other format", other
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


def box_error(
    status: BoxStatus,
    boxes: np.ndarray,
    at_fault: np.ndarray,
    size: Size,
    sample: SampleRef,
    read_as: str,
) -> BatchError:
    """`box_problem` as the error of a loader, which can also drop such boxes."""
    problem = box_problem(status, boxes, at_fault, size, sample, read_as)
    option = 'If only a few annotations are at fault, on_bad_box="drop" leaves them out.'
    return BatchError(f"{problem}\n{option}", code=problem.code, sample=sample)


def overshoot_problem(
    boxes: np.ndarray, exceeds_image: np.ndarray, size: Size, sample: SampleRef, read_as: str
) -> Problem | None:
    """A warning if a box reaches so far past the border that no labelling tool drew it."""
    height, width = size
    overshoot = np.abs(boxes - clip_boxes(boxes, size)) / [width, height, width, height]
    is_far = exceeds_image & (overshoot > _FAR).any(axis=1)
    if not is_far.any():
        return None
    facts = _other_formats(boxes, size, read_as, BOX_FORMATS)
    cause = "far, other format" if facts else "far"
    box = _rounded(boxes[is_far][0])
    return make_problem(
        "box-clipped", cause, sample, box=box, height=height, width=width, read_as=read_as, **facts
    )


def normalised_problem(
    boxes: np.ndarray, size: Size, sample: SampleRef, formats: Collection[str]
) -> Problem:
    """The problem of a sample whose boxes `look_normalised`."""
    cause, facts = _likely_cause(BoxStatus.OUTSIDE, boxes, size, formats)
    box = _rounded(boxes[0])
    return make_problem(
        "box-normalised", cause, sample, box=box, height=size[0], width=size[1], **facts
    )


def _likely_cause(
    status: BoxStatus, boxes: np.ndarray, size: Size, formats: Collection[str]
) -> tuple[str, dict[str, str]]:
    """A cause in the table of problems, and the facts that its fix needs."""
    if status in (BoxStatus.NOT_FINITE, BoxStatus.EMPTY):
        return "any", {}
    boxes = boxes[np.isfinite(boxes).all(axis=1)].astype(np.float64)
    normalised = look_normalised(boxes, size)
    if status == BoxStatus.OUTSIDE and not normalised:
        swapped = boxes[:, [1, 0, 3, 2]]
        return ("axes swapped" if fits_image(swapped, "xyxy", size) else "resized alone"), {}

    if facts := _fitting_formats(boxes, size, formats):
        return "other format", facts
    if normalised:
        return "some unit format", {}
    reordered = boxes[:, [0, 2, 1, 3]]
    return ("column order" if fits_image(reordered, "xyxy", size) else "corner order"), {}


def _other_formats(
    corners: np.ndarray, size: Size, read_as: str, among: Collection[str]
) -> dict[str, str]:
    """The formats in which the numbers fit, as they were before they were read as ``read_as``."""
    finite = corners[np.isfinite(corners).all(axis=1)].astype(np.float64)
    return _fitting_formats(from_xyxy(finite, read_as, size), size, among)


def _fitting_formats(numbers: np.ndarray, size: Size, among: Collection[str]) -> dict[str, str]:
    suffix = "n" if look_normalised(numbers, size) else ""
    formats = [name for name in _READINGS if fits_image(numbers, name + suffix, size)]
    formats = [name for name in formats if name + suffix in among] or formats
    if not formats:
        return {}
    readings = " or as ".join(_READINGS[name] for name in formats)
    if suffix:
        readings += ", normalised to 0..1"
    options = " or ".join(f'box_format="{name}{suffix}"' for name in formats)
    return {"readings": readings, "options": options}


def fits_image(boxes: np.ndarray, box_format: str, size: Size) -> bool:
    return not classify_boxes(to_xyxy(boxes, box_format, size), size, slack=1).any()


def _rounded(box: np.ndarray) -> list[float]:
    return [round(value, 3) for value in box.astype(float).tolist()]
