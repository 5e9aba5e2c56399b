"""``rect=True``: batches of like shape, and results that stay with their own images."""

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fa
from PIL import Image

import lit_collate as lc
from fastai_ext import (
    BatchValidator,
    DetectionDataLoaders,
    DetectionInterpretation,
    SafeBBoxBlock,
    SquareResize,
    detection_learner,
)
from fastai_ext.batches import size_of, to_targets
from tests.support.models import PaintFinder
from tests.support.paint import assert_all_paint_is_boxed, assert_on_paint, painted
from tests.support.ranks import run_ranks

SIZE = 96
SIZES = [(60, 120), (120, 60), (100, 100), (50, 110), (60, 120)] * 2
CANVASES = [(64, 96), (96, 64), (96, 96), (64, 96), (64, 96)] * 2
SAMPLES = [
    painted(np.random.default_rng(seed), SIZES[seed % 10], count=1, least=24) for seed in range(20)
]
"""Ten for training, then ten for validation."""
BOXES = [target["boxes"] for _, target in SAMPLES[10:]]
OPTIONS = {"bs": 4, "num_workers": 0, "device": "cpu", "rect": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    rows = ["filename,xmin,ymin,xmax,ymax,class,split"]
    for i, (image, target) in enumerate(SAMPLES):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(root / f"{i:02}.png")
        box = ",".join(map(str, target["boxes"][0].tolist()))
        rows.append(f"{i:02}.png,{box},red,{'train' if i < 10 else 'val'}")
    (root / "boxes.csv").write_text("\n".join(rows))
    return root


def from_folder(folder, **options):
    return DetectionDataLoaders.from_path(folder, SIZE, **OPTIONS | options)


def from_frame(folder, **options):
    frame = pd.read_csv(folder / "boxes.csv")
    return DetectionDataLoaders.from_df(frame, folder, SIZE, valid_col="split", **OPTIONS | options)


def from_datasets(folder, **options):
    options = OPTIONS | {"size": SIZE, "vocab": ["red"]} | options
    return DetectionDataLoaders.from_dsets(SAMPLES[:10], SAMPLES[10:], **options)


def block(item_tfms=(SquareResize(SIZE),), batch_tfms=None):  # noqa: B008
    return fa.DataBlock(
        blocks=(fa.ImageBlock, SafeBBoxBlock, fa.BBoxLblBlock),
        n_inp=1,
        get_items=lambda folder: sorted(folder.glob("*.png")),
        get_y=[lambda file: SAMPLES[int(file.stem)][1]["boxes"].tolist(), lambda file: ["red"]],
        splitter=fa.IndexSplitter(range(10, 20)),
        item_tfms=list(item_tfms),
        batch_tfms=batch_tfms,
    )


def from_block(folder, **options):
    return block().dataloaders(folder, **OPTIONS | options)


def learner(dls, **options):
    learn = detection_learner(dls, PaintFinder(), **options)
    learn.logger = fa.noop
    return learn.remove_cb(fa.ProgressCallback)


def assert_in_order(results):
    for found, boxes in zip(results, BOXES, strict=True):
        torch.testing.assert_close(found["boxes"], boxes, atol=2, rtol=0)


def shapes_of(loader):
    return [(len(images), *size_of(images)) for images, *_ in loader]


@pytest.mark.parametrize("make", [from_folder, from_frame, from_datasets, from_block])
def test_each_result_has_its_own_image_and_canvas(folder, make):
    learn = learner(make(folder), cbs=BatchValidator(size=SIZE))
    learn.fit(1)
    valid = learn.dls.valid
    assert shapes_of(valid) == [(4, 64, 96), (2, 96, 64), (2, 96, 96), (2, 64, 96)]
    assert len(valid) == 4
    assert learn.validate()[1] == learn.validate(ds_idx=0)[1] == pytest.approx(1)
    images, found, targets = learn.get_preds(with_input=True)
    assert list(map(size_of, images)) == CANVASES
    assert_in_order(found)
    assert_in_order(targets)

    files = sorted(folder.glob("1*.png"))
    assert_in_order(learn.predict(files))
    assert all(map(np.array_equal, learn.predict(files, with_input=True)[0], images))
    unlabelled = learn.dls.test_dl(files)
    assert_in_order(learn.get_preds(dl=unlabelled)[0])
    assert [size_of(one) for (batch,) in unlabelled for one in batch] == CANVASES
    some = learn.dls.test_dl(valid.items[1:4], with_labels=True)
    assert shapes_of(some) == [(1, *canvas) for canvas in CANVASES[1:4]]


@pytest.mark.parametrize("options", [{}, {"item_tfms": fa.FlipItem(), "num_workers": 2}])
def test_validation_batches_are_those_of_lightning(folder, options):
    data = lc.FolderDataModule(folder, size=SIZE, batch_size=4, num_workers=0, rect=True)
    data.setup("validate")
    ours = from_folder(folder, **options).valid
    for (images, *_), batch in zip(ours, data.val_dataloader(), strict=True):
        assert np.array_equal((images * 255).round(), batch.images)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({}, [4, 4]),
        ({"drop_last": False}, [4, 4, 2]),
        ({"sample_weights": [1, 0, 0, 1, 1] * 2}, [4, 4]),
        ({"item_tfms": fa.DihedralItem()}, [4, 4]),
        ({"batch_tfms": fa.aug_transforms(max_rotate=0, max_warp=0, max_lighting=0)}, [4, 4]),
    ],
)
def test_training_boxes_lie_on_paint(folder, options, counts):
    with fa.no_random(0):
        train = from_folder(folder, **options).train
        batches = list(train)
    assert [len(images) for images, *_ in batches] == counts and len(train) == len(counts)
    for images, boxes, labels in batches:
        assert size_of(images) in CANVASES
        for image, target in zip(images, to_targets(boxes, labels, size_of(images))):
            assert_on_paint(image * (image[1] < 0.1), target["boxes"], target["labels"], 2)
    if "item_tfms" not in options:
        assert (64, 96) in [size_of(images) for images, *_ in batches]


