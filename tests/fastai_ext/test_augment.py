"""``augment=`` in fastai's loaders."""

import random

import albumentations as A
import pytest
from fastai.vision import all as fa

from fastai_ext import (
    Augment,
    BatchValidator,
    DetectionDataLoaders,
    SquareResize,
    detection_learner,
)
from fastai_ext.batches import size_of, to_targets
from lit_collate import DataWarning, build_detector
from tests.support.fastai import loaders, painted_items
from tests.support.files import painted_folder
from tests.support.frameworks import outcome_of
from tests.support.paint import assert_all_paint_is_boxed, random_augment

CROP = A.Compose([A.HorizontalFlip(), A.RandomCrop(36, 36)], A.BboxParams("yolo", ["classes"]))


def from_block(folder, item_tfms=(), **options):
    return loaders(painted_items(8), [*item_tfms, SquareResize(96)], **options)


def from_path(folder, item_tfms=(), **options):
    options = {"item_tfms": list(item_tfms), "device": "cpu", "num_workers": 0, **options}
    return DetectionDataLoaders.from_path(painted_folder(folder), 96, 4, **options)


def contents(loader):
    return [(images.sum().item(), boxes.tolist()) for images, boxes, _ in loader]


def assert_boxes_follow(loader):
    for images, boxes, labels in loader:
        for image, target in zip(images, to_targets(boxes, labels, size_of(images))):
            assert_all_paint_is_boxed(image, target["boxes"], target["labels"])


@pytest.mark.parametrize("make", [from_block, from_path])
@pytest.mark.parametrize("seed", range(4))
def test_all_paint_has_a_box(make, seed, tmp_path):
    fa.set_seed(seed)
    item_tfms = [fa.FlipItem()] if seed % 2 else []
    assert_boxes_follow(
        make(tmp_path, item_tfms, augment=random_augment(random.Random(seed))).train
    )


@pytest.mark.parametrize("make", [from_block, from_path])
@pytest.mark.parametrize(
    "options",
    [{"augment": Augment.strong(min_visibility=0)}, {"augment": CROP}, {"item_tfms": [CROP]}],
)
def test_it_is_seeded_for_any_workers_and_only_for_training(make, options, tmp_path):
    def made(**more):
        fa.set_seed(0)
        return make(tmp_path, **more)

    dls, plain = made(**options), made()
    first = contents(dls.train)
    assert first == contents(made(**options, num_workers=2).train) != contents(plain.train)
    assert first != contents(dls.train) and contents(dls.valid) == contents(plain.valid)
    if "Compose" in repr(options):
        assert_boxes_follow(dls.train)


def test_a_new_loader_with_another_augmentation(tmp_path):
    plain = from_path(tmp_path).train.new(shuffle=False)
    mosaic = plain.new(augment=Augment(mosaic=1))
    assert contents(mosaic) != contents(plain) == contents(mosaic.new(augment=None))


class CountsBoxes(fa.Callback):
    def before_fit(self):
        self.learn.most_boxes = []

    def before_batch(self):
        if self.training:
            self.learn.most_boxes.append(self.yb[0].shape[1])


def test_a_learner_with_plain_epochs_the_validator_and_an_export(tmp_path, capsys):
    augment = Augment(mosaic=1, min_visibility=0, plain_epochs=1)
    samples = [(item["image"], [[0, 0, 40, 40]], [1]) for item in painted_items(4, size=(40, 40))]
    dls = DetectionDataLoaders.from_dsets(
        samples, samples, size=64, bs=4, augment=augment, num_workers=0
    )
    learn = detection_learner(dls, build_detector("fcos_tiny", 2, 64), cbs=BatchValidator())
    assert outcome_of(lambda: learn.fit(2, cbs=CountsBoxes()), capsys).passed
    assert learn.most_boxes == [4, 1]
    assert [len(target["boxes"]) for target in learn.get_preds(ds_idx=0)[1]] == [1] * 4
    learn.export(tmp_path / "learner.pkl")
    assert "boxes" in fa.load_learner(tmp_path / "learner.pkl").predict(samples[0][0])
    with pytest.warns(DataWarning, match=r"\[transform-undone\] plain_epochs"):
        list(dls.train)
