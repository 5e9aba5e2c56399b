"""The audit and ``show`` see small objects in large images as training will."""

import numpy as np
import pytest
import torch
from PIL import Image

from lit_collate import Report, audit
from lit_collate.cli import main
from tests.support.files import put

BOX = [600, 300, 624, 324]


@pytest.fixture
def fields(tmp_path):
    for i in range(2):
        image = Image.new("RGB", (1280, 720), (0, 0, 40 * i))
        image.paste("white", BOX)
        image.save(tmp_path / f"{i}.jpg")
    put(tmp_path / "boxes.csv", "".join(f"{i}.jpg,600,300,624,324,car\n" for i in range(2)))
    return tmp_path


def small_boxes(report):
    return [problem for problem in report.problems if problem.code == "small-box"]


def test_boxes_are_counted_as_tiles_show_them(fields):
    report = audit(fields, 64)
    assert report.tile_side == 64 and "tile=64" in str(report) and "tiled" in report.to_html()
    assert not small_boxes(report) and report.distributions.sizes[4] == 2  # 16 to 32 px
    assert Report.from_json(report.to_json()) == report
    assert audit(fields, 64, tile=256).distributions.sizes[2] == 2  # 4 to 8 px


@pytest.mark.parametrize("size", [64, 160])  # the objects shrink to 1.2 and 3 px
def test_without_tiles_the_fix_is_named(fields, size):
    report = audit(fields, size, tile=False)
    assert report.tile_side is None and "tile_side" not in report.to_json()
    assert small_boxes(report) and all("tile=" in one.message for one in small_boxes(report))


def test_an_own_dataset_is_tiled_only_when_asked():
    dataset = [(torch.zeros(3, 720, 1280, dtype=torch.uint8), [BOX], [1])]
    assert "tile=64" in str(audit(dataset, 64)) and small_boxes(audit(dataset, 64))
    assert not small_boxes(audit(dataset, 64, tile=64))


def test_the_commands_take_tile(fields, tmp_path_factory, capsys):
    out, white = tmp_path_factory.mktemp("shown") / "batch.png", []
    for tile in ("auto", "off"):
        main(["check", str(fields), "--size", "64", "--tile", tile])
        assert ("will be tiled" in capsys.readouterr().out) == (tile == "auto")
        main(["show", str(fields), "--size", "64", "--tile", tile, "-o", str(out)])
        white.append((np.asarray(Image.open(out))[:256] > 240).all(axis=2).mean())
    assert white[0] > 0.04 > white[1]
