"""Whole loaders beside the peers: one pass over trainval at 320 px, in batches of 16."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import simplejpeg

from benchmarks import peers
from benchmarks.timing import drain, median_seconds, table
from fastai_ext import DetectionDataLoaders
from lit_collate import FolderDataModule, read_dataset
from lit_collate.core.cpu_count import usable_cores
from lit_collate.loading.prefetch import prefetch_map

_RATIOS = (
    ("lit-collate", "Ultralytics"),
    ("lit-collate", "torchvision"),
    ("lit-collate", "decoding alone"),
    ("lit-collate, training with flips", "decoding alone"),
    ("from_path", "stock fastai"),
    ("lit-collate, cached", "Ultralytics, RAM cache"),
)


def run(data: Path, scratch: Path, rounds: int) -> None:
    dataset, cores = read_dataset(data, "trainval"), usable_cores()
    splits = {"train": "trainval", "val": "trainval"}
    peers.write_yolo(dataset, scratch)
    makers: dict[str, Any] = {
        "stock fastai": peers.stock_fastai,
        "torchvision": peers.torchvision,
        "albumentations": peers.albumentations_with_opencv,
        "Ultralytics": partial(peers.ultralytics, folder=scratch, cache=False),
        "Ultralytics, RAM cache": partial(peers.ultralytics, folder=scratch, cache=True),
    }
    loaders = {
        (name, workers): make(dataset, workers)
        for name, make in makers.items()
        for workers in (0, cores)
    }
    for suffix, cache in (("", False), (", cached", True)):
        module = FolderDataModule(data, peers.SIZE, peers.BATCH, cache, splits=splits)
        loaders[f"lit-collate{suffix}", 0] = module.val_dataloader()
        loaders[f"lit-collate{suffix}, training with flips", 0] = module.train_dataloader()
        dls = DetectionDataLoaders.from_path(
            data, peers.SIZE, peers.BATCH, splits=splits, cache=cache, device="cpu"
        )
        loaders[f"from_path{suffix}", 0] = dls.valid
    jobs: dict[tuple[str, int], Callable[[], None]] = {
        key: partial(drain, loader) for key, loader in loaders.items()
    }

    def decode(start: int) -> None:
        for i in range(start, min(start + peers.BATCH, len(dataset))):
            simplejpeg.decode_jpeg(Path(dataset.path(i)).read_bytes())

    starts = range(0, len(dataset), peers.BATCH)
    jobs["decoding alone", 0] = lambda: drain(prefetch_map(decode, starts, cores))

    rates: dict[str, float] = {}
    for (name, _), seconds in median_seconds(jobs, rounds).items():
        rates[name] = max(rates.get(name, 0), len(dataset) / seconds)  # a peer's better setting
    table(("Loader", "Images per second"), ((name, f"{rate:,.0f}") for name, rate in rates.items()))
    table(
        ("Loader", "Against", "Ratio"), ((a, b, f"{rates[a] / rates[b]:.2f}") for a, b in _RATIOS)
    )
