"""Batches against the model, the dataset and the other stages, and failures at later steps."""

import lightning as L
import pytest
import torch
from fastai.vision import all as fa
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_convert

import fastai_ext
from lit_collate import (
    BatchError,
    BatchValidator,
    DataWarning,
    DetectionCollate,
    DetectionModule,
    build_detector,
)
from tests.support.datasets import folder_of
from tests.support.fastai import loaders, painted_items
from tests.support.faults import valid_batch
from tests.support.frameworks import Detecting, Ignoring, batches, outcome_of, unzip
from tests.support.lightning import Given, painted_samples, trainer


def rcnn(kind=FasterRCNN, num_classes=3, **options):
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    few = {"rpn_post_nms_top_n_train": 4, "rpn_post_nms_top_n_test": 4, "min_size": 64}
    return Detecting(kind(backbone, num_classes, rpn_anchor_generator=anchors, **few | options))


def changed(image=lambda x: x, **fields):
    images, targets = valid_batch()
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
        (changed(torch.Tensor.half), FasterRCNN, "image-dtype"),
    ],
)
def test_what_the_model_raises_on_is_added_to_its_error(batch, kind, code, fit):
    with pytest.raises(Exception, match=rf"(?s)BatchValidator: .*1 problem:\n\[{code}\]") as caught:
        fit(batches(batch), model=rcnn(kind))
    assert not isinstance(caught.value, BatchError)


UINT8 = changed(lambda x: (x * 255).byte())


class OwnOptimizer(DetectionModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-5)


@pytest.mark.parametrize(
    ("batch", "options", "code"),
    [
        (UINT8, {}, "image-dtype"),
        (changed(labels=lambda _: None), {}, "field-missing"),
        (changed(boxes=lambda boxes: boxes / 128), {"box_format": "xyxyn"}, "box-normalised"),
    ],
)
def test_a_batch_that_goes_straight_in_is_stopped_before_the_step(batch, options, code):
    with pytest.raises(BatchError, match="1 problem") as caught:
        run = trainer(callbacks=BatchValidator(**options))
        run.fit(OwnOptimizer(rcnn().detector), batches(batch))
    assert caught.value.code == code


def test_a_detection_learner_is_stopped_before_the_step_unless_a_callback_may_convert():
    def fit(*callbacks):
        dls = loaders(painted_items(4), fastai_ext.SquareResize(32))
        model = rcnn(num_classes=4, min_size=32, image_mean=[0, 0], image_std=[1, 1]).detector
        cbs = [fastai_ext.BatchValidator(), *callbacks]
        fastai_ext.detection_learner(dls, model, cbs=cbs).fit(1)

    with pytest.raises(BatchError, match="image-channels"):
        fit()
    with pytest.raises(RuntimeError, match=r"(?s)BatchValidator: .*image-channels"):
        fit(fa.Callback(before_batch=lambda callback: None))


class ConvertingStep(DetectionModule):
    def training_step(self, batch, batch_idx):
        return super().training_step((to_unit_range(batch[0]), batch[1]), batch_idx)


class ConvertingCallback(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0][:] = to_unit_range(batch[0])


class ConvertingWrapper(Detecting):
    def forward(self, images, targets):
        return self.detector(to_unit_range(images), targets)


@pytest.mark.parametrize(
    ("build", "callbacks"),
    [
        (ConvertingStep, []),
        (DetectionModule, [ConvertingCallback()]),
        (lambda detector: DetectionModule(ConvertingWrapper(detector)), []),
    ],
    ids=["step", "callback", "wrapper"],
)
def test_a_detection_module_may_be_given_a_conversion(build, callbacks, capsys):
    run, model = trainer(callbacks=[BatchValidator(), *callbacks]), build(rcnn().detector)
    batch = list(UINT8[0]), UINT8[1]
    assert outcome_of(lambda: run.fit(model, batches(batch)), capsys).passed


class RoundsTo2(Detecting):
    def forward(self, batch):
        self.shown = round((loss := super().forward(batch)).item(), 2)
        return loss


class RoundsTo3(Detecting):
    def forward(self, batch):
        self.shown = round((loss := super().forward(batch)).item(), 3)
        return loss


def test_how_a_step_is_spelled_changes_nothing(fit):
    errors = []
    for kind in (RoundsTo2, RoundsTo3):
        with pytest.raises(TypeError, match=r"\[image-dtype\]") as caught:
            fit(batches(UINT8), model=kind(rcnn().detector))
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_what_the_model_takes_passes(fit):
    assert fit(batches(changed(lambda x: x[:1])), model=rcnn()).passed
    assert fit(batches(UINT8)).passed  # by a model that is not a detector
    in_255 = rcnn(image_mean=[124, 116, 104], image_std=[58, 57, 57])
    assert fit(batches(changed(lambda x: x * 255)), model=in_255).passed


class ShiftsLabels(Detecting):
    def forward(self, batch):
        return super().forward((batch[0], [{**t, "labels": t["labels"] + 1} for t in batch[1]]))


def test_what_the_model_would_misread_in_silence_is_refused_if_it_gets_that(fit):
    normalised = changed(boxes=lambda boxes: boxes / 128)
    with pytest.raises(BatchError, match="box-normalised"):
        fit(batches(normalised), model=rcnn(), box_format="xyxyn")
    from_zero, model = batches(changed(labels=lambda labels: labels - 1)), rcnn()
    with pytest.raises(BatchError, match="label-background"):
        fit(from_zero, model=model, first_label=0)
    assert not fit(from_zero, model=ShiftsLabels(model.detector)).warnings


