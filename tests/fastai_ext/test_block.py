"""`SafeBBoxBlock` under fastai's transforms."""

import warnings

import numpy as np
import pytest
import torch
from fastai.vision import all as fa

from fastai_ext import DetectionDataLoaders, SquareResize
from fastai_ext.batches import size_of, to_targets
from lit_collate import BatchError, DataWarning, FolderDataModule, check_batch
from lit_collate.structures.boxes import visible_bounds
from lit_collate.structures.carrier import find_records
from tests.support.fastai import loaders, painted_items
from tests.support.paint import assert_all_paint_is_boxed, assert_on_paint

ZEROS = {"pad_mode": "zeros"}
SQUISH = fa.Resize(96, "squish")


def augmented(**options):
    return fa.aug_transforms(max_lighting=0, **ZEROS, **options)


AUGMENTATIONS = {  # item transforms, batch transforms, tolerance in pixels
    "none": (None, None, 0.01),
    **{mode: (SquareResize(80, mode), None, 1) for mode in ("letterbox", "stretch", "crop")},
    **{
        f"Resize {m}": (fa.Resize((64, 80), m, **ZEROS), None, 1) for m in ("crop", "pad", "squish")
    },
    "RandomResizedCrop": (fa.RandomResizedCrop(64, min_scale=0.3), None, 1),
    "RandomCrop": (fa.RandomCrop(40), None, 1),
    "CropPad": (fa.CropPad((70, 90)), None, 1),
    "crop, then pad": ([fa.CropPad(40), fa.Resize((40, 80), "pad", **ZEROS)], None, 1),
    "FlipItem": ([fa.FlipItem(), SquareResize(80)], None, 1),
    "DihedralItem": ([fa.DihedralItem(), fa.Resize(64)], None, 1),
    "Dihedral": (SQUISH, fa.Dihedral(), 1),
    "min_scale": (SQUISH, augmented(size=48, min_scale=0.75), 1.5),
    "RandomResizedCropGPU": (SQUISH, fa.RandomResizedCropGPU((64, 96), min_scale=0.2), 1),
    "zoom": (SQUISH, fa.Zoom(0.6, 2.0, p=1, **ZEROS), 1),
    "rotate": (fa.Resize((64, 96), "squish"), fa.Rotate(60, p=1, **ZEROS), 2.5),
    "warp": (SQUISH, fa.Warp(0.3, p=1, **ZEROS), 2.5),
    "aug_transforms": (SQUISH, augmented(max_zoom=1.6, size=64), 2.5),
}


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_boxes_stay_on_their_paint(name):
    item_tfms, batch_tfms, tolerance = AUGMENTATIONS[name]
    fa.set_seed(0)
    dls = loaders(painted_items(24), item_tfms, batch_tfms, bs=8)
    for batch in (*dls.train, *dls.train, next(iter(dls.valid))):
        images, boxes, labels = batch
        assert [type(part) for part in (batch, *batch)] == [
            tuple,
            fa.TensorImage,
            fa.TensorBBox,
            fa.TensorMultiCategory,
        ]
        assert labels.dtype == torch.int64 and boxes.abs().max() <= 1
        assert not boxes.as_subclass(torch.Tensor)[labels.as_subclass(torch.Tensor) == 0].any()
        assert [found for found in check_batch(batch, 4) if found.severity == "error"] == []
        for image, target in zip(images, to_targets(boxes, labels, size_of(images))):
            assert_on_paint(image, target["boxes"], target["labels"], tolerance)


def test_a_rotated_rectangle_beside_a_corner_is_out_of_view():
    beside = torch.tensor([[0.8, 1.6], [1.6, 0.8], [2.0, 1.2], [1.2, 2.0]])
    around = torch.tensor([[0.0, -9], [9, 0], [0, 9], [-9, 0]])
    assert visible_bounds(torch.stack([beside, around]), torch).tolist() == [
        [0, 0, 0, 0],
        [-1, -1, 1, 1],
    ]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("boxes", [[], [[0, 0, 4, 4]]])
def test_a_whole_batch_may_be_empty_or_emptied(boxes, workers):
    items = [
        {"image": np.zeros((90, 90, 3), np.uint8), "boxes": boxes, "names": ["red"] * len(boxes)}
    ] * 4
    dls = loaders(items, fa.CropPad(32), augmented(), num_workers=workers)
    _, padded, labels = next(iter(dls.train))
    assert (
        padded.shape == (4, 1, 4)
        and not padded.any()
        and labels.dtype == torch.int64
        and not labels.any()
    )
    dls.show_batch()


def test_show_batch_draws_real_boxes_in_pixels():
    items = painted_items(2, size=(64, 64), count=1)
    loaders(items, SquareResize(64), bs=2).valid.show_batch()
    x1, y1, x2, y2 = items[0]["boxes"][0]
    patch = fa.plt.gcf().axes[0].patches[-1]
    assert [
        float(v) for v in (*patch.get_xy(), patch.get_width(), patch.get_height())
    ] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=1e-3)


def test_a_users_own_before_batch():
    def reverse(items):
        return items[::-1]

    plain, reversed_ = (
        loaders(painted_items(4), SquareResize(32), before_batch=f).valid.one_batch()
        for f in (None, reverse)
    )
    assert plain[1].flip(0).tolist() == reversed_[1].tolist()
    assert find_records(plain[0]).geometries[::-1] == find_records(reversed_[0]).geometries


