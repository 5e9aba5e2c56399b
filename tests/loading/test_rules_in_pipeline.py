"""What the pipeline refuses with no validator, and the valid samples that look alike."""

import json

import albumentations as A
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader
from torchvision.transforms import v2

import lit_collate as lc
from fastai_ext import DetectionDataLoaders
from lit_collate.io.dataset import index_subset
from lit_collate.io.packed_items import pack_item, unpack_item
from tests.support.files import put_image
from tests.support.lightning import Given, painted_samples

IMAGE = (torch.arange(3 * 40 * 60) % 251).reshape(3, 40, 60).byte()
SPECK = [0.2, 0.2, 0.5, 0.5]
NORMALISE = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.25])])
MILD = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.2], [1])])


def sample(*boxes, **others):
    return IMAGE, {"boxes": list(boxes), "labels": [1] * len(boxes), **others}


def in_collate(samples, **options):
    return list(DataLoader(samples, 2, collate_fn=lc.DetectionCollate(32, **options)))


def in_lightning(samples, **options):
    data = Given(train=samples, val=samples, **{"size": 32, "batch_size": 2, **options})
    return [*data.train_dataloader(), *data.val_dataloader()]


def in_fastai(samples, **options):
    dls = DetectionDataLoaders.from_dsets(samples, samples, size=32, bs=2, num_workers=0, **options)
    return [*dls.train, *dls.valid]


everywhere = pytest.mark.parametrize("load", [in_collate, in_lightning, in_fastai])


def refusal(load, *arguments, **options):
    with pytest.raises(lc.BatchError) as caught:
        load(*arguments, **options)
    return caught.value.code


@everywhere
@pytest.mark.parametrize(
    ("bad", "options", "code"),
    [
        (sample([0.1, 0.2, 0.8, 0.9]), {}, "box-normalised"),
        (sample([0.7, 0.7, 0.5, 0.2]), {"box_format": "xywh"}, "box-normalised"),
        (sample([0.7, 0.7, 0.5, 0.2]), {"on_bad_box": "drop"}, "box-normalised"),
        (sample([30, 10, 55, 25]), {"box_format": "xywh"}, "box-outside"),
        (sample([9, 9, 180, 20]), {}, "box-outside"),
        ((IMAGE, {"gt": [[1, 5, 5, 20, 20]]}), {}, "boxes-not-read"),
    ],
)
def test_a_misread_part_of_a_joined_dataset_is_refused(load, bad, options, code):
    joined = ConcatDataset([[sample([5, 5, 20, 20])] * 3, [bad]])
    assert refusal(load, joined, **options) == code


@everywhere
@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_valid_samples_that_look_alike_are_quiet(load):
    left_by_a_crop, background = sample([0, 0, 0.5, 0.7]), (IMAGE, {"image_id": 3})
    load([left_by_a_crop, background, sample([5, 5, 70, 20]), sample([5, 5, 5, 9])])
    load([sample([9, 9, 180, 20])] * 2, on_bad_box="drop")


def with_boxes(root, boxes):
    images = [{"id": i, "file_name": f"{i}.jpg"} for i in range(len(boxes))]
    rows = [{"id": i, "image_id": i, "category_id": 1, "bbox": b} for i, b in enumerate(boxes)]
    for image in images:
        put_image(root / image["file_name"])
    coco = {"images": images, "annotations": rows, "categories": [{"id": 1, "name": "a"}]}
    (root / "coco.json").write_text(json.dumps(coco))
    return lc.read_dataset(root)


@everywhere
def test_a_reader_may_give_one_speck_but_not_only_specks(load, tmp_path):
    load(with_boxes(tmp_path / "one", [SPECK, [5, 5, 9, 9]]))
    with pytest.raises(ValueError, match="box-normalised"):
        load(with_boxes(tmp_path / "all", [SPECK, SPECK]))


def test_a_pack_keeps_a_readers_speck(tmp_path):
    images = index_subset(with_boxes(tmp_path, [SPECK, [5, 5, 9, 9]]))
    unpack_item(pack_item(images, 0), None, "letterbox")[0].apply_box_rules()


def test_samples_to_predict_on_need_no_key_for_boxes():
    data = Given(predict=[(IMAGE, {"gt": [[5, 5, 20, 20]]})])
    assert len(next(iter(data.predict_dataloader()))) == 1


