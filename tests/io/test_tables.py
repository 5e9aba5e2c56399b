"""One table gives one result, as a CSV file and as a DataFrame. What is written reads back."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import torch

from lit_collate import DatasetError, read_dataset
from lit_collate.io.data_frame import read_frame
from lit_collate.io.dataset import select_split
from lit_collate.io.formats.base import OutputDataset, OutputImage
from lit_collate.io.formats.csv_writer import WRITER
from lit_collate.io.read import ReadOptions
from tests.io.codes import raises
from tests.support.files import contents, put, put_image

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")

BOX = [50, 25, 150, 75]
CAT = {"a": [("cat", BOX)]}
WITH_EMPTY = {**CAT, "b": []}
CORNERS = "file,class,xmin,ymin,xmax,ymax"


@pytest.fixture
def root(tmp_path):
    for name in "ab":
        put_image(tmp_path / f"{name}.png", 200, 100)
    return tmp_path


def from_frame(frame, root, split=None, keys=None, **options):
    index = read_frame(frame, str(root), keys or {}, ReadOptions(**options), None)
    return select_split(index, split, "raise")


def outcome(read):
    try:
        return contents(read())
    except DatasetError as error:
        return error.code


MANY = "a.png,50,25,150,75,\n" * 300
TABLES = [
    (f"{CORNERS}\na.png,cat,50,25,150,75\nb.png,,,,,", {}, WITH_EMPTY),
    (f"{CORNERS}\na.png,cat,50,25,150,75\nb.png,-1,-1,-1,-1,-1", {}, WITH_EMPTY),
    (f"{CORNERS}\na.png,cat,50,25,150,75\nb.png,NULL,0,0,0,0", {}, WITH_EMPTY),
    ('file,class,bbox\na,cat,"[50,25,100,50]"\nb,none,"[0,0,0,0]"', {}, WITH_EMPTY),
    ("file,class,boxes\na,cat,[[ 50.  25. 150.  75.]]\nb,[],[]", {}, WITH_EMPTY),
    ("a.png,50,25,150,75,cat\nb.png,-1,-1,-1,-1,-1", {}, WITH_EMPTY),
    ("a.png,cat,50,25,150,75\nb.png,NULL,NULL,NULL,NULL,NULL", {}, WITH_EMPTY),
    (f"{CORNERS}\na.png,3,50,25,150,75\nb.png,,,,,", {}, {"a": [("3", BOX)], "b": []}),
    (f"{CORNERS}\na.png,0,50,25,150,75", {"classes": ["cat"]}, CAT),
    (f"{CORNERS}\na.png,cat,150,75,50,25", {}, CAT),
    (f"{CORNERS}\na.png,cat,.25,.25,.75,.75", {}, CAT),
    (f"{CORNERS}\na.png,cat,.25,.25,1.05,.75", {}, {"a": [("cat", [50, 25, 200, 75])]}),
    (f"{CORNERS}\na.png,cat,51,26,150,75", {"origin": 1}, CAT),
    ("file,width,height,class,x,y,width,height\na.png,200,100,cat,50,25,100,50", {}, CAT),
    ("file,class,bbox\na,cat,100 20 150 60", {}, {"a": [("cat", [100, 20, 150, 60])]}),
    ("file,class,boxes\na,cat,100 60 50 20", {}, {"a": [("cat", [100, 60, 150, 80])]}),
    ("file,class,boxes\na,cat,50 25 100 50", {"box_format": "xywh"}, CAT),
    ("file,class,x,y,w,h\na,cat,.5,.5,.5,.5", {"box_format": "cxcywhn"}, CAT),
    ("file,camera,class,site,x1,y1,x2,y2\na,north,cat,zoo,50,25,150,75", {}, CAT),
    ("file,camera,object_class,site,x1,y1,x2,y2\na,north,cat,zoo,50,25,150,75", {}, CAT),
    (f"{CORNERS},is_valid\na,cat,50,25,150,75,True\nb,,,,,,False", {"split": "val"}, CAT),
    (f"{CORNERS},split\na,cat,50,25,150,75,Valid\nb,,,,,,train", {"split": "val"}, CAT),
    ("file,class,x,y,w,h\na,cat,.5,.5,.2,.2", {}, "two-readings"),
    ("file,x1,y1,x2,y2,camera\na,50,25,150,75,north", {}, "two-readings"),
    (f"file,x1,y1,x2,y2,animal\n{MANY}a.png,5,5,9,9,cat", {}, "two-readings"),
    ("a.png,3,10,20,50,75", {}, "two-readings"),
    (CORNERS + "\na,cat,.1,.1,.5,.5\nb,cat,5,5,50,50" * 5, {}, "two-readings"),
    (f"{CORNERS}\na,cat,50,25,150,75", {"box_format": "xyxyn"}, "invalid-argument"),
    (f"{CORNERS}\na,cat,.25,.25,.75,.75", {"box_format": "xyxy"}, "invalid-argument"),
    (f"{CORNERS}\na,cat,50,,150,75", {}, "unreadable-annotation"),
    (f"{CORNERS},angle\na,cat,50,25,150,75,30", {}, "unreadable-annotation"),
    ("file,box\na,{'x':50 'y':25 'w':9 'h':9 'angle':30}", {}, "unreadable-annotation"),
    (f"{CORNERS}\nc.png,cat,50,25,150,75", {}, "missing-image"),
]


@pytest.mark.parametrize(("table", "options", "expected"), TABLES, ids=range(len(TABLES)))
def test_a_file_and_a_data_frame_give_the_same(root, table, options, expected):
    path = put(root / "boxes.csv", table)
    if "\nb" not in table:
        (root / "b.png").unlink()
    frame = pd.read_csv(path, header=0 if table.startswith("file") else None)
    assert outcome(lambda: read_dataset(root, **options)) == expected
    assert outcome(lambda: from_frame(frame, root, **options)) == expected


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_cells_with_lists(root, kind):
    names, boxes = ["it's, a cat", "dog"], [BOX, [1, 2, 3, 4]]
    row = ("a.png", np.array(names), kind(boxes), kind([True, False]))
    frame = pd.DataFrame([row], columns=["image", "labels", "boxes", "difficult"])
    frame.to_csv(root / "boxes.csv")
    saved = [] if kind is torch.tensor else [read_dataset(root / "boxes.csv")]
    for dataset in [from_frame(frame, root), *saved]:
        assert contents(dataset) == {"a": list(zip(names, boxes))}
        assert dataset.target(0)["difficult"].tolist() == [True, False]


def test_keys_name_columns_of_any_name(root):
    frame = pd.DataFrame([["cat", "a.png", *BOX, "dog"]], columns=[*"npqrst", "class"])
    keys = {"image": "p", "labels": "n", "boxes": list("qrst")}
    assert contents(from_frame(frame, root, keys=keys)) == CAT


def test_all_rows_of_all_files_show_where_the_class_stands(root):
    put(root / "train.csv", "a.png,3,10,20,50,75\n" * 300 + "a.png,3,100,20,150,75\n" * 9)
    put(root / "val.csv", "b.png,3,10,20,50,75")
    assert contents(read_dataset(root, "val")) == {"b": [("3", [10, 20, 50, 75])]}


def test_createml_is_in_pixels_or_not_as_a_whole(root):
    def entry(name, *values):
        box = dict(zip(("x", "y", "width", "height"), values))
        return {"image": name, "annotations": [{"label": "cat", "coordinates": box}]}

    put(root / "x.json", json.dumps([entry("a", 100, 50, 100, 50), entry("b", 1, 1, 1, 1)]))
    assert contents(read_dataset(root)) == {**CAT, "b": [("cat", [0.5, 0.5, 1.5, 1.5])]}
    with raises("invalid-argument", "box_format"):
        read_dataset(root, box_format="xywh")


def test_what_is_written_stays_text_and_reads_back(root):
    risky = ["=1+1", "-", "+", "@x", "NA", "007", "1.0", "1e5", "3-4", "TRUE", "MARCH1", "'=a"]
    names = [*risky, "# a", "[b]", "zebra", "'tis", 'a, "b"; c', "/m/01", "7", "class", "é"]
    file = '=a, "b"\nc.png'
    put_image(root / file, 200, 100)
    labels = list(range(len(names) - 1))
    boxes = [[label, 1.5, 123.456, 75.0] for label in labels]
    flags = [label % 2 for label in labels]
    images = [
        OutputImage(file, (100, 200), "train", np.array(boxes, object), labels, {"iscrowd": flags}),
        OutputImage("a.png", (100, 200), "val", np.zeros((0, 4)), [], {"iscrowd": []}),
        OutputImage("b.png", (100, 200), "none", np.zeros((0, 4)), [], {"iscrowd": []}),
    ]
    WRITER.write(root, OutputDataset(names, images, ("iscrowd",)))
    for table in root.glob("*.csv"):
        with table.open(encoding="utf-8-sig", newline="") as rows:
            cells = {cell for row in csv.reader(rows) for cell in row}
        assert cells.isdisjoint([*risky, file])
    dataset = read_dataset(root)
    target = dataset.target(0)
    assert dataset.classes[1:] == names and (target["labels"] - 1).tolist() == labels
    assert np.allclose(target["boxes"], boxes) and target["iscrowd"].tolist() == flags
    assert [contents(read_dataset(root, name)) for name in ("val", "none")] == [
        {"a": []},
        {"b": []},
    ]


def test_an_image_may_be_in_two_splits_only_with_all_its_boxes(root):
    rows = f"{CORNERS},split\nb,,,,,,val\na,cat,50,25,150,75,train\n"
    put(root / "boxes.csv", f"{rows}a,cat,50,25,150,75,trainval")
    assert contents(read_dataset(root, "train")) == CAT
    put(root / "boxes.csv", f"{rows}a,cat,5,5,9,9,val")
    with raises("unreadable-annotation", "'train'.*'val'"):
        read_dataset(root, "train")
