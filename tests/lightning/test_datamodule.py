import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from lit_collate import (
    BatchError,
    DatasetError,
    DetectionDataModule,
    FolderDataModule,
    SquareResize,
    VOCDataModule,
)
from tests.support.lightning import Given, Recorder, Stream, painted_samples, trainer
from tests.support.paint import assert_on_paint, extent


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize(("workers", "context"), [(None, None), (0, None), (2, "fork")])
def test_all_four_loaders(kind, workers, context):
    samples, model = kind(painted_samples(7)), Recorder()
    data = Given(
        **dict.fromkeys(model.seen, samples), num_workers=workers, multiprocessing_context=context
    )
    run = trainer(num_sanity_val_steps=0)
    for stage in (run.fit, run.test, run.predict):
        stage(model, data)
    assert (
        sorted(model.ids("train"))
        == model.ids("val")
        == model.ids("test")
        == model.ids("predict")
        == list(range(7))
    )
    for batch in (batch for batches in model.seen.values() for batch in batches):
        assert batch.images.dtype == torch.float32
        for image, target in zip(*batch.to_torchvision()):
            assert_on_paint(image, target["boxes"], target["labels"])


def test_threads_workers_and_spawn_give_the_same_batches(shapes):
    def epoch(**options):
        return [
            (b.ids, b.images.sum().item(), b.boxes.tolist())
            for b in VOCDataModule(shapes, 32, 4, seed=1, **options).train_dataloader()
        ]

    assert (
        epoch()
        == epoch(num_workers=0)
        == epoch(num_workers=2)
        == epoch(num_workers=1, multiprocessing_context="spawn")
    )


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(32), v2.SanitizeBoundingBoxes()]),
        v2.Compose(
            [
                v2.RandomIoUCrop(),
                v2.SanitizeBoundingBoxes(
                    labels_getter=lambda s: (s[1]["labels"], s[1]["difficult"])
                ),
            ]
        ),
        v2.Compose([v2.RandomZoomOut(side_range=(1, 1.5)), SquareResize(64, "crop")]),
        v2.RandomCrop(32),
    ],
    ids=["sanitiser", "own-getter", "square-resize", "no-sanitiser"],
)
def test_every_field_follows_an_augmentation(transform):
    samples = painted_samples(30, count=3, size=(70, 100))
    for image, target in samples:
        points = torch.cat([target["boxes"][:, None, :2], torch.full((3, 1, 1), 2.0)], 2)
        target.update(
            difficult=torch.tensor([0, 1, 0]),
            weight=target["labels"] * 10,
            masks=image > 0,
            keypoints=points,
        )
    for batch in Given(transform, train=samples, per_box=["weight"], seed=0).train_dataloader():
        assert batch.mask.sum() + batch.changes.get("cut", 0) == 3 * len(batch)
        for image, target in zip(*batch.to_torchvision()):
            assert torch.equal(target["difficult"] == 1, target["labels"] == 2)
            assert torch.equal(target["weight"], target["labels"] * 10)
            assert target["keypoints"].shape == (len(target["labels"]), 1, 3)
            for box, mask, label in zip(target["boxes"], target["masks"], target["labels"]):
                if (box[2:] - box[:2]).min() > 3:
                    assert np.abs(extent(mask) - box.numpy()).max() <= 1.5
                    assert np.abs(extent(image[label - 1] > 0.5) - box.numpy()).max() <= 1.5


def test_a_transform_that_filters_blindly_is_refused():
    def keep_first(image, target):
        return image, {**target, "boxes": target["boxes"][:1], "labels": torch.tensor([1])}

    samples = [
        (image, {**target, "weight": [0, 1]}) for image, target in painted_samples(2, count=2)
    ]
    with pytest.raises(BatchError, match="count-mismatch.*weight"):
        list(Given(keep_first, train=samples, per_box=["weight"]).train_dataloader())


@pytest.mark.parametrize("workers", [0, 2])
def test_draws_differ_for_every_sample_and_epoch(workers):
    def mark(image, target):
        return image, {**target, "draw": (torch.rand(()).item(), np.random.rand())}

    data = Given(mark, train=painted_samples(8), num_workers=workers)
    trainer(max_epochs=3).fit(model := Recorder(), data)
    draws = [draw for batch in model.seen["train"] for draw in batch.meta["draw"]]
    assert [len(set(column)) for column in zip(*draws)] == [24, 24]
    assert model.ids("train")[:8] != model.ids("train")[8:16]


def test_crowds_are_left_out_of_training_only():
    samples = [
        (image, {**target, "iscrowd": [1, 0], "difficult": [0, 1]})
        for image, target in painted_samples(4, count=2)
    ]
    data = Given(train=samples, val=samples)
    assert next(iter(data.train_dataloader())).labels.tolist() == [[2]] * 4
    assert next(iter(data.val_dataloader())).labels.tolist() == [[1, 2]] * 4


