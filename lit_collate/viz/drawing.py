"""Draw objects on images, with captions in a font that has their script."""

import colorsys
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import compress, repeat
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, features
from torch import Tensor

from lit_collate.io.image_inputs import ImageLike, open_image_input
from lit_collate.problems import INVALID_ARGUMENT, Code, printable
from lit_collate.structures.classes import ClassMap, Rename, checked_rename
from lit_collate.structures.fields import Shapes
from lit_collate.structures.geometry import Size
from lit_collate.structures.pixels import as_float
from lit_collate.structures.resampling import resample
from lit_collate.structures.results import noted_classes, own_names
from lit_collate.structures.shapes import FIELD_SHAPE, describe_misfit, read_shapes
from lit_collate.structures.types import MIN_SCORE, BoxDict
from lit_collate.viz.overlays import Colour, draw_shapes

MISSING_FONT = Code(
    "missing-font",
    "warning",
    meaning="No installed font can draw a class name, so its label's number is drawn.",
    fix="Install a font for that script, such as Noto Sans CJK.",
)

_TILE, _GAP = 256, 4
_COMPARISON_TILE, _TITLE_HEIGHT = 400, 18
_MAX_CAPTIONS = 30
_CROWD_COLOUR = "gray"
_PIXELS_PER_POINT = 45


class Caption(NamedTuple):
    text: str
    font_path: str


class Comparison(NamedTuple):
    """One image with its true boxes and its detections."""

    pixels: Tensor
    truth: BoxDict
    found: BoxDict
    title: str


def draw(
    image: ImageLike,
    detections: BoxDict,
    classes: Sequence[str] | None = None,
    *,
    rename: Rename | None = None,
) -> Image.Image:
    """Draw boxes, names and scores on an upright copy of an image, at its own size.

    An installed font is found for each name. With none, the label's number is drawn, and a warning
    gives the legend. More than 30 boxes are drawn without captions. A crowd or an ignored region is
    a thin grey outline. Masks are translucent, visible keypoints are dots, and ``corners`` are
    drawn in place of the upright boxes.

    Args:
        image: a path, bytes, a PIL image, an array or a tensor.
        detections: one image's ``boxes`` in its own pixels, with any of ``labels``, ``names``,
            ``scores``, ``masks``, ``keypoints`` and ``corners``. A target works too.
        classes: the class names, in the order of the labels from 1. They are used only for labels
            that have no names of their own.
        rename: other names to draw for some classes. None leaves a class out.

    Example:
        >>> from PIL import Image
        >>> import lit_collate as lc
        >>> found = {"boxes": [[8, 20, 40, 50]], "labels": [1], "scores": [0.9]}
        >>> lc.draw(Image.new("RGB", (80, 60)), found, ["apple"]).size
        (80, 60)
    """
    if not hasattr(detections, "keys"):
        message = "draw takes one image's detections, as a dict. Call it once for each image."
        raise INVALID_ARGUMENT.exception(message, kind=TypeError)
    canvas = as_pil(open_image_input(image).pixels)
    names = None if classes is None else ClassMap.of(classes).names
    font_size = max(11, round(max(canvas.size) / _PIXELS_PER_POINT))
    size = canvas.height, canvas.width
    draw_objects(
        canvas, detections, names, size, font_size=font_size, rename=checked_rename(rename)
    )
    return canvas


def draw_grid(
    images: Tensor,
    targets: Sequence[BoxDict],
    predictions: Sequence[BoxDict] | None = None,
    classes: Sequence[str] | None = None,
    min_score: float = MIN_SCORE,
) -> Image.Image:
    """Lay ``(B, C, H, W)`` images out in a grid; small ones are enlarged to keep text legible."""
    size = images.shape[2], images.shape[3]
    height, width = (side * math.ceil(_TILE / max(size)) for side in size)
    tiles = []
    for position, image in enumerate(_displayable(images)):
        tiles.append(tile := as_pil(resample(image, (height, width))))
        if predictions is not None:
            _draw_truth(tile, targets[position], size)
        in_colour = targets if predictions is None else predictions
        draw_objects(tile, in_colour[position], classes, size, min_score)
    columns = len(tiles) if 0 < len(tiles) <= 4 else max(4, math.ceil(math.sqrt(len(tiles))))
    return _lay_out(tiles, (width, height), columns)


