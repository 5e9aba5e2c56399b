"""Keep images of the first faulty samples of a Dataset or loader, for the HTML report."""

from collections.abc import Sequence

import numpy as np
import torch

from lit_collate.checks.sample_rules import box_statuses
from lit_collate.checks.shape_faults import shape_faults
from lit_collate.checks.shape_rules import shapes_of
from lit_collate.inputs.batch_view import SampleView
from lit_collate.problems import Problem
from lit_collate.structures.box_problems import BOX_NORMALISED, STATUS_CODES
from lit_collate.structures.classes import LABEL_BACKGROUND, LABEL_RANGE
from lit_collate.structures.pixels import is_channels_last
from lit_collate.viz.drawing import as_pil
from lit_collate.viz.illustrations import MAX_ILLUSTRATIONS, Illustration, ShownBox, ShownImage


class SampleIllustrations(dict[str, list[Illustration]]):
    """The illustrations by code. They are kept at once, as a sample may be different next time."""

    def add(self, code: str, text: str, sample: SampleView, marked: Sequence[ShownBox]) -> None:
        image, shown = sample.image, self.setdefault(code, [])
        if len(shown) >= MAX_ILLUSTRATIONS or image.ndim != 3 or not image.numel():
            return
        if is_channels_last(tuple(image.shape)):
            image = image.permute(2, 0, 1)
        at_fault = [box.corners for box in marked]
        others = [ShownBox(b, role="label") for b in _corners(sample).tolist() if b not in at_fault]
        drawn = ShownImage.of_image(
            str(sample.ref), as_pil(image), [*others, *marked], shapes_of(sample)
        )
        shown.append(Illustration(text, [drawn]))


def boxes_at_fault(problem: Problem, sample: SampleView, first_label: int) -> list[ShownBox]:
    """Find the boxes that a rule's problem is about. There are none if it is about the image."""
    boxes, labels = _corners(sample), sample.labels
    if problem.code in (LABEL_RANGE.name, LABEL_BACKGROUND.name) and torch.is_tensor(labels):
        pairs = zip(boxes.tolist(), labels.tolist())
        return [ShownBox(box, f"label {label}") for box, label in pairs if label < first_label]
    for finding, rows in shape_faults(boxes, shapes_of(sample), sample.size):
        if finding.code.name == problem.code:
            return [ShownBox(box) for box in boxes[rows].tolist()]
    if problem.code != BOX_NORMALISED.name:
        own = [status for status, code in STATUS_CODES.items() if code.name == problem.code]
        boxes = boxes[np.isin(box_statuses(boxes, sample.size), own)]
    return [ShownBox(box) for box in boxes.tolist()]


def _corners(sample: SampleView) -> np.ndarray:
    corners = sample.corners()
    return np.empty((0, 4)) if corners is None else corners
