import json
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

from lit_collate import Report, audit, detection_collate, read_dataset
from tests.support.files import put, put_image, voc_xml
from tests.support.lightning import painted_samples


def counts(report):
    return {found.code: found.count for found in report.problems}


def test_a_valid_dataset(shapes):
    report = audit(shapes, size=128)
    assert (
        report.ok and report.problems == [] and report.splits == {"train": 14, "val": 5, "test": 3}
    )
    assert sum(report.class_counts.values()) == report.boxes > 20
    assert audit(read_dataset(shapes, "val")).images == 5


def test_every_kind_of_fault_in_files(tmp_path):
    box = ("cat", (3, 3, 20, 20))
    bad = [
        box,
        box,
        ("Cat", (31, 21, 50, 50)),
        ("cat", (9, 9, 2, 2)),
        ("cat", (5, 5, 5, 9)),
        ("cat", (6, 5, 5, 9)),
    ]
    for name, xml in {
        "boxes": voc_xml(bad),
        "size": voc_xml([box], 41),
        "outside": voc_xml([("cat", (91, 91, 99, 99))]),
        "cut": voc_xml([]),
        "xml": "<annotation>",
        "both": voc_xml([]),
    }.items():
        put_image(tmp_path / f"train/{name}.jpg")
        put(tmp_path / f"train/{name}.xml", xml)
    put(tmp_path / "train/cut.jpg", (tmp_path / "train/cut.jpg").read_bytes()[:-200])
    put(tmp_path / "train/orphan.xml", voc_xml([]))
    put_image(tmp_path / "train/bare.jpg")
    put(tmp_path / "val/both.xml", voc_xml([]))
    shutil.copy(tmp_path / "train/both.jpg", tmp_path / "val")

    report = audit(tmp_path, size=40)
    kinds = [
        "unreadable-image",
        "unreadable-annotation",
        "missing-image",
        "missing-annotation",
        "wrong-size",
        "box-clipped",
        "box-empty",
    ]
    kinds += [
        "box-inverted",
        "box-outside",
        "duplicate-box",
        "small-box",
        "similar-classes",
        "split-leak",
    ]
    assert counts(report) == dict.fromkeys(kinds, 1)
    assert not report.ok and report.class_counts == {"Cat": 1, "cat": 5}
    assert "cut.jpg" in str(report) and Report.from_json(report.to_json()) == report


def test_a_report_of_a_later_format_is_refused():
    stored = json.loads(Report("shapes").to_json())
    with pytest.raises(ValueError, match="newer-format"):
        Report.from_json(json.dumps({**stored, "version": 2}))


def test_a_dataset_of_ones_own():
    class Own(list):
        def __getitem__(self, i):
            return super().__getitem__(i) if i else 1 / 0

    samples = Own(painted_samples(6, count=2))
    samples[2][1]["boxes"] = samples[3][1]["boxes"] = torch.tensor([[30.0, 30, 5, 5], [1, 1, 9, 9]])
    samples[4][1]["labels"] = [1]
    report = audit(samples)
    assert counts(report) == {"unreadable-sample": 1, "box-inverted": 2, "count-mismatch": 1}
    assert "sample 2 (id 2)" in str(report)


@pytest.mark.parametrize("workers", [0, 1])
def test_loaders(workers):
    samples = painted_samples(6, count=2)
    report = audit(DataLoader(samples, 4, num_workers=workers, collate_fn=detection_collate))
    assert report.ok and (report.images, report.class_counts) == (6, {"1": 6, "2": 6})
    assert counts(audit(DataLoader(samples, 4, num_workers=workers))) == {"not-stackable": 1}
    samples[5][1]["boxes"] *= torch.nan
    assert counts(
        audit(DataLoader(samples, 4, num_workers=workers, collate_fn=detection_collate))
    ) == {"box-not-finite": 1}


def test_a_dataset_takes_the_options_that_describe_its_samples():
    target = {"boxes": [[2, 2, 20, 20]], "labels": [1]}
    samples = [None, *((torch.rand(3, 40, 40), {**target, "depth": d}) for d in ([1], [1, 2]))]
    assert counts(audit(samples)) == {"unreadable-sample": 1}
    report = audit(samples, per_box=["depth"], skip_none=True)
    assert counts(report) == {"count-mismatch": 1}
    with pytest.raises(TypeError, match=r"audit of a list does not take \['origin'\]"):
        audit(samples, origin=1)


def test_centres_that_are_read_as_corners_get_their_format():
    samples = [(torch.rand(3, 60, 80), [[0.8, 0.5, 0.4, 0.4]], [1])]
    (problem,) = audit(samples, box_format="xywhn").problems
    assert 'box_format="cxcywhn"' in problem.message
    assert audit(samples, box_format="cxcywhn").problems == []


def test_samples_that_cannot_be_read_are_counted():
    samples = [(torch.rand(3, 60, 80), [[8, 8, 40, 40]], [label]) for label in (0, 1, 0)]
    report = audit(samples, classes=["cat"])
    assert (report.images, counts(report)) == (3, {"classes-differ": 2})


def test_an_empty_list_is_not_called_clean():
    assert [problem.code for problem in audit([]).problems] == ["not-checked"]
