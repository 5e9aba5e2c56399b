"""DOTA, KITTI and VisDrone: their rows, their ignored regions and their folders."""

import pytest
import torch
from fastai.vision.augment import Resize
from torch.utils.data import DataLoader

import lit_collate as lc
from fastai_ext import DetectionDataLoaders
from lit_collate import read_dataset
from lit_collate.structures.carrier import find_records
from tests.io.codes import raises, warns
from tests.support.files import contents, put, put_image

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")

BOX = [50, 25, 150, 75]
ROWS = {
    "dota": "100 25 150 50.5 100 75 50 50 car 0",
    "kitti": "car 0.00 0 -1.58 50 25 150 75 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59",
    "visdrone": "50,25,100,50,1,4,0,0",
}
DONT_CARE = "DontCare -1 -1 -10 0 0 40 20 -1 -1 -1 -1000 -1000 -1000 -10"
VARIANTS = {
    "plain": lambda cells: " ".join(cells),
    "commas": lambda cells: ",".join(cells) + ",\r\n,,,,\r\n",
    "comma and space": lambda cells: ", ".join(cells),
    "tabs": lambda cells: "\ufeff\n" + "\t".join(cells) + "\t\n\n",
    "decimal comma": lambda cells: ";".join(cells).replace(".", ","),
    "quoted": lambda cells: ",".join(f'"{cell}"' for cell in cells),
    "header": lambda cells: " ".join(f"c{i}" for i in range(len(cells))) + "\n" + "  ".join(cells),
    "utf-16": lambda cells: " ".join(cells).encode("utf-16"),
}


def add(root, name, content, labels="labels", images="images"):
    put_image(root / images / f"{name}.png", 200, 100)
    if content is not None:
        put(root / labels / f"{name}.txt", content)


def paths(root, split):
    dataset = read_dataset(root, split)
    return [dataset.path(i).removeprefix(f"{root}/") for i in range(len(dataset))]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("format", ROWS)
def test_rows_as_people_save_them(tmp_path, format, variant):
    add(tmp_path, "a", "")
    add(tmp_path, "b", VARIANTS[variant](ROWS[format].replace(",", " ").split()))
    assert contents(read_dataset(tmp_path)) == {"a": [], "b": [("car", BOX)]}
    assert contents(read_dataset(tmp_path / "labels/b.txt")) == {"b": [("car", BOX)]}
    assert f" {format}," in repr(read_dataset(tmp_path / "labels"))


@pytest.mark.parametrize(
    ("format", "row", "cause"),
    [
        ("dota", "1 2 3 4 5 6 7 car 0", "'car' in place of a number"),
        ("dota", "1 2 3 4 5 6 7 8 car 7", "difficulty"),
        ("kitti", "car 0 0 0 50 25 150 75", "7 numbers"),
        ("kitti", "Labels of May", "0 numbers"),
        ("visdrone", "50,25,100,50,1,12,0,0", "category 12"),
        ("visdrone", "50;25;;50;1;4;0;0", "'' in place of a number"),
    ],
)
def test_a_wrong_row_is_refused_with_its_line(tmp_path, format, row, cause):
    add(tmp_path, "a", f"{ROWS[format]}\n{row}")
    with raises("unreadable-annotation", f"a.txt, line 2.*{cause}"):
        read_dataset(tmp_path)
    add(tmp_path, "a", row)
    with raises("unreadable-annotation", f"a.txt, line 1.*{cause}"):
        read_dataset(tmp_path, format=format)


def test_an_unknown_file_is_named(tmp_path):
    add(tmp_path, "a", "car at 50/25", labels="gt")
    with raises("unreadable-dataset", "KITTI.*gt/a.txt.*car at 50/25"):
        read_dataset(tmp_path)


def test_dota_headers_difficulties_and_scores(tmp_path):
    endings = ("", "1", "2", "0.9", "1 0.9")
    rows = [f"50 25 150 25 150 75 50 75 storage tank {ending}" for ending in endings]
    add(tmp_path, "a", "\n".join(["imagesource:GoogleEarth", "gsd:null", *rows]), "labelTxt")
    dataset = read_dataset(tmp_path / "labelTxt")
    assert contents(dataset) == {"a": [("storage tank", BOX)] * 5}
    assert dataset.target(0)["difficult"].tolist() == [False, True, True, False, True]
    assert dataset.target(0)["truncated"].tolist() == [False, False, True, False, False]


