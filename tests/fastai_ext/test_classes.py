"""Classes are matched by name: between splits, loaders, models and saved weights."""

from operator import itemgetter

import pandas as pd
import pytest
import torch
from fastai.vision import all as fa
from torch.utils.data import ConcatDataset

from fastai_ext import (
    BatchValidator,
    DetectionDataLoaders,
    DetectionInterpretation,
    SafeBBoxBlock,
    SquareResize,
    detection_learner,
)
from lit_collate import BatchError, DatasetError, build_detector, read_dataset
from lit_collate.structures.carrier import find_records
from tests.support.datasets import folder_of
from tests.support.fastai import VOCAB, loaders, painted_items
from tests.support.files import put_image
from tests.support.models import PaintFinder

ITEMS = painted_items(2, count=3)
OTHER_ORDER = ["blue", "red", "green"]
QUIET = {"num_workers": 0, "device": "cpu", "bs": 2}


def samples(*names):
    return [(torch.zeros(3, 16, 16), {"boxes": [[1, 1, 9, 9]], "labels": [n]}) for n in names]


def names_in(loader):
    return [
        loader.vocab[label] for *_, rows in loader for label in rows.flatten().tolist() if label
    ]


def learner(**options):
    return detection_learner(loaders(ITEMS, SquareResize(128), bs=2, **options), PaintFinder())


def from_block(train, valid, **options):
    data = fa.DataBlock(
        (fa.ImageBlock, SafeBBoxBlock, fa.BBoxLblBlock),
        getters=[lambda _: ITEMS[0]["image"], itemgetter("boxes"), itemgetter("labels")],
        n_inp=1,
        splitter=fa.IndexSplitter(range(len(train), len(train + valid))),
    )
    return data.dataloaders([target for _, target in train + valid], **options)


@pytest.mark.parametrize("make", [from_block, DetectionDataLoaders.from_dsets])
def test_rename_merges_and_drops(make):
    train, valid = samples("cat", "kitten", "junk", "dog"), samples("Cat", "junk")
    rename = {"kitten": "cat", "Cat": "cat", "junk": None}
    dls = make(train, valid, rename=rename, classes=["dog", "cat"], shuffle=False, **QUIET)
    assert list(dls.vocab) == ["#na#", "dog", "cat"]
    assert (names_in(dls.train), names_in(dls.valid)) == (["cat", "cat", "dog"], ["cat"])
    assert sum(find_records(*dls.valid.one_batch()).changes.values()) == 1
    for wrong in (None, {**rename, "typo": "cat"}):
        with pytest.raises(DatasetError, match="classes-differ.*rename="):
            make(train, valid, rename=wrong, **QUIET)


def test_rename_for_files_and_for_bare_numbers(tmp_path):
    put_image(tmp_path / "a.jpg")
    rows = [["a.jpg", name, 1, 1, 9, 9] for name in ("kitten", "junk")]
    frame = pd.DataFrame(rows, columns=["file", "label", "xmin", "ymin", "xmax", "ymax"])
    frame.to_csv(tmp_path / "boxes.csv", index=False)
    options = {"rename": {"kitten": "cat", "junk": None}, "valid_pct": 0, "size": 32, **QUIET}
    for dls in (
        DetectionDataLoaders.from_df(frame, tmp_path, **options),
        DetectionDataLoaders.from_path(tmp_path, **options),
        DetectionDataLoaders.from_dsets(read_dataset(tmp_path), **options),
        DetectionDataLoaders.from_dsets(samples(0, 1), **options | {"rename": {0: "cat", 1: None}}),
    ):
        assert list(dls.vocab) == ["#na#", "cat"] and names_in(dls.train) == ["cat"]


def test_samples_of_two_folders_do_not_share_a_label(tmp_path):
    both = [folder_of(tmp_path / name, name)[0] for name in ("cat", "dog")]
    with pytest.raises(BatchError, match="classes-differ"):
        DetectionDataLoaders.from_dsets(both, both, **QUIET)
    dls = DetectionDataLoaders.from_dsets(both, both, vocab=["dog", "cat"], size=16, **QUIET)
    assert names_in(dls.valid) == ["cat", "dog"]


