"""`DetectionModule`'s steps give the same results with either ``output``."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from lit_collate import (
    BatchError,
    BatchValidator,
    DetectionCollate,
    DetectionModule,
    build_detector,
)
from tests.support.lightning import Given, Recorder, painted_samples, trainer


class FindsWhatItSees(DetectionModule):
    def __init__(self):
        super().__init__(build_detector("fcos_tiny", 4, 32))

    def forward(self, batch):
        _, targets = batch.to_torchvision() if hasattr(batch, "to_torchvision") else batch
        return [
            {"boxes": t["boxes"], "labels": t["labels"], "scores": torch.ones(len(t["labels"]))}
            for t in targets
        ]


def wide_samples():
    """A centre crop keeps the first box of each, and loses the second."""
    target = {"boxes": [[130, 10, 170, 50], [5, 10, 45, 50]], "labels": [1, 1]}
    return [(torch.zeros(3, 100, 300), {**target, "image_id": f"n{i}"}) for i in range(4)]


def as_data_module(output):
    samples = wide_samples()
    return {"datamodule": Given(val=samples, predict=samples, size=50, mode="crop", output=output)}


def as_loader(output, workers=0):
    collate = DetectionCollate(50, "crop", output=output)
    return {"dataloaders": DataLoader(wide_samples(), 4, num_workers=workers, collate_fn=collate)}


@pytest.mark.parametrize("output", ["padded", "torchvision"])
@pytest.mark.parametrize("make", [as_data_module, as_loader, lambda output: as_loader(output, 1)])
def test_results_are_in_original_pixels_with_either_output(make, output):
    model, run = FindsWhatItSees(), trainer(callbacks=BatchValidator())
    assert run.validate(model, verbose=False, **make(output))[0]["val_map"] == pytest.approx(6 / 11)
    (found,) = run.predict(model, **make(output))
    assert [one["image_id"] for one in found] == ["n0", "n1", "n2", "n3"]
    assert found[0]["boxes"].tolist() == [[130, 10, 170, 50]]


@pytest.mark.parametrize("make", [as_data_module, as_loader])
def test_a_hook_may_rebuild_and_edit_the_targets(make):
    class Relabels(FindsWhatItSees):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0], [{**t, "labels": t["labels"] + 1} for t in batch[1]]

    assert trainer().validate(Relabels(), verbose=False, **make("torchvision"))[0]["val_map"] == 1
    (found,) = trainer().predict(Relabels(), **make("torchvision"))
    assert (found[0]["image_id"], found[0]["boxes"].tolist()) == ("n0", [[130, 10, 170, 50]])


def test_a_hook_may_rebuild_the_batch_in_another_order():
    class Reverses(FindsWhatItSees):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            images, targets = batch
            copies = [{name: t[name].clone() for name in ("boxes", "labels")} for t in targets]
            return images[::-1], copies[::-1]

    boxes = {"small": [[2, 2, 12, 12]], "large": [[20, 20, 80, 80]]}
    samples = [
        (torch.zeros(3, side, side), {"boxes": boxes[name], "labels": [1], "image_id": name})
        for name, side in (("small", 25), ("large", 100))
    ]
    data = Given(predict=samples, size=50, batch_size=2, output="torchvision")
    (found,) = trainer().predict(Reverses(), datamodule=data)
    assert {one["image_id"]: one["boxes"].tolist() for one in found} == boxes


def test_predicting_on_a_resized_batch_is_refused():
    class Enlarges(FindsWhatItSees):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [image.repeat(1, 2, 2) for image in batch[0]], batch[1]

    with pytest.raises(BatchError, match="batch-moved"):
        trainer().predict(Enlarges(), **as_data_module("torchvision"))


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_torchvision_output_is_restored_under_a_true_precision(precision):
    (found,) = trainer(precision=precision).predict(FindsWhatItSees(), **as_loader("torchvision"))
    assert (found[0]["image_id"], found[0]["boxes"].tolist()) == ("n0", [[130, 10, 170, 50]])


def test_lightning_infers_the_batch_size_of_torchvision_output():
    class Logs(Recorder):
        def validation_step(self, batch, batch_idx):
            images, targets = batch
            assert type(batch) is tuple and set(targets[0]) == {"boxes", "labels", "image_id"}
            self.log("size", float(len(torch.stack(images))), on_epoch=True)

    data = Given(val=painted_samples(10), batch_size=8, output="torchvision")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*infer the `batch_size`")
        (result,) = trainer().validate(Logs(), data, verbose=False)
    assert result["size"] == pytest.approx((8 * 8 + 2 * 2) / 10)


@pytest.mark.parametrize("output", ["padded", "torchvision"])
def test_unlabelled_training_images_are_refused(output):
    with pytest.raises(BatchError, match="unlabelled"):
        trainer().fit(FindsWhatItSees(), Given(train=[torch.zeros(3, 9, 9)] * 2, output=output))
