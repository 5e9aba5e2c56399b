"""Training, predicting and exporting with `detection_learner`."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from fastai.vision import all as fa
from PIL import Image
from torchvision.ops import masks_to_boxes

from fastai_ext import BatchValidator, DetectionDataLoaders, SquareResize, detection_learner
from lit_collate import VOCMeanAP, build_detector, read_dataset
from tests.support.fastai import loaders, painted_items
from tests.support.files import put, put_image, voc_xml


def learner(dls, name="fcos_tiny", **options):
    fa.set_seed(0)
    learn = detection_learner(dls, build_detector(name, len(dls.vocab), 64), **options)
    learn.logger, learn.create_mbar = fa.noop, False
    return learn


class Finds(torch.nn.Module):
    """A perfect detector of the red rectangle, to test what surrounds a model."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Sequential(torch.nn.Linear(1, 1))

    def forward(self, images, targets=None):
        if targets is not None:
            return {"loss": self.scale(torch.ones(1)).sum()}
        boxes = [masks_to_boxes(image[:1] > 0.5) + torch.tensor([0, 0, 1, 1]) for image in images]
        return [
            {"boxes": box.repeat(2, 1), "labels": torch.tensor([1, 0]), "scores": torch.ones(2)}
            for box in boxes
        ]


@pytest.mark.parametrize(
    ("item_tfms", "batch_tfms"),
    [
        (SquareResize(128), None),
        (fa.Resize(128), fa.aug_transforms(size=96, min_scale=0.9)),
        (
            [fa.FlipItem(), fa.Resize((128, 160), "pad", pad_mode="zeros")],
            fa.aug_transforms(size=128),
        ),
        (fa.RandomResizedCrop(128), None),
        (fa.CropPad(70), None),
    ],
)
def test_predictions_are_in_original_pixels_under_any_resize(item_tfms, batch_tfms):
    items = painted_items(5, count=1, size=(80, 100))
    for i, item in enumerate(items):
        item["image"], item["boxes"] = item["image"] * 0, [[30 + i, 25, 60, 50 + i]]
        item["image"][25 : 50 + i, 30 + i : 60, 0] = 255
    learn = detection_learner(loaders(items, item_tfms, batch_tfms, bs=2), Finds())
    expected = torch.tensor([item["boxes"][0] for item in items]).float()
    for found in (
        learn.get_preds()[0],
        learn.get_preds(0)[0],
        [learn.predict(item["image"]) for item in items],
    ):
        torch.testing.assert_close(
            torch.cat([one["boxes"] for one in found]), expected, atol=1, rtol=0
        )
    assert learn.validate()[1] == 1


def test_it_learns_shows_and_exports(tmp_path):
    items = painted_items(8, size=(100, 128), least=24)
    dls = loaders(items, SquareResize(64), path=tmp_path)
    dls.train = loaders(items * 10, SquareResize(64)).train  # long epochs save validating
    learn = learner(dls, cbs=BatchValidator())
    with learn.no_logging():
        learn.fit_one_cycle(3, 2e-3)
    assert list(learn.recorder.metric_names) == ["epoch", "train_loss", "valid_loss", "mAP", "time"]
    assert learn.recorder.values[-1][-1] > 0.6
    learn.show_results()
    assert fa.plt.gcf().axes[0].images

    Image.fromarray(items[1]["image"]).save("a.png")
    learn.export()
    code = (
        "import sys, fastai.learner\n"
        "learn = fastai.learner.load_learner(sys.argv[1])\n"
        "print(learn.predict('a.png', min_score=0)['boxes'].tolist())"
    )
    run = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "export.pkl"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    torch.testing.assert_close(
        torch.tensor(json.loads(run.stdout.splitlines()[-1])),
        learn.predict("a.png", min_score=0)["boxes"],
    )


@pytest.mark.parametrize("name", ["fcos_tiny", "ssdlite", "fasterrcnn_mobilenet_v3_large_fpn"])
def test_validation_has_a_loss_and_leaves_batchnorm_alone(name):
    learn = learner(loaders(painted_items(2), SquareResize(64), bs=2), name)
    before = copy.deepcopy(learn.model.state_dict())
    assert 0 < learn.validate()[0] < float("inf")
    torch.testing.assert_close(learn.model.state_dict(), before, atol=0, rtol=0)
    assert not any(module.training for module in learn.model.modules())


