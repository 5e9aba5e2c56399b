"""Choose the adapter for a model, from the table of model families."""

from typing import cast, get_args

from torch import nn

from lit_collate.models.adapters import hugging_face, own, torchvision
from lit_collate.models.adapters.base import (
    UNSUPPORTED_MODEL,
    AdapterOptions,
    DetectorAdapter,
    ModelFamily,
    ModelInputs,
)
from lit_collate.problems import check_count

MODEL_FAMILIES: list[ModelFamily] = [  # the first that matches is used
    own.FAMILY,
    hugging_face.FAMILY,
    torchvision.FAMILY,
]

Detector = nn.Module | DetectorAdapter
BuiltInAdapter = hugging_face.HuggingFaceAdapter | torchvision.TorchvisionAdapter


def adapt(
    model: Detector, *, first_label: int = 1, max_detections: int | None = None
) -> DetectorAdapter:
    """Wrap a detector so that it takes a `DetectionBatch`, for a training loop of your own.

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
        raise UNSUPPORTED_MODEL.exception(
            f"{type(model).__name__} is not a torchvision or Hugging Face detector. To be a "
            f"DetectorAdapter it lacks {', '.join(own.missing_members(model))}. Add those to it."
        )
    return family.adapter(model, AdapterOptions(first_label, max_detections, normalises_once=True))


def adapter_for_training(model: nn.Module, options: AdapterOptions) -> DetectorAdapter:
    """Like `adapt`, but an unknown model is called like a torchvision detector."""
    if (family := _find_family(model)) is None:
        hugging_face.refuse_unknown(model)
        own.refuse_incomplete(model)
        family = torchvision.FAMILY
    return family.adapter(model, options)


def as_module(model: Detector, options: AdapterOptions) -> tuple[nn.Module, AdapterOptions]:
    """Return the module that a framework trains, moves and saves, and the options for its adapter.

    The options of an adapter from `adapt` are merged into ``options``.
    """
    options = options._replace(normalises_once=True)
    if isinstance(model, nn.Module):
        return model, options
    if type(model) not in get_args(BuiltInAdapter):  # a subclass has its own methods
        return own.AdapterModule(adapt(model)), options
    ours = cast(BuiltInAdapter, model)
    first_label = min(options.first_label, ours.options.first_label)
    max_detections = options.max_detections or ours.options.max_detections
    return ours.model, options._replace(first_label=first_label, max_detections=max_detections)


def find_adapter(model: object) -> DetectorAdapter | None:
    """Return the adapter of a detector or of a `DetectionModule`. None for an unknown model."""
    if (family := _find_family(_detector_of(model))) is None:
        return None
    if hasattr(model, "detector_adapter"):
        return model.detector_adapter
    return family.adapter(cast(nn.Module, model), AdapterOptions())


def find_inputs(model: object) -> ModelInputs | None:
    """Describe the inputs of a detector or of a `DetectionModule`. None if they are unknown."""
    detector = _detector_of(model)
    family = _find_family(detector)
    return None if family is None else family.inputs(cast(nn.Module, detector))


def _detector_of(model: object) -> object:
    return model.model if hasattr(model, "detector_adapter") and hasattr(model, "model") else model


def _find_family(model: object) -> ModelFamily | None:
    if not isinstance(model, nn.Module):
        return None
    return next((family for family in MODEL_FAMILIES if family.matches(model)), None)
