"""Label Studio's and VIA's exports, in each form that the tools write."""

import base64
import csv
import io
import json
import math

import pytest

from lit_collate import read_dataset
from tests.io.codes import raises, warns
from tests.support.files import contents, put, put_image

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")

SIZE = {"original_width": 200, "original_height": 100}
BOX = {"x": 10, "y": 20, "width": 30, "height": 40, "rotation": 0}
CAT = ("cat", [20, 20, 80, 60])
RECT = {"name": "rect", "x": 20, "y": 20, "width": 60, "height": 40}


@pytest.fixture
def root(tmp_path):
    put_image(tmp_path / "images/a.png", 200, 100)
    return tmp_path


def read(path, **options):
    return {
        image: [(name, [round(side, 2) for side in box]) for name, box in objects]
        for image, objects in contents(read_dataset(path, **options)).items()
    }


def save(root, document, name="export.json"):
    put(root / name, json.dumps(document))
    return root


def table(rows, separator=","):
    out = io.StringIO()
    for row in rows:
        cells = [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row]
        csv.writer(out, delimiter=separator, lineterminator="\n").writerow(cells)
    return out.getvalue()


def result(value=BOX, kind="rectanglelabels", names=("cat",), **more):
    labels = {kind: list(names)} if names else {}
    return {"from_name": kind, "to_name": "i", "type": kind, "value": value | labels} | SIZE | more


def task(*results, image="/data/upload/3/0a1b2c3d-a.png"):
    return {"data": {"image": image}, "annotations": [{"result": list(results)}]}


@pytest.mark.parametrize(
    ("one", "box"),
    [
        (result(), CAT[1]),
        (result(image_rotation=90), CAT[1]),
        (result(BOX | {"x": 50, "rotation": 90}), [60, 20, 100, 80]),
        (result(BOX | {"x": 50, "rotation": 30}), [80, 20, 151.96, 84.64]),
        (result(BOX | {"x": 50, "rotation": 90}, original_width=None), [60, 20, 100, 80]),
        (result({"points": [[10, 20], [40, 30], [20, 60]]}, "polygonlabels"), CAT[1]),
        (
            result(
                {"x": 50, "y": 50, "radiusX": 10, "radiusY": 5, "rotation": 90}, "ellipselabels"
            ),
            [95, 30, 105, 70],
        ),
    ],
)
def test_label_studio_shapes(root, one, box):
    assert read(save(root, [task(one)])) == {"a": [("cat", box)]}


@pytest.mark.parametrize("kind", ["labels", "choices"])
def test_results_with_one_id_are_one_region(root, kind):
    results = result(kind="rectangle", names=(), id="r"), result(kind=kind, id="r")
    whole_image = {"from_name": "weather", "id": "w", "value": {"choices": ["sunny"]}}
    assert read(save(root, [task(*results, whole_image, {"type": "relation"})])) == {"a": [CAT]}


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("/data/upload/3/0a1b2c3d-b.png", "0a1b2c3d-b"),
        ("/data/upload/3/0a1b2c3d-b_1.png", "b (1)"),
        ("/data/local-files/?d=pets%5Cb%20c.png", "b c"),
        ("https://example.invalid/pets/b%20c.png?token=x.y/z", "b c"),
        (f"/tasks/1/resolve/?fileuri={base64.urlsafe_b64encode(b's3://x/b.png').decode()}", "b"),
    ],
)
def test_label_studio_image_names(tmp_path, address, file):
    put_image(tmp_path / f"images/{file}.png", 200, 100)
    assert list(read(save(tmp_path, [task(result(), image=address)])).values()) == [[CAT]]


def test_only_submitted_annotations_are_labels(root):
    tasks = [task(result()), *(task(image=f"{name}.png") for name in "bcd")]
    tasks[2] |= {"annotations": [], "predictions": [{"result": [result()]}]}
    tasks[3]["annotations"][0]["was_cancelled"] = True
    for name in "bcd":
        put_image(root / f"images/{name}.png")
    for path in (save(root, tasks), root / "export.json"):
        with warns("missing-annotation", "2"):
            assert read(path) == {"a": [CAT], "b": []}
    with raises("unreadable-annotation", "export.json.*Predictions"):
        read(save(root, tasks[2:]))


def test_ground_truth_or_else_the_latest_annotation_is_read(root):
    late = {"result": [result()], "updated_at": "2024-02-01T10:00:00Z"}
    early = {"result": [result(names=["dog"])], "updated_at": "2024-01-01T10:00:00Z"}
    late["completed_by"] = early["completed_by"] = 1
    assert read(save(root, [task() | {"annotations": [late, early]}])) == {"a": [CAT]}
    early["completed_by"] = 2
    with raises("unreadable-annotation", "2 annotations"):
        read(save(root, [task() | {"annotations": [late, early]}]))
    early["ground_truth"] = True
    assert read(save(root, [task() | {"annotations": [late, early]}])) == {"a": [("dog", CAT[1])]}


@pytest.mark.parametrize("form", ["min", ",", ";", "\t", "task", "storage"])
def test_label_studio_exports_agree(root, form):
    row = {"image": "a.png", "bbox": [BOX | SIZE], "label": [BOX | {"labels": ["cat"]} | SIZE]}
    row |= {"annotation_id": 1, "lead_time": 2.5}
    if form == "min":
        save(root, [row])
    elif form == "task":
        save(root, task(result()), "tasks/1.json")
    elif form == "storage":
        save(root, {"result": [result()], "task": {"data": {"url": "a.png"}}}, "tasks/1.json")
    else:
        put(root / "export.csv", table([row, row.values()], form))
        assert read(root / "export.csv") == {"a": [CAT]}
        with raises("unreadable-dataset", "label_studio"):
            read(root / "export.csv", format="csv")
    assert read(root) == read(root, format="Label-Studio") == {"a": [CAT]}


