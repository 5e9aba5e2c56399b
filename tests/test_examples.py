import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

from lit_collate import DetectionModule
from tests.support.detr import tiny_detr

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        found = re.search(r"mAP: (\d\.\d{3})\n$", capsys.readouterr().out)
        return found and float(found[1])

    return run


@pytest.mark.parametrize(
    ("host", "saved"), [("lightning", "detector.ckpt"), ("fastai", "detector.pkl")]
)
def test_training_examples(run, shapes, host, saved):
    assert (
        run(
            f"train_voc_{host}.py",
            "--data",
            shapes,
            "--model",
            "fcos_tiny",
            "--size",
            64,
            "--epochs",
            1,
        )
        is not None
    )
    assert (
        Path("runs", host, saved).exists()
        and Image.open(f"runs/{host}/predictions.png").width > 256
    )


@pytest.mark.parametrize("name", ["cells_yolo", "tiny_coco"])
def test_the_lightning_example_takes_other_formats(run, real, name):
    assert (
        run(
            "train_voc_lightning.py",
            "--data",
            real / name,
            "--model",
            "fcos_tiny",
            "--size",
            64,
            "--epochs",
            1,
        )
        is not None
    )


def test_own_data(run):
    assert run("own_data.py") > 0.3


def test_lightning_cli(run, shapes):
    run(
        "lightning_cli.py",
        "fit",
        "--config",
        EXAMPLES / "lightning_cli.yaml",
        "--data.path",
        shapes,
        "--trainer.max_epochs",
        1,
    )
    (checkpoint,) = Path("runs/cli").rglob("*.ckpt")
    assert DetectionModule.load_from_checkpoint(checkpoint).metric.num_classes == 4


def test_detr(run, shapes):
    tiny_detr(["triangle", "other", "ellipse", "rectangle"]).save_pretrained("tiny")
    assert (
        run("detr_voc.py", "--data", shapes, "--model", "tiny", "--size", 64, "--epochs", 1)
        is not None
    )


def test_own_model(run, shapes):
    assert run("own_model.py", "--data", shapes, "--epochs", 2) is not None
