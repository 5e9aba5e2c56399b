"""`Augment`, on paint: all paint has a box, and every box has paint."""

import colorsys
import pickle
import random
import warnings

import numpy as np
import pytest
import torch

from lit_collate import Augment, DetectionCollate, check_batch
from tests.support.paint import assert_all_paint_is_boxed, extent, painted, random_augment


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def with_fields(seed, keypoints):
    """Each field says which box it belongs to."""
    image, target = painted(np.random.default_rng(seed), least=16)
    target |= {"masks": image[: len(target["boxes"])] > 0, "iscrowd": target["labels"] == 2}
    target |= {"area": target["masks"].sum(dim=(1, 2)), "own": target["labels"] * 10}
    if keypoints:
        centres = (target["boxes"][:, :2] + target["boxes"][:, 2:]) / 2
        target["keypoints"] = torch.cat([centres, torch.ones(len(centres), 1)], dim=1)[:, None]
    return image, target


@pytest.mark.parametrize("seed", range(40))
def test_paint_boxes_and_fields_stay_together(seed):
    rng = random.Random(seed)
    size, mode = rng.choice([96, (64, 112), None]), rng.choice(["letterbox", "stretch", "crop"])
    collate = DetectionCollate(size, mode, per_box=["own"], augment=random_augment(rng))
    samples = [with_fields(10 * seed + i, seed % 2) for i in range(rng.choice([1, 3, 6]))]
    if seed % 3 == 0:  # as a decoder lays its pixels out
        samples = [(x.permute(1, 2, 0).contiguous().numpy(), target) for x, target in samples]
    batch = collate(samples)
    assert not [problem for problem in check_batch(batch) if problem.severity == "error"]
    for image, target in zip(*batch.to_torchvision()):
        boxes, labels = target["boxes"], target["labels"]
        assert_all_paint_is_boxed(image, boxes, labels)
        assert target["own"].equal(labels * 10) and target["iscrowd"].equal(labels == 2)
        for row, (box, mask) in enumerate(zip(boxes.numpy(), target["masks"])):
            if (box[2:] - box[:2]).min() > 6 and mask.any():
                assert np.abs(extent(mask) - box).max() < 4
            if "keypoints" in target and (point := target["keypoints"][row, 0])[2]:
                assert (box[:2] - 1e-3 <= point[:2].numpy()).all()
                assert (point[:2].numpy() <= box[2:] + 1e-3).all()


def test_with_nothing_to_do_it_is_the_plain_resize():
    samples = [painted(np.random.default_rng(i), count=3) for i in range(4)]
    for mode in ("letterbox", "stretch", "crop"):
        plain = DetectionCollate(64, mode)(samples)
        batch = DetectionCollate(64, mode, augment=Augment(flip=0, min_visibility=0))(samples)
        assert torch.allclose(batch.boxes, plain.boxes, atol=1e-4)
        assert batch.to_detr()["pixel_mask"].equal(plain.to_detr()["pixel_mask"])
        assert batch.images.equal(plain.images)


def test_every_box_is_kept_or_counted_without_a_warning():
    samples = [painted(np.random.default_rng(i), count=3) for i in range(4)]
    with warnings.catch_warnings(action="error"):
        batch = DetectionCollate(64, augment=Augment.strong(min_visibility=0.9))(samples)
    assert batch.changes["cut"] > 24 and batch.mask.sum() + batch.changes["cut"] == 4 * 4 * 3
    assert check_batch(batch) == []


def test_min_visibility():
    sample = torch.zeros(3, 40, 40), [[0, 0, 20, 40], [15, 15, 25, 25]], [1, 2]
    for least, labels in ((0.2, [1, 2]), (0.3, [2])):  # a quarter of the first stays in view
        augment = Augment(flip=0, scale=(2, 2), min_visibility=least)
        assert DetectionCollate(40, augment=augment)([sample]).labels.tolist() == [labels]