def test_only_a_name_of_the_background_is_the_background():
    signs = samples("+", "-", "x")
    dls = DetectionDataLoaders.from_dsets(signs, signs, vocab=["+", "-", "x"], size=16, **QUIET)
    assert names_in(dls.valid) == ["+", "-", "x"]


def test_a_part_with_boxes_under_an_unknown_key_is_refused():
    unread = [(torch.zeros(3, 16, 16), {"rects": [[1, 1, 9, 9]], "labels": []})]
    for parts in ([ConcatDataset([samples("a"), unread]), samples("a")], [samples("a"), unread]):
        with pytest.raises(BatchError, match="rects"):
            dls = DetectionDataLoaders.from_dsets(*parts, size=16, **QUIET)
            list(dls.train), list(dls.valid)


def test_a_loader_is_scored_by_name():
    learn, other = learner(), learner(classes=OTHER_ORDER).dls.valid
    assert learn.validate(dl=other)[1] == 1
    assert set(DetectionInterpretation.from_learner(learn, dl=other).per_class.values()) == {1}
    with pytest.raises(BatchError, match="classes-differ.*'fox'"):
        learn.validate(dl=learner(rename={"blue": "fox"}).dls.valid)


def test_weights_are_loaded_by_name():
    file = learner().save("weights", with_opt=False)
    fa.load_model(file, PaintFinder(), None, with_opt=False)
    learn = learner(classes=OTHER_ORDER).load("weights", with_opt=False)
    learn.fit(1)
    assert learn.final_record[-1] == 1
    found = learn.predict(ITEMS[0])
    assert found["names"] == VOCAB[::-1] == list(learn.dls.vocab[found["labels"].tolist()])

    foxes = learner(rename={"blue": "fox"})
    with pytest.raises(BatchError, match="classes-differ.*strict=False"):
        foxes.load("weights", with_opt=False)
    assert (
        foxes.load("weights", with_opt=False, strict=False).predict(ITEMS[0])["names"][0] == "blue"
    )
    torch.save(PaintFinder().state_dict(), file)
    assert foxes.load("weights", with_opt=False).predict(ITEMS[0])["names"][0] == "fox"


def test_loaders_with_no_size_take_that_of_the_weights(shapes):
    def make(**options):
        return detection_learner(DetectionDataLoaders.from_path(shapes, **options), PaintFinder())

    make(size=48, mode="stretch").save("weights", with_opt=False)
    learn = make().load("weights", with_opt=False)
    assert learn.dls.valid.one_batch()[0].shape[2:] == (48, 48)
    assert learn.training_record.mode == "stretch"
    assert make(size=32).load("weights", with_opt=False).training_record.size == (32, 32)


def test_changed_settings_of_a_detector_come_with_its_weights():
    first, second = (build_detector("fcos_tiny", 4, 64) for _ in range(2))
    first.nms_thresh, dls = 0.2, learner().dls
    detection_learner(dls, first).save("weights", with_opt=False)
    detection_learner(dls, second).load("weights", with_opt=False)
    assert second.nms_thresh == 0.2


def test_the_mean_of_the_weights_is_taken_or_must_be_the_same():
    learner(mean=0.5, std=0.25).save("weights", with_opt=False)
    for options in ({}, {"batch_tfms": fa.Normalize()}, {"mean": 0.5, "std": 0.25}):
        learn = learner(**options).load("weights", with_opt=False)
        assert learn.training_record.normalisation.std == (0.25,)
    with pytest.raises(BatchError, match="image-range.*0.25"):
        learner(mean=0.5, std=0.5).load("weights", with_opt=False)


@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_lr_find_may_diverge_under_the_validator():
    learn = learner()
    learn.model.weight.data.fill_(torch.nan)
    learn.add_cb(BatchValidator()).lr_find(num_it=6, show_plot=False, suggest_funcs=None)
