"""Files that can be read in several ways: nothing is given a meaning in silence."""

import json
import warnings

import pytest

from lit_collate import DatasetError, FolderDataModule, read_dataset
from tests.io.codes import raises
from tests.support.files import WRITERS, contents, put, put_image, random_set, voc_xml

BOX = [50, 25, 150, 75]
pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        put(tmp_path / name, content)
        (objects,) = contents(read_dataset(tmp_path, **options)).values()
        return objects

    put_image(tmp_path / "a.png", 200, 100)
    return read


@pytest.mark.parametrize(
    ("table", "name"),
    [
        ("filename;class;xmin;ymin;xmax;ymax\na.png;cat;0,250;0,250;0,750;0,750", "cat"),
        ("image_name,width,height,label,x0,y0,x1,y1\na.png,200,100,cat,50,25,150,75", "cat"),
        (
            "filename,width,height,xmin,ymin,xmax,ymax,class\na.png,100.0,50.0,50,25,150,75,cat",
            "cat",
        ),
        (
            'image_id,width,height,bbox,source\na,200,100,"[50.0, 25.0, 100.0, 50.0]",usask',
            "object",
        ),
        ("image;class;xyxy\na.png;cat;50,0 25 150 75", "cat"),
        ("image,labels,boxes\na.png,['cat'],\"[[50, 25, 150, 75]]\"", "cat"),
        ("image,annotations\na.png,\"[{'width': 100, 'height': 50, 'x': 50, 'y': 25}]\"", "object"),
        ("filename,xmin,ymin,xmax,ymax,score\na.png,50,25,150,75,1", "object"),
        ("filename,xmin,ymin,xmax,ymax,quality\na.png,50,25,150,75,0.91", "object"),
        ("file,class,x1,y1,x2,y2,x3,y3,x4,y4\na.png,cat,100,25,150,50,100,75,50,50", "cat"),
        ("file,xmin,ymin,xmax,ymax,class_index\na.png,50,25,150,75,3", "3"),
        ("file,width,height,class,cx,cy,box_w,box_h\na.png,200,100,cat,100,50,100,50", "cat"),
        ("file,class,x (center),y (center),w,h\na.png,cat,100,50,100,50", "cat"),
        ('file,class,"bbox (x1,y1,x2,y2)"\na.png,cat,50 25 150 75', "cat"),
        ('file,class,box\na.png,cat,"[(50, 25), (150, 75)]"', "cat"),
        ("image_id,name,class_id,x1,y1,x2,y2\n7,a.png,3,50,25,150,75", "3"),
        ("a.png,cat,50,25,150,75", "cat"),
        ("a.png,50,25,150,75,3", "3"),
    ],
)
def test_tables_that_tell_what_they_mean(read, table, name):
    assert read("boxes.csv", table) == [(name, BOX)]


def jsonl(box):
    return json.dumps({"file_name": "a.png", "objects": {"bbox": [box], "category": [0]}})


@pytest.mark.parametrize(
    ("name", "content", "box"),
    [
        ("b.csv", "file,class,x,y,w,h\na.png,0,150,50,80,20", [110, 40, 190, 60]),
        ("b.csv", "file,class,x,y,w,h\na.png,0,.9,.5,.2,.2", [160, 40, 200, 60]),
        ("b.csv", "file,class,x,y,w,h\na.png,0,.05,.5,.2,.2", [10, 50, 50, 70]),
        ("b.csv", "file,class,bbox\na.png,0,100 20 150 60", [100, 20, 150, 60]),
        ("b.csv", "a.png,0,10,20,150,75\na.png,,,,,", [10, 20, 150, 75]),
        (
            "b.csv",
            "file,class,x1,y1,x2,y2,angle\na.png,0,50,25,150,75,0\na.png,-1,-1,-1,-1,-1,",
            BOX,
        ),
        ("metadata.jsonl", jsonl([100, 20, 150, 60]), [100, 20, 150, 60]),
        ("metadata.jsonl", jsonl([50, 25, 100, 50]), BOX),
        ("a.txt", "0 .7 .7 .2 .2 .6 .6 .8 .6 .8 .8 .6 .8", [120, 60, 160, 80]),
        ("a.txt", "0 .7 .7 .2 .2 .65 .65 2 .75 .75 2", [120, 60, 160, 80]),
        ("a.txt", "0 .7 .7 .2 .2 .65 .65 1 .75 .75 1", [120, 60, 160, 80]),
        ("metadata.jsonl", jsonl([50, 25, 160, 50]), [50, 25, 200, 75]),
        ("b.csv", "file,class,x1,y1,x2,y2,rotation_y,angle\na.png,0,50,25,150,75,1.5,side", BOX),
        ("a.txt", "0 .5 .5 .5 .5 .98", BOX),
        ("a.txt", "0 .5 .5 .5 .5 2", BOX),
        ("a.txt", "0 .5 .5 .5 .5 .98 7", BOX),
        ("a.txt", "0 .5 .25 .75 .5 .5 .75 .25 .5", BOX),
        ("a.txt", "0 0 0 .5 0 1 0 1 .5 1 1 .5 1 0 1 0 0", [0, 0, 200, 100]),
        ("a.xml", voc_xml([("0", (0, 25, 150, 75))], 200, 100), [0, 25, 150, 75]),
    ],
)
def test_the_reading_that_fits_is_used_quietly(read, name, content, box):
    assert read(name, content) == [("0", box)]


