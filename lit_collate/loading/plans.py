"""Which images, seeds and canvas make each batch, on each rank and in each epoch."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import DistributedSampler

from lit_collate.loading.ranks import Shard, current_shard
from lit_collate.problems import INVALID_ARGUMENT, Code, DatasetError
from lit_collate.structures.geometry import Size

TOO_FEW_IMAGES = Code(
    "too-few-images",
    "error",
    meaning="There are fewer training images than ranks, or a stream ended before its length.",
    fix="Use fewer devices. To leave out an item of a stream, give None and pass `skip_none=True`.",
    raises=DatasetError,
)

T = TypeVar("T")

_BLOCKS_AT_ONCE = 4


@dataclass(frozen=True)
class BatchPlan:
    """All that a thread or a worker needs to build one batch."""

    images: list[int]
    """Their positions in the dataset."""
    seeds: list[int] | None = None
    """Of each image's augmentation, in training."""
    is_repeat: bool = False
    """Whether it only keeps this rank in step with the others, and so is not to be scored."""
    is_plain: bool = False
    """Whether it goes without mosaic and mixup."""
    epoch_seed: int = 0
    """The same for a whole epoch, so that the windows of an image can share one load of it."""
    upcoming: Sequence[int] = field(default=(), compare=False)
    """One image of each of the blocks that training starts to read next. It changes no batch."""

    def __iter__(self) -> Iterator[int]:
        return iter(self.images)

    def __len__(self) -> int:
        return len(self.images)

    def seeded_images(self) -> list[tuple[int, int | None]]:
        seeds: Sequence[int | None] = self.seeds or [None] * len(self)
        return list(zip(self.images, seeds))


class Blocks(NamedTuple):
    """Which draws are cheap to read together: a pack's chunk, or the windows of a large image."""

    of_image: np.ndarray
    """The number of each image's block."""
    sizes: np.ndarray
    """The room that each block takes while it is being read."""
    room: float
    """How much of that may be in use at once."""

    @classmethod
    def of_runs(cls, lengths: Sequence[int], at_once: int = _BLOCKS_AT_ONCE) -> Self:
        """Runs of consecutive images, such as chunks. Batches mix up to ``at_once`` of them."""
        return cls(np.repeat(np.arange(len(lengths)), lengths), np.ones(len(lengths)), at_once)

    def share(self, images: np.ndarray, shard: Shard, rng: np.random.Generator) -> np.ndarray:
        """The positions in ``images`` of one rank's draws, in the order in which to read them.

        The blocks are laid end to end in a random order, and each rank takes one stretch. It
        reads that in groups of blocks that fill the room, and shuffles within each group.
        """
        places = rng.permutation(len(self.sizes))[self.of_image[images]]
        own = np.argsort(places, kind="stable").reshape(shard.ranks, -1)[shard.rank]
        _, first, block = np.unique(places[own], return_index=True, return_inverse=True)
        sizes = self.sizes[self.of_image[images[own[first]]]]
        groups = math.ceil(sizes.sum() / self.room)
        group = (np.cumsum(sizes) - sizes / 2) * groups // sizes.sum()
        return own[np.lexsort((rng.random(len(own)), group[block]))]

    def first_reads(self, images: np.ndarray) -> np.ndarray:
        """The positions in ``images`` at which a block is read for the first time."""
        return np.sort(np.unique(self.of_image[images], return_index=True)[1])


class BlockSource(ABC):
    """A map-style source whose images are best read block by block."""

    @abstractmethod
    def blocks(self) -> Blocks: ...

    @abstractmethod
    def draw_near(self, image: int, rng: random.Random) -> int:
        """Draw an image from the block of another."""

    @abstractmethod
    def look_ahead(self, plan: BatchPlan) -> None:
        """Start to fetch the blocks that come after a batch."""


