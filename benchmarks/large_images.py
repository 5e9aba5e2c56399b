"""12-megapixel JPEGs to 512 px, on one thread, against a full decode with OpenCV."""

from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image

from benchmarks.timing import drain, median_seconds, table
from lit_collate import FolderDataModule, read_dataset

_BOX = (1001, 803, 2603, 2207)


def run(data: Path, scratch: Path, rounds: int) -> None:
    source, rng, threads = read_dataset(data), np.random.default_rng(0), torch.get_num_threads()
    paths = [scratch / f"{i}.jpg" for i in range(8)]
    for i, path in enumerate(paths):
        # An enlarged image with sensor noise has about the file size of one from a phone.
        pixels = np.asarray(Image.open(source.path(i)).convert("RGB").resize((4032, 3024)))
        pixels = (pixels + rng.normal(0, 4, (3024, 4032, 1))).clip(0, 230).astype(np.uint8)
        pixels[_BOX[1] - 80 : _BOX[3] + 80, _BOX[0] - 80 : _BOX[2] + 80] //= 4
        pixels[_BOX[1] : _BOX[3], _BOX[0] : _BOX[2]] = 255
        Image.fromarray(pixels).save(path, quality=90)
    (scratch / "boxes.csv").write_text(
        "".join(f"{p.name},{','.join(map(str, _BOX))},white\n" for p in paths)
    )
    loader = FolderDataModule(
        scratch, 512, num_workers=0, splits={"val": "trainval"}
    ).val_dataloader()

    def opencv(interpolation: int) -> None:
        for path in paths:
            cv2.resize(cv2.imread(str(path)), (512, 384), interpolation=interpolation)

    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    jobs = {
        "lit-collate": lambda: drain(loader),
        "OpenCV, INTER_LINEAR (not antialiased)": lambda: opencv(cv2.INTER_LINEAR),
        "OpenCV, INTER_AREA": lambda: opencv(cv2.INTER_AREA),
    }
    seconds = median_seconds(jobs, rounds)
    torch.set_num_threads(threads)
    rows = (
        (name, f"{s / len(paths) * 1e3:.0f}", f"{s / seconds['lit-collate']:.2f}")
        for name, s in seconds.items()
    )
    table((f"12 MP, {paths[0].stat().st_size / 1e6:.1f} MB", "ms an image", "Ratio"), rows)

    batch = next(iter(loader))
    box = batch.boxes[0, 0]
    left, top, right, bottom = (box + torch.tensor([-6, -6, 6, 6])).int().tolist()
    ys, xs = (batch.images[0, 0, top:bottom, left:right] > 150).nonzero().T
    paint = torch.stack([xs.min() + left, ys.min() + top, xs.max() + left + 1, ys.max() + top + 1])
    print(f"\nThe box lies within {(paint - box).abs().max():.2f} px of its paint.")
