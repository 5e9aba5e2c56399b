"""`Augment.strong()` stage by stage, our resize beside others', and its memory over epochs."""

import random
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import psutil
import torch
from PIL import Image
from torch.nn import functional as F

from benchmarks.timing import drain, median_seconds, table
from lit_collate import Augment, DetectionCollate, FolderDataModule, read_dataset
from lit_collate.structures.pixels import as_float
from lit_collate.structures.resampling import Scene, draw_batch, resample
from lit_collate.structures.warping import warp_annotations
from lit_collate.transforms.augment_batch import draw_colour
from lit_collate.transforms.placement import lay_out

_COUNT, _CANVAS, _EPOCHS = 160, (320, 320), 10


def run(data: Path, scratch: Path, rounds: int) -> None:
    threads = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    dataset = read_dataset(data, "trainval")
    raws = [dataset[i] for i in range(_COUNT)]
    samples = [(image.permute(1, 2, 0).contiguous().numpy(), target) for image, target in raws]
    for title, jobs in (("Stage", _stages(samples)), ("Kernel", _kernels(samples))):
        seconds = median_seconds(jobs, rounds)
        table(
            (title, "µs per image"), ((n, f"{s / _COUNT * 1e6:,.0f}") for n, s in seconds.items())
        )
    torch.set_num_threads(threads[0])
    cv2.setNumThreads(threads[1])

    loader = FolderDataModule(data, splits={"train": "trainval"}, augment=Augment.strong())
    batches, megabytes = loader.train_dataloader(), []
    for _ in range(_EPOCHS):
        drain(batches)
        megabytes.append(round(psutil.Process().memory_info().rss / 1e6))
    print(f"\nMB in use after each epoch: {megabytes}")


def _stages(raws: list[Any]) -> dict[str, Callable[[], object]]:
    augment, rng = Augment.strong(), random.Random(0)
    collate = DetectionCollate(_CANVAS, augment=augment)
    samples: Any = [collate.pipeline.prepare(raw) for raw in raws]
    batch, colour = torch.empty((16, 3, *_CANVAS), dtype=torch.uint8), draw_colour(augment, 3, rng)

    def lay_out_all() -> list[Any]:
        return [lay_out(rng.sample(samples, 4), augment, _CANVAS, "letterbox", rng) for _ in raws]

    def draw_all(colour: Any) -> None:
        scenes = [Scene([(sample.image, warp) for sample, warp in one], colour) for one in layouts]
        for i in starts:
            draw_batch(batch, scenes[i : i + 16])

    def move_boxes() -> None:
        for i in starts:  # the first sample of each canvas is changed, so it is a copy
            batch = layouts[i : i + 16]
            copies = [[first._replace(sample=copy(first.sample)), *rest] for first, *rest in batch]
            warp_annotations(copies, augment.min_visibility)

    layouts, starts = lay_out_all(), range(0, _COUNT, 16)
    return {
        "Drawing the geometry": lay_out_all,
        "Resampling four images": partial(draw_all, None),
        "The same with colour": partial(draw_all, colour),
        "Moving and filtering boxes": move_boxes,
        "The whole collate": lambda: drain(collate(raws[i : i + 16]) for i in starts),
        "Making floats": lambda: drain(as_float(batch) for _ in starts),
    }


def _kernels(samples: list[Any]) -> dict[str, Callable[[], object]]:
    """An image to 320 x 240."""
    height, width = size = 240, 320

    def planes(pixels: Any) -> torch.Tensor:
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def warp(pixels: Any) -> object:
        matrix = cv2.getRotationMatrix2D((0, 0), 0, width / pixels.shape[1])
        return cv2.warpAffine(pixels, matrix, (width, height))

    kernels: dict[str, Callable[[Any], object]] = {
        "lit-collate, antialiased": lambda x: resample(planes(x), size),
        "OpenCV, resize": partial(cv2.resize, dsize=(width, height)),
        "OpenCV, warpAffine": warp,
        "OpenCV, INTER_AREA": partial(
            cv2.resize, dsize=(width, height), interpolation=cv2.INTER_AREA
        ),
        "torch": lambda x: F.interpolate(
            torch.from_numpy(x[None]).movedim(3, 1), size, mode="bilinear"
        ),
        "torch, antialiased": lambda x: F.interpolate(
            torch.from_numpy(x[None]).movedim(3, 1), size, mode="bilinear", antialias=True
        ),
        "Pillow": lambda x: Image.fromarray(x).resize((width, height), Image.Resampling.BILINEAR),
    }
    images = [image for image, _ in samples]
    return {name: partial(_each, kernel, images) for name, kernel in kernels.items()}


def _each(kernel: Callable[[Any], object], images: list[Any]) -> None:
    drain(map(kernel, images))