@dataclass(eq=False, repr=False)
class PlanSampler(DistributedSampler[BatchPlan]):
    """The plans of one rank's batches. The seed and the epoch decide them.

    In training, the ranks take equal shares of one shuffle. Otherwise they take consecutive
    shares, which hold each image exactly once. With ``canvases``, batches are of like shape.

    It extends DistributedSampler only so that Lightning does not replace it with that class, which
    pads the shares with repeats that are then scored twice.
    """

    count: int
    """How many images there are."""
    batch_size: int
    _: KW_ONLY
    training: bool
    shard: Shard | None = None
    """None follows the process group, which may be started later."""
    seed: int = 0
    epoch: int = 0
    smallest_batch: int = 2
    """A shorter last batch of training is left out. BatchNorm cannot train on one image."""
    order: Sequence[int] | None = None
    """The ``count`` images to take in turn, if the user has chosen them."""
    draws: np.ndarray | None = None
    """How often an epoch shows each image on average; None is once."""
    blocks: Blocks | None = None
    canvases: Sequence[Size] | None = None
    """Each image's own canvas, for ``rect=True``. A batch that is scored never mixes two."""
    keeps_order: bool = False
    """Whether only neighbours of like shape may share a batch."""
    equal_steps: bool = False
    """Whether a rank that is a step short in evaluation repeats an image."""
    is_plain: bool = False
    skip: int = 0
    """How many batches of this epoch were trained on before a restart."""
    asked_epoch: int | None = None
    """The epoch that a training loop has set for the next pass."""

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.asked_epoch = epoch

    def __len__(self) -> int:
        if self.training:
            return math.ceil(self._trained_per_rank() / self.batch_size)
        ranks, rank = self._shard()
        counted = Shard(ranks, 0 if self.equal_steps else rank)  # no share exceeds the first
        # Lightning skips the loop of a rank with no step, and the others would wait for ever.
        return max(1, len(self._scored_batches(counted)))

    def __iter__(self) -> Iterator[BatchPlan]:
        # As a generator this starts at the first batch, once the loader has set the epoch.
        yield from self._training_plans() if self.training else self._scoring_plans()

    @property
    def left_out(self) -> int:
        """How many draws, chosen at random, are left out of each training epoch."""
        return self._epoch_length() - self._trained_per_rank() * self._shard().ranks

    def _shard(self) -> Shard:
        return self.shard or current_shard()

    def _epoch_length(self) -> int:
        return self.count if self.draws is None else epoch_length(self.draws)

    def _trained_per_rank(self) -> int:
        total, ranks = self._epoch_length(), self._shard().ranks
        if not (length := total // ranks):
            raise TOO_FEW_IMAGES.exception(
                f"{total} training images are too few for {ranks} ranks. Use fewer devices."
            )
        in_last_batch = length % self.batch_size
        if in_last_batch < self.smallest_batch and length > self.batch_size:
            return length - in_last_batch
        return length

    def _training_plans(self) -> Iterator[BatchPlan]:
        # A resumed run relies on these very draws, in this order.
        rng, shard = np.random.default_rng([self.seed, self.epoch]), self._shard()
        order = rng.permutation(self._epoch_length())
        seeds = rng.integers(2**63, size=len(order))
        images = np.arange(self.count) if self.draws is None else draw_images(self.draws, rng)
        if self.order is not None:
            images, order = np.asarray(self.order), np.arange(self.count)
        used = order[: len(order) - self.left_out]
        if self.blocks is None:
            own = used[shard.rank :: shard.ranks]
        else:
            own = used[self.blocks.share(images[used], shard, rng)]
        if self.canvases is not None and not self.keeps_order:
            own = own[_by_shape(np.asarray(self.canvases)[images[own]], self.batch_size, rng)]
        plan = BatchPlan([], is_plain=self.is_plain, epoch_seed=int(seeds[0]))
        own = own[self.skip * self.batch_size :]
        first_reads = own[:0] if self.blocks is None else self.blocks.first_reads(images[own])
        for start in range(0, len(own), self.batch_size):
            batch = own[start : start + self.batch_size]
            ahead = first_reads[np.searchsorted(first_reads, start) :][:_BLOCKS_AT_ONCE]
            plan = replace(plan, upcoming=tuple(images[own[ahead]].tolist()))
            yield replace(plan, images=images[batch].tolist(), seeds=seeds[batch].tolist())

    def _scoring_plans(self) -> Iterator[BatchPlan]:
        batches = self._scored_batches(self._shard())
        yield from (BatchPlan(list(map(int, images))) for images in batches)
        repeats = self.equal_steps and self.count > 0
        for _ in range(len(batches), len(self)):
            yield BatchPlan([0], is_repeat=True) if repeats else BatchPlan([])

    def _scored_batches(self, shard: Shard) -> Sequence[Sequence[int]]:
        images = range(self.count) if self.order is None else self.order[: self.count]
        size = self.batch_size
        if self.canvases is not None:  # shares of the images could differ by many batches
            return _share(_by_canvas(images, self.canvases, size, self.keeps_order), shard)
        own = _share(images, shard)
        return [own[first : first + size] for first in range(0, len(own), size)]


def _share(whole: Sequence[T], shard: Shard) -> Sequence[T]:
    start, stop = (math.ceil(len(whole) * (shard.rank + k) / shard.ranks) for k in (0, 1))
    return whole[start:stop]


def _by_canvas(
    images: Sequence[int], canvases: Sequence[Size], batch_size: int, keeps_order: bool
) -> list[list[int]]:
    """Batches that each have one canvas, in the order of their first images."""
    batches: list[list[int]] = []
    latest: dict[Size, list[int]] = {}
    for image in images:
        batch = latest.get(canvases[image])
        if not batch or len(batch) == batch_size or (keeps_order and batch is not batches[-1]):
            batch = latest[canvases[image]] = []
            batches.append(batch)
        batch.append(image)
    return batches


def _by_shape(canvases: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """A new order for shuffled images, in which each full batch is of like shape.

    They are sorted from wide to tall and cut into batches, which are shuffled. So every batch is
    as full as it was, and the few that mix shapes get a canvas that holds them all.
    """
    full = len(canvases) - len(canvases) % batch_size
    wide_to_tall = np.argsort(canvases[:full, 0] / canvases[:full, 1], kind="stable")
    batches = rng.permutation(wide_to_tall.reshape(-1, batch_size))
    return np.concatenate([batches.ravel(), np.arange(full, len(canvases))])


def draw_image(count: int, draws: np.ndarray | None, rng: random.Random) -> tuple[int, int]:
    """Draw one more image and its seed, outside the epoch's order."""
    generator = np.random.default_rng(rng.getrandbits(63))
    image = generator.choice(count, p=None if draws is None else draws / draws.sum())
    return int(image), rng.getrandbits(63)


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
