"""Draw one object's mask, keypoints and rotated box."""

import numpy as np
from PIL import Image, ImageDraw

from lit_collate.structures.affine import Warp
from lit_collate.structures.fields import Shapes, are_visible
from lit_collate.structures.masks import Mask

Colour = str | tuple[int, int, int]

_OPACITY = 100
"""Of the inside of a mask, out of 255."""
_FARTHEST = 2**15
"""Points are kept within this many pixels, since Pillow walks along the whole of a line."""


def draw_shapes(
    canvas: Image.Image,
    shapes: Shapes,
    row: int,
    colour: Colour,
    zoom: float,
    width: int = 1,
    fills: bool = True,
) -> None:
    """Draw a row of each field. ``width`` is that of a box's line; ``fills`` tints the mask."""
    pen = ImageDraw.Draw(canvas)
    if "masks" in shapes:
        _draw_mask(canvas, shapes["masks"][row], colour, max(1, width // 2), fills)
    if "corners" in shapes and (corners := _on_canvas(shapes["corners"][row], zoom)):
        pen.line([*corners, *corners[:2]], fill=colour, width=width, joint="curve")
    if "keypoints" in shapes:
        points = shapes["keypoints"][row]
        radius = width + 1
        for x, y in _on_canvas(points[are_visible(points), :2], zoom):
            dot = (x - radius, y - radius, x + radius, y + radius)
            pen.ellipse(dot, fill=colour, outline="black")


def _on_canvas(points: np.ndarray, zoom: float) -> list[tuple[float, float]]:
    finite = points[np.isfinite(points).all(axis=1)]
    return [(x, y) for x, y in (finite * zoom).clip(-_FARTHEST, _FARTHEST).tolist()]


def _draw_mask(canvas: Image.Image, mask: Mask, colour: Colour, width: int, fills: bool) -> None:
    patch = mask.warp(Warp.stretch(mask.size, (canvas.height, canvas.width)))
    if not patch.area:
        return
    inside = covered = patch.pixels != 0
    for _ in range(width):
        around = np.pad(inside, 1)
        inside = (
            inside & around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
        )
    opacity = np.where(inside, _OPACITY * fills, 255 * covered).astype(np.uint8)
    canvas.paste(colour, patch.window, Image.fromarray(opacity))
