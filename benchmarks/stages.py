"""Each stage alone, on one thread."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
import simplejpeg
import torch
from PIL import Image

from benchmarks.timing import drain, median_seconds, table
from lit_collate import (
    DetectionBatch,
    DetectionCollate,
    check_batch,
    detection_collate,
    read_dataset,
)
from lit_collate.checks.validation_run import Step, ValidationRun
from lit_collate.io.images import decode, decode_together
from lit_collate.io.samples import image_tensor


def run(data: Path, scratch: Path, rounds: int) -> None:
    dataset, threads = read_dataset(data, "trainval"), torch.get_num_threads()
    paths = [dataset.path(i) for i in range(160)]
    files = [Path(path).read_bytes() for path in paths]
    decoded = [(image_tensor(decode(path)[0]), dataset.target(i)) for i, path in enumerate(paths)]
    resize = DetectionCollate(320)
    chunks = [decoded[i : i + 16] for i in range(0, len(decoded), 16)]
    batches = [cast(DetectionBatch, resize(chunk)) for chunk in chunks]
    validation = ValidationRun(None, None, None, "raise", first_label=1)

    def each(work: Callable[[Any], object], items: list[Any]) -> Callable[[], None]:
        return lambda: drain(map(work, items))

    def decode_batch(start: int) -> object:
        undeclared = [(path, (0, 0)) for path in paths[start : start + 16]]
        return decode_together(undeclared, "auto", (320, 320), "letterbox")

    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    stages = {
        "Decode: simplejpeg": each(simplejpeg.decode_jpeg, files),
        "Decode: OpenCV": each(
            lambda file: cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR), files
        ),
        "Decode: Pillow": each(lambda file: np.asarray(Image.open(io.BytesIO(file))), files),
        "Read, header and decode, as shipped": each(decode_batch, list(range(0, len(paths), 16))),
        "Box rules, resize and collate": each(resize, chunks),
        "check_batch": each(check_batch, batches),
        "The validator after its first step": each(
            lambda batch: validation.check(Step("training", 0, batch), {}), batches
        ),
    }
    seconds = median_seconds(stages, rounds)
    table(
        ("Stage", "µs per image"),
        ((name, f"{s / len(paths) * 1e6:,.2f}") for name, s in seconds.items()),
    )
    torch.set_num_threads(threads)

    rows = []
    for dtype in (torch.uint8, torch.float32):
        images = [image.to(dtype).clone() for image in batches[0].images]
        samples = [
            (image, {name: target[name] for name in ("boxes", "labels", "image_id")})
            for image, target in zip(images, batches[0].to_torchvision()[1])
        ]
        jobs = {
            "stack": each(torch.stack, [images] * 20),
            "collate": each(detection_collate, [samples] * 20),
        }
        stack, collate = median_seconds(jobs, 10 * rounds).values()
        rows.append((dtype, f"{stack * 50:.2f}", f"{collate * 50:.2f}", f"{collate / stack:.2f}"))
    table(("16 ready images", "torch.stack, ms", "detection_collate, ms", "Ratio"), rows)