def test_the_usual_methods(shapes):
    learn = learner(DetectionDataLoaders.from_path(shapes, 32, 7), metric="coco").to_fp16()
    stem = learn.model.backbone.body.stem[0][0].weight
    before = stem.detach().clone()
    learn.freeze()
    learn.fit(1)
    assert len(learn.opt.param_lists) == 3 and torch.equal(stem, before)
    assert "frozen up to" in learn.summary() and "classification_head" in learn.summary()
    learn.fine_tune(1)
    assert not torch.equal(stem, before)
    assert learn.lr_find(num_it=14, show_plot=False, stop_div=False, end_lr=0.1).valley > 0

    files = sorted(shapes.glob("JPEGImages/*"))[:6]
    unlabelled = learn.dls.test_dl(files)
    found, targets = learn.get_preds(dl=unlabelled)
    assert [one["image_id"] for one in found] == [file.stem for file in files] and targets is None
    unlabelled.show_batch()
    learn.show_results(dl=unlabelled)
    assert learn.predict(Image.open(files[0])).keys() == {"boxes", "labels", "scores", "names"}
    learn.export()
    assert fa.load_learner("export.pkl").predict(files[0])["boxes"].shape[1] == 4


def test_the_paths_that_an_export_stores(shapes):
    """Exported learners name these, so they may be added to but never moved."""
    learn = learner(DetectionDataLoaders.from_path(shapes, 32, 14), cbs=BatchValidator())
    learn.fit(1)
    learn.export()
    names = torch.serialization.get_unsafe_globals_in_checkpoint("export.pkl")
    assert {name for name in names if name.startswith(("fastai_ext", "lit_collate"))} == {
        "fastai_ext.block.CreateBoxes",
        "fastai_ext.block.ScaleBoxes",
        "fastai_ext.block.UnscaleBoxes",
        "fastai_ext.data.DetectionDataLoaders",
        "fastai_ext.learner.DetectionLearner",
        "fastai_ext.learner.split_parameters",
        "fastai_ext.learner.total_loss",
        "fastai_ext.loader.DetectionDL",
        "fastai_ext.pipeline.BoxPipeline",
        "fastai_ext.records.Record",
        "fastai_ext.records.names_of",
        "fastai_ext.records.open_image",
        "fastai_ext.records.target_of",
        "fastai_ext.results.MeanAP",
        "fastai_ext.transforms.SquareResize",
        "fastai_ext.validator.BatchValidator",
        "lit_collate.models.adapters.base.AdapterOptions",
        "lit_collate.models.detectors.NormaliseOnly",
        "lit_collate.models.precision.widen_anchor_inputs",
        "lit_collate.models.precision.widen_output",
        "lit_collate.models.small_fcos.Pyramid",
        "lit_collate.models.small_fcos.TinyBody",
    }


def test_difficult_flags_and_backgrounds_reach_the_metric(tmp_path):
    for i in range(6):
        put_image(tmp_path / f"{'val' if i < 3 else 'train'}/{i}.jpg")
        xml = voc_xml([("cat", (3, 3, 20, 20))] * (i % 3)).replace(
            "</name>", "</name><difficult>1</difficult>", 1
        )
        put(tmp_path / f"{'val' if i < 3 else 'train'}/{i}.xml", xml)
    found, targets = learner(DetectionDataLoaders.from_path(tmp_path, 64)).get_preds()
    assert [target["difficult"].tolist() for target in targets] == [[], [True], [True, False]]
    assert torch.equal(targets[2]["boxes"], read_dataset(tmp_path, "val").target(2)["boxes"])
    VOCMeanAP(2).update(found, targets)


def test_show_results_in_a_learner_of_ones_own():
    dls = loaders(painted_items(4), SquareResize(32))
    batch = dls.valid.one_batch()
    dls.valid.show_results(batch, batch[1:])
    assert fa.plt.gcf().axes[0].images


def test_predictions_are_restored_through_a_before_batch_that_resizes():
    def halve(items):
        return [(fa.TensorImage(image[:, ::2, ::2]), *rest) for image, *rest in items]

    items = painted_items(2, count=1, size=(64, 64))
    learn = detection_learner(loaders(items, before_batch=halve, bs=2), Finds())
    for found, target, item in zip(*learn.get_preds(), items):
        assert target["boxes"].tolist() == item["boxes"]
        torch.testing.assert_close(found["boxes"], target["boxes"], atol=1, rtol=0)
