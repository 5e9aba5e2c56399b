"""Random datasets, and writers for each format."""

import json
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.support.paint import painted

NAMES = ["cat", "crème brûlée", "dog"]


class AnnotatedImage(NamedTuple):
    name: str
    split: str
    width: int
    height: int
    objects: list


def random_set(seed, count=7):
    rng = np.random.default_rng(seed)
    images = []
    for i in range(count):
        width, height = rng.integers(30, 90, 2).tolist()
        objects = []
        for k in range(3 if i == 0 else 0 if i == 2 else rng.integers(1, 4)):
            x, y = int(rng.integers(width - 9)), int(rng.integers(height - 9))
            box = [x, y, int(rng.integers(x + 4, width + 1)), int(rng.integers(y + 4, height + 1))]
            objects.append((NAMES[k if i == 0 else rng.integers(3)], box))
        images.append(
            AnnotatedImage(f"img {i}.v1", "val" if i % 3 == 1 else "train", width, height, objects)
        )
    return images


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def put_image(path, width=40, height=30, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(path.name.encode())).integers(
        0, 255, (height, width, 3), np.uint8
    )
    Image.fromarray(noise).save(path, **options)
    return path


def voc_xml(objects, width=40, height=30, filename="a.jpg"):
    """``objects`` are names with the coordinates as VOC writes them."""
    boxes = "".join(
        f"<object>\n<name>{name}</name>\n<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n</object>\n"
        for name, (x1, y1, x2, y2) in objects
    )
    size = f"<size><width>{width}</width><height>{height}</height><depth/></size>"
    return f"<annotation>\n<filename>{filename}</filename>\n{size}\n{boxes}</annotation>\n"


def _xml(image):
    objects = [(name, (x1 + 1, y1 + 1, x2, y2)) for name, (x1, y1, x2, y2) in image.objects]
    return voc_xml(objects, image.width, image.height, f"{image.name}.jpg")


def _put_images(root, images, folder):
    for p in images:
        put_image(root / folder.format(p.split) / f"{p.name}.jpg", p.width, p.height)


def _by_split(images):
    return {s: [p for p in images if p.split == s] for s in sorted({p.split for p in images})}


def write_voc(root, images):
    _put_images(root, images, "JPEGImages")
    for split, members in _by_split(images).items():
        put(root / f"ImageSets/Main/{split}.txt", "".join(f"{p.name}\n" for p in members))
        for p in members:
            put(root / f"Annotations/{p.name}.xml", _xml(p))


def write_voc_beside(root, images):
    _put_images(root, images, "{}")
    for p in images:
        put(root / p.split / f"{p.name}.xml", _xml(p))


