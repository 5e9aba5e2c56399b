"""Drawing boxes on images."""

import colorsys
import math
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lit_collate.core.pixels import as_float, resample
from lit_collate.core.types import BoxDict

MIN_SCORE = 0.5
_TILE, _GAP = 256, 4
_MAX_CAPTIONS = 30


def draw_grid(
    images: Tensor,
    targets: Sequence[BoxDict],
    predictions: Sequence[BoxDict] | None = None,
    classes: Sequence[str] | None = None,
    min_score: float = MIN_SCORE,
) -> Image.Image:
    """Lay ``(B, C, H, W)`` images out in a grid; small ones are enlarged to keep text legible."""
    zoom = max(1, math.ceil(_TILE / max(images.shape[2:])))
    height, width = (side * zoom + _GAP for side in images.shape[2:])
    columns = len(images) if 0 < len(images) <= 4 else max(4, math.ceil(math.sqrt(len(images))))
    rows = max(1, math.ceil(len(images) / columns))
    grid = Image.new("RGB", (columns * width - _GAP, rows * height - _GAP), "white")
    for position, image in enumerate(_displayable(images)):
        pixels = resample(image, (height - _GAP, width - _GAP))
        tile = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
        pen = ImageDraw.Draw(tile)
        if predictions is None:
            _draw_boxes(pen, targets[position], zoom, classes, min_score)
        else:
            for box in targets[position]["boxes"].tolist():
                pen.rectangle(_corners(box, zoom), outline="white")
            _draw_boxes(pen, predictions[position], zoom, classes, min_score)
        grid.paste(tile, (position % columns * width, position // columns * height))
    return grid


def _displayable(images: Tensor) -> Tensor:
    """uint8 RGB. Pixels outside 0..1, such as normalised ones, are stretched into that range."""
    values = as_float(images.detach().cpu()).nan_to_num()
    values = values[:, :3] if values.shape[1] >= 3 else values[:, :1].expand(-1, 3, -1, -1)
    if values.numel() and (values.min() < 0 or values.max() > 1):
        values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-6)
    return (values * 255).round().to(torch.uint8)


def _corners(box: list[float], zoom: int) -> tuple[float, float, float, float]:
    x1, y1, x2, y2 = (value * zoom for value in box)
    return x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)


def _draw_boxes(
    pen: ImageDraw.ImageDraw,
    found: BoxDict,
    zoom: int,
    classes: Sequence[str] | None,
    min_score: float,
) -> None:
    boxes = torch.as_tensor(found["boxes"]).reshape(-1, 4).tolist()
    labels = torch.as_tensor(found.get("labels", [0] * len(boxes))).tolist()
    scores = torch.as_tensor(found["scores"]).tolist() if "scores" in found else [None] * len(boxes)
    shown = [row for row in zip(boxes, labels, scores) if row[2] is None or row[2] >= min_score]
    font = ImageFont.load_default(11)
    for box, label, score in reversed(shown):  # the best score comes first, and ends on top
        red, green, blue = colorsys.hsv_to_rgb(label * 0.618 % 1, 0.7, 255)
        colour = int(red), int(green), int(blue)
        corners = _corners(box, zoom)
        pen.rectangle(corners, outline=colour, width=2)
        if len(shown) <= _MAX_CAPTIONS:
            name = classes[label] if classes is not None and 0 <= label < len(classes) else label
            caption = f" {name} " if score is None else f" {name} {score:.2f} "
            caption = " ".join(caption.splitlines())
            length = pen.textlength(caption, font)
            x, y = max(0, min(corners[0], pen.im.size[0] - length)), max(0, corners[1] - 13)
            pen.rectangle((x, y, x + length, y + 13), fill=colour)
            pen.text((x, y), caption, fill="black", font=font)
