"""Non-maximum suppression that torch can trace, and its form in each kind of file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING
from unittest.mock import patch

import torch
from torch import Tensor
from torchvision import ops

if TYPE_CHECKING:
    from onnx_ir import Value

_NO_LIMIT = 2**31 - 1


@torch.library.custom_op("lit_collate::nms", mutates_args=())
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> Tensor:
    """Give the rows of the ``limit`` best boxes that NMS keeps. In a file it stops at that many."""
    return ops.nms(boxes, scores, iou_threshold)[:limit]


@nms.register_fake
def _some_rows(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, limit: int | None = None
) -> Tensor:
    """Do what torchvision's function does, without its branches on the number of boxes."""
    span = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    apart = boxes + (idxs.to(boxes.dtype) * span)[:, None]  # so that no two classes overlap
    return nms(apart, scores, iou_threshold, limit or _NO_LIMIT)


@contextmanager
def traceable_nms(limit: int | None = None) -> Iterator[None]:
    """Let a model's own code call `batched_nms` in place of torchvision's.

    ``limit`` is the most boxes that the model takes from any one call.
    """
    ours = partial(batched_nms, limit=limit)
    with patch.object(ops, "batched_nms", ours), patch.object(ops.boxes, "batched_nms", ours):
        yield


def nms_in_onnx(boxes: "Value", scores: "Value", iou_threshold: float, limit: int) -> "Value":
    from onnxscript import opset18 as op

    as_batch = op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1])
    kept = op.NonMaxSuppression(*as_batch, [limit], [iou_threshold])
    return op.Gather(kept, 2, axis=1)  # each row is an image, a class and a box


def nms_in_torch(
    boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int = _NO_LIMIT
) -> Tensor:
    """NMS from torch's own operations, so that a ``.pt2`` file loads without torchvision."""
    order = scores.sort(descending=True, stable=True).indices
    x1, y1, x2, y2 = (side.index_select(0, order) for side in boxes.unbind(1))
    areas, rows = (x2 - x1) * (y2 - y1), torch.arange(order.shape[0])

    def goes_on(is_open: Tensor, is_kept: Tensor) -> Tensor:
        return is_open.any() & (is_kept.sum() < limit)

    def keep_best(is_open: Tensor, is_kept: Tensor) -> tuple[Tensor, Tensor]:
        best = is_open.byte().argmax(dim=0, keepdim=True)
        width = (x2.minimum(x2[best]) - x1.maximum(x1[best])).clamp(min=0)
        height = (y2.minimum(y2[best]) - y1.maximum(y1[best])).clamp(min=0)
        shared, is_best = width * height, rows == best
        is_duplicate = shared / (areas[best] + areas - shared) > iou_threshold
        return is_open & ~(is_duplicate | is_best), is_kept | is_best

    _, is_kept = torch.while_loop(goes_on, keep_best, (rows >= 0, rows < 0))
    return order[is_kept]
