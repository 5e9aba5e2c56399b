"""Which image an annotation means, which split it is in, and what does not belong to the set."""

import shutil
import warnings

import pytest

from lit_collate import DatasetError, FolderDataModule, audit, read_dataset
from tests.io.codes import raises, warns
from tests.support.files import (
    WRITERS,
    AnnotatedImage,
    annotation_files,
    contents,
    put,
    put_image,
    random_set,
    voc_xml,
)

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")
ROW = "0 .5 .5 .5 .5"
WITH_FOLDERS = ["voc", "yolo", "coco", "csv-tensorflow", "labelme", "cvat", "createml", "jsonl"]


def frames(folders, stems=("0001", "0002")):
    """Each folder's boxes have its name as their class; YOLO's writer knows only three."""
    return [
        AnnotatedImage(f"{folder}/{stem}", "train", 40, 30, [(name, [2, 3, 10 + row, 20])])
        for row, (folder, name) in enumerate(zip(folders, ["cat"] + ["dog"] * len(folders)))
        for stem in stems
    ]


def write(layout, root, images):
    WRITERS[layout](root, images)
    for path in root.glob("data.yaml"):
        put(path, path.read_text().replace("val: ../images/val\n", ""))


@pytest.mark.parametrize("layout", WITH_FOLDERS)
@pytest.mark.parametrize("folders", [("video1", "video2"), ("day", "night")])
@pytest.mark.parametrize("stems", [("0001", "0002"), ("0002",)])
def test_a_missing_frame_does_not_borrow_another_folders(tmp_path, layout, folders, stems):
    write(layout, tmp_path, frames(folders, stems))
    next(tmp_path.rglob(f"{folders[1]}/0002.jpg")).unlink()
    assert folders[1] in str(audit(tmp_path).problems)
    with warnings.catch_warnings(action="ignore"):
        dataset = read_dataset(tmp_path, on_bad_file="skip")
    found = {dataset.path(i): objects for i, objects in enumerate(contents(dataset).values())}
    assert len(found) == 2 * len(stems) - 1
    for path, objects in found.items():
        assert [name for name, _ in objects] == ["cat" if f"/{folders[0]}/" in path else "dog"]


@pytest.mark.parametrize("layout", WITH_FOLDERS)
def test_repeated_stems_split_and_count_as_distinct_images(tmp_path, layout):
    write(layout, tmp_path, frames([f"site{i}" for i in range(25)], ["image"]))
    train, val = (contents(read_dataset(tmp_path, split)) for split in ("train", "val"))
    assert len(train.keys() | val.keys()) == 25 and 2 <= len(val) <= 10
    assert sorted(box[2] for ((_, box),) in (train | val).values()) == list(range(10, 35))


@pytest.mark.parametrize("layout", WRITERS)
def test_a_fault_in_one_split_never_blocks_another(tmp_path, layout):
    cat, dog = ([(name, [1, 1, 9, 9])] for name in ("cat", "dog"))
    images = [
        AnnotatedImage("a", "train", 40, 30, cat),
        AnnotatedImage("in_val", "val", 40, 30, dog),
    ]
    WRITERS[layout](tmp_path, images)
    assert len(read_dataset(tmp_path, "train", classes=["cat"])) == 1
    with raises("other-class", "'dog'"):
        read_dataset(tmp_path, "val", classes=["cat"])
    for path in annotation_files(tmp_path):
        if "val" in str(path.relative_to(tmp_path)) and path.name != "val.txt":
            put(path, '{"<images": [')
    if layout != "cvat":  # there one file holds both
        with warnings.catch_warnings(action="ignore"):
            assert contents(read_dataset(tmp_path, "train")) == {"a": cat}
            with pytest.raises(DatasetError):
                read_dataset(tmp_path, "val")


@pytest.mark.parametrize("layout", ["voc", "voc-beside", "coco", "csv-tensorflow", "jsonl"])
def test_a_folder_with_only_a_test_split(tmp_path, layout):
    WRITERS[layout](tmp_path, [p._replace(split="test") for p in random_set(0)])
    dataset = read_dataset(tmp_path, "test")
    assert (len(dataset), dataset.splits) == (7, ["test"])
    assert len(FolderDataModule(tmp_path).get_dataset("test")) == 7
    with raises("missing-split", "splits="):
        read_dataset(tmp_path, "train")


@pytest.mark.parametrize("layout", ["voc", "yolo"])
def test_an_unlabelled_test_split_can_be_predicted_on(tmp_path, layout):
    WRITERS[layout](tmp_path, random_set(0))
    if layout == "voc":
        put_image(tmp_path / "JPEGImages/b.jpg")
        put(tmp_path / "ImageSets/Main/test.txt", "b")
    else:
        put_image(tmp_path / "images/test/b.jpg")
    data = FolderDataModule(tmp_path)
    batch = next(iter(data.predict_dataloader()))
    assert batch.ids == ["b"] and not batch.labelled.any() and data.get_dataset("test") is None
    assert len(read_dataset(tmp_path)) == 7


def test_images_beside_the_folder_of_the_annotations(tmp_path):
    put_image(tmp_path / "images/a.jpg")
    table = put(tmp_path / "data/labels.csv", "a.jpg,2,3,10,20,cat")
    for _ in range(2):
        for path in (table, table.parent):
            assert read_dataset(path).path(0) == str(tmp_path / "images/a.jpg")
        put_image(tmp_path / "data/chart.png")


