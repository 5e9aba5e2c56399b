"""Exports with a flaw that tools often leave: it is corrected and counted, or refused."""

import json
import shutil

import pytest

from lit_collate import (
    DataWarning,
    DetectionCollate,
    FolderDataModule,
    audit,
    detection_collate,
    read_dataset,
)
from tests.io.codes import raises
from tests.support.files import WRITERS, contents, put, put_image, random_set, voc_xml

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")
RLE = {"iscrowd": 1, "segmentation": {"counts": [0, 1200], "size": [30, 40]}}


def counts(source):
    return [(problem.code, problem.count) for problem in audit(source).problems]


def put_coco(root, rows, name="x.json", image="a.jpg"):
    put_image(root / image)
    document = {
        "images": [{"id": 1, "file_name": image, "width": 40, "height": 30}],
        "categories": [
            {"id": 1, "name": "cat", "supercategory": 7},
            {"id": 2, "name": "dog", "supercategory": 7.0},
        ],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [i, 3, 8, 17], **row}
            for i, row in enumerate(rows)
        ],
    }
    put(root / name, json.dumps(document))


@pytest.mark.parametrize(
    ("rows", "flags", "counted"),
    [
        ([RLE, RLE, {"category_id": 2}], [0, 0, 0], [2]),
        ([RLE, RLE, {**RLE, "category_id": 2}], [0, 0, 0], [3]),
        ([RLE, RLE, {}], [1, 1, 0], [2]),
        ([{"iscrowd": 1}, {"iscrowd": 1}], [1, 1], [2]),
        ([{"ignore": 1}, {"ignore": 0}], [1, 0], [1, 1]),
        ([{**RLE, "ignore": True}] * 2, [1, 1], [2, 2]),
    ],
)
def test_which_annotations_are_crowds(tmp_path, rows, flags, counted):
    put_coco(tmp_path, rows)
    assert read_dataset(tmp_path).target(0)["iscrowd"].tolist() == flags
    assert counts(tmp_path) == [("crowd-region", count) for count in counted]


@pytest.mark.parametrize("collate", [DetectionCollate(32), detection_collate])
def test_a_plain_loop_does_not_train_on_crowds(tmp_path, collate):
    for split, count in (("train", 1), ("val", 2)):
        put_coco(tmp_path, [RLE, {}], f"{split}.json", f"{split}.jpg")
        _, (target,) = collate(list(read_dataset(tmp_path, split))).to_torchvision()
        assert len(target["boxes"]) == count


def test_a_list_of_images_beside_their_instances(tmp_path):
    put_coco(tmp_path, [{}], "instances_train.json")
    put_coco(tmp_path, [], "image_info_train.json")
    assert contents(read_dataset(tmp_path, "train")) == {1: [("cat", [0, 3, 8, 20])]}


def test_repeated_rows_and_list_entries_count_once(tmp_path):
    put_image(tmp_path / "images/a.jpg")
    put(tmp_path / "labels/a.txt", "0 .5 .5 .5 .5\n0 0.50 .5 .5 .5\n1 .5 .5 .5 .5")
    put(tmp_path / "train.txt", "images/a.jpg\n" * 3)
    dataset = read_dataset(tmp_path, "train")
    assert len(dataset) == 1 and dataset.target(0)["labels"].tolist() == [1, 2]
    assert counts(tmp_path) == [("duplicate-box", 1), ("repeated-entry", 1)]


def test_a_voc_list_that_repeats_is_counted(tmp_path):
    WRITERS["voc"](tmp_path, random_set(0))
    train = tmp_path / "ImageSets/Main/train.txt"
    put(train, train.read_text() * 2)
    assert len(read_dataset(tmp_path, "train")) == 5 and ("repeated-entry", 5) in counts(tmp_path)


@pytest.mark.parametrize("layout", ["yolo", "voc", "coco"])
def test_an_export_with_no_box_is_refused_for_training(tmp_path, layout):
    WRITERS[layout](tmp_path, [image._replace(objects=[]) for image in random_set(0)])
    for image in tmp_path.glob("images/*/*.jpg"):
        put(tmp_path / "labels" / image.parent.name / f"{image.stem}.txt", "")
    with raises("no-boxes", "5 images.*empty"):
        read_dataset(tmp_path, "train")
    assert len(read_dataset(tmp_path)) == 7 and counts(tmp_path) == [("no-boxes", 1)]


def test_an_unclear_size_shows_both_readings_and_is_counted_once(tmp_path):
    put_image(tmp_path / "a.jpg")
    put(tmp_path / "a.xml", voc_xml([("cat", (5, 7, 20, 24))], 80, 60))
    with raises("wrong-size", r'"scale" gives \[2.0, 3.0, 10.0, 12.0.*"keep" gives \[4.0, 6.0'):
        read_dataset(tmp_path)
    assert counts(tmp_path) == [("wrong-size", 1)]


