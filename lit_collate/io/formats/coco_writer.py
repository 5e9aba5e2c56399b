"""Write COCO: ``annotations/instances_train.json`` for ``images/train``, and so on."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from lit_collate.io.formats.base import DECIMALS, FileWriter, OutputDataset, OutputImage
from lit_collate.io.locate.paths import name_of


def write(folder: Path, dataset: OutputDataset) -> None:
    category_ids = dataset.category_ids or range(1, len(dataset.classes) + 1)
    categories = [{"id": key, "name": name} for key, name in zip(category_ids, dataset.classes)]
    (folder / "annotations").mkdir()
    new_image_ids, annotation_ids = count(1), count(1)
    for split, images in dataset.by_split().items():
        own_ids = {image.id for image in images if isinstance(image.id, int)}
        records, annotations = [], []
        for image in images:
            image_id = image.id if len(own_ids) == len(images) else next(new_image_ids)
            (height, width), name = image.size, name_of(image.file)
            records.append({"id": image_id, "file_name": name, "width": width, "height": height})
            for annotation in _annotations(image, category_ids):
                annotations.append({"id": next(annotation_ids), "image_id": image_id, **annotation})
        document = {
            "info": {},
            "licenses": [],
            "categories": categories,
            "images": records,
            "annotations": annotations,
        }
        name = f"instances_{split}.json" if split else "instances.json"
        # In ASCII, since pycocotools opens the file in the system's encoding.
        (folder / "annotations" / name).write_text(json.dumps(document), "ascii")


def _annotations(image: OutputImage, category_ids: Sequence[int]) -> Iterator[dict[str, object]]:
    areas, crowds, scores = map(image.fields.get, ("area", "iscrowd", "scores"))
    for row, (label, (x1, y1, x2, y2)) in enumerate(zip(image.labels, image.boxes.tolist())):
        width, height = round(x2 - x1, DECIMALS), round(y2 - y1, DECIMALS)
        annotation: dict[str, object] = {
            "category_id": category_ids[label],
            "bbox": (x1, y1, width, height),
            "area": areas[row] if areas else round(width * height, DECIMALS),
            "iscrowd": crowds[row] if crowds else 0,
            "segmentation": (),
        }
        if scores:
            annotation["score"] = scores[row]
        yield annotation


WRITER = FileWriter(write, ("iscrowd", "area", "scores"), has_class_order=True)
