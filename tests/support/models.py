"""Detectors whose answers are known without training."""

import torch
from torch import nn
from torchvision.models import detection

from lit_collate import build_detector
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


def small_detector(kind, num_classes=4, **options):
    """One of torchvision's detector classes on a tiny backbone, for images of 64 px."""
    backbone = build_detector("fcos_tiny", num_classes, 64).backbone
    anchors = detection.rpn.AnchorGenerator([(16,), (32,), (64,)], [(1.0,)] * 3)
    if kind.endswith("RCNN"):
        options |= {"rpn_anchor_generator": anchors, "box_batch_size_per_image": 8}
    else:
        options |= {"anchor_generator": anchors}
    return getattr(detection, kind)(backbone, num_classes, min_size=64, **options)
