"""`Augment` in a data module."""

import random
import warnings

import pytest
import torch
from torchvision.transforms import v2

from lit_collate import Augment, BatchError, BatchValidator, DataWarning, FolderDataModule
from tests.support.files import painted_folder
from tests.support.lightning import Given, Recorder, Stream, painted_samples, trainer
from tests.support.paint import assert_all_paint_is_boxed, random_augment

WHOLE = [(torch.rand(3, 32, 32), [[0, 0, 32, 32]], [i + 1]) for i in range(8)]
MOSAIC = {"mosaic": 1, "min_visibility": 0}


def contents(batches):
    return [(batch.images.float().sum().item(), batch.boxes.tolist()) for batch in batches]


@pytest.mark.parametrize("seed", range(8))
def test_all_paint_has_a_box_from_files_and_from_the_cache(seed, tmp_path):
    options = {
        "augment": random_augment(random.Random(seed)),
        "cache": bool(seed % 2),
        "seed": seed,
    }
    data = FolderDataModule(painted_folder(tmp_path), 96, 3, **options)
    for batch in data.train_dataloader():
        for image, target in zip(*batch.to_torchvision()):
            assert_all_paint_is_boxed(image, target["boxes"], target["labels"])


@pytest.mark.parametrize("batch_size", [2, 4])
def test_the_same_batches_with_threads_workers_or_neither(batch_size, shapes):
    def epochs(workers):
        augment = Augment.strong(mixup=0.3, sizes=[32, 48])
        data = FolderDataModule(
            shapes, 48, batch_size, num_workers=workers, augment=augment, seed=1
        )
        loader = data.train_dataloader()
        return contents(loader), contents(loader)

    first, second = epochs(0)
    assert first != second and (first, second) == epochs(2) == epochs(None)


def test_a_resume_goes_on_with_the_same_batches(shapes):
    def data():
        return FolderDataModule(shapes, 32, 4, augment=Augment.strong(sizes=[32, 48]), seed=0)

    trainer(max_epochs=2).fit(whole := Recorder(), data())
    (run := trainer(max_steps=2)).fit(Recorder(), data())
    run.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt", weights_only=True)["datamodule_hyper_parameters"]["augment"]
    restored = FolderDataModule.load_from_checkpoint("last.ckpt")
    assert restored.augment == data().augment
    trainer(max_epochs=3, max_steps=6).fit(rest := Recorder(), restored, ckpt_path="last.ckpt")
    assert contents(rest.seen["train"]) == contents(whole.seen["train"][2:6])


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 6}])
@pytest.mark.parametrize("workers", [0, 2])
def test_plain_last_epochs(limit, workers):
    data = Given(train=WHOLE, augment=Augment(**MOSAIC, plain_epochs=2), num_workers=workers)
    trainer(**limit).fit(model := Recorder(), data)
    assert [batch.mask.shape[1] for batch in model.seen["train"]] == [4, 4, 1, 1, 1, 1]


def test_a_stream():
    data = Given(train=Stream(WHOLE), augment=Augment(**MOSAIC, plain_epochs=1))
    trainer(max_epochs=2).fit(model := Recorder(), data)
    assert [batch.mask.shape[1] for batch in model.seen["train"]] == [4, 4, 1, 1]
    with pytest.warns(DataWarning, match="transform-undone.*plain_epochs"):
        trainer(max_epochs=-1, max_steps=2).fit(Recorder(), data)


def test_a_small_batch_draws_more_images_but_none_of_weight_0():
    class Weighted(Given):
        def sample_weights(self, dataset):
            return [1] * 7 + [0]

    loader = Weighted(train=WHOLE, augment=Augment(**MOSAIC), batch_size=1).train_dataloader()
    labels = [set(batch.labels[0].tolist()) for _ in range(3) for batch in loader]
    assert max(map(len, labels)) == 4 and set().union(*labels) == set(range(1, 8))


def test_it_replaces_the_flip_follows_train_transforms_and_spares_validation():
    samples = [(torch.zeros(3, 64, 64), [[0, 0, 8, 8]], [1])] * 8

    def corners(loader):
        return {tuple(box) for batch in loader for box in batch.boxes[:, 0, :2].tolist()}

    assert corners(Given(train=samples, augment=Augment(flip=0)).train_dataloader()) == {(0, 0)}
    data = Given(v2.RandomVerticalFlip(1), train=samples, val=samples, augment=Augment(flip=1))
    assert corners(data.train_dataloader()) == {(56, 56)}
    assert corners(data.val_dataloader()) == {(0, 0)}


def test_a_loader_without_its_module_does_not_know_the_last_epoch():
    loader = Given(train=WHOLE, augment=Augment(**MOSAIC, plain_epochs=1)).train_dataloader()
    with pytest.warns(DataWarning, match="transform-undone.*plain_epochs"):
        trainer(max_epochs=2).fit(Recorder(), loader)


def test_a_transform_that_is_set_later_holds_and_a_checkpoint_says_that_it_lacks_it(shapes):
    data = FolderDataModule(shapes, 32, num_workers=0)
    data.augment = v2.CenterCrop(1)
    (run := trainer(max_steps=1)).fit(model := Recorder(), data)
    assert model.seen["train"][0].images[0, 0].unique().numel() == 1
    run.save_checkpoint("last.ckpt")
    with pytest.raises(ValueError, match="invalid-argument.*load_from_checkpoint"):
        FolderDataModule.load_from_checkpoint("last.ckpt").train_dataloader()


def test_the_validator_passes_deliberate_crops_and_finds_a_transform_ahead_of_them(
    capsys, monkeypatch
):
    monkeypatch.setattr("lit_collate.checks.dataset_checks._PROBE_SECONDS", 60)
    samples, augment = painted_samples(8, count=3), Augment.strong(scale=(2, 3), sizes=[32])
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        data = Given(train=samples, val=samples, augment=augment)
        trainer(callbacks=BatchValidator()).fit(Recorder(), data)
    assert "no problems" in capsys.readouterr().out
    with pytest.raises(BatchError, match="boxes-left-behind"):
        flip = v2.RandomHorizontalFlip()
        data = Given(lambda image, target: (flip(image), target), train=samples, augment=augment)
        trainer(callbacks=BatchValidator()).fit(Recorder(), data)


def test_the_search_for_albumentations_passes_over_any_object():
    import albumentations  # noqa: F401  (the search runs once it is imported)

    class Holder(list):
        """Some of Cython's types have such a ``__module__``."""

        odd = type("Odd", (), {"__module__": None})()

    (batch, _) = Given(train=Holder(WHOLE), size=32).train_dataloader()
    assert batch.boxes[:, 0].tolist() == [[0, 0, 32, 32]] * 4
