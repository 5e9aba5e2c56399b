"""Batches against the model, the dataset and the other stages, and failures at later steps."""

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from lit_collate import (
    BatchError,
    BatchValidator,
    DataWarning,
    DetectionCollate,
    DetectionModule,
    build_detector,
)
from tests.support.datasets import folder_of
from tests.support.faults import sound
from tests.support.frameworks import Detecting, Ignoring, batches, unzip
from tests.support.lightning import Given, painted_samples, trainer


def rcnn(kind=FasterRCNN, **options):
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    few = {"rpn_post_nms_top_n_train": 4, "rpn_post_nms_top_n_test": 4, "min_size": 64}
    return Detecting(kind(backbone, 3, rpn_anchor_generator=anchors, **few | options))


def changed(image=lambda x: x, **fields):
    images, targets = sound()
    targets = [{**t, **{name: fields[name](t[name]) for name in fields}} for t in targets]
    return [image(x) for x in images], targets


@pytest.mark.parametrize(
    ("batch", "kind", "code"),
    [
        (changed(lambda x: (x * 255).byte()), FasterRCNN, "image-dtype"),
        (changed(torch.Tensor.double), FasterRCNN, "image-dtype"),
        (changed(torch.Tensor.numpy), FasterRCNN, "image-dtype"),
        (changed(lambda x: torch.cat([x, x[:1]])), FasterRCNN, "image-channels"),
        (changed(boxes=torch.Tensor.numpy), FasterRCNN, "box-dtype"),
        (changed(labels=lambda _: None), FasterRCNN, "field-missing"),
        (changed(), MaskRCNN, "field-missing"),
    ],
)
def test_what_the_model_would_raise_on_is_named_before_the_step(batch, kind, code, fit):
    with pytest.raises((TypeError, RuntimeError, AssertionError, ValueError, AttributeError)):
        rcnn(kind)(batch)
    with pytest.raises(BatchError, match="1 problem") as caught:
        fit(batches(batch), model=rcnn(kind))
    assert caught.value.code == code
    assert fit(batches(batch)).passed


def test_what_the_model_takes_passes(fit):
    assert fit(batches(changed(lambda x: x[:1])), model=rcnn()).passed
    in_255 = rcnn(image_mean=[124, 116, 104], image_std=[58, 57, 57])
    assert fit(batches(changed(lambda x: x * 255)), model=in_255).passed


def test_a_format_that_the_model_would_misread_is_not_let_pass(fit):
    with pytest.raises(BatchError, match="as xyxyn, and the model reads all boxes as corners"):
        fit(batches(changed(boxes=lambda boxes: boxes / 128)), model=rcnn(), box_format="xyxyn")


def test_half_precision_is_named_when_the_model_raises_on_it(fit):
    with pytest.raises(RuntimeError, match=r"\[image-dtype\].*float16"):
        fit(batches(changed(torch.Tensor.half)), model=rcnn())


class DropsAlpha(Detecting):
    def forward(self, batch):
        return super().forward(([image[:3] for image in batch[0]], batch[1]))


def test_a_step_that_drops_a_channel_is_not_stopped(fit):
    rgba = changed(lambda x: torch.cat([x, x[:1]]))
    assert fit(batches(rgba), model=DropsAlpha(rcnn().detector)).passed


def to_unit_range(images):
    return [image / 255 for image in images]


class Converting(Detecting):
    def forward(self, batch):
        return super().forward((to_unit_range(batch[0]), batch[1]))


def test_a_step_that_converts_the_batch_is_not_stopped(fit):
    model = Converting(rcnn().detector)
    assert fit(batches(changed(lambda x: (x * 255).byte())), model=model).passed
    with pytest.raises(RuntimeError, match=r"(?s)BatchValidator: .*\[image-channels\]"):
        fit(batches(changed(lambda x: torch.cat([x, x[:1]]))), model=model)


def test_a_stock_detector_that_enlarges_small_images(fit):
    outcome = fit(batches(sound()), model=rcnn(min_size=256))
    assert "[model-size] the model enlarges images of (64, 128) to (256, 512)" in outcome.warnings


def test_a_model_validated_at_another_size_than_it_was_built_for():
    model = DetectionModule(build_detector("fcos_tiny", 4, 64))
    with pytest.warns(DataWarning, match=r"\[model-size\].*\(64, 64\) and gets \(320, 320\)"):
        data = Given(val=painted_samples(2), size=320)
        trainer(callbacks=BatchValidator()).validate(model, data, verbose=False)


