"""Which images fastai validates on, and that a learner keeps them."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fa
from torch.utils.data import ConcatDataset, Subset

from fastai_ext import (
    BatchValidator,
    DetectionDataLoaders,
    SafeBBoxBlock,
    SquareResize,
    detection_learner,
)
from lit_collate import DatasetError, DataWarning, FolderDataModule, read_dataset
from tests.release import stored
from tests.support.files import put, put_image, voc_xml
from tests.support.models import PaintFinder

QUIET = {"bs": 4, "num_workers": 0, "device": "cpu"}
NAMES = "abcdefghijk"


@pytest.fixture
def folder(tmp_path):
    """Images with no split, of which ``k`` has the bytes of ``a``."""
    for name in NAMES:
        put_image(tmp_path / f"{name}.jpg")
        put(tmp_path / f"{name}.xml", voc_xml([("red", (2, 2, 20, 20))], filename=f"{name}.jpg"))
    shutil.copy(tmp_path / "a.jpg", tmp_path / "k.jpg")
    return tmp_path


def from_path(path, **options):
    return DetectionDataLoaders.from_path(path, 16, **options, **QUIET)


def from_dsets(*datasets, **options):
    return DetectionDataLoaders.from_dsets(*datasets, size=16, **options, **QUIET)


def ids(loader):
    return "".join(str(entry.source[entry.index].record.id) for entry in loader.items)


def learner(dls):
    return detection_learner(dls, PaintFinder())


class Own:
    """A user's dataset, which draws random numbers and does not name its files."""

    def __init__(self, folder):
        self.files = read_dataset(folder)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, i):
        torch.rand(1)
        image = self.files[i][0].numpy().transpose(1, 2, 0).copy()
        return image, {"boxes": [[1, 1, 9, 9]], "labels": ["red"], "image_id": NAMES[i]}


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_valid_pct_is_lightnings_split_and_keeps_copies_together(folder, seed):
    val = FolderDataModule(folder, val_share=0.4, split_seed=seed).get_dataset("val")
    expected = "".join(val.target(i)["image_id"] for i in range(len(val)))
    whole, options = read_dataset(folder), {"valid_pct": 0.4, "seed": seed}
    joined = ConcatDataset([Subset(whole, range(4)), Subset(read_dataset(folder), range(4, 11))])
    assert ids(from_path(folder, **options).valid) == expected
    assert ids(from_dsets(whole, **options).valid) == expected
    assert ids(from_dsets(joined, **options).valid) == expected
    own = ids(from_dsets(Own(folder), **options).valid)
    assert own and ("a" in own) == ("k" in own)


def test_group_by(folder):
    def half(path):
        return path.stem in "bcdef"

    for dls in (from_path(folder, group_by=half), from_dsets(read_dataset(folder), group_by=half)):
        assert ids(dls.valid) in ("bcdef", "aghijk")
    for refused in (
        lambda: from_dsets(Own(folder), group_by=half),
        lambda: from_dsets(Own(folder), Own(folder), group_by=half),
        lambda: from_path(folder, splitter=fa.EndSplitter(), group_by=half),
    ):
        with pytest.raises(ValueError, match="invalid-argument.*group_by"):
            refused()


def test_grouping_a_dataset_leaves_the_random_state_alone(folder):
    before = torch.get_rng_state()
    from_dsets(Own(folder), vocab=["red"])
    after = torch.get_rng_state()
    torch.set_rng_state(before)
    from_dsets(Own(folder), vocab=["red"], splitter=fa.EndSplitter())
    assert torch.equal(after, torch.get_rng_state())


def from_block(folder):
    block = fa.DataBlock(
        (fa.ImageBlock, SafeBBoxBlock, fa.BBoxLblBlock),
        n_inp=1,
        get_y=[lambda file: [[1, 1, 9, 9]], lambda file: ["red"]],
        splitter=fa.IndexSplitter([9, 10]),
        item_tfms=SquareResize(16),
    )
    return block.dataloaders(sorted(folder.glob("*.jpg")), **QUIET)


def frame_of(folder):
    frame = pd.DataFrame({"file": [f"{name}.jpg" for name in NAMES], "label": "red"})
    return frame.assign(bbox=[[1, 1, 9, 9]] * 11, held=[name > "i" for name in NAMES])


@pytest.mark.parametrize(
    "make",
    [
        lambda root: from_path(root, splitter=fa.IndexSplitter([9, 10])),
        lambda root: DetectionDataLoaders.from_df(frame_of(root), root, valid_col="held", **QUIET),
        lambda root: from_dsets(
            *(Subset(read_dataset(root), part) for part in (range(9), [9, 10])),
            sample_weights=np.ones(9),
        ),
        from_block,
    ],
)
def test_bytes_that_are_scored_leave_the_training_of_a_users_split(folder, make):
    with pytest.warns(DataWarning, match=r"(?s)shared-id.*a\.jpg.*k\.jpg"):
        dls = make(folder)
    assert (len(dls.train_ds), len(dls.valid_ds)) == (8, 2)
    assert sum(len(batch[0]) for batch in dls.train) == 8


def test_one_dataset_for_both_gets_an_automatic_split(folder):
    whole = read_dataset(folder)
    assert ids(from_dsets(whole, whole).valid) == ids(from_path(folder).valid)


def test_a_learner_keeps_its_split(folder):
    learn = learner(from_path(folder, valid_pct=0.5, seed=1))
    learn.fit(1)
    learn.save("weights")
    learn.export()
    held_out = ids(learn.dls.valid)

    again = learner(from_path(folder, balance=True)).load("weights")
    assert ids(again.dls.valid) == held_out and again.validate()
    assert ids(again.dls.train) == ids(learn.dls.train) and again.dls.train.one_batch()
    with pytest.warns(UserWarning, match="load_learner"):
        exported = fa.load_learner("export.pkl")
    _, targets = exported.get_preds(dl=from_path(folder, valid_pct=0.5).valid)
    assert "".join(target["image_id"] for target in targets) == held_out

    other = learner(from_path(folder, valid_pct=0.5, seed=2)).load("weights")
    for score in (other.validate, other.get_preds, lambda: other.fit(1)):
        with pytest.raises(DatasetError, match="seen-in-training.*seed=1"):
            score()


@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_model_of_an_earlier_release_gets_that_releases_split(folder):
    """The release validated on the images ``efhk``, and saved no more than the weights."""
    learn = learner(from_path(folder, valid_pct=0.4, seed=1))
    fa.Learner.save(learn, "weights")
    assert ids(learn.load("weights").dls.valid) == "efhk"
    exported = fa.load_learner(stored.unpack("from_path.pkl", "480aec8"))
    exported.remove_cb(BatchValidator)
    exported.dls = from_path(folder, valid_pct=0.4, seed=1, rename={"red": stored.CLASSES[0]})
    assert "".join(target["image_id"] for target in exported.get_preds()[1]) == "efhk"


@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_a_split_that_a_loader_is_given_is_not_reported_as_unused(tmp_path):
    for name, split in zip(NAMES, ["train"] * 5 + ["extra"] * 2):
        put_image(tmp_path / split / f"{name}.jpg")
        xml = voc_xml([("red", (2, 2, 20, 20))], filename=f"{name}.jpg")
        put(tmp_path / split / f"{name}.xml", xml)
    assert ids(from_path(tmp_path, splits={"val": "extra"}).valid) == "fg"
