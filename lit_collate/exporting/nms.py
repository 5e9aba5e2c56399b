"""Non-maximum suppression that torch can trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torchvision import ops


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Do what torchvision's function does, without its branches on the number of boxes."""
    span = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    apart = boxes + (idxs.to(boxes.dtype) * span)[:, None]  # so that no two classes overlap
    return ops.nms(apart, scores, iou_threshold)


@contextmanager
def traceable_nms() -> Iterator[None]:
    """Let a model's own code call `batched_nms` in place of torchvision's."""
    with (
        patch.object(ops, "batched_nms", batched_nms),
        patch.object(ops.boxes, "batched_nms", batched_nms),
    ):
        yield
