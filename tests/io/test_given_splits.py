"""No split that the user gives is pooled, merged or lost in silence, in any format."""

import json
import shutil

import pytest

from lit_collate import FolderDataModule, audit, read_dataset
from tests.io.codes import raises, warns
from tests.support.files import (
    WRITERS,
    AnnotatedImage,
    annotation_files,
    coco_document,
    put,
    put_image,
    write_coco,
)

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")
LAYOUTS = [name for name in WRITERS if name == "csv-tensorflow" or not name.startswith("csv")]
ROW = "0 .5 .5 .5 .5"


def images(**splits):
    """Each split's images are named by letters, as in ``train="ab"``."""
    return [
        AnnotatedImage(name, split, 40, 30, [("cat", [2, 3, 10, 20])])
        for split, names in splits.items()
        for name in names
    ]


def write(layout, root, **splits):
    if layout == "coco":
        return write_coco(root, images(**splits), "{}", "annotations/instances_{}.json")
    WRITERS[layout](root, images(**splits))
    if layout == "yolo":
        keys = "".join(f"{name}: images/{name}\n" for name in ("train", "val") if name in splits)
        put(root / "data.yaml", f"{keys}names: [cat]")


def names(root, split):
    dataset = read_dataset(root, split)
    return "".join(sorted(dataset.path(i)[-5] for i in range(len(dataset))))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["dev", "eval"])
