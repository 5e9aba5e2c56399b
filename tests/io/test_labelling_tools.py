"""What labelling tools save: shapes that are no boxes, and formats that are refused by name."""

import json

import numpy as np
import pytest

from lit_collate import read_dataset
from tests.io.codes import raises, warns
from tests.support.files import contents, put, put_image


@pytest.fixture
def root(tmp_path):
    put_image(tmp_path / "images/a.png", 200, 100)
    return tmp_path


def test_labelme_shapes(root):
    shapes = [
        {"shape_type": "polygon", "points": [[10, 20], [30, 5], [25, 40]]},
        {"shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"shape_type": "point", "points": [[5, 5]]},
        {"points": [[100, 10], [110, 10], [110, 20]], "group_id": 1},
        {"points": [[150, 50], [160, 50], [160, 60]], "group_id": 1},
    ]
    document = {
        "shapes": [{"label": "cat", **one} for one in shapes],
        "imagePath": "..\\images\\a.png",
    }
    file = put(root / "mine/a.json", json.dumps(document))
    for path in (root, file.parent, file):
        with warns("unread-shape", "point 'cat'"):
            boxes = [box for _, box in contents(read_dataset(path))["a"]]
        assert boxes == [[10, 5, 30, 40], [45, 45, 55, 55], [100, 10, 160, 60]]


def test_cvat_shapes(root):
    labels = "<label><name>dog</name></label><label><name>day</name><type>tag</type></label>"
    shapes = (
        '<box label="cat" xtl="50" ytl="25" xbr="150" ybr="75" rotation="90"/>'
        '<polygon label="cat" points="10,20;30.5,5;25,40"/>'
        '<ellipse label="cat" cx="50" cy="50" rx="20" ry="10" rotation="90"/>'
        '<mask label="cat" rle="0, 4" left="3" top="4" width="2" height="2"/>'
        '<polyline label="cat" points="1,1;9,9"/><tag label="day"/>'
    )
    meta = f"<meta><task><labels>{labels}</labels></task></meta>"
    put(root / "x.xml", f'<annotations>{meta}<image name="a.png">{shapes}</image></annotations>')
    with warns("unread-shape", "1, e.g. .*polyline"):
        dataset = read_dataset(root)
    assert dataset.classes[1:] == ["cat", "dog"]
    expected = [[75, 0, 125, 100], [10, 5, 30.5, 40], [40, 30, 60, 70], [3, 4, 5, 6]]
    assert dataset.target(0)["boxes"].tolist() == expected


def test_cvat_tasks_that_share_a_name_are_not_folded(root):
    images = "".join(f'<image name="a.png" task_id="{task}"/>' for task in (1, 2))
    put(root / "x.xml", f"<annotations>{images}</annotations>")
    with raises("unreadable-annotation", "tasks 1 and 2"):
        read_dataset(root)


@pytest.mark.parametrize("in_columns", [False, True])
def test_jsonl_keeps_iscrowd(root, in_columns):
    objects = [{"bbox": [50, 25, side, 20], "category": 0, "iscrowd": side % 2} for side in (8, 9)]
    if in_columns:
        objects = {key: [one[key] for one in objects] for key in objects[0]}
    put(root / "images/metadata.jsonl", json.dumps({"file_name": "a.png", "objects": objects}))
    assert read_dataset(root).target(0)["iscrowd"].tolist() == [False, True]


def test_jsonl_classes_that_are_numbers_keep_their_gaps(root):
    objects = [{"bbox": [50, 25, 20, 20], "category": 2}]
    put(root / "images/metadata.jsonl", json.dumps({"file_name": "a.png", "objects": objects}))
    assert read_dataset(root).classes[1:] == ["0", "1", "2"]
    assert contents(read_dataset(root, classes=list("abc"))) == {"a": [("c", [50, 25, 70, 45])]}


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("KITTI tracking", "label_02/0000.txt", "0 1 Car 0 0 -1 50 25 150 75 1 1 1 1 1 1 1"),
        ("ICDAR", "gt/a.txt", "50,25,150,25,150,75,50,75,Exit"),
        ("MOT", "gt/gt.txt", "1,1,912,484,97,109,0,7,1\n"),
        ("Keras YOLO", "images/_annotations.txt", "a.png 50,25,150,75,0"),
        ("TFRecord", "train.tfrecord", "\x08"),
    ],
)
def test_other_formats_are_refused_by_name(root, name, file, content):
    put(root / file, content)
    with raises("unreadable-dataset", f"format {name}.*Pascal VOC, COCO, YOLO, CSV, LabelMe"):
        read_dataset(root)


def test_cvat_for_video_is_refused(root):
    put(root / "x.xml", '<annotations><track id="0" label="cat"/></annotations>')
    with raises("unreadable-annotation", "CVAT for video"):
        read_dataset(root)


def test_a_converted_set_may_keep_its_first_annotations(root):
    put(root / "annotations/a.txt", "50,25,100,50,1,4,0,0")
    put(root / "labels/a.txt", "0 .5 .5 .5 .5")
    assert contents(read_dataset(root)) == {"a": [("0", [50, 25, 150, 75])]}


@pytest.mark.filterwarnings("ignore::lit_collate.DataWarning")
def test_four_exports_of_one_dataset_agree(real):
    def by_file(dataset):
        return {
            dataset.path(i): sorted(
                objects, key=lambda one: (one[0], np.round(one[1])[[0, 1]].tolist())
            )
            for i, objects in enumerate(contents(dataset).values())
        }

    names = ("coco", "cvat", "labelme", "openimages")
    datasets = [read_dataset(real / "four_formats" / name) for name in names]
    first = by_file(datasets[0])
    for dataset in datasets:
        found = by_file(dataset)
        assert len(dataset.classes) == 21 and sum(map(len, found.values())) == 273
        for path, objects in first.items():
            assert [name for name, _ in found[path]] == [name for name, _ in objects]
            np.testing.assert_allclose(
                *([box for _, box in o] for o in (found[path], objects)), atol=1
            )


@pytest.mark.parametrize(
    ("name", "listed", "empty"),
    [
        ("metadata.jsonl", '{"file_name": "a.png", "objects": {"bbox": [], "label": []}}', "\n"),
        ("boxes.createml.json", '[{"image": "a.png", "annotations": []}]', "[]"),
    ],
)
def test_a_table_that_lists_no_images_is_no_absent_split(tmp_path, name, listed, empty):
    for split, content in (("train", listed), ("val", empty)):
        put_image(tmp_path / split / "a.png", 200, 100)
        put(tmp_path / split / name, content)
    with raises("unreadable-annotation", f"val/{name}"):
        read_dataset(tmp_path, "val")
