"""Loading from LitData's ``StreamingDataset``, by random access."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lit_collate.inputs.datasets import DatasetInfo
from lit_collate.inputs.labels import drop_renamed, labels_of_names
from lit_collate.io.packed_items import is_packed_item, unpack_item
from lit_collate.loading.litdata_private import (
    copy_for_rank,
    has_transform,
    whole_length,
)
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.loading.ranks import Shard
from lit_collate.structures.fields import SHAPE_FIELDS
from lit_collate.structures.geometry import Size

if TYPE_CHECKING:
    from lit_collate.loading.litdata_private import StreamingDataset

_random_access = threading.Lock()


def litdata_class_names(dataset: object) -> set[str]:
    """The LitData classes that a dataset is an instance of. LitData is not imported for this."""
    return {cls.__name__ for cls in type(dataset).__mro__ if cls.__module__.startswith("litdata.")}


@dataclass(eq=False, repr=False)
class LitDataSource:
    """A ``StreamingDataset`` as a map-style source."""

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
        shapes = vars(self.dataset).get("shape_fields", SHAPE_FIELDS)
        sample, names = unpack_item(item, self.target_size, self.options.mode, shapes)
        if self.options.class_map is not None:
            sample.labels = labels_of_names(names, None, self.options, sample.ref())
            drop_renamed(sample, self.options)
        return sample
