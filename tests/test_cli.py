import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from PIL import Image

from lit_collate import (
    DetectionModule,
    FolderDataModule,
    build_detector,
    generate_shapes,
    read_dataset,
)
from lit_collate.cli import build_parser, main
from tests.release import stored
from tests.support.files import put, put_image, voc_xml
from tests.support.lightning import trainer


def test_check(shapes, capsys):
    assert main(["check", str(shapes), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 22


def test_show(shapes):
    assert main(["show", str(shapes), "--split", "val", "--size", "256", "--batch-size", "2"]) == 0
    assert Image.open("batch.png").size == (516, 256)


@pytest.mark.parametrize("command", ["check", "show"])
def test_errors_exit_with_1_and_control_characters_are_escaped(tmp_path, capsys, command):
    put_image(tmp_path / "a.jpg")
    put(tmp_path / "a.xml", voc_xml([("c\x9bat\u202e", (3, 3, 9, 9))]))
    put(tmp_path / "b\x1b[2J.xml", voc_xml([]))
    assert main([command, str(tmp_path)]) == 1
    output = "".join(capsys.readouterr())
    assert "b\\x1b[2J.xml" in output and not {"\x1b[2J", "\x9b", "\u202e"} & {
        output[i : i + n] for n in (1, 4) for i in range(len(output))
    }


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["check"],
        ["check", "nowhere"],
        ["check", ".", "--html", "a.xml"],
        ["show", ".", "--size", "0"],
        ["show", ".", "-o", "a.xml"],
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 2


def printed_by(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 0
    return capsys.readouterr().out


def test_the_version_is_the_installed_one(capsys):
    assert printed_by(capsys, "--version") == f"lit-collate {version('lit-collate')}\n"


@pytest.mark.parametrize("command", ["", "check", "show", "pack", "train", "predict", "evaluate"])
def test_help_has_an_example_that_parses(capsys, command):
    example = re.search(r"example:\n +lit-collate (.*)", printed_by(capsys, *command.split(), "-h"))
    for name in ("my_dataset", "images", "last.ckpt"):
        Path(name).touch()
    assert build_parser().parse_args(example[1].split()).command == (command or "check")


def test_help_imports_no_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lit_collate", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "check" in run.stdout and "torch" not in run.stderr


@pytest.fixture
def checkpoint():
    return str(stored.unpack("mid_epoch.ckpt"))


def test_check_writes_a_page_and_no_file_of_the_dataset(checkpoint, tmp_path, capsys):
    folders = [generate_shapes(tmp_path / f"{i}", train=2, val=1, test=1, seed=i) for i in (0, 1)]
    arguments, page = ["check", *map(str, folders), "--html"], folders[0] / "about.html"
    page.write_text("mine")
    assert main([*arguments, str(page)]) == 1 and page.read_text() == "mine"
    page.unlink()
    assert main([*arguments, str(page)]) == 0 and "</html>" in page.read_text()
    capsys.readouterr()
    assert main([*arguments, str(page), "--checkpoint", checkpoint, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["label_scores"]) == 8


def test_predict(checkpoint, shapes, capsys):
    folder = str(shapes / "JPEGImages")
    assert (
        main(["predict", checkpoint, folder, "--json", "--min-score", "0", "--pictures", "out"])
        == 0
    )
    document = json.loads(capsys.readouterr().out)
    first = document["images"][0]
    expected = DetectionModule.load_from_checkpoint(checkpoint).predict(first["path"], 0)
    assert document["version"] == 1 and len(document["images"]) == len(os.listdir("out")) == 22
    assert first["names"] == expected["names"]
    assert first["boxes"][0] == pytest.approx(expected["boxes"][0].tolist(), abs=0.02)
    with pytest.raises(SystemExit):  # the folder now holds files
        main(["predict", checkpoint, folder, "--pictures", "out"])
    assert main(["predict", checkpoint, first["path"], "--min-score", "0"]) == 0
    assert f"  {first['names'][0]} 0." in capsys.readouterr().out


def test_evaluate_equals_the_trainers_test(checkpoint, shapes, capsys):
    module = DetectionModule.load_from_checkpoint(checkpoint)
    (result,) = trainer().test(module, FolderDataModule(shapes, 96), verbose=False)
    arguments = ["evaluate", checkpoint, str(shapes), "--metric", "area"]
    assert main([*arguments, "--json", "--pictures", "out"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["map"] == pytest.approx(result["test_map"]) != 0
    assert "test split (3 images)" in output.err and len(os.listdir("out")) == 3


def test_evaluate_makes_the_validation_split_of_training(tmp_path, capsys):
    folder = generate_shapes(tmp_path / "data", train=30, val=5, test=5)
    shutil.rmtree(folder / "ImageSets")

    def evaluate(*flags):
        capsys.readouterr()
        return main(["evaluate", "last.ckpt", str(folder), "--json", *flags]), *capsys.readouterr()

    def train(loaders=False, **options):
        data, run = FolderDataModule(folder, 64, num_workers=0, **options), trainer(max_steps=1)
        module = DetectionModule(build_detector("fcos_tiny", data.num_classes, 64))
        run.fit(module, data.train_dataloader() if loaders else data)
        run.save_checkpoint("last.ckpt", weights_only=True)

    options = {"split_seed": 1, "val_share": 0.4}
    choices = [{}, {"split_seed": 1}, {"val_share": 0.4}, options]
    *others, count = (len(read_dataset(folder, "val", **choice)) for choice in choices)
    for loaders in (False, True):
        train(loaders, **options)
        assert json.loads(evaluate()[1])["images"] == count not in others
    assert "[seen-in-training]" in evaluate("--val-share", "0.6")[2]
    train(splits={"train": "trainval"})
    assert "[seen-in-training]" in evaluate()[2] and evaluate("--split", "trainval")[0] == 0


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("it_ran",)


@pytest.mark.parametrize("content", [{"state_dict": RunsCode()}, {"state_dict": {}}, [1]])
def test_a_checkpoint_runs_no_code(content, shapes, capsys):
    torch.save(content, "other.ckpt")
    assert main(["predict", "other.ckpt", str(shapes)]) == 1
    assert capsys.readouterr().err.startswith("error: [unreadable-checkpoint] other.ckpt")
    assert not os.path.exists("it_ran")


def test_a_device_that_cannot_be_used_is_named(checkpoint, shapes, capsys):
    assert main(["predict", checkpoint, str(shapes), "--device", "nowhere"]) == 1
    assert "error: [invalid-argument] --device nowhere" in capsys.readouterr().err
