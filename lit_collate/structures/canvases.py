"""The canvases of ``rect=True``: a letterbox's canvas, with most of its padding cut off.

An image keeps the scale and the place that it has on the whole canvas.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.geometry import Mode, Size

STRIDE = 32
_COMMON_SHAPES = ((9, 16), (2, 3), (3, 4), (1, 1), (4, 3), (3, 2), (16, 9))


def check_rect(size: Size | None, mode: Mode) -> None:
    """Refuse ``rect=True`` where there is no letterbox to cut."""
    if size is None or mode != "letterbox":
        found = "size=None has no canvas" if size is None else f"mode={mode!r} has no padding"
        raise INVALID_ARGUMENT.exception(
            f"rect=True cuts the padding off a letterbox, and {found}. Give a size with "
            "mode='letterbox', or pass rect=False."
        )


@lru_cache
def rect_canvases(size: Size) -> tuple[Size, ...]:
    """The few canvases that ``size`` is cut to, from the smallest to ``size`` itself."""
    canvases = {size}
    for shape in _COMMON_SHAPES:
        zoom = min(size[0] * shape[1], size[1] * shape[0])
        height, width = (math.ceil(zoom / (side * STRIDE)) * STRIDE for side in shape[::-1])
        canvases.add((min(height, size[0]), min(width, size[1])))
    return tuple(sorted(canvases, key=lambda canvas: (math.prod(canvas), canvas)))


def rect_canvas(images: Iterable[Size], size: Size) -> Size:
    """The smallest canvas that holds each of these images at the scale that ``size`` gives it."""
    height, width = size
    sizes = set(images)
    return next(
        (tall, wide)
        for tall, wide in rect_canvases(size)
        if all(min(tall * w, wide * h) == min(height * w, width * h) for h, w in sizes)
    )


def own_canvases(images: Sequence[Size], size: Size) -> list[Size]:
    """The canvas that each of these images has alone."""
    canvas_of = {image: rect_canvas([image], size) for image in set(images)}
    return [canvas_of[image] for image in images]
