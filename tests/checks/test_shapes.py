"""The rules and the probe for masks, keypoints and corners."""

import json

import pytest
import torch
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader

import lit_collate as lc
from fastai_ext import DetectionDataLoaders
from tests.support.files import put, put_image
from tests.support.frameworks import unzip

BOXES = torch.tensor([[8.0, 8, 32, 28], [80, 50, 110, 80]])


def sample(**changes):
    """Two painted diamonds with every kind of shape. ``changes`` has a function for each field."""
    random = torch.Generator().manual_seed(0)
    centres, halves = (BOXES[:, :2] + BOXES[:, 2:]) / 2, (BOXES[:, 2:] - BOXES[:, :2]) / 2
    corners = centres[:, None] + halves[:, None] * torch.tensor([[0, -1], [1, 0], [0, 1], [-1, 0]])
    pixels = torch.stack(torch.meshgrid(torch.arange(128), torch.arange(96), indexing="xy"), -1)
    masks = ((pixels + 0.5 - centres[:, None, None]).abs() / halves[:, None, None]).sum(-1) <= 1
    target = {
        "boxes": BOXES,
        "labels": torch.tensor([1, 2]),
        "masks": masks.to(torch.uint8),
        "keypoints": torch.cat([corners, torch.full((2, 4, 1), 2)], dim=-1),
        "corners": corners,
    }
    ground = interpolate(torch.rand(1, 3, 9, 12, generator=random), (96, 128), mode="bilinear")[0]
    target |= {name: change(target[name]) for name, change in changes.items()}
    return (ground + masks.any(0)) / 2, target


def codes(problems):
    return [problem.code for problem in problems]


FAULTS = [
    ("masks", lambda masks: masks * torch.tensor([1, 0])[:, None, None], "mask-empty"),
    ("masks", lambda masks: masks.flip(-1), "mask-off-box"),
    ("keypoints", lambda points: points.flip(0), "keypoints-off-box"),
    ("keypoints", lambda points: points / torch.tensor([128, 96, 1]), "keypoints-normalised"),
    ("corners", lambda corners: corners[:, [0, 2, 1, 3]], "corners-not-convex"),
    ("corners", lambda corners: corners * torch.nan, "corners-not-convex"),
    ("corners", lambda corners: corners / 128, "corners-off-box"),
    ("corners", lambda corners: corners + 12, "corners-off-box"),
]


@pytest.mark.parametrize(("name", "change", "code"), FAULTS)
def test_a_fault_has_one_code_in_batches_and_samples(name, change, code):
    samples = [sample(), sample(**{name: change})]
    for batch in (unzip(samples), lc.DetectionCollate(size=256)(samples)):
        (problem,) = lc.check_batch(batch)
        assert (problem.code, problem.sample.position) == (code, 1)


def test_the_audit_marks_the_object_at_fault():
    report = lc.audit([sample(masks=FAULTS[0][1])], ignore=["boxes-left-behind"])
    (problem,) = report.problems
    (image,) = report.illustrations[problem.message][0].images
    assert [box.corners for box in image.boxes if box.role == "fault"] == [BOXES[1].tolist()]
    assert problem.code == "mask-empty"
    assert "image/jpeg" in report.to_html()


@pytest.mark.parametrize(
    ("name", "change", "code"),
    [
        ("corners", lambda corners: corners[:1], "count-mismatch"),
        ("corners", lambda corners: corners.flatten(1), "field-shape"),
        ("keypoints", lambda points: points.flatten(1), "field-shape"),
        ("masks", lambda masks: masks.amax(0), "field-shape"),
        ("masks", lambda masks: [[1, 2, 3, 4, 5, 6], []], "field-shape"),
    ],
)
def test_a_wrong_shape_or_count(name, change, code):
    assert codes(lc.check_batch(unzip([sample(**{name: change})]))) == [code]


def test_wrong_boxes_are_not_blamed_on_their_shapes():
    assert codes(lc.check_batch(unzip([sample(boxes=lambda b: b / 128)]))) == ["box-normalised"]


