"""The table of model families."""

from typing import Any

from torch import nn

from lit_collate.models.adapters import torchvision
from lit_collate.models.adapters.base import DetectorAdapter, ModelFamily, ModelInputs

MODEL_FAMILIES: list[ModelFamily] = [  # the first that matches is used
    torchvision.FAMILY,
]


def find_adapter(model: Any) -> DetectorAdapter | None:
    """The adapter of a model that is recognised, also inside a wrapper."""
    family = _find_family(model)
    return None if family is None else family.adapter(model)


def find_inputs(model: Any) -> ModelInputs | None:
    family = _find_family(model)
    return None if family is None else family.inputs(model)


def adapt(model: nn.Module) -> DetectorAdapter:
    """A model that is not recognised is called as torchvision's detectors are."""
    return find_adapter(model) or torchvision.TorchvisionAdapter(model)


def _find_family(model: object) -> ModelFamily | None:
    if not isinstance(model, nn.Module):
        return None
    return next((family for family in MODEL_FAMILIES if family.matches(model)), None)
