"""torchvision's detectors, and models that are called like them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torchvision.models.detection.ssd import SSD
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from lit_collate.models.adapters.base import (
    AdapterOptions,
    ModelFamily,
    ModelInputs,
    ModelTraits,
    backbone_first,
    unwrap,
)
from lit_collate.models.precision import float32_coordinates, widen_anchor_inputs, widen_output
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.geometry import Size, as_size
from lit_collate.structures.types import BoxDict, Prediction, Target

AnyBatch = DetectionBatch | tuple[Sequence[Tensor], Sequence[Target]]

_MODEL_FIELDS = ("boxes", "labels", "masks", "keypoints")
_HEADS = (
    "head",
    "rpn.head",
    "roi_heads.box_predictor",
    "roi_heads.mask_predictor",
    "roi_heads.keypoint_predictor",
)
_CANDIDATES_PER_DETECTION = 10


class TorchvisionAdapter:
    """It also takes ``(images, targets)``, whose images may differ in size."""

    def __init__(self, model: nn.Module, options: AdapterOptions) -> None:
        self.model, self.options = model, options

    @property
    def num_classes(self) -> int | None:
        detector = _find_detector(self.model)
        predictor: Any = getattr(getattr(detector, "roi_heads", None), "box_predictor", None)
        if hasattr(predictor, "cls_score"):
            return getattr(predictor.cls_score, "out_features", None)
        head = getattr(getattr(detector, "head", None), "classification_head", None)
        return getattr(head, "num_classes", None) or getattr(head, "num_columns", None)

    @property
    def traits(self) -> ModelTraits:
        detector = _find_detector(self.model)
        if detector is None:
            return ModelTraits()
        arguments = getattr(detector, "build_arguments", None)
        own_cap = getattr(getattr(detector, "roi_heads", detector), "detections_per_img", None)
        return ModelTraits(
            has_trained_backbone=arguments["pretrained"] if arguments else _is_trained(detector),
            normalises=any(detector.transform.image_mean),
            max_detections=self.options.max_detections or own_cap,
            size=as_size(arguments["size"]) if arguments else None,
        )

    def losses(self, batch: AnyBatch) -> dict[str, Tensor]:
        images, targets = _as_pair(batch)
        mode = nullcontext() if self.model.training else _giving_losses(self.model)
        with mode, float32_coordinates(self.model, partial(add_float32_hooks, self.model)):
            return self.model(list(images), [_training_target(target) for target in targets])

    def detect(self, batch: AnyBatch) -> list[Prediction]:
        images, _ = _as_pair(batch)
        if not len(images):
            return []
        if self.model.training and _find_detector(self.model) is not None:
            raise RuntimeError("In training mode this model gives no detections. Call .eval().")
        with (
            _keeping(_find_detector(self.model), self.options.max_detections),
            float32_coordinates(self.model, partial(add_float32_hooks, self.model)),
        ):
            return self.model(list(images))

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """The pyramid counts with the heads."""
        backbone = getattr(unwrap(self.model), "backbone", None)
        body = getattr(backbone, "body", getattr(backbone, "features", backbone))
        inside = list(body.parameters()) if isinstance(body, nn.Module) else []
        return backbone_first(self.model, inside)


def add_float32_hooks(model: nn.Module) -> list[RemovableHandle]:
    """With anchors and the heads' outputs in float32, decoding, matching and NMS follow."""
    handles = []
    for name, module in (_find_detector(model) or nn.Module()).named_modules():
        if name in _HEADS:
            handles.append(module.register_forward_hook(widen_output))
        elif name in ("anchor_generator", "rpn.anchor_generator"):
            handles.append(module.register_forward_pre_hook(widen_anchor_inputs))
    return handles


def _as_pair(batch: AnyBatch) -> tuple[Sequence[Tensor], Sequence[Target]]:
    return batch.to_torchvision() if isinstance(batch, DetectionBatch) else batch


def _is_trained(detector: Any) -> bool:
    """A BatchNorm layer counts the batches that it has seen. SSDlite's own constructor runs one."""
    layers = getattr(detector, "backbone", detector).modules()
    counts = (getattr(layer, "num_batches_tracked", None) for layer in layers)
    return int(next((count for count in counts if count is not None), 0)) > 1


@contextmanager
def _keeping(detector: Any, count: int | None) -> Iterator[None]:
    """Keep ``count`` detections per image, with enough candidates for them."""

    def set_for_now(owner: object, name: str, value: object) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    with ExitStack() as stack:
        if detector is not None and count is not None:
            candidates = _CANDIDATES_PER_DETECTION * count
            set_for_now(getattr(detector, "roi_heads", detector), "detections_per_img", count)
            if hasattr(detector, "topk_candidates"):
                set_for_now(detector, "topk_candidates", max(detector.topk_candidates, candidates))
            for name in ("_pre_nms_top_n", "_post_nms_top_n") if hasattr(detector, "rpn") else ():
                limits = getattr(detector.rpn, name)
                raised = {**limits, "testing": max(limits["testing"], candidates)}
                set_for_now(detector.rpn, name, raised)
        yield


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
        has_background=heads is not None or isinstance(detector, SSD),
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