def test_a_mosaic_mixes_four_images_and_no_unlabelled_one():
    samples = [(torch.full((3, 32, 32), i).byte(), [[0, 0, 32, 32]], [i]) for i in range(1, 6)]
    collate = DetectionCollate(32, augment=Augment(mosaic=1, min_visibility=0))
    batch = collate([*samples, torch.full((3, 32, 32), 9).byte()])
    for own, (image, labels) in enumerate(zip(batch.images[:5], batch.labels), 1):
        assert image.unique().tolist() == sorted(labels.tolist()) and own in labels
    assert batch.images[5].unique().tolist() == [9] and not batch.mask[5].any()


def test_mixup_blends_about_half_and_half():
    samples = [(torch.full((3, 8, 8), v).byte(), [[0, 0, 8, 8]], [v + 1]) for v in (0, 200)]
    batch = DetectionCollate(8, augment=Augment(mixup=1))(samples)
    assert batch.labels.tolist() == [[1, 201], [201, 1]]
    assert batch.images.min() > 50 and batch.images.max() < 150


def test_each_batch_has_one_of_the_sizes():
    collate = DetectionCollate(64, augment=Augment(sizes=[32, (48, 96)]))
    shapes = {collate([torch.zeros(3, 9, 9)] * 2).images.shape[2:] for _ in range(20)}
    assert shapes == {(32, 32), (48, 96)}


@pytest.mark.parametrize("option", ["hue", "saturation", "brightness"])
def test_each_colour_option_changes_its_own_quantity(option):
    image = torch.tensor([150, 90, 60]).byte()[:, None, None].expand(3, 4, 8).contiguous()
    images = DetectionCollate(8, augment=Augment(**{option: 0.1}))([image] * 99).images
    assert (images[:, :, 4:] == 114).all()  # the padding
    hsv = np.array([colorsys.rgb_to_hsv(*rgb) for rgb in (images[:, :, 0, 0] / 255).tolist()])
    hue, saturation, value = np.ptp((hsv + np.array([0.5, 0, 0])) % 1, axis=0)
    if option == "hue":
        assert 0.15 < hue < 0.25
    else:
        assert hue < 0.01 and (saturation > 0.05) == (option == "saturation")
        assert (value > 0.09) == (option == "brightness")


@pytest.mark.parametrize("dtype", [torch.uint16, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("channels", [1, 3, 6])
@pytest.mark.parametrize("rotate", [0, 20])
def test_other_pixels(dtype, channels, rotate):
    white = 65535 if dtype == torch.uint16 else 1
    sample = torch.full((channels, 30, 40), white).to(dtype), [[0, 0, 40, 30]], [1]
    augment = Augment.strong(rotate=rotate, mixup=0.5)
    images = DetectionCollate(32, augment=augment)([sample] * 4).images
    assert images.dtype == dtype and images.shape == (4, channels, 32, 32)
    assert 0.55 < images.float().max() / white <= 1


def test_a_large_shrink_is_antialiased():
    stripes = (torch.arange(1000) % 2 * 255).byte().expand(3, 1000, 1000).contiguous()
    for rotate in (0, 1):
        image = DetectionCollate(91, augment=Augment(rotate=rotate))([stripes]).images[0]
        assert (image[:, 9:-9, 9:-9].float() - 127.5).abs().max() < 16


@pytest.mark.parametrize(
    "wrong",
    [
        {"flip": 2},
        {"scale": 0.5},
        {"scale": (2, 1)},
        {"rotate": (-9, 9)},
        {"sizes": 320},
        {"hue": 9},
    ],
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))}="):
        Augment(**wrong)


def test_a_collate_pickles_and_refuses_what_it_cannot_do():
    collate = pickle.loads(pickle.dumps(DetectionCollate(8, augment=Augment(flip=1))))
    assert collate([(torch.zeros(3, 8, 8), [[0, 0, 2, 2]], [1])]).boxes[0, 0, 0] == 6
    with pytest.raises(ValueError, match="plain_epochs"):
        DetectionCollate(augment=Augment(plain_epochs=1))
    with pytest.raises(TypeError, match="Augment.strong"):
        DetectionCollate(augment=True)
