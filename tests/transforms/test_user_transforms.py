"""albumentations, and the transforms of torchvision that need care."""

import re

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from torchvision.transforms import RandomHorizontalFlip, v2

from lit_collate import Augment, BatchError, DataWarning, DetectionCollate, FolderDataModule
from tests.support.lightning import Given, painted_samples
from tests.support.paint import assert_on_paint, extent
from tests.transforms.test_augment import with_fields


@pytest.mark.parametrize("box_format", ["pascal_voc", "coco", "yolo", "albumentations", None])
def test_albumentations_in_any_format_with_every_field(box_format):
    steps = [A.HorizontalFlip(), A.RandomCrop(36, 36), A.Resize(72, 72), ToTensorV2()]
    pipeline = A.Compose(steps, box_format and A.BboxParams(box_format, ["my_labels"]))
    samples = [with_fields(i, keypoints=True) for i in range(12)]
    batch = DetectionCollate(72, per_box=["own"], augment=pipeline)(samples)
    assert batch.mask.sum() + batch.changes["cut"] == sum(len(t["boxes"]) for _, t in samples)
    for image, target in zip(*batch.to_torchvision()):
        boxes, labels = target["boxes"], target["labels"]
        assert_on_paint(image, boxes, labels)
        assert target["own"].equal(labels * 10) and target["iscrowd"].equal(labels == 2)
        assert torch.allclose(target["area"], target["masks"].sum(dim=(1, 2)).float())
        for box, mask, (point,) in zip(boxes, target["masks"], target["keypoints"]):
            assert np.abs(extent(mask) - box.numpy()).max() <= 1
            assert not point[2] or ((box[:2] - 2 <= point[:2]) & (point[:2] <= box[2:] + 2)).all()
    assert box_format is None or pipeline.processors["bboxes"].params.format == box_format


@pytest.mark.parametrize("border", [2, 3, 4])
def test_a_border_never_shows_copies_of_objects(border):
    steps = [A.CropAndPad(30, border_mode=border), A.Rotate((40, 40), border_mode=border, p=1)]
    sample = torch.full((3, 30, 30), 255).byte(), [[0, 0, 30, 30]], [1]
    batch = DetectionCollate(augment=A.Compose([A.Sequential(steps, p=1)]))([sample])
    assert np.abs(extent(batch.images[0, 0] > 127) - batch.boxes[0, 0].numpy()).max() <= 1.5
    assert steps[0].border_mode == border


def test_albumentations_own_box_filter_holds():
    pipeline = A.Compose([A.HorizontalFlip()], A.BboxParams("yolo", min_area=50))
    sample = torch.zeros(3, 30, 30).byte(), [[0, 0, 5, 5], [0, 0, 9, 9]], [1, 2]
    assert DetectionCollate(augment=pipeline)([sample]).labels.tolist() == [[2]]


FLIPS = A.Compose([A.HorizontalFlip(), A.VerticalFlip()], A.BboxParams("pascal_voc", ["labels"]))


class ByHand:
    def __init__(self):
        self.flips = FLIPS

    def __call__(self, image, target):
        boxes, labels = target["boxes"].numpy(), target["labels"].numpy()
        result = self.flips(image=image.permute(1, 2, 0).numpy(), bboxes=boxes, labels=labels)
        return result["image"].copy(), {"boxes": result["bboxes"], "labels": result["labels"]}


@pytest.mark.parametrize("transform", [FLIPS, ByHand()])
def test_albumentations_is_seeded_per_sample(transform):
    def corners(workers):
        samples = [(torch.zeros(3, 64, 64).byte(), [[0, 0, 8, 8]], [1])] * 24
        data = Given(train=samples, transform=transform, num_workers=workers, seed=0)
        return [tuple(box) for b in data.train_dataloader() for box in b.boxes[:, 0, :2].tolist()]

    drawn = corners(2)
    assert drawn == corners(0) and drawn[:4] != drawn[4:8] and len(set(drawn)) == 4


