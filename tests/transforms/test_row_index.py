"""Per-box fields follow their boxes, however a transform selects them."""

import copy

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from lit_collate import SquareResize
from tests.support.lightning import Given

LABELS = [1, 2, 1, 1]


def sample():
    """Box ``i`` is ``10 + i`` pixels high, and has the weight ``i``."""
    boxes = [[20 * i, 0, 20 * i + 10, 10 + i] for i in range(4)]
    target = {"boxes": boxes, "labels": LABELS, "weight": [0, 1, 2, 3], "difficult": [0, 0, 1, 0]}
    return torch.zeros(3, 80, 80, dtype=torch.uint8), target


def select(target, keep, **changes):
    boxes = tv_tensors.wrap(target["boxes"][keep], like=target["boxes"])
    return {**target, "boxes": boxes, "labels": target["labels"][keep], **changes}


def by_mask(image, target):
    return image, select(target, target["boxes"][:, 0] > 30)


def by_class(image, target):
    assert type(target["labels"]) is torch.Tensor and target["labels"].tolist() == LABELS
    return image, select(target, target["labels"] == 1)


def shuffled(image, target):
    return image, select(target, torch.tensor([3, 1, 0, 2]))


def reversed_by_flip(image, target):
    return image, {**target, "boxes": target["boxes"].flip(0), "labels": target["labels"].flip(0)}


def twice(image, target):
    return image, select(select(target, slice(1, None)), torch.tensor([2, 1]))


def every_field(image, target):
    keep = torch.tensor([2, 0])
    return image, {name: values[keep] for name, values in copy.deepcopy(target).items()}


def relabelled(image, target):
    keep = torch.tensor([3, 2])
    return image, select(target, keep, labels=torch.ones_like(target["labels"][keep]))


def some_fields(image, target):
    keep = torch.tensor([2, 3])
    return image, select(target, keep, weight=target["weight"][keep])


def of_a_copy(copier, keep):
    def transform(image, target):
        target = {name: copier(values) for name, values in target.items()}
        return image, select(target, torch.tensor(keep))

    return transform


def only_peeks(image, target):
    target["labels"].flip(0)
    return image, {**target, "labels": target["labels"] + 0}


def through_lists(image, target):
    boxes, labels = (target[name].tolist()[::-1] for name in ("boxes", "labels"))
    return image, {**target, "boxes": boxes, "labels": labels}


SANITISER = v2.SanitizeBoundingBoxes(min_area=115)
CASES = {
    "labels[keep]": (by_mask, [2, 3]),
    "by class": (by_class, [0, 2, 3]),
    "shuffled": (shuffled, [3, 1, 0, 2]),
    "flip": (reversed_by_flip, [3, 2, 1, 0]),
    "twice": (twice, [3, 2]),
    "every field": (every_field, [2, 0]),
    "relabelled": (relabelled, [3, 2]),
    "some fields": (some_fields, [2, 3]),
    "copy": (of_a_copy(copy.copy, [3, 0]), [3, 0]),
    "deepcopy": (of_a_copy(copy.deepcopy, [3, 0, 2, 1]), [3, 0, 2, 1]),
    "only peeks": (only_peeks, [0, 1, 2, 3]),
    "through lists": (through_lists, [3, 2, 1, 0]),
    "then a resize": (v2.Compose([shuffled, SquareResize(80)]), [3, 1, 0, 2]),
    "sanitiser": (v2.Compose([v2.RandomHorizontalFlip(1), SANITISER]), [2, 3]),
    "sanitiser in a function": (lambda image, target: SANITISER(image, target), [2, 3]),
    "function in a Compose": (v2.Compose([by_class, SANITISER]), [2, 3]),
}


@pytest.mark.parametrize("name", CASES)
def test_fields_follow_their_boxes(name):
    transform, rows = CASES[name]
    data = Given(transform, train=[sample()], per_box=["weight"], size=80)
    (batch,) = data.train_dataloader()
    (target,) = batch.to_torchvision()[1]
    assert (target["boxes"][:, 3] - 10).tolist() == target["weight"].tolist() == rows
    assert target["difficult"].tolist() == [row == 2 for row in rows]
    assert target["labels"].tolist() == [LABELS[row] for row in rows]
    assert batch.changes.get("cut", 0) == 4 - len(rows) and not batch.meta


def test_a_transform_runs_once_per_sample():
    calls = []

    def counted(image, target):
        calls.append(1)
        return by_mask(image, target)

    list(Given(counted, train=[sample()] * 4).train_dataloader())
    assert len(calls) == 4


def test_a_transform_gets_only_the_targets_own_keys():
    def doubled(image, target):
        boxes, labels = target.values()
        return image, {"boxes": torch.cat([boxes, boxes]), "labels": torch.cat([labels, labels])}

    image, target = sample()
    data = Given(doubled, train=[(image, target["boxes"], LABELS)])
    assert next(iter(data.train_dataloader())).labels.tolist() == [LABELS * 2]
