"""Checkpoints that earlier releases wrote in the middle of an epoch."""

import shutil

import pytest
import torch

import lit_collate as lc
from tests.release import own_model, stored
from tests.release.stored import SIZE

CLASSES = ["__background__", *stored.CLASSES]
LR = {"668c82e": 3e-3, "480aec8": 1e-4}


@pytest.fixture(params=stored.RELEASES)
def release(request):
    return request.param


@pytest.fixture
def checkpoint(release):
    stored.make_shapes()
    return stored.unpack("mid_epoch.ckpt", release)


def new_module(**options):
    return lc.DetectionModule(lc.build_detector("fcos_tiny", len(CLASSES), SIZE), **options)


def assert_same_detections(found, release):
    stored.assert_same_detections(found, stored.read_json("mid_epoch.json", release)["detections"])


def assert_resumes(module, data, checkpoint, release):
    """The rest of the epoch and all of the next one are those of the run that never stopped.

    The boxes also show how each image was augmented.
    """
    steps = stored.Steps()
    stored.trainer(release, lc.BatchValidator(), steps).fit(module, data, ckpt_path=checkpoint)
    remaining = stored.read_json("mid_epoch.json", release)["remaining"]
    assert [step["ids"] for step in steps.seen] == [step["ids"] for step in remaining]
    assert [step["lr"] for step in steps.seen] == pytest.approx([step["lr"] for step in remaining])
    # The run of 480aec8 has an Augment, which then moved each image to whole pixels.
    stored.assert_holds(steps.seen, remaining, tolerance=0.6 if release == "480aec8" else 0.01)


@pytest.mark.parametrize("release", ["668c82e"])
@pytest.mark.parametrize("num_workers", [None, 2])
def test_training_resumes_with_other_workers(checkpoint, release, num_workers):
    data = lc.FolderDataModule("shapes", SIZE, 8, num_workers=num_workers)  # no seed: it is stored
    assert_resumes(new_module(lr=LR[release], metric="area"), data, checkpoint, release)


def test_training_resumes_from_the_checkpoint_alone(checkpoint, release):
    module = lc.DetectionModule.load_from_checkpoint(checkpoint)
    data = lc.FolderDataModule.load_from_checkpoint(checkpoint)
    assert_resumes(module, data, checkpoint, release)


def test_the_module_gives_the_same_detections(checkpoint, release):
    module = lc.DetectionModule.load_from_checkpoint(checkpoint)
    assert (module.hparams["lr"], module.hparams["metric"]) == (LR[release], "area")
    assert module.classes == CLASSES
    assert_same_detections(stored.predict_with_lightning(module), release)
    assert_same_detections(module.predict(stored.IMAGE, min_score=0), release)


def test_the_data_module_keeps_its_settings(checkpoint):
    data = lc.FolderDataModule.load_from_checkpoint(checkpoint)
    assert data.classes == CLASSES
    assert next(iter(data.train_dataloader())).images.shape == (8, 3, SIZE, SIZE)
    assert next(iter(data.val_dataloader())).ids == [f"val_{i:04d}" for i in range(4)]


def test_the_trainer_predicts_the_same_boxes(checkpoint, release, tmp_path):
    shutil.copy(stored.IMAGE, tmp_path)
    data = lc.FolderDataModule("shapes", SIZE, num_workers=0, predict_path=tmp_path)
    [[found]] = stored.trainer(release).predict(new_module(), data, ckpt_path=checkpoint)
    assert_same_detections(found, release)


def test_the_weights_load_without_running_code(checkpoint, release):
    module = new_module()
    module.load_state_dict(torch.load(checkpoint, weights_only=True)["state_dict"])
    assert_same_detections(stored.predict_with_lightning(module), release)


@pytest.mark.parametrize("release", ["480aec8"])
def test_the_commands_give_the_same_json(checkpoint, release):
    expected = stored.read_json("commands.json", release)
    shutil.copy(stored.IMAGE, "image.png")
    predicted = stored.json_of_command("predict", checkpoint, "image.png")
    [found], [before] = predicted["images"], expected["predict"].pop("images")
    stored.assert_holds(predicted, expected["predict"])
    stored.assert_same_detections(found, before)
    assert found["path"] == before["path"]
    assert found["names"] == [CLASSES[label] for label in found["labels"]]

    scored = stored.json_of_command("evaluate", checkpoint, "shapes")
    stored.assert_holds(scored, expected["evaluate"], tolerance=0.02)


def test_the_record_alone_gives_the_classes_and_how_to_prepare_images():
    saved = torch.load(stored.unpack("own.ckpt", "480aec8"), weights_only=True)
    torch.save({k: v for k, v in saved.items() if "datamodule" not in k.lower()}, "own.ckpt")
    module = lc.DetectionModule.load_from_checkpoint("own.ckpt", model=own_model.BrightArea())
    found = module.predict(stored.IMAGE)
    stored.assert_same_detections(found, stored.read_json("own.json", "480aec8")["detections"])
    assert found["names"] == ["rectangle"]


def test_training_resumes_between_two_optimizer_steps():
    stored.make_shapes()
    checkpoint = stored.unpack("own.ckpt", "480aec8")
    module = lc.DetectionModule.load_from_checkpoint(checkpoint, model=own_model.BrightArea())
    data = lc.FolderDataModule.load_from_checkpoint(checkpoint)
    stored.trainer("480aec8", accumulate_grad_batches=2).fit(module, data, ckpt_path=checkpoint)
    expected = stored.read_json("own.json", "480aec8")["final_weights"]
    assert own_model.weights_of(module) == pytest.approx(expected, abs=1e-3)
