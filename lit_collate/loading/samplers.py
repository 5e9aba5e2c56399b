"""What fastai's loader samples with."""

import random

import numpy as np


class SeededIndex(int):
    """An index that carries the seed of its augmentation, to whichever worker loads it."""

    seed: int
    is_in_plain_epoch = False
    epoch_seed = 0
    """The same for all windows of an epoch, so that they can share one load of their image."""


def draw_index(length: int, draws: np.ndarray | None, rng: random.Random) -> SeededIndex:
    """Draw one more image, outside the epoch's order."""
    generator = np.random.default_rng(rng.getrandbits(63))
    index = SeededIndex(generator.choice(length, p=None if draws is None else draws / draws.sum()))
    index.seed = rng.getrandbits(63)
    return index