@pytest.mark.parametrize(
    ("name", "content", "box"),
    [
        ("b.csv", "file,class,x,y,w,h\na.png,0,.5,.5,.2,.2", [80, 40, 120, 60]),
        ("a.txt", "0 .5 .5 .5 .5 .4 .4 .6 .4 .5 .6", BOX),
        ("a.txt", "0 .5 .5 .5 .5 45", BOX),
    ],
)
def test_two_readings_that_fit_are_refused_and_an_option_decides(read, name, content, box):
    with raises("two-readings", 'box_format="cxcywhn"'):
        read(name, content)
    assert read(name, content, box_format="cxcywhn") == [("0", box)]


def test_one_box_that_the_border_cuts_off_does_not_decide(read):
    table = "file,class,x,y,w,h\na.png,0,50,25,100,50\na.png,0,150,50,80,20"
    assert read("b.csv", table) == [("0", BOX), ("0", [150, 50, 200, 70])]


@pytest.mark.parametrize("values", [(5, 45, 90), (3, 3), (0, 2)])
def test_whole_angles_are_no_track_ids(read, values):
    with raises("two-readings", "angle"):
        read("a.txt", "\n".join(f"{i} .5 .5 .5 .5 {value}" for i, value in enumerate(values)))


def test_corners_in_a_yolo_file_are_refused(read):
    with raises("unreadable-annotation", "two corners"):
        read("a.txt", "0 .1 .1 .6 .5\n0 .2 .1 .9 .7\n0 .1 .3 .5 .9")


def test_the_whole_set_decides(read, tmp_path):
    either = "0 .5 .5 .5 .5 .4 .4 .6 .4 .5 .6"
    assert ("0", BOX) in read("a.txt", f"{either}\n1 .7 .7 .2 .2 .6 .6 .8 .6 .8 .8")
    assert ("0", [80, 40, 120, 60]) in read("a.txt", f"{either}\n1 .9 .9 .9 .5 .5 .5")
    put_image(tmp_path / "b.png", 200, 100)
    put(tmp_path / "train.csv", "file,class,bbox\na.png,0,100 20 150 60")
    put(tmp_path / "val.csv", "file,class,bbox\nb.png,0,10 20 50 60")
    assert contents(read_dataset(tmp_path, "val", "csv")) == {"b": [("0", [10, 20, 50, 60])]}


def test_a_class_that_may_stand_second_or_last_is_refused(read):
    with raises("two-readings", "b.csv.*filename,class,xmin"):
        read("b.csv", "a.png,3,10,20,50,75")


def test_a_spare_column_is_the_class_only_if_that_is_confirmed(read):
    table = "file,xmin,ymin,xmax,ymax,animal,camera\na.png,50,25,150,75,cat,north"
    with raises("two-readings", "'animal'.*'camera'.*classes="):
        read("b.csv", table)
    assert read("b.csv", table, classes=["cat"]) == [("cat", BOX)]
    assert read("b.csv", table, classes=["object"]) == [("object", BOX)]


def test_a_rotated_box_is_never_read_lying_flat(read, tmp_path):
    box = "<cx>100</cx><cy>50</cy><w>100</w><h>50</h><angle>1.57079633</angle>"
    xml = f"<annotation><object><name>cat</name><robndbox>{box}</robndbox></object></annotation>"
    assert read("a.xml", xml) == [("cat", [75, 0, 125, 100])]
    with raises("unreadable-annotation", "angle 30"):
        read("b.csv", "file,class,cx,cy,w,h,angle\na.png,cat,100,50,100,50,30", format="csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("b.csv", "file,class,xmin,ymin,xmax,ymax\na.png,cat,50,25,150,75"),
        ("a.xml", voc_xml([("cat", (51, 26, 150, 75))], 200, 100)),
        ("a.txt", "0 .5 .5 .5 .5"),
    ],
)
def test_an_option_that_contradicts_the_file_is_refused(read, name, content):
    with raises("invalid-argument", "box_format='xywh'"):
        read(name, content, box_format="xywh")


