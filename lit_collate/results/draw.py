"""Detections on their photograph."""

from collections.abc import Sequence

import torch
from PIL import Image

from lit_collate.core.classes import names_by_label
from lit_collate.core.drawing import as_picture, draw_boxes
from lit_collate.core.types import BoxDict
from lit_collate.data.photographs import ImageLike, open_photograph

_PIXELS_PER_POINT = 45


def draw(
    image: ImageLike, detections: BoxDict, classes: Sequence[str] | None = None
) -> Image.Image:
    """A copy of the photograph, upright and at its own size, with boxes, names and scores on it.

    An installed font is found for each name. With none, the label's number is drawn, and a warning
    gives the legend. More than 30 boxes are drawn without captions.

    Args:
        image: a path, bytes, a PIL image, an array or a tensor.
        detections: one image's ``boxes`` in its own pixels, with any of ``labels``, ``names`` and
            ``scores``. A target serves too.
        classes: the class names, in the order of the labels from 1. None takes the ``names``.

    Example:
        >>> from PIL import Image
        >>> import lit_collate as lc
        >>> found = {"boxes": [[8, 20, 40, 50]], "labels": [1], "scores": [0.9]}
        >>> lc.draw(Image.new("RGB", (80, 60)), found, ["apple"]).size
        (80, 60)
    """
    if not hasattr(detections, "keys"):
        raise TypeError("draw takes the dict of one image's detections. Draw a list one by one.")
    picture = as_picture(open_photograph(image).pixels)
    names: Sequence[str] | None = None if classes is None else names_by_label(classes)
    if names is None and "names" in detections:
        detections, names = _with_own_names(detections)
    font_size = max(11, round(max(picture.size) / _PIXELS_PER_POINT))
    draw_boxes(picture, detections, names, font_size=font_size)
    return picture


def _with_own_names(detections: BoxDict) -> tuple[BoxDict, list[str]]:
    """A class keeps its label, and so its colour, from one picture to the next."""
    names = list(detections["names"])
    labels = torch.as_tensor(detections.get("labels", ())).long().tolist()
    if len(labels) != len(names) or len(set(zip(labels, names))) != len(set(labels)):
        labels = [names.index(name) + 1 for name in names]
    name_of = dict(zip(labels, names))
    classes = [name_of.get(label, "") for label in range(max(labels, default=0) + 1)]
    return {**detections, "labels": labels}, classes
