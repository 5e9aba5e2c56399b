"""Finding this process's rank, and checking that all ranks hold the same data."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

from torch import distributed
from torch.utils.data import ConcatDataset, Subset

from lit_collate.inputs.datasets import is_stream, litdata_class_names
from lit_collate.io.dataset import index_subset
from lit_collate.loading import litdata_private
from lit_collate.problems import Code, DatasetError
from lit_collate.structures.record import plain_id
from lit_collate.structures.torch_private import default_store

RANKS_DIFFER = Code(
    "ranks-differ",
    "error",
    meaning="The ranks of a distributed run do not hold the same images in the same order.",
    fix="Seed the generator of `random_split`, call `seed_everything` first, and sort file lists.",
    raises=DatasetError,
)

Value = TypeVar("Value")
_meetings = itertools.count()


class Shard(NamedTuple):
    """The number of ranks, and which of them this is."""

    ranks: int = 1
    rank: int = 0


def current_shard() -> Shard:
    if distributed.is_available() and distributed.is_initialized():
        return Shard(distributed.get_world_size(), distributed.get_rank())
    return Shard()


def gather_from_ranks(value: Value) -> list[Value]:
    """Every rank's value, on every rank. All must call this."""
    values = [value] * current_shard().ranks
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def all_ranks_arrive(seconds: float) -> bool:
    """Whether the other ranks call this too. Unlike a barrier, it does no harm if they do not."""
    (ranks, rank), meeting = current_shard(), next(_meetings)
    store = default_store()
    keys = [f"lit-collate/meeting/{meeting}/{one}" for one in range(ranks)]
    store.set(keys[rank], "here")
    try:
        store.wait(keys, timedelta(seconds=seconds))
    except RuntimeError:
        return False
    return True


def fingerprint(dataset: Any) -> tuple[int, str] | None:
    """A dataset's length, and a hash of its images' names and order. No image is loaded."""
    if "StreamingDataset" in litdata_class_names(dataset):  # its len() is one rank's share
        count = sum(chunk.items for chunk in litdata_private.chunks_of(dataset))
        return count, _digest(litdata_private.identity_of(dataset))
    if dataset is None or is_stream(dataset):
        return None
    return len(dataset), _digest(_identity(dataset))


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()


def require_same_on_all_ranks(split: str, own: tuple[int, str] | None) -> None:
    """Raise on every rank unless all have the same `fingerprint`. All must call this."""
    first, *others = gather_from_ranks(own)
    for rank, other in enumerate(others, 1):
        if other != first:
            counts = [0 if one is None else one[0] for one in (first, other)]
            raise RANKS_DIFFER.exception(
                f"The split {split!r} differs between ranks: rank 0 has {counts[0]:,} images and "
                f"rank {rank} has {counts[1]:,}, and they are not the same ones in the same order. "
                "Validation images would be trained on. Give random_split a seeded generator, call "
                "seed_everything first, sort lists of files, and give every node the same files."
            )


def _identity(dataset: object) -> Iterator[object]:
    if isinstance(dataset, Subset):
        yield [int(index) for index in dataset.indices]
        yield from _identity(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _identity(part)
    elif (images := index_subset(dataset)) is not None:
        yield [images.index.ids[row] for row in images.rows.tolist()]
    elif isinstance(dataset, list | tuple):
        yield list(map(_name_of, dataset))
    else:  # a dataset of the user's own most often keeps a list with one entry per image
        for _, value in sorted(getattr(dataset, "__dict__", {}).items()):
            if isinstance(value, Subset):
                yield from _identity(value)
            elif isinstance(value, list | tuple) and len(value) == len(cast(Sized, dataset)):
                yield list(map(_name_of, value))


def _name_of(entry: object) -> object:
    """What names an entry, without folders: those may differ from one machine to the next."""
    if isinstance(entry, str | os.PathLike):
        return os.path.basename(entry)
    if isinstance(entry, Mapping):
        return _name_of(plain_id(entry.get("image_id", entry.get("file_name"))))
    if isinstance(entry, list | tuple):
        return [_name_of(part) for part in entry[:2] if not isinstance(part, list | tuple)]
    return entry if isinstance(entry, int) else None
