"""The collate: padding, box formats, settings, and what crosses from a worker."""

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
from torchvision.transforms import v2

from lit_collate import (
    Augment,
    BatchError,
    DataWarning,
    DetectionBatch,
    DetectionCollate,
    detection_collate,
)
from lit_collate.inputs.seeding import seeded
from lit_collate.loading.loaders import augments, pipeline_of
from tests.support.lightning import Given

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


def outcome(collate):
    """All that a setting can change about a batch."""
    boxes = [[10, 10, 11, 12], [20, 15, 30, 25]]
    sample = one(boxes, ["a", "b"], weight=[1, 2], kind=[2, 2])
    with seeded(0), warnings.catch_warnings(action="ignore"):
        try:
            batch = collate([sample] + [None] * collate.skip_none)
        except BatchError as error:
            return error.code
    if not isinstance(batch, DetectionBatch):
        return type(batch)
    return [part.tolist() for part in batch], list(batch.extras), batch.changes


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 8},
        {"mode": "stretch"},
        {"max_boxes": 1},
        {"box_format": "xywh"},
        {"per_box": "weight"},
        {"output": "torchvision"},
        {"min_box_size": 1},
        {"keys": {"labels": "kind"}},
        {"classes": ["b", "a"]},
        {"skip_none": True},
        {"mean": 0.5, "std": 0.5},
        {"augment": Augment(flip=1)},
        {"augment": {"flip": 1}},
        {"augment": v2.RandomVerticalFlip(1)},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_is_assigned_later_takes_effect(settings):
    first = {"size": 16, "classes": ["a", "b"]}
    collate = DetectionCollate(**first)
    before, earlier = outcome(collate), {name: getattr(collate, name) for name in settings}
    for name, value in settings.items():
        setattr(collate, name, value)
    assert outcome(collate) == outcome(DetectionCollate(**first | settings)) != before
    for name, value in earlier.items():
        setattr(collate, name, value)
    assert outcome(collate) == before


@pytest.mark.parametrize(
    ("name", "value"), [("mode", "pad"), ("output", "list"), ("augment", Augment(plain_epochs=1))]
)
def test_a_wrong_setting_that_is_assigned_later_is_refused(name, value):
    collate = DetectionCollate()
    setattr(collate, name, value)
    with pytest.raises(ValueError, match="invalid-argument"):
        collate([one()])


def test_a_setting_that_is_edited_in_place_takes_effect_or_raises():
    collate = DetectionCollate(keys={"labels": "labels"}, classes=["a", "b"])
    collate.keys["labels"] = "kind"
    assert collate([one(kind=[2])]).labels.tolist() == [[2]]
    with pytest.raises(AttributeError):
        collate.classes.append("c")


def test_a_loader_gives_its_pipeline():
    collate = DetectionCollate(8)
    loader, pipeline = DataLoader([one()], collate_fn=collate), collate.pipeline
    list(loader)
    assert pipeline_of(loader) is pipeline and not augments(loader)
    collate.size, collate.augment = 16, v2.RandomVerticalFlip()
    assert pipeline_of(loader).options.canvas == (16, 16) and augments(loader)
    data = Given(train=[one()], val=[one()])
    assert pipeline_of(data.train_dataloader()).training and augments(data.train_dataloader())
    assert not augments(data.val_dataloader())
    assert pipeline_of(DataLoader([one()])) is pipeline_of([]) is None


@pytest.mark.parametrize(
    ("box", "code"),
    [
        ([30, 20, 10, 10], "box-inverted"),
        ([1, 1, np.nan, 5], "box-not-finite"),
        ([100, 90, 120, 99], "box-outside"),
    ],
)
def test_bad_boxes_raise_or_drop(box, code):
    samples = [one(), one([box], image_id="x")]
    with pytest.raises(BatchError) as caught:
        detection_collate(samples)
    assert (caught.value.code, caught.value.sample) == (code, (1, "x"))
    assert code != "box-inverted" or 'box_format="xywh"' in str(caught.value)
    batch = DetectionCollate(on_bad_box="drop")(samples)
    assert batch.mask.sum() == 1 and batch.changes == {"invalid": 1}


@pytest.mark.parametrize(
    ("sample", "code", "fact"),
    [
        (one(labels=[1, 2]), "count-mismatch", "2 labels"),
        (one(labels=[]), "count-mismatch", "keys="),
        (one(labels=["cat"]), "unreadable-sample", "'cat'"),
        (one(labels=[1.5]), "label-dtype", "1.5"),
        (one([[1, 2, 3, 4, 5]]), "box-shape", "(1, 5)"),
        (one([BOX] * 3), "not-stackable", "max_boxes=2"),
        (one(difficult=[0, 1]), "count-mismatch", "difficult"),
        (one(masks=torch.zeros(1, 5, 5)), "unreadable-sample", "(1, 5, 5)"),
        (one(image=torch.zeros(40, 60, 3)), "image-layout", "channels last"),
        (one(image=IMAGE.float()), "not-stackable", "torch.float32"),
        (one(image="a.jpg"), "unreadable-sample", "str"),
        ((IMAGE, {"bboxes": [BOX]}), "unreadable-sample", '"bboxes"'),
        ((IMAGE, [BOX], [1], "a"), "unreadable-sample", "4 parts"),
        (one(area=[3]), "not-stackable", "area"),
    ],
)
def test_malformed_samples_are_named(sample, code, fact):
    with pytest.raises(BatchError) as caught:
        DetectionCollate(max_boxes=2)([one(), sample])
    assert caught.value.code == code and fact in str(caught.value)
    assert caught.value.sample.position == (0 if fact == "area" else 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_changes_are_counted_quietly(workers):
    loader = DataLoader(
        [one([[-5, 10, 20, 50]])] * 8, 2, num_workers=workers, collate_fn=DetectionCollate()
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        batches = list(loader)
    assert [batch.changes for batch in batches] == [{"clipped": 2}] * 4
    assert batches[0].boxes[0].tolist() == [[0, 10, 20, 40]]
    assert sum(issubclass(warning.category, DataWarning) for warning in caught) == 0


def test_a_workers_error_keeps_its_type_and_code():
    with pytest.raises(BatchError) as caught:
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