class ConvertsBoxes(Detecting):
    def forward(self, batch):
        targets = [{**t, "boxes": box_convert(t["boxes"], "xywh", "xyxy")} for t in batch[1]]
        return super().forward((batch[0], targets))


def test_a_format_that_the_model_raises_on_is_named_only_then(fit):
    xywh = batches(changed(boxes=lambda boxes: box_convert(boxes, "xyxy", "xywh")))
    assert fit(xywh, model=ConvertsBoxes(rcnn().detector), box_format="xywh").passed
    with pytest.raises(AssertionError, match=r"\[box-inverted\].*xywh"):
        fit(xywh, model=rcnn(), box_format="xywh")


def to_unit_range(images):
    return [image / 255 for image in images]


class Converting(Detecting):
    def forward(self, batch):
        return super().forward((to_unit_range(batch[0]), batch[1]))


def test_a_step_that_converts_the_batch_is_not_stopped(fit):
    model = Converting(rcnn().detector)
    assert fit(batches(UINT8), model=model).passed
    with pytest.raises(RuntimeError, match=r"(?s)BatchValidator: .*\[image-channels\]"):
        fit(batches(changed(lambda x: torch.cat([x, x[:1]]))), model=model)


def test_a_stock_detector_that_enlarges_small_images(fit):
    outcome = fit(batches(valid_batch()), model=rcnn(min_size=256))
    assert "[model-size] the model enlarges images of (64, 128) to (256, 512)" in outcome.warnings


def test_a_model_validated_at_another_size_than_it_was_built_for():
    model = DetectionModule(build_detector("fcos_tiny", 4, 64))
    with pytest.warns(DataWarning, match=r"\[model-size\].*\(64, 64\) and gets \(320, 320\)"):
        data = Given(val=painted_samples(2), size=320)
        trainer(callbacks=BatchValidator()).validate(model, data, verbose=False)


def test_training_and_validation_that_differ(fit):
    normalised = changed(lambda x: (x - 0.45) / 0.22)
    with pytest.raises(BatchError, match="stage-mismatch"):
        fit(batches(normalised), batches(valid_batch()))
    larger = batches(changed(lambda x: x.repeat(1, 3, 3)))
    assert "at (192, 384) in validation" in fit(batches(valid_batch()), larger).warnings
    assert fit(batches(valid_batch()), larger, rcnn()).passed  # it resizes both to one size


class Labelled(torch.utils.data.Dataset):
    def __init__(self, labels, classes=None):
        self.labels, self.classes, self.image = labels, classes, torch.rand(3, 64, 64)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        boxes, labels = torch.tensor([[4.0, 4, 30, 20]]), torch.tensor([self.labels[i]])
        return self.image, {"boxes": boxes, "labels": labels, "image_id": f"n{i}"}


def loader(dataset):
    return DataLoader(dataset, 2, collate_fn=unzip)


@pytest.mark.parametrize("classes", [["cat", "dog", "owl"], ["bg", "cat", "dog", "owl"], None])
def test_a_label_that_the_model_lacks_stops_the_first_step(classes, fit):
    with pytest.raises(BatchError, match=r"batch 0:\n\[classes-differ\] sample 19 .*use 4"):
        fit(loader(Labelled([1] * 19 + [3], classes)), model=rcnn())


def test_declared_counts_may_differ_from_the_models(fit):
    for classes in (["cat", "dog", "owl"], ["cat"]):
        assert fit(loader(Labelled([1] * 4, classes)), model=rcnn()).passed


def test_a_rare_label_is_found_from_the_annotations(tmp_path, monkeypatch, fit):
    monkeypatch.setattr("lit_collate.checks.dataset_checks._MAX_SEARCHED_ON_SUSPICION", 0)
    dataset = folder_of(tmp_path, *["cat"] * 8, "dog", "owl", count=10)
    collate = DetectionCollate(64, output="torchvision")
    joined = ConcatDataset([Subset(dataset, [0, 1, 2]), Subset(dataset, [3, 9, 4])])
    with pytest.raises(BatchError, match=r"sample 4 \(id 'owl9'\)"):
        fit(DataLoader(joined, 2, collate_fn=collate), num_classes=3)
    without = DataLoader(Subset(dataset, range(9)), 2, collate_fn=collate)
    assert fit(without, num_classes=3, ignore=["image-flat"]).passed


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
        fit(batches(*[valid_batch()] * 13, flat), model=rcnn())


class Diverging(Ignoring):
    def forward(self, batch):
        return super().forward(batch) * batch[0][0].sum() * batch[1][0].get("gain", 1)


def test_a_loss_that_stops_being_finite(fit):
    bad = changed(lambda x: x * torch.nan)
    said = fit(batches(valid_batch(), bad, bad), model=Diverging()).warnings
    assert said.count("[loss-not-finite] the loss is nan in training batch 1") == 1
    assert "'id1'" in said and "[image-not-finite]" in said and "batch 2" not in said
    images, targets = valid_batch()
    targets[0]["gain"] = torch.inf
    assert (
        "learning rate"
        in fit(batches(valid_batch(), (images, targets)), model=Diverging()).warnings
    )
