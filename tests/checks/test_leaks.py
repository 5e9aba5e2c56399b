"""Related images in two splits, and copies within one."""

import shutil

import numpy as np
import pytest

from lit_collate import audit
from lit_collate.checks import leaks
from lit_collate.io.similarity.links import Links, Relation
from tests.support.files import put, put_image, voc_xml


def add(root, *names, copy_of=None):
    for name in names:
        put(root / f"{name}.xml", voc_xml([("cat", (3, 3, 20, 20))]))
        put_image(root / f"{name}.jpg")
        if copy_of:
            shutil.copy(root / f"{copy_of}.jpg", root / f"{name}.jpg")


def pairs(report, code):
    found = [problem for problem in report.problems if problem.code == code]
    return [
        [(image.name.rpartition("/")[2], image.split) for image in shown.images]
        for problem in found
        for shown in report.illustrations[problem.message]
    ]


@pytest.mark.parametrize("paths", [["."], ["train", "valid"]])
def test_copies_are_named_with_their_splits(tmp_path, paths):
    add(tmp_path, "train/cow", "train/hen", "valid/owl")
    add(tmp_path, "valid/pig", copy_of="train/cow")
    add(tmp_path, "train/ram", copy_of="train/hen")
    paths = [tmp_path / path for path in paths]
    report = audit(paths)
    ((held_out, trained),) = pairs(report, "split-leak")
    assert held_out == ("pig.jpg", "val") and trained == ("cow.jpg", "left out of training")
    assert pairs(report, "duplicate-image") == [[("ram.jpg", "train"), ("hen.jpg", "train")]]
    assert not pairs(audit(paths, ignore=["shared-image"]), "split-leak")


def test_a_leak_is_counted_once_by_its_closest_relation(tmp_path, monkeypatch):
    add(tmp_path, "train/cow", "train/hen", "val/owl", "val/pig", "val/ram")

    def link_files(paths):
        at = {path[-7:-4]: position for position, path in enumerate(paths)}
        linked = [(at["cow"], at["owl"]), (at["hen"], at["owl"]), (at["owl"], at["pig"])]
        relations = [Relation.SERIES, Relation.COPY, Relation.OVERLAP]
        return Links(len(paths), np.array(linked), np.array(relations))

    monkeypatch.setattr(leaks, "link_files", link_files)
    (problem,) = (report := audit(tmp_path)).problems
    names = [[name for name, _ in pair] for pair in pairs(report, "split-leak")]
    assert problem.count == 2 and names == [["owl.jpg", "hen.jpg"], ["pig.jpg", "hen.jpg"]]


def test_roboflows_copies_in_training_are_no_fault(tmp_path):
    add(tmp_path, "train/cow_jpg.rf.0a", "valid/owl_jpg.rf.2c")
    add(tmp_path, "train/cow_jpg.rf.1b", copy_of="train/cow_jpg.rf.0a")
    assert audit(tmp_path).problems == []


def test_a_copy_in_another_folder(tmp_path):
    add(tmp_path, "monday/cow", "monday/hen", "friday/owl")
    add(tmp_path, "friday/pig", copy_of="monday/cow")
    report = audit((tmp_path / "monday", str(tmp_path / "friday")), val_share=0)
    assert pairs(report, "duplicate-image") == [[("pig.jpg", "train"), ("cow.jpg", "train")]]


def test_the_folders_of_a_yolo_export_share_their_numbers(tmp_path):
    for label, split in enumerate(("train", "valid")):
        put_image(tmp_path / split / "images/cow.jpg")
        put(tmp_path / split / "labels/cow.txt", f"{label} 0.5 0.5 0.4 0.4")
        put_image(tmp_path / split / f"images/{split}.jpg")
        put(tmp_path / split / f"labels/{split}.txt", "")
    report = audit([tmp_path / "train", tmp_path / "valid"])
    assert report.class_counts == {"0": 1, "1": 1} and len(pairs(report, "split-leak")) == 1
