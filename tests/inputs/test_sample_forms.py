"""Other libraries' samples, through the collate."""

import enum
import warnings

import albumentations as A
import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

from lit_collate import BatchError, DataWarning, DetectionCollate, SquareResize, detection_collate
from tests.support import datasets as made
from tests.support.datasets import BOXES, NAMES, plain_image, xywh
from tests.support.files import put, put_image, voc_xml


def read(dataset, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        batch = DetectionCollate(**options)([dataset[i] for i in range(len(dataset))])
    assert batch.labelled.all()
    targets = batch.to_torchvision()[1]
    return batch, [t["boxes"].tolist() for t in targets], [t["labels"].tolist() for t in targets]


def test_voc_detection(tmp_path):
    dataset = made.voc_detection(tmp_path)
    batch, boxes, labels = read(dataset)
    assert (boxes, labels, batch.ids) == (BOXES, [[8, 12], [], [12]], ["0", "1", "2"])
    assert batch.extras["difficult"][batch.mask].tolist() == [True, False, True]
    assert batch.meta["annotation"][0] == dataset[0][1]["annotation"]
    assert read(dataset, classes=["dog", "cat"], box_format="xywh")[1:] == (
        BOXES,
        [[2, 1], [], [1]],
    )
    with pytest.raises(BatchError, match=r"classes-differ\] sample 0 .*'cat'.*\['dog'\]"):
        read(dataset, classes=["dog"])


def test_a_dataset_that_resizes_only_the_image_is_named(tmp_path):
    dataset = made.voc_detection(tmp_path, transform=v2.Resize((60, 80)))
    with pytest.raises(BatchError, match=r"wrong-size.*\(30, 40\).*\(60, 80\)"):
        detection_collate([dataset[0]])


def test_coco_detection(tmp_path):
    dataset = made.coco_detection(tmp_path)
    dataset.coco.anns[1]["iscrowd"] = 1
    batch, boxes, labels = read(dataset, per_box=["id"])
    assert (boxes, labels, batch.ids[::2]) == (BOXES, [[3, 7], [], [7]], [10, 12])
    assert {name: values[batch.mask].tolist() for name, values in batch.extras.items()} == {
        "area": [50, 50, 50],
        "iscrowd": [False, True, False],
        "id": [0, 1, 2],
    }
    assert batch.meta["target"][1] == []


def test_v2_wrappers(tmp_path):
    coco = wrap_dataset_for_transforms_v2(made.coco_detection(tmp_path))
    assert read(coco)[1:] == (BOXES, [[3, 7], [], [7]])
    voc = wrap_dataset_for_transforms_v2(made.voc_detection(tmp_path))
    assert read([voc[2]])[1:] == ([[[1, 1, 9, 9]]], [[12]])  # its boxes are as it gives them


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("view", [None, "torch", "numpy", "undecoded"])
def test_hugging_face_rows(as_list, view):
    dataset = made.hugging_face(as_list)
    if view == "undecoded":
        dataset = dataset.cast_column("image", datasets.Image(decode=False))
    else:
        dataset = dataset.with_format(view)
    batch, boxes, labels = read(dataset)
    assert (boxes, labels) == (BOXES, [[1, 2], [], [2]]) and "objects" in batch.meta


def test_hugging_face_rows_of_corners():
    row = {"image": plain_image(), "objects": {"bbox": [[32, 20, 38, 28]], "category": [0]}}
    with pytest.raises(BatchError, match='(?s)box-outside.*box_format="xyxy"'):
        DetectionCollate()([row])
    assert read([row], box_format="xyxy")[1] == [[[32, 20, 38, 28]]]


def test_a_torchgeo_dataset(tmp_path):
    from torchgeo.datasets import ForestDamage

    folder = tmp_path / ForestDamage.data_dir / "area"
    put_image(folder / "Images/a.JPG", format="JPEG")
    xml = voc_xml([("tree", (4, 2, 20, 12))]).replace("</name>", "</name><damage>LD</damage>")
    put(folder / "Annotations/a.xml", xml)
    dataset = ForestDamage(tmp_path)
    assert read(dataset)[1:] == ([[[4, 2, 20, 12]]], [[dataset.classes.index("LD")]])


@pytest.mark.parametrize("labels", ["class_labels", "labels", None])
def test_albumentations_output(labels):
    fields = {"label_fields": [labels]} if labels else {}
    flip = A.Compose([A.HorizontalFlip(p=1)], A.BboxParams("coco", **fields))
    outputs = []
    for boxes, names in zip(BOXES, NAMES):
        rows = [xywh(box) for box in boxes]
        if not labels:
            rows = [[*row, 1 if name == "cat" else 2] for row, name in zip(rows, names)]
        extra = {labels: names} if labels else {}
        outputs.append(flip(image=np.asarray(plain_image()), bboxes=rows, **extra))
    _, boxes, numbers = read(outputs, box_format="xywh", classes=["cat", "dog"])
    assert np.allclose(boxes[0], [[20, 2, 36, 12], [2, 10, 18, 28]], atol=1e-3)
    assert numbers == [[1, 2], [], [2]]


def test_detectron2_records(tmp_path):
    mode = enum.IntEnum("BoxMode", {"XYXY_ABS": 0, "XYWH_ABS": 1, "XYWHA_ABS": 4})
    record = {"file_name": str(put_image(tmp_path / "a.jpg")), "height": 30, "width": 40}
    rows = [
        {"bbox": BOXES[0][0], "bbox_mode": mode.XYXY_ABS, "category_id": 0},
        {"bbox": xywh(BOXES[0][1]), "bbox_mode": mode.XYWH_ABS, "category_id": 1},
    ]
    records = [{**record, "annotations": rows}, {**record, "annotations": []}]
    assert read(records)[1:] == (BOXES[:2], [[1, 2], []])
    assert not detection_collate([record]).labelled.any()
    relative = {"bbox": [0, 0, 0.5, 0.5], "bbox_mode": 2, "category_id": 0}
    assert read([{**record, "annotations": [relative]}])[1] == [[[0, 0, 20, 15]]]
    with pytest.raises(BatchError, match='unreadable-sample. sample 0 .*"height"'):
        read([{"file_name": record["file_name"], "annotations": [relative]}])
    rows[0]["bbox_mode"] = mode.XYWHA_ABS
    with pytest.raises(BatchError, match="sample 0 .*rotated"):
        read(records)


TARGET = {"boxes": BOXES[0], "labels": [1, 2]}
TABLE = np.array([[*box, label] for box, label in zip(BOXES[0], (1, 2))])


@pytest.mark.parametrize(
    ("sample", "keys"),
    [
        ({"image": plain_image(), "target": TARGET}, None),
        ({"image": plain_image(), "bbox_xyxy": torch.tensor(BOXES[0]), "label": [1, 2]}, None),
        (pd.Series({"image": plain_image(), **TARGET}), None),
        (
            {"px": plain_image(), "gt": {"rects": BOXES[0], "kind": [1, 2]}},
            {"image": "px", "boxes": "gt.rects", "labels": "gt.kind"},
        ),
        (
            (plain_image(), {"all": [{"at": box, "is": i + 1} for i, box in enumerate(BOXES[0])]}),
            {"boxes": "all.at", "labels": "all.is"},
        ),
        ((plain_image(), TABLE), {"boxes": "target.:4", "labels": "target.4"}),
        (("name", [1, 2], plain_image(), BOXES[0]), {"image": "2", "boxes": "3", "labels": "1"}),
        (
            {"px": plain_image(), "objects": {"bbox": [xywh(b) for b in BOXES[0]], "kind": [0, 1]}},
            {"image": "px", "labels": "objects.kind"},
        ),
    ],
)
def test_nested_forms_and_keys(sample, keys):
    assert read([sample], keys=keys)[1:] == ([BOXES[0]], [[1, 2]])


def test_keys_name_a_wrong_path_and_pass_an_unlabelled_sample(tmp_path):
    collate = DetectionCollate(keys={"image": "px", "boxes": "gt.rect", "labels": "gt.kind"})
    with pytest.raises(BatchError, match=r"'gt.rect'.*'gt.rects', 'gt.kind'"):
        collate([{"px": plain_image(), "gt": {"rects": [], "kind": []}}])
    unlabelled = [{"px": put_image(tmp_path / "a.jpg"), "name": "a"}, plain_image()]
    assert collate(unlabelled).labelled.tolist() == [False, False]
    with pytest.raises(ValueError, match="'bbox'"):
        DetectionCollate(keys={"bbox": "a"})


@pytest.mark.parametrize(
    ("sample", "key", "path", "workers"),
    [
        ((plain_image(), TABLE), "target", "target", 0),
        ((plain_image(), {"rects": BOXES[0]}), "rects", "rects", 1),
        (
            {"image": plain_image(), "things": [{"where": {"xmin": 1, "ymin": 2}}]},
            "things",
            "things.where",
            0,
        ),
    ],
)
def test_boxes_under_an_unknown_key_are_refused(sample, key, path, workers):
    loader = DataLoader([sample] * 4, 2, num_workers=workers, collate_fn=DetectionCollate(8))
    with pytest.raises(BatchError, match=f"boxes-not-read.*'{path}'.*keys="):
        list(loader)


@pytest.mark.parametrize(
    "target",
    [3, "a caption", ["a", "b"], torch.ones(4), torch.zeros(30, 40), {"pose": torch.eye(4)}],
)
def test_samples_that_are_not_for_detection_collate_quietly(target):
    with warnings.catch_warnings(action="error"):
        assert not detection_collate([(plain_image(), target)]).mask.any()


def test_square_resize_takes_the_same_forms(tmp_path):
    for dataset, labels in (
        (made.hugging_face(), [1, 2]),
        (made.voc_detection(tmp_path), [8, 12]),
        (made.coco_detection(tmp_path), [3, 7]),
    ):
        batch = detection_collate([SquareResize(20)(dataset[0])])
        assert (batch.boxes * 2).tolist() == [BOXES[0]] and batch.labels.tolist() == [labels]


def rotated_jpeg(path):
    """Upright it is 30 wide and 40 high, with a white square at 0, 0, 10, 10."""
    upright = np.zeros((40, 30, 3), np.uint8)
    upright[:10, :10] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(path, exif=exif)
    return Image.open(path).convert("RGB")


def test_an_exif_rotated_image(tmp_path):
    image, target = rotated_jpeg(tmp_path / "a.jpg"), {"boxes": [[0, 0, 10, 10]], "labels": [1]}
    with pytest.raises(BatchError, match=r'\[image-rotated\].*exif="apply"'):
        assert DetectionCollate()([(image, target)]).images.shape[2:] == (30, 40)
    assert read([(image, {"boxes": [], "labels": []})])[0].images.shape[2:] == (40, 30)
    assert read([(image, target)], exif="ignore")[0].images.shape[2:] == (30, 40)
    row = {"image": image, "height": 40, "width": 30, "objects": {"bbox": [], "category": []}}
    for batch in (read([(image, target)], exif="apply")[0], read([row])[0]):
        assert batch.images.shape[2:] == (40, 30) and batch.images[0, :, :9, :9].min() > 200
