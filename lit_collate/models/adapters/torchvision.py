"""The adapter for torchvision's detectors, and for models that are called like them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet
from torchvision.models.detection.ssd import SSD
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from lit_collate.models.adapters.base import (
    FIELD_MISSING,
    MODEL_OUTPUT,
    AdapterOptions,
    AnyBatch,
    ModelFamily,
    ModelInputs,
    ModelTraits,
    backbone_first,
    check_keypoint_count,
    check_labels,
    keeping_modes,
    unwrap,
)
from lit_collate.models.precision import float32_coordinates, widen_anchor_inputs, widen_output
from lit_collate.models.torchvision_private import proposal_limits
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.carrier import find_record
from lit_collate.structures.devices import cpu_values, to_cpu, to_device
from lit_collate.structures.fields import SHAPE_FIELDS, box_field
from lit_collate.structures.geometry import Size, as_size
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.targets import Prediction, Target
from lit_collate.structures.types import BoxDict

TorchvisionDetector: TypeAlias = FasterRCNN | RetinaNet | FCOS | SSD

_MODEL_FIELDS = ("boxes", "labels", *SHAPE_FIELDS)
_PREDICTORS = {"masks": "mask_predictor", "keypoints": "keypoint_predictor"}
_HEADS = (
    "head",
    "rpn.head",
    "roi_heads.box_predictor",
    "roi_heads.mask_predictor",
    "roi_heads.keypoint_predictor",
)
_CANDIDATES_PER_DETECTION = 10


class TorchvisionAdapter:
    """A `DetectorAdapter` that also takes ``(images, targets)``, with images of any sizes."""

    def __init__(self, model: nn.Module, options: AdapterOptions) -> None:
        self.model, self.options = model, options

    @property
    def num_classes(self) -> int | None:
        detector = _find_detector(self.model)
        predictor: object = getattr(getattr(detector, "roi_heads", None), "box_predictor", None)
        if hasattr(predictor, "cls_score"):
            return getattr(predictor.cls_score, "out_features", None)
        head = getattr(getattr(detector, "head", None), "classification_head", None)
        return getattr(head, "num_classes", None) or getattr(head, "num_columns", None)

    @property
    def num_keypoints(self) -> int | None:
        predictor = _shape_predictors(_find_detector(self.model)).get("keypoints")
        return getattr(predictor, "out_channels", None)

    @property
    def traits(self) -> ModelTraits:
        detector = _find_detector(self.model)
        if detector is None:
            return ModelTraits()
        arguments = getattr(detector, "build_arguments", None)
        own_cap = getattr(getattr(detector, "roi_heads", detector), "detections_per_img", None)
        fixed_size = getattr(detector.transform, "fixed_size", None)
        return ModelTraits(
            has_trained_backbone=arguments["pretrained"] if arguments else _is_trained(detector),
            normalises=_normalises(detector),
            undoes_normalisation=self._undoes_normalisation,
            max_detections=self.options.max_detections or own_cap,
            size=as_size(arguments["size"]) if arguments else None,
            channels=max(3, len(detector.transform.image_mean)),
            has_one_canvas=isinstance(detector, SSD) or bool(fixed_size),
        )

    @property
    def _undoes_normalisation(self) -> bool:
        return self.options.normalises_once and _normalises(_find_detector(self.model))

    def losses(self, batch: AnyBatch) -> dict[str, Tensor]:
        check_labels(batch, int(_has_background(_find_detector(self.model))), self.num_classes)
        images, targets = self._as_pair(batch)
        given = list(map(self._training_target, images, targets, _without_crowds(targets)))
        mode = nullcontext() if self.model.training else _loss_mode(self.model)
        with mode, float32_coordinates(self.model, partial(add_float32_hooks, self.model)):
            return self.model(list(images), given)

    def detect(self, batch: AnyBatch) -> list[Prediction]:
        images, _ = self._as_pair(batch)
        if not len(images):
            return []
        detector = _find_detector(self.model)
        if self.model.training and detector is not None:
            message = "In training mode this model gives no detections. Call .eval() first."
            raise MODEL_OUTPUT.exception(message, kind=RuntimeError)
        with (
            _detection_limit(detector, self.options.max_detections),
            float32_coordinates(self.model, partial(add_float32_hooks, self.model)),
        ):
            return self.model(list(images))

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """Group the parameters. The feature pyramid goes with the heads, not the backbone."""
        backbone = getattr(unwrap(self.model), "backbone", None)
        body = getattr(backbone, "body", getattr(backbone, "features", backbone))
        inside = list(body.parameters()) if isinstance(body, nn.Module) else []
        return backbone_first(self.model, inside)

    def _training_target(
        self, image: Tensor, target: BoxDict, rows: Tensor | slice
    ) -> dict[str, Tensor]:
        """Select these rows of the fields that the model takes."""
        own = record.field_names if (record := find_record(target["labels"])) else None
        names = *_MODEL_FIELDS, *(name for name in own or () if not box_field(name).is_flag)
        fields = {name: target[name][rows] for name in names if name in target}
        for name in _shape_predictors(_find_detector(self.model)):
            if not len(fields["boxes"]):
                row = image.shape[-2:] if name == "masks" else (self.num_keypoints or 1, 3)
                fields[name] = torch.zeros((0, *row), device=image.device)
            elif name not in fields:
                raise FIELD_MISSING.exception(
                    f'The model learns from "{name}", and the data has none. Read the files with '
                    f'{name}=True, or give "{name}" in each target of your own dataset.'
                )
            elif name == "keypoints":
                points = fields[name]
                check_keypoint_count(self.num_keypoints or points.shape[1], points.shape[1])
                fields[name] = F.pad(points, (0, 3 - points.shape[2]), value=1)  # all are visible
            elif not fields[name].is_floating_point():
                fields[name] = (fields[name] != 0).to(torch.uint8)  # an object may be 255
        return fields

    def _as_pair(self, batch: AnyBatch) -> tuple[Sequence[Tensor], Sequence[Target]]:
        if isinstance(batch, DetectionBatch):
            given, batch = batch.normalisation, batch.to_torchvision()
        else:
            given = (records_of(batch) or BatchRecords()).normalisation
        images, targets = batch
        if given and self._undoes_normalisation:
            return list(map(given.undo, images)), targets
        return images, targets


def add_float32_hooks(model: nn.Module) -> list[RemovableHandle]:
    """Keep anchors and the heads' outputs in float32, and so also decoding, matching and NMS."""
    handles = []
    for name, module in (_find_detector(model) or nn.Module()).named_modules():
        if name in _HEADS:
            handles.append(module.register_forward_hook(widen_output))
        elif name in ("anchor_generator", "rpn.anchor_generator"):
            handles.append(module.register_forward_pre_hook(widen_anchor_inputs))
    return handles


