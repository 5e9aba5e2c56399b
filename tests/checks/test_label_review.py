"""Ranking images by how strongly a model contradicts their labels."""

import re

import numpy as np
import pytest

import lit_collate as lc
from fastai_ext import DetectionDataLoaders, detection_learner
from lit_collate.checks.label_scores import strongest_doubt
from tests.support.files import painted_folder
from tests.support.models import PaintFinder


def module(classes="abc"):
    return lc.DetectionModule(PaintFinder(), classes=list(classes))


def learner(root):
    return detection_learner(DetectionDataLoaders.from_path(root, size=96, bs=2), PaintFinder())


def rewrite(file, pattern, new):
    file.write_text(re.sub(pattern, new, file.read_text(), count=1, flags=re.DOTALL))


@pytest.mark.parametrize("make", [lambda _: module(), lambda _: PaintFinder(), learner])
def test_wrong_labels_are_ranked_first(tmp_path, make):
    model = make(root := painted_folder(tmp_path / "data", 5))
    assert lc.audit(root, model=model).problems == []
    rewrite(root / "1.xml", "<object>.*?</object>", "")
    rewrite(root / "3.xml", "<name>c<", "<name>b<")
    report = lc.audit(root, model=model)
    (problem,), first = report.problems, [str(root / "3.png"), str(root / "1.png")]
    assert problem.code == "label-suspect" and list(report.label_scores)[:2] == first
    assert [example.partition(": ")[0] for example in problem.examples] == first
    boxes = report.illustrations[problem.message][0].images[0].boxes
    assert [box.role for box in boxes[-2:]] == ["fault", "detection"]
    assert len(report.label_scores) == 5 and lc.Report.from_json(report.to_json()) == report


def test_classes_are_matched_by_name(tmp_path):
    root = painted_folder(tmp_path, 3)
    assert lc.audit(root, model=module(), classes=list("cab")).problems == []
    assert lc.audit(root, model=module("axy")).problems == []
    assert [one.code for one in lc.audit(root, model=module("xyz")).problems] == ["classes-differ"]
    for source, model in ((root, "last.ckpt"), ([lc.read_dataset(root)[0]], module())):
        with pytest.raises(TypeError, match="invalid-argument"):
            lc.audit(source, model=model)


@pytest.mark.parametrize(
    ("box", "label", "flag", "kind"),
    [
        ([0, 0, 20, 22], 1, None, None),
        ([50, 50, 70, 70], 1, None, "no box"),
        ([0, 0, 20, 20], 2, None, "other class"),
        ([10, 0, 30, 20], 1, None, "badly placed"),
        ([0, 0, 20, 20], -2, None, None),
        ([0, 0, 20, 20], 2, "difficult", None),
        ([0, 0, 90, 90], 1, "iscrowd", None),
        ([0, 0, 90, 90], 2, "iscrowd", "no box"),
    ],
)
def test_what_contradicts_a_box(box, label, flag, kind):
    found = {"boxes": [[0, 0, 20, 20]], "labels": [1], "scores": [0.9]}
    truth = {"boxes": [box], "labels": [label]}
    truth |= {name: [name == flag] for name in ("difficult", "iscrowd")}
    sides = ({name: np.array(rows, float) for name, rows in one.items()} for one in (found, truth))
    doubt = strongest_doubt(*sides)
    assert (doubt and doubt.kind) == kind