@pytest.mark.parametrize(
    ("box", "code"), [([1, 1, np.nan, 9], "box-not-finite"), ([30, 30, 5, 5], "box-inverted")]
)
def test_bad_boxes_raise_or_drop(box, code):
    items = painted_items(4, count=1)
    items[2]["boxes"] = [box]
    with pytest.raises(BatchError) as raised:
        list(loaders(items).valid)
    assert (raised.value.code, raised.value.sample.position) == (code, 2)
    assert loaders(items, on_bad_box="drop").valid.one_batch()[2].tolist() == [[1], [1], [0], [1]]


@pytest.mark.parametrize(
    ("item_tfms", "batch_tfms", "words"),
    [
        (fa.Resize(32), None, "Resize .*SquareResize"),
        (fa.Resize(32, "pad"), fa.aug_transforms(), None),
        ([fa.FlipItem(), SquareResize(32)], [fa.Flip()], None),
    ],
)
def test_harmful_settings_get_one_warning(item_tfms, batch_tfms, words):
    with warnings.catch_warnings(record=True, action="always") as caught:
        loaders(painted_items(4), item_tfms, batch_tfms, quiet=False).valid.new(bs=2)
    found = [
        str(w.message)
        for w in caught
        if w.category is DataWarning and w.message.code == "harmful-transform"
    ]
    assert len(found) == bool(words) and all(fa.re.search(words, text) for text in found)


def test_no_object_is_mirrored_into_the_border():
    zoom = fa.Zoom(0.5, 0.5, p=1)
    dls = loaders(painted_items(4, size=(40, 80)), fa.Resize(80, "pad"), zoom)
    for images, boxes, labels in (*dls.train, *dls.valid):
        for image, target in zip(images, to_targets(boxes, labels, size_of(images))):
            assert_all_paint_is_boxed(image, target["boxes"], target["labels"])
    assert zoom.pad_mode == "reflection"


def test_stock_blocks_are_left_as_they_are():
    dls = loaders(
        painted_items(4, count=2), [fa.FlipItem(1), fa.Resize(32, "squish")], block=fa.BBoxBlock
    )
    assert type(dls.train) is fa.TfmdDL and type(dls.train.after_item) is fa.Pipeline


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("letterbox", {}),
        ("stretch", {"num_workers": 2}),
        ("crop", {}),
        ("letterbox", {"item_tfms": fa.FlipItem(), "cache": True}),
        ("stretch", {"item_tfms": fa.FlipItem()}),
        ("crop", {"item_tfms": fa.FlipItem(), "cache": True}),
    ],
)
def test_validation_batches_equal_lightnings(shapes, mode, options):
    ours = next(iter(FolderDataModule(shapes, 96, mode=mode).val_dataloader()))
    dls = DetectionDataLoaders.from_path(shapes, 96, mode=mode, device="cpu", **options)
    images, boxes, labels = next(iter(dls.valid))
    assert find_records(images).ids == ours.ids and list(dls.vocab) == [
        "#na#",
        "ellipse",
        "rectangle",
        "triangle",
    ]
    assert (images.as_subclass(torch.Tensor) - ours.to(torch.float32).images).abs().mean() < 0.005
    for theirs, target in zip(to_targets(boxes, labels, (96, 96)), ours.to_torchvision()[1]):
        torch.testing.assert_close(
            theirs, {name: target[name] for name in theirs}, atol=0.01, rtol=0
        )


def test_vocab_sets_the_order(shapes):
    dls = DetectionDataLoaders.from_path(
        shapes, 32, vocab=["triangle", "star", "rectangle", "ellipse"]
    )
    default = DetectionDataLoaders.from_path(shapes, 32)
    first, second = (
        [d.vocab[label] for label in d.valid.one_batch()[2].flatten().tolist()]
        for d in (dls, default)
    )
    assert first == second and dls.vocab[1] == "triangle"


@pytest.mark.parametrize("item_tfms", [None, fa.Resize(40, "squish")])
def test_the_records_come_through_workers_and_batch_transforms(shapes, item_tfms):
    def records(workers):
        options = {"batch_tfms": fa.RandomResizedCropGPU(32), "num_workers": workers}
        dls = DetectionDataLoaders.from_path(shapes, 40, 2, item_tfms=item_tfms, **options)
        found = [[find_records(part) for part in batch] for batch in dls.valid]
        return [[(one.ids, one.geometries) for one in batch] for batch in found]

    batches = records(workers=2)
    assert batches == records(workers=0)
    assert all(of_images == of_boxes == of_labels for of_images, of_boxes, of_labels in batches)
    assert [key for (ids, _), *_ in batches for key in ids] == [f"val_000{i}" for i in range(5)]
    assert {one.canvas for (_, geometries), *_ in batches for one in geometries} == {(32, 32)}


def test_a_second_pass_over_images_in_memory_starts_from_new_records():
    items = painted_items(4, size=(64, 64))
    for item in items:
        item["image"] = fa.PILImage.create(item["image"])
    loader = loaders(items, SquareResize(32)).valid
    first, second = (find_records(*loader.one_batch()).geometries for _ in range(2))
    assert first == second and {one.scale for one in first} == {(0.5, 0.5)}
