"""Tell which images a model was trained on, so that another split does not score them."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from typing import cast

from fastai.data.core import Datasets, TfmdDL
from torch.utils.data import Subset

from fastai_ext.batches import own_loader
from fastai_ext.items import files_of, record_at
from lit_collate.io.dataset import index_subset, without_subset
from lit_collate.io.splits import SEEN_IN_TRAINING


def images_of(loader: TfmdDL) -> set[int]:
    """A number for each of a loader's images that can be told again in another process."""
    names = _identities(own_loader(loader).dataset)
    digests = (hashlib.blake2b(repr(name).encode(), digest_size=7).digest() for name in names)
    return set(map(int.from_bytes, digests))


def check_held_out(loader: TfmdDL, trained: frozenset[int], reading: Mapping[str, object]) -> None:
    """Refuse a validation loader that has images of training."""
    if trained and (seen := images_of(loader) & trained):
        options = ", ".join(f"{name}={value!r}" for name, value in reading.items())
        raise SEEN_IN_TRAINING.exception(
            f"The model was trained on {len(seen):,} of the {len(loader.dataset):,} validation "
            "images, so their score would be too high. Split the images as in training: with "
            f"{options or 'the same splitter and seed'}. To go on with this split, make a new "
            "detection_learner(learn.dls, learn.model)."
        )


def _identities(dataset: Datasets) -> Iterator[object]:
    """An image is known by its file, or else by its place in the dataset that was split."""
    if (entry := record_at(dataset)) is None:
        return _of_files(files_of(dataset))
    part = entry.source.dataset
    if (images := index_subset(without_subset(part))) is not None:
        return _of_files(map(images.path, range(len(images))))
    if isinstance(part, Subset):
        whole = cast(Sized, part.dataset)
        return ((type(whole).__name__, len(whole), int(i)) for i in part.indices)
    return iter(())


def _of_files(paths: Iterator[str]) -> Iterator[object]:
    """Each file's name, size and middle bytes. Its folder may have been moved."""
    for path in paths:
        with suppress(OSError), open(path, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(size // 2)
            yield os.path.basename(path), size, file.read(256)
