"""Mapping predictions from the canvas back to the original image."""

from typing import cast

import torch
from torch import Tensor

from lit_collate.core.boxes import to_xyxy
from lit_collate.core.geometry import Geometry, Size
from lit_collate.core.types import BoxDict, BoxFormat, Prediction


def restore_prediction(
    prediction: BoxDict, geometry: Geometry, box_format: BoxFormat, frame: Size
) -> Prediction:
    """A copy of one image's prediction in original pixels. ``frame`` is what 0..1 refers to."""
    restored = dict(prediction)
    boxes = _full_precision(prediction["boxes"]).reshape(-1, 4)
    scale, shift = boxes.new_tensor(geometry.scale), boxes.new_tensor(geometry.shift)
    corners = (to_xyxy(boxes, box_format, frame).reshape(-1, 2) - shift) / scale
    limit = boxes.new_tensor(geometry.original[::-1])
    restored["boxes"] = corners.clamp(min=0).minimum(limit).reshape(-1, 4)
    if "keypoints" in prediction:
        restored["keypoints"] = points = _full_precision(prediction["keypoints"]).clone()
        points[..., :2] = (points[..., :2] - shift) / scale
    if "masks" in prediction:
        restored["masks"] = _restore_masks(prediction["masks"], geometry)
    return cast(Prediction, restored)


def _full_precision(values: object) -> Tensor:
    tensor = torch.as_tensor(values).as_subclass(Tensor)
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _restore_masks(masks: Tensor, geometry: Geometry) -> Tensor:
    for axis, xy in ((-2, 1), (-1, 0)):
        centres = torch.arange(geometry.original[axis], device=masks.device) + 0.5
        source = (centres * geometry.scale[xy] + geometry.shift[xy]).floor().long()
        inside = (source >= 0) & (source < geometry.content[axis])
        masks = masks.index_select(axis, source.clamp(0, geometry.content[axis] - 1))
        masks = masks * (inside[:, None] if axis == -2 else inside)
    return masks
