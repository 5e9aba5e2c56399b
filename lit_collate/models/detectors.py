"""Build a detector by name, or offline from the description in a checkpoint.

Exported learners pickle `NormaliseOnly` by this module's path.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torchvision.models import get_model
from torchvision.models.detection.backbone_utils import mobilenet_backbone, resnet_fpn_backbone
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import FrozenBatchNorm2d

from lit_collate.models.adapters.base import AdapterOptions
from lit_collate.models.adapters.hugging_face import CONVENTIONS, is_detector
from lit_collate.models.adapters.torchvision import (
    TorchvisionAdapter,
    TorchvisionDetector,
    add_float32_hooks,
)
from lit_collate.models.detector_settings import apply_settings, changed_settings, settings_of
from lit_collate.models.small_fcos import fcos_resnet18, fcos_tiny
from lit_collate.models.small_rcnn import keypointrcnn_resnet18, maskrcnn_resnet18
from lit_collate.problems import INVALID_ARGUMENT, check_choice, check_count, import_extra
from lit_collate.structures.geometry import Size, SizeLike, as_size
from lit_collate.structures.torch_private import uncompiled

_OURS: dict[str, Callable[..., TorchvisionDetector]] = {
    "fcos_tiny": fcos_tiny,
    "fcos_resnet18": fcos_resnet18,
    "maskrcnn_resnet18": maskrcnn_resnet18,
    "keypointrcnn_resnet18": keypointrcnn_resnet18,
}
_CLASS_LAYERS = {  # torchvision's models, and the part of each that depends on the classes
    "fasterrcnn_resnet50_fpn": "roi_heads.box_predictor",
    "fasterrcnn_mobilenet_v3_large_fpn": "roi_heads.box_predictor",
    "maskrcnn_resnet50_fpn": "roi_heads",
    "keypointrcnn_resnet50_fpn": "roi_heads",
    "retinanet_resnet50_fpn": "head.classification_head",
    "fcos_resnet50_fpn": "head.classification_head",
    "ssdlite320_mobilenet_v3_large": "head.classification_head",
}
_TRAINED_WITHOUT_EPS = (
    "fasterrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn",
    "keypointrcnn_resnet50_fpn",
    "retinanet_resnet50_fpn",
)
_SHORT_NAMES = {
    "fasterrcnn": "fasterrcnn_resnet50_fpn",
    "maskrcnn": "maskrcnn_resnet50_fpn",
    "keypointrcnn": "keypointrcnn_resnet50_fpn",
    "retinanet": "retinanet_resnet50_fpn",
    "fcos": "fcos_resnet50_fpn",
    "ssdlite": "ssdlite320_mobilenet_v3_large",
}

_COCO_KEYPOINTS = 17
_CONFIG, _CHANGES = "transformers_config", "changes"


class NormaliseOnly(GeneralizedRCNNTransform):
    """A detector's input step without the resize, for batches that are resized already."""

    def __init__(self, stock: GeneralizedRCNNTransform, size: Size) -> None:
        super().__init__(
            min(size), max(size), stock.image_mean, stock.image_std, stock.size_divisible
        )

    def resize(self, image: Tensor, target: object = None) -> tuple[Tensor, object]:
        return image, target


def build_detector(
    name: str,
    num_classes: int,
    size: SizeLike,
    pretrained: bool = False,
    *,
    num_keypoints: int | None = None,
) -> nn.Module:
    """Build a torchvision detector that takes images in 0..1 and does not resize them again.

    Under autocast its anchors, box decoding and NMS stay in float32.

    Args:
        name: ``fasterrcnn``, ``retinanet``, ``fcos`` or ``ssdlite`` (or torchvision's full name),
            ``fasterrcnn_mobilenet_v3_large_fpn``, ``fcos_resnet18`` or ``fcos_tiny``.
            For masks, ``maskrcnn`` or ``maskrcnn_resnet18``; for keypoints, ``keypointrcnn`` or
            ``keypointrcnn_resnet18``.
        num_classes: the number of classes, with the background.
        size: the size of the batches.
        pretrained: download the published weights. Only the layers that depend on the number of
            classes get new weights. The ResNet-18 models, which need timm, get an ImageNet
            backbone.
        num_keypoints: how many keypoints each object has, for Keypoint R-CNN. None is COCO's 17.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> model = lc.build_detector("fcos_tiny", num_classes=4, size=128)
        >>> sorted(model.eval()([torch.rand(3, 128, 128)])[0])
        ['boxes', 'labels', 'scores']
    """
    return assemble_detector(name, num_classes, size, pretrained, num_keypoints, download=True)