def put_yolo(root, *names):
    for name in names:
        put_image(root / f"{name.format('images')}.jpg")
        put(root / f"{name.format('labels')}.txt", ROW)


@pytest.mark.parametrize("where", ["below", "beside", "absolute", "stale"])
def test_a_yamls_path(tmp_path, where):
    home = tmp_path / ("configs" if where in ("beside", "absolute") else "")
    put_yolo(tmp_path / "data", "{}/day1/a", "{}/day1/b", "{}/day2/c")
    path = {
        "below": "data",
        "beside": "../data",
        "absolute": tmp_path / "data",
        "stale": "/old/data",
    }
    file = put(
        home / "x.yaml", f"path: {path[where]}\ntrain: images/day1\nval: images/day2\nnames: [a]"
    )
    for source in (file, home):
        assert [list(contents(read_dataset(source, s))) for s in ("train", "val")] == [
            ["a", "b"],
            ["c"],
        ]


def test_a_yaml_that_names_another_copy_says_so(tmp_path):
    put_yolo(tmp_path, "v1/{}/train/a", "v2/{}/train/b")
    put(tmp_path / "v2/data.yaml", f"path: {tmp_path / 'v1'}\ntrain: images/train\nnames: [a]")
    with warns("left-out", "v2.*v1/images/train"):
        assert list(contents(read_dataset(tmp_path / "v2"))) == ["a"]


def test_a_split_that_cannot_be_resolved_is_an_error(tmp_path):
    put(tmp_path / "valid/labels/c.txt", ROW)
    put_yolo(tmp_path, "train/{}/a", "train/{}/b")
    put(tmp_path / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [a]")
    with warns("missing-image", "c.txt"):
        assert len(read_dataset(tmp_path, "train")) == 2
    for split in ("val", None):
        with raises("missing-split", "'../valid/images' for val"):
            read_dataset(tmp_path, split)


def test_one_image_under_two_suffixes(tmp_path):
    put_yolo(tmp_path, "train/{}/a", "val/{}/b")
    shutil.copy(tmp_path / "train/images/a.jpg", tmp_path / "train/images/a.jfif")
    assert [len(objects) for objects in contents(read_dataset(tmp_path)).values()] == [1, 1]
    put_image(tmp_path / "train/images/a.jfif", 50, format="JPEG")
    assert len(read_dataset(tmp_path, "val")) == 1
    with raises("unreadable-annotation", "a.jfif"):
        read_dataset(tmp_path, "train")


@pytest.mark.parametrize("stray", ["runs", "latest", "icon.xml", "coco8", "labels_old"])
def test_what_does_not_belong_is_left_out_and_mentioned(tmp_path, stray):
    put_yolo(tmp_path / "v3", "{}/train/a", "{}/val/b")
    put_image(tmp_path / "v3/images/train/c.jpg")
    if stray == "runs":
        put(tmp_path / "runs/detect/predict/labels/c.txt", ROW)
    elif stray == "labels_old":
        put(tmp_path / "v3/labels_old/train/c.txt", ROW)
    elif stray == "latest":
        (tmp_path / "latest").symlink_to("v3")
    elif stray == "icon.xml":
        put_image(tmp_path / "icon.png")
        put(tmp_path / "icon.xml", "<vector><path/></vector>")
    else:
        put(tmp_path / "data.yaml", "train: v3/images/train\nval: v3/images/val\nnames: [a]")
        put_yolo(tmp_path / "coco8", "{}/train/z")
    assert stray in str(audit(tmp_path))
    with warnings.catch_warnings(action="error" if stray in ("runs", "latest") else "ignore"):
        found = contents(read_dataset(tmp_path))
    assert {key: len(objects) for key, objects in found.items()} == {"a": 1, "b": 1, "c": 0}


def test_folders_that_link_to_each_other_are_walked_once(tmp_path):
    for i in range(12):
        put_image(tmp_path / f"{i}/{i}.jpg")
        put(tmp_path / f"{i}/{i}.xml", voc_xml([]))
        for other in range(12):
            (tmp_path / f"{i}/to{other}").symlink_to(tmp_path / str(other))
    assert len(read_dataset(tmp_path)) == 12


def test_a_link_still_names_a_split(tmp_path):
    WRITERS["voc-beside"](tmp_path, random_set(0))
    (tmp_path / "test").symlink_to("val")
    assert contents(read_dataset(tmp_path, "test")) == contents(read_dataset(tmp_path, "val"))


def test_a_link_that_gives_a_folder_its_role_keeps_its_name(tmp_path):
    for split, folder, row in (("train", "day", ROW), ("val", "night", f"{ROW}\n{ROW[:-1]}4")):
        put_image(tmp_path / f"pool/{folder}/1.jpg", 40 + len(row))
        put(tmp_path / f"labels/{split}/1.txt", row)
        (tmp_path / "images").mkdir(exist_ok=True)
        (tmp_path / f"images/{split}").symlink_to(f"../pool/{folder}")
    assert [len(read_dataset(tmp_path, s).target(0)["boxes"]) for s in ("train", "val")] == [1, 2]


def test_a_folder_that_was_renamed_whole_must_be_named(tmp_path):
    write("coco", tmp_path, frames(["batch1"]))
    (folder := next(tmp_path.rglob("batch1"))).rename(folder.with_name("batch2"))
    with raises("missing-image", "batch1.*batch2.*images="):
        read_dataset(tmp_path)
    assert len(read_dataset(tmp_path, images=folder.with_name("batch2"))) == 2
