import pytest
import torch
from fastai.vision.all import load_learner
from torch.utils.data import DataLoader
from torchvision.models import WeightsEnum, get_model
from torchvision.ops import box_convert

import lit_collate as lc
from fastai_ext import DetectionDataLoaders, detection_learner
from lit_collate.models.detectors import assemble_detector
from tests.support.lightning import Given, painted_samples, trainer
from tests.support.models import PaintFinder, small_detector

NAMES = ["red", "green", "blue"]


class Holder:
    """An adapter that is no module."""

    num_classes = 4

    def __init__(self):
        self.network = PaintFinder()

    def losses(self, batch):
        return self.network.losses(batch)

    def detect(self, batch):
        return self.network.detect(batch)

    def parameter_groups(self):
        return [list(self.network.parameters())]


@pytest.mark.parametrize("make", [PaintFinder, Holder])
def test_a_users_own_adapter_trains_and_is_scored_in_both_frameworks(make):
    samples = painted_samples(8, least=24)
    model, run = make(), trainer(callbacks=[lc.BatchValidator()])
    assert lc.adapt(model) is model
    module = lc.DetectionModule(model, log_per_class=True)
    run.fit(module, Given(train=samples, val=samples, classes=NAMES))
    assert run.callback_metrics["val_map"] == run.callback_metrics["val_ap_green"] == 1
    assert [weight.item() < 1 for weight in module.state_dict().values()] == [True]

    dls = DetectionDataLoaders.from_dsets(samples, samples, size=64, bs=4, vocab=NAMES)
    learn = detection_learner(dls, make())
    learn.fit(1)
    learn.export("own.pkl")
    assert learn.final_record[-1] == 1 and next(load_learner("own.pkl").model.parameters()) < 1


def test_an_adapter_gets_a_batch_from_another_collate_too():
    def as_lists(samples):
        return [image / 255 for image, _ in samples], [target for _, target in samples]

    loader = DataLoader(painted_samples(6), 3, collate_fn=as_lists)
    (result,) = trainer().validate(lc.DetectionModule(PaintFinder()), loader, verbose=False)
    assert result["val_map"] == 1


def test_what_adapt_gives_can_be_trained_and_rebuilt():
    adapter, run = lc.adapt(lc.build_detector("fcos_tiny", 4, 64), max_detections=3), trainer()
    module = lc.DetectionModule(adapter)
    run.fit(module, Given(train=painted_samples(4, count=1)))
    run.save_checkpoint("last.ckpt")
    loaded = lc.DetectionModule.load_from_checkpoint("last.ckpt")
    loaded.model.score_thresh = 0
    assert 0 < len(loaded.predict(torch.rand(3, 64, 64), 0)["boxes"]) <= 3


def test_a_model_that_is_no_adapter_is_told_what_it_lacks():
    class Half(torch.nn.Linear):
        losses, detect = PaintFinder.losses, PaintFinder.detect

    with pytest.raises(
        TypeError, match=r"\[unsupported-model\].*num_classes, losses, detect, parameter_groups"
    ):
        lc.adapt(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match=r"\[unsupported-model\].*num_classes and parameter_groups"):
        lc.DetectionModule(Half(1, 1), 4)


def test_detections_in_a_wrong_form_or_mode_are_refused():
    class NoScores(PaintFinder):
        def detect(self, batch):
            return [{"boxes": torch.zeros(0, 4)}] * len(batch)

    with pytest.raises(lc.BatchError, match="model-output"):
        lc.DetectionModule(NoScores()).predict(torch.rand(3, 20, 20))
    in_training = lc.adapt(lc.build_detector("fcos_tiny", 4, 64))
    with pytest.raises(RuntimeError, match=r"model-output.*\.eval\(\)"):
        in_training.detect(lc.DetectionCollate(64)(painted_samples(1)))


def test_an_rpn_gives_more_proposals_only_while_the_cap_is_raised():
    model, limits = small_detector("FasterRCNN").eval(), []

    def note_limits(rpn, *_):
        limits.append((rpn.pre_nms_top_n(), rpn.post_nms_top_n()))

    model.rpn.register_forward_hook(note_limits)
    for cap in (300, None):
        lc.adapt(model, max_detections=cap).detect(lc.DetectionCollate(64)(painted_samples(1)))
    assert limits == [(3000, 3000), (1000, 1000)] and model.roi_heads.detections_per_img == 100


