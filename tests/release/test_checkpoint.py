"""A checkpoint that release 0.1.0 wrote in the middle of an epoch."""

import pytest
import torch

import lit_collate as lc
from tests.release import stored

SIZE = 96
CLASSES = ["__background__", *stored.CLASSES]


@pytest.fixture
def checkpoint():
    stored.make_shapes()
    return stored.unpack("mid_epoch.ckpt")


def assert_same_detections(module):
    found = stored.predict_with_lightning(module, SIZE)
    stored.assert_same_detections(found, stored.read_json("mid_epoch.json")["detections"])


def assert_resumes(module, data, checkpoint):
    """The rest of the epoch and all of the next one are those of the run that never stopped."""
    steps = stored.Steps()
    stored.trainer(lc.BatchValidator(), steps).fit(module, data, ckpt_path=checkpoint)
    remaining = stored.read_json("mid_epoch.json")["remaining"]
    for key in ("step", "ids", "labels"):
        assert [step[key] for step in steps.seen] == [step[key] for step in remaining]
    for step, expected in zip(steps.seen, remaining):
        assert step["lr"] == pytest.approx(expected["lr"])
        for image_id, boxes, old in zip(step["ids"], step["boxes"], expected["boxes"]):
            # The boxes also show which images were flipped.
            assert boxes == [pytest.approx(box, abs=0.01) for box in old], (step["step"], image_id)


@pytest.mark.parametrize("num_workers", [0, None, 2])
def test_training_resumes_with_the_same_batches(checkpoint, num_workers):
    data = lc.FolderDataModule("shapes", SIZE, 8, num_workers=num_workers)  # no seed: it is stored
    model = lc.build_detector("fcos_tiny", len(CLASSES), SIZE)
    assert_resumes(lc.DetectionModule(model, lr=3e-3, metric="area"), data, checkpoint)


def test_training_resumes_from_the_checkpoint_alone(checkpoint):
    module = lc.DetectionModule.load_from_checkpoint(checkpoint)
    assert_resumes(module, lc.FolderDataModule.load_from_checkpoint(checkpoint), checkpoint)


def test_the_module_gives_the_same_detections(checkpoint):
    module = lc.DetectionModule.load_from_checkpoint(checkpoint)
    assert (module.hparams["lr"], module.hparams["metric"]) == (3e-3, "area")
    assert_same_detections(module)


def test_the_data_module_keeps_its_settings(checkpoint):
    data = lc.FolderDataModule.load_from_checkpoint(checkpoint)
    assert data.classes == CLASSES
    assert next(iter(data.train_dataloader())).images.shape == (8, 3, SIZE, SIZE)
    assert next(iter(data.val_dataloader())).ids == [f"val_{i:04d}" for i in range(4)]


def test_the_trainer_predicts_the_same_boxes(checkpoint, tmp_path):
    (tmp_path / "image.png").write_bytes(stored.IMAGE.read_bytes())
    data = lc.FolderDataModule("shapes", SIZE, num_workers=0, predict_path=tmp_path)
    module = lc.DetectionModule(lc.build_detector("fcos_tiny", len(CLASSES), SIZE))
    [[found]] = stored.trainer().predict(module, data, ckpt_path=checkpoint)
    stored.assert_same_detections(found, stored.read_json("mid_epoch.json")["detections"])


def test_the_weights_load_without_running_code(checkpoint):
    module = lc.DetectionModule(lc.build_detector("fcos_tiny", len(CLASSES), SIZE))
    module.load_state_dict(torch.load(checkpoint, weights_only=True)["state_dict"])
    assert_same_detections(module)
