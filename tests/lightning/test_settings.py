"""A data module's settings and hooks are in effect, or are refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torchvision.transforms import v2

from lit_collate import (
    Augment,
    DatasetError,
    DetectionDataModule,
    FolderDataModule,
    VOCDataModule,
    read_dataset,
)
from tests.support.lightning import Given, Recorder, painted_samples, trainer


def epoch(data):
    return [(b.ids, b.images.tolist(), b.boxes.tolist()) for b in data.train_dataloader()]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"splits": {"train": "val"}},
        {"size": 32},
        {"seed": 1},
        {"mode": "stretch"},
        {"max_boxes": 9},
        {"min_box_size": 4},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_setting_is_in_effect_at_the_next_loader(shapes, cache, change):
    settings = {"size": 16, "batch_size": 4, "seed": 0, "cache": cache}
    data = FolderDataModule(shapes, **settings)
    before = epoch(data)
    for name, value in change.items():
        setattr(data, name, value)
    assert before != epoch(data) == epoch(FolderDataModule(shapes, **settings | change))


def test_a_changed_setting_is_checked_and_saved(shapes):
    data, run = FolderDataModule(shapes, 16, 4), trainer()
    data.size = 24
    run.fit(Recorder(), data)
    run.save_checkpoint("last.ckpt")
    assert FolderDataModule.load_from_checkpoint("last.ckpt").size == (24, 24)
    data.mode = "pad"
    with pytest.raises(ValueError, match="mode='pad'"):
        data.val_dataloader()


def test_a_batch_knows_its_files(shapes):
    batch = next(iter(FolderDataModule(shapes, 16, num_workers=1).val_dataloader()))
    dataset = read_dataset(shapes, "val")
    assert [record.path for record in batch.origins] == [dataset.path(i) for i in range(5)]


def test_a_subclass_may_set_class_attributes():
    class Fixed(Given):
        seed, drop_last = 42, True

    data = Fixed(train=painted_samples(6))
    assert len(data.train_dataloader()) == 1 and data.state_dict()["seed"] == 42


def saved_and_loaded(data, model=None, **options):
    (run := trainer(max_steps=1, limit_val_batches=0, **options)).fit(model or Recorder(), data)
    run.save_checkpoint("last.ckpt")
    torch.load("last.ckpt", weights_only=True)
    return type(data).load_from_checkpoint("last.ckpt")


class Corner(DetectionDataModule):
    """Its one box is at the top left."""

    def build_dataset(self, split):
        return [(torch.zeros(3, 16, 16), [[0, 0, 4, 4]], [1])] * 2


def first_box(loader):
    return next(iter(loader)).boxes[0, 0].tolist()


@pytest.mark.parametrize("when", ["in the class", "before", "after"])
def test_a_subclass_may_set_augment(when):
    flip = v2.RandomVerticalFlip(1)

    class Own(Corner):
        def __init__(self, **options):
            if when == "before":
                self.augment = flip
            super().__init__(16, num_workers=0, **options)
            if when == "after":
                self.augment = flip

    if when == "in the class":
        Own.augment = flip
    assert first_box(Own().train_dataloader()) == [0, 12, 4, 16]
    if when != "after":
        assert first_box(Own(augment=Augment(flip=1)).train_dataloader()) == [12, 0, 16, 4]


def test_a_default_does_not_replace_an_earlier_value():
    class Early(Corner):
        def __init__(self):
            self.size, self.classes = 8, ["cat"]
            super().__init__(num_workers=0)

    data = saved_and_loaded(Early())
    assert first_box(data.val_dataloader()) == [0, 0, 2, 2] and data.num_classes == 2


def test_a_class_attribute_that_conflicts_with_a_default_is_refused():
    class Fixed(Corner):
        batch_size = 8

    with pytest.raises(ValueError, match="invalid-argument.*batch_size = 8.*batch_size=16"):
        Fixed()


def test_keys_classes_mean_and_std_may_be_set_later():
    data = Given(val=[{"px": torch.ones(3, 8, 8), "rects": [[1, 1, 5, 5]], "kinds": ["dog"]}])
    data.keys = {"image": "px", "boxes": "rects", "labels": "kinds"}
    data.classes, data.mean, data.std = ["cat", "dog"], np.array([0.5]), 0.25
    (batch,) = data.val_dataloader()
    assert (batch.labels.tolist(), batch.images.max(), data.num_classes) == ([[2]], 2, 3)
    saved = [data.hparams[name] for name in ("keys", "classes", "mean", "std")]
    assert saved == [data.keys, ["cat", "dog"], [0.5], 0.25]


@pytest.mark.parametrize("name", ["augment", "keys", "images", "splits", "encoding"])
def test_an_attribute_that_cannot_be_the_setting_is_refused(shapes, name):
    data = FolderDataModule(shapes)
    setattr(data, name, "own" if name == "encoding" else ["train"])
    with pytest.raises((TypeError, ValueError), match=f"invalid-argument.*{name}"):
        data.train_dataloader()


@pytest.mark.parametrize("kind", [FolderDataModule, VOCDataModule])
def test_reading_options_may_be_set_later(shapes, kind):
    shutil.copytree(shapes, "unsplit", ignore=shutil.ignore_patterns("ImageSets"))
    data = kind("unsplit", 16, num_workers=0)
    changes = {"split_seed": 1, "val_share": 0.5, "classes": data.classes[:0:-1]}

    def contents(data):
        return data.classes, [(b.ids, b.labels.tolist()) for b in data.val_dataloader()]

    given = {}
    for name, value in changes.items():
        before, given[name] = contents(data), value
        setattr(data, name, value)
        assert before != contents(data) == contents(kind("unsplit", 16, num_workers=0, **given))
    assert contents(saved_and_loaded(data)) == contents(data)


def test_the_root_and_the_years_may_be_set_later(shapes):
    data = VOCDataModule("nowhere")
    data.root = str(shapes)
    assert data.num_classes == 4
    data.years = 2012
    assert (data.hparams["root"], data.hparams["years"]) == (str(shapes), 2012)
    with pytest.raises(DatasetError, match="missing-split.*VOC2012"):
        data.train_dataloader()


class SavesItsOwn(Corner):
    def __init__(self, folder: Path, size=8, classes=("cat",), augment=None):
        super().__init__(size, num_workers=0, augment=augment)
        self.save_hyperparameters()
        self.classes = ["__background__", *classes]


def test_a_subclass_may_save_its_own_arguments(tmp_path):
    class Sized(Recorder):
        def __init__(self, size):
            super().__init__()
            self.save_hyperparameters()

    data = SavesItsOwn(tmp_path, augment=Augment(flip=1))
    assert data.hparams.size == 8
    data.size = 24
    loaded = saved_and_loaded(data, Sized("large"), logger=CSVLogger(tmp_path))
    assert (loaded.hparams.folder, loaded.size) == (str(tmp_path), (24, 24))
    assert (loaded.classes, loaded.augment) == (["__background__", "cat"], Augment(flip=1))


def test_a_hook_runs_although_another_method_names_it():
    class Own(Corner):
        def val_transforms(self):
            return v2.Pad([16, 16, 0, 0])

        def describe(self):
            return "val_transforms", self.val_transforms()

    assert first_box(Own(32, num_workers=0).val_dataloader()) == [16, 16, 20, 20]


@pytest.mark.parametrize("name", ["train_transforms", "val_transforms", "sample_weights"])
def test_a_hook_that_is_no_method_is_refused(name):
    data = Corner(16, num_workers=0)
    for value in (v2.Identity(), lambda image, target: (image, target), [1, 2]):
        setattr(data, name, value)
        with pytest.raises(TypeError, match=f"invalid-hook.*Corner.{name}"):
            data.train_dataloader()
    setattr(data, name, None)
    assert len(data.train_dataloader()) == 1
