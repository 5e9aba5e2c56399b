"""The names of LitData that we use and that it does not document. A test checks each.

One more is read in `lit_collate.inputs.datasets`, an earlier layer: ``input_dir.path``.
"""

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lit_collate.inputs.datasets import litdata_class_names
from lit_collate.io.object_storage import CHECKSUM, INDEX, ChunkCache, is_url
from lit_collate.problems import import_extra

if TYPE_CHECKING:
    from litdata import StreamingDataset

_BUCKETS = ("s3://", "gs://", "r2://", "azure://")


class Chunk(NamedTuple):
    name: str
    items: int
    """How many of its items the dataset has."""
    checksum: int | None
    is_compressed: bool


def chunks_of(dataset: "StreamingDataset") -> list[Chunk]:
    """The chunks of all ranks together, in the order of the items."""
    index = json.loads(Path(dataset.input_dir.path, INDEX).read_bytes())
    checksums = {chunk["filename"]: chunk.get(CHECKSUM) for chunk in index.get("chunks", ())}
    is_compressed = bool(index.get("config", index).get("compression"))
    return [
        Chunk(name, int(stop - start), checksums.get(name), is_compressed)
        for name, (start, stop) in zip(dataset.subsampled_files, dataset.region_of_interest)
    ]


def identity_of(dataset: "StreamingDataset") -> list[object]:
    """What tells its items from another dataset's, wherever either is stored."""
    return [*chunks_of(dataset), *(int(start) for start, _ in dataset.region_of_interest)]


def has_transform(dataset: "StreamingDataset") -> bool:
    return hasattr(dataset, "transform")


def is_in_bucket(dataset: "StreamingDataset") -> bool:
    return (dataset.input_dir.url or "").startswith(_BUCKETS)


def chunk_cache(dataset: "StreamingDataset") -> ChunkCache:
    """A cache with the dataset's own folder, limit and credentials, for use in this process."""
    from litdata.streaming.downloader import get_downloader
    from litdata.utilities.format import _resolve_max_cache_size

    url, folder = dataset.input_dir.url.rstrip("/"), dataset.input_dir.path
    options = dataset.storage_options or {}
    if is_url(url):  # AWS's own number of attempts. LitData would make 1,000, for hours.
        options = {"config": import_extra("botocore.config", "litdata").Config(), **options}
    downloader = get_downloader(url, folder, [], options, dataset.session_options)
    max_bytes = _resolve_max_cache_size(dataset.max_cache_size, folder)
    return ChunkCache(url, Path(folder), max_bytes, downloader.download_fileobj)


def unshared_copy(dataset: "StreamingDataset") -> "StreamingDataset":
    """A copy that has all items, whatever the rank, and has opened no file yet."""
    stream = copy.copy(dataset)
    if _has_parts(dataset):
        stream._datasets = list(map(unshared_copy, dataset._datasets))
        stream._world_size, stream._global_rank = 1, 0
        return stream
    stream.cache = stream.shuffler = None
    stream.input_dir, stream.item_loader = copy.deepcopy((dataset.input_dir, dataset.item_loader))
    stream.distributed_env = type(stream.distributed_env)(1, 0, 1)
    stream.reset_state_dict()
    stream.set_drop_last(False)
    return stream


def reseed(stream: "StreamingDataset", offset: int) -> None:
    """Give a copy another order. Parts that shuffle alike go on doing so."""
    if _has_parts(stream):
        stream._seed += offset
    for part in stream._datasets if _has_parts(stream) else [stream]:
        part.seed += offset


def _has_parts(dataset: object) -> bool:
    return "_BaseStreamingDatasetWrapper" in litdata_class_names(dataset)


def copy_for_random_access(dataset: "StreamingDataset", downloads: bool) -> "StreamingDataset":
    """A copy to index. Unless it ``downloads``, it expects each chunk in its cache's folder."""
    from litdata.streaming.posix_fast import detect_posix_fast

    stream = unshared_copy(dataset)
    stream.batch_decode = 0  # or each item is decoded together with its neighbours
    stream._on_demand_bytes = False  # or each item costs two requests
    if not downloads:
        stream.input_dir.url = None
        stream.posix_fast = detect_posix_fast(stream.input_dir.path)  # keeps several chunks open
    return stream
