"""Whole loaders beside the peers: one pass over trainval at 320 px, in float batches of 16."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import distributions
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

HEADLINE = (
    ("Augment.strong()", "Ultralytics, augmenting"),
    ("Augment.strong(), cached", "Ultralytics, augmenting, RAM cache"),
    ("lit-collate", "Ultralytics"),
    ("lit-collate", "decoding alone"),
    ("lit-collate", "DALI"),
)
_OTHER_RATIOS = (
    ("lit-collate", "torchvision"),
    ("lit-collate", "albumentations"),
    ("from_path", "stock fastai"),
    ("lit-collate, cached", "Ultralytics, RAM cache"),
    ("albumentations through lit-collate", "albumentations, augmenting"),
    ("lit-collate, with flips", "lit-collate"),
    ("lit-collate, with flips, cached", "lit-collate, cached"),
)
_PACKAGES = re.compile(
    "albumentations|fastai|nvidia.dali.*|opencv.*|simplejpeg|torch|torchvision|ultralytics"
)


def run(
    data: Path,
    scratch: Path,
    rounds: int,
    pairs: Sequence[tuple[str, str]] = (*HEADLINE, *_OTHER_RATIOS),
) -> None:
    dataset = read_dataset(data, "trainval")
    theirs, ours = _peers(dataset, scratch), _ours(data)
    names = {name for pair in pairs for name in pair}
    loaders = {name: make() for name, make in theirs.items() if name in names}
    for name in filter(names.__contains__, ours):
        loaders[name] = ours[name]()
        load_as_floats(loaders[name])
    jobs = {name: partial(load_as_floats, loader) for name, loader in loaders.items()}
    jobs["decoding alone"] = partial(_decode, dataset)
    compare(jobs, [pair for pair in pairs if pair[1] in jobs], len(dataset), rounds)
    versions = {one.name: one.version for one in distributions() if _PACKAGES.fullmatch(one.name)}
    table(("Package", "Version"), sorted(versions.items()))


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


def _peers(dataset: DetectionDataset, scratch: Path) -> dict[str, Callable[[], Any]]:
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
    best = {
        name: partial(at_its_best, name, partial(make, dataset)) for name, make in makers.items()
    }
    try:
        from benchmarks.dali import DaliLoader
    except ImportError as error:
        print(f"DALI is skipped: {error}")
        return {**best}
    peers.write_coco(dataset, annotations := scratch / "dali.json")
    return {
        **best,
        "DALI": partial(at_its_best, "DALI", partial(DaliLoader, annotations), fewest=1),
    }


def at_its_best(name: str, make: Callable[[int], Any], fewest: int = 0) -> Any:
    """The fastest loader after a warm-up: with the fewest workers, one per core, or one more."""
    loaders = {workers: make(workers) for workers in (fewest, usable_cores(), usable_cores() + 1)}
    jobs = {workers: partial(load_as_floats, loader) for workers, loader in loaders.items()}
    seconds = median_seconds(jobs, 3)
    best = min(seconds, key=seconds.__getitem__)
    print(f"{name} is fastest with {best} workers, of {list(loaders)}.")
    return loaders[best]


def _ours(data: Path) -> dict[str, Callable[[], Any]]:
    splits = {"train": "trainval", "val": "trainval"}
    apart = {"train": "test", "val": "trainval"}  # fastai would divide a split that serves both
    module = partial(FolderDataModule, data, peers.SIZE, peers.BATCH, splits=splits)
    pipeline, strong = peers.albumentations_pipeline(augments=True), Augment.strong()
    return {
        "lit-collate": lambda: module().val_dataloader(),
        "lit-collate, cached": lambda: module(cache=True).val_dataloader(),
        "lit-collate, with flips": lambda: module().train_dataloader(),
        "lit-collate, with flips, cached": lambda: module(cache=True).train_dataloader(),
        "Augment.strong()": lambda: module(augment=strong).train_dataloader(),
        "Augment.strong(), cached": lambda: module(cache=True, augment=strong).train_dataloader(),
        "albumentations through lit-collate": lambda: module(augment=pipeline).train_dataloader(),
        "from_path": lambda: (
            DetectionDataLoaders.from_path(
                data, peers.SIZE, peers.BATCH, splits=apart, device="cpu"
            ).valid
        ),
    }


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
