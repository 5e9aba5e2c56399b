import copy
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from lit_collate import BatchError, DataWarning, DetectionCollate, detection_collate

IMAGE = torch.zeros(3, 40, 60, dtype=torch.uint8)
BOX = [10, 10, 20, 30]


def one(boxes=(BOX,), labels=None, image=IMAGE, **fields):
    labels = [1] * len(boxes) if labels is None else labels
    return image, {"boxes": boxes, "labels": labels, **fields}


def test_pads_images_and_boxes():
    batch = detection_collate([one([BOX, BOX], [3, 0]), one([], image=IMAGE[:, :20, :30])])
    images, boxes, labels, mask = batch
    assert len(batch) == 2
    assert images.shape == (2, 3, 40, 60) and images.is_contiguous()
    assert (images[1, :, 20:] == 114).all() and (images[1, :, :20, :30] == 0).all()
    assert boxes.tolist() == [[BOX, BOX], [[0] * 4] * 2]
    assert labels.tolist() == [[3, 0], [-1, -1]]
    assert mask.tolist() == [[True, True], [False, False]]
    assert batch.original_sizes.tolist() == [[40, 60], [20, 30]]


def test_every_sample_form():
    array = np.zeros((40, 60, 3), np.uint8)
    samples = [
        one(),
        (array, np.array([BOX]), [1]),
        {"image": Image.fromarray(array), **one()[1]},
        (IMAGE, "text"),
        IMAGE,
    ]
    batch = detection_collate(samples)
    assert batch.boxes[:3, 0].tolist() == [BOX] * 3
    assert batch.labelled.tolist() == [True, True, True, False, False]
    assert batch.meta["target"] == [None, None, None, "text", None]


@pytest.mark.parametrize(
    "boxes", [[], None, torch.zeros(0), np.zeros((0, 4)), torch.zeros(1, 0), [[]]]
)
@pytest.mark.parametrize("others", [0, 1])
def test_spellings_of_no_boxes(boxes, others):
    batch = DetectionCollate(32)([one(boxes, []), (IMAGE, {"image_id": "a"}), *[one()] * others])
    assert batch.boxes.shape == (2 + others, 1, 4)
    assert (batch.boxes.dtype, batch.labels.dtype) == (torch.float32, torch.int64)
    assert batch.mask.sum() == others and batch.labelled.all()


@pytest.mark.parametrize("box", [torch.tensor([10, 10, 12, 12]), np.array([[10, 10, 12, 12.0]])])
def test_boxes_become_float32_before_scaling(box):
    batch = DetectionCollate(30)([(torch.zeros(3, 100, 100), box, 1)])
    assert torch.equal(batch.boxes, torch.tensor([[[3, 3, 3.6, 3.6]]]))


@pytest.mark.parametrize(
    ("box_format", "given"),
    [
        ("xywh", [6, 10, 24, 20]),
        ("cxcywh", [18, 20, 24, 20]),
        ("xyxyn", [0.1, 0.25, 0.5, 0.75]),
        ("xywhn", [0.1, 0.25, 0.4, 0.5]),
        ("cxcywhn", [0.3, 0.5, 0.4, 0.5]),
        ("xyxyn", tv_tensors.BoundingBoxes([6, 10, 24, 20], format="XYWH", canvas_size=(40, 60))),
    ],
)
def test_box_formats(box_format, given):
    batch = DetectionCollate(box_format=box_format)([one(given, [1])])
    assert batch.boxes.flatten().tolist() == pytest.approx([6, 10, 30, 30])


def test_fields_lose_the_same_row_and_area_follows_the_resize():
    sample = one(
        [[5, 5, 9, 5], BOX], [1, 2], iscrowd=[1, 0], area=[0, 200], weight=[0.5, 2.0], pair=[7, 8]
    )
    with pytest.warns(DataWarning, match="zero width"):
        batch = DetectionCollate(30, per_box=["weight"])([sample])
    assert batch.labels.tolist() == [[2]]
    assert {k: v.tolist() for k, v in batch.extras.items()} == {
        "area": [[50]],
        "iscrowd": [[0]],
        "weight": [[2]],
    }
    assert batch.meta == {"pair": [[7, 8]]}
    assert batch.changes == {"empty": 1}


def test_a_one_element_id_is_per_image():
    batch = detection_collate([one(image_id=torch.tensor([7])), one(image_id="b")])
    assert batch.ids == [7, "b"] and not batch.extras


@pytest.mark.parametrize("size", [None, 32])
@pytest.mark.parametrize("mode", ["letterbox", "stretch", "crop"])
def test_odd_images_give_an_rgb_batch(size, mode):
    images = [Image.new(kind, (9, 7), "white") for kind in ("L", "RGBA", "P", "RGB", "CMYK")]
    images += [Image.new("RGB", (3000, 1)), Image.new("RGB", (1, 1)), np.zeros((5, 5), np.uint8)]
    batch = DetectionCollate(size, mode)(images)
    assert batch.images.shape[:2] == (8, 3) and batch.images.dtype == torch.uint8
    assert (batch.images[:4, :, 0, 0] == 255).all()


