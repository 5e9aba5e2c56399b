"""The box around what is left in view of a rotated or warped rectangle.

Clipping the box around all four corners would not do: it can reach into the image when the
rectangle itself lies outside.
"""

import torch
from torch import Tensor


def corners(boxes: Tensor) -> Tensor:
    """``(..., 4)`` boxes as ``(..., 4, 2)`` corners, in order around each box."""
    return boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]].unflatten(-1, (4, 2))


def visible_bounds(quads: Tensor) -> Tensor:
    """The bounds of each convex quadrilateral's part within -1..1; zeros if there is none.

    That part's corners are among the quadrilateral's own, the points where its edges cross the
    border, and the image's corners.
    """
    edges = quads.roll(-1, dims=-2) - quads
    candidates = [quads]
    for axis in (0, 1):
        for border in (-1.0, 1.0):
            along = ((border - quads[..., axis]) / edges[..., axis]).nan_to_num(0.0).clamp(0, 1)
            candidates.append(quads + along[..., None] * edges)
    frame = corners(quads.new_tensor([-1, -1, 1, 1])).expand_as(quads)
    offsets = frame[..., :, None, :] - quads[..., None, :, :]
    turns = edges[..., None, :, 0] * offsets[..., 1] - edges[..., None, :, 1] * offsets[..., 0]
    covered = (turns > 0).all(dim=-1) | (turns < 0).all(dim=-1)

    points = torch.cat(candidates, dim=-2)
    seen = torch.cat([(points.abs() <= 1 + 1e-5).all(dim=-1), covered], dim=-1)[..., None]
    points = torch.cat([points, frame], dim=-2)
    low, high = points.where(seen, 2).amin(dim=-2), points.where(seen, -2).amax(dim=-2)
    return torch.cat([low, high], dim=-1).where(seen.any(dim=-2), 0)
