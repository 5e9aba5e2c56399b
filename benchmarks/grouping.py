"""Grouping images for the automatic split: which copies it finds, and what it costs.

Its thresholds were set on the images at even places in the list; the copies here are of the others.
"""

import io
import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.timing import drain, median_seconds, table
from lit_collate import FolderDataModule, read_dataset
from lit_collate.io.cache_folder import cache_folder
from lit_collate.io.similarity.links import link_files

SMALL, LARGE = 10_000, 100_000
_random = np.random.default_rng(0)


def _crop(image: Image.Image, kept: float, place: tuple[float, float]) -> Image.Image:
    width, height = image.size
    left, top = place[0] * (1 - kept) * width, place[1] * (1 - kept) * height
    return image.crop((left, top, left + kept * width, top + kept * height))


def _compress(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file)


COPIES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "Halved": lambda image: image.reduce(2),
    "JPEG quality 40": _compress,
    "Flipped": ImageOps.mirror,
    "Brightened 1.3 times": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "Cropped by a tenth, at the centre": lambda image: _crop(image, 0.9, (0.5, 0.5)),
    "Cropped by a tenth, anywhere": lambda image: _crop(image, 0.9, tuple(_random.random(2))),
    "Cropped by a tenth on every side": lambda image: _crop(image, 0.8, (0.5, 0.5)),
}


def _found_copies(paths: list[str], scratch: Path) -> None:
    rows, originals = [], paths[1::2]
    for kind, change in COPIES.items():
        copies = [str(scratch / f"{_random.bytes(8).hex()}.jpg") for _ in originals]
        for original, copy in zip(originals, copies):
            change(Image.open(original).convert("RGB")).save(copy, quality=90)
        ours, theirs = np.split(link_files(originals + copies).groups(), 2)
        rows.append((kind, f"{(ours == theirs).mean():.1%}"))
    table((f"Copies of {len(originals)} images", "Found"), rows)
    groups = link_files(paths).groups()
    print(f"\nGrouped with another: {(np.bincount(groups)[groups] > 1).sum()} of {len(paths)}")


def _costs(data: Path, rounds: int) -> None:
    def group_anew() -> None:
        for file in cache_folder().glob("*.links.npz"):
            file.unlink()
        link_files(paths)

    loader = FolderDataModule(data, splits={"train": "trainval"}).train_dataloader()
    paths = list(map((pool := read_dataset(data, "trainval")).path, range(len(pool))))
    jobs: dict[str, Callable[[], object]] = {
        "One epoch's loading": partial(drain, loader),
        "Grouping": group_anew,
        "Grouping, cached": partial(link_files, paths),
        "Opening, without grouping": partial(read_dataset, data, "trainval"),
    }
    seconds = median_seconds(jobs, rounds)
    table((f"{len(paths)} images", "ms"), [(k, f"{s * 1e3:.1f}") for k, s in seconds.items()])


def _scaling(paths: list[str], scratch: Path) -> None:
    """Each image is a mosaic of sixteen random pieces of the real ones. One in 100 has a copy."""
    images = [np.asarray(Image.open(path).convert("RGB").resize((192, 192))) for path in paths]
    files = [str(scratch / f"{i:06d}.jpg") for i in range(LARGE)]
    for i, file in enumerate(files):
        if i % 100 == 99:
            _crop(Image.open(files[i - 50]), 0.9, (0.5, 0.5)).save(file)
            continue
        places = _random.integers(0, (len(images), 160, 160), (4, 4, 3))
        rows = [np.hstack([images[k][y : y + 32, x : x + 32] for k, y, x in row]) for row in places]
        Image.fromarray(np.vstack(rows)).save(file)
    results = []
    for count in (SMALL, LARGE):
        start = time.perf_counter()
        groups = link_files(files[:count]).groups()
        seconds, found = time.perf_counter() - start, (groups[49::100] == groups[99::100]).sum()
        others = count - len(set(groups)) - found
        results.append((f"{count:,}", f"{seconds:.1f}", f"{found} of {count // 100}", others))
    table(("Images", "Seconds", "Copies found", "Other links"), results)


def run(data: Path, scratch: Path, rounds: int) -> None:
    dataset = read_dataset(data)
    paths = sorted(map(dataset.path, range(len(dataset))), key=os.path.basename)
    _found_copies(paths, scratch)
    _costs(data, rounds)
    _scaling(paths, scratch)
    shutil.rmtree(scratch)
