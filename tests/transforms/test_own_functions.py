"""Per-box fields follow their boxes through a user's function, or the function is refused."""

import copy

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from lit_collate import BatchError, DetectionCollate, SquareResize
from tests.support.lightning import Given
from tests.support.paint import assert_on_paint, painted

LABELS = [1, 2, 1, 1]
SANITISER = v2.SanitizeBoundingBoxes(min_area=115)


def sample(labels=LABELS, **fields):
    """Box ``i`` is ``10 + i`` pixels high, and has the weight ``i``."""
    boxes = [[20 * i, 0, 20 * i + 10, 10 + i] for i in range(4)]
    target = {"boxes": boxes, "labels": labels, "weight": [0, 1, 2, 3], "difficult": [0, 0, 1, 0]}
    return torch.zeros(3, 80, 80, dtype=torch.uint8), target | fields


def rows_of(batch):
    return (batch.boxes[0, :, 3] - batch.boxes[0, :, 1] - 10).round().int().tolist()


def selecting(rows, *names):
    def transform(image, target):
        target = copy.deepcopy(target)
        return image, target | {name: target[name][rows] for name in ("boxes", "labels", *names)}

    return transform


def mirror_and_sort(*names):
    def transform(image, target):
        boxes = target["boxes"].numpy().copy()
        boxes[:, [0, 2]] = 80 - boxes[:, [2, 0]]
        order = np.argsort(boxes[:, 0])
        moved = {name: np.asarray(target[name])[order] for name in ("labels", *names)}
        return image.flip(-1), {**target, **moved, "boxes": boxes[order]}

    return transform


def jitter_and_sort(image, target):
    return mirror_and_sort()(image, target | {"boxes": target["boxes"] + torch.rand(4, 4) / 2})


def replace_the_first(image, target):
    image, target = selecting([1, 2, 3, 0])(image, target)
    target["boxes"][3] = torch.tensor([0, 40, 10, 50])
    return image, target