def _without_crowds(targets: Sequence[BoxDict]) -> list[Tensor | slice]:
    """Give the rows of each target that are not crowd regions."""
    flags = to_cpu([target.get("iscrowd") for target in targets])
    rows: list[Tensor | slice] = [
        torch.as_tensor(crowds == 0).nonzero()[:, 0]
        if crowds is not None and crowds.any()
        else slice(None)
        for crowds in flags
    ]
    return to_device(rows, targets[0]["boxes"].device) if targets else rows


def _normalises(detector: TorchvisionDetector | None) -> bool:
    return detector is not None and any(detector.transform.image_mean)


def _has_background(detector: TorchvisionDetector | None) -> bool:
    return hasattr(detector, "roi_heads") or isinstance(detector, SSD)


def _is_trained(detector: TorchvisionDetector) -> bool:
    """Whether the first BatchNorm has seen batches. SSDlite's constructor runs one itself."""
    layers = getattr(detector, "backbone", detector).modules()
    counts = (getattr(layer, "num_batches_tracked", None) for layer in layers)
    return int(next((cpu_values(count) for count in counts if count is not None), 0)) > 1


@contextmanager
def _detection_limit(detector: TorchvisionDetector | None, count: int | None) -> Iterator[None]:
    """Temporarily keep ``count`` detections per image, from enough candidates."""
    with ExitStack() as stack:
        if detector is not None and count is not None:
            heads = getattr(detector, "roi_heads", detector)
            stack.callback(setattr, heads, "detections_per_img", heads.detections_per_img)
            heads.detections_per_img = count
            candidates = _CANDIDATES_PER_DETECTION * count
            if hasattr(detector, "topk_candidates"):
                stack.callback(setattr, detector, "topk_candidates", detector.topk_candidates)
                detector.topk_candidates = max(detector.topk_candidates, candidates)
            for limits in proposal_limits(detector.rpn) if hasattr(detector, "rpn") else ():
                stack.callback(limits.update, testing=limits["testing"])
                limits["testing"] = max(limits["testing"], candidates)
        yield


def _find_detector(model: nn.Module) -> TorchvisionDetector | None:
    """Find the detector in a model by its input step, which torchvision calls ``transform``."""
    for module in model.modules():
        if hasattr(getattr(module, "transform", None), "image_mean"):
            return module
    return None


def _inputs(model: nn.Module) -> ModelInputs | None:
    detector: TorchvisionDetector = _find_detector(model)
    transform = detector.transform
    if not isinstance(transform, GeneralizedRCNNTransform):
        return None
    means = len(transform.image_mean)
    size = getattr(detector, "build_arguments", {}).get("size")
    return ModelInputs(
        dtype=next(detector.parameters()).dtype,
        channels=(1, means) if means > 1 else (),  # subtracting the means repeats a grey channel
        fields=("boxes", "labels", *_shape_predictors(detector)),
        takes_unit_range=max(transform.image_mean) <= 1,
        resize=partial(_resized, transform),
        built_for=None if size is None else as_size(size),
        has_background=_has_background(detector),
    )


def _resized(transform: GeneralizedRCNNTransform, size: Size) -> Size:
    if type(transform).resize is not GeneralizedRCNNTransform.resize:
        return size
    if transform.fixed_size is not None:
        return transform.fixed_size[1], transform.fixed_size[0]
    scale = min(transform.min_size[-1] / min(size), transform.max_size / max(size))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def _shape_predictors(detector: TorchvisionDetector | None) -> dict[str, nn.Module]:
    """The last layers for masks and for keypoints, by field, where the detector has them."""
    heads = getattr(detector, "roi_heads", None)
    layers = {name: getattr(heads, layer, None) for name, layer in _PREDICTORS.items()}
    return {name: layer for name, layer in layers.items() if layer is not None}


@contextmanager
def _loss_mode(model: nn.Module) -> Iterator[None]:
    """Make a detector in evaluation mode return losses, which it does only in training mode.

    Only it and its containers change mode, so BatchNorm does not learn from validation images.
    """
    with keeping_modes(model):
        unwrap(model).training = True
        for module in model.modules():
            if list(module.children()) and not hasattr(module, "running_mean"):
                module.training = True
        yield


FAMILY = ModelFamily(lambda model: _find_detector(model) is not None, TorchvisionAdapter, _inputs)
