import re
import runpy
import sys
from functools import partial
from pathlib import Path

import lightning as L
import pytest
from PIL import Image

from lit_collate import DetectionModule
from tests.support.detr import tiny_detr

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = "--model", "fcos_tiny", "--size", 64, "--epochs", 1


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        found = re.search(r"mAP: (\d\.\d{3})\n$", capsys.readouterr().out)
        return found and float(found[1])

    return run


@pytest.fixture
def limit_batches(monkeypatch):
    """Shorten the epochs of the Trainer that an example makes."""

    def limit(count):
        limits = {"limit_train_batches": count, "limit_val_batches": 1, "num_sanity_val_steps": 0}
        monkeypatch.setattr(L, "Trainer", partial(L.Trainer, **limits))

    return limit


@pytest.mark.parametrize(
    ("framework", "saved"), [("lightning", "detector.ckpt"), ("fastai", "detector.pkl")]
)
def test_training_examples(run, shapes, framework, saved):
    assert run(f"train_voc_{framework}.py", "--data", shapes, *SMALL) is not None
    assert Path("runs", framework, saved).exists()
    assert Image.open(f"runs/{framework}/predictions.png").width > 256


@pytest.mark.parametrize("name", ["cells_yolo", "tiny_coco"])
def test_the_lightning_example_takes_other_formats(run, real, name, limit_batches):
    limit_batches(2)
    assert run("train_voc_lightning.py", "--data", real / name, *SMALL) is not None


@pytest.mark.parametrize("options", [(), ("--fastai",)])
def test_the_mask_example(run, options):
    generate = runpy.run_path(str(EXAMPLES / "train_masks.py"))["generate_polygons"]
    small = "--data", generate(Path("few"), 6, 64), "--size", 64, "--epochs", 1, "--from-scratch"
    assert run("train_masks.py", *small, *options) is not None
    assert Path("runs/masks/prediction_0.png").exists()


def test_own_data_learns(run, limit_batches):
    limit_batches(8)
    assert run("own_data.py") > 0.3


def test_lightning_cli(run, shapes):
    options = "--data.path", shapes, "--trainer.max_epochs", 1
    run("lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml", *options)
    (checkpoint,) = Path("runs/cli").rglob("*.ckpt")
    assert DetectionModule.load_from_checkpoint(checkpoint).metric.num_classes == 4


def test_detr(run, shapes):
    tiny_detr(["triangle", "other", "ellipse", "rectangle"]).save_pretrained("tiny")
    options = "--model", "tiny", "--size", 64, "--epochs", 1
    assert run("detr_voc.py", "--data", shapes, *options) is not None


def test_own_model(run, shapes):
    assert run("own_model.py", "--data", shapes, "--epochs", 1) is not None