def test_training_and_validation_that_differ(fit):
    normalised = changed(lambda x: (x - 0.45) / 0.22)
    outcome = fit(batches(normalised), batches(sound()))
    assert "[stage-mismatch] pixels are normalised in training and in 0..1" in outcome.warnings
    larger = batches(changed(lambda x: x.repeat(1, 3, 3)))
    assert "at (192, 384) in validation" in fit(batches(sound()), larger).warnings
    assert fit(batches(sound()), larger, rcnn()).passed  # it resizes both to one size


class Labelled(torch.utils.data.Dataset):
    def __init__(self, labels, classes=None):
        self.labels, self.classes = labels, classes

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        boxes, labels = torch.tensor([[4.0, 4, 30, 20]]), torch.tensor([self.labels[i]])
        return torch.rand(3, 64, 64), {"boxes": boxes, "labels": labels, "image_id": f"n{i}"}


def loader(dataset):
    return DataLoader(dataset, 2, collate_fn=unzip)


@pytest.mark.parametrize("classes", [["cat", "dog", "owl"], ["bg", "cat", "dog", "owl"], None])
def test_a_label_that_the_model_lacks_stops_the_first_step(classes, fit):
    with pytest.raises(BatchError, match=r"batch 0:\n\[classes-differ\] sample 19 .*use 4"):
        fit(loader(Labelled([1] * 19 + [3], classes)), model=rcnn())


def test_declared_counts_that_differ_only_warn(fit):
    for classes in (["cat", "dog", "owl"], ["cat"]):
        assert "[classes-differ]" in fit(loader(Labelled([1] * 4, classes)), model=rcnn()).warnings


def test_a_rare_label_is_found_from_the_annotations(tmp_path, monkeypatch, fit):
    monkeypatch.setattr("lit_collate.checks.dataset_checks._MAX_SEARCHED_ON_SUSPICION", 0)
    dataset = folder_of(tmp_path, *["cat"] * 8, "dog", "owl", count=10)
    collate = DetectionCollate(64, output="torchvision")
    joined = ConcatDataset([Subset(dataset, [0, 1, 2]), Subset(dataset, [3, 9, 4])])
    with pytest.raises(BatchError, match=r"sample 4 \(id 'owl9'\)"):
        fit(DataLoader(joined, 2, collate_fn=collate), num_classes=3)
    without = DataLoader(Subset(dataset, range(9)), 2, collate_fn=collate)
    assert "[classes-differ]" in fit(without, num_classes=3, ignore=["image-flat"]).warnings


def test_a_label_with_two_meanings(fit):
    both, dogs = Labelled([1, 2], ["cat", "dog"]), Labelled([1, 1], ["dog"])
    with pytest.raises(BatchError, match="training batch 0:\n.*label 1 is '(cat|dog)' in"):
        fit(loader(both), loader(dogs))
    with pytest.raises(BatchError, match="'cat' in part 0 of training and 'dog' in part 1"):
        fit(loader(ConcatDataset([both, dogs])))
    assert fit(loader(both), loader(Labelled([1, 1], ["__background__", "cat"]))).passed


def test_a_later_error_gains_the_batchs_ids_and_problems(fit):
    flat = changed(boxes=lambda boxes: boxes[:, [0, 1, 0, 3]])
    words = r"(?s)positive height.*training batch 13\. Its ids are \['id0', 'id1'\].*\[box-empty\]"
    with pytest.raises(AssertionError, match=words):
        fit(batches(*[sound()] * 13, flat), model=rcnn())


class Diverging(Ignoring):
    def forward(self, batch):
        return super().forward(batch) * batch[0][0].sum() * batch[1][0].get("gain", 1)


def test_a_loss_that_stops_being_finite(fit):
    bad = changed(lambda x: x * torch.nan)
    said = fit(batches(sound(), bad, bad), model=Diverging()).warnings
    assert said.count("[loss-not-finite] the loss is nan in training batch 1") == 1
    assert "'id1'" in said and "[image-not-finite]" in said and "batch 2" not in said
    images, targets = sound()
    targets[0]["gain"] = torch.inf
    assert "learning rate" in fit(batches(sound(), (images, targets)), model=Diverging()).warnings
