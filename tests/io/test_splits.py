"""No image, and no group of related images, is both trained on and scored."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lit_collate import read_dataset
from lit_collate.io.read import ReadOptions, read_index
from lit_collate.io.seen_images import SeenImages, file_keys
from lit_collate.io.similarity.links import Links, Relation
from lit_collate.io.splitter import Side, hold_out, hold_out_by_names
from tests.io.codes import raises, warns
from tests.support.files import put, voc_xml

FRAMES = [f"frame{i}" for i in range(40)]


def chains(count, *runs):
    """Link the images of each ``(relation, positions)``."""
    rows = [(a, b, relation) for relation, run in runs for a, b in pairwise(run)]
    table = np.array(rows, int).reshape(-1, 3)
    return Links(count, table[:, :2], table[:, 2])


def held(names, *runs, labels=None, seed=0, known=None):
    links, labels = chains(len(names), *runs), labels or [[]] * len(names)
    return np.flatnonzero(hold_out(names, links, labels, 0.2, seed, known).mask).tolist()


def add(root, name, seed, label="cat"):
    pixels = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)
    put(root / f"{name}.xml", voc_xml([(label, (3, 4, 10, 20))]))
    Image.fromarray(pixels).save(root / f"{name}.png")


def stems(path, split, **options):
    dataset = read_dataset(path, split, **options)
    return {Path(dataset.path(i)).stem for i in range(len(dataset))}


@pytest.fixture
def root(tmp_path):
    """Five cameras with four images each."""
    for i in range(20):
        add(tmp_path / "data", f"cam{i // 4}/{'abcde'[i // 4]}_{'wxyz'[i % 4]}", i)
    return tmp_path / "data"


@pytest.mark.parametrize("count", [2, 3, 10, 40])
def test_lone_images_are_split_by_their_names(count):
    for seed in range(8):
        before = np.flatnonzero(hold_out_by_names(FRAMES[:count], 0.2, seed)).tolist()
        assert held(FRAMES[:count], seed=seed) == before


@pytest.mark.parametrize("sizes", [(20, 20), (36, 4), (8,) * 5, (30, *[1] * 10)])
def test_a_few_large_groups_give_a_usable_split(sizes):
    groups = [part.tolist() for part in np.split(np.arange(40), np.cumsum(sizes)[:-1])]
    for seed in range(10):
        val = set(held(FRAMES, *((Relation.SERIES, group) for group in groups), seed=seed))
        assert 2 <= len(val) <= max(16, min(sizes))
        assert all(val.issuperset(group) or val.isdisjoint(group) for group in groups)


def test_one_video_gives_a_run_of_frames():
    video = Relation.SERIES, range(40)
    assert held(FRAMES, video) == list(range(32, 40))
    assert held(FRAMES[::-1], video) == list(range(8))
    assert held(FRAMES, video, (Relation.OVERLAP, range(30, 36))) == list(range(30, 40))
    assert held(FRAMES, video, (Relation.OVERLAP, range(40))) == list(range(32, 40))
    assert {3, 39}.isdisjoint(held(FRAMES, video, (Relation.COPY, [3, 39])))
    assert held(FRAMES, video, labels=[["cat"]] * 39 + [["rare"]]) == list(range(31, 39))
    other = held(FRAMES, video, seed=1)
    assert other == list(range(other[0], other[0] + 8)) and other[0] != 32
    assert held(FRAMES[:2], (Relation.IDENTICAL, [0, 1])) == [1]
    assert held(FRAMES, (Relation.COPY, range(1, 40))) == [0]


def test_new_images_follow_their_closest_known_relative():
    known = np.array([Side.TRAIN, Side.VAL, Side.UNKNOWN, Side.UNKNOWN])
    links = (Relation.SERIES, range(4)), (Relation.COPY, [1, 2])
    assert held(FRAMES[:4], *links, known=known) == [1, 2]


@pytest.mark.parametrize("group_by", ["folder", r"cam\d", r"(\w)_", lambda path: path.name[0]])
def test_named_groups_stay_together(root, group_by):
    train, val = (stems(root, split, group_by=group_by) for split in ("train", "val"))
    assert len(train | val) == 20 and {name[0] for name in train}.isdisjoint(n[0] for n in val)


def test_a_group_by_that_cannot_work_is_refused(root):
    for group_by in ("fodler", "(", 3, lambda path: []):
        with pytest.raises(ValueError, match="invalid-argument"):
            read_dataset(root, "train", group_by=group_by)
    (root / "cam0").rename(root / "val")
    with raises("invalid-argument", "group_by"):
        read_dataset(root, "train", group_by="folder")


def test_one_group_is_announced_once(root, caplog):
    assert stems(root, "val", group_by="cam") == {"e_w", "e_x", "e_y", "e_z"}
    assert len(stems(root, "train", group_by="cam")) == 16
    assert caplog.text.count("20 of the 20") == 1


@pytest.mark.parametrize("group_by", ["auto", None])
def test_copies_in_two_folders_stay_together(root, tmp_path, group_by):
    for i, image in enumerate(sorted(root.glob("*/*.png"))):
        add(tmp_path / "more", f"copy-{image.stem}", i)
    val = stems([root, tmp_path / "more"], "val", group_by=group_by)
    assert val == {f"{start}{name[-3:]}" for name in val for start in ("", "copy-")}


def test_a_folder_without_splits_follows_the_given_ones(tmp_path):
    for i, name in enumerate(["one/train/a_x", "one/val/b_x", "two/a_y", "two/b_y"]):
        add(tmp_path, name, i)
    for seed in range(3):
        paths = [tmp_path / "one", tmp_path / "two"]
        assert stems(paths, "val", group_by=r"(\w)_\w\.png", split_seed=seed) == {"b_x", "b_y"}


def test_a_rare_class_stays_in_training_whatever_the_options(root):
    val = stems(root, "val", val_share=0.5)
    image = next(root.glob(f"*/{min(val)}.xml"))
    put(image, voc_xml([("rare", (3, 4, 10, 20))]))
    for rename in (None, {"rare": "cat"}, {"rare": None}):
        assert stems(root, "val", val_share=0.5, rename=rename) == val - {image.stem}


@pytest.mark.parametrize(("split", "other"), [("train", "val"), ("trainval", "test")])
@pytest.mark.parametrize("is_one_path", [True, False])
def test_held_out_bytes_are_left_out_of_training(tmp_path, split, other, is_one_path):
    for i in range(4):
        add(tmp_path, f"one/train/{'abcd'[i]}", i)
    add(tmp_path, f"{'one' if is_one_path else 'two'}/{other}/renamed", 0)
    paths = list(tmp_path.iterdir())
    with warns("shared-id", r"1, e\.g\..*a\.png.*renamed\.png"):
        assert "a" not in stems(paths, split)
    assert "renamed" in stems(paths, other) and "a" not in stems(paths, "val")


def test_a_val_that_copies_train_gives_an_automatic_split(root, tmp_path):
    Image.new("RGB", (40, 30)).save(root / "cam0/a_w.png")
    for split in ("train", "val"):
        shutil.copytree(root, tmp_path / "twice" / split)
    train, val = (stems(tmp_path / "twice", split) for split in ("train", "val"))
    assert len(train) + len(val) == len(train | val) == 20


def test_only_train_and_val_need_the_groups(root, monkeypatch):
    (root / "cam0").rename(root / "test")
    monkeypatch.setattr("lit_collate.io.grouping.link_files", None)
    for split in ("test", "trainval", None):
        dataset = read_dataset(root, split)
        assert dataset[0] and dataset.splits == ["test", "train", "trainval", "val"]


def test_a_model_keeps_its_split(root):
    index = read_index(root, ReadOptions(group_by="folder"))
    paths = list(map(index.path, range(20)))
    seen = SeenImages(file_keys(paths[3:]), file_keys(paths[:3]))
    assert index.split_as_in_training(seen).splits["val"].tolist() == [0, 1, 2]
    by_names = hold_out_by_names([Path(path).stem for path in paths], 0.2, 0)
    assert np.array_equal(index.split_as_in_training(None).splits["val"], np.flatnonzero(by_names))
