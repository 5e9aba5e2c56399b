import os

import numpy as np
import pytest
import torch
from torchvision.models import WeightsEnum, get_model

from lit_collate import DetectionCollate, adapt, build_detector
from tests.support.lightning import painted_samples
from tests.support.models import small_detector
from tests.support.paint import painted

FAMILIES = [
    "fasterrcnn_mobilenet_v3_large_fpn",
    "retinanet",
    "fcos",
    "ssdlite",
    "fcos_tiny",
    "fcos_resnet18",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_takes_mixed_and_empty_batches(name):
    model = build_detector(name, 4, 64)
    assert adapt(model).num_classes == 4 and adapt(model).traits.normalises
    assert sum(map(len, adapt(model).parameter_groups())) == len(list(model.parameters()))
    if name.startswith("faster"):
        model.roi_heads.fg_bg_sampler.batch_size_per_image = 8
    for counts in ((3, 0), (0, 0)):
        images, targets = DetectionCollate(64)(
            [painted(np.random.default_rng(0), count=n) for n in counts]
        ).to_torchvision()
        model.zero_grad()
        loss = sum(model(images, targets).values())
        loss.backward()
        assert loss.isfinite()
        # DDP waits for the gradient of every parameter, on every rank.
        assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    seen = model.transform(images)[0].tensors
    mean, std = (
        torch.tensor(values)[:, None, None]
        for values in (model.transform.image_mean, model.transform.image_std)
    )
    torch.testing.assert_close(seen * std + mean, torch.stack(images))


@pytest.mark.parametrize(
    "name",
    ["fasterrcnn_mobilenet_v3_large_fpn", "fcos_resnet50_fpn", "ssdlite320_mobilenet_v3_large"],
)
def test_published_weights_fill_all_but_the_class_layers(name, monkeypatch):
    """With stand-in weights of the published shapes, so that nothing is downloaded."""
    published = {
        k: v.fill_(7)
        for k, v in get_model(name, weights=None, weights_backbone=None).state_dict().items()
    }
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: dict(published))
    model = build_detector(name, 4, 64, pretrained=True)
    assert adapt(model).num_classes == 4
    for key, values in model.named_parameters():
        assert bool((values == 7).all()) == (values.shape == published[key].shape), key


@pytest.mark.skipif(not os.environ.get("CI"), reason="downloads weights")
def test_the_pretrained_resnet_keeps_its_statistics():
    model = build_detector("fcos_resnet18", 4, 64, pretrained=True)
    body = model.backbone.body
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in body.modules())
    assert body.bn1.running_mean.any() and not body.conv1.weight.requires_grad


@pytest.mark.parametrize("kind", ["mask", "keypoint"])
def test_mask_and_keypoint_rcnn_train(kind):
    samples = painted_samples(1, count=2)
    image, target = samples[0]
    target.update(
        masks=(image[:2] > 0).byte(),
        keypoints=torch.cat([target["boxes"].reshape(2, 2, 2), torch.ones(2, 2, 1)], 2),
    )
    if kind == "mask":
        model = small_detector("MaskRCNN", 3)
    else:
        model = small_detector("KeypointRCNN", 3, num_keypoints=2)
    losses = model(*DetectionCollate(64)([*samples, *painted_samples(1, count=0)]).to_torchvision())
    assert losses[f"loss_{kind}"] > 0 and sum(losses.values()).isfinite()