def test_dota_in_fractions_is_refused(tmp_path):
    add(tmp_path, "a", ".1 .1 .5 .1 .5 .5 .1 .5 car 0", "labelTxt")
    with raises("unreadable-annotation", r"a.txt.*0\.\.1"):
        read_dataset(tmp_path)


def test_roboflow_writes_a_yaml_beside_dota(tmp_path):
    put(tmp_path / "data.yaml", "train: train/images\nval: valid/images\nnc: 1\nnames: [car]")
    add(tmp_path / "train", "a", ROWS["dota"], "labelTxt")
    add(tmp_path / "valid", "b", ROWS["dota"], "labelTxt")
    assert contents(read_dataset(tmp_path, "val")) == {"b": [("car", BOX)]}


def test_two_versions_of_dota_need_a_choice(tmp_path):
    add(tmp_path, "a", ROWS["dota"], "labelTxt-v1.0/labelTxt")
    add(tmp_path, "a", ROWS["dota"].replace("car", "van"), "labelTxt-v1.5/DOTA-v1.5_train")
    with raises("unreadable-annotation", "v1.0.*v1.5"):
        read_dataset(tmp_path)
    assert contents(read_dataset(tmp_path / "labelTxt-v1.5")) == {"a": [("van", BOX)]}


@pytest.mark.parametrize(
    ("format", "region"),
    [("kitti", DONT_CARE), ("visdrone", "0,0,40,20,0,0,0,0"), ("visdrone", "0,0,40,20,1,11,0,0")],
)
def test_a_detection_in_an_ignored_region_is_no_mistake(tmp_path, format, region):
    add(tmp_path, "a", f"{region}\n{ROWS[format]}")
    dataset = read_dataset(tmp_path, classes=["bus", "auto"], rename={"car": "auto"})
    assert contents(dataset)["a"] == [
        ("auto", BOX),
        ("bus", [0, 0, 40, 20]),
        ("auto", [0, 0, 40, 20]),
    ]
    assert dataset.target(0)["iscrowd"].tolist() == [False, True, True]
    found = {
        "boxes": torch.tensor([[5.0, 5, 15, 15], BOX]),
        "scores": torch.tensor([0.9, 0.8]),
        "labels": torch.tensor([2, 2]),
    }
    metric = lc.COCOMeanAP(dataset.num_classes)
    metric.update([found], [dataset.target(0)])
    assert metric.compute()["map"] == pytest.approx(1)


@pytest.mark.parametrize("tops", [("", ""), ("data_object_label_2/", "data_object_image_2/")])
@pytest.mark.parametrize("has_testing", [True, False])
def test_kitti_as_downloaded(tmp_path, tops, has_testing):
    labels, images = tops
    for name in ("000000", "000001", "000002"):
        row = f"{ROWS['kitti']}\n{DONT_CARE}"
        add(tmp_path, name, row, f"{labels}training/label_2", f"{images}training/image_2")
        put_image(tmp_path / f"{images.replace('2', '3')}training/image_3/{name}.png")
        put(tmp_path / f"training/calib/{name}.txt", "P0: " + "7.07e+02 " * 12)
        put(tmp_path / f"results/data/{name}.txt", ROWS["kitti"].replace("50", "60") + " 0.9")
        if has_testing:
            put_image(tmp_path / f"{images}testing/image_2/{name}.png")
    for split, names in {"train": "01", "val": "2", "test": "012"}.items():
        put(tmp_path / f"ImageSets/{split}.txt", "\n".join(f"00000{name}" for name in names))
    assert paths(tmp_path, "train") == [f"{images}training/image_2/00000{n}.png" for n in "01"]
    assert paths(tmp_path, "val") == [f"{images}training/image_2/000002.png"]
    assert read_dataset(tmp_path).classes[1:] == ["car"]
    assert ("test" in read_dataset(tmp_path).splits) == has_testing
    if has_testing:
        assert paths(tmp_path, "test") == [f"{images}testing/image_2/00000{n}.png" for n in "012"]
        assert isinstance(read_dataset(tmp_path, "test")[0], torch.Tensor)


def test_kitti_never_takes_the_other_camera(tmp_path):
    for name in "abc":
        add(tmp_path, name, ROWS["kitti"], "label_2", "image_2" if name != "c" else "image_3")
    with raises("missing-image", "c.txt"):
        read_dataset(tmp_path)


