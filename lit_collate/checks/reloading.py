"""Loading single samples of a map-style dataset again, in this process, as their loader would."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from lit_collate.checks.batch_forms import inspect_batch
from lit_collate.checks.batch_forms.base import BatchView, SampleView
from lit_collate.checks.user_state import keeping_state
from lit_collate.core.errors import SampleRef
from lit_collate.core.seeding import seeded
from lit_collate.loading.streams import is_stream


class Reloader:
    """It loads until a deadline, and stops early if one more sample would pass that."""

    def __init__(self, load: Callable[[int], BatchView], length: int) -> None:
        self._load, self.length = load, length
        self._deadline = self._last_duration = 0.0

    def allow(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    @property
    def has_time(self) -> bool:
        return time.monotonic() + self._last_duration < self._deadline

    def spread(self, count: int) -> list[int]:
        """Positions from all over the dataset, in an order that is the same in every run."""
        return np.random.default_rng(0).choice(self.length, min(count, self.length), False).tolist()

    def load(self, position: int, seed: int = 0) -> list[SampleView]:
        """Nothing for a sample that fails: the loader itself will raise when it gets there."""
        start = time.monotonic()
        try:
            with seeded(seed):
                samples = self._load(position).samples
        except Exception:
            samples = []
        self._last_duration = time.monotonic() - start
        for sample in samples:
            sample.ref = SampleRef(position, sample.ref.id)
        return samples


@contextmanager
def reloading(loader: Any, box_format: str | None) -> Iterator[Reloader | None]:
    """None for a stream, and for what is neither torch's loader nor fastai's."""
    dataset = getattr(loader, "dataset", None)
    if is_stream(dataset) or not hasattr(dataset, "__len__"):
        yield None
    elif isinstance(loader, DataLoader):
        with keeping_state(dataset, loader.collate_fn):
            yield _reloader(_torch_batch, loader, box_format)
    elif getattr(loader, "indexed", False) and hasattr(loader, "do_item"):
        with keeping_state(loader, device=loader.device):
            loader.before_iter()
            yield _reloader(_fastai_batch, loader, box_format)
    else:
        yield None


def _reloader(
    batch_of: Callable[[Any, int], object], loader: Any, box_format: str | None
) -> Reloader:
    return Reloader(lambda i: inspect_batch(batch_of(loader, i), box_format), len(loader.dataset))


def _torch_batch(loader: Any, position: int) -> object:
    sample = loader.dataset[position]
    return loader.collate_fn(sample if loader.batch_sampler is None else [sample])


def _fastai_batch(loader: Any, position: int) -> object:
    item = loader.do_item(position)
    batch = loader.do_batch(item if loader.prebatched else [item])
    if loader.device is not None and loader.device.type != "cpu":
        batch = tuple(part.to(loader.device) if hasattr(part, "to") else part for part in batch)
    return loader.after_batch(batch)
