"""DataLoaders that can use threads, and resume in the middle of an epoch."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from lit_collate.data.parallel import ahead
from lit_collate.trainer.prepared import PreparedStream
from lit_collate.trainer.samplers import TrainSampler


class ThreadedLoader(DataLoader[Any]):
    """With ``threads``, and no workers, whole batches are built on threads of this process."""

    def __init__(self, dataset: Any, threads: int = 0, **kwargs: Any) -> None:
        super().__init__(dataset, **kwargs)
        self.threads = threads

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not self.threads or self.batch_sampler is None:
            return super().__iter__()
        pins = self.pin_memory and torch.cuda.is_available()
        build = partial(self._build, device=torch.cuda.current_device() if pins else None)
        return ahead(build, self.batch_sampler, self.threads)

    def _build(self, indices: list[int], device: int | None) -> Any:
        batch = self.collate_fn([self.dataset[index] for index in indices])
        if device is None:
            return batch
        with torch.cuda.device(device):  # a new thread starts on device 0, whatever the rank
            return batch.pin_memory()


class TrainLoader(ThreadedLoader):
    """Reshuffled on each pass, and able to start in the middle of one."""

    begin_pass: Callable[["TrainLoader"], tuple[int, int] | None] | None = None
    """Gives the epoch and the number of batches to pass over, when a Trainer drives this loader."""
    _epoch = -1

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # As a generator this starts at the first batch. Lightning calls iter() earlier than that,
        # at times before it has restored its own progress.
        place = self.begin_pass(self) if self.begin_pass else None
        self._epoch, done = place or (self._epoch + 1, 0)
        if isinstance(self.dataset, PreparedStream):
            self.dataset.epoch = self._epoch
        elif isinstance(self.sampler, TrainSampler):
            self.sampler.set_epoch(self._epoch)
            self.sampler.skip, done = done * (self.batch_size or 1), 0
        yield from itertools.islice(super().__iter__(), done, None)

    # These two tell Lightning that the loader resumes. The place itself is in the data module's
    # state, which is restored before any loader is built; a loader's own state may come too late.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
