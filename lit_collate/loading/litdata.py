"""Loading from LitData's ``StreamingDataset``.

Our plans choose the items, and each thread or worker reads its own by their index. LitData's own
division of the items among nodes, ranks and workers is not used.
"""

import os
import random
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch.utils.data import IterableDataset

from lit_collate.inputs.datasets import DatasetInfo, litdata_class_names
from lit_collate.inputs.labels import drop_renamed, labels_of_names
from lit_collate.io.packed_items import is_packed_item, unpack_item
from lit_collate.loading import litdata_private as private
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.loading.plans import BatchPlan, Blocks, BlockSource
from lit_collate.structures.fields import SHAPE_FIELDS
from lit_collate.structures.geometry import Size

if TYPE_CHECKING:
    from lit_collate.loading.litdata_private import StreamingDataset


def open_litdata(
    dataset: "StreamingDataset",
    options: PipelineOptions,
    target_size: Size | None,
    info: DatasetInfo,
    training: bool,
) -> "LitDataSource | LitDataStream":
    """``target_size`` is the canvas to decode for; None decodes in full."""
    source = LitDataSource(dataset, options, target_size, info)
    iteration = type(dataset).__iter__, type(dataset).__next__
    is_stock = all(method.__module__.startswith("litdata.") for method in iteration)
    return source if is_stock else LitDataStream(dataset, training, source.as_sample)


class _Reader:
    """One process's open files and downloads. LitData reads for one thread at a time."""

    def __init__(self, dataset: "StreamingDataset", caches_chunks: bool) -> None:
        self.process, self.lock = os.getpid(), threading.Lock()
        self.cache = private.chunk_cache(dataset) if caches_chunks else None
        self.items = private.copy_for_random_access(dataset, downloads=not caches_chunks)


class LitDataSource(BlockSource):
    """A ``StreamingDataset`` as a map-style source, whose blocks are its chunks."""

    def __init__(
        self,
        dataset: "StreamingDataset",
        options: PipelineOptions,
        target_size: Size | None,
        info: DatasetInfo,
    ) -> None:
        self.dataset, self.options = dataset, options
        self.target_size, self.info = target_size, info
        is_stock = type(dataset).__module__.startswith("litdata.")
        self.runs_users_code = not is_stock or private.has_transform(dataset)
        self._chunks = private.chunks_of(dataset)
        self._starts = np.cumsum([0, *(chunk.items for chunk in self._chunks)])
        # LitData unpacks a compressed chunk itself, and may delete it when it reads the next one.
        self._is_compressed = any(chunk.is_compressed for chunk in self._chunks)
        self._reader: _Reader | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_reader": None}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, image: int) -> object:
        reader, chunk = self._own_reader(), self._chunks[self._chunk_of(image)]
        if reader.cache is not None:
            reader.cache.fetch(chunk.name, chunk.checksum)
        with reader.lock:
            item = reader.items[int(image)]
        return self.as_sample(item)

    def blocks(self) -> Blocks:
        lengths = [chunk.items for chunk in self._chunks]
        return Blocks.of_runs(lengths, 1) if self._is_compressed else Blocks.of_runs(lengths)

    def draw_near(self, image: int, rng: random.Random) -> int:
        chunk = self._chunk_of(image)
        return rng.randrange(*self._starts[chunk : chunk + 2].tolist())

    def look_ahead(self, plan: BatchPlan) -> None:
        if (cache := self._own_reader().cache) is None or not plan.images:
            return
        if plan.seeds is None:  # scoring reads the chunks in order
            following = self._chunk_of(plan.images[-1]) + 1
            chunks = self._chunks[following : following + 1]
        else:
            chunks = [self._chunks[self._chunk_of(image)] for image in plan.upcoming]
        for chunk in chunks:
            cache.fetch_ahead(chunk.name, chunk.checksum)

    def as_sample(self, item: object) -> object:
        if not is_packed_item(item):
            return self.info.describe(item)
        shapes = vars(self.dataset).get("shape_fields", SHAPE_FIELDS)
        sample, names = unpack_item(item, self.target_size, self.options.mode, shapes)
        if self.options.class_map is not None:
            sample.labels = labels_of_names(names, None, self.options, sample.ref())
            drop_renamed(sample, self.options)
        return sample

    def _chunk_of(self, image: int) -> int:
        return int(np.searchsorted(self._starts, image, side="right")) - 1

    def _own_reader(self) -> _Reader:
        """A forked worker must not use its parent's locks, files and connections."""
        if self._reader is None or self._reader.process != os.getpid():
            caches_chunks = private.is_in_bucket(self.dataset) and not self._is_compressed
            self._reader = _Reader(self.dataset, caches_chunks)
        return self._reader


@dataclass(eq=False, repr=False)
class LitDataStream(IterableDataset[object]):
    """A LitData dataset that has to be iterated. Each rank reads all of it, and they take turns."""

    dataset: "StreamingDataset"
    training: bool
    as_sample: Callable[[object], object] | None = None

    def __iter__(self) -> Iterator[object]:
        stream = private.unshared_copy(self.dataset)
        if "StreamingDataset" in litdata_class_names(stream):
            stream.set_shuffle(self.training)  # the parts of other kinds may have to stay in step
        if self.training:
            private.reseed(stream, random.getrandbits(30))  # seeded alike on all ranks
        return iter(stream) if self.as_sample is None else map(self.as_sample, stream)
