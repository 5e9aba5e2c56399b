"""Detectors whose answers are known without training."""

import torch
from torch import nn

from tests.support.paint import extent


class PaintFinder(nn.Module):
    """A `DetectorAdapter` that finds the rectangles of `painted`, and keeps what it was given."""

    num_classes = 4

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.seen = []

    def losses(self, batch):
        return {"loss": self.weight.square().sum() * batch.images.mean()}

    def detect(self, batch):
        self.seen.append(batch.images)
        found = []
        for image in batch.images:
            extents = [(label, extent(plane > 0.6)) for label, plane in enumerate(image, 1)]
            rows = torch.tensor([[label, *box] for label, box in extents if box is not None])
            labels, boxes = rows.reshape(-1, 5)[:, 0].long(), rows.reshape(-1, 5)[:, 1:].float()
            found.append({"boxes": boxes, "labels": labels, "scores": 0.5 + labels / 10})
        return found

    def parameter_groups(self):
        return [[self.weight]]
