import csv
import json
import math
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from lit_collate import DetectionModule, generate_shapes
from lit_collate.cli import build_parser, main
from lit_collate.lightning import training_run
from tests.support.files import put, put_image, voc_xml

QUICK = ("--model", "fcos_tiny", "--size", "64", "--epochs", "3", "--batch-size", "4")


@pytest.fixture(autouse=True)
def _ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def train(path, out, *options):
    return main(["train", str(path), f"--out={out}", *QUICK, *options])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def curves(folder):
    with open(Path(folder, "curves.csv"), newline="") as file:
        return [{name: float(one) for name, one in row.items()} for row in csv.DictReader(file)]


def next_commands(capsys):
    lines = capsys.readouterr().out.partition("Next:\n")[2].splitlines()
    commands = (shlex.split(line, comments=True) for line in lines)
    return {words[1]: words[1:] for words in commands if words[:1] == ["lit-collate"]}


def at_step(monkeypatch, step, action):
    training_step = DetectionModule.training_step

    def interrupted(self, batch, batch_idx):
        if self.global_step == step:
            monkeypatch.setattr(DetectionModule, "training_step", training_step)
            action()
        return training_step(self, batch, batch_idx)

    monkeypatch.setattr(DetectionModule, "training_step", interrupted)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Two steps make an epoch."""
    return generate_shapes(tmp_path_factory.mktemp("shapes"), train=8, val=3, test=1)


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("train") / "run"
    assert train(shapes, out) == 0
    return out


def assert_same_run(folder, finished):
    assert curves(folder) == curves(finished)
    for name in ("best.ckpt", "last.ckpt"):
        torch.testing.assert_close(weights(folder / name), weights(finished / name), rtol=0, atol=0)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(finished))


def test_the_best_checkpoint_is_that_of_the_best_validation(finished, shapes, capsys):
    rows = curves(finished)
    assert [row["epoch"] for row in rows] == [1, 2, 3]
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    assert (
        main(["evaluate", str(finished / "best.ckpt"), str(shapes), "--split=val", "--json"]) == 0
    )
    scored = json.loads(capsys.readouterr().out)["map"]
    assert 0 < scored == pytest.approx(max(row["val_map"] for row in rows), abs=1e-4)
    assert json.loads((finished / "evaluation/scores.json").read_text())["map"] == scored
    assert len(os.listdir(finished / "evaluation/predictions")) == 3
    assert Image.open(finished / "curves.png").size == (1000, 400)


@pytest.mark.parametrize(("scores", "best"), [((0.5, 0.2, math.nan), 1), ((0.0, 0.0, 0.0), 3)])
def test_the_best_epoch_outlasts_an_interruption(shapes, monkeypatch, capsys, scores, best):
    def log_score(self):
        self.log("val_map", scores[self.current_epoch])

    monkeypatch.setattr(DetectionModule, "on_validation_epoch_end", log_score)
    at_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    assert (train(shapes, "run"), train(shapes, "run")) == (130, 0)
    assert f"from epoch {best}" in capsys.readouterr().out
    assert torch.load("run/best.ckpt")["global_step"] == 2 * best
    for name in ("run/best.ckpt", "run/last.ckpt"):
        loaded = DetectionModule.load_from_checkpoint(name).state_dict()
        torch.testing.assert_close(loaded, weights(name), rtol=0, atol=0)


def test_a_finished_run_stays_and_its_next_commands_work(finished, shapes, capsys):
    out = shutil.copytree(finished, "-my 'run'")
    before = contents(out)
    assert train(shapes, out) == 0 and contents(out) == before
    commands = next_commands(capsys)
    assert main(commands["evaluate"]) == main(commands["predict"]) == 0
    export = build_parser().parse_args(commands["export"])
    assert (export.checkpoint, export.out.parent) == (Path(out, "best.ckpt"), Path(out))


def test_another_run_is_refused(finished, shapes, capsys):
    before = contents(finished)
    assert train(shapes, finished, "--size", "96") == 1
    assert "--size 64, not 96" in capsys.readouterr().err
    moved = shutil.copytree(shapes, Path("moved"))
    assert train(moved, finished) == 0
    label = moved / "Annotations/train_0000.xml"
    label.write_text(label.read_text().replace("</xmin>", ".5</xmin>"))
    assert train(moved, finished) == 1 and "[output-exists]" in capsys.readouterr().err
    assert contents(finished) == before


def test_a_folder_of_the_users_is_refused(shapes, capsys):
    put(Path("mine/best.ckpt"), "mine")
    assert train(shapes, "mine") == 1 and "[output-exists]" in capsys.readouterr().err
    assert os.listdir("mine") == ["best.ckpt"]


@pytest.mark.parametrize(
    ("stop", "status", "seconds"), [(signal.SIGINT, 130, 300), (signal.SIGTERM, 143, 0)]
)
def test_a_stopped_run_resumes_exactly(finished, shapes, monkeypatch, stop, status, seconds):
    monkeypatch.setattr(training_run, "_SECONDS_BETWEEN_SAVES", seconds)
    at_step(monkeypatch, 3, lambda: signal.raise_signal(stop))
    with pytest.raises(SystemExit) as caught:
        sys.exit(train(shapes, "run"))
    assert caught.value.code == status and len(curves("run")) == 1
    assert torch.load("run/last.ckpt")["global_step"] == (2 if seconds else 3)
    assert train(shapes, "run") == 0
    assert_same_run(Path("run"), finished)


def test_a_run_in_progress_is_refused_and_a_killed_one_resumes(finished, shapes, monkeypatch):
    def meanwhile():
        shutil.copytree("run", "killed")
        put(Path("killed/.last.ckpt.x.lit-collate-partial/last.ckpt"), "half")
        assert train(shapes, "run") == 1
        raise KeyboardInterrupt

    at_step(monkeypatch, 5, meanwhile)
    assert train(shapes, "run") == 130
    assert train(shapes, "killed") == 0
    assert_same_run(Path("killed"), finished)


def test_a_run_that_stopped_before_its_evaluation_resumes(finished, shapes):
    out = shutil.copytree(finished, Path("run"), ignore=shutil.ignore_patterns("eval*", "curves*"))
    description = out / "lit-collate-run.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"finished": False}))
    assert train(shapes, out) == 0
    assert_same_run(out, finished)


def test_the_audit_stops_only_for_what_would_spoil_training(capsys):
    for i in range(10):
        put_image(Path(f"data/{i}.jpg"))
        boxes = [("cat", (3, 3, 20 + i, 19)), *[("cat", (90, 90, 99, 99))] * (i == 0)]
        put(Path(f"data/{i}.xml"), voc_xml(boxes, filename=f"{i}.jpg"))
    Path("data/9.jpg").write_bytes(b"damaged")
    options = ("--epochs", "1", "--group-by", "none")
    assert train("data", "data/run", *options) == 1 and not Path("data/run").exists()
    assert "--skip-bad-files" in capsys.readouterr().err
    assert train("data", "data/run", *options, "--skip-bad-files") == 0
    said = capsys.readouterr().err
    assert said.count("[box-outside]") == said.count("[unreadable-image]") == 1
    assert main(["check", "data", "--json"]) == 1  # the run's images and tables are no data
    report = json.loads(capsys.readouterr().out)
    assert report["images"] == 10
    assert not any("run/" in one for found in report["problems"] for one in found["examples"])


@pytest.mark.parametrize(
    ("options", "code"),
    [(("--device", "nothing"), "invalid-argument"), (("--val-share", "0"), "missing-split")],
)
def test_a_run_that_cannot_start_leaves_no_file(capsys, options, code):
    path = generate_shapes("data", train=6, val=1, test=1)
    shutil.rmtree(path / "ImageSets")
    assert train(path, "run", *options) == 1 and f"[{code}]" in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"iscrowd": 1}, ()),
        ({"keypoints": [0, 0, 0]}, ("--model", "keypointrcnn_resnet18", "--no-pretrained")),
    ],
)
def test_a_val_split_that_cannot_be_scored_is_refused_before_training(capsys, fields, options):
    for red, (split, own) in enumerate({"train": {"keypoints": [6, 6, 2]}, "val": fields}.items()):
        document = {
            "images": [{"id": 1, "file_name": f"{split}.jpg", "width": 40, "height": 30}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": [4, 4, 20, 16], **own}],
            "categories": [{"id": 1, "name": "kite", "keypoints": ["nose"]}],
        }
        put(Path(f"data/{split}/labels.json"), json.dumps(document))
        Image.new("RGB", (40, 30), (200 * red, 0, 0)).save(f"data/{split}/{split}.jpg")
    assert train("data", "run", *options) == 1 and "[missing-split]" in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "options", [("--model", "yolo"), ("--masks",), ("--rotated",), ("--lr", "0"), ("--seed", "-1")]
)
def test_wrong_usage(shapes, options):
    with pytest.raises(SystemExit) as caught:
        train(shapes, "run", *options)
    assert caught.value.code == 2 and not Path("run").exists()


def test_a_missing_extra_is_named_before_the_data_is_read(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert main(["train", ".", "-o", "run"]) == 1
    assert "pip install timm" in capsys.readouterr().err


def test_weights_that_cannot_be_fetched_are_named(shapes, monkeypatch, capsys):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    assert main(["train", str(shapes), "-o", "run"]) == 1
    assert "[weights-unavailable]" in capsys.readouterr().err and not Path("run").exists()


def test_a_loss_that_is_not_finite_stops_the_run_and_frees_the_folder(shapes, capsys):
    assert train(shapes, "run", "--lr", "1e30") == 1
    assert "[loss-not-finite]" in capsys.readouterr().err
    assert train(shapes, "run", "--epochs", "1", "--tile", "160") == 0
    assert build_parser().parse_args(next_commands(capsys)["export"]).tile is False


@pytest.mark.parametrize(
    ("model", "score"),
    [("maskrcnn_resnet18", "val_mask_map"), ("keypointrcnn_resnet18", "val_keypoint_map")],
)
def test_the_model_decides_which_shapes_are_read(capsys, model, score):
    shapes = {
        "bbox": [4, 4, 20, 16],
        "segmentation": [[4, 4, 24, 4, 24, 20]],
        "keypoints": [6, 6, 2, 20, 10, 2, 22, 18, 2],
    }
    document = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": 40, "height": 30} for i in range(3)],
        "annotations": [{"image_id": i, "category_id": 1, **shapes} for i in range(3)],
        "categories": [{"id": 1, "name": "kite", "keypoints": ["nose", "middle", "tail"]}],
    }
    put(Path("data/labels.json"), json.dumps(document))
    for i in range(3):
        Image.new("RGB", (40, 30), (80 * i, 0, 0)).save(f"data/{i}.jpg")
    options = ("--model", model, "--no-pretrained", "--epochs", "1", "--group-by", "none")
    assert train("data", "run", *options, "--size", "32", "--val-share", "0.34") == 0
    assert score in curves("run")[0]
    assert main(next_commands(capsys)["evaluate"]) == 0
