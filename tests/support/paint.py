"""Geometry is tested on pixels: paint rectangles, and find the paint under their boxes."""

import numpy as np
import torch

from lit_collate import Augment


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


def assert_all_paint_is_boxed(image, boxes, labels, slack=3):
    """For a mosaic, in which a label may be there many times. The image is in 0..1."""
    image = image.as_subclass(torch.Tensor).float()
    for label, channel in enumerate(image, 1):
        uncovered = channel > 0.8  # the grey of the padding is less, also in a blend
        for x1, y1, x2, y2 in boxes[labels == label].round().int().tolist():
            if min(x2 - x1, y2 - y1) > 2 * slack:
                paint = extent(channel[y1:y2, x1:x2] > 0.2)
                assert paint is not None
                assert np.abs(paint - [0, 0, x2 - x1, y2 - y1]).max() <= slack + 1
            uncovered[max(0, y1 - slack) : y2 + slack, max(0, x1 - slack) : x2 + slack] = False
        assert not uncovered[1:-1, 1:-1].any()  # a box of under a pixel at the border is dropped


def random_augment(rng):
    """Each option is on in about half of the draws. All paint in view keeps its box."""
    options = {"flip": 1, "vflip": 0.5, "scale": (0.5, 1.6), "translate": 0.3, "rotate": 60}
    options |= {"mosaic": 0.8, "mixup": 0.5, "sizes": [64, 96]}
    options |= {"hue": 0.01, "saturation": 0.05, "brightness": 0.1}
    return Augment(**{k: v for k, v in options.items() if rng.random() < 0.5}, min_visibility=0)