def test_both_frameworks_pass_the_options_on(tmp_path):
    from fastai_ext import DetectionDataLoaders

    for i in range(20):
        put_image(tmp_path / f"elsewhere/{i}.png", 200, 100)
    rows = "".join(f"{i}.png,cat,.5,.5,.5,.5\n" for i in range(20))
    path = put(tmp_path / "tables/b.csv", f"file,class,x,y,w,h\n{rows}")
    options = {"images": tmp_path / "elsewhere", "box_format": "cxcywhn", "val_share": 0.6}
    val = FolderDataModule(path, **options).get_dataset("val")
    dls = DetectionDataLoaders.from_path(path, bs=2, **options)
    assert val.target(0)["boxes"].tolist() == [BOX] and len(dls.valid_ds) == len(val) > 7
    assert read_dataset(path, **options | {"val_share": 0}).splits == ["train", "trainval"]
    with raises("missing-image", "images="):
        read_dataset(path, box_format="cxcywhn")


def coco(annotation, categories=("cat",)):
    return json.dumps(
        {
            "images": [{"id": 0, "file_name": "a.png", "width": 200, "height": 100}],
            "categories": [{"id": key, "name": name} for key, name in enumerate(categories)],
            "annotations": [{"image_id": 0, "category_id": len(categories) - 1, **annotation}],
        }
    )


def test_coco_as_other_tools_write_it(read, tmp_path):
    box = {"bbox": [50, 25, 100, 50]}
    assert read("x.json", coco({**box, "attributes": {"rotation": 90}})) == [
        ("cat", [75, 0, 125, 100])
    ]
    put(tmp_path / "labels.json", coco({}))
    assert read("x.json", coco(box)) == [("cat", BOX)]
    assert read("x.json", coco(box, ("_background_", "cat"))) == [("cat", BOX)]


def test_yolo_classes(read, tmp_path):
    put(tmp_path / "data.yaml", "nc: 3")
    read("a.txt", "0 .5 .5 .5 .5")
    assert read_dataset(tmp_path).classes[1:] == ["0", "1", "2"]
    row = "0 .5 .5 .5 .5"
    assert read("a.txt", row, classes=["cat", "dog", "fox"]) == [("cat", BOX)]
    assert read("a.txt", row, classes=["dog", "cat"], rename={"0": "cat"}) == [("cat", BOX)]
    assert read("a.txt", row, classes=["1", "0"]) == [("0", BOX)]
    put(tmp_path / "data.yaml", "names: [egg]")
    assert read("a.txt", "1 .5 .5 .5 .5", classes=["egg", "dog"]) == [("dog", BOX)]
    assert read("a.txt", "1 .5 .5 .5 .5", rename={"1": "dog"}) == [("dog", BOX)]
    assert read("a.txt", row, classes=["cat", "egg"]) == [("egg", BOX)]
    with pytest.raises(DatasetError, match="egg"):
        read("a.txt", row, classes=["raccoon"])


def test_a_tables_numbers_are_named_only_if_they_show_where_they_start(read):
    table = "file,class,x1,y1,x2,y2\na.png,{},50,25,150,75"
    assert read("b.csv", table.format(0), classes=["cat", "dog"]) == [("cat", BOX)]
    assert read("b.csv", table.format(1), rename={"1": "cat"}) == [("cat", BOX)]
    with pytest.raises(DatasetError, match="'1'"):
        read("b.csv", table.format(1), classes=["cat", "dog"])


def test_a_class_has_the_coco_id_that_its_annotations_use(read, tmp_path):
    read("x.json", coco({"bbox": [50, 25, 100, 50]}, ("cat", "dog", "cat")))
    assert read_dataset(tmp_path).category_ids == [None, 2, 1]


def test_messages_stay_short_and_printable(tmp_path):
    put_image(tmp_path / "a\x1b[2J\n.jpg")
    put(tmp_path / "a\x1b[2J\n.xml", voc_xml([("class 777x", (1, 1, 9, 9))]))
    with pytest.raises(DatasetError, match=r"a\\x1b\[2J\\n\.xml.*'class 777'") as caught:
        read_dataset(tmp_path, classes=[f"class {i}" for i in range(20_000)])
    assert str(caught.value).isprintable() and len(str(caught.value)) < 500


@pytest.mark.parametrize("name", WRITERS)
def test_an_origin_moves_the_boxes_by_a_pixel_or_says_why_not(tmp_path, name):
    WRITERS[name](tmp_path, random_set(0))
    plain = read_dataset(tmp_path, origin=0)
    if name == "csv-open-images":
        with raises("(invalid-argument|unreadable-annotation)", "origin=1"):
            read_dataset(tmp_path, origin=1)
    elif name in ("labelme", "cvat", "createml", "yolo", "darknet"):
        with raises("invalid-argument", "origin=1"):
            read_dataset(tmp_path, origin=1)
    else:
        with warnings.catch_warnings(action="ignore"):  # COCO's minima of 0 are now clipped
            moved = read_dataset(tmp_path, origin=1).target(0)["boxes"]
        assert moved[:, :2].equal((plain.target(0)["boxes"][:, :2] - 1).clamp(min=0))
