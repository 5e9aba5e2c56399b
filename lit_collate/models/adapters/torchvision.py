"""torchvision's detectors, and models that are called like them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from lit_collate.core.geometry import Size, as_size
from lit_collate.core.types import BoxDict, Prediction, Target
from lit_collate.models.adapters.base import ModelFamily, ModelInputs

_MODEL_FIELDS = ("boxes", "labels", "masks", "keypoints")


class TorchvisionAdapter:
    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @property
    def num_classes(self) -> int | None:
        detector = _find_detector(self.model)
        predictor: Any = getattr(getattr(detector, "roi_heads", None), "box_predictor", None)
        if hasattr(predictor, "cls_score"):
            return getattr(predictor.cls_score, "out_features", None)
        head = getattr(getattr(detector, "head", None), "classification_head", None)
        return getattr(head, "num_classes", None) or getattr(head, "num_columns", None)

    @property
    def normalises(self) -> bool:
        detector = _find_detector(self.model)
        return detector is not None and any(detector.transform.image_mean)

    def losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> dict[str, Tensor]:
        with nullcontext() if self.model.training else _giving_losses(self.model):
            return self.model(list(images), [_training_target(target) for target in targets])

    def detect(self, images: Sequence[Tensor]) -> list[Prediction]:
        if not len(images):
            return []
        dtype = images[0].dtype
        # torchvision's NMS has no half-precision kernel on a CPU. Autocast runs it in float32.
        is_half = dtype.itemsize == 2
        with torch.autocast(images[0].device.type, dtype) if is_half else nullcontext():
            return self.model(list(images))

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """The early half of the backbone, its late half, and all else (pyramid and heads)."""
        backbone = getattr(self.model, "backbone", None)
        body = getattr(backbone, "body", getattr(backbone, "features", backbone))
        inside = list(body.parameters()) if isinstance(body, nn.Module) else []
        known = set(map(id, inside))
        rest = [parameter for parameter in self.model.parameters() if id(parameter) not in known]
        half = len(inside) // 2
        return [group for group in (inside[:half], inside[half:], rest) if group]


def _find_detector(model: nn.Module) -> Any:
    """Every torchvision detector has an input step called ``transform``."""
    for module in model.modules():
        if hasattr(getattr(module, "transform", None), "image_mean"):
            return module
    return None


def _inputs(model: nn.Module) -> ModelInputs | None:
    detector = _find_detector(model)
    transform, heads = detector.transform, getattr(detector, "roi_heads", None)
    if not isinstance(transform, GeneralizedRCNNTransform):
        return None
    fields = ["boxes", "labels"]
    for name, predictor in (("masks", "mask_predictor"), ("keypoints", "keypoint_predictor")):
        if getattr(heads, predictor, None) is not None:
            fields.append(name)
    means = len(transform.image_mean)
    size = getattr(detector, "build_arguments", {}).get("size")
    return ModelInputs(
        dtype=next(detector.parameters()).dtype,
        channels=(1, means) if means > 1 else (),  # subtracting the means repeats a grey channel
        fields=tuple(fields),
        takes_unit_range=max(transform.image_mean) <= 1,
        resize=partial(_resized, transform),
        built_for=None if size is None else as_size(size),
    )


def _resized(transform: Any, size: Size) -> Size:
    if type(transform).resize is not GeneralizedRCNNTransform.resize:
        return size
    if transform.fixed_size is not None:
        return transform.fixed_size[1], transform.fixed_size[0]
    scale = min(transform.min_size[-1] / min(size), transform.max_size / max(size))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def _training_target(target: BoxDict) -> dict[str, Tensor]:
    """Crowd regions are no training targets."""
    rows = target["iscrowd"] == 0 if "iscrowd" in target else slice(None)
    return {name: target[name][rows] for name in _MODEL_FIELDS if name in target}


@contextmanager
def _giving_losses(model: nn.Module) -> Iterator[None]:
    """A detector gives losses only in training mode. Its layers stay in evaluation mode all the
    same, so that BatchNorm's statistics do not learn from validation images."""
    containers = [
        module
        for module in model.modules()
        if list(module.children()) and not hasattr(module, "running_mean") and not module.training
    ]
    for module in containers:
        module.training = True
    try:
        yield
    finally:
        for module in containers:
            module.training = False


FAMILY = ModelFamily(lambda model: _find_detector(model) is not None, TorchvisionAdapter, _inputs)