def draw_comparisons(comparisons: Iterable[Comparison], classes: Sequence[str]) -> Image.Image:
    """Draw a grid of whole images, each with its true boxes, its detections and a title."""
    tiles, size = [], (_COMPARISON_TILE, _COMPARISON_TILE + _TITLE_HEIGHT)
    for pixels, truth, found, title in comparisons:
        zoom = _COMPARISON_TILE / max(pixels.shape[1:])
        height, width = (max(1, round(side * zoom)) for side in pixels.shape[1:])
        canvas = as_pil(resample(pixels, (height, width)))
        own_size = pixels.shape[1], pixels.shape[2]
        _draw_truth(canvas, truth, own_size)
        draw_objects(canvas, found, classes, own_size)
        tiles.append(tile := Image.new("RGB", size, "white"))
        tile.paste(canvas, (0, _TITLE_HEIGHT))
        font = ImageFont.truetype(default_font(), 13)
        ImageDraw.Draw(tile).text((0, 0), printable(title), fill="black", font=font)
    return _lay_out(tiles, size, math.ceil(math.sqrt(len(tiles))))


def as_pil(pixels: Tensor) -> Image.Image:
    if pixels.dtype != torch.uint8 or len(pixels) != 3:
        pixels = _displayable(pixels[None])[0]
    return Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())


