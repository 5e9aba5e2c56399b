"""Reading, auditing and converting, in a process that cannot import torch."""

import json
import subprocess
import sys

from PIL import Image
from torch.utils.data import Dataset

import lit_collate as lc
from tests.support.files import WRITERS, put, put_image, random_set

PROGRAM = """
import contextlib, copy, pathlib, pickle, sys, warnings

BLOCKED = "torch", "scipy", "matplotlib", "numba"
sys.modules.update(dict.fromkeys(BLOCKED))
warnings.simplefilter("ignore")

import lit_collate as lc
from lit_collate.cli import main

with contextlib.suppress(SystemExit):
    main(["--help"])
generated = lc.generate_shapes("generated", train=4, val=2, test=1)
for folder in (generated, *pathlib.Path("formats").iterdir()):
    dataset = lc.read_dataset(folder, "train")
    assert len(dataset) and dataset.classes and pathlib.Path(dataset.path(0)).exists()
    assert lc.audit(folder).images == 7, folder
assert lc.audit("generated", ignore=["image-not-finite", "label-suspect"]).ok
assert main(["check", "faulty", "--size", "8", "--html", "report.html"]) == 1
assert main(["convert", "generated", "converted", "--to", "yolo"]) == 0

del sys.modules["numba"]  # it fills polygons
for shape in ("masks", "keypoints", "rotated"):
    dataset = lc.read_dataset("shapes", **{shape: True})
    for name in ("coco", "yolo", "voc", "labelme", "cvat", "csv"):
        assert lc.write_dataset(dataset, out := f"{shape}-{name}", name).boxes == 6
        if name in ("coco", "yolo", "labelme", "cvat"):
            report = lc.audit(out, 2, tile=False, **{shape: True})
            assert report.boxes == 6, report
            assert str(report) and report.to_json() and "base64" in report.to_html()

class Own(lc.DetectionDataset):
    pass

stored = pickle.dumps(dataset)
for name in BLOCKED[:3]:
    del sys.modules[name]
from torch.utils.data import DataLoader, Dataset, random_split

assert isinstance(dataset, Dataset) and issubclass(Own, Dataset)
for other in (pickle.loads(stored), copy.deepcopy(dataset), lc.read_dataset("shapes")):
    assert isinstance(other, Dataset) and type(other) is lc.DetectionDataset

parts = random_split(dataset + dataset, [4, 8])
(batch,) = DataLoader(parts[0], 4, collate_fn=lc.detection_collate)
assert batch.boxes.shape == (4, 1, 4)
"""


def write_shapes(root):
    """Six images with no split, each with a rotated object. One of those exceeds its image."""
    outline, points = [20, 0, 34, 10, 20, 24, 6, 10], [20, 10, 2, 22, 12, 2]
    shapes = {"bbox": [6, 0, 28, 24], "segmentation": [outline], "keypoints": points}
    document = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": 40, "height": 30} for i in range(6)],
        "annotations": [{"id": i, "image_id": i, "category_id": 1, **shapes} for i in range(6)],
        "categories": [{"id": 1, "name": "kite", "keypoints": ["nose", "tail"]}],
    }
    document["annotations"][0]["segmentation"] = [[20, -4, *outline[2:]]]
    put(root / "annotations.json", json.dumps(document))
    for i in range(6):
        put_image(root / f"{i}.jpg")


def write_faulty(root):
    """A copy in another format, a damaged image, and one that no annotation names."""
    put(root / "boxes.csv", "a.jpg,5,5,9,9,cat\nb.png,5,5,90,9,cat\nc.jpg,5,5,9,9,cat\n")
    put_image(root / "a.jpg")
    Image.open(root / "a.jpg").save(root / "b.png")
    put(root / "c.jpg", "no image")
    put_image(root / "d.jpg")


def test_files_are_read_audited_and_converted_without_torch(tmp_path):
    for name, write in WRITERS.items():
        write(tmp_path / "formats" / name, random_set(0))
    write_shapes(tmp_path / "shapes")
    write_faulty(tmp_path / "faulty")
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "base64" in (tmp_path / "report.html").read_text("utf-8")


def test_a_program_that_imports_torch_first_gets_its_kind_of_dataset(tmp_path):
    write_shapes(tmp_path)
    assert isinstance(lc.read_dataset(tmp_path), Dataset)
