"""Take a model's points and masks from the canvas back to the original image."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lit_collate.problems import Code
from lit_collate.structures.affine import Window
from lit_collate.structures.arrays import as_array
from lit_collate.structures.geometry import Geometry
from lit_collate.structures.masks import Patch, mask_rows

MASK_SHAPE = Code(
    "mask-shape",
    "error",
    meaning="A model's masks do not have the size of the batch's images.",
    fix="Give one mask per box, as `(N, H, W)` or `(N, 1, H, W)`.",
)


def restore_points(points: Tensor, geometry: Geometry) -> Tensor:
    """Move points of ``(..., 2)`` back to original pixels, in full precision."""
    points = points if points.dtype == torch.float64 else points.float()
    return (points - points.new_tensor(geometry.shift)) / points.new_tensor(geometry.scale)


def _restore_keypoints(predicted: Tensor, geometry: Geometry) -> Tensor:
    points = restore_points(predicted[..., :2], geometry)
    return torch.cat([points, predicted[..., 2:].to(points.dtype)], dim=-1)


def _restore_planes(predicted: Tensor, geometry: Geometry) -> Tensor:
    """Keep the shape and the dtype: floats stay soft, and other masks keep their value."""
    planes, size = _mask_planes(predicted, geometry), geometry.original
    restored = np.zeros((len(planes), *size), planes.dtype)
    if predicted.is_floating_point():
        floor = -np.inf if planes.min(initial=0) < 0 else 0
        for plane, patch in zip(restored, _resized_windows(planes, geometry, floor)):
            plane[patch.window.slices] = patch.pixels
    else:
        for plane, given, patch in zip(restored, planes, restore_masks(predicted, geometry)):
            plane[patch.window.slices] = patch.pixels * given.max()
    shape = *predicted.shape[: max(1, predicted.ndim - 2)], *size
    return torch.from_numpy(restored).to(predicted).reshape(shape)


RESTORE = {"keypoints": _restore_keypoints, "corners": restore_points, "masks": _restore_planes}
"""The way back for each of the `SHAPE_FIELDS`."""


def restore_masks(predicted: Tensor, geometry: Geometry) -> np.ndarray:
    """Give one bool `Patch` per mask, thresholded after a bilinear resize."""
    planes = _mask_planes(predicted, geometry)
    if planes.dtype.kind != "f":
        planes, threshold = planes != 0, 0.5
    else:
        threshold = 0.0 if planes.min(initial=0) < 0 else 0.5  # only logits are negative
    patches = _resized_windows(planes, geometry, threshold)
    return mask_rows(Patch(one.size, one.window, one.pixels > threshold) for one in patches)


def _mask_planes(predicted: Tensor, geometry: Geometry) -> np.ndarray:
    """Check a model's masks, and give them as ``(N, H, W)``."""
    shape, (height, width) = tuple(predicted.shape), geometry.canvas
    fits = shape[1:-2] in ((), (1,)) and len(shape) > 2 and shape[-2:] == (height, width)
    if len(predicted) and not fits:
        raise MASK_SHAPE.exception(
            f"The model gives masks of shape {shape} for an image of {height} x {width}. Resize "
            f"them to (N, {height}, {width})."
        )
    return as_array(predicted).reshape(-1, height, width)


def _resized_windows(planes: np.ndarray, geometry: Geometry, floor: float) -> Iterator[Patch]:
    """Resize the part of each plane that is over ``floor``. The canvas's padding is not read."""
    warp, (height, width) = geometry.inverse_warp(), geometry.content
    (scale_x, scale_y), (shift_x, shift_y) = geometry.scale, geometry.shift
    for plane in planes[:, :height, :width]:
        filled = Patch.of(plane > floor).window
        x1, y1, x2, y2 = warp.extent(np.add(filled, (-0.5, -0.5, 0.5, 0.5)).tolist())
        window = Window(math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2))
        window = filled if filled.is_empty else window.within(warp.window)
        rows = (np.arange(window.top, window.bottom) + 0.5) * scale_y + shift_y
        columns = (np.arange(window.left, window.right) + 0.5) * scale_x + shift_x
        pixels = _rows_at(_rows_at(plane, rows).T, columns).T
        yield Patch(geometry.original, window, pixels)


def _rows_at(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Interpolate between rows, whose centres are at 0.5, 1.5 and so on."""
    shares, above = np.modf((places - 0.5).clip(0, len(values) - 1))
    first, weights = above.astype(np.intp), shares.astype(np.float32)[:, None]
    return values[first] * (1 - weights) + values[np.minimum(first + 1, len(values) - 1)] * weights