def coco_document(images):
    ids = dict(zip(NAMES, (1, 7, 9)))
    return {
        "images": [
            {"id": p.name, "file_name": f"{p.name}.jpg", "width": p.width, "height": p.height}
            for p in images
        ],
        "annotations": [
            {"image_id": p.name, "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for p in images
            for name, (x1, y1, x2, y2) in p.objects
        ],
        "categories": [{"id": key, "name": name} for name, key in ids.items()],
    }


def write_coco(root, images, folder="{}2017", file="annotations/instances_{}2017.json"):
    _put_images(root, images, folder)
    for split, members in _by_split(images).items():
        put(
            root / file.format(split),
            json.dumps(coco_document(members), indent=1, ensure_ascii=False),
        )


def write_coco_beside(root, images):
    write_coco(root, images, "{}", "{}/_annotations.coco.json")


def _yolo_rows(p):
    return "".join(
        f"{NAMES.index(name)} {(x1 + x2) / 2 / p.width:.6f} {(y1 + y2) / 2 / p.height:.6f} "
        f"{(x2 - x1) / p.width:.6f} {(y2 - y1) / p.height:.6f}\n"
        for name, (x1, y1, x2, y2) in p.objects
    )


def write_yolo(root, images):
    _put_images(root, images, "images/{}")
    put(root / "data.yaml", f"train: D:\\old\\images\\train\nval: ../images/val\nnames: {NAMES}\n")
    for p in images:
        if p.objects:
            put(root / f"labels/{p.split}/{p.name}.txt", _yolo_rows(p))


def write_darknet(root, images):
    _put_images(root, images, "obj")
    put(root / "obj.names", "\n".join(NAMES))
    for split, members in _by_split(images).items():
        put(root / f"{split}.txt", "".join(f"data/obj/{p.name}.jpg\n" for p in members))
        for p in members:
            put(root / f"obj/{p.name}.txt", _yolo_rows(p))


def _csv_writer(header, row):
    def write(root, images):
        _put_images(root, images, "images")
        for split, members in _by_split(images).items():
            rows = [row(p, *one) for p in members for one in p.objects or [("", [""] * 4)]]
            lines = [header] * bool(header) + [",".join(map(str, cells)) for cells in rows]
            put(root / f"{split}_labels.csv", "\n".join(lines) + "\n")

    return write


def _open_images_row(p, name, box):
    x1, y1, x2, y2 = (v and v / side for v, side in zip(box, (p.width, p.height) * 2))
    return p.name, name, x1, x2, y1, y2, 0


def write_labelme(root, images):
    _put_images(root, images, "{}")
    for p in images:
        shapes = [
            {"label": name, "points": [[x2, y1], [x1, y2]], "shape_type": "rectangle"}
            for name, (x1, y1, x2, y2) in p.objects
        ]
        sizes = {"imageHeight": p.height, "imageWidth": p.width}
        document = {"shapes": shapes, "imagePath": f"{p.name}.jpg", "imageData": None, **sizes}
        put(root / p.split / f"{p.name}.json", json.dumps(document, indent=1, ensure_ascii=False))


def write_cvat(root, images):
    _put_images(root, images, "images")
    lines = ["<annotations>"]
    for p in images:
        size = f'width="{p.width}" height="{p.height}"'
        lines.append(f'<image name="{p.name}.jpg" subset="{p.split.title()}" {size}>')
        for name, (x1, y1, x2, y2) in p.objects:
            lines.append(f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>')
        lines.append("</image>")
    put(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def write_createml(root, images):
    def annotation(name, box):
        x1, y1, x2, y2 = box
        centre = {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2}
        return {"label": name, "coordinates": {**centre, "width": x2 - x1, "height": y2 - y1}}

    _put_images(root, images, "{}")
    for split, members in _by_split(images).items():
        entries = [
            {"image": f"{p.name}.jpg", "annotations": [annotation(*one) for one in p.objects]}
            for p in members
        ]
        put(root / split / "boxes.json", json.dumps(entries, indent=1, ensure_ascii=False))


def _xywh(box):
    x1, y1, x2, y2 = box
    return [x1, y1, x2 - x1, y2 - y1] if x1 != "" else []


def write_jsonl(root, images):
    def line(p):
        boxes, names = [_xywh(box) for _, box in p.objects], [name for name, _ in p.objects]
        row = {"file_name": f"{p.name}.jpg", "objects": {"bbox": boxes, "category": names}}
        return json.dumps(row, ensure_ascii=False)

    _put_images(root, images, "{}")
    for split, members in _by_split(images).items():
        put(root / split / "metadata.jsonl", "\n".join(map(line, members)))


WRITERS = {
    "labelme": write_labelme,
    "cvat": write_cvat,
    "createml": write_createml,
    "jsonl": write_jsonl,
    "csv-one-column": _csv_writer(
        "image,label,bbox", lambda p, name, box: (p.name, name, f'"{_xywh(box)}"')
    ),
    "voc": write_voc,
    "voc-beside": write_voc_beside,
    "coco": write_coco,
    "coco-beside": write_coco_beside,
    "yolo": write_yolo,
    "darknet": write_darknet,
    "csv-tensorflow": _csv_writer(
        "filename,width,height,class,xmin,ymin,xmax,ymax",
        lambda p, name, box: (f"{p.name}.jpg", p.width, p.height, name, *box),
    ),
    "csv-retinanet": _csv_writer(
        "", lambda p, name, box: (f"/old/images/{p.name}.jpg", *box, name)
    ),
    "csv-open-images": _csv_writer(
        "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf", _open_images_row
    ),
}


def annotation_files(root):
    return sorted(path for path in root.rglob("*") if path.is_file() and path.suffix != ".jpg")


def contents(dataset):
    """Each image's objects by its id, in the form of `AnnotatedImage.objects`."""
    return {
        target["image_id"]: [
            (dataset.classes[label], [round(value, 2) for value in box])
            for label, box in zip(target["labels"].tolist(), target["boxes"].tolist())
        ]
        for target in map(dataset.target, range(len(dataset)))
    }


def painted_folder(root, count=10):
    """A VOC folder of painted images. Its classes sort in the order of their channels."""
    for i in range(count):
        image, target = painted(np.random.default_rng(i), count=3 - i % 3, least=16)
        root.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(root / f"{i}.png")
        boxes = target["boxes"].int().tolist()
        objects = [(name, (b[0] + 1, b[1] + 1, *b[2:])) for name, b in zip("abc", boxes)]
        put(root / f"{i}.xml", voc_xml(objects, image.shape[2], image.shape[1], f"{i}.png"))
    return root
