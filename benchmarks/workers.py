"""A worker's private memory over a long epoch, and many workers under a low limit on open files."""

import resource
import warnings
from pathlib import Path

import psutil

from benchmarks import large_sets
from benchmarks.timing import table
from lit_collate import FolderDataModule


def run(data: Path, scratch: Path, rounds: int) -> None:
    folder = large_sets.write(scratch, "coco", 100_000)
    loader = FolderDataModule(
        folder, 32, 100, num_workers=2, splits={"train": "trainval"}
    ).train_dataloader()
    others, rows = set(psutil.Process().children()), []
    for step, _ in enumerate(loader, 1):
        if step in (20, 250, 500, 750, 1000):
            private = max(
                worker.memory_full_info().uss
                for worker in set(psutil.Process().children()) - others
            )
            rows.append((f"{step * 100:,}", f"{private / 1e6:.1f}"))
    table(("Images read", "A worker's private MB"), rows)
    del loader

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    with warnings.catch_warnings(action="ignore"):  # that there are more workers than cores
        loader = FolderDataModule(data, 320, num_workers=16).train_dataloader()
        most = max(psutil.Process().num_fds() for _ in range(2) for _ in loader)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    print(
        f"\n16 workers ran two epochs under a limit of 1,024 open files, and at most {most} were "
        "open."
    )
