import json

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_collate import DetectionModule, FolderDataModule, build_detector, write_coco_results
from tests.support.lightning import Given, painted_samples, trainer


def module(**options):
    torch.manual_seed(0)
    return DetectionModule(build_detector("fcos_tiny", 4, 64), **options)


def test_it_learns_and_comes_back_from_a_checkpoint(tmp_path):
    samples = painted_samples(8, size=(100, 128), least=24)
    data, run = (
        Given(train=samples, val=samples, predict=samples),
        trainer(max_epochs=40, check_val_every_n_epoch=40, logger=TensorBoardLogger(tmp_path)),
    )
    run.fit(module(lr=5e-3), data)
    score = run.callback_metrics["val_map"].item()
    assert score > 0.6
    assert EventAccumulator(run.logger.log_dir).Reload().Tags()["images"] == ["val_predictions"]

    run.save_checkpoint("last.ckpt")
    assert (
        torch.load("last.ckpt", weights_only=True)["hyper_parameters"]["model"]["name"]
        == "fcos_tiny"
    )
    loaded = DetectionModule.load_from_checkpoint("last.ckpt")
    assert trainer().validate(loaded, data, verbose=False)[0]["val_map"] == score
    found = [one for batch in trainer().predict(loaded, data) for one in batch]
    assert (
        max(one["boxes"].max() for one in found) > 100
        and min(one["labels"].min() for one in found) >= 1
    )


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions(precision):
    run = trainer(precision=precision, num_sanity_val_steps=0)
    run.fit(module(), Given(train=painted_samples(4), val=painted_samples(2)))
    assert run.callback_metrics["train_loss"].isfinite() and "val_map" in run.callback_metrics


@pytest.mark.parametrize("output", ["padded", "torchvision"])
def test_coco_metric(output):
    (result,) = trainer().test(
        module(metric="coco"), Given(test=painted_samples(3), output=output), verbose=False
    )
    assert {"test_map", "test_map_50", "test_map_small"} <= result.keys()


def test_predicting_on_a_folder_of_bare_images(shapes):
    data = FolderDataModule(shapes / "JPEGImages", 64)
    found = trainer().predict(module(), data)
    write_coco_results(found, "results.json", [None, 10, 20, 30])
    with open("results.json") as file:
        results = json.load(file)
    assert {row["image_id"] for row in results} == {
        path.stem for path in shapes.glob("JPEGImages/*")
    }
    assert {row["category_id"] for row in results} <= {10, 20, 30}


def test_tuners(shapes):
    model, data, run = (
        module(),
        FolderDataModule(shapes, 32, 2),
        trainer(max_epochs=8, limit_val_batches=0),
    )
    assert (
        Tuner(run).scale_batch_size(model, datamodule=data, steps_per_trial=1, max_trials=2)
        == data.batch_size
        > 2
    )
    finder = Tuner(run).lr_find(
        model, datamodule=data, num_training=24, early_stop_threshold=None, max_lr=1e-2
    )
    assert model.lr == finder.suggestion()
    run.fit(model, data)
    assert run.global_step == 8 * len(data.train_dataloader())


def test_classes_may_be_set_later():
    model = module()
    model.classes = ["a", "b", "c"]
    assert model.classes == ["__background__", "a", "b", "c"]
    for wrong in (3, ["a"]):
        with pytest.raises(ValueError, match="invalid-argument"):
            model.classes = wrong