def test_albumentations_as_val_transforms():
    class Resized(Given):
        def val_transforms(self):
            return A.Compose([A.Resize(40, 50)])

    samples = painted_samples(2, count=2)
    batch = next(iter(Resized(val=samples).val_dataloader()))
    for restored, (_, target) in zip(batch.restore(batch.to_torchvision()[1]), samples):
        assert torch.allclose(restored["boxes"], target["boxes"], atol=0.01)


def test_a_rotation_that_expands_the_image():
    data = Given(train=painted_samples(24), transform=v2.RandomRotation(30, expand=True), size=128)
    for batch in data.train_dataloader():
        for image, target in zip(*batch.to_torchvision()):
            assert_on_paint(image, target["boxes"], target["labels"], 4)


@pytest.mark.parametrize("kind", [v2.RandAugment, v2.TrivialAugmentWide, v2.AugMix, v2.AutoAugment])
def test_a_policy_that_cannot_move_boxes(kind):
    with pytest.raises(BatchError, match=f"{kind.__name__} .*boxes would be left behind"):
        DetectionCollate(augment=v2.Compose([kind()]))(painted_samples(1))


def test_a_transform_that_adds_a_box():
    def paste(image, target):
        boxes = torch.cat([target["boxes"], torch.tensor([[1.0, 1, 4, 4]])])
        return image, {**target, "boxes": boxes, "labels": torch.tensor([1, 2])}

    target = {"boxes": [[0, 0, 5, 5]], "labels": [1], "truncated": [True], "area": [25]}
    batch = DetectionCollate(augment=paste)([(torch.zeros(3, 9, 9), target)])
    assert batch.boxes.tolist() == [[[0, 0, 5, 5], [1, 1, 4, 4]]] and not batch.extras


@pytest.mark.parametrize(
    ("steps", "cache", "words"),
    [
        ([v2.ScaleJitter((64, 64))], False, r"Augment\(scale="),
        ([v2.RandomCrop(32)], True, "RandomCrop counts in pixels"),
        ([v2.RandomCrop(32)], False, None),
        ([v2.ScaleJitter((64, 64)), v2.RandomCrop(32, pad_if_needed=True)], True, None),
    ],
)
def test_a_step_that_the_resize_or_the_cache_changes(steps, cache, words, shapes, recwarn):
    data = FolderDataModule(shapes, 64, cache=cache, augment=v2.Compose(steps))
    data.train_dataloader(), data.train_dataloader()
    said = [str(one.message) for one in recwarn if one.category is DataWarning]
    assert len(said) == bool(words)
    assert not words or re.search(words, said[0])


def test_keypoints_that_a_crop_removes_are_hidden():
    target = {"boxes": [[0, 0, 40, 40]], "labels": [1], "keypoints": [[[2, 2, 1], [20, 20, 1]]]}
    batch = DetectionCollate(augment=v2.CenterCrop(20))([(torch.zeros(3, 40, 40), target)])
    assert batch.extras["keypoints"][0, 0, :, 2].tolist() == [0, 1]


def test_an_albumentations_step_that_reads_labels():
    holes = A.ConstrainedCoarseDropout((3, 3), (0.5, 0.5), (0.5, 0.5), p=1, bbox_labels=[1])
    boxes = [[0, 0, 20, 20], [20, 0, 40, 20], [40, 0, 60, 20]]
    sample = torch.ones(3, 20, 60).byte(), boxes, [1, 2, 1]
    image = DetectionCollate(augment=A.ReplayCompose([holes]))([sample]).images[0]
    assert [bool(part.all()) for part in image.split(20, dim=2)] == [False, True, False]


@pytest.mark.parametrize(
    ("augment", "words"),
    [
        (v2.Compose([Augment()]), "Pass it as augment="),
        (Augment.strong, r"Augment.strong\(\)"),
        (RandomHorizontalFlip(), "from torchvision.transforms.v2"),
        (False, "For none at all"),
    ],
)
def test_what_is_no_augmentation(augment, words):
    with pytest.raises(TypeError, match=words):
        DetectionCollate(augment=augment)(painted_samples(1))