def test_cvat_writes_no_kitti_file_for_an_empty_image(tmp_path):
    row = "traffic light 0.0 0 -1 50.0 25.0 150.0 75.0 -1 -1 -1 -1 -1 -1 -1 1.0"
    add(tmp_path / "default", "a", row, "label_2", "image_2")
    add(tmp_path / "default", "b", None, "label_2", "image_2")
    put_image(tmp_path / "default/instance/a.png")
    with warns("missing-annotation", "b.png"):
        assert len(read_dataset(tmp_path)) == 1
    put(tmp_path / "label_colors.txt", "0 0 0 background\n250 50 83 traffic light")
    assert contents(read_dataset(tmp_path)) == {"a": [("traffic light", BOX)], "b": []}


@pytest.mark.parametrize("test", ["test-dev", "test-challenge"])
def test_visdrone_as_downloaded(tmp_path, test):
    for split in {"train", "val", test, "test-challenge"}:
        row = None if split == "test-challenge" else "50,25,100,50,1,4,1,2,\n1,2,3,4,0,9,0,0"
        add(tmp_path / f"VisDrone2019-DET-{split}", split, row, "annotations")
    for split, name in {"train": "train", "val": "val", "test": test}.items():
        assert paths(tmp_path, split) == [f"VisDrone2019-DET-{name}/images/{name}.png"]
    dataset = read_dataset(tmp_path, "val")
    target = dataset.target(0)
    assert len(dataset.classes) == 11
    assert target["labels"].tolist() == [4, 9]
    assert target["truncated"].tolist() == [True, False]
    assert target["iscrowd"].tolist() == [False, True]


@pytest.mark.parametrize(
    "row", ["0,.5,.5,.5,.5,.5,.5,2", "1 .5 .5 .5 .5 1 0 0", "0 .25 .25 .75 .25 .75 .75 .25 .75"]
)
def test_yolo_is_not_mistaken_for_them(tmp_path, row):
    add(tmp_path, "a", row)
    box_format = "xyxyn" if ".25" in row else "cxcywhn"
    assert " yolo," in repr(read_dataset(tmp_path, box_format=box_format))


def test_a_conversion_is_read_unless_the_original_is_asked_for(tmp_path):
    add(tmp_path, "a", ROWS["kitti"], "label_2")
    add(tmp_path, "a", "0 .5 .5 .1 .1")
    assert read_dataset(tmp_path).classes[1:] == ["0"]
    assert contents(read_dataset(tmp_path, format="kitti")) == {"a": [("car", BOX)]}


def test_ignored_regions_are_not_counted_drawn_or_trained_on(tmp_path):
    for split in ("train", "val"):
        add(tmp_path / split, split, "0,0,40,20,0,0,0,0\n50,25,100,50,1,4,0,0")
    report = lc.audit(tmp_path)
    assert report.boxes == report.class_counts["car"] == 2
    assert sum(report.distributions.sizes) == 2
    assert [one.count for one in report.problems if one.code == "crowd-region"] == [2]
    assert read_dataset(tmp_path, "train")[0][1]["boxes"].tolist() == [BOX]
    image, target = read_dataset(tmp_path, "val")[0]
    assert lc.draw(image, target).getpixel((0, 10)) == (128, 128, 128)
    samples = [(image, target)]
    for source in (samples, DataLoader(samples, collate_fn=lc.detection_collate)):
        report = lc.audit(source, ignore=["boxes-left-behind"])
        assert report.boxes == sum(report.class_counts.values()) == 1
        assert [(one.code, one.count) for one in report.problems] == [("crowd-region", 1)]


def test_a_short_visdrone_row_is_not_taken_for_yolo(tmp_path):
    add(tmp_path, "a", "50,25,100,50,1,4,0,", "labels")
    with pytest.raises(lc.DatasetError, match="7 values.*VisDrone"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("item_tfms", [None, [Resize(64, "squish")]])
def test_fastai_has_ignored_regions_only_for_the_metric(tmp_path, item_tfms):
    for split in ("train", "val"):
        add(tmp_path / split, split, "0,0,40,20,0,0,0,0\n50,25,100,50,1,4,0,0")
    dls = DetectionDataLoaders.from_path(
        tmp_path, size=64, bs=1, num_workers=0, item_tfms=item_tfms
    )
    images, _, labels = dls.valid.one_batch()
    assert [label for label in labels[0].tolist() if label] == [4]
    assert next(iter(find_records(images))).ground_truth["iscrowd"].sum() == 10
