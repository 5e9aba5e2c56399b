"""Ranks divide one list of images between them, so each must hold the same list."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from lit_collate.core.errors import DatasetError
from lit_collate.core.origin import plain_id
from lit_collate.core.ranks import gather_from_ranks
from lit_collate.data.dataset import index_subset
from lit_collate.loading.streams import is_stream


def fingerprint(dataset: Any) -> tuple[int, str] | None:
    """Its length, and a hash of what tells its images without loading them."""
    if dataset is None or is_stream(dataset):
        return None
    digest = hashlib.sha256()
    for part in _identity(dataset):
        digest.update(ascii(part).encode())
    return len(dataset), digest.hexdigest()


def require_same_on_all_ranks(split: str, own: tuple[int, str] | None) -> None:
    first, *others = gather_from_ranks(own)
    for rank, other in enumerate(others, 1):
        if other != first:
            counts = [0 if one is None else one[0] for one in (first, other)]
            raise DatasetError(
                f"The split {split!r} differs between ranks: rank 0 has {counts[0]:,} images and "
                f"rank {rank} has {counts[1]:,}, and they are not the same ones in the same order. "
                "Validation images would be trained on. Give random_split a seeded generator, call "
                "seed_everything first, and sort lists of files."
            )


def _identity(dataset: Any) -> Iterator[object]:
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
            elif isinstance(value, list | tuple) and len(value) == len(dataset):
                yield list(map(_name_of, value))


def _name_of(entry: object) -> object:
    """Without folders, which may differ from one machine to the next."""
    if isinstance(entry, str | os.PathLike):
        return os.path.basename(entry)
    if isinstance(entry, Mapping):
        return _name_of(plain_id(entry.get("image_id", entry.get("file_name"))))
    if isinstance(entry, list | tuple):
        return [_name_of(part) for part in entry[:2] if not isinstance(part, list | tuple)]
    return entry if isinstance(entry, int) else None
