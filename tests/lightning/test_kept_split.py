"""A model keeps the split that it was trained with, and is never scored on its training images."""

import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

import lit_collate as lc
from lit_collate.cli import main
from tests.support.files import put, put_image, voc_xml
from tests.support.lightning import trainer


def videos(root, names="abcdef"):
    """Each video has two frames, and the second is a copy of the first."""
    for name in names:
        shutil.copy(put_image(root / f"{name}_x.png"), root / f"{name}_y.png")
        for frame in "xy":
            xml = voc_xml([("cat", (3, 3, 20, 20))], filename=f"{name}_{frame}.png")
            put(root / f"{name}_{frame}.xml", xml)
    return root


class Own(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch):
        return self.weight.sum()

    def validation_step(self, batch): ...

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def detector():
    return lc.DetectionModule(lc.build_detector("fcos_tiny", 2, 32))


def data_of(path, **options):
    return lc.FolderDataModule(path, 32, num_workers=0, **options)


def held_out(data):
    dataset = data.get_dataset("val")
    return {Path(dataset.path(i)).stem for i in range(len(dataset))}


def fit(module, data, epochs=1, **options):
    run = trainer(max_epochs=epochs, limit_val_batches=0)
    run.fit(module, data, **options)
    run.save_checkpoint("last.ckpt")
    return held_out(data)


def validate(module, data, **options):
    trainer().validate(module, data, verbose=False, **options)
    return held_out(data)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return videos(tmp_path / "videos")


@pytest.mark.parametrize("make", [detector, Own])
def test_no_image_changes_sides(folder, make):
    options = {"split_seed": 1, "val_share": 0.4}
    first = fit(make(), data_of(folder, group_by=lambda path: path.name < "d", **options))
    assert len(first) == 6 and first != held_out(data_of(folder, **options))
    assert held_out(lc.FolderDataModule.load_from_checkpoint("last.ckpt")) == first
    copy = videos(shutil.copytree(folder, Path("copy")), "gh")
    scored = validate(module := make(), data_of(copy), ckpt_path="last.ckpt")
    assert {name for name in scored if name < "g"} == first
    with pytest.raises(lc.DatasetError, match="seen-in-training"):
        validate(module, data_of(folder, val_share=0.9))
    plain = lc.read_dataset(folder, "val", val_share=0.9)
    if make is detector:
        with pytest.raises(lc.DatasetError, match="seen-in-training"):
            trainer().test(module, DataLoader(plain, collate_fn=lc.DetectionCollate(32)))
    assert fit(make(), data_of(folder), 2, ckpt_path="last.ckpt") == first


@pytest.mark.parametrize("make", [detector, Own])
def test_a_checkpoint_of_an_earlier_release_keeps_its_split_by_names(folder, make, capsys):
    by_names = {"a_x", "a_y", "c_y", "c_x", "b_y", "d_y", "e_x"}  # as that release gave it
    assert fit(make(), data_of(folder, split_seed=1, val_share=0.4)) != by_names
    old = torch.load("last.ckpt")
    del old["FolderDataModule"]["split"], old["datamodule_hyper_parameters"]["group_by"]
    old["FolderDataModule"]["version"] = 1
    old.pop("lit_collate", None)
    torch.save(old, "old.ckpt")
    assert validate(make(), data_of(folder), ckpt_path="old.ckpt") == by_names
    assert fit(make(), data_of(folder), 2, ckpt_path="old.ckpt") == by_names
    assert validate(make(), data_of(folder), ckpt_path="last.ckpt") == by_names
    if make is detector:
        capsys.readouterr()
        assert main(["evaluate", "old.ckpt", str(folder), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["images"] == len(by_names)
        other = videos(folder.with_name("other"), "ghijkl")
        module = lc.DetectionModule.load_from_checkpoint("old.ckpt")
        assert fit(module, data_of(other)) == held_out(data_of(other))


def test_group_by_is_a_setting_and_a_flag(folder, capsys):
    data = pickle.loads(pickle.dumps(data_of(folder, group_by=re.compile("_(X|Y)", re.IGNORECASE))))
    assert data.hparams["group_by"] == "(?i)_(X|Y)"
    assert data_of(folder, group_by=None).group_by is None
    data.group_by = lambda path: path.name < "d"
    first = held_out(data)
    data.group_by = lambda path: path.name[0] in "ace"
    assert held_out(data) != first
    assert main(["show", str(folder), "--split", "val", "--group-by", "none"]) == 0
    assert main(["show", str(folder), "--group-by", "nowhere"]) == 1
    assert "nowhere" in capsys.readouterr().err


def test_splits_that_overlap_are_kept_apart(folder):
    data = data_of(folder, splits={"train": "trainval", "val": "val"})
    with pytest.warns(lc.DataWarning, match="shared-id"):
        train = data.get_dataset("train")
    trained = {Path(train.path(i)).stem for i in range(len(train))}
    assert len(trained) + len(held_out(data)) == 12 and not trained & held_out(data)
    assert data_of(folder, splits={"train": "val"}).get_dataset("val") is None


def test_plain_loaders_that_share_images_are_reported(folder):
    train, val = (
        DataLoader(lc.read_dataset(folder, split), 4, collate_fn=lc.DetectionCollate(32))
        for split in ("trainval", "val")
    )
    with pytest.warns(lc.DataWarning, match="shared-id"):
        trainer(limit_train_batches=1).fit(detector(), train, val)


def test_a_folder_and_its_pack_have_the_same_images(folder):
    pytest.importorskip("litdata")
    assert main(["pack", str(folder), "packed", "--val-share", "0.6"]) == 0
    packed = held_out(data_of(folder, val_share=0.6))
    assert packed != held_out(data_of(folder))
    trainer().fit(module := detector(), data_of("packed"))
    assert trainer().validate(module, data_of("packed"), verbose=False)
    assert validate(module, data_of(folder)) == packed
    fit(module := detector(), data_of(folder))
    with pytest.raises(lc.DatasetError, match="seen-in-training"):
        trainer().validate(module, data_of("packed"))


def test_a_data_modules_own_loader_gets_the_models_split(folder):
    first = fit(module := detector(), data_of(folder, split_seed=1))
    assert first != held_out(data_of(folder))
    scored = set()
    module.on_validation_batch_start = lambda batch, *_: scored.update(batch.ids)
    trainer().validate(module, data_of(folder).val_dataloader(), verbose=False)
    assert scored == first


def test_a_subclass_that_builds_its_own_datasets_keeps_the_split(folder):
    class Listed(lc.FolderDataModule):
        def build_dataset(self, split):
            dataset = super().build_dataset(split)
            return dataset and [dataset[i] for i in range(len(dataset))]

    trainer().fit(module := detector(), Listed(folder, 32, num_workers=0, split_seed=1))
    assert validate(module, data_of(folder)) == held_out(data_of(folder, split_seed=1))
