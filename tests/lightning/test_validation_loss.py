import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lit_collate import DetectionModule, build_detector
from tests.lightning.test_strategies import FSDPOnCPU
from tests.support.lightning import Given, Stream, painted_samples, trainer
from tests.support.models import PaintFinder, small_detector
from tests.support.ranks import run_ranks

SAMPLES = painted_samples(5, count=2)


def scores(model, val=SAMPLES, run=None, **options):
    module = model if isinstance(model, DetectionModule) else DetectionModule(model)
    return (run or trainer()).validate(module, Given(val=val, **options), verbose=False)[0]


class CallsTrain(PaintFinder):
    """Its loss changes its mode and its buffers, and draws a random number."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm2d(3)
        self.register_buffer("calls", torch.ones(()))

    def losses(self, batch):
        self.train()
        self.calls = self.calls + 1
        return {
            "loss": self.weight.sum()
            * self.norm(batch.images).max()
            * self.calls.rsqrt()
            * torch.rand(())
        }

    def parameter_groups(self):
        return [list(self.parameters())]


def build(name):
    torch.manual_seed(0)
    if name == "detr":
        return pytest.importorskip("tests.support.detr").tiny_detr("abc")
    return CallsTrain() if name == "own" else small_detector(name, rpn_post_nms_top_n_test=20)


@pytest.mark.parametrize("name", ["FasterRCNN", "detr", "own"])
def test_it_is_fastais_number_on_every_call(name):
    from fastai_ext import DetectionDataLoaders, detection_learner

    model = build(name)
    dls = DetectionDataLoaders.from_dsets(SAMPLES, SAMPLES, size=64, bs=4, vocab=list("abc"))
    with (learn := detection_learner(dls, model)).no_bar():
        expected = learn.validate()[0]
    for output in ("padded", "torchvision"):
        assert scores(model, output=output)["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["FasterRCNN", "own"])
def test_training_is_the_same_without_it(name):
    class NoLoss(DetectionModule):
        def validation_step(self, batch, batch_idx):
            self(batch)

    def fit(kind):
        module = kind(build(name))
        trainer(max_epochs=2).fit(module, Given(train=SAMPLES[:2], val=SAMPLES[:2], seed=0))
        return module.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(fit(DetectionModule), fit(NoLoss), rtol=0, atol=0)


@pytest.mark.parametrize("output", ["padded", "torchvision"])
def test_unlabelled_images_are_left_out(output):
    bare = [image for image, _ in SAMPLES]
    for model in (PaintFinder(), build_detector("fcos_tiny", 4, 64)):
        mixed = scores(model, [bare[0], *SAMPLES[:3], *bare], output=output)
        assert mixed["val_loss"] == pytest.approx(scores(model, SAMPLES[:3])["val_loss"])
    assert "val_loss" not in scores(PaintFinder(), bare, output=output)


@pytest.mark.parametrize("output", ["padded", "torchvision"])
def test_crowds_are_left_out(output):
    model, image = build_detector("fcos_tiny", 4, 64), SAMPLES[0][0]
    target = {"boxes": torch.tensor([[2, 2, 30, 30], [4, 32, 36, 56]]), "labels": [1, 2]}
    crowded = image, {**target, "iscrowd": torch.tensor([0, 1])}
    without = image, {name: target[name][:1] for name in ("boxes", "labels")}
    loss = scores(model, [crowded], output=output)["val_loss"]
    assert loss == pytest.approx(scores(model, [without])["val_loss"])
    assert loss != pytest.approx(scores(model, [(image, target)])["val_loss"])


def test_classes_are_matched_by_name():
    model = build_detector("fcos_tiny", 4, 64)
    module = DetectionModule(model, classes=list("cba"))
    turned = [
        (image, {**one, "labels": 4 - torch.as_tensor(one["labels"])}) for image, one in SAMPLES
    ]
    loss = scores(module, classes=list("abc"))["val_loss"]
    assert loss == pytest.approx(scores(model, turned)["val_loss"])
    with pytest.raises(ValueError) as caught:
        scores(module, classes=list("axy"))
    assert caught.value.code == "classes-differ"


def test_loaders_are_pooled():
    loaders = [Given(val=part).val_dataloader() for part in (SAMPLES[:2], SAMPLES[2:])]
    (run := trainer()).validate(DetectionModule(PaintFinder()), loaders, verbose=False)
    assert run.callback_metrics["val_loss"] == pytest.approx(scores(PaintFinder())["val_loss"])


def test_a_model_without_a_loss_is_still_scored():
    class OnlyDetects(PaintFinder):
        def losses(self, batch):
            raise NotImplementedError

    assert scores(OnlyDetects()) == {"val_map": scores(PaintFinder())["val_map"]}
    masks = small_detector("MaskRCNN", box_detections_per_img=1, rpn_post_nms_top_n_test=5)
    assert scores(masks, SAMPLES[:1]).keys() == {"val_map"}


class LogsInTheStep(DetectionModule):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("val_loss", 7.0, batch_size=len(batch))


class LogsAtTheEnd(DetectionModule):
    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        self.log("val_loss", 7.0)


@pytest.mark.parametrize("kind", [LogsInTheStep, LogsAtTheEnd])
def test_a_subclass_keeps_its_own(kind):
    assert scores(kind(PaintFinder()))["val_loss"] == 7
    (run := trainer(max_epochs=2)).fit(kind(PaintFinder()), Given(train=SAMPLES, val=SAMPLES))
    assert run.callback_metrics["val_loss"] == 7


def test_callbacks_monitor_it():
    best, stop = ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss", 10, patience=1)
    run = trainer(max_epochs=9, callbacks=[best, stop], enable_checkpointing=True)
    run.fit(module := DetectionModule(PaintFinder()), Given(train=SAMPLES, val=SAMPLES))
    assert run.current_epoch == 2
    assert best.best_model_score == pytest.approx(scores(module)["val_loss"])


def test_ranks_count_each_image_once():
    cases = [SAMPLES, SAMPLES[:1], Stream(SAMPLES)]

    def scenario():
        def on_two(model, val, strategy):
            return scores(model, val, trainer(devices=2, strategy=strategy), batch_size=2)

        found = [on_two(PaintFinder(), val, "ddp") for val in cases]
        found += [on_two(PaintFinder(), val, FSDPOnCPU()) for val in cases]
        masks = small_detector("MaskRCNN", box_detections_per_img=1, rpn_post_nms_top_n_test=5)
        parts = FSDPOnCPU(auto_wrap_policy={type(masks.backbone)})
        found.append(on_two(masks, [SAMPLES[0], *painted_samples(1, count=0)], parts))
        return [one.get("val_loss") for one in found]

    expected = [pytest.approx(scores(PaintFinder(), val)["val_loss"]) for val in cases]
    assert run_ranks(scenario) == [[*expected, *expected, None]] * 2
