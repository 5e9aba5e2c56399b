"""This process among the ranks of torch's process group."""

import itertools
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from torch import distributed

Value = TypeVar("Value")
_meetings = itertools.count()


class Shard(NamedTuple):
    ranks: int = 1
    rank: int = 0


def current_shard() -> Shard:
    if distributed.is_available() and distributed.is_initialized():
        return Shard(distributed.get_world_size(), distributed.get_rank())
    return Shard()


def gather_from_ranks(value: Value) -> list[Value]:
    """Every rank's value, on every rank. All must call this."""
    values: list[Any] = [value] * current_shard().ranks
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def all_ranks_arrive(seconds: float) -> bool:
    """Whether the other ranks call this too. Unlike a barrier, it does no harm if they do not."""
    (ranks, rank), meeting = current_shard(), next(_meetings)
    store = distributed.distributed_c10d._get_default_store()
    keys = [f"lit-collate/meeting/{meeting}/{one}" for one in range(ranks)]
    store.set(keys[rank], "here")
    try:
        store.wait(keys, timedelta(seconds=seconds))
    except RuntimeError:
        return False
    return True
