"""The table of model families."""

from typing import Any

from torch import nn

from lit_collate.models.adapters import hugging_face, own, torchvision
from lit_collate.models.adapters.base import (
    AdapterOptions,
    DetectorAdapter,
    ModelFamily,
    ModelInputs,
)
from lit_collate.problems.arguments import check_count

MODEL_FAMILIES: list[ModelFamily] = [  # the first that matches is used
    own.FAMILY,
    hugging_face.FAMILY,
    torchvision.FAMILY,
]

Detector = nn.Module | DetectorAdapter


def adapt(
    model: Detector, *, first_label: int = 1, max_detections: int | None = None
) -> DetectorAdapter:
    """The adapter that drives a detector with a `DetectionBatch`, for a loop of your own.

    Args:
        model: a torchvision or Hugging Face detector. An adapter is returned as it is.
        first_label: the label of a Hugging Face model's class 0.
        max_detections: how many detections to keep per image. None leaves that to the model.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> detector = lc.adapt(lc.build_detector("fcos_tiny", num_classes=2, size=64))
        >>> batch = lc.detection_collate([(torch.rand(3, 64, 64), [[8, 8, 40, 30]], [1])])
        >>> sorted(detector.losses(batch))
        ['bbox_ctrness', 'bbox_regression', 'classification']
    """
    check_count("max_detections", max_detections)
    if isinstance(model, DetectorAdapter):
        return model
    if (family := _find_family(model)) is None:
        hugging_face.refuse_unknown(model)
        raise TypeError(
            f"A {type(model).__name__} is no torchvision or Hugging Face detector, and no "
            f"DetectorAdapter: it lacks {', '.join(own.missing_members(model))}. Add those to it."
        )
    return family.adapter(model, AdapterOptions(first_label, max_detections))


def adapter_for_training(model: nn.Module, options: AdapterOptions) -> DetectorAdapter:
    """A model that is not recognised is called as torchvision's detectors are."""
    if (family := _find_family(model)) is None:
        hugging_face.refuse_unknown(model)
        own.refuse_incomplete(model)
        family = torchvision.FAMILY
    return family.adapter(model, options)


def as_module(model: Detector, options: AdapterOptions) -> tuple[nn.Module, AdapterOptions]:
    """What a host trains, moves and saves. An adapter from `adapt` hands on its own options."""
    if isinstance(model, nn.Module):
        return model, options
    if type(model) not in (hugging_face.HuggingFaceAdapter, torchvision.TorchvisionAdapter):
        return own.AdapterModule(adapt(model)), options
    ours: Any = model
    first_label = min(options.first_label, ours.options.first_label)
    max_detections = options.max_detections or ours.options.max_detections
    return ours.model, AdapterOptions(first_label, max_detections)


def find_adapter(model: Any) -> DetectorAdapter | None:
    """The adapter of a model that is recognised, or the one that a host's module uses."""
    if isinstance(adapter := getattr(model, "detector_adapter", None), DetectorAdapter):
        return adapter if _find_family(model.model) else None
    family = _find_family(model)
    return None if family is None else family.adapter(model, AdapterOptions())


def find_inputs(model: Any) -> ModelInputs | None:
    family = _find_family(model.model if hasattr(model, "detector_adapter") else model)
    return None if family is None else family.inputs(model)


def _find_family(model: object) -> ModelFamily | None:
    if not isinstance(model, nn.Module):
        return None
    return next((family for family in MODEL_FAMILIES if family.matches(model)), None)
