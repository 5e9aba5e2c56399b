"""What ``lit-collate pack`` stores, leaves out and refuses."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lit_collate as lc
from lit_collate.cli import main
from lit_collate.io.manifest import read_manifest

OPTIONS = {"masks": "masks", "keypoints": "keypoints", "rotated": "corners"}
POINTS = ["nose", "left_eye", "right_eye"]


@pytest.fixture(scope="module")
def annotated(tmp_path_factory):
    """A COCO folder with polygons, RLE, keypoints and an image without objects, and its pack."""
    root = tmp_path_factory.mktemp("annotated")
    outlines = [
        [[4.5, 4, 30, 6.25, 12, 28], [20, 20, 30, 20, 30, 28]],
        {"size": [32, 48], "counts": [32 * 6 + 5, 20, 12, 20, 32 * 40 + 7]},
    ]
    images = [{"id": i, "file_name": f"{i}.png", "height": 32, "width": 48} for i in range(3)]
    (root / "files").mkdir()
    for image in images:
        pixels = np.random.default_rng(image["id"]).integers(256, size=(32, 48, 3), dtype="u1")
        Image.fromarray(pixels).save(root / "files" / image["file_name"])
    objects = [
        {
            "id": i,
            "image_id": i,
            "category_id": 1,
            "bbox": [4, 4, 26, 24],
            "segmentation": outline,
            "keypoints": [10, 10, 2, 6.5, 8, 1, 0, 0, 0],
            "attributes": {"rotation": 20},
        }
        for i, outline in enumerate(outlines)
    ]
    categories = [{"id": 1, "name": "face", "keypoints": POINTS}]
    document = {"images": images, "annotations": objects, "categories": categories}
    (root / "files" / "train.json").write_text(json.dumps(document))
    flags = [f"--{option}" for option in OPTIONS]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LIT_COLLATE_CACHE", str(root / "cache"))
        assert main(["pack", str(root / "files"), str(root / "pack"), *flags]) == 0
    return root


def targets(path, training, **options):
    splits = {"train": "trainval", "test": "trainval"}
    data = lc.FolderDataModule(path, 48, 3, splits=splits, augment=lc.Augment(flip=1), **options)
    (batch,) = data.train_dataloader() if training else data.test_dataloader()
    return {target["image_id"]: target for target in batch.to_torchvision()[1]}


@pytest.mark.parametrize("asked", [(), ("masks",), ("keypoints",), ("rotated",), tuple(OPTIONS)])
@pytest.mark.parametrize("training", [False, True])
def test_a_pack_gives_the_shapes_that_its_folder_gives(annotated, asked, training):
    options = dict.fromkeys(asked, True)
    ours, theirs = (targets(annotated / name, training, **options) for name in ("pack", "files"))
    assert ours[0].keys() & set(OPTIONS.values()) == {OPTIONS[option] for option in asked}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_keypoints_keep_their_names_and_pairs(annotated):
    dataset = lc.FolderDataModule(annotated / "pack", keypoints=True).get_dataset("train")
    assert (dataset.keypoint_names, dataset.flip_pairs) == (POINTS, ((1, 2),))


@pytest.mark.parametrize("option", OPTIONS)
def test_shapes_that_were_not_packed_are_refused(annotated, option):
    assert main(["pack", str(annotated / "files"), "boxes"]) == 0
    with pytest.raises(lc.DatasetError, match=f"--{option}"):
        lc.FolderDataModule("boxes", **{option: True}).train_dataloader()


def test_a_truncated_jpeg_is_refused_or_skipped(shapes, capsys):
    damaged = next(Path(shutil.copytree(shapes, "files")).rglob("train_0003.jpg"))
    damaged.write_bytes(damaged.read_bytes()[: damaged.stat().st_size // 2])
    assert main(["pack", "files", "pack"]) == 1
    assert damaged.name in capsys.readouterr().err and os.listdir() == ["files"]
    assert main(["pack", "files", "pack", "--skip-bad-files"]) == 0
    counts = {name: split.images for name, split in read_manifest("pack").splits.items()}
    assert counts == {"train": 13, "val": 5, "test": 3, "trainval": 18}


@pytest.mark.parametrize("out", [".", "../link"])
def test_an_empty_folder_is_filled_in_place(shapes, tmp_path, monkeypatch, out):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    assert main(["pack", str(shapes), out]) == 0
    assert read_manifest(".").splits["train"].images == 14
    assert (tmp_path / "link").is_symlink() and not list(Path().glob(".*"))
