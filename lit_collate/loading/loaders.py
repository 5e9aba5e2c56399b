"""DataLoaders that can use threads, and resume in the middle of an epoch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from lit_collate.loading.ranks import (
    current_shard,
    fingerprint,
    gather_from_ranks,
    require_same_on_all_ranks,
)
from lit_collate.loading.samplers import TrainSampler
from lit_collate.loading.streams import MappedStream
from lit_collate.loading.workers import prefetch_map
from lit_collate.structures.batch import DetectionBatch


class EpochPosition(NamedTuple):
    epoch: int
    batches_done: int = 0


class ThreadedLoader(DataLoader[Any]):
    """With ``threads``, and no workers, whole batches are built on threads of this process."""

    def __init__(self, dataset: Dataset[Any], threads: int = 0, **kwargs: Any) -> None:
        super().__init__(dataset, **kwargs)
        self.threads = threads

    def __iter__(self) -> Iterator[DetectionBatch]:  # type: ignore[override]
        if isinstance(self.dataset, MappedStream) and self.dataset.follows_ranks:
            self.dataset.shard = current_shard()
        if not self.threads or self.batch_sampler is None:
            return super().__iter__()
        pins = self.pin_memory and torch.cuda.is_available()
        build = partial(self._build, device=torch.cuda.current_device() if pins else None)
        return prefetch_map(build, self.batch_sampler, self.threads)

    def _build(self, indices: list[int], device: int | None) -> DetectionBatch:
        batch = self.collate_fn([self.dataset[index] for index in indices])
        if device is None:
            return batch
        with torch.cuda.device(device):  # a new thread starts on device 0, whatever the rank
            return batch.pin_memory()


class TrainLoader(ThreadedLoader):
    """Reshuffled on each pass, and able to start in the middle of one."""

    find_start: Callable[["TrainLoader"], EpochPosition | None] | None = None
    """Says where a pass starts, when a training loop that can resume drives this loader."""
    is_plain_epoch: Callable[["TrainLoader", int], bool] | None = None
    """Says whether an epoch is one of `Augment`'s plain last ones."""
    split_to_compare: Any = None
    """Set if no Trainer has made the ranks agree on the seed and on this dataset."""
    _epoch = -1

    def __iter__(self) -> Iterator[DetectionBatch]:  # type: ignore[override]
        # As a generator this starts at the first batch. Lightning calls iter() earlier than that,
        # at times before it has restored its own progress.
        start = self.find_start(self) if self.find_start else None
        asked = getattr(self.sampler, "asked_epoch", None)
        self._epoch, to_skip = start or EpochPosition(self._epoch + 1 if asked is None else asked)
        if self.split_to_compare is not None and current_shard().ranks > 1:
            self._agree_with_ranks()
        is_plain = self.is_plain_epoch is not None and self.is_plain_epoch(self, self._epoch)
        if isinstance(self.dataset, MappedStream):
            self.dataset.epoch, self.dataset.is_in_plain_epoch = self._epoch, is_plain
        elif isinstance(self.sampler, TrainSampler):  # it skips without loading anything
            self.sampler.epoch, self.sampler.asked_epoch = self._epoch, None
            self.sampler.is_in_plain_epoch = is_plain  # each index takes it to the workers
            self.sampler.skip = to_skip * (self.batch_size or 1)
            to_skip = 0
        yield from itertools.islice(super().__iter__(), to_skip, None)

    def _agree_with_ranks(self) -> None:
        require_same_on_all_ranks("train", fingerprint(self.split_to_compare))
        seeded: Any = self.dataset if isinstance(self.dataset, MappedStream) else self.sampler
        if hasattr(seeded, "seed"):
            seeded.seed = gather_from_ranks(seeded.seed)[0]
        self.split_to_compare = None


class ResumingLoader(TrainLoader):
    """These two methods tell Lightning that the loader resumes. The position itself is in the data
    module's state, which is restored before any loader is built; a loader's may come too late."""

    def state_dict(self) -> dict[str, object]:
        return {}

    def load_state_dict(self, state: dict[str, object]) -> None:
        pass
