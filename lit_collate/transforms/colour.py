"""Hue, saturation and brightness as one matrix, so that they cost one pass over the pixels."""

import math
import random

import numpy as np

from lit_collate.transforms.augment import Augment

_LUMA = np.array([[0.299, 0.587, 0.114]] * 3)
_GREY_AXIS = np.full((3, 3), 1 / 3)
_QUARTER_TURN = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


def draw_colour(augment: Augment, channels: int, rng: random.Random) -> np.ndarray | None:
    """None for no change. Images that are not RGB change only in brightness."""
    amounts = (augment.hue, augment.saturation, augment.brightness)
    hue, saturation, brightness = (rng.uniform(-most, most) for most in amounts)
    if not any(amounts):
        return None
    matrix = np.eye(channels)
    if channels == 3:
        angle = 2 * math.pi * hue
        turn = (
            _GREY_AXIS + math.cos(angle) * (matrix - _GREY_AXIS) + math.sin(angle) * _QUARTER_TURN
        )
        matrix = (_LUMA + (1 + saturation) * (matrix - _LUMA)) @ turn
    return ((1 + brightness) * matrix).astype(np.float32)
