"""A user's own dataset in a data module."""

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader
from torchvision.transforms import v2

from lit_collate import (
    BatchError,
    DetectionCollate,
    DetectionModule,
    FolderDataModule,
    SquareResize,
    build_detector,
    detection_collate,
)
from tests.support.datasets import (
    BOXES,
    NAMES,
    coco_detection,
    folder_of,
    hugging_face,
    named_boxes,
    plain_image,
)
from tests.support.lightning import Given, Recorder, Stream, painted_samples, trainer

IMAGE = torch.zeros(3, 32, 32)


def detector():
    return DetectionModule(build_detector("fcos_tiny", 4, 64))


class OwnModule(Recorder):
    def __init__(self):
        super().__init__()
        self.detector = build_detector("fcos_tiny", 4, 64)


@pytest.mark.parametrize(
    ("target", "keys"),
    [
        ({"rects": [[1, 1, 9, 9]], "kinds": [1]}, "'rects', 'kinds'"),
        ({"shapes": "1 1 9 9", "image_id": 3}, "'shapes', 'image_id'"),
        (torch.ones(2, 5), "'target'"),
    ],
)
@pytest.mark.parametrize("way", ["data module", "stream", "plain loader", "own module"])
def test_a_detector_never_trains_on_samples_with_no_boxes_recognised(target, keys, way):
    samples, model = [(IMAGE, target)] * 4, OwnModule() if way == "own module" else detector()
    data = Given(train=Stream(samples) if way == "stream" else samples)
    if way == "plain loader":
        data = DataLoader(samples, 2, collate_fn=detection_collate)
    with pytest.raises(BatchError, match=f"{keys}.*keys="):
        (run := trainer()).fit(model, data)
    assert run.global_step == 0


def test_background_images_with_no_key_for_boxes_train():
    samples = [(IMAGE, {"image_id": i, "weather": "rain"}) for i in range(7)]
    samples.append((IMAGE, {"boxes": [[1, 1, 9, 9]], "labels": [1]}))
    (run := trainer()).fit(detector(), DataLoader(samples, 2, collate_fn=detection_collate))
    assert run.global_step == 4


def test_a_model_that_is_no_detector_trains_on_any_samples():
    trainer().fit(model := Recorder(), Given(train=[(IMAGE, 3)] * 4))
    assert model.seen["train"][0].meta["target"] == [3] * 4


def test_batches_of_nothing_but_none_are_passed_over():
    samples = [*painted_samples(2), *[None] * 14]
    data = Given(train=samples, val=samples, predict=samples, skip_none=True, seed=0)
    (run := trainer()).fit(model := detector(), data)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert [one["image_id"] for batch in run.predict(model, data) for one in batch] == [0, 1]


@pytest.mark.parametrize("output", ["padded", "torchvision"])
@pytest.mark.parametrize("image", [torch.ones(3, 8, 8), torch.full((3, 8, 8), 255).byte()])
def test_mean_and_std_reach_every_split_once(image, output):
    model = Recorder()
    splits = dict.fromkeys(model.seen, [(image, [], [])] * 2)
    data = Given(**splits, size=8, mean=(0.5, 0, 1), std=(0.25, 1, 1), output=output)
    assert next(iter(data.val_dataloader())).images[0, :, 0, 0].tolist() == [2, 1, 0]
    run = trainer(precision="bf16-true")
    for stage in (run.fit, run.test, run.predict):
        stage(model, data)
    for images, *_ in (batches[0] for batches in model.seen.values()):
        assert images[0][:, 0, 0].tolist() == [2, 1, 0]


def test_new_options_come_back_from_a_checkpoint(shapes):
    run = trainer()
    run.fit(Recorder(), FolderDataModule(shapes, 16, mean=0.5, std=0.25, balance=True))
    run.save_checkpoint("last.ckpt")
    data = FolderDataModule.load_from_checkpoint("last.ckpt")
    assert data.balance and next(iter(data.val_dataloader())).images.min() < -1


class Evaluated(Given):
    def val_transforms(self):
        return self.transform


def paint_boxes(batch):
    """A perfect detector of the red rectangle."""
    found = []
    for image in batch.images:
        ys, xs = (image[0] > 200).nonzero().T
        found.append({"boxes": torch.tensor([[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]])})
    return found


@pytest.mark.parametrize(
    "transform",
    [
        v2.Identity(),
        v2.Resize(50),
        v2.Compose([v2.Resize((150, 120)), v2.CenterCrop(100), v2.SanitizeBoundingBoxes()]),
        v2.Pad([20, 5, 0, 9]),
        v2.Compose([v2.Pad(30), SquareResize(90)]),
        lambda image, target: v2.CenterCrop(60)(image, target),
    ],
)
@pytest.mark.parametrize("split", ["val", "predict"])
def test_detections_are_mapped_back_through_val_transforms(transform, split):
    image, box = torch.zeros(3, 80, 120, dtype=torch.uint8), [50, 30, 75, 52]
    image[0, 30:52, 50:75] = 255
    sample = image if split == "predict" else (image, {"boxes": [box], "labels": [1]})
    data = Evaluated(transform, **{split: [sample]}, size=256)
    (batch,) = getattr(data, f"{split}_dataloader")()
    restored = batch.restore(paint_boxes(batch))[0]["boxes"]
    torch.testing.assert_close(restored, torch.tensor([box]).float(), atol=1.3, rtol=0)
    assert batch.original_targets()[0]["boxes"].tolist() == ([box] if split == "val" else [])


