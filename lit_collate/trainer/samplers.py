"""Which rank reads which images, and in what order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DistributedSampler

from lit_collate.core.errors import DatasetError, plural

NO_IMAGE = -1
"""The index that stands in for an empty shard, and gives a batch of no images."""


class Shard(NamedTuple):
    ranks: int = 1
    rank: int = 0


class Draw(int):
    """An index that carries the seed of its augmentation, to whichever worker loads it."""

    seed: int


class TrainSampler(DistributedSampler[int]):
    """Disjoint shards of equal length from one shuffle, which depends on the seed and epoch alone.

    Both samplers extend DistributedSampler so that Lightning leaves them in place; its own pads
    the shards with repeats.
    """

    def __init__(
        self, dataset: Any, shard: Shard, batch_size: int, seed: int, whole_batches: bool
    ) -> None:
        super().__init__(dataset, shard.ranks, shard.rank, seed=seed)
        self.count, self.num_samples = len(dataset), len(dataset) // shard.ranks
        if not self.num_samples:
            raise DatasetError(f"{self.count} training images are too few for {shard.ranks} ranks.")
        short = self.num_samples % batch_size
        # BatchNorm cannot train on a batch of one.
        if (whole_batches or short == 1) and self.num_samples > batch_size:
            self.num_samples -= short
        if resting := self.count - self.num_samples * shard.ranks:
            rank_zero_info(
                f"For even batches, each epoch leaves out {plural(resting, 'random image')}."
            )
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

    def __init__(self, dataset: Any, shard: Shard) -> None:
        super().__init__(dataset, shard.ranks, shard.rank, shuffle=False)
        start, stop = (-(-len(dataset) * r // shard.ranks) for r in (shard.rank, shard.rank + 1))
        self.indices = range(start, stop) or range(NO_IMAGE, 0)
        self.num_samples = len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)
