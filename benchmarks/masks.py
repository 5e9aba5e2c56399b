"""COCO's masks under strong augmentation, beside Ultralytics' segmentation loader.

Every loader gives float images of 320 px, and a uint8 mask of that size for each object. The data
is the folder ``tiny_coco`` beside ``--data``.
"""

import json
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from pycocotools import mask as coco_mask
from torch.utils.data import Dataset

from benchmarks import peers
from benchmarks.loaders import at_its_best, compare, load_as_floats
from lit_collate import Augment, DetectionDataModule, read_dataset

_COPIES = 8
"""Of each image, so that an epoch is long beside its start."""


def run(data: Path, scratch: Path, rounds: int) -> None:
    if not (source := data.parent / "tiny_coco").is_dir():
        print(f"\nMasks were not measured: there is no {source}.")
        return
    coco = _repeat(source, scratch / "coco")
    own = partial(_OwnDataset, scratch / "coco/train2017", coco)
    _write_yolo(own(as_pixels=False), scratch / "yolo")
    names = [str(label) for label in range(max(one["id"] for one in coco["categories"]) + 1)]
    datasets = {
        "read_dataset": read_dataset(scratch / "coco", None, masks=True),
        "A Dataset that gives polygons": own(as_pixels=False),
        "A Dataset that gives pixels": own(as_pixels=True),
    }
    loaders = {name: _ours(dataset) for name, dataset in datasets.items()}
    theirs = partial(peers.ultralytics_segments, names, scratch / "yolo/images")
    loaders["Ultralytics"] = at_its_best("Ultralytics", theirs)
    jobs = {name: partial(load_as_floats, loader) for name, loader in loaders.items()}
    compare(jobs, [(name, "Ultralytics") for name in datasets], len(coco["images"]), rounds)


def _ours(dataset: Any) -> Any:
    class Data(DetectionDataModule):
        def build_dataset(self, split: str) -> Any:
            return dataset if split == "train" else None

    module = Data(peers.SIZE, batch_size=peers.BATCH, augment=Augment.strong())
    load_as_floats(loader := module.train_dataloader())
    return loader


def _repeat(source: Path, folder: Path) -> dict[str, Any]:
    """Copy the training images, without the crowd regions on which no loader trains."""
    coco = json.loads((source / "annotations/instances_train2017.json").read_text())
    for part in ("train2017", "annotations"):
        (folder / part).mkdir(parents=True)
    images: list[dict[str, Any]] = []
    objects: list[dict[str, Any]] = []
    for image in coco["images"] * _COPIES:
        number, name = len(images), f"{len(images)}.jpg"
        shutil.copyfile(source / "train2017" / image["file_name"], folder / "train2017" / name)
        images.append(image | {"id": number, "file_name": name})
        for one in coco["annotations"]:
            if one["image_id"] == image["id"] and not one["iscrowd"]:
                objects.append(one | {"id": len(objects), "image_id": number})
    coco |= {"images": images, "annotations": objects}
    (folder / "annotations/instances_train2017.json").write_text(json.dumps(coco))
    return dict(coco)


class _OwnDataset(Dataset[Any]):
    """As a user writes one: it hands on COCO's polygons, or fills them with pycocotools."""

    def __init__(self, folder: Path, coco: dict[str, Any], as_pixels: bool) -> None:
        self.folder, self.images, self.as_pixels = folder, coco["images"], as_pixels
        self.objects = defaultdict(list)
        for one in coco["annotations"]:
            self.objects[one["image_id"]].append(one)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, i: int) -> Any:
        image = simplejpeg.decode_jpeg((self.folder / self.images[i]["file_name"]).read_bytes())
        objects = self.objects[i]
        masks: Any = [one["segmentation"] for one in objects]
        if self.as_pixels and masks:
            runs = [coco_mask.merge(coco_mask.frPyObjects(one, *image.shape[:2])) for one in masks]
            masks = coco_mask.decode(runs).transpose(2, 0, 1)
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (one["bbox"] for one in objects)]
        labels = [one["category_id"] for one in objects]
        return image, {"boxes": boxes, "labels": labels, "masks": masks}


def _write_yolo(dataset: _OwnDataset, folder: Path) -> None:
    """Ultralytics takes one polygon for each object, so the parts of one are chained."""
    shutil.copytree(dataset.folder, folder / "images")
    (folder / "labels").mkdir()
    for i, image in enumerate(dataset.images):
        lines = []
        for one in dataset.objects[i]:
            points = np.concatenate(one["segmentation"]).reshape(-1, 2)
            units = (points / (image["width"], image["height"])).clip(0, 1).ravel()
            lines.append(" ".join(f"{value:g}" for value in (one["category_id"], *units)))
        (folder / f"labels/{i}.txt").write_text("\n".join(lines))
