"""Half precision must not move a box: not past 512 pixels, and not with many classes."""

import pytest
import torch
from torchvision.models import detection

import lit_collate as lc
from fastai_ext import DetectionDataLoaders, detection_learner
from tests.support.lightning import Given, painted_samples, trainer
from tests.support.models import small_detector

CLASSES, SIDE = 81, 1024


def perfect_fcos():
    """It reads every eighth pixel: channel 0 says where an object is, and 1 of which class."""

    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.classification_head = torch.nn.Conv2d(1, 1, 1)
            self.classification_head.num_classes = CLASSES

        def forward(self, features):
            cells = features[0].flatten(2).mT
            is_class = (cells[..., 1:2].float() * 128).round() == torch.arange(CLASSES)
            logits = ((is_class & (cells[..., :1] > 0.5)) * 20 - 10).to(cells.dtype)
            reach = cells.new_full((*cells.shape[:2], 4), 0.5)
            return {
                "cls_logits": logits,
                "bbox_regression": reach,
                "bbox_ctrness": reach[..., :1] * 20,
            }

    backbone = torch.nn.Conv2d(3, 3, 1, stride=8, bias=False)
    backbone.weight.data = torch.eye(3)[..., None, None]
    anchors = detection.anchor_utils.AnchorGenerator([(6,)], [(1.0,)])
    options = {"min_size": SIDE, "image_mean": [0] * 3, "image_std": [1] * 3}
    return detection.FCOS(backbone, CLASSES, anchor_generator=anchors, head=Head(), **options)


def small_objects():
    """One of each class, 6 px wide, past x = 512."""
    image, boxes = torch.zeros(3, SIDE, SIDE), []
    for label in range(1, CLASSES):
        x, y = 520 + label % 10 * 48, 520 + label // 10 * 48
        image[:2, y, x] = torch.tensor([1, label / 128])
        boxes.append([x - 3, y - 3, x + 3, y + 3])
    return [(image, {"boxes": boxes, "labels": list(range(1, CLASSES))})]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_perfect_model_stays_perfect_in_lightning(precision):
    module = lc.DetectionModule(perfect_fcos(), metric="coco")
    data = Given(val=small_objects(), size=SIDE)
    assert trainer(precision=precision).validate(module, data, verbose=False)[0]["val_map"] == 1


def test_without_the_adapter_it_does_not():
    ((image, target),) = small_objects()
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        found = perfect_fcos().eval()([image])
    assert lc.evaluate(found, [target], list(map(str, range(1, CLASSES))), "coco").map < 0.5


def test_a_perfect_model_stays_perfect_in_fastai():
    names = list(map(str, range(1, CLASSES)))
    samples = small_objects()
    dls = DetectionDataLoaders.from_dsets(samples, samples, size=SIDE, vocab=names, num_workers=0)
    learn = detection_learner(dls, perfect_fcos())
    with torch.autocast("cpu", torch.bfloat16):
        found = learn.predict(samples[0][0])
    assert lc.evaluate([found], [samples[0][1]], names, "coco").map == 1


@pytest.mark.parametrize("name", ["FasterRCNN", "RetinaNet", "ssdlite"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_every_family_trains_and_gives_float32_boxes(name, precision):
    model = lc.build_detector(name, 4, 64) if name == "ssdlite" else small_detector(name)
    module, samples = lc.DetectionModule(model), painted_samples(2, count=2)
    data, run = Given(train=samples, predict=samples), trainer(precision=precision)
    run.fit(module, data)
    assert run.callback_metrics["train_loss"].isfinite()
    assert run.predict(module, data)[0][0]["boxes"].dtype == torch.float32


def test_our_own_detectors_need_no_adapter_for_it():
    model = lc.build_detector("fcos_tiny", 4, 64).eval()
    with torch.autocast("cpu", torch.bfloat16):
        assert model([torch.rand(3, 64, 64)])[0]["boxes"].dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*16-true")
def test_training_float16_weights_is_refused():
    module = lc.DetectionModule(lc.build_detector("fcos_tiny", 4, 64))
    with pytest.raises(ValueError, match="16-mixed"):
        trainer(precision="16-true").fit(module, Given(train=painted_samples(4)))
