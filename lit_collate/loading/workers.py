"""Choosing between worker processes and threads."""

from typing import NamedTuple

from lit_collate.core.cpu_count import usable_cores

_FEW_CORES = 4
_MAX_WORKERS = 8


class Parallelism(NamedTuple):
    """At least one of the two is 0."""

    workers: int = 0
    threads: int = 0


def choose_parallelism(thread_safe: bool, cached: bool, ranks: int = 1) -> Parallelism:
    """Decoding and resizing release the GIL, so on a few cores threads do the same work without
    passing batches between processes. A cached batch costs less to build than to pass at all."""
    cores = max(1, usable_cores() // ranks)
    if thread_safe and cached:
        return Parallelism()
    if cores > _FEW_CORES:
        return Parallelism(workers=min(_MAX_WORKERS, cores - 1))
    return Parallelism(threads=cores) if thread_safe else Parallelism(workers=cores)
