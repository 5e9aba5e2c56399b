import copy

import pytest
import torch

from lit_collate import DetectionCollate, check_batch, detection_collate
from tests.support.faults import BOXES, FAULTS, WARNINGS, planted, valid_batch


def codes(batch, **options):
    return [found.code for found in check_batch(batch, **options)]


@pytest.mark.parametrize("name", sorted(FAULTS.keys() - {"normalised twice"}))
def test_one_fault_gives_one_problem_with_its_cause(name):
    _, code, words = FAULTS[name]
    (found,) = check_batch(planted(name), num_classes=3, size=(64, 128))
    assert (found.code, found.severity) == (code, "warning" if name in WARNINGS else "error")
    assert words in found.message


def test_all_problems_come_together_and_name_the_sample():
    images, targets = valid_batch()
    targets[1].update(boxes=targets[1]["boxes"] * 3, labels=torch.tensor([1, 9]))
    problems = check_batch(([images[0] * 255, images[1]], targets), num_classes=3)
    assert [found.code for found in problems] == ["image-range", "label-range", "box-outside"]
    assert "sample 1 (id 'id1')" in problems[1].message


def test_valid_batches_in_every_form():
    images, targets = valid_batch()
    batch = detection_collate([*zip(images, targets), (images[0], {})])
    before = copy.deepcopy(batch)
    forms = [
        batch,
        tuple(batch),
        tuple(batch)[:3],
        (images, targets),
        (torch.stack(images), targets),
        (images, [t["boxes"] for t in targets], [t["labels"] for t in targets]),
        (batch.images, {"boxes": batch.boxes, "labels": batch.labels, "mask": batch.mask}),
        (images, [{**t, "boxes": t["boxes"].long()} for t in targets]),
        detection_collate(images),
        (torch.randn(4, 3, 8, 8), torch.tensor([0, 1, 2, 99])),
        (torch.rand(4, 28, 28), torch.zeros(4)),
        (torch.rand(4, 9) * 999, torch.zeros(4)),
        {"input_ids": torch.zeros(4, 9)},
        None,
    ]
    assert [codes(form, num_classes=3) for form in forms] == [[]] * len(forms)
    assert all(map(torch.equal, batch, before))


def test_normalised_boxes_in_one_sample_only():
    images, targets = valid_batch()
    targets[1]["boxes"] /= 128
    assert codes((images, targets)) == ["box-normalised"]


def test_a_step_that_moves_the_padding():
    batch = DetectionCollate(max_boxes=3)(list(zip(*valid_batch())))
    batch.boxes += 1
    assert codes(batch) == ["padding"]


def test_a_crop_may_drop_most_boxes_and_on_bad_box_may_not():
    sample = (torch.rand(3, 64, 999), [*BOXES, [480, 9, 510, 30]], [1, 1, 1])
    assert codes(DetectionCollate(64, "crop")([sample] * 2)) == []
    sample = (sample[0], [[40, 30, 20, 20], [70, 10, 40, 10], [5, 5, 9, 9]], [1, 1, 1])
    assert codes(DetectionCollate(on_bad_box="drop")([sample] * 2)) == ["boxes-lost"]
