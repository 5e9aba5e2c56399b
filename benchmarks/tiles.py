"""Tiles: predicting beside SAHI, loading beside tiles that are files, and ever larger images.

The data is the folder ``drone`` beside ``--data``. The comparison with SAHI needs a checkpoint of a
torchvision-style detector that was trained on its tiles, named by ``LIT_COLLATE_TILED_CHECKPOINT``.
To run one part, call ``python -m benchmarks.tiles sahi``, ``loading`` or ``scaling``.
"""

import argparse
import math
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch import nn

from benchmarks.timing import drain, median_seconds, table
from lit_collate import DetectionModule, FolderDataModule, evaluate, read_dataset
from lit_collate.loading.tiles import auto_side
from lit_collate.structures.tiling import Tiling

_CHECKPOINT = "LIT_COLLATE_TILED_CHECKPOINT"
_SIZE, _BATCH = 320, 8
_MIN_SCORE = 0.05
_SIDES = (2_000, 6_000, 20_000)
_TILE = 640


def run(data: Path, scratch: Path, rounds: int) -> None:
    if not (drone := data.parent / "drone").is_dir():
        print(f"\nTiles were not measured: there is no {drone}.")
        return
    if checkpoint := os.environ.get(_CHECKPOINT):
        beside_sahi(drone, checkpoint, rounds)
    else:
        print(f"\nSAHI was not measured: {_CHECKPOINT} is not set.")
    loading(drone, scratch, rounds)
    scaling(drone, scratch, _SIDES)


def beside_sahi(drone: Path, checkpoint: str, rounds: int) -> None:
    module = DetectionModule.load_from_checkpoint(checkpoint, map_location="cpu").eval()
    record, val = module.training_record, read_dataset(drone, "val")
    assert record.tile_side and record.size, "The model was not trained on tiles."
    tiling, paths = Tiling(record.tile_side, record.size), [val.path(i) for i in range(len(val))]
    sliced = partial(_sliced_prediction, _as_sahi_model(module, record.size[0]), tiling)
    predictors = {
        "lit-collate": lambda: module.predict(paths, min_score=_MIN_SCORE),
        "SAHI, GREEDYNMM by IOS": lambda: [sliced(path, "GREEDYNMM", "IOS") for path in paths],
        "SAHI, NMS by IOU": lambda: [sliced(path, "NMS", "IOU") for path in paths],
    }
    found: dict[str, Any] = {}

    def keep(name: str) -> None:
        found[name] = predictors[name]()

    seconds = median_seconds({name: partial(keep, name) for name in predictors}, rounds)
    rows = []
    for name, own in seconds.items():
        maps = [evaluate(found[name], val, val.classes, metric).map for metric in ("area", "coco")]
        ratio = own / seconds["lit-collate"]
        rows.append((name, f"{own:.2f}", f"{ratio:.2f}", *(f"{one:.3f}" for one in maps)))
    title = f"{len(paths)} images, tiles of {tiling.side} px"
    table((title, "Seconds", "Ratio", "VOC mAP", "COCO mAP"), rows)


def _as_sahi_model(module: DetectionModule, size: int) -> Any:
    from sahi.models.torchvision import TorchVisionDetectionModel

    class Letterboxing(TorchVisionDetectionModel):
        """Gives the model each slice, and the whole view, on the canvas that it was trained on."""

        def perform_inference(self, image: np.ndarray, image_size: int | None = None) -> None:
            zoom = size / max(image.shape[:2])
            small = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
            canvas = np.full((size, size, 3), 114, np.uint8)
            canvas[: small.shape[0], : small.shape[1]] = small
            with torch.inference_mode():
                (found,) = self.model([torch.from_numpy(canvas).permute(2, 0, 1) / 255])
            self._original_predictions = [found | {"boxes": found["boxes"] / zoom}]

    classes = module.training_record.classes
    assert classes is not None
    return Letterboxing(
        model=module.model,
        device="cpu",
        confidence_threshold=_MIN_SCORE,
        category_mapping={str(label): name for label, name in enumerate(classes.names)},
    )


def _sliced_prediction(model: Any, tiling: Tiling, path: str, merge: str, by: str) -> Any:
    from sahi.predict import get_sliced_prediction

    with Image.open(path) as image:
        size = image.height, image.width
    corners = _corners(tiling, size)
    overlaps = []  # with these, SAHI's slices lie within a few pixels of our tiles
    for length, count in zip(size, (len(set(starts)) for starts in zip(*corners))):
        step = math.ceil(max(1, length - tiling.side) / max(1, count - 1))
        overlaps.append((tiling.side - step + 0.5) / tiling.side)
    objects = get_sliced_prediction(
        path,
        model,
        slice_height=tiling.side,
        slice_width=tiling.side,
        overlap_height_ratio=overlaps[0],
        overlap_width_ratio=overlaps[1],
        postprocess_type=merge,
        postprocess_match_metric=by,
        force_postprocess_type=True,
        verbose=0,
    ).object_prediction_list
    return {
        "boxes": torch.tensor([one.bbox.to_xyxy() for one in objects]).float().reshape(-1, 4),
        "labels": torch.tensor([one.category.id for one in objects], dtype=torch.int64),
        "scores": torch.tensor([float(one.score.value) for one in objects]),
        "path": path,
    }


def _corners(tiling: Tiling, size: tuple[int, int]) -> list[tuple[int, int]]:
    """The top and left of each tile of the grid, in the image's own pixels."""
    return [
        (round(-tile.shift[1] / tile.scale[1]), round(-tile.shift[0] / tile.scale[0]))
        for tile in tiling.grid(size)
    ]