def mirror_and_swap_classes(image, target):
    boxes = target["boxes"][:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
    return image.flip(-1), {
        "boxes": boxes + torch.tensor([80, 0, 80, 0]),
        "labels": 3 - target["labels"],
    }


ALIGNED = {
    "filter": (selecting([2, 3], "weight"), [2, 3]),
    "shuffle": (selecting([3, 1, 0, 2], "weight"), [3, 1, 0, 2]),
    "mirror and sort": (mirror_and_sort("weight"), [3, 2, 1, 0]),
    "other labels in the same order": (mirror_and_swap_classes, [0, 1, 2, 3]),
    "v2's own filter": (v2.Compose([v2.RandomHorizontalFlip(1), SANITISER]), [2, 3]),
    "then v2's filter": (v2.Compose([selecting([3, 0, 2], "weight"), SANITISER]), [3, 2]),
    "then a resize": (v2.Compose([selecting([3, 1], "weight"), SquareResize(80)]), [3, 1]),
}


@pytest.mark.parametrize("name", ALIGNED)
def test_a_field_that_is_kept_in_line_arrives(name):
    transform, rows = ALIGNED[name]
    batch = DetectionCollate(per_box=["weight"], augment=transform)([sample()])
    assert rows_of(batch) == batch.extras["weight"][0].tolist() == rows
    assert batch.changes.get("cut", 0) == 4 - len(rows) and not batch.meta


@pytest.mark.parametrize("labels", [LABELS, [1] * 4])
@pytest.mark.parametrize(
    ("transform", "code"),
    [
        (selecting([2, 3]), "count-mismatch"),
        (selecting([0, 1, 2, 3, 0]), "count-mismatch"),
        (lambda image, target: SANITISER(image, target), "count-mismatch"),
        (selecting([3, 1, 0, 2]), "fields-misaligned"),
        (selecting([3, 2, 1, 0]), "fields-misaligned"),
        (mirror_and_sort(), "fields-misaligned"),
        (jitter_and_sort, "fields-misaligned"),
        (replace_the_first, "fields-misaligned"),
    ],
)
@pytest.mark.parametrize("field", ["weight", "masks", "difficult"])
def test_a_field_that_no_longer_lines_up_is_refused(transform, code, field, labels):
    masks = {"masks": torch.arange(4).byte()[:, None, None].expand(4, 80, 80)}
    given = sample(labels, **(masks if field == "masks" else {}))
    if field == "masks" and transform.__name__ == "<lambda>":  # v2 filters masks itself
        assert len(DetectionCollate(augment=transform)([given]).extras["masks"][0]) == 2
        return
    with pytest.raises(BatchError, match=f'target\\["{field}"\\]') as caught:
        DetectionCollate(per_box=[field], augment=transform)([given])
    assert (caught.value.code, caught.value.sample.position) == (code, 0)


@pytest.mark.parametrize(
    ("transform", "rows"), [(selecting([3, 1]), [3, 1]), (mirror_and_sort(), [3, 2, 1, 0])]
)
def test_flags_need_no_care_in_training(transform, rows):
    (batch,) = Given(transform, train=[sample()], size=80).train_dataloader()
    assert rows_of(batch) == rows and "difficult" not in batch.extras
    assert batch.labels[0].tolist() == [LABELS[row] for row in rows]
    assert batch.original_targets()[0]["difficult"].tolist() == [0, 0, 1, 0]


def test_a_function_may_read_the_flags_and_never_gets_a_crowd():
    def easy(image, target):
        return selecting(target["difficult"] == 0)(image, target)

    assert rows_of(DetectionCollate(augment=easy)([sample(iscrowd=[1, 0, 0, 0])])) == [1, 3]


@pytest.mark.parametrize(
    "field", [{"masks": torch.ones(4, 80, 80).triu()}, {"keypoints": torch.ones(4, 1, 2)}]
)
def test_masks_or_keypoints_that_stay_behind_are_refused(field):
    def mirror(image, target):
        image, moved = mirror_and_swap_classes(image, target)
        return image, target | {"boxes": moved["boxes"]}

    with pytest.raises(BatchError) as caught:
        DetectionCollate(augment=mirror)([sample(**field)])
    assert caught.value.code == "fields-misaligned"


def test_a_keypoints_visibility_is_a_field():
    points = [[[20 * i + 1, 1, i % 3]] for i in range(4)]
    collate = DetectionCollate(augment=selecting([2, 1], "keypoints", "keypoint_visibility"))
    kept = collate([sample(keypoints=points)]).extras["keypoints"]
    assert kept[0].tolist() == [points[2], points[1]]
    with pytest.raises(BatchError, match="keypoint_visibility"):
        DetectionCollate(augment=selecting([2, 1], "keypoints"))([sample(keypoints=points)])


def test_v2_moves_the_boxes_that_a_function_has_indexed():
    transform = v2.Compose([selecting(slice(None)), v2.RandomHorizontalFlip(1)])
    batch = DetectionCollate(augment=transform)([painted(np.random.default_rng(0), count=2)])
    (image,), (target,) = batch.to_torchvision()
    assert_on_paint(image, target["boxes"], target["labels"])


@pytest.mark.parametrize("convert", [np.asarray, lambda values: values.tolist()])
@pytest.mark.parametrize("rows", [[0, 1], []])
def test_v2_moves_the_arrays_and_lists_that_a_function_returns(convert, rows):
    def to_arrays(image, target):
        kept = {name: convert(target[name][rows]) for name in ("boxes", "labels")}
        return image.permute(1, 2, 0).numpy(), kept

    given = painted(np.random.default_rng(0), count=2)
    flip = v2.RandomHorizontalFlip(1)
    batch = DetectionCollate(augment=v2.Compose([to_arrays, flip]))([given])
    expected = DetectionCollate(augment=flip)([given])
    assert torch.equal(batch.images, expected.images)
    assert torch.equal(batch.boxes[batch.mask], expected.boxes[0, rows])


def test_a_function_runs_once_per_sample_without_such_fields():
    calls = []

    def counted(image, target):
        calls.append(1)
        return mirror_and_sort()(image, target)

    list(Given(counted, train=[sample()] * 4).train_dataloader())
    assert len(calls) == 4


def without_dogs(image, target):
    return selecting(target["labels"] != 2)(image, target)


def largest_first(image, target):
    return selecting(target["boxes"][:, 3].argsort(descending=True))(image, target)


def halved_without_dogs(image, target):
    return without_dogs(*v2.Resize((40, 40))(image, target))


def cropped(image, target):
    return v2.SanitizeBoundingBoxes()(*v2.CenterCrop((80, 40))(image, target))


@pytest.mark.parametrize(
    ("transform", "rows", "scored"),
    [
        (without_dogs, [0, 2, 3], [0, 2, 3]),
        (largest_first, [3, 2, 1, 0], [3, 2, 1, 0]),
        (halved_without_dogs, [0, 2, 3], [0, 1, 2, 3]),
        (cropped, [1, 2], [0, 1, 2, 3]),
    ],
)
def test_in_validation_the_flags_follow_a_function(transform, rows, scored):
    class Validates(Given):
        def val_transforms(self):
            return transform

    _, given = sample()
    (batch,) = Validates(val=[sample()], size=80).val_dataloader()
    (restored,), (truth,) = batch.restore(batch.to_torchvision()[1]), batch.original_targets()
    expected = torch.tensor(given["boxes"]).float()
    assert torch.allclose(restored["boxes"], expected[rows], atol=0.01)
    assert restored["difficult"].tolist() == [row == 2 for row in rows]
    assert truth["boxes"].equal(expected[scored])
    assert truth["difficult"].tolist() == [row == 2 for row in scored]
