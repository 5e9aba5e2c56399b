"""The table of model families."""

from torch import nn

from lit_collate.models.adapters import torchvision
from lit_collate.models.adapters.base import DetectorAdapter, ModelFamily

MODEL_FAMILIES: list[ModelFamily] = [  # the first that matches is used
    torchvision.FAMILY,
]


def find_adapter(model: object) -> DetectorAdapter | None:
    """The adapter of a model that is recognised, also inside a wrapper."""
    if isinstance(model, nn.Module):
        for family in MODEL_FAMILIES:
            if family.matches(model):
                return family.adapter(model)
    return None


def adapt(model: nn.Module) -> DetectorAdapter:
    """A model that is not recognised is called as torchvision's detectors are."""
    return find_adapter(model) or torchvision.TorchvisionAdapter(model)
