"""Ten times the images against the time to read them, in every format. In the second table every
image has the same name, in a folder of its own."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.timing import median_seconds, table
from lit_collate import read_dataset

SMALL = 1000
Files = Iterator[tuple[str, str]]


def _voc(names: list[str]) -> Files:
    box = "<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for name in names:
        yield f"boxes/{name}.xml", f"<annotation><object><name>a</name>{box}</object></annotation>"


def _coco(names: list[str]) -> Files:
    images = [{"id": i, "file_name": f"{name}.jpg"} for i, name in enumerate(names)]
    rows = [{"image_id": i, "category_id": 1, "bbox": [2, 2, 7, 7]} for i in range(len(names))]
    document = {"images": images, "annotations": rows, "categories": [{"id": 1, "name": "a"}]}
    yield "instances.json", json.dumps(document)


def _yolo(names: list[str]) -> Files:
    return ((f"labels/{name}.txt", "0 .5 .5 .2 .2") for name in names)


def _csv(names: list[str]) -> Files:
    yield "boxes.csv", "".join(f"{name}.jpg,2,2,9,9,a\n" for name in names)


def _labelme(names: list[str]) -> Files:
    document = json.dumps({"shapes": [{"label": "a", "points": [[2, 2], [9, 9]]}]})
    return ((f"boxes/{name}.json", document) for name in names)


def _cvat(names: list[str]) -> Files:
    box = '<box label="a" xtl="2" ytl="2" xbr="9" ybr="9"/>'
    images = "".join(f'<image name="{name}.jpg">{box}</image>' for name in names)
    yield "annotations.xml", f"<annotations>{images}</annotations>"


def _createml(names: list[str]) -> Files:
    boxes = [{"label": "a", "coordinates": {"x": 5, "y": 5, "width": 4, "height": 4}}]
    yield "boxes.json", json.dumps([{"image": f"{n}.jpg", "annotations": boxes} for n in names])


def _jsonl(names: list[str]) -> Files:
    objects = {"bbox": [[9, 9, 7, 7]], "category": [0]}
    rows = (json.dumps({"file_name": f"{name}.jpg", "objects": objects}) for name in names)
    yield "metadata.jsonl", "\n".join(rows)


def _write(folder: Path, writer: Callable[[list[str]], Files], names: list[str]) -> Path:
    folder.mkdir()
    Image.new("RGB", (32, 32)).save(original := folder / ".original.jpg")
    for name in names:
        (path := folder / f"frames/{name}.jpg").parent.mkdir(parents=True, exist_ok=True)
        os.link(original, path)
    for file, content in writer(names):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(content)
    return folder


def run(data: Path, scratch: Path, rounds: int) -> None:
    for pattern in ("{}", "video{}/image"):
        rows = []
        for writer in (_voc, _coco, _yolo, _csv, _labelme, _cvat, _createml, _jsonl):
            jobs = {}
            for count in (SMALL, 10 * SMALL):
                names = [pattern.format(i) for i in range(count)]
                jobs[count] = partial(read_dataset, _write(scratch / str(count), writer, names))
            small, large = median_seconds(jobs, rounds).values()
            rows.append(
                (writer.__name__[1:], f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}")
            )
            for count in jobs:
                shutil.rmtree(scratch / str(count))
        table((pattern, f"{SMALL:,} images, s", f"{10 * SMALL:,}", "Ratio"), rows)
