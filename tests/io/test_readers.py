"""What is particular to each format."""

import json
import shutil
import warnings

import pytest

from lit_collate import FolderDataModule, audit, read_dataset
from tests.io.codes import raises, warns
from tests.support.files import WRITERS, contents, put, put_image, random_set, voc_xml

CAT = [("cat", [2, 3, 10, 20])]
XML = voc_xml([("cat", (3, 4, 10, 20))])


@pytest.fixture
def root(tmp_path):
    put_image(tmp_path / "a.jpg")
    return tmp_path


def read(root, name, content, **options):
    put(root / name, content)
    return contents(read_dataset(root, **options))


@pytest.mark.parametrize(
    "xml",
    [
        XML.replace(
            "<bndbox>", "<part><name>ear</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>"
        ),
        XML.replace(">3<", "> 3.0 <").replace(">cat<", "> cat\n<"),
        XML.replace("a.jpg", "C:\\old\\renamed.jpg"),
        XML.replace("<width>40</width>", ""),
        XML.replace("xmin", "XMin").replace("<annotation>", '<annotation xmlns="urn:x">'),
        ('<?xml version="1.0" encoding="gbk"?>' + XML.replace("a.jpg", "图.jpg")).encode("gbk"),
    ],
)
def test_voc_variations(root, xml):
    assert read(root, "a.xml", xml) == {"a": CAT}


def test_voc_origin(root):
    xml = voc_xml([("cat", (0, 1, 10, 1))])
    assert read(root, "a.xml", xml) == {"a": [("cat", [0, 0, 10, 1])]}
    assert read(root, "a.xml", XML, origin=0) == {"a": [("cat", [3, 4, 10, 20])]}


def test_boxes_are_clipped_and_ordered_quietly_and_a_lost_one_is_told(root):
    boxes = [("cat", box) for box in ((3, 4, 10, 20), (31, 21, 50, 50), (10, 4, 3, 20))]
    with warnings.catch_warnings(action="error"):
        found = read(root, "a.xml", voc_xml(boxes, 0, 0))
    assert found == {"a": [*CAT, ("cat", [30, 20, 40, 30]), *CAT]}
    with warns("box-outside", r"a\.xml"):
        assert read(root, "a.xml", voc_xml([*boxes, ("cat", (91, 91, 99, 99))])) == found


def test_corners_in_a_coco_file_are_refused_unless_confirmed(root):
    boxes = [{"category_id": 1, "bbox": [20, i, 35, 20 + i]} for i in range(3)]
    with raises("unreadable-annotation", "3 boxes.*corner"):
        read(root, "x.json", coco(boxes, [{"id": 1, "name": "cat"}]))
    assert len(read_dataset(root, box_format="xywh").target(0)["boxes"]) == 3


def test_the_boxes_show_which_size_they_refer_to(root):
    small, large = (voc_xml([("cat", box)], 80, 60) for box in ((5, 7, 20, 24), (5, 7, 20, 40)))
    with raises("wrong-size", "80x60.*40x30.*on_wrong_size="):
        read(root, "a.xml", small)
    for choice, box in (("scale", [2, 3, 10, 12]), ("keep", [4, 6, 20, 24])):
        data = FolderDataModule(root, on_wrong_size=choice, val_share=0)
        assert contents(data.get_dataset("train")) == {"a": [("cat", box)]}
    put_image(root / "b.jpg")
    assert read(root, "b.xml", large) == {"a": [("cat", [2, 3, 10, 12])], "b": CAT}
    for other_shape in ((30, 40), (40, 60)):
        with raises("wrong-size", "cropped"):
            read(root, "b.xml", voc_xml([("cat", (5, 7, 20, 40))], *other_shape))


def test_a_copy_of_a_validation_image_is_left_out_of_training(tmp_path):
    for name in ("train/a", "train/b", "val/a"):
        put(put_image(tmp_path / f"{name}.jpg").with_suffix(".xml"), XML)
    shutil.copy(tmp_path / "train/a.jpg", tmp_path / "val")
    train, val = (read_dataset(tmp_path, split) for split in ("train", "val"))
    assert [train.path(i) for i in range(len(train))] == [str(tmp_path / "train/b.jpg")]
    assert val.path(0) == str(tmp_path / "val/a.jpg")


def test_a_declared_background_keeps_its_label_and_is_in_the_audit(root):
    put(root / "labelmap.txt", "background:0,0,0::\n_background_:0,0,0::\ncat:9,9,9::")
    put(root / "a.xml", XML)
    report = audit(root)
    assert report.class_counts == {"_background_": 0, "cat": 1}
    assert [problem.code for problem in report.problems] == ["background-class"]


def test_voc_per_class_lists_with_a_class_called_train(tmp_path):
    WRITERS["voc"](tmp_path, images := random_set(0))
    for path in list(tmp_path.glob("ImageSets/Main/*")):
        rows = "".join(f"{name}.jpg -1\n" for name in path.read_text().splitlines())
        put(path.with_name(f"train_{path.name}"), rows)
        path.unlink()
    assert list(contents(read_dataset(tmp_path, "val"))) == [
        p.name for p in images if p.split == "val"
    ]


