"""Loading from LitData's ``StreamingDataset``, which shards, shuffles and resumes itself.

Each rank reads its share in its main process. The items travel to threads or workers in place of
indices, so the batches are the same for any number of those.
"""

import itertools
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lit_collate.inputs.datasets import DatasetInfo
from lit_collate.inputs.labels import drop_renamed, labels_of_names
from lit_collate.inputs.seeding import seeded
from lit_collate.io.pack import is_packed_item, unpack_item
from lit_collate.loading.litdata_private import (
    copy_for_rank,
    has_transform,
    skip_items,
    whole_length,
)
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.loading.ranks import Shard
from lit_collate.loading.samplers import TOO_FEW_IMAGES, EvalSampler, SeededIndex, TrainSampler
from lit_collate.structures.geometry import Size

if TYPE_CHECKING:
    from lit_collate.loading.litdata_private import StreamingDataset

_random_access = threading.Lock()
_NO_ITEM = object()


def litdata_class_names(dataset: object) -> set[str]:
    """The LitData classes that a dataset is an instance of. LitData is not imported for this."""
    return {cls.__name__ for cls in type(dataset).__mro__ if cls.__module__.startswith("litdata.")}


class StreamedItem(SeededIndex):
    """An item's place in its rank's share, with the item itself."""

    item: object


@dataclass(eq=False, repr=False)
class LitDataSource:
    """A ``StreamingDataset`` as a map-style source. Its samplers read the stream."""

    dataset: "StreamingDataset"
    options: PipelineOptions
    target_size: Size | None
    """The canvas to decode for; None decodes in full."""
    info: DatasetInfo
    ranks_per_node: int = 1
    _whole: "StreamingDataset | None" = None

    def __post_init__(self) -> None:
        is_stock = type(self.dataset).__module__.startswith("litdata.")
        self.runs_users_code = not is_stock or has_transform(self.dataset)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_whole": None}

    def __len__(self) -> int:
        return whole_length(self.dataset)

    def __getitem__(self, index: int) -> object:
        """The sample that a sampler has read. Only checks and mosaics pass a plain index."""
        if isinstance(index, StreamedItem):
            return self._as_sample(index.item)
        with _random_access:
            if self._whole is None:
                self._whole = self.share(Shard(), training=False)
            item = self._whole[int(index)]
        return self._as_sample(item)

    def share(
        self, shard: Shard, training: bool, seed: int = 0, epoch: int = 0
    ) -> "StreamingDataset":
        """One rank's items for one pass. The dataset may be older than the process group."""
        nodes = max(1, shard.ranks // self.ranks_per_node)
        stream = copy_for_rank(self.dataset, shard.ranks, shard.rank, nodes, seed)
        stream.set_shuffle(training)
        stream.set_drop_last(training)
        stream.set_epoch(epoch + 1)
        return stream

    def _as_sample(self, item: object) -> object:
        if not is_packed_item(item):
            return self.info.describe(item)
        sample, names = unpack_item(item, self.target_size, self.options.mode)
        if self.options.class_map is not None:
            sample.labels = labels_of_names(names, None, self.options, sample.ref())
            drop_renamed(sample, self.options)
        return sample


class StreamTrainSampler(TrainSampler):
    """Reads a rank's shuffled share of the stream."""

    dataset: LitDataSource  # type: ignore[assignment]

    def __iter__(self) -> Iterator[int]:
        stream = self.dataset.share(self.shard, True, self.seed, self.epoch)
        if self.skip:
            skip_items(stream, self.skip)
        items = iter(stream)
        rng = np.random.default_rng([self.seed, self.epoch, self.shard.rank])
        seeds = rng.integers(2**62, size=len(self)).tolist()
        for position in range(self.skip, len(self)):
            streamed = StreamedItem(position)
            streamed.seed, streamed.is_in_plain_epoch = seeds[position], self.is_in_plain_epoch
            with seeded(streamed.seed + 1) if self.dataset.runs_users_code else nullcontext():
                streamed.item = next(items, _NO_ITEM)
            if streamed.item is _NO_ITEM:
                raise TOO_FEW_IMAGES.exception(
                    f"{type(self.dataset.dataset).__name__} ended after {position:,} of its "
                    f"{len(self):,} items. To leave one out, give None for it and pass skip_none."
                )
            yield streamed


class StreamEvalSampler(EvalSampler):
    """Reads a rank's share in order. LitData gives the last rank what is left over."""

    dataset: LitDataSource  # type: ignore[assignment]

    def _own_count(self, shard: Shard) -> int:
        each, left_over = divmod(len(self.dataset), shard.ranks)
        return each + (left_over if shard.rank == shard.ranks - 1 else 0)

    def _own_indices(self) -> Iterator[int]:
        count = self._own_count(self.shard)
        items = self.dataset.share(self.shard, training=False) if count else ()
        for position, item in enumerate(itertools.islice(items, count)):
            streamed = StreamedItem(position)
            streamed.item = item
            yield streamed
