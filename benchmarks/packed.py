"""The training loader on a pack, on the disk and on a local S3 server, against the folder."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.local_s3 import local_s3, upload
from benchmarks.timing import table
from lit_collate import FolderDataModule
from lit_collate.io.pack import pack
from lit_collate.io.read import ReadOptions, read_index

CHUNK_BYTES = 4 * 2**20
"""Small, or the first batch would have fetched all of a small dataset."""


def images_per_second(path: Path | str, workers: int | None, scratch: Path) -> float:
    """Time one epoch after its first batch, which warms up. The cache of chunks starts empty."""
    with tempfile.TemporaryDirectory(dir=scratch) as empty:
        cache = {"LIT_COLLATE_CACHE": empty} if isinstance(path, str) else {}
        with mock.patch.dict(os.environ, cache):
            data = FolderDataModule(path, splits={"train": "trainval"}, num_workers=workers)
            batches = iter(data.train_dataloader())
            next(batches)
            start = time.perf_counter()
            return sum(map(len, batches)) / (time.perf_counter() - start)


def run(data: Path, scratch: Path, rounds: int) -> None:
    with mock.patch("lit_collate.io.pack._CHUNK_BYTES", CHUNK_BYTES):
        pack(read_index(data, ReadOptions()), packed := scratch / "packed")
    rows = []
    with local_s3():
        paths: list[Path | str] = [data, packed, upload(packed, "packed")]
        for workers in (None, 2):
            speeds = [
                [images_per_second(path, workers, scratch) for path in paths] for _ in range(rounds)
            ]
            folder, disk, s3 = map(statistics.median, zip(*speeds))
            rows.append((workers, f"{folder:.0f}", f"{disk / folder:.2f}", f"{s3 / folder:.2f}"))
    table(("num_workers", "Folder, images/s", "Pack on the disk, ratio", "From S3, ratio"), rows)