def by_hand(image, target):
    return image / 127.5 - 1, target


@everywhere
@pytest.mark.parametrize("augment", [NORMALISE, MILD, A.Compose([A.Normalize()]), by_hand])
def test_normalising_in_training_alone_is_refused(load, augment):
    assert refusal(load, [sample([5, 5, 20, 20])] * 2, augment=augment) == "stage-mismatch"


def test_val_transforms_must_normalise_as_training_does():
    class Normalising(Given):
        def val_transforms(self):
            return NORMALISE

    def first_batch(*arguments, **options):
        data = Normalising(*arguments, train=painted_samples(2), **options)
        return next(iter(data.train_dataloader()))

    assert first_batch(NORMALISE).images.min() < 0
    assert refusal(first_batch) == "stage-mismatch"
    assert refusal(first_batch, NORMALISE, mean=0.5, std=0.25) == "image-range"
    assert refusal(first_batch, v2.ToDtype(torch.float32, scale=True)) == "stage-mismatch"
    assert refusal(first_batch, MILD) == "stage-mismatch"
    first_batch(v2.Compose([v2.ColorJitter(0.4, 0.4), NORMALISE, v2.RandomErasing(1)]))


@pytest.mark.parametrize(
    "flip", [lc.Augment(), v2.RandomHorizontalFlip(1), A.Compose([A.HorizontalFlip(p=1)])]
)
def test_an_array_of_the_images_size_never_stays_behind(flip):
    samples = [sample([5, 5, 20, 20], depth=torch.ones(40, 60))] * 2
    assert refusal(in_collate, samples, augment=flip) == "fields-misaligned"
    (batch, _) = in_lightning(samples * 4, batch_size=8)  # the default flip passes over them
    assert len(batch.boxes.unique(dim=0)) == 1
    in_lightning(samples, augment=lc.Augment(flip=0, hue=0.1))
    in_collate(samples, augment=v2.ColorJitter(0.2))


@everywhere
def test_an_array_with_a_row_for_each_box_never_keeps_a_dropped_row(load):
    dropping = sample([5, 5, 5, 9], [5, 5, 20, 20], weight=torch.tensor([1.0, 2.0]))
    assert (
        refusal(load, [dropping, sample([5, 5, 9, 9], weight=torch.ones(1))]) == "fields-misaligned"
    )
    assert in_collate([dropping], per_box=["weight"])[0].extras["weight"].tolist() == [[2]]
    assert refusal(load, [dropping] * 2) == "fields-misaligned"
    of_the_image = {"orig_size": torch.tensor([40, 60]), "scale_factor": torch.ones(2)}
    load([sample([5, 5, 5, 9], [5, 5, 20, 20], **of_the_image)] * 2, augment=lc.Augment(mosaic=1))


@everywhere
def test_a_transform_must_return_boxes_in_pixels(load):
    def to_unit(image, target):
        return image, {**target, "boxes": target["boxes"] / torch.tensor([60, 40] * 2)}

    assert refusal(load, [sample([5, 5, 20, 20])] * 2, augment=to_unit) == "box-normalised"


@pytest.mark.parametrize(
    "objects",
    [[[5, 5, 20, 5, 20, 20, 9, 9]], [[(5, 5), (20, 5), (9, 9)]], "1 0.5 0.5 0.2 0.2", ["5,5,9,9"]],
)
def test_polygons_and_text_are_no_background(objects):
    other = IMAGE, {"shapes": objects}
    assert refusal(in_collate, [sample([5, 5, 20, 20]), other]) == "boxes-not-read"
    for load in (in_lightning, in_fastai):
        assert refusal(load, [other, sample([5, 5, 20, 20])], classes=["cat"]) == "boxes-not-read"
    in_collate([other])  # it may be for another task
    plain = {"embedding": torch.rand(8), "taken": "2020-01-02 10:20:30", "camera": torch.eye(3)}
    in_collate([sample([5, 5, 20, 20]), (IMAGE, plain)])


def test_a_stale_declared_size_is_refused_only_if_the_boxes_stayed_behind():
    def row(box):
        objects = {"bbox": [box], "category": [0]}
        return {"image": IMAGE, "height": 80, "width": 120, "objects": objects}

    in_collate([row([30, 20, 31, 20])])
    assert refusal(in_collate, [row([30, 20, 40, 30])]) == "wrong-size"
