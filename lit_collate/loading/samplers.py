"""Which rank reads which images, how often and in what order."""

import math
import random
from collections.abc import Iterator, Sequence, Sized
from typing import cast

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import Dataset, DistributedSampler

from lit_collate.loading.ranks import Shard, current_shard
from lit_collate.loading.store import fits_store, window_order
from lit_collate.problems import INVALID_ARGUMENT, Code, DatasetError

TOO_FEW_IMAGES = Code(
    "too-few-images",
    "error",
    meaning="There are fewer training images than ranks, or a stream ended before its length.",
    fix="Use fewer devices. To leave out an item of a stream, give None and pass `skip_none=True`.",
    raises=DatasetError,
)

NO_IMAGE = -1
"""The index that stands in for an empty shard, and gives a batch of no images."""


class Repeat(int):
    """The index of an image that is repeated, so that all ranks take equally many steps."""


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


def draw_again(index: int, rng: random.Random) -> SeededIndex:
    """Draw another window of an image."""
    again = SeededIndex(index)
    again.seed = rng.getrandbits(63)
    again.epoch_seed = index.epoch_seed if isinstance(index, SeededIndex) else 0
    return again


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


class ShardSampler(DistributedSampler[int]):
    """The base of the samplers that give one rank its images.

    It extends DistributedSampler only so that Lightning does not replace it with that class, which
    pads the shards with repeats that are then scored twice.
    """

    def __init__(self, dataset: Sized, shard: Shard | None, seed: int = 0) -> None:
        """With no ``shard`` it follows the process group, which may be started later."""
        ranks, rank = shard or Shard()
        super().__init__(cast(Dataset[object], dataset), ranks, rank, shuffle=False, seed=seed)
        self._shard = shard

    @property
    def shard(self) -> Shard:
        return self._shard or current_shard()


class TrainSampler(ShardSampler):
    """Disjoint shards of equal length from one shuffle, which the seed and the epoch decide."""

    def __init__(
        self,
        dataset: Sized,
        shard: Shard | None,
        batch_size: int,
        seed: int,
        drop_last: bool,
        draws: np.ndarray | None = None,
    ) -> None:
        """``draws`` is how often an epoch shows each image on average; None is once."""
        super().__init__(dataset, shard, seed)
        self.image_bytes: np.ndarray | None = None
        """The room that each image takes in the store, if the images are tiled."""
        self.batch_size, self.drops_last_batch, self.draws = batch_size, drop_last, draws
        self.count = len(dataset) if draws is None else epoch_length(draws)
        self.skip = 0
        """How many images of the next pass were trained on before a restart."""
        self.is_in_plain_epoch = False
        self.asked_epoch: int | None = None
        """The epoch that a training loop has set for the next pass."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.asked_epoch = epoch

    def __len__(self) -> int:
        if not (length := self.count // self.shard.ranks):
            raise TOO_FEW_IMAGES.exception(
                f"{self.count} training images are too few for {self.shard.ranks} ranks. Use "
                "fewer devices."
            )
        in_last_batch = length % self.batch_size
        # BatchNorm cannot train on a batch of one.
        if (self.drops_last_batch or in_last_batch == 1) and length > self.batch_size:
            return length - in_last_batch
        return length

    @property
    def left_out(self) -> int:
        """How many images, chosen at random, are left out of each epoch."""
        return self.count - len(self) * self.shard.ranks

    def __iter__(self) -> Iterator[int]:
        rng, (ranks, rank) = np.random.default_rng([self.seed, self.epoch]), self.shard
        order = rng.permutation(self.count)
        seeds = rng.integers(2**63, size=self.count)
        images = np.arange(self.count) if self.draws is None else draw_images(self.draws, rng)
        if self.image_bytes is None or fits_store(self.image_bytes):
            own = order[rank::ranks]
        else:  # a rank's share is one run of the order, so that it decodes only its own images
            used = order[: len(self) * ranks]
            own = used[window_order(images[used], self.image_bytes, rng)].reshape(ranks, -1)[rank]
        for draw in own[self.skip : len(self)]:
            seeded = SeededIndex(images[draw])
            seeded.seed, seeded.epoch_seed = int(seeds[draw]), int(seeds[0])
            if self.is_in_plain_epoch:
                seeded.is_in_plain_epoch = True
            yield seeded


class EvalSampler(ShardSampler):
    """Each image exactly once. Shards are consecutive, so rank after rank they are in order.

    A rank with no image still takes one step: Lightning would skip its whole loop, and the other
    ranks would wait for it for ever.
    """

    def __init__(self, dataset: Sized, shard: Shard | None, equal_steps: bool = False) -> None:
        """With ``equal_steps`` a short shard is filled with repeats."""
        super().__init__(dataset, shard)
        self.count, self.equal_steps = len(dataset), equal_steps

    def __len__(self) -> int:
        ranks = self.shard.ranks
        shards = [Shard(ranks, rank) for rank in range(ranks)] if self.equal_steps else [self.shard]
        return max(1, *map(self._own_count, shards))

    def __iter__(self) -> Iterator[int]:
        yield from self._own_indices()
        filler = Repeat(0) if self.equal_steps else NO_IMAGE
        yield from [filler] * (len(self) - self._own_count(self.shard))

    def _own_count(self, shard: Shard) -> int:
        return len(self._range(shard))

    def _own_indices(self) -> Iterator[int]:
        return iter(self._range(self.shard))

    def _range(self, shard: Shard) -> range:
        start, stop = (math.ceil(self.count * (shard.rank + k) / shard.ranks) for k in (0, 1))
        return range(start, stop)


def repeat_factors(labels_per_image: Sequence[Sequence[int]]) -> np.ndarray:
    """How often an epoch shows each image: the square root of how rare its rarest class is.

    This is the repeat-factor sampling of LVIS (Gupta et al., 2019). Its fixed threshold, a class
    in 1 of 1,000 images, does nothing on a small dataset. Here it is the average class's frequency.
    """
    present = [set(labels) for labels in labels_per_image]
    classes, counts = np.unique(
        [label for labels in present for label in labels], return_counts=True
    )
    if not len(classes):
        return np.ones(len(present))
    factor = dict(zip(classes.tolist(), np.sqrt(counts.mean() / counts).tolist()))
    return np.array([max([1.0, *(factor[label] for label in labels)]) for labels in present])


def expected_draws(
    count: int, repeats: np.ndarray | None, weights: ArrayLike | None
) -> np.ndarray | None:
    """Combine repeat factors with relative ``weights``, which do not change an epoch's length."""
    if weights is None:
        return repeats
    weights = np.asarray(weights, np.float64)
    if weights.shape != (count,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise INVALID_ARGUMENT.exception(
            f"sample_weights has the shape {weights.shape}, for {count} images. "
            "Give one finite weight of 0 or more per training image."
        )
    if not weights.any():
        raise INVALID_ARGUMENT.exception(
            "Every one of sample_weights is 0. Give some images a weight."
        )
    repeats = np.ones(count) if repeats is None else repeats
    draws = repeats * weights
    return draws * repeats.sum() / draws.sum()
