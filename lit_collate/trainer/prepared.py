"""A user's data set with parsing and augmentation behind it, ready for the collate."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from torchvision.transforms import v2

from lit_collate.core.augment import augment, seeded
from lit_collate.core.batch import DetectionBatch
from lit_collate.core.collate import DetectionCollate
from lit_collate.core.sample import Sample
from lit_collate.data.source import SampleSource
from lit_collate.trainer.samplers import NO_IMAGE, Shard


class DefaultFlip(v2.RandomHorizontalFlip):
    """The default augmentation. The loader knows it, and flips for free during the resize."""


@dataclass
class Preparation:
    """What happens to each sample of one split."""

    collate: DetectionCollate
    training: bool = False
    transform: Callable[..., Any] | None = None

    @property
    def uses_global_rng(self) -> bool:
        return self.transform is not None and not isinstance(self.transform, DefaultFlip)

    def __call__(self, raw: Any, position: int, seed: int) -> Sample:
        sample = self.collate.parse(raw, position)
        if self.training:
            sample.drop_crowds()
        if isinstance(self.transform, DefaultFlip):
            # A flip turns left elbows into right ones, and only the user knows which those are.
            if seed % 2 and "keypoints" not in sample.fields:
                sample.mirror()
        elif self.transform is not None:
            sample = augment(sample, self.transform)
        return sample

    def batch(self, samples: Sequence[Sample | None]) -> DetectionBatch:
        return self.collate.pad([sample for sample in samples if sample is not None])


class PreparedDataset(Dataset[Sample | None]):
    def __init__(self, source: Any, prepare: Preparation) -> None:
        self.source, self.prepare = source, prepare
        self.thread_safe = isinstance(source, SampleSource) and not prepare.uses_global_rng

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Sample | None:
        if index == NO_IMAGE:
            return None
        seed = getattr(index, "seed", None)
        if seed is None:
            seed = int(torch.randint(2**62, ())) if self.prepare.training else 0
        index = int(index)
        if self.thread_safe or not self.prepare.training:
            return self.prepare(self.source[index], index, seed)
        with seeded(seed):  # the data set may draw random numbers of its own
            return self.prepare(self.source[index], index, seed)


class PreparedStream(IterableDataset[Sample | None]):
    """An iterable data set, dealt out to the ranks in turn unless it ``shards_itself``."""

    def __init__(
        self,
        source: Iterable[Any],
        prepare: Preparation,
        shard: Shard,
        batch_size: int,
        seed: int,
        shards_itself: bool,
    ) -> None:
        self.source, self.prepare, self.batch_size = source, prepare, batch_size
        (self.ranks, self.rank), self.shards_itself = shard, shards_itself
        self.seed, self.epoch = seed, 0

    def __iter__(self) -> Iterator[Sample | None]:
        worker = getattr(get_worker_info(), "id", 0)
        rng = np.random.default_rng([self.seed, self.epoch, self.rank, worker])
        count = 0
        pairs = itertools.pairwise(itertools.chain(self._own_share(worker), [None]))
        for count, (current, following) in enumerate(pairs, 1):
            if self.prepare.training and following is None and count % self.batch_size == 1 < count:
                return  # BatchNorm cannot train on a batch of one
            position, raw = current or (0, None)
            with seeded(seed := int(rng.integers(2**63))):
                sample = self.prepare(raw, position, seed)
            yield sample
        if not count and not worker and self.ranks > 1 and not self.prepare.training:
            yield None  # as EvalSampler does for an empty shard

    def _own_share(self, worker: int) -> Iterator[tuple[int, Any]]:
        ranks, rank = (1, 0) if self.shards_itself else (self.ranks, self.rank)
        # Ranks that share out one stream must see it in one order, also if it shuffles itself.
        rng = np.random.default_rng([self.seed, self.epoch, self.rank - rank, worker, 1])
        with seeded(int(rng.integers(2**63))):
            stream = enumerate(self.source)
        while True:
            with seeded(int(rng.integers(2**63))):
                hand = list(itertools.islice(stream, ranks))
            if len(hand) <= (ranks - 1 if self.prepare.training else rank):
                return  # in training, every rank must take the same number of steps
            yield hand[rank]
