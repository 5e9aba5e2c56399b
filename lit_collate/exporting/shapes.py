"""Take masks, keypoints and corners from the canvas to the image, in a way that torch can trace.

They get the values that ``predict`` gives them. Tests hold them to `structures/fields.py`.
"""

import torch
from torch import Tensor

from lit_collate.exporting.resize import Placement


def restore_corners(corners: Tensor, placement: Placement) -> Tensor:
    return placement.undo(corners.float())


def restore_keypoints(keypoints: Tensor, placement: Placement) -> Tensor:
    keypoints = keypoints.float()
    return torch.cat([placement.undo(keypoints[..., :2]), keypoints[..., 2:]], dim=2)


def restore_masks(masks: Tensor, placement: Placement) -> Tensor:
    """Give bool masks of ``(N, H, W)``, thresholded after a bilinear resize."""
    planes = masks[:, 0] if masks.ndim == 4 else masks
    planes = (planes if planes.is_floating_point() else planes != 0).float()
    lowest = torch.cat([planes.flatten(), planes.new_zeros(1)]).min()
    threshold = 0.5 * (lowest >= 0).float()  # only logits are negative
    rows, columns = (_weights_to_image(placement, axis)[None] for axis in (0, 1))
    return resample(planes, rows, columns) > threshold


RESTORE_SHAPE = {"masks": restore_masks, "keypoints": restore_keypoints, "corners": restore_corners}
"""By field, in the order of the graph's outputs."""


def resample(planes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Resize ``(N, h, w)`` by weights of ``(N, H, h)`` and ``(N, W, w)``. A 1 may stand for N."""
    count = planes.shape[0]
    wide = torch.bmm(planes, columns.transpose(1, 2).expand(count, -1, -1))
    return torch.bmm(rows.expand(count, -1, -1), wide)


def linear_weights(places: Tensor, length: int) -> Tensor:
    """Weigh ``length`` pixels for each place. The centre of the first pixel is at 0."""
    distances = (places[..., None] - torch.arange(length, dtype=places.dtype)).abs().float()
    return (1 - distances).clamp(min=0)


def _weights_to_image(placement: Placement, axis: int) -> Tensor:
    """Weigh the canvas's pixels for each of the image's. Those that a crop cut off get none."""
    content = placement.content[axis].double()
    scale = placement.scaled[axis].double() / placement.original[axis].double()
    pixels = torch.arange(placement.size[axis]).double()
    centres = (pixels + 0.5) * scale - placement.cropped[axis].double()
    places = torch.minimum((centres - 0.5).clamp(min=0), content - 1)
    is_seen = (centres >= 0) & (centres <= content)
    return linear_weights(places, placement.canvas[axis]) * is_seen.float()[:, None]
