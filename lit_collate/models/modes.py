"""Into and out of evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lit_collate.models.adapters.hugging_face import is_detector


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer has its own mode back, so a frozen BatchNorm stays frozen."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def leave_evaluation_mode(model: nn.Module) -> None:
    """``from_pretrained`` gives a model in evaluation mode, and Lightning would leave it so."""
    for module in model.modules():
        if not module.training and (module is model or is_detector(module)):
            module.train()
