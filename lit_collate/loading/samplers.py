"""Which rank reads which images, and in what order."""

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from lit_collate.core.errors import DatasetError

NO_IMAGE = -1
"""The index that stands in for an empty shard, and gives a batch of no images."""


class Shard(NamedTuple):
    ranks: int = 1
    rank: int = 0


class SeededIndex(int):
    """An index that carries the seed of its augmentation, to whichever worker loads it."""

    seed: int
    is_in_plain_epoch = False


def draw_index(length: int, draws: np.ndarray | None, rng: random.Random) -> SeededIndex:
    """One more image, outside the epoch's order."""
    generator = np.random.default_rng(rng.getrandbits(63))
    index = SeededIndex(generator.choice(length, p=None if draws is None else draws / draws.sum()))
    index.seed = rng.getrandbits(63)
    return index


def epoch_length(draws: np.ndarray) -> int:
    return round(draws.sum())


def draw_images(draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One epoch's images, unshuffled. One with 2.3 ``draws`` is there 2 or 3 times.

    The fractions are laid end to end in a random order and picked at even steps, so that every
    epoch has the same length.
    """
    whole = np.floor(draws + 1e-9).astype(np.int64)
    certain = np.repeat(np.arange(len(draws)), whole)
    remaining = epoch_length(draws) - len(certain)
    order = rng.permutation(len(draws))
    ends = np.cumsum((draws - whole).clip(min=0)[order])
    steps = (np.arange(remaining) + rng.random()) * ends[-1] / max(remaining, 1)
    return np.concatenate([certain, order[np.searchsorted(ends, steps, side="right")]])


class TrainSampler(DistributedSampler[int]):
    """Disjoint shards of equal length from one shuffle, which depends on the seed and epoch alone.

    Both samplers extend DistributedSampler so that Lightning leaves them in place; its own pads
    the shards with repeats.
    """

    def __init__(
        self,
        dataset: Any,
        shard: Shard,
        batch_size: int,
        seed: int,
        drop_last: bool,
        draws: np.ndarray | None = None,
    ) -> None:
        """``draws`` is how often an epoch shows each image on average; None is once."""
        super().__init__(dataset, shard.ranks, shard.rank, seed=seed)
        self.draws = draws
        self.count = len(dataset) if draws is None else epoch_length(draws)
        self.num_samples = self.count // shard.ranks
        if not self.num_samples:
            raise DatasetError(f"{self.count} training images are too few for {shard.ranks} ranks.")
        in_last_batch = self.num_samples % batch_size
        # BatchNorm cannot train on a batch of one.
        if (drop_last or in_last_batch == 1) and self.num_samples > batch_size:
            self.num_samples -= in_last_batch
        self.left_out = self.count - self.num_samples * shard.ranks
        """How many random images each epoch goes without."""
        self.skip = 0
        """How many images of the next pass were trained on before a restart."""
        self.is_in_plain_epoch = False

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(self.count)
        seeds = rng.integers(2**63, size=self.count)
        images = np.arange(self.count) if self.draws is None else draw_images(self.draws, rng)
        for draw in order[self.rank :: self.num_replicas][self.skip : self.num_samples]:
            seeded = SeededIndex(images[draw])
            seeded.seed = int(seeds[draw])
            if self.is_in_plain_epoch:
                seeded.is_in_plain_epoch = True
            yield seeded


class EvalSampler(DistributedSampler[int]):
    """Each image exactly once. Shards are consecutive, so rank after rank they are in order.

    A rank with no image still takes one step: Lightning would skip its whole loop, and the other
    ranks would wait for it for ever.
    """

    def __init__(self, dataset: Any, shard: Shard) -> None:
        super().__init__(dataset, shard.ranks, shard.rank, shuffle=False)
        start = math.ceil(len(dataset) * shard.rank / shard.ranks)
        stop = math.ceil(len(dataset) * (shard.rank + 1) / shard.ranks)
        self.indices = range(start, stop) if stop > start else [NO_IMAGE]
        self.num_samples = len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)
