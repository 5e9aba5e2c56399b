"""The same three images as other libraries' real datasets."""

import json

import datasets
import numpy as np
from PIL import Image
from torchvision.datasets import CocoDetection, VOCDetection

from lit_collate import read_dataset
from tests.support.files import put, put_image, voc_xml

OBJECTS = [[("cat", [4, 2, 20, 12]), ("dog", [22, 10, 38, 28])], [], [("dog", [0, 0, 9, 9])]]
BOXES = [[box for _, box in objects] for objects in OBJECTS]
NAMES = [[name for name, _ in objects] for objects in OBJECTS]


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def plain_image():
    return Image.fromarray(np.zeros((30, 40, 3), np.uint8))


def voc_detection(root, **options):
    folder = root / "VOCdevkit/VOC2007"
    for i, objects in enumerate(OBJECTS):
        put_image(folder / f"JPEGImages/{i}.jpg")
        xml = voc_xml([(n, (b[0] + 1, b[1] + 1, *b[2:])) for n, b in objects], filename=f"{i}.jpg")
        put(
            folder / f"Annotations/{i}.xml",
            xml.replace("</name>", "</name><difficult>1</difficult>", 1),
        )
    put(folder / "ImageSets/Main/train.txt", "0\n1\n2\n")
    return VOCDetection(root, "2007", "train", **options)


def coco_detection(root, ids=(3, 7)):
    id_of = dict(zip(("cat", "dog"), ids))
    rows = [
        {
            "image_id": 10 + i,
            "category_id": id_of[name],
            "bbox": xywh(box),
            "area": 50,
            "iscrowd": 0,
        }
        for i, objects in enumerate(OBJECTS)
        for name, box in objects
    ]
    document = {
        "images": [
            {"id": 10 + i, "file_name": put_image(root / f"{i}.jpg").name} for i in range(3)
        ],
        "annotations": [{"id": number, **row} for number, row in enumerate(rows)],
        "categories": [{"id": key, "name": name} for name, key in id_of.items()],
    }
    return CocoDetection(root, put(root / "coco.json", json.dumps(document)))


def hugging_face(as_list=False, names=("cat", "dog")):
    box, label = (
        datasets.Sequence(datasets.Value("float32")),
        datasets.ClassLabel(names=list(names)),
    )
    rows = [[{"bbox": xywh(b), "category": names.index(n)} for n, b in one] for one in OBJECTS]
    feature = [{"bbox": box, "category": label}]
    if not as_list:
        rows = [{key: [row[key] for row in one] for key in ("bbox", "category")} for one in rows]
        feature = {"bbox": datasets.Sequence(box), "category": datasets.Sequence(label)}
    features = datasets.Features({"image": datasets.Image(), "objects": feature})
    return datasets.Dataset.from_dict({"image": [plain_image()] * 3, "objects": rows}, features)


def folder_of(root, *names, count=4):
    """Each image has one box, of each of the classes in turn. Its id starts with that class."""
    for i in range(count):
        name = names[i % len(names)]
        put_image(root / f"{name}{i}.jpg")
        put(root / f"{name}{i}.xml", voc_xml([(name, (3, 3, 20, 20))]))
    return read_dataset(root)


def named_boxes(batches, classes):
    """The boxes in original pixels and the class names, image by image."""
    targets = [t for batch in batches for t in batch.restore(batch.to_torchvision()[1])]
    boxes = [t["boxes"].double().round(decimals=2).tolist() for t in targets]
    return boxes, [[classes[label] for label in t["labels"]] for t in targets]