def loading(drone: Path, scratch: Path, rounds: int) -> None:
    """An epoch of windows, beside as many tiles that are JPEG files of the tiles' side."""
    train = read_dataset(drone, "train")
    side = auto_side(train, (_SIZE, _SIZE))
    assert side is not None

    def on_the_fly(**options: Any) -> Any:
        return FolderDataModule(
            drone, _SIZE, batch_size=_BATCH, tile=side, **options
        ).train_dataloader()

    count = sum(map(len, on_the_fly()))
    _cut_into_files(train, Tiling(side, (_SIZE, _SIZE)), count, scratch / "cut")
    choices: dict[str, Any] = {"One thread": {"num_workers": 0}, "Default workers": {}}
    for name, options in choices.items():
        files = FolderDataModule(
            scratch / "cut", _SIZE, batch_size=_BATCH, tile=False, val_share=0, **options
        )
        new_loaders = iter([on_the_fly(**options) for _ in range(1 + rounds)])
        jobs = {
            "Files that were cut beforehand": partial(drain, files.train_dataloader()),
            "On the fly, first epoch": partial(lambda loaders: drain(next(loaders)), new_loaders),
            "On the fly, later epochs": partial(drain, on_the_fly(**options)),
        }
        speeds = {job: count / seconds for job, seconds in median_seconds(jobs, rounds).items()}
        base = speeds["Files that were cut beforehand"]
        rows = [(job, f"{speed:.0f}", f"{speed / base:.2f}") for job, speed in speeds.items()]
        table((f"{name}, {count} tiles of {side} px", "Tiles a second", "Ratio"), rows)


def _cut_into_files(dataset: Any, tiling: Tiling, count: int, folder: Path) -> None:
    folder.mkdir()
    lines, side = [], tiling.side
    for i, numbers in enumerate(np.array_split(np.arange(count), len(dataset))):
        image, boxes = Image.open(dataset.path(i)), dataset.target(i)["boxes"].numpy()
        corners = _corners(tiling, (image.height, image.width))
        for number in numbers:
            top, left = corners[number % len(corners)]
            name = f"{number}.jpg"
            image.crop((left, top, left + side, top + side)).save(folder / name, quality=90)
            inside = (boxes - (left, top, left, top)).clip(0, side)
            inside = inside[(inside[:, 2:] - inside[:, :2] > 4).all(axis=1)]
            rows = [f"{name},{','.join(map(str, box))},object" for box in inside]
            lines += rows or [f"{name},,,,,"]
    (folder / "boxes.csv").write_text("\n".join(["file,xmin,ymin,xmax,ymax,class", *lines]))


class _Free(nn.Module):
    """A detector that costs nothing. It finds one box in each view, and counts the views."""

    num_classes, views = 2, 0

    def losses(self, batch: Any) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def detect(self, batch: Any) -> list[dict[str, torch.Tensor]]:
        self.views += len(batch)
        box, one = torch.tensor([[150.0, 150, 170, 170]]), torch.ones(1)
        return [{"boxes": box, "labels": one.long(), "scores": one} for _ in range(len(batch))]

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        return [[]]


def scaling(drone: Path, scratch: Path, sides: tuple[int, ...]) -> None:
    """Predict on a JPEG of each side, which repeats one real image, in a new process."""
    source, rows = np.asarray(Image.open(read_dataset(drone, None).path(0)).convert("RGB")), []
    for side in sides:
        rest = [(0, max(0, side - length)) for length in source.shape[:2]]
        pixels = np.pad(source[:side, :side], [*rest, (0, 0)], "symmetric")
        data = simplejpeg.encode_jpeg(pixels, 90, colorsubsampling="420")
        (path := scratch / f"{side}.jpg").write_bytes(data)
        del pixels
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            tiles, seconds, before, peak = pool.submit(_predict_once, path).result()
        times = f"{seconds:.2f}", f"{seconds / tiles * 1e3:.1f}"
        memory = f"{peak / 1e6:,.0f}", f"{(peak - before) / 1e6:,.0f}"
        rows.append((f"{side:,} px", f"{len(data) / 1e6:.0f}", tiles, *times, *memory))
    columns = ("File, MB", "Tiles", "Seconds", "ms a tile", "Peak, MB", "Of that, by predict")
    table((f"Tiles of {_TILE} px at size {_SIZE}", *columns), rows)


def _predict_once(path: Path) -> tuple[int, float, int, int]:
    """Give the number of tiles, the seconds, and the memory before and at its peak, in bytes."""
    model = _Free()
    predict = partial(DetectionModule(model).predict, size=_SIZE, tile=_TILE)
    predict(np.zeros((_TILE + 64, _TILE + 64, 3), np.uint8))  # loads the kernels
    model.views, before, start = 0, _memory("VmRSS"), time.perf_counter()
    predict(path)
    return model.views - 1, time.perf_counter() - start, before, _memory("VmHWM")


def _memory(name: str) -> int:
    """Read Linux's own count, since the peak of ``getrusage`` includes the parent process's."""
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("sahi", "loading", "scaling"))
    parser.add_argument("--data", type=Path, default=os.environ.get("LIT_COLLATE_DATA", "."))
    parser.add_argument("--checkpoint", default=os.environ.get(_CHECKPOINT))
    parser.add_argument("--sides", type=int, nargs="+", default=_SIDES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.part == "sahi":
            beside_sahi(args.data / "drone", args.checkpoint, args.rounds)
        elif args.part == "loading":
            loading(args.data / "drone", Path(scratch), args.rounds)
        else:
            scaling(args.data / "drone", Path(scratch), tuple(args.sides))


if __name__ == "__main__":
    main()
