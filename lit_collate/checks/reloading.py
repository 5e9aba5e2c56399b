"""Loading single samples of a map-style dataset again, as their loader would.

A dataset that is read by workers may change itself as it is read, since each has its own copy. So
it is read in a worker here too. Any other is read in this process, and its state is put back.
"""

import copy
import multiprocessing
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from lit_collate.checks.user_state import keeping_state
from lit_collate.inputs.batch_forms import inspect_batch
from lit_collate.inputs.batch_view import BatchView, SampleView
from lit_collate.inputs.datasets import is_stream
from lit_collate.inputs.seeding import seeded
from lit_collate.loading.collate import DetectionCollate
from lit_collate.loading.mapped import MappedDataset
from lit_collate.problems.messages import SampleRef

Result = TypeVar("Result")
_LONGEST_WAIT = 60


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


def with_reloader(
    loader: Any, box_format: str | None, job: Callable[[Reloader], Result]
) -> Result | None:
    """The job's result. None for a stream, for what is neither torch's loader nor fastai's, and for
    workers that cannot be forked: one that is spawned takes seconds to start."""
    dataset = getattr(loader, "dataset", None)
    is_torchs = isinstance(loader, DataLoader)
    is_fastais = hasattr(loader, "fake_l") and loader.indexed
    if is_stream(dataset) or not hasattr(dataset, "__len__") or not (is_torchs or is_fastais):
        return None
    reloader = _reloader(_torch_batch if is_torchs else _fastai_batch, loader, box_format)
    if (loader if is_torchs else loader.fake_l).num_workers:
        return _in_a_worker(loader, lambda _: job(reloader)) if _can_fork(loader) else None
    roots = (dataset, loader.collate_fn) if is_torchs else (loader,)
    with keeping_state(*roots, device=None if is_torchs else loader.device):
        return job(reloader)


def _can_fork(loader: Any) -> bool:
    context = getattr(loader, "multiprocessing_context", None) or multiprocessing
    return sys.platform == "linux" and context.get_start_method(allow_none=True) != "spawn"


def _in_a_worker(loader: Any, work: Callable[[object], Result]) -> Result | None:
    is_torchs = isinstance(loader, DataLoader)
    one_step = DataLoader(
        loader.dataset if is_torchs else [None],  # type: ignore[arg-type]
        batch_sampler=[[0]],
        num_workers=1,
        collate_fn=work,
        timeout=_LONGEST_WAIT,
        worker_init_fn=loader.worker_init_fn if is_torchs else None,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    try:
        (result,) = one_step
    except Exception:  # if the dataset is at fault, its own loader will say so
        return None
    return result


def _reloader(
    batch_of: Callable[[Any, int], object], loader: Any, box_format: str | None
) -> Reloader:
    return Reloader(lambda i: inspect_batch(batch_of(loader, i), box_format), len(loader.dataset))


def _torch_batch(loader: Any, position: int) -> object:
    sample, collate = loader.dataset[position], loader.collate_fn
    # Augment moves every box, which would hide that a transform ahead of it moved none.
    if isinstance(loader.dataset, MappedDataset):
        pipeline = loader.dataset.pipeline
        collate = replace(pipeline, options=_without_augment(pipeline.options)).collate
    elif isinstance(collate, DetectionCollate):
        collate = copy.copy(collate)
        collate.output = "padded"
        if collate.pipeline.options.augment is not None:
            collate.augment = None
    return collate(sample if loader.batch_sampler is None else [sample])


def _without_augment(options: Any) -> Any:
    options = copy.copy(options)
    options.augment, options.output = None, "padded"
    return options


def _fastai_batch(loader: Any, position: int) -> object:
    if getattr(loader, "augmenting", None) is not None:
        loader = loader.without_augment()
    item = loader.do_item(position)
    batch = loader.do_batch(item if loader.prebatched else [item])
    if loader.device is not None and loader.device.type != "cpu":
        if get_worker_info() is not None:  # a forked process cannot use the device
            return batch
        batch = tuple(part.to(loader.device) if hasattr(part, "to") else part for part in batch)
    return loader.after_batch(batch)
