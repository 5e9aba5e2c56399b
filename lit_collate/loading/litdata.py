"""LitData's ``StreamingDataset``, which does the sharding, the shuffling and the resume.

Each rank reads its share in its main process. The items travel to threads or workers in place of
indices, so the batches are the same for any number of those.
"""

import copy
import itertools
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from lit_collate.inputs.datasets import DatasetInfo
from lit_collate.inputs.seeding import seeded
from lit_collate.io.pack import is_packed_item, unpack_item
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.loading.ranks import Shard
from lit_collate.loading.samplers import EvalSampler, SeededIndex, TrainSampler
from lit_collate.problems.errors import DatasetError
from lit_collate.structures.classes import labels_of_names
from lit_collate.structures.geometry import Size

_random_access = threading.Lock()
_NO_ITEM = object()


def litdata_class_names(dataset: object) -> set[str]:
    return {cls.__name__ for cls in type(dataset).__mro__ if cls.__module__.startswith("litdata.")}


class StreamedItem(SeededIndex):
    """An item's place in its rank's share, with the item itself."""

    item: object


class LitDataSource:
    def __init__(
        self, dataset: Any, options: PipelineOptions, target_size: Size | None, info: DatasetInfo
    ) -> None:
        """``target_size`` is the canvas to decode for; None decodes in full."""
        self.dataset, self.options, self.target_size, self.info = (
            dataset,
            options,
            target_size,
            info,
        )
        self.ranks_per_node = 1
        is_stock = type(dataset).__module__.startswith("litdata.")
        self.runs_users_code = not is_stock or hasattr(dataset, "transform")
        self._whole: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_whole": None}

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.dataset.region_of_interest)

    def __getitem__(self, index: int) -> object:
        """By a plain index only for checks, and for a mosaic that needs one more image."""
        if isinstance(index, StreamedItem):
            return self._as_sample(index.item)
        with _random_access:
            if self._whole is None:
                self._whole = self.share(Shard(), training=False)
            item = self._whole[int(index)]
        return self._as_sample(item)

    def share(self, shard: Shard, training: bool, seed: int = 0, epoch: int = 0) -> Any:
        """A copy for one pass. The dataset may have been made before the ranks were started."""
        stream = copy.deepcopy(self.dataset)
        nodes = max(1, shard.ranks // self.ranks_per_node)
        stream.distributed_env = type(stream.distributed_env)(shard.ranks, shard.rank, nodes)
        stream.seed, stream.shuffler = seed % 2**32, None
        stream.reset_state_dict()
        stream.set_shuffle(training)
        stream.set_drop_last(training)
        stream.set_batch_size(1)
        stream.set_num_workers(1)
        stream.set_epoch(epoch + 1)
        return stream

    def _as_sample(self, item: object) -> object:
        if not is_packed_item(item):
            return self.info.describe(item)
        sample, names = unpack_item(item, self.target_size, self.options.mode)
        classes = tuple(self.options.classes or ())
        if classes and (self.options.classes_are_strict or set(names) <= set(classes)):
            sample.labels = labels_of_names(names, classes, sample.ref())
        return sample


class StreamTrainSampler(TrainSampler):
    def __init__(self, source: LitDataSource, *args: Any, **kwargs: Any) -> None:
        super().__init__(source, *args, **kwargs)
        self.source = source

    def __iter__(self) -> Iterator[int]:
        stream = self.source.share(self.shard, True, self.seed, self.epoch)
        if self.skip:
            stream.load_state_dict(stream.state_dict(self.skip, 1, 1))
        items = iter(stream)
        rng = np.random.default_rng([self.seed, self.epoch, self.shard.rank])
        seeds = rng.integers(2**62, size=len(self)).tolist()
        for position in range(self.skip, len(self)):
            streamed = StreamedItem(position)
            streamed.seed, streamed.is_in_plain_epoch = seeds[position], self.is_in_plain_epoch
            with seeded(streamed.seed + 1) if self.source.runs_users_code else nullcontext():
                streamed.item = next(items, _NO_ITEM)
            if streamed.item is _NO_ITEM:
                raise DatasetError(
                    f"{type(self.source.dataset).__name__} ended after {position:,} of its "
                    f"{len(self):,} items. To leave one out, give None for it and pass skip_none."
                )
            yield streamed


class StreamEvalSampler(EvalSampler):
    """LitData gives the last rank what is left over."""

    def __init__(self, source: LitDataSource, *args: Any, **kwargs: Any) -> None:
        super().__init__(source, *args, **kwargs)
        self.source = source

    def _own_count(self, shard: Shard) -> int:
        each, left_over = divmod(len(self.source), shard.ranks)
        return each + (left_over if shard.rank == shard.ranks - 1 else 0)

    def _own_indices(self) -> Iterator[int]:
        count = self._own_count(self.shard)
        items = self.source.share(self.shard, training=False) if count else ()
        for position, item in enumerate(itertools.islice(items, count)):
            streamed = StreamedItem(position)
            streamed.item = item
            yield streamed
