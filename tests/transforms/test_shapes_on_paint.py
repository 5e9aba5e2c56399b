"""Masks, keypoints and corners lie on their paint, whatever moves the image."""

import json
import pickle
import random

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as coco
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from lit_collate import (
    Augment,
    BatchError,
    DetectionCollate,
    DetectionDataModule,
    FolderDataModule,
    SquareResize,
)
from tests.support.paint import extent, random_augment

MODES = ("letterbox", "stretch", "crop")
PAIRS = [(1, 2)]
L_SHAPE = np.array([[-1, -1], [1, -1], [1, 0], [0, 0], [0, 1], [-1, 1]])
RECTANGLE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
POINTS = np.array([[-0.5, -0.5], [0.5, -0.5], [-0.5, 0.5]])
"""A nose, a left eye and a right eye, which go clockwise in any image that is labelled right."""


def painted(seed, kind="masks"):
    """An image with a red object, and its outline."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(80, 110, 2).tolist()
    angle, (across, down) = rng.uniform(0, 6.3), rng.uniform(17, 25, 2)
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    axes, centre = axes * [[across], [down]], rng.uniform(36, (width - 36, height - 36))
    outline = (L_SHAPE if kind == "masks" else RECTANGLE) @ axes + centre
    mask = fill(outline, height, width)
    image = torch.zeros(3, height, width, dtype=torch.uint8)
    image[0] = torch.tensor(mask) * 255
    target = {
        "boxes": [[*outline.min(axis=0), *outline.max(axis=0)]],
        "labels": [1],
        "keypoints": np.column_stack([POINTS @ axes + centre, [2, 2, 2]])[None],
        kind: mask[None] if kind == "masks" else outline[None],
    }
    return image, target, outline


def fill(outline, height, width):
    fine = Image.new("L", (width * 4, height * 4))
    ImageDraw.Draw(fine).polygon((np.asarray(outline) * 4).ravel().tolist(), 255)
    return np.array(fine.reduce(4)) > 127


def samples(seed, kind, count=4):
    return [painted(10 * seed + i, kind)[:2] for i in range(count)]


def shrunk(mask, pixels=2):
    outside = torch.as_tensor(~np.asarray(mask, bool)).float()[None]
    padded = torch.nn.functional.pad(outside, [pixels] * 4, value=1)
    return (torch.max_pool2d(padded, 2 * pixels + 1, 1)[0] == 0).numpy()


def is_clockwise(points):
    (x1, y1), (x2, y2) = points[1:, :2] - points[0, :2]
    return x1 * y2 > y1 * x2


def assert_on_paint(batch, slack=2):
    """In a mixup the paint is fainter, and it is always redder than it is green."""
    images, targets = batch.to_torchvision()
    assert sum(len(target["boxes"]) for target in targets)
    for image, target in zip(images, targets):
        paint, covered = (image[0] - image[1] > 0.2).numpy(), np.zeros(image.shape[1:], bool)
        is_padding = (image[1] > 0.4).numpy()  # corners are not clipped, and may reach into it
        for row, box in enumerate(target["boxes"].numpy()):
            if "masks" in target:
                shape = target["masks"][row].numpy() > 0
                assert shape.any()
            else:
                shape = fill(target["corners"][row], *paint.shape)
                first, second, third, fourth = target["corners"][row]
                assert torch.allclose(first + third, second + fourth, atol=0.1)
            assert (paint | (is_padding & ("corners" in target)))[shrunk(shape, slack)].all()
            if shrunk(shape).any() and "masks" in target:
                assert np.abs(extent(shape) - box).max() <= slack + 1
            covered |= shape
            if "keypoints" in target:
                points = target["keypoints"][row].numpy()
                assert is_clockwise(points) or not points[:, 2].all()
                for x, y, _ in points[points[:, 2] > 0].astype(int):
                    assert paint[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2].any()
        assert not shrunk(paint & ~covered, slack).any()
        if len(target["boxes"]) == 1 and shrunk(paint).any():
            assert np.abs(extent(paint) - target["boxes"][0].numpy()).max() <= slack + 4


@pytest.mark.parametrize("kind", ["masks", "corners"])
@pytest.mark.parametrize("seed", range(16))
def test_through_a_collate(seed, kind):
    rng = random.Random(seed)
    size, augment = rng.choice([96, (64, 112), None]), random_augment(rng) if seed % 4 else None
    collate = DetectionCollate(size, rng.choice(MODES), augment=augment, flip_pairs=PAIRS)
    assert_on_paint(collate(samples(seed, kind)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """COCO files of JPEGs that are large enough to be decoded at a reduced size."""
    root, images, objects = tmp_path_factory.mktemp("shapes"), [], []
    for i in range(4):
        image, target, outline = painted(i)
        height, width = 4 * image.shape[1], 4 * image.shape[2]
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[..., 0] = fill(4 * outline, height, width) * 255
        Image.fromarray(pixels).save(root / f"{i}.jpg", quality=95, subsampling=0)
        images.append({"id": i, "file_name": f"{i}.jpg", "height": height, "width": width})
        x1, y1, x2, y2 = (4 * side for side in target["boxes"][0])
        objects.append(
            {"id": i, "image_id": i, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            | {"segmentation": [(4 * outline).ravel().tolist()]}
            | {"keypoints": (target["keypoints"] * [4, 4, 1]).ravel().tolist()}
        )
    category = {"id": 1, "name": "face", "keypoints": ["nose", "left_eye", "right_eye"]}
    document = {"images": images, "annotations": objects, "categories": [category]}
    (root / "train.json").write_text(json.dumps(document))
    return root


@pytest.mark.parametrize("seed", range(9))
def test_through_a_data_module(seed, folder):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    augments = [None, random_augment(rng), v2.RandomHorizontalFlip()]
    data = FolderDataModule(
        folder,
        rng.choice([64, (72, 96)]),
        4,
        seed % 2 == 1,
        mode=MODES[seed // 3],
        splits={"train": "trainval", "val": "trainval"},
        augment=augments[seed % 3],
        num_workers=int(seed == 4),
        masks=True,
        keypoints=True,
    )
    assert_on_paint(next(iter(data.train_dataloader())))
    assert_on_paint(next(iter(data.val_dataloader())))


FLIP = v2.RandomHorizontalFlip(1)
TRANSFORMS = {
    "v2 flip": FLIP,
    "v2 flips": v2.RandomApply([v2.RandomChoice([FLIP, v2.RandomVerticalFlip()]), FLIP], 0.8),
    "v2 crop": v2.Compose([v2.RandomCrop(48), FLIP, v2.SanitizeBoundingBoxes(), v2.Resize(64)]),
    "v2 rotation": v2.Compose([v2.RandomRotation(80, expand=True), FLIP]),
    "v2 affine": v2.Compose([v2.RandomAffine(50, (0.4, 0.4)), v2.ClampKeyPoints()]),
    "v2 SquareResize": v2.Compose([FLIP, SquareResize((40, 90), "crop"), FLIP]),
    "function": lambda image, target: v2.RandomCrop(48)(image, target),
    "A flip": A.HorizontalFlip(p=1),
    "A symmetry": A.Compose([A.D4(), A.RandomCrop(48, 48), A.Resize(64, 64)]),
    "A rotation": A.Compose([A.Affine(rotate=(-80, 80), translate_percent=(-0.3, 0.3), p=1)]),
    "A reflection": A.Compose([A.CropAndPad(50, keep_size=False, border_mode=4), A.VerticalFlip()]),
}


@pytest.mark.parametrize("kind", ["masks", "corners"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_through_a_users_transform(name, kind):
    torch.manual_seed(0)
    collate = DetectionCollate(augment=TRANSFORMS[name], flip_pairs=PAIRS)
    assert_on_paint(collate(samples(0, kind, 8)))


@pytest.mark.parametrize("flip", [Augment(flip=1), FLIP, A.HorizontalFlip(p=1)])
def test_every_flip_gives_the_same_points(flip):
    image, target, outline = painted(0, "corners")
    target["keypoints"][0, 1, 2] = 1
    extras = DetectionCollate(augment=flip, flip_pairs=PAIRS)([(image, target)]).extras
    width = image.shape[2]
    expected = target["keypoints"][0, [0, 2, 1]] * [-1, 1, 1] + [width, 0, 0]
    assert np.allclose(extras["keypoints"][0, 0], expected, atol=1e-3)
    assert np.allclose(extras["corners"][0, 0], outline * [-1, 1] + [width, 0], atol=1e-3)


@pytest.mark.parametrize("crop", [v2.CenterCrop(20), A.CenterCrop(20, 20)])
def test_a_crop_drops_an_object_with_nothing_left_and_a_flip_keeps_a_loose_box(crop):
    masks = np.zeros((2, 60, 60), np.uint8)
    masks[:, :10], masks[0, :, :10], masks[1, :, :25] = 1, 1, 1
    sample = torch.zeros(3, 60, 60), {"boxes": [[0, 0, 60, 60]] * 2, "labels": [1, 2]}
    batch = DetectionCollate(augment=crop)([(sample[0], sample[1] | {"masks": masks})])
    assert (batch.boxes.tolist(), batch.changes) == ([[[0, 0, 5, 20]]], {"cut": 1})
    masks[:, :, 30:] = 0
    batch = DetectionCollate(augment=FLIP)([(sample[0], sample[1] | {"masks": masks})])
    assert batch.boxes.tolist() == [sample[1]["boxes"]]


def test_unknown_pairs_are_not_mirrored_and_give_no_warning(recwarn):
    sample = painted(0)[:2]
    batch = DetectionCollate(augment=Augment(flip=1, vflip=1))([sample])
    assert batch.images[0].equal(sample[0]) and not recwarn


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"augment": FLIP}, "fields-misaligned"),
        ({"augment": A.HorizontalFlip(p=1)}, "fields-misaligned"),
        ({"augment": lambda *sample: FLIP(*sample), "flip_pairs": PAIRS}, "fields-misaligned"),
        ({"augment": v2.Compose([v2.CenterCrop(9), v2.SanitizeKeyPoints()])}, "invalid-argument"),
        *[({"flip_pairs": x}, "invalid-argument") for x in ([(1, 3)], [0, 2, 1], [(0, 1), (1, 2)])],
    ],
)
def test_what_is_refused(options, code):
    with pytest.raises(ValueError) as caught:
        DetectionCollate(**options)([painted(0)[:2]])
    assert caught.value.code == code


def test_a_function_may_swap_the_sides_itself():
    def flip_and_swap(image, target):
        image, target = FLIP(image, target)
        return image, target | {"keypoints": target["keypoints"][:, [0, 2, 1]]}

    assert_on_paint(DetectionCollate(augment=flip_and_swap, flip_pairs=PAIRS)(samples(0, "masks")))


def crop_with_masks(image, target):
    assert len(target["masks"]) == len(target["boxes"])
    return v2.CenterCrop(64)(image, target)


@pytest.mark.parametrize(
    ("transform", "kind"),
    [(A.Resize(70, 50), "corners"), (v2.CenterCrop(50), "corners"), (crop_with_masks, "masks")],
)
def test_through_val_transforms(transform, kind):
    class Data(DetectionDataModule):
        def build_dataset(self, split):
            return samples(0, kind)

        def val_transforms(self):
            return transform

    batch = next(iter(Data(size=64, batch_size=4, num_workers=0).val_dataloader()))
    assert_on_paint(batch)
    for back, (_, given) in zip(batch.restore(batch.to_torchvision()[1]), samples(0, kind)):
        assert np.allclose(back["keypoints"][..., :2], given["keypoints"][..., :2], atol=0.01)


@pytest.mark.parametrize("resize", [lambda *sample: sample, SquareResize(64)])
@pytest.mark.parametrize("form", ["masks", "corners", "XYXYXYXY", "CXCYWHR"])
def test_boxes_are_found_from_shapes(form, resize):
    image, target, outline = painted(1, "masks" if form == "masks" else "corners")
    del target["boxes"]
    if form.isupper():
        corners = torch.tensor(target.pop("corners")).float().reshape(1, 8)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXYXYXY", canvas_size=image.shape[1:])
        target["boxes"] = v2.ConvertBoundingBoxFormat(form)(boxes)
    batch = DetectionCollate(64, box_format="xywh")([resize(image, target)])
    assert_on_paint(batch)
    box = batch.original_targets()[0]["boxes"][0]
    assert np.allclose(box, [*outline.min(axis=0), *outline.max(axis=0)], atol=1.5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cocos_segmentations_and_keypoints_are_read_when_asked_for():
    image, _, outline = painted(2)
    polygons, size = [outline.ravel().tolist()], list(image.shape[1:])
    runs = coco.merge(coco.frPyObjects(polygons, *size))
    row = {"bbox": [9, 9, 60, 60], "category_id": 1, "keypoints": [1, 2, 2, 3, 4, 0]}
    rows = [row | {"segmentation": one} for one in (polygons, runs)]
    assert "masks" not in DetectionCollate()([(image, rows)]).extras
    collate = DetectionCollate(per_box=["masks", "keypoints"])
    extras = collate([(image, rows), (image, [])]).extras
    assert (extras["masks"][0].numpy() == coco.decode(runs)).all()
    assert extras["keypoints"][0].tolist() == [[[1, 2, 2], [3, 4, 0]]] * 2
    with pytest.raises(BatchError, match="unreadable-sample"):
        collate([(image[:, 1:], rows)])


class Pickled:
    def __call__(self, samples):
        batch = DetectionCollate(256)(samples)
        batch.images = batch.images[:, :0].clone()
        return pickle.dumps(batch)


def test_masks_cross_from_a_worker_compactly():
    given = samples(0, "masks")
    (data,) = DataLoader(given, 4, num_workers=1, collate_fn=Pickled())
    masks = DetectionCollate(256)(given).extras["masks"]
    assert pickle.loads(data).extras["masks"].equal(masks)
    assert len(data) < masks.numel() / 8


def test_a_whole_rotated_mask_is_wholly_visible():
    mask = np.zeros((1, 64, 64), bool)
    mask[0, 30:33, 28:36] = True
    sample = torch.zeros(3, 64, 64), {"masks": mask, "labels": [1]}
    torch.manual_seed(0)
    batch = DetectionCollate(40, augment=Augment(rotate=80, min_visibility=1))([sample] * 16)
    assert batch.mask.all()
