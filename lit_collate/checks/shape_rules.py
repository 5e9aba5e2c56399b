"""The rules for the masks, keypoints and corners of a sample in a batch."""

from collections.abc import Iterator

import numpy as np

from lit_collate.checks.expectations import Expectations
from lit_collate.checks.shape_faults import STRAY_KEYPOINTS, UNIT_KEYPOINTS, shape_faults
from lit_collate.inputs.annotations import row_count_problem
from lit_collate.inputs.batch_view import IMAGE_SIZE, SampleView
from lit_collate.io.index.findings import Finding
from lit_collate.problems import Problem
from lit_collate.structures.fields import Shapes
from lit_collate.structures.geometry import Size
from lit_collate.structures.shapes import FIELD_SHAPE, describe_misfit, read_shapes


def shapes_of(sample: SampleView) -> Shapes:
    """Give those of a sample's masks, keypoints and corners that fit its boxes and its image."""
    boxes = sample.box_numbers()
    return {} if boxes is None else read_shapes(sample.fields, len(boxes), sample.size)[0]


def shape_problems(
    sample: SampleView, expected: Expectations, has_valid_boxes: bool
) -> Iterator[Problem]:
    """Check the form of a sample's shapes, and compare them with its boxes if those are valid."""
    if not sample.fields or sample.image.ndim != 3 or (boxes := sample.corners()) is None:
        return
    shapes, misfits = read_shapes(sample.fields, len(boxes), sample.size)
    for name, shape in misfits.items():
        yield _misfit_problem(sample, name, shape, len(boxes), expected)
    if not has_valid_boxes or not shapes:
        return
    problems: dict[Finding, Problem] = {}
    for own, own_shapes, size in _annotations(sample, boxes, shapes):
        for finding, rows in shape_faults(own, own_shapes, size):
            report = finding.code.error if finding.severity == "error" else finding.code.warning
            message = (
                f"{sample.ref}: {finding.summary.lower()}: {len(rows)} of {len(own)}, e.g. box "
                f"{rows[0]}: {own[rows[0]].astype(float).round(2).tolist()}.\n{finding.code.fix}"
            )
            problems.setdefault(finding, report(message, sample.ref))
    if UNIT_KEYPOINTS in problems:
        problems.pop(STRAY_KEYPOINTS, None)
    yield from problems.values()


def _annotations(
    sample: SampleView, boxes: np.ndarray, shapes: Shapes
) -> Iterator[tuple[np.ndarray, Shapes, Size]]:
    """Give the annotations as the dataset gave them, where that is known, and as they are now.

    A resize would hide keypoints in 0..1. `Augment` cuts objects on purpose, also inside a mosaic.
    """
    record = sample.record
    if record and record.ground_truth and record.geometry:
        yield record.ground_truth["boxes"], record.ground_truth, record.geometry.original
        if record.cut_on_purpose is not None:
            return
    yield boxes, shapes, sample.size


def _misfit_problem(
    sample: SampleView, name: str, shape: tuple[int, ...], count: int, expected: Expectations
) -> Problem:
    ref = sample.ref
    if len(shape) == 3 and shape[0] != count:
        return row_count_problem(ref, count, name, shape[0])
    if len(shape) == 3 and name == "masks":
        return IMAGE_SIZE.error(
            f"{ref} has masks of shape {shape} and an image of {sample.size}. Wrap them as "
            "tv_tensors.Mask, so that v2 transforms move them with the image.",
            ref,
        )
    message = f"{ref} has {describe_misfit(name, shape, count, sample.size)}"
    # A model of the user's own may take them in another form.
    is_needed = expected.inputs is not None and name in expected.inputs.fields
    report = FIELD_SHAPE.error if is_needed and expected.goes_straight_in else FIELD_SHAPE.warning
    return report(message, ref)
