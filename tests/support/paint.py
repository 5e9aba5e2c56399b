"""Geometry is tested on pixels: paint rectangles, and find the paint under their boxes."""

import numpy as np
import torch


def painted(rng, size=None, count=None, least=8):
    """A black image with up to three rectangles. That of label k fills channel k - 1."""
    height, width = size or rng.integers(40, 160, 2).tolist()
    image = torch.zeros(3, height, width, dtype=torch.uint8)
    boxes = []
    for channel in range(rng.integers(4) if count is None else count):
        w, h = (int(rng.integers(least, side // 2 + least)) for side in (width, height))
        x, y = int(rng.integers(width - w + 1)), int(rng.integers(height - h + 1))
        image[channel, y : y + h, x : x + w] = 255
        boxes.append([x, y, x + w, y + h])
    labels = torch.arange(len(boxes)) + 1
    return image, {"boxes": torch.tensor(boxes).float().reshape(-1, 4), "labels": labels}


def extent(mask):
    """The box around a mask's pixels, or None."""
    ys, xs = np.nonzero(np.asarray(mask))
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) if len(xs) else None


def assert_on_paint(image, boxes, labels, tolerance=1.0):
    """No box off its paint, no paint without a box, and no box without paint."""
    image = image.as_subclass(torch.Tensor)
    image = image / 255 if image.dtype == torch.uint8 else image
    box_of = dict(zip(labels.tolist(), np.array(boxes.tolist()).reshape(-1, 4)))
    assert len(box_of) == len(labels)
    for label, channel in enumerate(image, 1):
        paint, box = extent(channel > 0.5), box_of.get(label)
        if paint is not None and box is not None:
            assert np.abs(paint - box).max() <= tolerance, (label, paint, box)
        elif (alone := box if paint is None else paint) is not None:
            assert (alone[2:] - alone[:2]).min() <= tolerance, (label, paint, box)
