"""Naming the likely cause of an invalid box, by trying the usual ways to misread one."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from lit_collate.problems import Code, Problem, SampleRef
from lit_collate.structures.boxes import (
    BoxStatus,
    box_areas,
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
    fix="Look for a blank cell in the annotations, or a division by zero in a transform.",
)
BOX_INVERTED = Code(
    "box-inverted",
    "error or warning",
    meaning="A box has `x2 < x1` or `y2 < y1`.",
    fix="Pass the `box_format` that the message names, or give the smaller corner first.",
)
BOX_OUTSIDE = Code(
    "box-outside",
    "error",
    meaning="A box is outside its image: wholly or by half the image's side for the collate, which "
    "clips the others, and by more than one pixel for the validators.",
    fix="Check the `box_format`, and that every transform moves the boxes with the image.",
)
BOX_EMPTY = Code(
    "box-empty",
    "error or audit",
    meaning="A box has zero width or height.",
    fix="Redraw or remove it. Our collate and readers drop such boxes, and count them.",
)
BOX_CLIPPED = Code(
    "box-clipped",
    "audit",
    meaning="A box exceeds its image, and is clipped to it.",
    fix="Nothing, for a few pixels. For more, check the `box_format` and the transforms.",
)
BOX_NORMALISED = Code(
    "box-normalised",
    "error or warning",
    meaning="All of an image's boxes lie within its first pixel.",
    fix="Pass a `box_format` that ends in `n`, or give boxes in pixels.",
)

STATUS_CODES = {
    BoxStatus.NOT_FINITE: BOX_NOT_FINITE,
    BoxStatus.INVERTED: BOX_INVERTED,
    BoxStatus.OUTSIDE: BOX_OUTSIDE,
    BoxStatus.EMPTY: BOX_EMPTY,
    BoxStatus.EXCEEDS_IMAGE: BOX_CLIPPED,
}
FORMAT_CAUSES = ("other format", "some unit format")
"""The causes that a ``box_format`` would fix."""

_RESIZED_ALONE = (
    "the image was resized or cropped without its boxes: use SquareResize, or wrap them as "
    "tv_tensors.BoundingBoxes so that v2 transforms move them."
)
_FAR, _FAR_IF_OTHER_FORMAT_FITS = 0.5, 0.25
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
    """Describe the boxes marked ``at_fault``, which have ``status``.

    Where one of ``formats`` would make them valid, the message suggests it.
    """
    cause, fix = _likely_cause(status, boxes, size, formats)
    was_converted = status == BoxStatus.OUTSIDE and read_as != "xyxy"
    if was_converted and (advice := _advise_on_converted(boxes, size, read_as, formats)):
        cause, fix = "other format", advice
    if status == BoxStatus.NOT_FINITE:
        fault = "with NaN or infinite coordinates"
    elif status == BoxStatus.EMPTY:
        fault = "of zero width or height"
    elif status == BoxStatus.INVERTED:
        fault = "with x2 < x1" if (boxes[:, 2] < boxes[:, 0]).any() else "with y2 < y1"
    else:
        fault = f"outside its image ({size[1]} wide, {size[0]} high)"
    row = int(at_fault.argmax())
    return STATUS_CODES[status].error(
        f"{sample} has {at_fault.sum()} of {len(boxes)} boxes {fault}, e.g. box {row}: "
        f"{_rounded(boxes[row])}.\n{fix}",
        sample,
        cause,
    )


def box_error(
    status: BoxStatus,
    boxes: np.ndarray,
    at_fault: np.ndarray,
    size: Size,
    sample: SampleRef,
    read_as: str,
) -> Exception:
    """`box_problem` as the error of a loader, which can also drop such boxes."""
    problem = box_problem(status, boxes, at_fault, size, sample, read_as)
    option = 'If only a few annotations are at fault, on_bad_box="drop" leaves them out.'
    return replace(problem, message=f"{problem.message}\n{option}").exception()


def refuse_far_outside(boxes: np.ndarray, size: Size, sample: SampleRef, read_as: str) -> None:
    """Refuse a box that reaches so far past the border that it was most likely misread."""
    height, width = size
    overshoot = (np.abs(boxes - clip_boxes(boxes, size)) / [width, height, width, height]).max(1)
    overshoot[box_areas(boxes) == 0] = 0  # such boxes are dropped
    if overshoot.max() <= _FAR_IF_OTHER_FORMAT_FITS:
        return
    advice = _advise_on_converted(boxes, size, read_as, BOX_FORMATS)
    if advice or overshoot.max() > _FAR:
        fix = advice or "Check box_format=, and that the image is not resized without its boxes."
        raise BOX_OUTSIDE.exception(
            f"{sample} has a box that reaches far outside its image ({width} wide, {height} high) "
            f"when read as {read_as}: its corners are {_rounded(boxes[overshoot.argmax()])}.\n"
            f'{fix}\nIf objects do extend that far, on_bad_box="drop" clips such boxes, and drops '
            "those that are wholly outside.",
            sample,
        )


def are_normalised(numbers: np.ndarray, size: Size) -> bool:
    """`look_normalised`, except for boxes at the very corner, which a crop may leave of objects."""
    return look_normalised(numbers, size) and bool(numbers[:, :2].any())


def refuse_normalised(boxes: np.ndarray, size: Size, sample: SampleRef, read_as: str) -> None:
    """Refuse boxes in 0..1 that were read as pixels."""
    numbers = from_xyxy(boxes, read_as, size)
    if not read_as.endswith("n") and are_normalised(numbers, size):
        raise normalised_problem(numbers, size, sample, BOX_FORMATS).exception()


def normalised_problem(
    boxes: np.ndarray, size: Size, sample: SampleRef, formats: Collection[str]
) -> Problem:
    """Describe a sample whose boxes `look_normalised`."""
    cause, fix = _likely_cause(BoxStatus.OUTSIDE, boxes, size, formats)
    return BOX_NORMALISED.error(
        f"{sample} has boxes that look normalised, e.g. {_rounded(boxes[0])} in an image "
        f"{size[1]} wide and {size[0]} high.\n{fix}",
        sample,
        cause,
    )


def _likely_cause(
    status: BoxStatus, boxes: np.ndarray, size: Size, formats: Collection[str]
) -> tuple[str | None, str]:
    """A name for the cause, and the fix in words."""
    if status == BoxStatus.NOT_FINITE:
        return None, BOX_NOT_FINITE.fix
    if status == BoxStatus.EMPTY:
        return (
            None,
            "A stray click or a crop leaves such boxes. Remove them; detection_collate does.",
        )
    boxes = boxes[np.isfinite(boxes).all(axis=1)].astype(np.float64)
    normalised = look_normalised(boxes, size)
    if status == BoxStatus.OUTSIDE and not normalised:
        if not fits_image(boxes[:, [1, 0, 3, 2]], "xyxy", size):
            return "resized alone", f"Most likely {_RESIZED_ALONE}"
        return "axes swapped", (
            "They fit with the axes swapped (y1, x1, y2, x2): reorder them with "
            f"boxes[:, [1, 0, 3, 2]], or check the EXIF rotation. Otherwise {_RESIZED_ALONE}"
        )
    if advice := _advise_on_format(boxes, size, formats):
        return "other format", advice
    if normalised:
        return "some unit format", (
            'They look normalised to 0..1. Pass box_format="xyxyn", "xywhn" or "cxcywhn".'
        )
    if fits_image(boxes[:, [0, 2, 1, 3]], "xyxy", size):
        return "column order", (
            "They fit when read as x1, x2, y1, y2. Reorder them: boxes[:, [0, 2, 1, 3]]."
        )
    return "corner order", (
        "The corners are in the wrong order, as after a flip that only mirrored the numbers. "
        "Give x1, y1, x2, y2 with the smaller values first."
    )


def _advise_on_converted(
    corners: np.ndarray, size: Size, read_as: str, among: Collection[str]
) -> str | None:
    """`_advise_on_format` for the numbers as they were before they were read as ``read_as``."""
    finite = corners[np.isfinite(corners).all(axis=1)].astype(np.float64)
    return _advise_on_format(from_xyxy(finite, read_as, size), size, among)


def _advise_on_format(numbers: np.ndarray, size: Size, among: Collection[str]) -> str | None:
    """Name the formats in which the numbers are valid boxes. None if there is none."""
    suffix = "n" if look_normalised(numbers, size) else ""
    formats = [name for name in _READINGS if fits_image(numbers, name + suffix, size)]
    formats = [name for name in formats if name + suffix in among] or formats
    if not formats:
        return None
    readings = " or as ".join(_READINGS[name] for name in formats)
    if suffix:
        readings += ", normalised to 0..1"
    options = " or ".join(f'box_format="{name}{suffix}"' for name in formats)
    return f"They fit the image when read as {readings}. Pass {options}."


def fits_image(boxes: np.ndarray, box_format: str, size: Size) -> bool:
    return not classify_boxes(to_xyxy(boxes, box_format, size), size, slack=1).any()


def _rounded(box: np.ndarray) -> list[float]:
    return [round(value, 3) for value in box.astype(float).tolist()]
