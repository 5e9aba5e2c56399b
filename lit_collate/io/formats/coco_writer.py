"""Write COCO: ``annotations/instances_train.json`` for ``images/train``, and so on."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from lit_collate.io.formats.base import DECIMALS, FileWriter, OutputDataset, OutputImage
from lit_collate.io.formats.coco_shapes import segmentation_of


def write(folder: Path, dataset: OutputDataset) -> None:
    category_ids = dataset.category_ids or range(1, len(dataset.classes) + 1)
    categories: list[dict[str, object]] = [
        {"id": key, "name": name} for key, name in zip(category_ids, dataset.classes)
    ]
    if "keypoints" in dataset.shapes:
        for category in categories:
            category.update(keypoints=dataset.keypoint_names, skeleton=[])
    (folder / "annotations").mkdir()
    new_image_ids, annotation_ids = count(1), count(1)
    for split, images in dataset.by_split().items():
        own_ids = {image.id for image in images if isinstance(image.id, int)}
        records, annotations = [], []
        for image in images:
            image_id = image.id if len(own_ids) == len(images) else next(new_image_ids)
            (height, width), name = image.size, image.name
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
            "area": areas[row] if areas else round(_area(image, row, width * height), DECIMALS),
            "iscrowd": crowds[row] if crowds else 0,
            "segmentation": (),
        }
        if (masks := image.shapes.get("masks")) is not None:
            annotation["segmentation"] = segmentation_of(masks[row], bool(annotation["iscrowd"]))
        if (corners := image.shapes.get("corners")) is not None:
            annotation["segmentation"] = [corners[row].ravel().tolist()]
        if (keypoints := image.shapes.get("keypoints")) is not None:
            points = [(x, y, int(visibility)) for x, y, visibility in keypoints[row].tolist()]
            annotation["keypoints"] = [value for point in points for value in point]
            annotation["num_keypoints"] = sum(point[2] > 0 for point in points)
        if scores:
            annotation["score"] = scores[row]
        yield annotation


def _area(image: OutputImage, row: int, box_area: float) -> float:
    return image.shapes["masks"][row].area if "masks" in image.shapes else box_area


WRITER = FileWriter(
    write,
    ("iscrowd", "area", "scores"),
    has_class_order=True,
    shapes=(("masks", "corners"), ("keypoints",)),
    has_subfolders=True,
)
