"""The values that real data holds: pandas' columns, other pixel types, None, wrong formats."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from lit_collate import BatchError, DetectionCollate, check_batch, detection_collate

IMAGE = torch.zeros(3, 40, 60, dtype=torch.uint8)
BOXES = [[10, 10, 20, 30], [1, 2, 3, 4]]
FRAME = pd.DataFrame(BOXES).assign(name=["a", "b"])


@pytest.mark.parametrize(
    "boxes",
    [
        FRAME.to_numpy()[:, :4],
        FRAME[[0, 1, 2, 3]].astype("Int64"),
        FRAME[[0, 1, 2, 3]].astype("Int64").to_numpy(),
        pd.Series([np.array(box) for box in BOXES]),
        pd.Series(BOXES).to_numpy(),
        [torch.tensor(box) for box in BOXES],
    ],
)
@pytest.mark.parametrize(
    "labels", [pd.Series([1, 2], dtype="Int64"), FRAME["name"], FRAME["name"].astype("category")]
)
def test_boxes_and_labels_from_pandas(boxes, labels):
    batch = DetectionCollate(classes=["a", "b"])([(IMAGE, boxes, labels)])
    assert batch.boxes.tolist() == [BOXES] and batch.labels.tolist() == [[1, 2]]


def test_a_missing_value_is_named():
    boxes = pd.DataFrame([[1, 2, 3, None]]).astype("Int64")
    with pytest.raises(BatchError, match="box-not-finite"):
        detection_collate([(IMAGE, boxes, [1])])


@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.parametrize(
    "image",
    [np.full((30, 40, 3), 65535, "<u2"), np.full((30, 40, 3), 65535, ">u2"), np.ones((30, 40, 3))],
)
def test_pixels_reach_the_model_as_float32_in_0_to_1(image, size):
    batch = DetectionCollate(size)([image])
    (pixels,), _ = batch.to_torchvision()
    assert pixels.dtype == torch.float32 and pixels.max() == pytest.approx(1)
    assert pixels.min() == pytest.approx(1 if size is None else 114 / 255)
    assert batch.to(torch.float16).images.max() == 1


def test_many_channels():
    bands = torch.rand(6, 30, 40)
    for image in (bands, bands.permute(1, 2, 0).numpy()):
        assert torch.equal(detection_collate([image]).images[0], bands)
    with pytest.raises(BatchError, match="channels last"):
        detection_collate([bands.permute(1, 2, 0)])
    assert detection_collate([torch.rand(200, 64, 48)]).images.shape == (1, 200, 64, 48)


@pytest.mark.parametrize("workers", [0, 1])
def test_none_is_left_out_on_request(workers):
    samples = [(IMAGE, BOXES, [1, 1]), None, None, None]
    with pytest.raises(BatchError, match="sample 1 is None.*skip_none=True"):
        detection_collate(samples)
    collate = DetectionCollate(skip_none=True)
    first, second = DataLoader(samples, 2, num_workers=workers, collate_fn=collate)
    assert (len(first), first.changes, len(second), second.changes) == (
        1,
        {"none": 1},
        0,
        {"none": 2},
    )
    assert check_batch(collate(samples)) == []


def test_fields_have_dtypes_that_every_device_has():
    target = {"boxes": BOXES, "labels": [1, 1], "weight": np.array([0.5, 2])}
    assert (
        DetectionCollate(per_box="weight")([(IMAGE, target)]).extras["weight"].dtype
        == torch.float32
    )
    empty = {"boxes": [], "labels": [], "iscrowd": []}
    assert detection_collate([(IMAGE, empty)]).extras["iscrowd"].dtype == torch.bool


def test_mean_and_std_are_applied_once():
    samples = [(torch.full((3, 8, 8), 255, dtype=torch.uint8), [[1, 1, 5, 5]], [1])]
    batch = DetectionCollate(mean=(0.5, 0, 1), std=(0.25, 1, 1))(samples)
    for images in (batch.images, batch.to(torch.float64).images, batch.to_torchvision()[0]):
        assert images[0][:, 0, 0].tolist() == [2, 1, 0]
    plain = detection_collate(samples)
    assert torch.equal(batch.to_detr()["pixel_values"], plain.to_detr()["pixel_values"])
    assert batch.show() == plain.show()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mean": 0.5}, "both"),
        ({"mean": 0.5, "std": 0}, "above 0"),
        ({"mean": (0.5, 0.5), "std": (1, 1)}, "3 channels"),
        ({"mean": (123, 116, 103), "std": (58, 57, 57)}, "Divide mean and std by 255"),
    ],
)
def test_a_wrong_mean_or_std_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        DetectionCollate(**options)([IMAGE])