def test_dev_and_eval_are_validation(tmp_path, layout, name):
    write(layout, tmp_path, train="ab", **{name: "c"})
    assert [names(tmp_path, split) for split in ("train", "val", name)] == ["ab", "c", "c"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_split_has_its_own_name_and_is_reported(tmp_path, layout):
    others = {"default": "d", "dev": "e", "fold1": "f", "holdout": "g", "train_aug": "h"}
    others["train2"] = "i"
    write(layout, tmp_path, train="ab", val="c", **others)
    assert {name: names(tmp_path, name) for name in others} == others
    assert names(tmp_path, "val") == "c" and names(tmp_path, None) == "abcdefghi"
    with warns("unused-split", "holdout"):
        assert names(tmp_path, "train") == "ab"


def test_a_split_that_a_loader_reads_is_listed_and_not_reported(tmp_path):
    write("labelme", tmp_path, train="ab", val="c", holdout="d")
    data = FolderDataModule(tmp_path, splits={"test": "holdout"})
    assert [len(data.get_dataset(split)) for split in ("train", "test")] == [2, 1]
    assert audit(tmp_path).splits == {"train": 2, "val": 1, "holdout": 1}


@pytest.mark.parametrize("layout", ["voc", "darknet", "coco", "csv-tensorflow"])
def test_other_divisions_of_the_same_images_are_read_by_name(tmp_path, layout):
    def write_fold(**splits):
        if layout != "coco":
            return write(layout, tmp_path, val="z", **splits)
        write_coco(tmp_path, images(val="z", **splits), "images", "{}.json")

    write_fold(train1="cd", test1="ab", train2="ab", test2="cd")
    with warns("several-splits", "train1, .*train2"):
        assert (names(tmp_path, "train"), names(tmp_path, "test")) == ("cd", "ab")
    assert [names(tmp_path, split) for split in ("train1", "train2")] == ["cd", "ab"]
    write_fold(train="ac", test="bd")
    splits = ("train", "test", "train1", "test2")
    assert [names(tmp_path, split) for split in splits] == ["ac", "bd", "cd", "cd"]
    with raises("missing-split", "train2"):
        read_dataset(tmp_path, "train3")


def test_folds_in_folders_are_not_merged_and_sites_are(tmp_path):
    write("voc-beside", tmp_path / "fold1", train="ab", val="c")
    write("voc-beside", tmp_path / "fold2", train="de", val="f")
    assert names(tmp_path, "train") == "abde"
    write("voc-beside", tmp_path / "fold2", train="c")
    with warns("several-splits", "fold1/train, fold2/train"):
        assert names(tmp_path, "train") == "ab"
    assert names(tmp_path, "fold2/val") == "f"


@pytest.mark.parametrize("layout", ["coco", "voc-beside", "yolo"])
def test_two_years_are_merged_and_reported(tmp_path, layout):
    write(layout, tmp_path, train2014="a", train2017="b", val2017="c")
    with warns("several-splits", "train2014, train2017"):
        assert names(tmp_path, "train") == "ab"
    assert [names(tmp_path, split) for split in ("train2014", "val2017")] == ["a", "c"]


@pytest.mark.parametrize("layout", ["voc-beside", "yolo", "jsonl"])
def test_folders_with_no_train_beside_them(tmp_path, layout):
    write(layout, tmp_path / "classes", cat="a", test_tube="b", dev="c", train_station="d")
    assert read_dataset(tmp_path / "classes").splits == ["train", "trainval", "val"]
    assert names(tmp_path / "classes", "trainval") == "abcd"
    write(layout, tmp_path / "prefixed", my_train="ab", my_val="c")
    assert names(tmp_path / "prefixed", "val") == "c"
    write(layout, tmp_path / "held", day="ab", holdout="c")
    with warns("unused-split", "holdout"):
        assert names(tmp_path / "held", "trainval") == "ab"


def test_a_split_columns_other_values(tmp_path):
    def write_table(file, **splits):
        rows = [f"{p.name}.jpg,cat,2,3,10,20,{p.split.strip('_')}\n" for p in images(**splits)]
        put(tmp_path / file, "filename,class,xmin,ymin,xmax,ymax,split\n" + "".join(rows))

    for name in "abcd":
        put_image(tmp_path / f"{name}.jpg")
    write_table("test.csv", train="a", dev="b", test="c", _="d")
    assert [names(tmp_path, split) for split in ("train", "val", "test")] == ["a", "b", "cd"]
    (tmp_path / "test.csv").unlink()
    write_table("boxes.csv", train="a", val="b", extra="c", _="d")
    with warns("unused-split", "'extra'.*in no split.*d.jpg"):
        assert names(tmp_path, "train") == "a"
    write_table("boxes.csv", fold1="ab", fold2="cd")
    with warns("several-splits", "fold1, fold2"):
        assert names(tmp_path, "trainval") == "abcd"


@pytest.mark.parametrize("layout", ["voc", "darknet"])
def test_a_labelled_image_that_no_list_names_is_reported(tmp_path, layout):
    write(layout, tmp_path, train="ab", val="c")
    put(next(tmp_path.rglob("train.txt")), "a")
    with warns("unused-split", "b.jpg"):
        assert names(tmp_path, "train") == "a"


def test_one_coco_file_over_the_folders_of_splits(tmp_path):
    members = images(train=["train/a", "train/b"], val=["val/c"])
    for one in members:
        put_image(tmp_path / f"{one.name}.jpg")
    put(tmp_path / "annotations.json", json.dumps(coco_document(members)))
    assert names(tmp_path, "val") == "c"


def test_a_file_finds_its_own_folder_where_names_repeat(tmp_path):
    write("coco", tmp_path, train="a", train_aug="a", dev="a", holdout="a")
    put_image(tmp_path / "b.jpg").rename(tmp_path / "train/a.jpg")
    for split in ("train_aug", "dev", "holdout"):
        assert read_dataset(tmp_path, split).path(0) == str(tmp_path / split / "a.jpg")


@pytest.mark.parametrize(
    "layout", ["voc-beside", "coco", "coco-beside", "yolo", "labelme", "createml", "jsonl"]
)
@pytest.mark.parametrize(("lost", "kept"), [("val", "train"), ("train", "val")])
def test_a_split_without_its_annotations_is_refused(tmp_path, layout, lost, kept):
    write(layout, tmp_path, train="ab", val="cd")
    for file in annotation_files(tmp_path):
        if lost in str(file.relative_to(tmp_path)):
            file.unlink()
    for split in (lost, None):
        with raises("missing-split", lost):
            read_dataset(tmp_path, split)
    assert len(read_dataset(tmp_path, kept)) == 2


def test_splits_that_roboflow_never_exported_are_absent(tmp_path):
    for name in "abc":
        put_image(tmp_path / f"train/images/{name}.jpg")
        put(tmp_path / f"train/labels/{name}.txt", ROW)
    keys = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    put(tmp_path / "data.yaml", f"{keys}names: [cat]")
    assert read_dataset(tmp_path).splits == ["train", "trainval", "val"]
    assert not audit(tmp_path).problems


def test_a_yaml_whose_val_is_its_train_gets_an_automatic_split(tmp_path):
    write("yolo", tmp_path, train="abcd")
    put(tmp_path / "data.yaml", "train: images/train\nval: images/train\nnames: [cat]")
    train, val = names(tmp_path, "train"), names(tmp_path, "val")
    assert train and val and sorted(train + val) == list("abcd")


@pytest.mark.parametrize("pool", ["set/pool", "outside", "set/images/train"])
@pytest.mark.parametrize("has_yaml", [True, False])
def test_label_files_divide_a_folder_that_two_splits_link_to(tmp_path, pool, has_yaml):
    root = tmp_path / "set"
    write("yolo", root, train="ab", val="c")
    shutil.rmtree(root / "images")
    (root / "images").mkdir()
    for name in "abc":
        put_image(tmp_path / pool / f"{name}.jpg")
    for link in (root / "images/train", root / "images/val"):
        if not link.exists():
            link.symlink_to(tmp_path / pool)
    if not has_yaml:
        (root / "data.yaml").unlink()
    assert (names(root, "train"), names(root, "val")) == ("ab", "c")
    assert len(read_dataset(root, "val").target(0)["boxes"]) == 1
