"""Count the usable cores, show progress, and work through many images, or a few of them."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import Any, TypeVar

from tqdm.auto import tqdm

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # v2, and v1

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_THREADS = 8
_CHUNK = 128
"""How many results may wait in memory."""


def usable_cores(ranks: int = 1) -> int:
    """Count the cores of one of this machine's ``ranks``, by affinity, SLURM and cgroup quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    if (per_task := _from_environment("SLURM_CPUS_PER_TASK")) is not None:
        cores = min(cores, per_task)
    # srun starts each rank as a task with cores of its own. One task's ranks share its cores.
    is_own_task = (
        per_task is not None
        and (_from_environment("SLURM_NTASKS") or ranks) >= ranks
        and "LOCAL_WORLD_SIZE" not in os.environ  # as torchrun sets it
    )
    own = cores if is_own_task else cores // ranks
    quota = _quota()
    return max(1, own if quota is None else min(own, quota if is_own_task else quota // ranks))


def _from_environment(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _quota() -> int | None:
    for names in _QUOTA_FILES:
        try:
            content = " ".join((_CGROUP / name).read_text() for name in names)
            quota, period = map(int, content.split())
        except (OSError, ValueError):  # no such cgroup, or its quota is "max"
            continue
        if quota > 0:
            return math.ceil(quota / period)
    return None


def spread_positions(length: int, count: int) -> list[int]:
    """Choose at most ``count`` evenly spread positions, from the first to the last."""
    count = min(length, count)
    return [round(i * (length - 1) / max(1, count - 1)) for i in range(count)]


def progress_bar(
    title: str,
    items: Iterable[Item] = (),
    *,
    total: int | None = None,
    unit: str = "image",
    delay: float = 0,
) -> "tqdm[Any]":
    """Make a bar that shows in terminals and notebooks, and stays out of redirected logs.

    Iterate over it for the ``items``, or call its ``update``. It appears after ``delay`` seconds.
    """
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return tqdm(
        items,
        title,
        total,
        leave=False,
        unit=unit,
        unit_scale=unit == "B",
        delay=delay,
        disable=False if is_notebook else None,  # None asks whether stderr is a terminal
    )


def map_with_progress(
    work: Callable[[Item], Result], items: Sequence[Item], title: str, unit: str = "image"
) -> Iterator[Result]:
    context = copy_context()  # the threads report to the caller's `dependencies.recording`

    def work_in_context(item: Item) -> Result:
        return context.copy().run(work, item)

    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS), thread_name_prefix="lit-collate")
    with pool, progress_bar(title, total=len(items), unit=unit) as bar:
        for start in range(0, len(items), _CHUNK):
            for result in pool.map(work_in_context, items[start : start + _CHUNK]):
                bar.update()
                yield result
