"""Spreading the work on images over the cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
Result = TypeVar("Result")
_FEW_CORES = 4
_MOST_WORKERS = 8


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallelism(thread_safe: bool, cached: bool, ranks: int = 1) -> tuple[int, int]:
    """How many worker processes and how many threads to load with. One of the two is 0.

    Decoding and resizing release the GIL, so on a few cores threads do the same work without
    passing batches between processes. A cached batch costs less to build than to pass at all.
    """
    cores = max(1, usable_cores() // ranks)
    if thread_safe and cached:
        return 0, 0
    if thread_safe and cores <= _FEW_CORES:
        return 0, cores
    return min(_MOST_WORKERS, cores if cores <= _FEW_CORES else cores - 1), 0


def ahead(work: Callable[[T], Result], items: Iterable[T], threads: int) -> Iterator[Result]:
    """``map`` on threads that keep a little ahead of the consumer."""
    if not threads:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="lit-collate")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_threads(work: Callable[[T], Result], items: Sequence[T], title: str) -> Iterable[Result]:
    """`ahead` on all cores, with a progress bar."""
    results = ahead(work, items, min(usable_cores(), _MOST_WORKERS))
    return tqdm(results, title, total=len(items), leave=False, unit="image")