@pytest.mark.parametrize("transform", [v2.RandomHorizontalFlip(1), v2.RandomRotation((20, 20))])
def test_val_transforms_that_cannot_be_undone_are_refused(transform):
    with pytest.raises(BatchError, match="val_transforms .* sample 0"):
        list(Evaluated(transform, val=painted_samples(1, count=2)).val_dataloader())


def test_the_metric_goes_by_what_val_transforms_keep_and_relabel():
    def merges(image, target):
        keep = target["labels"] != 1
        return image, {"boxes": target["boxes"][keep], "labels": target["labels"][keep] * 0 + 1}

    samples = painted_samples(1, count=3)
    (batch,) = Evaluated(merges, val=samples).val_dataloader()
    (truth,) = batch.original_targets()
    assert truth["labels"].tolist() == [1, 1]
    assert torch.equal(truth["boxes"], samples[0][1]["boxes"][1:])


@pytest.mark.parametrize("as_list", [False, True])
def test_keys_that_name_a_forms_own_boxes_keep_its_conventions(as_list, tmp_path):
    keys = {"boxes": "objects.bbox", "labels": "objects.category"}
    batch = DetectionCollate(keys=keys)(list(hugging_face(as_list)))
    assert named_boxes([batch], ["", "cat", "dog"]) == (BOXES, NAMES)
    keys = {"boxes": "target.bbox", "labels": "target.category_id"}
    batch = DetectionCollate(keys=keys)(list(coco_detection(tmp_path, (1, 2))))
    assert named_boxes([batch], ["", "cat", "dog"]) == (BOXES, NAMES)


class Wrapper:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, i):
        return self.dataset[i]


def test_validation_follows_the_classes_behind_a_training_wrapper(tmp_path):
    train = Wrapper(folder_of(tmp_path / "a", "cat", "dog"))
    data = Given(train=train, val=folder_of(tmp_path / "b", "dog"))
    data.setup("fit")
    assert data.classes[1:] == ["cat", "dog"]
    assert next(iter(data.val_dataloader())).labels.unique().tolist() == [2]


def test_classes_that_clash_behind_a_wrapper(tmp_path):
    parts = [coco_detection(tmp_path / "a", (1, 2)), coco_detection(tmp_path / "b", (2, 1))]
    for train in (Wrapper(ConcatDataset(parts)), ConcatDataset(map(Wrapper, parts))):
        with pytest.raises(BatchError, match="classes-differ"):
            Given(train=train).train_dataloader()


@pytest.mark.parametrize("label", [0, 3])
def test_a_label_outside_the_given_classes(label):
    with pytest.raises(BatchError, match=f"classes-differ.*label {label}"):
        DetectionCollate(classes=["cat", "dog"])([(plain_image(), [[1, 1, 9, 9]], [label])])


def test_names_without_the_background_never_make_a_class_label_0(tmp_path):
    for val in (folder_of(tmp_path, "cat"), [(plain_image(), [[1, 1, 9, 9]], ["cat"])]):
        data = Given(val=val)
        data.classes = ["cat", "dog"]
        assert next(iter(data.val_dataloader())).labels.unique().tolist() == [1]


def test_boxes_in_two_places():
    row = {**hugging_face()[2], "bboxes": [[5, 5, 9, 9]], "labels": [1]}
    with pytest.raises(BatchError, match='"bboxes" beside its annotations'):
        DetectionCollate()([row])
    assert DetectionCollate(keys={"boxes": "bboxes"})([row]).boxes.tolist() == [[[5, 5, 9, 9]]]


def test_a_coco_transform_that_resizes_the_image_alone(tmp_path):
    dataset = coco_detection(tmp_path)
    for record in dataset.coco.imgs.values():
        record.update(height=30, width=40)
    dataset.transform = v2.Resize((60, 80))
    dataset.transforms = lambda image, target: (dataset.transform(image), target)
    with pytest.raises(BatchError, match="wrong-size"):
        list(Given(val=dataset).val_dataloader())


def test_datasets_with_and_without_areas_share_a_batch(tmp_path):
    batch = DetectionCollate()([coco_detection(tmp_path)[2], hugging_face()[2]])
    assert batch.extras["area"].tolist() == [[50], [81]]


@pytest.mark.parametrize("pixel", [255.0, -2.0])
def test_mean_and_std_on_pixels_that_are_not_in_0_to_1(pixel):
    with pytest.raises(BatchError, match="image-range"):
        DetectionCollate(mean=0.5, std=0.5)([torch.full((3, 8, 8), pixel)])