def test_boxes_with_two_and_with_three_keypoints_are_no_polygons(tmp_path):
    put_image(tmp_path / "a.jpg")
    two = "0 .7 .7 .2 .2 .65 .65 .75 .75"
    put(tmp_path / "a.txt", f"{two}\n{two} .7 .75")
    with raises("two-readings", 'box_format="cxcywhn"'):
        read_dataset(tmp_path)
    put(tmp_path / "data.yaml", "names: [cat]\nkpt_shape: [3, 2]")
    assert contents(read_dataset(tmp_path)) == {"a": [("cat", [24, 18, 32, 24])] * 2}


def test_polygons_under_an_outdated_kpt_shape_are_refused(tmp_path):
    put_image(tmp_path / "a.jpg")
    put(tmp_path / "a.txt", "0 .1 .1 .9 .1 .9 .8 .2 .9")
    put(tmp_path / "data.yaml", "names: [cat]\nkpt_shape: [17, 3]")
    with raises("unreadable-annotation", "kpt_shape asks for 51"):
        read_dataset(tmp_path)


def test_box_format_is_obeyed_where_the_formats_own_does_not_fit(tmp_path):
    put_coco(tmp_path / "coco", [{"bbox": [20, 15, 36, 27]}])
    target = read_dataset(tmp_path / "coco", box_format="xyxy").target(0)
    assert target["boxes"].tolist() == [[20, 15, 36, 27]] and target["area"].tolist() == [192]
    put_image(tmp_path / "yolo/a.jpg")
    put(tmp_path / "yolo/a.txt", "0 .1 .2 .9 .8")
    dataset = read_dataset(tmp_path / "yolo", box_format="xyxyn")
    assert contents(dataset) == {"a": [("0", [4, 6, 36, 24])]}
    put_coco(tmp_path / "coco", [{}])
    with raises("invalid-argument", "COCO has xywh"):
        read_dataset(tmp_path / "coco", box_format="xyxy")


def test_a_category_with_no_name_is_named_by_its_id(tmp_path):
    put_coco(tmp_path, [{}])
    put(tmp_path / "x.json", (tmp_path / "x.json").read_text().replace('"cat"', '" "'))
    assert read_dataset(tmp_path).classes[1:] == ["1", "dog"]


def test_one_image_that_a_table_spells_in_several_ways(tmp_path):
    put_image(tmp_path / "in/a.jpg")
    names = ["in/a.jpg", "./in/a.jpg", "in\\a.jpg", tmp_path / "in/a.jpg"]
    rows = "".join(f"\n{name},cat,{x},1,20,20" for x, name in enumerate(names))
    put(tmp_path / "boxes.csv", f"file,class,xmin,ymin,xmax,ymax{rows}")
    assert contents(read_dataset(tmp_path)) == {"a": [("cat", [x, 1, 20, 20]) for x in range(4)]}


def test_images_to_predict_in_an_unsupported_format_are_named(tmp_path):
    put_image(tmp_path / "a.jpg")
    put(tmp_path / "b.heic", "ftypheic")
    with pytest.warns(DataWarning, match="images-skipped.*b.heic"):
        FolderDataModule(tmp_path, predict_path=tmp_path).build_dataset("predict")


def test_a_large_track_id_is_no_angle(tmp_path):
    put_image(tmp_path / "a.jpg")
    put(tmp_path / "a.txt", "0 .5 .5 .5 .2 1042")
    assert contents(read_dataset(tmp_path)) == {"a": [("0", [10, 12, 30, 18])]}


@pytest.mark.parametrize("layout", ["coco", "voc", "yolo"])
def test_boxes_of_a_missing_video_never_land_on_another(tmp_path, layout):
    if layout == "coco":
        put_coco(tmp_path, [{}], image="video1/0001.jpg")
        shutil.move(tmp_path / "video1", tmp_path / "video2")
    elif layout == "voc":
        put_image(tmp_path / "images/video2/0001.jpg")
        put(tmp_path / "annotations/video1/0001.xml", voc_xml([("cat", (3, 4, 10, 20))]))
    else:
        put_image(tmp_path / "images/video2/0001.jpg")
        put(tmp_path / "labels/video1/0001.txt", "0 .5 .5 .5 .5")
    with raises("[a-z-]+", "images="):
        read_dataset(tmp_path)


def test_a_csv_header_that_states_corners_refuses_another_format(tmp_path):
    put_image(tmp_path / "a.jpg")
    put(tmp_path / "boxes.csv", "file,class,xmin,ymin,xmax,ymax\na.jpg,cat,2,3,12,13")
    with raises("invalid-argument", "states xyxy"):
        read_dataset(tmp_path, box_format="xywh")
