"""What a data module was not given comes from the model that it is used with."""

import shutil

import pytest
import torch
from torchvision.transforms import v2

from lit_collate import DatasetError, DetectionModule, FolderDataModule, build_detector
from tests.support.datasets import folder_of
from tests.support.lightning import Given, trainer

TRAINED_WITH = {
    "size": 64,
    "mode": "stretch",
    "split_seed": 3,
    "val_share": 0.4,
    "classes": ["dog", "cat"],
    "rename": {"pup": "dog"},
}


class Watched(DetectionModule):
    def __init__(self):
        super().__init__(build_detector("fcos_tiny", 3, 64))
        self.seen = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.append(batch)
        super().validation_step(batch, batch_idx)


def contents(batches):
    return [(b.ids, b.images.shape, b.boxes.tolist(), b.labels.tolist()) for b in batches]


def validated(model, data, **options):
    model.seen = []
    trainer().validate(model, data, verbose=False, **options)
    return contents(model.seen)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    folder_of(root / "pets", "cat", "dog", "pup", count=9)
    data = FolderDataModule(root / "pets", **TRAINED_WITH)
    (run := trainer(num_sanity_val_steps=0)).fit(model := Watched(), data)
    run.save_checkpoint(root / "last.ckpt")
    return root / "pets", root / "last.ckpt", model, contents(model.seen)


def test_validation_is_as_in_training(trained, tmp_path):
    path, checkpoint, model, expected = trained
    assert validated(model, FolderDataModule(path)) == expected
    assert validated(Watched(), FolderDataModule(path), ckpt_path=checkpoint) == expected
    assert validated(model, FolderDataModule(shutil.copytree(path, tmp_path / "copy"))) == expected
    loader = FolderDataModule(path).val_dataloader()
    assert validated(Watched(), loader, ckpt_path=checkpoint) == expected


def test_a_resumed_fit_is_as_in_training_and_a_new_one_is_not(trained):
    path, checkpoint, _, expected = trained
    data, run = FolderDataModule(path), trainer(max_epochs=2, num_sanity_val_steps=0)
    run.fit(model := Watched(), data, ckpt_path=checkpoint)
    assert contents(model.seen[-1:]) == expected
    data.size, data.rename = 32, {"pup": "dog"}
    trainer(limit_val_batches=0).fit(model, data)
    assert (data.split_seed, data.mode, data.classes[1:]) == (0, "letterbox", ["dog", "cat"])


def test_mean_and_std_are_as_in_training(trained):
    run, model = trainer(num_sanity_val_steps=0), Watched()
    run.fit(model, FolderDataModule(trained[0], mean=0.4, std=0.2, **TRAINED_WITH))
    normalised = model.seen[0].images
    validated(model, FolderDataModule(trained[0]))
    assert normalised.min() < 0 and torch.equal(model.seen[0].images, normalised)


def test_what_was_given_is_kept(trained):
    path, _, model, _ = trained
    assigned = FolderDataModule(path)
    assert assigned.size == (320, 320)
    assigned.size = 320
    for data in (assigned, FolderDataModule(path, 320)):
        assert validated(model, data)[0][1][2:] == (320, 320)


def test_other_data_gets_the_models_labels_or_is_refused(trained, tmp_path):
    model, cats = trained[2], folder_of(tmp_path / "cats", "cat")
    for data in (FolderDataModule(tmp_path / "cats"), Given(val=cats)):
        validated(model, data)
        assert model.seen[0].labels.unique().tolist() == [2]
    foxes = folder_of(tmp_path / "foxes", "fox")
    for data in (FolderDataModule(tmp_path / "foxes"), Given(val=foxes)):
        with pytest.raises((DatasetError, ValueError), match="'fox'"):
            validated(model, data)


def test_a_training_loader_is_scored_whole_and_unaugmented(trained):
    path, _, model, _ = trained
    whole = FolderDataModule(path, batch_size=2, splits={"val": "train"}, **TRAINED_WITH)
    data = FolderDataModule(path, batch_size=2, augment=v2.RandomVerticalFlip(1), **TRAINED_WITH)
    assert validated(model, data.train_dataloader()) == contents(whole.val_dataloader())


def test_a_training_loader_is_predicted_on_once_per_image(trained):
    data = FolderDataModule(trained[0], batch_size=2, drop_last=True)
    found = trainer().predict(trained[2], data.train_dataloader())
    ids = [one["image_id"] for batch in found for one in batch]
    assert len(set(ids)) == len(ids) == 9 - len(trained[3][0][0])


def test_a_model_that_was_trained_on_the_validation_images_is_not_scored_on_them(trained, tmp_path):
    data = FolderDataModule(trained[0], splits={"train": "trainval"}, **TRAINED_WITH)
    trainer().fit(model := Watched(), data)
    with pytest.raises(DatasetError, match="missing-split.*trainval"):
        validated(model, FolderDataModule(trained[0]))
    folder_of(tmp_path / "cats", "cat")
    assert validated(model, FolderDataModule(tmp_path / "cats"))


def test_val_transforms_come_from_the_model_or_are_asked_for(trained, tmp_path):
    class Padded(FolderDataModule):
        def val_transforms(self):
            return v2.Pad(20)

    run = trainer(num_sanity_val_steps=0)
    run.fit(model := Watched(), Padded(trained[0], **TRAINED_WITH))
    run.save_checkpoint(tmp_path / "padded.ckpt")
    padded = model.seen[0].images
    validated(model, FolderDataModule(trained[0]))
    assert torch.equal(model.seen[0].images, padded)
    with pytest.raises(Exception, match="incomplete-checkpoint"):
        validated(Watched(), FolderDataModule(trained[0]), ckpt_path=tmp_path / "padded.ckpt")
