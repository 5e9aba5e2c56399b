"""The names of LitData that we use and that it does not document. A test checks each.

One more is read in `lit_collate.inputs.datasets`, an earlier layer: ``input_dir.path``.
"""

import copy
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from litdata import StreamingDataset


def whole_length(dataset: "StreamingDataset") -> int:
    """The number of items on all ranks together. ``len`` gives only this rank's."""
    return sum(stop - start for start, stop in dataset.region_of_interest)


def has_transform(dataset: "StreamingDataset") -> bool:
    return hasattr(dataset, "transform")


def copy_for_rank(
    dataset: "StreamingDataset", ranks: int, rank: int, nodes: int, seed: int
) -> "StreamingDataset":
    """A copy that gives one rank's items one by one, from the start and in this process."""
    stream = copy.deepcopy(dataset)
    stream.distributed_env = type(stream.distributed_env)(ranks, rank, nodes)
    stream.seed, stream.shuffler = seed % 2**32, None
    stream.reset_state_dict()
    stream.set_batch_size(1)
    stream.set_num_workers(1)
    return stream


def skip_items(stream: "StreamingDataset", count: int) -> None:
    """Make the next pass start after ``count`` items, without reading them."""
    stream.load_state_dict(
        stream.state_dict(num_samples_yielded=count, num_workers=1, batch_size=1)
    )
