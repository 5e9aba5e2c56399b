"""The loaders that users have today, each in its usual recipe."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import albumentations
import cv2
import torch
from albumentations.pytorch import ToTensorV2
from fastai.vision import all as fastai
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.datasets import VOCDetection
from torchvision.transforms import v2
from ultralytics.cfg import get_cfg
from ultralytics.data import YOLODataset

from lit_collate import DetectionDataset

SIZE, BATCH = 320, 16


def _loader(
    dataset: Any, workers: int, collate: Any = None, shuffle: bool = False
) -> DataLoader[Any]:
    def stack_images(samples: list[Any]) -> Any:
        images, targets = zip(*samples)
        return torch.stack(images), targets

    return DataLoader(
        dataset,
        BATCH,
        shuffle,
        num_workers=workers,
        collate_fn=collate or stack_images,
        persistent_workers=workers > 0,
    )


def torchvision(dataset: DetectionDataset, workers: int) -> Any:
    steps = v2.Compose([v2.ToImage(), v2.Resize((SIZE, SIZE)), v2.SanitizeBoundingBoxes()])

    def transforms(image: Any, parsed: dict[str, Any]) -> Any:
        objects = parsed["annotation"]["object"]
        corners = [
            [float(o["bndbox"][key]) for key in ("xmin", "ymin", "xmax", "ymax")] for o in objects
        ]
        boxes = tv_tensors.BoundingBoxes(
            torch.tensor(corners).reshape(-1, 4), format="XYXY", canvas_size=image.size[::-1]
        )
        return steps(
            image,
            {
                "boxes": boxes,
                "labels": torch.tensor([dataset.classes.index(o["name"]) for o in objects]),
            },
        )

    voc = VOCDetection.__new__(VOCDetection)  # its constructor insists on the official folders
    voc.images = [dataset.path(i) for i in range(len(dataset))]
    voc.targets = [
        str(Path(path.replace("JPEGImages", "Annotations")).with_suffix(".xml"))
        for path in voc.images
    ]
    voc.transforms = transforms
    return _loader(voc, workers)


def albumentations_pipeline(augments: bool, *last: Any) -> Any:
    steps = [albumentations.LongestMaxSize(SIZE), albumentations.PadIfNeeded(SIZE, SIZE)]
    if augments:
        steps += [
            albumentations.Affine(scale=(0.5, 1.5), translate_percent=(-0.1, 0.1)),
            albumentations.HueSaturationValue(p=1),
            albumentations.HorizontalFlip(),
        ]
    return albumentations.Compose(
        [*steps, *last], albumentations.BboxParams("pascal_voc", ["labels"])
    )


class _Albumented(Dataset[Any]):
    def __init__(self, dataset: DetectionDataset, augments: bool) -> None:
        self.dataset, self.steps = dataset, albumentations_pipeline(augments, ToTensorV2())

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, i: int) -> Any:
        target, image = (
            self.dataset.target(i),
            cv2.imread(self.dataset.path(i), cv2.IMREAD_COLOR_RGB),
        )
        result = self.steps(
            image=image, bboxes=target["boxes"].numpy(), labels=target["labels"].numpy()
        )
        return result.pop("image"), result


def albumentations_with_opencv(
    dataset: DetectionDataset, workers: int, augments: bool = False
) -> Any:
    return _loader(_Albumented(dataset, augments), workers, shuffle=augments)


def stock_fastai(dataset: DetectionDataset, workers: int) -> Any:
    targets = [dataset.target(i) for i in range(len(dataset))]
    boxes = [target["boxes"].tolist() for target in targets]
    names = [[dataset.classes[label] for label in target["labels"]] for target in targets]
    block = fastai.DataBlock(
        blocks=(fastai.ImageBlock, fastai.BBoxBlock, fastai.BBoxLblBlock),
        n_inp=1,
        getters=[lambda i: dataset.path(i), lambda i: boxes[i], lambda i: names[i]],
        splitter=lambda items: [items, items],
        item_tfms=fastai.Resize(SIZE, "pad", "zeros"),
    )
    return block.dataloaders(
        list(range(len(dataset))), bs=BATCH, num_workers=workers, device="cpu"
    ).valid


def write_yolo(dataset: DetectionDataset, folder: Path) -> None:
    """A copy for Ultralytics, which writes beside the data."""
    for part in ("images", "labels"):
        (folder / part).mkdir()
    for i in range(len(dataset)):
        image, target = dataset[i]
        low, high = (target["boxes"] / torch.tensor(image.shape[:0:-1] * 2)).split(2, 1)
        rows = torch.cat([target["labels"][:, None] - 1, (low + high) / 2, high - low], 1).tolist()
        (folder / f"labels/{i}.txt").write_text(
            "".join(" ".join(f"{v:g}" for v in row) + "\n" for row in rows)
        )
        shutil.copyfile(dataset.path(i), folder / f"images/{i}.jpg")


def write_coco(dataset: DetectionDataset, path: Path) -> None:
    """One file for DALI, whatever splits the images are of."""
    images: list[Any] = []
    objects: list[Any] = []
    for i in range(len(dataset)):
        image, target = dataset[i]
        name = os.path.abspath(dataset.path(i))
        images.append(
            {"id": i, "file_name": name, "height": image.shape[1], "width": image.shape[2]}
        )
        for (x1, y1, x2, y2), label in zip(target["boxes"].tolist(), target["labels"].tolist()):
            objects.append(
                {"image_id": i, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            )
    classes = [{"id": label} for label in range(1, dataset.num_classes)]
    path.write_text(json.dumps({"images": images, "annotations": objects, "categories": classes}))


def ultralytics_segments(classes: list[str], folder: Path, workers: int) -> Any:
    """Its default augmentation, with one mask of the canvas's size for each object."""
    yolo = YOLODataset(
        str(folder),
        imgsz=SIZE,
        augment=True,
        batch_size=BATCH,
        hyp=get_cfg(overrides={"mask_ratio": 1, "overlap_mask": False}),
        data={"names": dict(enumerate(classes)), "channels": 3},
        task="segment",
    )
    return _loader(yolo, workers, YOLODataset.collate_fn, shuffle=True)


def ultralytics(
    dataset: DetectionDataset, workers: int, folder: Path, cache: bool, augments: bool = False
) -> Any:
    data = {"names": dict(enumerate(dataset.classes[1:])), "channels": 3}
    yolo = YOLODataset(
        str(folder / "images"),
        imgsz=SIZE,
        augment=augments,
        batch_size=BATCH,
        cache="ram" if cache else False,
        hyp=get_cfg(),
        data=data,
    )
    return _loader(yolo, workers, YOLODataset.collate_fn, shuffle=augments)