def test_a_box_under_a_pixel_is_kept_unless_asked():
    sample = one([[10, 10, 11, 11]])
    assert DetectionCollate(8)([sample]).mask.sum() == 1
    assert DetectionCollate(8, min_box_size=1)([sample]).changes == {"small": 1}


@pytest.mark.parametrize("size", [32, (32, 32), [32], np.int64(32)])
def test_spellings_of_size(size):
    assert DetectionCollate(size)([(IMAGE, 3)]).images.shape == (1, 3, 32, 32)


@pytest.mark.parametrize(
    "options",
    [{"size": s} for s in (0, 2.5, "32", True, (1, 2, 3), ((3, 3), (3, 3)), [])]
    + [{"mode": "pad"}, {"max_boxes": 0}, {"box_format": "yxyx"}, {"output": "list"}],
)
def test_arguments_are_refused_at_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DetectionCollate(**options)


@pytest.mark.parametrize(
    ("box", "words"),
    [
        ([30, 20, 10, 10], 'box_format="xywh"'),
        ([1, 1, np.nan, 5], "NaN"),
        ([100, 90, 120, 99], "without its boxes"),
    ],
)
def test_bad_boxes_raise_or_drop(box, words):
    samples = [one(), one([box], image_id="x")]
    with pytest.raises(BatchError, match=rf"(?s)sample 1 \(id 'x'\).*{words}"):
        detection_collate(samples)
    batch = DetectionCollate(on_bad_box="drop")(samples)
    assert batch.mask.sum() == 1 and batch.changes == {"invalid": 1}


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        (one(labels=[1, 2]), "1 box and 2 labels"),
        (one(labels=["cat"]), "not numbers"),
        (one(labels=[1.5]), "whole class numbers"),
        (one([[1, 2, 3, 4, 5]]), "shape"),
        (one([BOX] * 3), "max_boxes=2"),
        (one(difficult=[0, 1]), "difficult"),
        (one(masks=torch.zeros(1, 5, 5)), "masks of shape"),
        (one(image=torch.zeros(40, 60, 3)), "channels last"),
        (one(image=IMAGE.float()), "torch.float32"),
        (one(image="a.jpg"), "a str"),
        ((IMAGE, {"bboxes": [BOX]}), "Rename"),
        (one(area=[3]), "area"),
    ],
)
def test_malformed_samples_are_named(sample, words):
    with pytest.raises(BatchError, match=words) as caught:
        DetectionCollate(max_boxes=2)([one(), sample])
    assert "sample 1" in str(caught.value) or words == "area"


@pytest.mark.parametrize("workers", [0, 2])
def test_changes_are_counted_and_said_once(workers):
    loader = DataLoader(
        [one([[-5, 10, 20, 50]])] * 8, 2, num_workers=workers, collate_fn=DetectionCollate()
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        batches = list(loader)
    assert [batch.changes for batch in batches] == [{"clipped": 2}] * 4
    assert batches[0].boxes[0].tolist() == [[0, 10, 20, 40]]
    assert sum(issubclass(warning.category, DataWarning) for warning in caught) == 1


def test_a_workers_error_keeps_its_type_and_code():
    with pytest.raises(BatchError, match="x2 < x1") as caught:
        list(DataLoader([one([[30, 20, 10, 10]])], num_workers=1, collate_fn=detection_collate))
    assert caught.value.code == "box-inverted"


def test_torchvision_output_through_workers():
    collate = pickle.loads(pickle.dumps(DetectionCollate(30, output="torchvision")))
    images, targets = next(
        iter(DataLoader([one(image_id="a"), one([])], 2, num_workers=1, collate_fn=collate))
    )
    assert images[0].dtype == torch.float32 and images[0].max() == pytest.approx(114 / 255)
    assert [target["boxes"].tolist() for target in targets] == [[[5, 5, 10, 15]], []]
    assert targets[0]["image_id"] == "a"


def test_one_tensor_of_a_batch_needs_a_descriptor():
    shared = []

    class Counting(ForkingPickler):
        def persistent_id(self, value):
            shared.extend([value] * torch.is_tensor(value))
            return "tensor" if torch.is_tensor(value) else None

    extra = {name: torch.tensor([1]) for name in ("area", "iscrowd", "image_id", "weather")}
    batch = detection_collate([one(**extra)] * 16)
    Counting.dumps(batch)
    assert len(shared) == 1
    assert torch.equal(copy.deepcopy(batch).meta["weather"][3], extra["weather"])
