import json
import subprocess
import sys

import pytest
from PIL import Image

from lit_collate.cli import main
from tests.support.files import put, put_image, voc_xml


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
        ["show", ".", "--size", "0"],
        ["show", ".", "-o", "a.xml"],
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 2


def test_help_imports_no_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lit_collate", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "check" in run.stdout and "torch" not in run.stderr