@pytest.mark.parametrize("kind", [list, Stream])
def test_no_training_batch_of_one(kind):
    assert [len(batch) for batch in Given(train=kind(painted_samples(9))).train_dataloader()] == [
        4,
        4,
    ]


@pytest.mark.parametrize("output", ["padded", "torchvision"])
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("bf16-true", torch.bfloat16),
        ("16-true", torch.float16),
        ("64-true", torch.float64),
        ("bf16-mixed", torch.float32),
    ],
)
def test_boxes_reach_the_model_exactly(precision, dtype, output):
    box = [301, 499, 302, 500.5]
    data = Given(
        val=[(torch.zeros(3, 512, 512, dtype=torch.uint8), [box], [1])], size=512, output=output
    )
    trainer(precision=precision).validate(model := Recorder(), data, verbose=False)
    images, targets = (
        model.seen["val"][0] if output == "torchvision" else model.seen["val"][0].to_torchvision()
    )
    assert images[0].dtype == dtype
    assert targets[0]["boxes"].dtype == torch.float32 and targets[0]["boxes"].tolist() == [box]


def test_lightning_infers_the_batch_size_and_the_models_hook_runs():
    class Logs(Recorder):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch.meta["dtype"] = batch.images.dtype
            return batch

        def validation_step(self, batch, batch_idx):
            assert batch.meta["dtype"] == torch.float32
            self.log("size", float(len(batch)), on_epoch=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*infer the `batch_size`")
        (result,) = trainer().validate(
            Logs(), Given(val=painted_samples(10), batch_size=8), verbose=False
        )
    assert result["size"] == pytest.approx((8 * 8 + 2 * 2) / 10)


def test_max_boxes_compiles_once():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    def step(batch):
        return batch.images.float().mean() + (batch.boxes * batch.mask[..., None]).sum()

    results = [
        step(batch) for batch in Given(train=painted_samples(14), max_boxes=5).train_dataloader()
    ]
    assert len(results) == 3 and len(graphs) == 1


class TakesAPath(DetectionDataModule):
    def __init__(self, folder: Path, classes):
        super().__init__(size=32, num_workers=0)
        self.save_hyperparameters("folder")
        self.classes = classes

    def build_dataset(self, split):
        return painted_samples(2) if split == "train" else None


def test_checkpoints_load_with_weights_only_and_check_the_classes(tmp_path):
    run = trainer()
    run.fit(Recorder(), TakesAPath(tmp_path, ["bg", "a", "b", "c"]))
    run.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt", weights_only=True)["TakesAPath"]["classes"][1:] == [
        "a",
        "b",
        "c",
    ]
    with pytest.raises(DatasetError, match=r"classes-differ.*classes=\['a', 'b', 'c'\]"):
        trainer(max_epochs=2).fit(
            Recorder(), TakesAPath(tmp_path, ["bg", "b", "a", "c"]), ckpt_path="last.ckpt"
        )


@pytest.mark.parametrize("kind", [FolderDataModule, VOCDataModule])
def test_folder_modules_come_back_from_a_checkpoint(shapes, kind):
    run = trainer()
    run.fit(Recorder(), kind(shapes, (32, 48), 5, splits={"train": "trainval"}))
    run.save_checkpoint("last.ckpt")
    data = kind.load_from_checkpoint("last.ckpt")
    assert (
        len(data.get_dataset("train")) == 19
        and data.get_dataset("val") is None
        and data.num_classes == 4
    )
    assert next(iter(data.test_dataloader())).images.shape == (3, 3, 32, 48)
    assert data.show_batch().width > 256


def test_a_version_1_state_opens():
    place = {"epoch": 2, "batches": 1, "images_a_step": 4}
    state = {"version": 1, "classes": ["-", "a"], "seed": 7, "place": place}
    data = Given(train=painted_samples(2))
    data.load_state_dict(state)
    saved = data.state_dict()
    assert data.num_classes == 2 and saved.pop("split")["has_old_split"]
    assert saved == {**state, "version": 2}


def test_a_flip_after_the_data_sets_own_letterbox_hides_no_object_from_detr():
    samples = [SquareResize(64)(sample) for sample in painted_samples(8, size=(120, 40), count=1)]
    for batch in Given(train=samples, seed=0).train_dataloader():
        painted = batch.images[:, 0] > 200
        assert batch.to_detr()["pixel_mask"][painted].all()


def test_a_missing_split_is_named():
    with pytest.raises(DatasetError, match="missing-split.*'test'"):
        Given(train=painted_samples(2)).test_dataloader()
