"""Choosing between worker processes and threads, and building batches on threads."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from lit_collate.io.parallel import usable_cores

_FEW_CORES = 4
_MAX_WORKERS = 8

Item = TypeVar("Item")
Result = TypeVar("Result")


class Parallelism(NamedTuple):
    """The number of worker processes and of threads. Only one kind is used."""

    workers: int = 0
    threads: int = 0


def local_ranks() -> int:
    """How many ranks torchrun or accelerate has started on this machine."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(count) if count.isdecimal() else 1


def choose_parallelism(
    thread_safe: bool, cached: bool, ranks: int = 1, context: str | None = None
) -> Parallelism:
    """Choose the number of worker processes or of threads, when the user has given none.

    Decoding and resizing release the GIL, so on a few cores threads do the same work without
    passing batches between processes. A cached batch costs less to build than to pass.

    A worker that is not forked runs the user's script again, which needs a main guard and no
    lambdas. So none is started unless the user has named a ``context``.
    """
    cores = usable_cores(ranks)
    if thread_safe and cached:
        return Parallelism()
    default = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    if context is None and default != "fork":
        return Parallelism(threads=min(_MAX_WORKERS, cores) if thread_safe else 0)
    if cores > _FEW_CORES:
        return Parallelism(workers=min(_MAX_WORKERS, cores - 1))
    return Parallelism(threads=cores) if thread_safe else Parallelism(workers=cores)


def prefetch_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """Like ``map``, on threads that work a few items ahead of the consumer."""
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
