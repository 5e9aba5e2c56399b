"""Choosing between worker processes and threads, and building batches on threads."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, TypeVar

from torch.utils.data import get_worker_info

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


def end_with_main_process() -> None:
    """Make this worker, if it is one, exit when the main process is killed.

    torch's own check is not enough: a worker then waits for ever to hand over its last batch.
    """
    if get_worker_info() is not None:
        _watch_parent(os.getpid())


@cache
def _watch_parent(_pid: int) -> None:
    def watch() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, name="lit-collate-watch", daemon=True).start()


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
