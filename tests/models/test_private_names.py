"""The private names of other libraries that the models and the metrics rely on are still there."""

import pytest
import torch
from torchmetrics import MeanMetric
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator

from lit_collate.evaluation.metrics.base import TORCHMETRICS_PRIVATE
from lit_collate.models.torchvision_private import PRIVATE_SETTINGS, proposal_limits
from lit_collate.structures.torch_private import uncompiled
from tests.support.models import small_detector


def test_torchvision_keeps_an_rpns_limits_in_two_dicts():
    rpn = small_detector("FasterRCNN").eval().rpn
    before_nms, after_nms = proposal_limits(rpn)
    before_nms["testing"], after_nms["testing"] = 7, 3
    assert (rpn.pre_nms_top_n(), rpn.post_nms_top_n()) == (7, 3)


def test_torchvision_has_the_private_settings_that_a_checkpoint_keeps():
    names = {*vars(small_detector("FasterRCNN").rpn), *vars(DefaultBoxGenerator([[2]]))}
    assert names >= set(PRIVATE_SETTINGS)


@pytest.mark.parametrize("name", TORCHMETRICS_PRIVATE)
def test_torchmetrics_has_what_the_metrics_override_or_read(name):
    assert hasattr(MeanMetric(), name)


def test_torch_has_the_method_that_the_pyramid_overrides():
    assert hasattr(torch.nn.Module, "_apply")


def test_torch_compile_keeps_the_model_that_it_was_given():
    model = torch.nn.Linear(1, 1)
    assert uncompiled(torch.compile(model, backend="eager")) is uncompiled(model) is model
