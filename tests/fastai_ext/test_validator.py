"""`BatchValidator` in a Learner."""

import pytest
import torch
from fastai.vision import all as fa

from fastai_ext import BatchValidator, SafeBBoxBlock, SquareResize, detection_learner
from lit_collate import BatchError, DataWarning, build_detector
from tests.support.fastai import loaders, painted_items
from tests.support.faults import FAULTS, WARNINGS, planted


class TakesAnything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.detector = build_detector("fcos_tiny", 3, 64)

    def forward(self, *inputs):
        return next(self.parameters()).sum() * torch.rand(())


def fit(dls, *cbs, **options):
    learn = fa.Learner(
        dls,
        TakesAnything(),
        loss_func=lambda out, *_: out,
        cbs=cbs or BatchValidator(**{"num_classes": 4, **options}),
    )
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    return learn


@pytest.mark.parametrize(
    ("name", "workers"), [*((name, 0) for name in FAULTS), ("xywh", 1), ("black", 1)]
)
def test_planted_faults(name, workers):
    _, code, words = FAULTS[name]
    loader = torch.utils.data.DataLoader(
        [planted(name)], None, num_workers=workers, collate_fn=tuple
    )
    catching = pytest.warns(DataWarning) if name in WARNINGS else pytest.raises(BatchError)
    with catching as caught:
        fit(fa.DataLoaders(loader, loader), num_classes=None, size=(64, 128))
    message = str(caught.pop(DataWarning).message if name in WARNINGS else caught.value)
    assert "1 problem" in message and f"[{code}]" in message and words in message


STOCK = {"block": fa.BBoxBlock, "item_tfms": fa.Resize(48, "squish")}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n_inp": None}, "n_inp=1"),
        ({"add_na": False}, r"\[padding\].*real class 'red'"),
        (
            {"batch_tfms": fa.Normalize.from_stats(*fa.imagenet_stats, cuda=False)},
            r"\[image-range\].*Normalize from batch_tfms",
        ),
        (STOCK, r"\[label-dtype\]"),
        (
            {**STOCK, "batch_tfms": fa.RandomResizedCropGPU(32, min_scale=0.3, max_scale=0.4)},
            r"(?s)\[box-shape\].*RandomResizedCropGPU",
        ),
        (
            {**STOCK, "batch_tfms": fa.Zoom(1.9, 2, p=1)},
            r"(?s)\[padding\].*moved off zero.*\[box-outside\]",
        ),
    ],
)
def test_faults_of_a_datablock(options, words):
    fa.set_seed(0)
    with pytest.raises(BatchError, match=words):
        fit(
            loaders(
                painted_items(4), **{"item_tfms": SquareResize(32), "shuffle": False, **options}
            )
        )


def test_a_transform_that_loses_the_stock_blocks_boxes(monkeypatch):
    monkeypatch.setattr("fastai_ext.bbox_block_checks._MAX_SECONDS", 60)
    items = painted_items(12, count=3)
    dls = loaders(items, [fa.FlipItem(), STOCK["item_tfms"]], block=fa.BBoxBlock)
    with pytest.raises(BatchError, match=r"boxes-lost.*FlipItem loses"):
        fit(dls)


def test_boxes_that_the_stock_block_is_given_outside_their_image(monkeypatch):
    monkeypatch.setattr("fastai_ext.bbox_block_checks._MAX_SECONDS", 60)
    items = painted_items(8, count=2)
    for item in items:
        item["boxes"][1] = [value + 500 for value in item["boxes"][1]]
    with pytest.raises(BatchError, match="loses 8 of 16 boxes.*the getter gives them outside"):
        fit(loaders(items, **STOCK))


class FlipsImage(fa.RandTransform):
    def encodes(self, image: fa.TensorImage):
        return image.flip(-1)


@pytest.mark.parametrize("block", [fa.BBoxBlock, SafeBBoxBlock])
def test_a_batch_transform_of_the_image_alone(block, monkeypatch):
    monkeypatch.setattr("lit_collate.checks.dataset_checks._PROBE_SECONDS", 60)
    dls = loaders(painted_items(8, count=2), STOCK["item_tfms"], FlipsImage(p=0.5), block)
    with pytest.raises(BatchError, match="boxes-left-behind"):
        fit(dls)


def test_the_learner_is_left_as_it_was_when_a_callback_ends_the_fit():
    class Ends(fa.Callback):
        def after_pred(self):
            raise fa.CancelFitException

    learn = fit(loaders(painted_items(8), SquareResize(32)), Ends(), BatchValidator(4))
    assert "one_batch" not in vars(learn)


def test_a_detection_learner_names_its_set_up_without_a_validator():
    learn = detection_learner(
        loaders(painted_items(4), SquareResize(32), n_inp=None), build_detector("fcos_tiny", 4, 32)
    )
    with pytest.raises(BatchError, match="n_inp=1"):
        learn.fit(1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stacking_error_gains_its_cause(workers):
    dls = loaders(painted_items(4, count=1), block=fa.BBoxBlock, num_workers=workers)
    with pytest.raises(RuntimeError, match="(?s)BatchValidator: .*differ in size.*SquareResize"):
        fit(dls)


def test_checking_changes_nothing_and_prints_one_line(capsys):
    def losses(callback):
        fa.set_seed(0)
        return fit(
            loaders(painted_items(8), SquareResize(32), fa.aug_transforms()), callback
        ).recorder.losses

    assert losses(fa.Callback()) == losses(BatchValidator(4))
    assert capsys.readouterr().out.count("BatchValidator: no problems") == 1
