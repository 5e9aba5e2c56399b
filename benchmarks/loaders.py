"""Whole loaders beside the peers: one pass over trainval at 320 px, in float batches of 16."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import simplejpeg
import torch

from benchmarks import peers
from benchmarks.timing import drain, median_seconds, seconds_by_round, table
from fastai_ext import DetectionDataLoaders
from lit_collate import Augment, DetectionBatch, DetectionDataset, FolderDataModule, read_dataset
from lit_collate.io.parallel import usable_cores
from lit_collate.loading.workers import prefetch_map
from lit_collate.structures.pixels import as_float

_RATIOS = (
    ("lit-collate", "Ultralytics"),
    ("lit-collate", "torchvision"),
    ("lit-collate", "decoding alone"),
    ("from_path", "stock fastai"),
    ("lit-collate, cached", "Ultralytics, RAM cache"),
    ("Augment.strong()", "Ultralytics, augmenting"),
    ("Augment.strong(), cached", "Ultralytics, augmenting, RAM cache"),
    ("albumentations through lit-collate", "albumentations, augmenting"),
)


def run(data: Path, scratch: Path, rounds: int) -> None:
    dataset = read_dataset(data, "trainval")
    loaders = _peers(dataset, scratch) | _ours(data)
    jobs = {name: partial(load_as_floats, loader) for name, loader in loaders.items()}
    jobs["decoding alone"] = partial(_decode, dataset)
    compare(jobs, _RATIOS, len(dataset), rounds)


def compare(
    jobs: dict[str, Any], pairs: Sequence[tuple[str, str]], images: int, rounds: int
) -> None:
    """Print each job's rate and each pair's ratio. Each of ours runs right after its peer."""
    order = dict.fromkeys([*(name for pair in pairs for name in pair[::-1]), *jobs])
    seconds = seconds_by_round({name: jobs[name] for name in order}, rounds)

    rates = ((name, f"{images / median(values):,.0f}") for name, values in seconds.items())
    table(("Loader", "Images per second"), rates)
    rows = []
    for ours, theirs in pairs:
        ratios = [other / own for own, other in zip(seconds[ours], seconds[theirs])]
        rows.append(
            (ours, theirs, f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}")
        )
    table(("Loader", "Against", "Median ratio", "Range"), rows)


def _peers(dataset: DetectionDataset, scratch: Path) -> dict[str, Any]:
    peers.write_yolo(dataset, scratch)
    ultralytics = partial(peers.ultralytics, folder=scratch)
    makers: dict[str, Any] = {
        "stock fastai": peers.stock_fastai,
        "torchvision": peers.torchvision,
        "albumentations": peers.albumentations_with_opencv,
        "albumentations, augmenting": partial(peers.albumentations_with_opencv, augments=True),
        "Ultralytics": partial(ultralytics, cache=False),
        "Ultralytics, RAM cache": partial(ultralytics, cache=True),
        "Ultralytics, augmenting": partial(ultralytics, cache=False, augments=True),
        "Ultralytics, augmenting, RAM cache": partial(ultralytics, cache=True, augments=True),
    }
    return {name: at_its_best(partial(make, dataset)) for name, make in makers.items()}


def at_its_best(make: Callable[[int], Any]) -> Any:
    """The loader with the better of no workers and one per core, after a warm-up."""
    loaders = {workers: make(workers) for workers in (0, usable_cores())}
    jobs = {workers: partial(load_as_floats, loader) for workers, loader in loaders.items()}
    seconds = median_seconds(jobs, 1)
    return loaders[min(seconds, key=seconds.__getitem__)]


def _ours(data: Path) -> dict[str, Any]:
    splits = {"train": "trainval", "val": "trainval"}
    apart = {"train": "test", "val": "trainval"}  # fastai would divide a split that serves both
    module = partial(FolderDataModule, data, peers.SIZE, peers.BATCH, splits=splits)
    pipeline = peers.albumentations_pipeline(augments=True)
    loaders = {"albumentations through lit-collate": module(augment=pipeline).train_dataloader()}
    for suffix, cache in (("", False), (", cached", True)):
        loaders[f"lit-collate{suffix}"] = module(cache).val_dataloader()
        loaders[f"lit-collate{suffix}, training with flips"] = module(cache).train_dataloader()
        strong = module(cache, augment=Augment.strong())
        loaders[f"Augment.strong(){suffix}"] = strong.train_dataloader()
        loaders[f"from_path{suffix}"] = DetectionDataLoaders.from_path(
            data, peers.SIZE, peers.BATCH, splits=apart, cache=cache, device="cpu"
        ).valid
    drain(map(drain, loaders.values()))
    return loaders


def load_as_floats(loader: Any) -> None:
    """All get our conversion, which is the fastest that we know."""
    for batch in loader:
        if isinstance(batch, DetectionBatch):
            batch.to(torch.float32)
        else:
            as_float(batch["img"] if isinstance(batch, dict) else batch[0])


def _decode(dataset: DetectionDataset) -> None:
    def decode(start: int) -> None:
        for i in range(start, min(start + peers.BATCH, len(dataset))):
            simplejpeg.decode_jpeg(Path(dataset.path(i)).read_bytes())

    drain(prefetch_map(decode, range(0, len(dataset), peers.BATCH), usable_cores()))
