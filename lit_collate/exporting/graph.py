"""The module that is exported: from an image of any size to detections in its own pixels."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import rgb_to_grayscale

from lit_collate.exporting.resize import Placement, draw, fit_canvas, place
from lit_collate.exporting.shapes import RESTORE_SHAPE
from lit_collate.models.training_record import TrainingRecord
from lit_collate.structures.carrier import COLUMNS
from lit_collate.structures.geometry import Size

Detect = Callable[[Tensor, Placement], dict[str, Tensor]]
"""Finds the objects on one canvas of ``(C, H, W)``, which is as a batch's float images are."""


class ExportGraph(nn.Module):
    """Prepare an image as ``predict`` does, detect, and restore the detections.

    Args:
        model: holds the weights that ``detect`` uses. It is in evaluation mode, and in float32 on
            the CPU.
        detect: runs the model in a way that torch can trace.
        record: how to prepare images. It must have a size.
        min_score: the lowest score to keep.
        first_label: lower labels are the background.
    """

    min_score: Tensor

    def __init__(
        self,
        model: nn.Module,
        detect: Detect,
        record: TrainingRecord,
        min_score: float,
        first_label: int = 1,
    ) -> None:
        super().__init__()
        assert record.size is not None
        self.model, self.detect, self.record, self.first_label = model, detect, record, first_label
        self.canvas: Size = record.size
        self.register_buffer("min_score", torch.tensor(min_score, dtype=torch.float32))
        self.training = False

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        """Detect objects in a uint8 RGB image of ``(H, W, 3)``."""
        placement = place((image.shape[0], image.shape[1]), self.canvas, self.record.mode)
        pixels = self.prepare(image, placement)
        if self.record.rect:
            placement = fit_canvas(placement)
            pixels = pixels.narrow(1, 0, placement.canvas[0]).narrow(2, 0, placement.canvas[1])
        found = self.detect(pixels, placement)
        return restore(self.best_first(found), placement)

    def prepare(self, image: Tensor, placement: Placement) -> Tensor:
        if self.record.channels == 1:
            image = rgb_to_grayscale(image.permute(2, 0, 1)).permute(1, 2, 0)
        pixels, normalisation = draw(image, placement) / 255, self.record.normalisation
        return normalisation.apply(pixels) if normalisation else pixels

    def best_first(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        """Select the detections that ``predict`` gives, in the order of their scores."""
        boxes, labels, scores = found["boxes"], found["labels"], found["scores"].float()
        is_finite = (boxes.sum(dim=1) + scores).isfinite()
        is_kept = is_finite & (scores >= self.min_score) & (labels >= self.first_label)
        if self.record.classes is not None:
            is_kept = is_kept & (labels < len(self.record.classes))
        rows = is_kept.nonzero()[:, 0]
        rows = rows[scores[rows].sort(descending=True).indices]
        names = *COLUMNS, *filter(found.__contains__, RESTORE_SHAPE)
        return {name: found[name].index_select(0, rows) for name in names}


def restore(found: dict[str, Tensor], placement: Placement) -> dict[str, Tensor]:
    """Take detections from the canvas to the image's own pixels. These are the graph's outputs."""
    corners = placement.undo(found["boxes"].float().unflatten(1, (2, 2)))
    boxes = torch.minimum(corners.clamp(min=0), placement.original.float().flip(0)).flatten(1)
    columns = {"boxes": boxes, "labels": found["labels"].long(), "scores": found["scores"].float()}
    shapes = filter(found.__contains__, RESTORE_SHAPE)
    return columns | {name: RESTORE_SHAPE[name](found[name], placement) for name in shapes}
