"""Time and memory to open large datasets, each in a process of its own."""

import contextlib
import gc
import io
import multiprocessing
import os
import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from pycocotools.coco import COCO

from benchmarks import large_sets
from benchmarks.timing import table
from lit_collate import read_dataset


def _open(folder: Path, by_pycocotools: bool) -> tuple[float, float, float]:
    """Seconds, megabytes held afterwards, and megabytes at the peak."""
    os.environ["LIT_COLLATE_CACHE"] = tempfile.mkdtemp(dir=folder.parent)  # a first opening
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        opened = COCO(folder / "instances.json") if by_pycocotools else read_dataset(folder)
    seconds = time.perf_counter() - start
    gc.collect()
    held, peak = (
        psutil.Process().memory_info().rss,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )
    del opened
    return seconds, (held - before) / 1e6, (peak - before) / 1e6


def _measure(folder: Path, by_pycocotools: bool = False) -> tuple[float, float, float]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with context.Pool(1) as pool:
        return pool.apply(_open, (folder, by_pycocotools))


def run(data: Path, scratch: Path, rounds: int) -> None:
    rows = []
    for format in ("voc", "coco", "yolo", "csv"):
        small, large = (
            _measure(large_sets.write(scratch / str(n), format, n)) for n in (10_000, 100_000)
        )
        rows.append((format.upper(), *(f"{a:.1f} / {b:.1f}" for a, b in zip(small, large))))
        shutil.rmtree(scratch)
    table(("10,000 / 100,000 images", "Seconds", "MB held", "MB at the peak"), rows)

    rows = []
    for polygons in (True, False):
        folder = large_sets.write(scratch / str(polygons), "coco", 118_000, polygons)
        turns = [(_measure(folder), _measure(folder, True)) for _ in range(min(rounds, 3))]
        for name, runs in zip(("lit-collate", "pycocotools"), zip(*turns)):
            title = f"{name}, {'with polygons' if polygons else 'boxes only'}"
            rows.append((title, *(f"{statistics.median(values):.1f}" for values in zip(*runs))))
    table(("118,000 images, 860,000 boxes", "Seconds", "MB held", "MB at the peak"), rows)