@pytest.mark.parametrize(
    "changes",
    [
        {"masks": torch.ones_like},
        {"keypoints": torch.zeros_like},
        {"keypoints": lambda points: points[..., :2] * torch.tensor([1, 1, 1, 0])[:, None]},
        {"corners": lambda corners: corners.flip(1)},
        dict.fromkeys(("boxes", "labels", "masks", "keypoints", "corners"), lambda rows: rows[:0]),
    ],
)
def test_valid_shapes_are_quiet(changes):
    assert lc.check_batch(unzip([sample(), sample(**changes)])) == []


def test_the_validator_stops_for_keypoints_in_unit_range(fit):
    with pytest.raises(lc.BatchError) as caught:
        fit(DataLoader([sample(keypoints=FAULTS[3][1])] * 2, 2, collate_fn=unzip))
    assert caught.value.code == "keypoints-normalised"


def test_the_shapes_in_a_fastai_batch_are_checked():
    for changes, expected in [({}, []), ({"masks": FAULTS[1][1]}, ["mask-off-box"])]:
        samples = [sample(), sample(**changes)]
        dls = DetectionDataLoaders.from_dsets(samples, samples, size=64, bs=2, num_workers=0)
        assert codes(lc.check_batch(dls.valid.one_batch())) == expected


def test_files_are_checked_for_the_kinds_that_are_asked_for(tmp_path):
    put_image(tmp_path / "a.jpg", 128, 96)
    shapes = {"segmentation": [[8, 8, 32, 8, 20, 28]], "keypoints": [20, 20, 2]}
    objects = [
        {"id": i, "image_id": 1, "category_id": 1, "bbox": box, **shapes}
        for i, box in enumerate([[8, 8, 24, 20], [80, 50, 30, 30]])
    ]
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 128, "height": 96}],
        "annotations": objects,
        "categories": [{"id": 1, "name": "kite", "keypoints": ["tip"]}],
    }
    put(tmp_path / "coco.json", json.dumps(document))
    assert lc.audit(tmp_path).problems == []
    report = lc.audit(tmp_path, masks=True, keypoints=True)
    assert codes(report.problems) == ["mask-off-box", "keypoints-off-box"]
    for problem in report.problems:
        (image,) = report.illustrations[problem.message][0].images
        assert (problem.count, image.boxes[-1].corners) == (1, BOXES[1].tolist())
    assert "image/jpeg" in report.to_html()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("tiny_coco", "masks"), ("tiny_coco", "keypoints"), ("dental", "masks"), ("pens", "rotated")],
)
def test_real_shapes_are_quiet(real, name, kind):
    dataset = lc.read_dataset(real / name, "train", **{kind: True})
    samples = [dataset[i] for i in range(8)]
    for augment in (None, lc.Augment.strong(rotate=30)):
        assert lc.check_batch(lc.DetectionCollate(size=128, augment=augment)(samples)) == []


class Flipped(torch.utils.data.Dataset):
    def __init__(self, forgotten):
        self.forgotten = forgotten

    def __len__(self):
        return 4

    def __getitem__(self, i):
        if torch.rand(()) < 0.5:
            return sample()
        changes = {
            "boxes": lambda b: torch.stack([128 - b[:, 2], b[:, 1], 128 - b[:, 0], b[:, 3]], 1),
            "masks": lambda masks: masks.flip(-1),
            "keypoints": lambda p: torch.cat([128 - p[..., :1], p[..., 1:]], -1),
            "corners": lambda p: torch.cat([128 - p[..., :1], p[..., 1:]], -1),
        }
        image, target = sample(**{k: v for k, v in changes.items() if k != self.forgotten})
        return image.flip(-1), target


@pytest.mark.parametrize("forgotten", ["masks", "keypoints", "corners", None])
def test_the_probe_names_what_a_flip_leaves_behind(forgotten):
    found = [p for p in lc.audit(Flipped(forgotten)).problems if p.code == "boxes-left-behind"]
    assert [forgotten in problem.message for problem in found] == [True] * bool(forgotten)
