import re
import tarfile
from functools import cache

import pytest
import torch
from PIL import Image
from torchvision.datasets import CocoDetection, VOCDetection

from fastai_ext import DetectionDataLoaders
from lit_collate import DetectionCollate, VOCDataModule, audit, check_batch, read_dataset
from lit_collate.io.dataset import select_split
from lit_collate.io.read import ReadOptions, read_index
from lit_collate.structures.carrier import find_records
from tests.support.files import contents
from tests.support.lightning import Given


def counts(dataset, flag="difficult"):
    targets = [dataset.target(i) for i in range(len(dataset))]
    return (
        len(targets),
        sum(len(t["boxes"]) for t in targets),
        sum(int(t[flag].sum()) for t in targets if flag in t),
    )


@pytest.mark.parametrize(
    ("name", "split", "expected", "classes"),
    [
        ("voc2007", "train", (579, 1820, 393), 20),
        ("voc2007", "val", (186, 636, 128), 20),
        ("voc2007", "trainval", (765, 2456, 521), 20),
        ("voc2007", "test", (200, 661, 138), 20),
        ("bccd", None, (364, 4888), 3),
        ("bccd", "trainval", (292,), 3),
        ("vott", None, (200, 206), 4),
        ("vott", "train", (157,), 4),
        ("vott", "val", (43,), 4),
        ("cctv", None, (101, 463), 4),
        ("cells_yolo", None, (38, 3947), 1),
        ("cells_yolo", "valid", (3,), 1),
        ("drone", None, (49, 855), 5),
        ("pens", None, (115, 132), 1),
        ("tiny_coco", "train", (50, 470, 5), 80),
        ("tiny_coco", "val", (50, 382, 5), 80),
    ],
)
def test_counts(real, name, split, expected, classes):
    dataset = read_dataset(real / name, split)
    assert (
        counts(dataset, "iscrowd" if name == "tiny_coco" else "difficult")[: len(expected)]
        == expected
    )
    assert dataset.num_classes == classes + 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name",
    [
        "voc2007",
        "bccd",
        "vott",
        "cctv",
        "cells_yolo",
        "tiny_coco",
        "drone",
        "dental",
        "pens",
        "four_formats",
    ],
)
def test_every_split_is_read_quietly(real, name, caplog):
    index = read_index(real / name, ReadOptions())
    assert all(len(select_split(index, split)) for split in (None, *index.split_names))
    assert not caplog.messages


def test_the_audit_keeps_the_counts(real):
    problems = audit(read_dataset(real / "tiny_coco", "train")).problems
    assert [problem.count for problem in problems if problem.code == "crowd-region"] == [5]


@pytest.mark.parametrize(("name", "other"), [("bccd", "csv"), ("cctv", "yolo")])
def test_two_formats_give_the_same_boxes(real, name, other):
    ours, theirs = (contents(read_dataset(real / name, format=f, origin=0)) for f in ("voc", other))
    assert ours.keys() == theirs.keys()
    for key, objects in ours.items():
        assert [(n, pytest.approx(box, abs=0.011)) for n, box in objects] == theirs[key]


@pytest.mark.parametrize(("name", "split"), [("voc2007", "val"), ("bccd", "val"), ("cctv", None)])
def test_no_batch_has_an_error(real, name, split):
    dataset = read_dataset(real / name, split)
    for batch in torch.utils.data.DataLoader(dataset, 8, collate_fn=DetectionCollate(32)):
        for form in (batch, batch.to_torchvision()):
            assert [
                p for p in check_batch(form, dataset.num_classes, 32) if p.severity == "error"
            ] == []


def test_the_full_official_years(real, tmp_path):
    @cache
    def blank(width, height):
        Image.new("L", (width, height)).save(path := tmp_path / f".{width}x{height}", "JPEG")
        return path

    with tarfile.open(real / "voc_annotations.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for year in tmp_path.glob("VOCdevkit/*"):
        (year / "JPEGImages").mkdir()
        for xml in year.glob("Annotations/*.xml"):
            text = xml.read_text()
            size = (int(re.search(rf"<{side}>(\d+)", text)[1]) for side in ("width", "height"))
            (year / f"JPEGImages/{xml.stem}.jpg").hardlink_to(blank(*size))

    both = VOCDataModule(tmp_path, years=(2007, 2012), splits={"train": "trainval"})
    assert counts(both.get_dataset("train")) == (
        5011 + 11540,
        15662 + 31561,
        15662 + 31561 - 12608 - 27450,
    )
    assert counts(both.get_dataset("test")) == (4952, 14976, 14976 - 12032)
    assert both.num_classes == 21


@pytest.mark.parametrize("name", ["voc2007", "tiny_coco"])
def test_torchvisions_datasets_give_the_readers_boxes_in_both_frameworks(real, tmp_path, name):
    if name == "voc2007":
        (year,) = (real / name).rglob("ImageSets")
        (tmp_path / "VOCdevkit").mkdir()
        (tmp_path / "VOCdevkit/VOC2007").symlink_to(year.parent)
        theirs, flags = VOCDetection(tmp_path, "2007", "val"), ["difficult"]
    else:
        theirs = CocoDetection(
            real / name / "val2017", real / name / "annotations/instances_val2017.json"
        )
        flags = ["iscrowd", "area"]
    ours = read_dataset(real / name, "val")
    expected = {ours.target(i)["image_id"]: ours.target(i) for i in range(len(ours))}
    data = Given(val=theirs, size=32)
    dls = DetectionDataLoaders.from_dsets(theirs, theirs, size=32, num_workers=0)
    for classes, batches in (
        (data.classes, [batch.origins for batch in data.val_dataloader()]),
        (dls.vocab, [find_records(batch[0]) for batch in dls.valid]),
    ):
        found = {t["image_id"]: t for origins in batches for t in origins.original_targets()}
        assert found.keys() == expected.keys()
        for key, target in expected.items():
            names = [classes[label] for label in found[key]["labels"].tolist()]
            assert names == [ours.classes[label] for label in target["labels"]]
            for field in ("boxes", *flags):
                torch.testing.assert_close(found[key][field], target[field], atol=0.01, rtol=0)