def test_mosaics_after_item_transforms(folder):
    with fa.no_random(0):
        dls = from_block(folder, augment=lc.Augment(mosaic=1, min_visibility=0))
        for images, boxes, labels in dls.train:
            assert size_of(images) in CANVASES
            for image, target in zip(images, to_targets(boxes, labels, size_of(images))):
                assert_all_paint_is_boxed(image, target["boxes"], target["labels"])


def test_the_users_own_order(folder):
    weighted = block().weighted_dataloaders(folder, [0, 1, 0, 0, 0] * 4, **OPTIONS)
    assert shapes_of(weighted.train) == [(4, 96, 64)] * len(weighted.train)
    assert_in_order(learner(weighted).get_preds()[0])
    unshuffled = from_block(folder, shuffle=False)
    assert shapes_of(unshuffled.train) == [(4, 96, 96), (4, 96, 96), (2, 64, 96)]
    given = unshuffled.valid.new(get_idxs=lambda: [0, 1, 3, 4])
    assert shapes_of(given) == [(1, 64, 96), (1, 96, 64), (2, 64, 96)]


def test_drop_last_mixes_no_canvases_in_validation(folder):
    valid = from_block(folder, val_drop_last=True).valid
    assert shapes_of(valid) == [(4, 64, 96), (2, 96, 64), (2, 96, 96)]
    assert len(valid) == 3


def test_a_rotated_file_is_grouped_by_its_upright_shape(folder, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (120, 60)).save(tmp_path / "rotated.jpg", exif=exif)
    loader = from_block(folder).test_dl([folder / "00.png", tmp_path / "rotated.jpg"])
    assert shapes_of(loader) == [(1, 64, 96), (1, 96, 64)]


def test_showing_and_interpreting(folder):
    learn = learner(from_folder(folder))
    learn.dls.show_batch(max_n=1)
    learn.show_results(max_n=1)
    fa.plt.close("all")
    interpretation = DetectionInterpretation.from_learner(learn)
    assert interpretation.map == pytest.approx(1)


def test_it_is_stored_and_followed(folder, tmp_path):
    def canvas_of(learn, **options):
        return size_of(learn.predict(folder / "10.png", with_input=True, **options)[0])

    trained = learner(from_folder(folder), path=tmp_path)
    trained.save("rect")
    trained.export()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = fa.load_learner(tmp_path / "export.pkl")
    assert [canvas_of(loaded), canvas_of(loaded, rect=False)] == [(64, 96), (96, 96)]
    assert shapes_of(loaded.dls.test_dl([folder / "11.png"])) == [(1, 96, 64)]

    for options, canvas in [
        ({"rect": None}, (64, 96)),
        ({"rect": False}, (96, 96)),
        ({"rect": None, "mode": "stretch"}, (96, 96)),
    ]:
        learn = learner(from_folder(folder, **options), path=tmp_path).load("rect", with_opt=False)
        assert size_of(learn.dls.valid.one_batch()[0]) == canvas_of(learn) == canvas
        assert learn.training_record.size == (SIZE, SIZE)


@pytest.mark.parametrize(
    ("transforms", "name"),
    [
        ({"batch_tfms": fa.aug_transforms(size=SIZE)}, "Flip"),
        ({"item_tfms": [fa.Resize(SIZE, method="squish")]}, "Resize"),
        ({"item_tfms": [fa.CropPad(80), SquareResize(SIZE)]}, "CropPad"),
        ({"item_tfms": [SquareResize(SIZE, "stretch")]}, "stretch"),
        ({"item_tfms": []}, "no SquareResize"),
    ],
)
def test_other_resizes_are_refused(folder, transforms, name):
    with pytest.raises(ValueError, match=f"rect=True.*{name}"):
        block(**transforms).dataloaders(folder, **OPTIONS)


def test_two_ranks_score_each_image_once(folder):
    pytest.importorskip("accelerate")

    def scenario():
        import fastai.distributed  # noqa: F401  (it adds distrib_ctx)

        learn = learner(from_folder(folder, bs=2))
        with learn.distrib_ctx(sync_bn=False, cpu=True):
            learn.fit(1)
            score, (found, _) = learn.final_record[-1], learn.get_preds()
        assert_in_order(found)
        return [score, sorted({size_of(images) for images in learn.model.seen})]

    assert run_ranks(scenario) == [[pytest.approx(1), [[64, 96], [96, 64], [96, 96]]]] * 2