@pytest.mark.parametrize(
    ("one", "facts"),
    [
        (result({"rle": [1, 2]}, "brushlabels"), "brush"),
        (result(BOX | {"x": None}), "x of a region"),
        (result(names=["cat", "dog"]), "cat.*dog"),
        (result(original_width=100, original_height=200, image_rotation=90), "100 x 200"),
    ],
)
def test_label_studio_refusals(root, one, facts):
    with raises("unreadable-annotation", f"export.json, image 'a'.*{facts}"):
        read(save(root, [task(one)]))


def test_json_min_cannot_tie_choices_to_regions(root):
    with raises("unreadable-annotation", "full JSON.*'pet'"):
        read(save(root, [{"image": "a.png", "box": [BOX | SIZE] * 2, "pet": ["cat", "dog"]}]))


def test_a_single_choice_is_not_lost(root):
    row = {"image": "a.png", "id": 1, "box": [BOX | SIZE], "created_at": "2024-01-01"}
    assert read(save(root, [row])) == {"a": [("object", CAT[1])]}
    with raises("unreadable-annotation", "full JSON.*'pet'"):
        read(save(root, [row | {"pet": "cat"}]))
    assert read(root, classes=["object"]) == {"a": [("object", CAT[1])]}


@pytest.mark.parametrize("suffix", ["", ".json"])
def test_every_file_of_a_storage_is_read(root, suffix):
    save(root, {"result": [result()], "task": {"data": {"image": "a.png"}}}, f"out/1{suffix}")
    assert read(root) == {"a": [CAT]}
    put(root / f"out/2{suffix}", "")
    with raises("unreadable-annotation", "out.2"):
        read(root)


@pytest.mark.parametrize("content", ["", "[]"])
def test_an_empty_export_is_named(root, content):
    put(root / "export.json", content)
    with raises("unreadable-dataset", "export.json is empty"):
        read(root)


def test_a_damaged_file_size_is_named(root):
    rows = [["a.png", size, RECT] for size in (12, "x")]
    put(root / "via.csv", table([["filename", "file_size", "region_shape_attributes"], *rows]))
    with raises("unreadable-annotation", "line 3.*file_size"):
        read(root)


def via(*attributes, shape=RECT):
    regions = [{"shape_attributes": shape, "region_attributes": one} for one in attributes]
    return {"a.png12": {"filename": "a.png", "size": 12, "regions": regions}}


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        (RECT, CAT[1]),
        ({"name": "circle", "cx": 50, "cy": 40, "r": 10}, [40, 30, 60, 50]),
        (
            {"name": "ellipse", "cx": 50, "cy": 40, "rx": 20, "ry": 5, "theta": math.pi / 2},
            [45, 20, 55, 60],
        ),
        ({"name": "polygon", "all_points_x": [20, 80, 30], "all_points_y": [20, 30, 60]}, CAT[1]),
    ],
)
def test_via_shapes(root, shape, box):
    assert read(save(root, via({}, shape=shape))) == {"a": [("object", box)]}


@pytest.mark.parametrize("form", ["version 1", "project", ",", ";"])
def test_via_exports_agree(root, form):
    put_image(root / "images/b.png")
    images = via({"pet": "1" if form == "project" else "cat"})
    images["b.png9"] = {"filename": "b.png", "regions": []}
    if form == "version 1":
        for image in images.values():
            image["regions"] = dict(enumerate(image["regions"]))
        save(root, images)
    elif form == "project":
        declared = {"region": {"pet": {"type": "dropdown", "options": {"1": "cat"}}}}
        save(root, {"_via_img_metadata": images, "_via_attributes": declared})
    else:
        header = ["#filename", "region_count", "region_shape_attributes", "region_attributes"]
        rows = [["Pets"], header, ["a.png", 1, RECT, {"pet": "cat"}], [], ["b.png", 0, {}, {}]]
        put(root / "via.csv", table(rows, form))
    assert read(root) == {"a": [CAT], "b": []}


@pytest.mark.parametrize(
    "attributes",
    [
        {"pet": {"cat": True, "dog": False}},
        {"pet": "cat", "note": "", "hidden": "no", "light": {"dim": True, "warm": True}},
        {"Class": "cat", "pose": "left"},
    ],
)
def test_via_class_attribute(root, attributes):
    assert read(save(root, via(attributes))) == {"a": [CAT]}


def test_classes_decides_between_via_attributes(root):
    save(root, via({"pet": "cat", "pose": "left"}))
    with raises("two-readings", "export.json.*'pet'.*'pose'.*classes="):
        read(root)
    assert read(root, classes=["cat"]) == {"a": [CAT]}
    assert read(root, classes=["object"]) == {"a": [("object", CAT[1])]}


def test_via_refusals(root):
    with raises("unreadable-annotation", "image 'a'.*no value for 'pet'"):
        read(save(root, via({"pet": "cat"}, {})))
    with raises("unreadable-annotation", "VIA 3"):
        read(save(root, {"project": {"vid_list": ["1"]}}))


def test_points_are_counted(root):
    dot = result({"x": 5, "y": 5, "width": 0.3}, "keypointlabels", ["nose"])
    points = via({})
    points["a.png12"]["regions"].append({"shape_attributes": {"name": "point", "cx": 1, "cy": 1}})
    for document in ([task(result(), dot)], points):
        with warns("unread-shape", "point"):
            assert len(read(save(root, document))["a"]) == 1
