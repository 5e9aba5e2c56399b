"""What can be learnt of a torchvision detector by looking at it, also inside a wrapper."""

from typing import Any

from torch import nn


def _detector(model: Any) -> Any:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((m for m in modules if hasattr(getattr(m, "transform", None), "image_mean")), None)


def class_count(model: Any) -> int | None:
    """The number of classes that a model scores, background included; None if unknown."""
    detector = _detector(model)
    predictor = getattr(getattr(detector, "roi_heads", None), "box_predictor", None)
    if hasattr(predictor, "cls_score"):
        return getattr(predictor.cls_score, "out_features", None)  # type: ignore[union-attr]
    head = getattr(getattr(detector, "head", None), "classification_head", None)
    return getattr(head, "num_classes", None) or getattr(head, "num_columns", None)


def normalises(model: Any) -> bool:
    """Whether a model subtracts a mean from its input itself."""
    detector = _detector(model)
    return detector is not None and any(detector.transform.image_mean)


def parameter_groups(model: nn.Module) -> list[list[nn.Parameter]]:
    """The early half of the backbone, its late half, and all else (pyramid and heads)."""
    backbone = getattr(model, "backbone", None)
    body = getattr(backbone, "body", getattr(backbone, "features", backbone))
    inside = list(body.parameters()) if isinstance(body, nn.Module) else []
    known = set(map(id, inside))
    rest = [parameter for parameter in model.parameters() if id(parameter) not in known]
    half = len(inside) // 2
    return [group for group in (inside[:half], inside[half:], rest) if group]