def test_boxes_in_half_precision_are_warned_of():
    class Careless(PaintFinder):
        def detect(self, batch):
            return [{**one, "boxes": one["boxes"].bfloat16()} for one in super().detect(batch)]

    with pytest.warns(lc.DataWarning, match="model-precision"):
        lc.DetectionModule(Careless()).predict(torch.rand(3, 20, 20))


@pytest.mark.parametrize(
    "name", ["fasterrcnn_mobilenet_v3_large_fpn", "retinanet_resnet50_fpn", "fcos_resnet50_fpn"]
)
def test_the_layout_that_a_checkpoint_fills_is_that_of_the_download(name, monkeypatch):
    with torch.device("meta"):  # only the layout matters
        published = get_model(name, weights=None, weights_backbone=None).state_dict()
        monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: dict(published))
        one, other = (assemble_detector(name, 4, 64, True, download=on) for on in (True, False))
    assert repr(one) == repr(other)
    assert [p.requires_grad for p in one.parameters()] == [
        p.requires_grad for p in other.parameters()
    ]
    assert one.backbone.body.return_layers == other.backbone.body.return_layers


def test_to_yolo():
    crowded = {"boxes": [[0, 0, 9, 9], [20, 10, 60, 30]], "labels": [1, 3], "iscrowd": [1, 0]}
    empty = {"boxes": [], "labels": []}
    images = torch.full((2, 3, 50, 100), 255, dtype=torch.uint8)
    inputs = lc.DetectionCollate(200)([(images[0], empty), (images[1], crowded)]).to_yolo()
    assert inputs["img"].shape == (2, 3, 200, 200) and inputs["img"].max() == 1
    assert (inputs["batch_idx"].tolist(), inputs["cls"].tolist()) == ([1], [[2]])
    assert inputs["bboxes"].tolist() == [pytest.approx([0.4, 0.2, 0.4, 0.2])]


def run_in(framework, model):
    samples = painted_samples(4, least=24)
    if framework == "lightning":
        trainer().fit(lc.DetectionModule(model), Given(train=samples, val=samples))
    else:
        dls = DetectionDataLoaders.from_dsets(samples, samples, size=64, bs=4, vocab=NAMES)
        detection_learner(dls, model).fit(1)


MISTAKES = {
    "label-background": lambda found: {"labels": found["labels"] - 1},
    "label-range": lambda found: {"labels": found["labels"] + 1},
    "box-normalised": lambda found: {"boxes": found["boxes"] / 64},
    "box-inverted": lambda found: {"boxes": box_convert(found["boxes"], "xyxy", "cxcywh")},
}


@pytest.mark.parametrize(
    ("framework", "code"), [*(("lightning", code) for code in MISTAKES), ("fastai", "label-range")]
)
def test_detections_in_another_convention_are_named(framework, code):
    class Mistaken(PaintFinder):
        def detect(self, batch):
            return [found | MISTAKES[code](found) for found in super().detect(batch)]

    if code.startswith("label"):
        with pytest.raises(lc.BatchError, match=rf"\[{code}\].*detect"):
            run_in(framework, Mistaken())
        return
    with pytest.warns(lc.DataWarning, match="model-output"):  # an untrained model gives any boxes
        run_in(framework, Mistaken())
    if code == "box-normalised":
        with pytest.raises(lc.BatchError, match=code):
            lc.DetectionModule(Mistaken()).predict(painted_samples(1, least=24)[0][0], size=64)


@pytest.mark.parametrize("framework", ["lightning", "fastai"])
@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_parameters_in_no_group_are_named_unless_frozen(framework):
    model = PaintFinder()
    model.head = torch.nn.Linear(1, 1)
    with pytest.warns(lc.DataWarning, match="untrained-parameters.* 2 .*head.weight"):
        run_in(framework, model)
    model.head.requires_grad_(False)
    run_in(framework, model)


@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_a_model_without_a_background_may_start_at_0():
    samples = [(image, {**one, "labels": one["labels"] - 1}) for image, one in painted_samples(4)]
    module = lc.DetectionModule(lc.build_detector("fcos_tiny", 3, 64), first_label=0)
    trainer(callbacks=lc.BatchValidator(first_label=0)).fit(module, Given(train=samples))


@pytest.mark.filterwarnings("error:You are shadowing")
def test_fastai_keeps_its_own_losses_beside_a_models():
    samples = painted_samples(4, least=24)
    dls = DetectionDataLoaders.from_dsets(samples, samples, size=64, bs=4, vocab=NAMES)
    learn = detection_learner(dls, PaintFinder())
    learn.fit(1)
    assert len(learn.recorder.losses) == 1
