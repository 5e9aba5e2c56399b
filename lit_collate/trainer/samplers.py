"""Which rank reads which images, and in what order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from lit_collate.core.errors import DatasetError

NO_IMAGE = -1
"""The index that stands in for an empty shard, and gives a batch of no images."""


class Draw(int):
    """An index that carries the seed of its augmentation, to whichever worker loads it."""

    seed: int


class TrainSampler(DistributedSampler[int]):
    """Disjoint shards of equal length from one shuffle, which depends on the seed and epoch alone.

    Both samplers extend DistributedSampler so that Lightning leaves them in place; its own pads
    the shards with repeats.
    """

    def __init__(self, dataset: Any, ranks: int, rank: int, batch_size: int, seed: int) -> None:
        super().__init__(dataset, ranks, rank, seed=seed)
        self.count, self.num_samples = len(dataset), len(dataset) // ranks
        if not self.num_samples:
            raise DatasetError(
                f"The training set has {self.count} images, too few for {ranks} rank(s)."
            )
        if self.num_samples % batch_size == 1 and self.num_samples > 1:
            self.num_samples -= 1  # BatchNorm cannot train on a batch of one
        self.skip = 0
        """How many images of the next pass were trained on before a restart."""

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order, seeds = rng.permutation(self.count), rng.integers(2**63, size=self.count)
        for index in order[self.rank :: self.num_replicas][self.skip : self.num_samples]:
            draw = Draw(index)
            draw.seed = int(seeds[index])
            yield draw


class EvalSampler(DistributedSampler[int]):
    """Each image exactly once. Shards are consecutive, so rank after rank they are in order.

    A rank with no image still takes one step: Lightning would skip its whole loop, and the other
    ranks would wait for it for ever.
    """

    def __init__(self, dataset: Any, ranks: int, rank: int) -> None:
        super().__init__(dataset, ranks, rank, shuffle=False)
        start, stop = (-(-len(dataset) * r // ranks) for r in (rank, rank + 1))
        self.indices = range(start, stop) or range(NO_IMAGE, 0)
        self.num_samples = len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)
