"""How often the probe finds a transform of the image alone, and how often it is wrong."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import albumentations as A
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset
from torchvision import tv_tensors
from torchvision.transforms import v2

from benchmarks.timing import table
from lit_collate import read_dataset
from lit_collate.checks.dataset_checks import DatasetChecks
from lit_collate.checks.expectations import Expectations
from lit_collate.checks.options import CheckOptions

_OTHER_SETS = ("bccd", "cctv", "tiny_coco")
_SIZES = (128, 320, None)
_RUNS_PER_TRANSFORM = 12

Transform = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def image_only(*steps: Callable[[Tensor], Tensor]) -> Transform:
    return lambda image, boxes: (v2.Compose(steps)(image), boxes)


def albumentations(*steps: Any) -> Transform:
    pipeline = A.Compose(list(steps), A.BboxParams("pascal_voc", ["labels"], clip=True), seed=0)

    def apply(image: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        pixels = image.permute(1, 2, 0).contiguous().numpy()
        result = pipeline(image=pixels, bboxes=boxes.numpy(), labels=[1] * len(boxes))
        moved = torch.tensor(np.array(result["bboxes"])).reshape(-1, 4)
        return torch.tensor(result["image"].copy()).permute(2, 0, 1), moved

    return apply


def crop(image: Tensor) -> Tensor:
    return v2.RandomCrop([int(side * 0.85) for side in image.shape[1:]])(image)


def resized_crop(least_area: float) -> Callable[[Tensor], Tensor]:
    return lambda image: v2.RandomResizedCrop(image.shape[1:], (least_area, 1))(image)


FLOAT = v2.ToDtype(torch.float32, scale=True)
JITTER = v2.ColorJitter(0.4, 0.4, 0.4, 0.1)
PLANTED = {
    "horizontal flip": image_only(v2.RandomHorizontalFlip()),
    "vertical flip": image_only(v2.RandomVerticalFlip()),
    "flip, jitter and blur": image_only(v2.RandomHorizontalFlip(), JITTER, v2.GaussianBlur(5)),
    "crop to 85%": image_only(crop),
    "resized crop from 8%": image_only(resized_crop(0.08)),
    "resized crop from 70%": image_only(resized_crop(0.7)),
    "rotation to 10 degrees": image_only(v2.RandomRotation(10)),
    "rotation to 45 degrees": image_only(v2.RandomRotation(45)),
    "flip and affine": image_only(
        v2.RandomHorizontalFlip(), v2.RandomAffine(15, (0.1, 0.1), (0.8, 1.2))
    ),
}
VALID = {
    "jitter": JITTER,
    "photometric distortion": v2.RandomPhotometricDistort(p=1),
    "blur": v2.GaussianBlur(11, (0.1, 4)),
    "noise": image_only(FLOAT, v2.GaussianNoise(sigma=0.2)),
    "erasing": image_only(v2.RandomErasing(1)),
    "jitter, noise and erasing with noise": image_only(
        JITTER, FLOAT, v2.GaussianNoise(), v2.RandomErasing(1, value="random")
    ),
    "solarise, invert and equalise": image_only(
        v2.RandomSolarize(128), v2.RandomInvert(), v2.RandomEqualize()
    ),
    "joint flips": v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), JITTER]),
    "joint rotation": v2.RandomRotation(15),
    "joint resized crop": v2.RandomResizedCrop(160),
    "joint zoom out": v2.RandomZoomOut(side_range=(1, 2)),
    "joint affine": v2.RandomAffine(5, (0.05, 0.05), (0.9, 1.1)),
    "grid dropout": albumentations(A.GridDropout(random_offset=True, p=1)),
    "coarse dropout and noise": albumentations(A.CoarseDropout((4, 8), p=1), A.GaussNoise(p=1)),
    "motion blur and JPEG": albumentations(A.MotionBlur(p=1), A.ImageCompression(p=1)),
    "weather": albumentations(A.RandomRain(), A.RandomShadow(), A.RandomSnow()),
    "joint quarter turns": albumentations(A.RandomRotate90(p=1), A.Transpose(), A.CLAHE()),
}


@dataclass
class Augmented:
    """A dataset as users write one."""

    samples: Any
    size: int | None
    transform: Transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, i: int) -> tuple[Tensor, dict[str, Tensor]]:
        image, target = self.samples[i]
        boxes = tv_tensors.BoundingBoxes(
            target["boxes"], format="XYXY", canvas_size=image.shape[1:]
        )
        if self.size is not None:
            image, boxes = v2.Resize((self.size, self.size))(image, boxes)
        image, boxes = self.transform(image, boxes)
        return image, {"boxes": boxes.as_subclass(Tensor)}


def alarms(transform: Transform, datasets: list[Any], seconds: list[float]) -> int:
    """Each run has its own 40 images, and as much time as in a first step."""
    count = 0
    settings = itertools.cycle(itertools.product(_SIZES, datasets))
    for number, (size, dataset) in zip(range(_RUNS_PER_TRANSFORM), settings):
        images = Subset(
            dataset, np.random.default_rng(number).permutation(len(dataset))[:40].tolist()
        )
        augmented: Any = Augmented(images, size, transform)
        loader = DataLoader(augmented, 4, collate_fn=lambda samples: tuple(zip(*samples)))
        start = time.perf_counter()
        checks = DatasetChecks(CheckOptions())
        count += len(checks.check({"training": loader}, "training", Expectations(training=True)))
        seconds.append(time.perf_counter() - start)
    return count


def run(data: Path, scratch: Path, rounds: int) -> None:
    folder = os.environ.get("LIT_COLLATE_DATA")
    paths = [data, *(Path(folder, name) for name in _OTHER_SETS if folder)]
    datasets = [read_dataset(path, "train") for path in paths]
    seconds: list[float] = []
    for title, transforms in (("Of the image alone", PLANTED), ("Valid", VALID)):
        counts = {name: alarms(one, datasets, seconds) for name, one in transforms.items()}
        rows = [(name, count, _RUNS_PER_TRANSFORM) for name, count in counts.items()]
        total = ("all", sum(counts.values()), _RUNS_PER_TRANSFORM * len(counts))
        table((title, "Alarms", "Runs"), [*rows, total])
    print(f"\nSeconds per run: median {statistics.median(seconds):.2f}, most {max(seconds):.2f}")