def test_equal_stems_are_paired_within_their_folders(tmp_path):
    for folder, width in (("one", 40), ("two", 50)):
        put_image(tmp_path / f"images/{folder}/a.jpg", width)
        put(tmp_path / f"annotations/{folder}/a.xml", voc_xml([(folder, (1, 1, width, 9))], width))
    found = {
        (image.shape[2], target["boxes"][0, 2].item()) for image, target in read_dataset(tmp_path)
    }
    assert found == {(40, 40), (50, 50)}


def test_a_fault_stops_only_the_split_that_has_it(tmp_path):
    WRITERS["voc"](tmp_path, random_set(0))
    (tmp_path / "JPEGImages/img 1.v1.jpg").unlink()
    assert len(read_dataset(tmp_path, "train")) == 5
    with raises("missing-image", r"img 1\.v1\.xml.*on_bad_file"):
        read_dataset(tmp_path, "val")


def coco(annotations, categories, image_id="007"):
    images = [{"id": image_id, "file_name": "a.jpg", "width": 40, "height": 30}]
    rows = [{"image_id": image_id, "bbox": [2, 3, 8, 17], **row} for row in annotations]
    return json.dumps({"images": images, "annotations": rows, "categories": categories})


def test_coco_ids_flags_and_declared_classes(root):
    categories = [
        {"id": 7, "name": "cat", "supercategory": "pets"},
        {"id": 0, "name": "pets", "supercategory": "none"},
        {"id": 1, "name": "dog", "supercategory": "pets"},
    ]
    put(
        root / "x.json",
        coco([{"category_id": "7", "iscrowd": True, "area": "50"}, {"category_id": 7}], categories),
    )
    dataset = read_dataset(root)
    assert (dataset.classes, dataset.category_ids) == (
        ["__background__", "dog", "cat"],
        [None, 1, 7],
    )
    target = dataset.target(0)
    assert target["image_id"] == "007" and target["labels"].tolist() == [2, 2]
    assert target["iscrowd"].tolist() == [True, False] and target["area"].tolist() == [50, 136]


def test_coco_category_0_is_a_class_when_it_is_used(root):
    assert read(root, "x.json", coco([{"category_id": 0}], [{"id": 0, "name": "cat"}], 5)) == {
        5: CAT
    }


def test_a_coco_size_that_a_box_does_not_fit_is_looked_up(root):
    document = coco([{"category_id": 1}], [{"id": 1, "name": "cat"}]).replace(
        '"height": 30', '"height": 9'
    )
    assert read(root, "x.json", document) == {"007": CAT}


def test_a_coco_file_without_annotations_is_not_background(root):
    put(root / "test.json", '{"images": [{"id": 1, "file_name": "a.jpg"}], "categories": []}')
    with warns("missing-annotation", "test.json"):
        found = read(root, "x.json", coco([{"category_id": 1}], [{"id": 1, "name": "cat"}]))
    assert found == {"007": CAT}


def test_names_that_differ_in_case_stay_apart_in_one_split(root):
    names = ["red car", " red\u00a0 car", "Red car"]
    put(root / "a.xml", voc_xml([(name, (3, 4, 10, 20)) for name in names]))
    assert read_dataset(root).classes[1:] == ["Red car", "red car"]


def test_two_files_that_disagree_are_an_ambiguity(root):
    categories = [{"id": 1, "name": "cat"}]
    put(root / "old.json", coco([], categories))
    with raises("unreadable-annotation", "new.json.*old.json"):
        read(root, "new.json", coco([{"category_id": 1}], categories))
    assert contents(read_dataset(root / "new.json")) == {"007": CAT}


@pytest.mark.parametrize(
    "row",
    [
        "0 .25 .5 .25 .2",
        "0.0\t0,25 0,5 0,25 0,2",
        "0, .25, .5, .25, .2",
        "0 .25 .5 .25 .2 .98",
        "0 .125 .4 .375 .5 .2 .6",
    ],
)
def test_yolo_rows(root, row):
    put(root / "data.yaml", "names: {0: no, 1: '007'}")
    assert read(root, "a.txt", row) == {"a": [("no", [5, 12, 15, 18])]}


@pytest.mark.parametrize(
    "table",
    [
        "Exported boxes\n\nYMax;X_Max;Label;Image;ymin;xmin\n20;10,0;cat;a.jpg;3,0;2\n;;;;;\n",
        "sep=\t\nfilename\tclass\tx\ty\twidth\theight\nA.JPG\tcat\t2\t3\t8\t17\n",
        '"file", "species", "x_center", "y_center", "w", "h"\n"a.jpg", "cat", "6", "11.5", "8", '
        '"17"',
    ],
)
def test_csv_variations(root, table):
    assert list(read(root, "boxes.csv", table).values()) == [CAT]


HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.xml", XML[:-30], r"a\.xml.*line"),
        ("a.xml", XML.replace(">3<", ">three<"), "'three' as its <xmin>"),
        ("a.xml", voc_xml([("cat", (20, 20, 5, 5))] * 12), "12 boxes.*inverted"),
        ("x.json", coco([{"category_id": 2}], [{"id": 1, "name": "cat"}]), "category_id 2"),
        (
            "x.json",
            coco([{"category_id": 1, "bbox": [1]}], [{"id": 1, "name": "cat"}]),
            r"annotations\[0\]",
        ),
        ("a.txt", "0 .5 .5 .1 .1\n\n1 .5 .5 .1 .1", r"a\.txt, line 3.*class 1"),
        ("a.txt", "0 20 15 4 4", "0..1"),
        ("b.csv", HEADER + "a.jpg,cat,1,2,,9", r"b\.csv, line 2"),
        ("b.csv", HEADER + 'a.jpg,cat,"1,002",2,5,9', "thousands"),
        ("b.csv", HEADER + "a.jpg,cat,1,5,2,5,9,5", "over 6 cells"),
        ("b.csv", "My boxes\na.jpg,1,,5,9,cat\na.jpg,1,2,5,9,cat", r"b\.csv, line 2"),
    ],
)
def test_damage_is_named(root, name, content, words):
    put(root / "classes.txt", "cat")
    with raises("unreadable-annotation", words):
        read(root, name, content)


def test_a_row_whose_image_is_missing_is_named(root):
    with raises("missing-image", "line 3.*'Total'"):
        read(root, "b.csv", HEADER + "a.jpg,cat,1,2,5,9\nTotal,,1,2,5,9")


def test_a_folder_without_annotations_names_the_formats(root):
    with raises("unreadable-dataset", "1 image.*VOC.*COCO.*YOLO.*CSV"):
        read_dataset(root)


@pytest.mark.parametrize(
    "option",
    [
        {"format": "x"},
        {"val_share": 1},
        {"classes": "cat"},
        {"classes": {"a": "b"}},
        {"rename": ["a"]},
        {"encoding": "hex"},
    ],
)
def test_bad_options_are_refused(root, option):
    with pytest.raises(ValueError, match=rf"\[invalid-argument\] {next(iter(option))}="):
        read_dataset(root, **option)


def test_a_lone_file_called_test_is_the_whole_dataset(root):
    put_image(root / "b.jpg")
    put(root / "test.csv", HEADER + "a.jpg,cat,2,3,10,20\nb.jpg,cat,2,3,10,20")
    assert read_dataset(root).splits == ["train", "trainval", "val"]
    with raises("missing-split", "split=None"):
        read_dataset(root, "test")
    put(root / "train.csv", HEADER)
    assert read_dataset(root / "test.csv", "test").splits == ["test"]


def test_no_training_image_is_in_another_split(tmp_path):
    WRITERS["voc"](tmp_path, random_set(0))
    train, val = (tmp_path / f"ImageSets/Main/{name}.txt" for name in ("train", "val"))
    for both in (train.read_text() + val.read_text(),) * 2:
        put(train, both)
        one, other = (set(contents(read_dataset(tmp_path, name))) for name in ("train", "val"))
        assert len(one) + len(other) == len(one | other) == 7
        put(val, both)


def test_two_formats_in_one_folder_must_agree(root, caplog):
    put(root / "b.csv", HEADER + "a.jpg,cat,3,4,10,20")
    assert read(root, "a.xml", XML) == {"a": CAT} and not caplog.messages
    for row in ("a.jpg,cat,12,3,30,20", "a.jpg,dog,2,3,10,20"):
        with raises("two-readings", 'format="voc".*format="csv"'):
            read(root, "b.csv", HEADER + row)
    assert read_dataset(root, format="csv").classes[1:] == ["dog"]


def test_an_automatic_validation_split_is_stable_when_files_are_added(tmp_path):
    def val_ids(count):
        for i in range(count):
            put_image(tmp_path / f"{i}.jpg")
            put(tmp_path / f"{i}.xml", XML)
        train, val = (set(contents(read_dataset(tmp_path, split))) for split in ("train", "val"))
        assert len(train | val) == count and not train & val
        return val

    before, after = val_ids(30), val_ids(60)
    assert before == {key for key in after if int(key) < 30} and 5 <= len(after) <= 20
    with raises("missing-split", "'test'"):
        read_dataset(tmp_path, "test")


def test_a_validation_split_made_from_identical_lists_is_announced(tmp_path, caplog):
    names = [f"n{i}" for i in range(20)]
    for name in names:
        put_image(tmp_path / f"JPEGImages/{name}.jpg")
        put(tmp_path / f"Annotations/{name}.xml", XML)
    for split in ("train", "trainval"):
        put(tmp_path / f"ImageSets/Main/{split}.txt", "\n".join(names))
    with caplog.at_level("INFO"):
        assert len(read_dataset(tmp_path, "train")) < 20
    assert "has no validation split" in caplog.text


def test_a_missing_split_lists_only_those_on_offer(tmp_path):
    for name in "abc":
        put_image(tmp_path / f"{name}.jpg")
    put(tmp_path / "test.csv", "".join(f"{name}.jpg,1,1,9,9,cat\n" for name in "abc"))
    with raises("missing-split", " train, trainval, val;"):
        read_dataset(tmp_path, "other")
