"""The training loader on a packed folder against the folder itself."""

from functools import partial
from pathlib import Path

from benchmarks.timing import drain, median_seconds, table
from lit_collate import FolderDataModule
from lit_collate.io.pack import pack
from lit_collate.io.read import ReadOptions, read_index


def run(data: Path, scratch: Path, rounds: int) -> None:
    images = pack(read_index(data, ReadOptions()), scratch / "packed").splits["trainval"].images
    rows = []
    for workers in (None, 2):
        loaders = {
            path: FolderDataModule(
                path, splits={"train": "trainval"}, num_workers=workers
            ).train_dataloader()
            for path in (data, scratch / "packed")
        }
        jobs = {path: partial(drain, loader) for path, loader in loaders.items()}
        folder, packed = (images / seconds for seconds in median_seconds(jobs, rounds).values())
        rows.append((workers, f"{folder:.0f}", f"{packed:.0f}", f"{packed / folder:.2f}"))
    table(("num_workers", "Folder, images/s", "Packed", "Ratio"), rows)