def draw_objects(
    canvas: Image.Image,
    found: BoxDict,
    classes: Sequence[str] | None,
    size: Size,
    min_score: float = -math.inf,
    font_size: int = 11,
    rename: Rename | None = None,
) -> None:
    """Draw each class in its own colour, with captions unless there are many boxes.

    ``size`` is that of the image that the objects lie on, of which the canvas is a scaled copy.
    """
    boxes = torch.as_tensor(found["boxes"]).reshape(-1, 4).tolist()
    shapes, zoom = _shapes_to_draw(found, len(boxes), size), max(canvas.size) / max(size)
    labels, own = _labels_and_classes(found, classes, len(boxes))
    name_of = {
        label: (rename or {}).get(own.name_of(label), own.name_of(label)) for label in labels
    }
    scores = torch.as_tensor(found["scores"]).tolist() if "scores" in found else [None] * len(boxes)
    shown = [
        row
        for row, box, label, score, is_crowd in zip(
            range(len(boxes)), boxes, labels, scores, _crowd_flags(found)
        )
        if name_of[label] is not None
        and not is_crowd
        and all(map(math.isfinite, box))
        and (score is None or score >= min_score)
    ]
    has_captions = len(shown) <= _MAX_CAPTIONS
    names = {labels[row]: str(name_of[labels[row]]) for row in shown}
    captions = _captions(names) if has_captions else {}
    pen, text_height = ImageDraw.Draw(canvas), round(font_size * 1.2)
    for box in compress(boxes, _crowd_flags(found)):
        if all(map(math.isfinite, box)):
            pen.rectangle(_corners(box, zoom), outline=_CROWD_COLOUR)
    width = max(2, font_size // 6)
    for row in reversed(shown):  # the best score comes first, and ends on top
        draw_shapes(canvas, shapes, row, _colour(labels[row]), zoom, width)
        if "corners" not in shapes:
            pen.rectangle(_corners(boxes[row], zoom), outline=_colour(labels[row]), width=width)
    for row in reversed(shown) if has_captions else ():  # no mask covers a caption
        name, font_path = captions[labels[row]]
        font = ImageFont.truetype(font_path, font_size)
        text = f" {name} " if scores[row] is None else f" {name} {scores[row]:.2f} "
        length = pen.textlength(text, font)
        left, top = boxes[row][:2]
        if "corners" in shapes and np.isfinite(corners := shapes["corners"][row]).all():
            left, top = min(corners.tolist(), key=lambda corner: (corner[1], corner[0]))
        x, y = max(0, min(left * zoom, canvas.width - length)), max(0, top * zoom - text_height)
        pen.rectangle((x, y, x + length, y + text_height), fill=_colour(labels[row]))
        pen.text((x, y), text, fill="black", font=font)


def _shapes_to_draw(found: BoxDict, count: int, size: Size) -> Shapes:
    """Read the shapes of ``count`` boxes, and warn of those that do not fit the image."""
    shapes, misfits = read_shapes(found, count, size)
    for name, shape in misfits.items():
        FIELD_SHAPE.warn(
            f"The {name} are not drawn: an image has {describe_misfit(name, shape, count, size)}"
        )
    return shapes


def _colour(label: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618 % 1, 0.7, 255)
    return int(red), int(green), int(blue)


def _draw_truth(canvas: Image.Image, target: BoxDict, size: Size) -> None:
    """Draw thin white outlines, for detections to be drawn over."""
    pen, boxes = ImageDraw.Draw(canvas), target["boxes"].tolist()
    shapes, zoom = _shapes_to_draw(target, len(boxes), size), max(canvas.size) / max(size)
    for row, (box, is_crowd) in enumerate(zip(boxes, _crowd_flags(target))):
        if is_crowd or "corners" not in shapes:
            pen.rectangle(_corners(box, zoom), outline=_CROWD_COLOUR if is_crowd else "white")
        if not is_crowd:
            draw_shapes(canvas, shapes, row, "white", zoom, fills=False)


def _crowd_flags(found: BoxDict) -> Iterable[int]:
    if "iscrowd" not in found:
        return repeat(0)
    return torch.as_tensor(found["iscrowd"]).long().reshape(-1).tolist()


def _lay_out(tiles: Sequence[Image.Image], size: tuple[int, int], columns: int) -> Image.Image:
    width, height = (side + _GAP for side in size)
    rows = max(1, math.ceil(len(tiles) / columns))
    grid = Image.new("RGB", (columns * width - _GAP, rows * height - _GAP), "white")
    for position, tile in enumerate(tiles):
        grid.paste(tile, (position % columns * width, position // columns * height))
    return grid


def _displayable(images: Tensor) -> Tensor:
    """Convert to uint8 RGB. Pixels outside 0..1, such as normalised ones, are rescaled."""
    values = as_float(images.detach().cpu()).nan_to_num()
    values = values[:, :3] if values.shape[1] >= 3 else values[:, :1].expand(-1, 3, -1, -1)
    if values.numel() and (values.min() < 0 or values.max() > 1):
        values = (values - values.min()) / (values.max() - values.min()).clamp(min=1e-6)
    return (values * 255).round().to(torch.uint8)


def _corners(box: list[float], zoom: float) -> tuple[float, float, float, float]:
    x1, y1, x2, y2 = (value * zoom for value in box)
    return x1, y1, max(x1, x2 - 1), max(y1, y2 - 1)


def _labels_and_classes(
    found: BoxDict, classes: Sequence[str] | None, count: int
) -> tuple[list[int], ClassMap]:
    """Prefer the boxes' own names. Labels are kept where possible, and so are the colours."""
    labels = torch.as_tensor(found.get("labels", [0] * count)).long().tolist()
    if (names := own_names(found)) is None or not count:
        own = noted_classes(found)
        if own is None or (classes and all(map(str.isdecimal, own.classes))):
            own = ClassMap(tuple(map(str, classes or ())))
        return labels, own
    if len(set(zip(labels, names))) != len(set(labels)) or min(labels) < 0:
        labels = [names.index(name) + 1 for name in names]
    name_of = dict(zip(labels, names))
    return labels, ClassMap(tuple(name_of.get(label, "") for label in range(max(labels) + 1)))


def captions_for(labels: Iterable[int], classes: Sequence[str]) -> dict[int, Caption]:
    return _captions({label: classes[label] for label in labels})


def _captions(names: Mapping[int, str]) -> dict[int, Caption]:
    """Choose each label's text and font. A name that no font can draw becomes the number."""
    captions, legend = {}, []
    for label in sorted(names):
        name = printable(names[label])
        if (path := _font_with(name)) is None:
            legend.append(f"{label} = {name}")
            captions[label] = Caption(str(label), default_font())
        else:
            captions[label] = Caption(name, path)
    if legend:
        MISSING_FONT.warn(
            f"No installed font can draw these classes, so their numbers are shown: "
            f"{', '.join(legend)}. A font such as Noto Sans CJK may help."
        )
    return captions


@lru_cache(maxsize=1)
def default_font() -> str:
    from matplotlib import font_manager

    return str(font_manager.findfont("DejaVu Sans"))


@lru_cache(maxsize=4096)
def _font_with(text: str) -> str | None:
    """Find a font that can draw the text. matplotlib lists the system's fonts, and brings one."""
    from matplotlib import font_manager

    runs_right_to_left = any(unicodedata.bidirectional(c) in ("R", "AL") for c in text)
    if runs_right_to_left and not features.check("raqm"):  # Pillow would draw it backwards
        return None
    installed = sorted(
        (font.style != "normal", font.weight != 400, font.fname)
        for font in font_manager.fontManager.ttflist
        if not font.name.startswith("Last Resort")  # it has a placeholder for every character
    )
    for path in (default_font(), *(path for *_, path in installed)):
        try:
            font = font_manager.get_font(path)
        except (OSError, RuntimeError):  # removed since matplotlib listed it
            continue
        if all(font.get_char_index(ord(character)) for character in f"{text} 0."):
            return path
    return None