def assemble_detector(
    name: str,
    num_classes: int,
    size: SizeLike,
    pretrained: bool = False,
    num_keypoints: int | None = None,
    *,
    download: bool,
) -> nn.Module:
    """Like `build_detector`. Without ``download``, a pretrained model has random weights."""
    check_choice("name", name, [*_OURS, *_SHORT_NAMES, *_CLASS_LAYERS])
    check_count("num_classes", num_classes, least=2)
    size = as_size(size)
    check_count("num_keypoints", num_keypoints)
    options = {}
    if name.startswith("keypointrcnn"):
        options["num_keypoints"] = int(num_keypoints or _COCO_KEYPOINTS)
    elif num_keypoints is not None:
        raise INVALID_ARGUMENT.exception(
            f'{name} finds no keypoints. Leave num_keypoints out, or build "keypointrcnn".'
        )
    if name in _OURS:
        model = _OURS[name](num_classes, pretrained, download, **options)
    else:
        full_name = _SHORT_NAMES.get(name, name)
        model = _from_torchvision(full_name, num_classes, pretrained, download, **options)
    model.transform = NormaliseOnly(model.transform, size)
    add_float32_hooks(model)
    model.build_arguments = {
        "name": name,
        "num_classes": int(num_classes),
        "size": list(size),
        "pretrained": bool(pretrained),
        **options,
    }
    model.first_settings = settings_of(model)
    return model


def _from_torchvision(
    name: str, num_classes: int, pretrained: bool, download: bool, **options: int
) -> TorchvisionDetector:
    fresh = get_model(name, weights=None, weights_backbone=None, num_classes=num_classes, **options)
    if not pretrained:
        return fresh
    if not download:
        return _with_published_layout(fresh, name)
    model = get_model(name, weights="DEFAULT")
    published = model.get_submodule(_CLASS_LAYERS[name]).state_dict()
    layers = fresh.get_submodule(_CLASS_LAYERS[name])
    shapes = {key: values.shape for key, values in layers.state_dict().items()}
    fitting = {key: values for key, values in published.items() if values.shape == shapes[key]}
    layers.load_state_dict(fitting, strict=False)
    model.set_submodule(_CLASS_LAYERS[name], layers)
    return model


def _with_published_layout(model: TorchvisionDetector, name: str) -> TorchvisionDetector:
    """Freeze the norm layers and the first stages, as torchvision does when it loads weights."""
    if name.startswith("ssdlite"):
        return model
    options = {"weights": None, "norm_layer": FrozenBatchNorm2d, "trainable_layers": 3}
    if "resnet50" in name:
        body = resnet_fpn_backbone(backbone_name="resnet50", **options).body
    else:
        body = mobilenet_backbone(backbone_name="mobilenet_v3_large", fpn=True, **options).body
    body.return_layers = model.backbone.body.return_layers
    model.backbone.body = body
    if name in _TRAINED_WITHOUT_EPS:
        for layer in body.modules():
            if isinstance(layer, FrozenBatchNorm2d):
                layer.eps = 0.0
    return model


def describe_model(model: nn.Module) -> dict[str, Any] | None:
    """Describe the architecture as plain data. None for a model that only its user can build."""
    model = uncompiled(model)
    if arguments := getattr(model, "build_arguments", None):
        # The head may have been replaced.
        adapter = TorchvisionAdapter(model, AdapterOptions())
        counts = {"num_classes": adapter.num_classes, "num_keypoints": adapter.num_keypoints}
        arguments = {name: counts.get(name) or value for name, value in arguments.items()}
        changes = changed_settings(model)
        return {**arguments, _CHANGES: changes} if changes else arguments
    if is_detector(model) and type(model).__module__.startswith("transformers."):
        config = model.config
        return {_CONFIG: config.to_json_string(use_diff=False), "name": config.name_or_path}
    return None


def settings_to_save(model: nn.Module) -> dict[str, Any]:
    """What to store beside the weights for `take_saved_settings`. Empty if nothing was changed."""
    description = describe_model(model) or {}
    return {"detector": description} if _CHANGES in description else {}


def take_saved_settings(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Give a detector the changed settings of saved weights, except those changed on it too."""
    theirs = saved.get("detector")
    own = describe_model(model) if theirs else None
    if not theirs or not own or any(own.get(key) != theirs[key] for key in ("name", "num_classes")):
        return
    model = uncompiled(model)
    untouched = settings_of(model).keys() - own.get(_CHANGES, {}).keys()
    apply_settings(model, {key: one for key, one in theirs[_CHANGES].items() if key in untouched})


def build_model(description: Mapping[str, Any], download: bool) -> nn.Module:
    """Build the model that `describe_model` described."""
    if _CONFIG not in description:
        arguments = dict(description)
        changes = arguments.pop(_CHANGES, {})
        model = assemble_detector(**arguments, download=download)
        apply_settings(model, changes)
        return model
    transformers = import_extra("transformers", "transformers")
    settings = json.loads(description[_CONFIG])
    check_choice("model_type", settings["model_type"], CONVENTIONS)
    if "use_pretrained_backbone" in settings:
        settings["use_pretrained_backbone"] = False
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    config.name_or_path = description["name"]
    return transformers.AutoModelForObjectDetection.from_config(config).float()
