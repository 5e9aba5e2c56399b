"""Non-maximum suppression that torch can trace, and its form in each kind of file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torchvision import ops

from lit_collate.problems import import_extra

Value = TypeVar("Value")
"""A tensor of an ONNX graph. The exporter reads annotations, and its packages are optional."""

_NO_LIMIT = 2**31 - 1


@torch.library.custom_op("lit_collate::nms", mutates_args=())
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> Tensor:
    """Give the rows of the ``limit`` best boxes that NMS keeps. In a file it stops at that many."""
    return ops.nms(boxes, scores, iou_threshold)[:limit]


@nms.register_fake
def _some_rows(boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


OPERATION = torch.ops.lit_collate.nms.default


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Do what torchvision's function does, without its branches on the number of boxes."""
    span = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    apart = boxes + (idxs.to(boxes.dtype) * span)[:, None]  # so that no two classes overlap
    return nms(apart, scores, iou_threshold, _NO_LIMIT)


@contextmanager
def traceable_nms() -> Iterator[None]:
    """Let a model's own code call `batched_nms` in place of torchvision's."""
    with (
        patch.object(ops, "batched_nms", batched_nms),
        patch.object(ops.boxes, "batched_nms", batched_nms),
    ):
        yield


def stop_nms_early(traced: fx.GraphModule) -> None:
    """Where a model takes only ``keep[:n]``, stop at ``n``. An SSD has thousands of candidates."""
    for node in traced.graph.find_nodes(op="call_function", target=OPERATION):
        uses = [use for use in node.users if use.target != torch.ops.aten.sym_size.int]
        if [use.target for use in uses] == [torch.ops.aten.slice.Tensor]:
            match uses[0].args[2:]:
                case (0 | None, int(end)) if end > 0:
                    node.update_arg(3, end)
    traced.recompile()


def nms_in_onnx(boxes: Value, scores: Value, iou_threshold: float, limit: int) -> Value:
    op = import_extra("onnxscript", "onnx").opset18
    as_batch = op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1])
    kept = op.NonMaxSuppression(*as_batch, [limit], [iou_threshold])
    return op.Gather(kept, 2, axis=1)  # each row is an image, a class and a box


def nms_in_torch(
    boxes: Tensor, scores: Tensor, iou_threshold: float, limit: int = _NO_LIMIT
) -> Tensor:
    """NMS from torch's own operations, so that a ``.pt2`` file loads without torchvision."""
    order = scores.sort(descending=True, stable=True).indices
    # The spare row is never open. Without it, a trace of argmax would demand at least one box.
    x1, y1, x2, y2 = (torch.cat([side[order], side.new_zeros(1)]) for side in boxes.unbind(1))
    areas, rows = (x2 - x1) * (y2 - y1), torch.arange(x1.shape[0])
    # A number that differs between two loops would become an input that torch cannot save.
    most, threshold = torch.full((), limit), boxes.new_full((), iou_threshold)

    def goes_on(is_open: Tensor, is_kept: Tensor) -> Tensor:
        return is_open.any() & (is_kept.sum() < most)

    def keep_best(is_open: Tensor, is_kept: Tensor) -> tuple[Tensor, Tensor]:
        best = is_open.byte().argmax(dim=0, keepdim=True)
        width = (x2.minimum(x2[best]) - x1.maximum(x1[best])).clamp(min=0)
        height = (y2.minimum(y2[best]) - y1.maximum(y1[best])).clamp(min=0)
        shared, is_best = width * height, rows == best
        is_duplicate = shared / (areas[best] + areas - shared) > threshold
        return is_open & ~(is_duplicate | is_best), is_kept | is_best

    _, is_kept = torch.while_loop(goes_on, keep_best, (rows < order.shape[0], rows < 0))
    return order[is_kept.nonzero()[:, 0]]
