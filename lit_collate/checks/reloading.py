"""Loading single samples again, with no effect on training.

A dataset or a transform may change itself as it is read: it may count its calls, keep past images
or hold a generator. So users' code is run in a forked process, whose changes end with it.
"""

import copy
import multiprocessing
import os
import stat
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lit_collate.inputs.batch_forms import inspect_batch
from lit_collate.inputs.batch_view import BatchView, SampleView
from lit_collate.inputs.datasets import is_stream
from lit_collate.inputs.seeding import seeded
from lit_collate.loading.collate import DetectionCollate
from lit_collate.loading.mapped import MappedDataset
from lit_collate.problems import SampleRef
from lit_collate.structures.types import BoxFormat

Result = TypeVar("Result")
_TIMEOUT_SECONDS = 30
"""A forked process hangs if it needs a lock that another thread held when it was forked."""


class Reloader:
    """Loads samples by position, and tells whether there is time for one more."""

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
        """Load one position. A failure gives no samples: the loader raises it in its turn."""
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
    loader: object, box_format: BoxFormat | None, job: Callable[[Reloader], Result]
) -> Result | None:
    """Run a job on a loader's samples. None if they cannot be loaded without side effects."""
    if (reloader := make_reloader(loader, box_format)) is None:
        return None
    if runs_only_our_code(loader) and not _has_workers(loader):
        return job(reloader)  # there is no state to change, and its threads may be running
    return run_forked(partial(job, reloader), loader)


def make_reloader(loader: Any, box_format: BoxFormat | None) -> Reloader | None:
    """None for a stream, and for a loader that is neither torch's nor fastai's."""
    if isinstance(loader, DataLoader):
        batch_of = _torch_batch
    elif hasattr(loader, "fake_l") and loader.indexed:
        batch_of = _fastai_batch
    else:
        return None
    if is_stream(loader.dataset) or not hasattr(loader.dataset, "__len__"):
        return None
    return Reloader(lambda i: inspect_batch(batch_of(loader, i), box_format), len(loader.dataset))


def runs_only_our_code(loader: object) -> bool:
    dataset = dataset_of(loader)
    return isinstance(dataset, MappedDataset) and dataset.thread_safe


def dataset_of(loader: object) -> object:
    """The frameworks take any iterable as a loader, so there may be none."""
    return getattr(loader, "dataset", None)


def can_fork(loader: object = None) -> bool:
    """Whether forking is safe: on Linux, unless the loader's own workers avoid it."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False  # a daemonic process may have no children
    context = getattr(loader, "multiprocessing_context", None) or multiprocessing
    return not _has_workers(loader) or context.get_start_method(allow_none=True) != "spawn"


def run_forked(job: Callable[[], Result], loader: object = None) -> Result | None:
    """Run a job in a forked worker, set up as those of ``loader``. None if that fails."""
    if not can_fork(loader):
        return None
    dataset: Dataset[object] | list[None] = [None]
    users_setup = None
    if isinstance(loader, DataLoader) and loader.num_workers and loader.worker_init_fn:
        dataset, users_setup = loader.dataset, loader.worker_init_fn  # it may ask for the dataset

    def set_up(worker_id: int) -> None:
        _detach_handles(inherited)
        warnings.simplefilter("ignore")  # the real loader gives them
        if users_setup is not None:
            users_setup(worker_id)

    try:
        inherited = _open_handles()
        (result,) = DataLoader(
            dataset,  # type: ignore[arg-type]
            batch_sampler=[[0]],
            num_workers=1,
            collate_fn=lambda _: job(),
            timeout=_TIMEOUT_SECONDS,
            worker_init_fn=set_up,
            multiprocessing_context="fork",
            generator=torch.Generator(),  # or it would draw from the global one
        )
    except Exception:  # if the dataset is at fault, its own loader will raise
        return None
    return result


def run_forked_if_possible(job: Callable[[], Result], loader: object = None) -> Result | None:
    """`run_forked`, or else run it here. For use when no training is going on."""
    return run_forked(job, loader) if can_fork(loader) else job()


def _has_workers(loader: object) -> bool:
    return bool(getattr(getattr(loader, "fake_l", loader), "num_workers", 0))


def _open_handles() -> dict[int, os.stat_result]:
    """The files, sockets and pipes that this process has open, apart from the standard streams."""
    handles = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # it has been closed since
            status = os.fstat(descriptor)
            kind = stat.S_IFMT(status.st_mode)
            if descriptor > 2 and kind in (stat.S_IFREG, stat.S_IFSOCK, stat.S_IFIFO):
                handles[descriptor] = status
    return handles


def _detach_handles(handles: dict[int, os.stat_result]) -> None:
    """Stop sharing the parent's handles, through which a read would move the parent's position.

    A readable file is opened again, read-only. A log, a socket or a pipe leads nowhere afterwards.
    """
    for descriptor, status in handles.items():
        with suppress(OSError):
            if not os.path.samestat(os.fstat(descriptor), status):
                continue  # the number has been reused, perhaps for the worker's own queue
            link = f"/proc/self/fd/{descriptor}"  # its permissions are the handle's mode
            if stat.S_ISREG(status.st_mode) and os.lstat(link).st_mode & stat.S_IRUSR:
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            else:
                own = os.open(os.devnull, os.O_RDWR)
            os.dup2(own, descriptor)
            os.close(own)


def _torch_batch(loader: Any, position: int) -> object:
    dataset, collate = loader.dataset, loader.collate_fn
    # Augment and windows are left out: they move every box, which would hide that another
    # transform does not.
    if isinstance(dataset, MappedDataset):
        dataset, options = copy.copy(dataset), copy.copy(dataset.pipeline.options)
        options.augment = options.tile_side = None
        dataset.pipeline = replace(dataset.pipeline, options=options)
        collate = dataset.pipeline.collate
    elif isinstance(collate, DetectionCollate):
        collate = copy.copy(collate)
        collate.output = "padded"
        if collate.pipeline.options.augment is not None:
            collate.augment = None
    sample = dataset[position]
    return collate(sample if loader.batch_sampler is None else [sample])


def _fastai_batch(loader: Any, position: int) -> object:
    if getattr(loader, "augmentation", None) is not None:
        loader = loader.without_augment()
    item = loader.do_item(position)
    batch = loader.do_batch(item if loader.prebatched else [item])
    steps = loader.after_batch
    if torch.device(loader.device or "cpu").type != "cpu":
        # A forked process cannot use the device, on which Normalize keeps its mean and std.
        steps = copy.copy(steps)
        steps.fs = [step for step in steps.fs if type(step).__name__ != "Normalize"]
    return steps(batch)
