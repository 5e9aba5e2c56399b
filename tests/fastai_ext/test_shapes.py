"""Masks, keypoints, corners and per-box fields, as the model of a Learner gets them."""

import json
import random
import warnings

import numpy as np
import pytest
import torch
from fastai.vision import all as fa
from matplotlib import pyplot
from PIL import Image
from torch.nn import functional as F

import lit_collate as lc
from fastai_ext import (
    BatchValidator,
    DetectionDataLoaders,
    DetectionInterpretation,
    SafeBBoxBlock,
    SquareResize,
    detection_learner,
)
from tests.support.paint import extent, random_augment

PAIRS = [(0, 1)]
FIELDS = ("masks", "keypoints", "corners", "weight")
CPU = {"bs": 4, "num_workers": 0, "device": "cpu"}


def sample(seed):
    """A red L. Its first keypoint has a green dot, its second a blue one, and its third none."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(56, 80, 2).tolist()
    x, y = int(rng.integers(width - 40)), int(rng.integers(height - 40))
    image = torch.zeros(3, height, width, dtype=torch.uint8)
    image[0, y : y + 40, x : x + 14] = image[0, y : y + 14, x : x + 40] = 255
    points = [[x + 7, y + 33, 2], [x + 33, y + 7, 2], [x + 7, y + 7, 2]]
    for channel, (px, py, _) in enumerate(points[:2], 1):
        image[channel, py - 5 : py + 5, px - 5 : px + 5] = 255
    target = {
        "boxes": torch.tensor([[x, y, x + 40.0, y + 40]]),
        "labels": torch.tensor([1]),
        "masks": image[:1] // 255,
        "keypoints": torch.tensor([points]).float(),
        "corners": torch.tensor([[[x, y], [x + 40.0, y], [x + 40, y + 40], [x, y + 40]]]),
        "weight": torch.tensor([7.0]),
    }
    return (image, target) if seed else (image * 0, {k: v[:0] for k, v in target.items()})


SAMPLES = [sample(seed) for seed in range(8)]


def from_dsets(**options):
    options = {"size": 64, "per_box": ["weight"], "flip_pairs": PAIRS, **CPU, **options}
    return DetectionDataLoaders.from_dsets(SAMPLES, SAMPLES[:4], vocab=["l"], **options)


def from_block(item_tfms=(), batch_tfms=None, **options):
    block = fa.DataBlock(
        blocks=(fa.ImageBlock, SafeBBoxBlock, fa.BBoxLblBlock(["l"])),
        n_inp=1,
        get_x=lambda i: SAMPLES[i][0].permute(1, 2, 0).numpy(),
        get_y=[lambda i: SAMPLES[i][1], lambda i: ["l"] * len(SAMPLES[i][1]["labels"])],
        splitter=lambda _: [list(range(8)), list(range(4))],
        item_tfms=[*item_tfms, SquareResize(64)],
        batch_tfms=batch_tfms,
    )
    options = {"per_box": ["weight"], "flip_pairs": PAIRS, **CPU, **options}
    return block.dataloaders(list(range(8)), **options)


class Oracle(torch.nn.Module):
    """Keeps the batches of training, and detects the targets."""

    num_classes = 2

    def __init__(self, gives=FIELDS[:3]):
        super().__init__()
        self.weight, self.batches, self.gives = torch.nn.Parameter(torch.ones(1)), [], gives

    def parameter_groups(self):
        return [[self.weight]]

    def losses(self, batch):
        self.batches += [batch] * self.training
        return {"loss": self.weight.sum()}

    def detect(self, batch):
        return [
            {name: one[name] for name in ("boxes", "labels", *self.gives)}
            | {"scores": torch.ones(len(one["boxes"]))}
            for one in batch.to_torchvision()[1]
        ]


def trained(dls, model, epochs=1, **options):
    learn = detection_learner(dls, model, **options)
    with learn.no_bar(), learn.no_logging(), warnings.catch_warnings(action="ignore"):
        learn.fit(epochs)
    return learn


def received(dls, epochs=2):
    batches = trained(dls, Oracle(gives=()), epochs, metric=None).model.batches
    return [pair for batch in batches for pair in zip(*batch.to_torchvision())]


def grown(mask, by=2):
    return F.max_pool2d(mask[None].float(), 2 * by + 1, 1, by)[0] > 0


def assert_shapes_on_paint(image, target):
    masks, (height, width) = target["masks"].bool(), image.shape[1:]
    assert not (masks.any(dim=0) & ~grown(image[0] > 0.2))[1:-1, 1:-1].any()
    assert not ((image[0] > 0.8) & ~grown(masks.any(dim=0)))[2:-2, 2:-2].any()
    assert target["weight"].tolist() == [7] * len(masks)
    for box, mask, points, quad in zip(target["boxes"], masks, *map(target.get, FIELDS[1:3])):
        assert np.abs(extent(mask) - box.numpy()).max() <= 2.5
        (ax, ay), (bx, by) = quad[1] - quad[0], quad[3] - quad[0]
        is_mirrored = ax * by < ay * bx
        shares = torch.tensor([[7.0, 33], [33, 7], [7, 7]])[[1, 0, 2] if is_mirrored else [0, 1, 2]]
        expected = quad[0] + shares / 40 @ (quad[[1, 3]] - quad[0])
        for (x, y, seen), place, channel in zip(
            points, expected, (2, 1, 0) if is_mirrored else (1, 2, 0)
        ):
            if seen:
                assert (torch.stack([x, y]) - place).abs().max() < 0.1
                is_inside = 1 < x < width - 1 and 1 < y < height - 1
                assert not is_inside or grown(image[channel] > 0.2, 1)[int(y), int(x)]


OPTIONS = {
    "plain": lambda: {},
    "workers": lambda: {"num_workers": 2, "batch_tfms": [fa.Flip()]},
    "flips": lambda: {"item_tfms": [fa.FlipItem(), fa.DihedralItem()]},
    "crop": lambda: {"item_tfms": [fa.RandomCrop(44)]},
    "pad": lambda: {"item_tfms": [fa.CropPad(90), fa.Resize((48, 72), method="pad")]},
    "resized crop": lambda: {"item_tfms": [fa.RandomResizedCrop(56, min_scale=0.3)]},
    "batch crop": lambda: {"batch_tfms": [fa.RandomResizedCropGPU(48, min_scale=0.3)]},
    "rotate": lambda: {"batch_tfms": fa.aug_transforms(max_rotate=50, max_warp=0, max_lighting=0)},
    "both": lambda: {
        "augment": lc.Augment(scale=(0.7, 1.3), min_visibility=0),
        "batch_tfms": [fa.Zoom(0.6)],
    },
}


@pytest.mark.filterwarnings("ignore::lit_collate.DataWarning")
@pytest.mark.parametrize("make", [from_dsets, from_block])
@pytest.mark.parametrize("name", OPTIONS)
def test_shapes_lie_on_their_paint(make, name):
    fa.set_seed(0)
    dls = make(**OPTIONS[name]())
    assert len(dls.one_batch()) == 3
    pairs = received(dls)
    assert sum(len(target["masks"]) for _, target in pairs) >= 10
    for pair in pairs:
        assert_shapes_on_paint(*pair)


@pytest.mark.parametrize("seed", range(4))
def test_shapes_follow_augment(seed):
    fa.set_seed(seed)
    make = from_block if seed % 2 else from_dsets
    for pair in received(make(augment=random_augment(random.Random(seed))), 1):
        assert_shapes_on_paint(*pair)


@pytest.mark.parametrize("make", [from_dsets, from_block])
def test_a_perspective_warp_is_left_out_with_one_warning(make):
    fa.set_seed(0)
    tfms = [*fa.aug_transforms(max_warp=0.4, max_lighting=0), fa.Warp(0.4, p=1)]
    with pytest.warns(lc.DataWarning) as caught:
        dls = make(batch_tfms=tfms)
        list(dls.train), list(dls.valid)
    assert [w.message.code for w in caught if w.category is lc.DataWarning] == ["option-unused"]
    for pair in received(dls):
        assert_shapes_on_paint(*pair)


def test_dihedral_mirrors_no_object_into_the_border_of_a_wide_image():
    fa.set_seed(0)
    dls = from_dsets(size=(32, 96), mode="stretch", batch_tfms=[fa.Dihedral(p=1, draw=3)])
    for pair in received(dls, 1):
        assert_shapes_on_paint(*pair)


def test_a_box_that_a_crop_has_cut_does_not_grow_back_to_its_corners():
    quad = [[20, 30], [76, 30], [76, 50], [20, 50]]
    image = torch.zeros(3, 80, 96)
    image[:, 30:50, 20:76] = 1
    samples = [(image, {"boxes": [[20, 30, 76, 50]], "labels": [1], "corners": [quad]})] * 4
    tfms = {"item_tfms": [fa.RandomCrop((80, 32), p=1)], "batch_tfms": [fa.Rotate(p=1, draw=10)]}
    fa.set_seed(0)
    with pytest.warns(lc.DataWarning):
        dls = DetectionDataLoaders.from_dsets(samples, samples, size=80, **tfms, **CPU)
    for image, target in received(dls):
        assert np.abs(extent(image[0] > 0.5) - target["boxes"][0].numpy()).max() <= 4


class RareShift(fa.ItemTransform):
    split_idx = 0

    def encodes(self, item):
        return (item[0], item[1] + 0.1 * (random.random() < 0.2), item[2])


class Darken(fa.Transform):
    def encodes(self, image: fa.TensorImage):
        return image * 0.9


class ShiftBoxes(fa.Callback):
    def before_batch(self):
        self.learn.yb = (self.yb[0] * 0.5, self.yb[1])


@pytest.mark.parametrize(
    ("options", "cbs"),
    [
        ({"item_tfms": [fa.FlipItem(p=0.01)], "flip_pairs": None}, None),
        ({"item_tfms": [RareShift()]}, None),
        ({"before_batch": lambda items: [(x, b * 0.5, y) for x, b, y in items]}, None),
        ({}, ShiftBoxes),
    ],
)
def test_a_step_that_shapes_cannot_follow_is_refused(options, cbs):
    model = Oracle()
    with pytest.raises(lc.BatchError, match=r"\[fields-misaligned\].*augment="):
        trained(from_dsets(**options), model, cbs=cbs)
    assert not model.batches


def test_a_users_transform_of_pixel_values_is_no_obstacle():
    for pair in received(from_dsets(batch_tfms=[Darken()]), 1):
        assert_shapes_on_paint(*pair)


def test_per_box_fields_keep_their_rows_under_any_transform_of_fastais():
    fa.set_seed(0)
    boxes = [[x, x, x + 8, x + 8] for x in range(0, 60, 12)]
    target = {"boxes": boxes, "labels": [1, 2, 3, 4, 5], "weight": [1, 2, 3, 4, 5]}
    samples = [(torch.zeros(3, 64, 64), {**target, "iscrowd": [0, 1, 0, 0, 0]})] * 4
    tfms = {"item_tfms": [fa.RandomCrop(40, split_idx=0)], "batch_tfms": fa.aug_transforms()}
    dls = DetectionDataLoaders.from_dsets(
        samples, samples, size=64, per_box=["weight"], **tfms, **CPU
    )
    model = Oracle(["weight"])
    model.num_classes = 6
    learn = trained(dls, model)
    assert [metric.name for metric in learn.metrics] == ["mAP"]
    for one in (*model.batches[0].to_torchvision()[1], *learn.get_preds()[0]):
        assert 0 < len(one["labels"]) < 5 and one["weight"].tolist() == one["labels"].tolist()


def test_an_oracle_scores_one_for_each_kind_that_it_gives():
    learn = trained(from_dsets(size=192), Oracle(), cbs=BatchValidator())
    scores = dict(zip(learn.recorder.metric_names[3:], learn.recorder.values[-1][2:]))
    assert list(scores) == ["mAP", "mask_map", "keypoint_map", "rotated_map"]
    assert min(scores.values()) > 0.95
    with learn.no_bar():
        found, truths = learn.get_preds()
        assert DetectionInterpretation.from_learner(learn, iou_type="segm").map > 0.95
        learn.dls.show_batch(unique=True), learn.show_results()
    pyplot.close("all")
    assert torch.equal(found[1]["masks"], truths[1]["masks"].bool())
    assert torch.allclose(found[1]["corners"], SAMPLES[1][1]["corners"], atol=0.01)
    only_masks = detection_learner(learn.dls, Oracle(["masks"]))
    assert [metric.name for metric in only_masks.metrics] == ["mAP", "mask_map"]


def test_asking_for_a_kind_that_a_dataset_lacks_is_refused():
    samples = [(image, one["boxes"], one["labels"]) for image, one in SAMPLES]
    with pytest.raises(ValueError, match=r"\[option-unused\].*corners"):
        DetectionDataLoaders.from_dsets(samples, samples, rotated=True, **CPU)


def coco_folder(folder):
    images, annotations = [], []
    for i, (image, target) in enumerate(SAMPLES[1:7]):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"{i}.png")
        images.append(
            {"id": i, "file_name": f"{i}.png", "height": image.shape[1], "width": image.shape[2]}
        )
        corner = target["boxes"][0, :2]
        outline = corner + torch.tensor([[0, 0], [40, 0], [40, 14], [14, 14], [14, 40], [0, 40]])
        annotations.append(
            {"id": i, "image_id": i, "category_id": 1, "bbox": [*corner.tolist(), 40, 40]}
            | {"segmentation": [outline.flatten().tolist()]}
            | {"keypoints": target["keypoints"].flatten().tolist()}
        )
    classes = [{"id": 1, "name": "l", "keypoints": ["left_end", "right_end", "bend"]}]
    content = {"images": images, "annotations": annotations, "categories": classes}
    (folder / "annotations.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("name", "field", "column"),
    [("maskrcnn", "masks", "mask_map"), ("keypointrcnn", "keypoints", "keypoint_map")],
)
def test_an_rcnn_trains_from_files_and_predicts_after_export(name, field, column, tmp_path):
    fa.set_seed(0)
    options = {field: True, "batch_tfms": [fa.Flip()], "splitter": fa.IndexSplitter([0, 1])}
    dls = DetectionDataLoaders.from_path(coco_folder(tmp_path), 64, **options, **CPU)
    points = {"num_keypoints": 3} if field == "keypoints" else {}
    model = lc.build_detector(f"{name}_resnet18", 2, 64, **points)
    model.roi_heads.detections_per_img = 3
    learn = trained(dls, model, cbs=BatchValidator())
    assert learn.recorder.metric_names[3:5] == ["mAP", column]
    assert np.isfinite(learn.recorder.values[-1]).all() and learn.training_record.reading[field]
    learn.export(tmp_path / "learner.pkl")
    found = fa.load_learner(tmp_path / "learner.pkl").predict(tmp_path / "0.png", min_score=0)
    row = SAMPLES[1][0].shape[1:] if field == "masks" else (3, 3)
    assert len(found["boxes"]) and found[field].shape == (len(found["boxes"]), *row)
