"""The adapter for Hugging Face's detectors. It does the work of their image processors."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, distributed, nn
from torch.utils.hooks import RemovableHandle

from lit_collate.models.adapters.base import (
    IMAGE_CHANNELS,
    MODEL_SIZE,
    UNSUPPORTED_MODEL,
    AdapterOptions,
    ModelFamily,
    ModelTraits,
    backbone_first,
    check_labels,
    unwrap,
)
from lit_collate.models.precision import (
    MODEL_PRECISION,
    float32_coordinates,
    is_half,
    narrow_input,
    repeat_in_float32,
    widen,
    widen_output,
)
from lit_collate.problems import SampleRef
from lit_collate.structures.batch import IMAGENET_MEAN, IMAGENET_STD, DetectionBatch
from lit_collate.structures.boxes import to_xyxy
from lit_collate.structures.classes import BACKGROUND, UNUSED, ClassMap, is_background
from lit_collate.structures.devices import cpu_values
from lit_collate.structures.geometry import Mode, as_size
from lit_collate.structures.normalisation import BRIGHTEST_NORMALISED, IMAGE_RANGE, is_normalised
from lit_collate.structures.targets import Prediction
from lit_collate.structures.torch_private import SHARDED_PREFIX, is_sharded
from lit_collate.structures.types import Frame

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel
    from transformers.utils import ModelOutput


class Conventions(NamedTuple):
    """How one family prepares its inputs and scores its outputs."""

    uses_mask: bool
    """With a mask, boxes are relative to the image; without, to the padded canvas."""
    has_no_object_class: bool
    """If so, each query gives its best class by softmax. If not, the highest sigmoids are kept."""
    is_normalised: bool = True
    top_k: int | None = None
    """How many detections its processor keeps. None is as many as there are queries."""
    size: int = 800
    mode: Mode = "letterbox"
    size_multiple: int = 1

    @property
    def frame(self) -> Frame:
        return "content" if self.uses_mask else "canvas"


_FOCAL_DETR = Conventions(uses_mask=True, has_no_object_class=False, top_k=100)
_RT_DETR = Conventions(
    uses_mask=False,
    has_no_object_class=False,
    is_normalised=False,
    size=640,
    mode="stretch",
    size_multiple=32,
)
CONVENTIONS = {  # by the config's model_type
    "detr": Conventions(uses_mask=True, has_no_object_class=True),
    "conditional_detr": _FOCAL_DETR,
    "deformable_detr": _FOCAL_DETR,
    "yolos": Conventions(uses_mask=False, has_no_object_class=True),
    "rt_detr": _RT_DETR,
    "rt_detr_v2": _RT_DETR,
    "d_fine": _RT_DETR,
}
_BACKBONE_PREFIXES = ("model.backbone.", "vit.")
_LOSS_WEIGHTS = {"loss_bbox": "bbox_loss_coefficient", "loss_giou": "giou_loss_coefficient"}


class HuggingFaceAdapter:
    """A `DetectorAdapter` for the families in `CONVENTIONS`."""

    def __init__(self, model: nn.Module, options: AdapterOptions) -> None:
        self.model, self.options = model, options
        self._conventions = CONVENTIONS[self._config.model_type]

    @property
    def _config(self) -> "PretrainedConfig":
        return unwrap(self.model).config

    @property
    def num_classes(self) -> int:
        return self._config.num_labels + self.options.first_label

    @property
    def traits(self) -> ModelTraits:
        fixed_size = getattr(self._config, "anchor_image_size", None)
        return ModelTraits(
            lr=1e-4,
            has_trained_backbone=bool(self._config.name_or_path),
            undoes_normalisation=self._channels == 3,
            max_detections=self._max_detections(),
            classes=self._classes(),
            size=as_size(fixed_size or self._conventions.size),
            mode=self._conventions.mode,
            channels=self._channels,
            has_one_canvas=bool(fixed_size),
        )

    def losses(self, batch: DetectionBatch) -> dict[str, Tensor]:
        """Return the main losses, weighted. The rest of the total is ``loss_auxiliary``."""
        if self._config.model_type == "d_fine" and batch.images.dtype == torch.float64:
            raise MODEL_PRECISION.exception(
                "D-FINE's loss does not work in float64. Use a precision of 32 or less."
            )
        check_labels(batch, self.options.first_label, self.num_classes)
        output = self._run(_unmask_moved_images(batch), with_labels=True)
        parts = {}
        for name in ("loss_ce", "loss_vfl", "loss_bbox", "loss_giou"):
            if name in output.loss_dict:
                weight = getattr(self._config, _LOSS_WEIGHTS.get(name, ""), 1)
                parts[name] = output.loss_dict[name] * weight
        parts["loss_auxiliary"] = output.loss - sum(parts.values())
        if distributed.is_initialized():  # DDP waits for layers that a batch may not use
            trained = (one for one in self.model.parameters() if one.requires_grad)
            weights = (one for one in trained if not is_sharded(one))
            parts["loss_auxiliary"] += sum(one.reshape(-1)[:1].sum() * 0 for one in weights)
        return parts

    def detect(self, batch: DetectionBatch) -> list[Prediction]:
        if not len(batch):
            return []
        batch = _unmask_moved_images(batch)
        output = self._run(batch, with_labels=False)
        found: list[Prediction] = []
        frames = [one.frame(self._conventions.frame) for one in batch.origins.geometries]
        for logits, boxes, frame in zip(output.logits, output.pred_boxes, frames):
            scores, queries, classes = self._best(widen(logits))
            corners = to_xyxy(widen(boxes)[queries], "cxcywhn", frame)
            labels = classes + self.options.first_label
            found.append({"boxes": corners, "labels": labels, "scores": scores})
        return found

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        named = unwrap(self.model).named_parameters()
        plain = ((name.replace(SHARDED_PREFIX, ""), one) for name, one in named)
        backbone = [one for name, one in plain if name.startswith(_BACKBONE_PREFIXES)]
        return backbone_first(self.model, backbone)

    def _run(self, batch: DetectionBatch, with_labels: bool) -> "ModelOutput":
        self._check_images(batch)
        mean, std = self._mean_and_std(batch)
        if not with_labels:
            batch = copy.copy(batch)
            batch.labelled = torch.tensor([False] * len(batch), device="cpu")
        frame, first_label = self._conventions.frame, self.options.first_label
        inputs: dict[str, Any] = {**batch.to_detr(mean, std, frame, first_label)}
        if not self._conventions.uses_mask:
            del inputs["pixel_mask"]
        dtype = next(self.model.parameters()).dtype
        inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
        for target in inputs.get("labels", ()):
            target["boxes"] = target["boxes"].to(torch.promote_types(dtype, torch.float32))
        with float32_coordinates(self.model, partial(_add_hooks, self.model)):
            try:
                return self.model(**inputs, return_dict=True)
            except RuntimeError as error:
                if "k out of range" not in str(error):  # from torch.topk
                    raise
                raise MODEL_SIZE.exception(
                    f"The model picks its {self._queries()} queries from the cells of its feature "
                    f"maps, and images of {tuple(batch.images.shape[2:])} give fewer. Pass a "
                    "larger size= to the data, or build the model with fewer queries."
                ) from error

    def _best(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the score, the query and the class of one image's detections, best first."""
        if self._conventions.has_no_object_class:
            scores, classes = logits.softmax(-1)[:, :-1].max(-1)
            scores, queries = scores.topk(min(self._max_detections(), len(scores)))
            return scores, queries, classes[queries]
        scores, cells = logits.sigmoid().flatten().topk(min(self._top_k(), logits.numel()))
        return scores, cells // logits.shape[1], cells % logits.shape[1]

    def _queries(self) -> int:
        config = self._config
        if getattr(config, "two_stage", False):
            return config.two_stage_num_proposals
        return getattr(config, "num_queries", None) or config.num_detection_tokens

    def _top_k(self) -> int:
        return self.options.max_detections or self._conventions.top_k or self._queries()

    def _max_detections(self) -> int:
        return min(self._top_k(), self._queries())

    @property
    def _channels(self) -> int:
        layers = (one for one in self.model.modules() if isinstance(one, nn.Conv2d))
        return next((layer.in_channels for layer in layers), 3)

    def _classes(self) -> list[str] | None:
        names = [str(name) for _, name in sorted(self._config.id2label.items())]
        if all(name.startswith("LABEL_") for name in names):
            return None
        first = self.options.first_label
        marked = [f"{UNUSED}{n}" if _is_unused(n, name) else name for n, name in enumerate(names)]
        return list(ClassMap.by_label([BACKGROUND] * first + marked, first).names)

    def _mean_and_std(self, batch: DetectionBatch) -> tuple[Sequence[float], Sequence[float]]:
        """The family's for RGB. A model of other channels gets its images as the data made them."""
        if self._channels == 3:
            is_normalised = self._conventions.is_normalised
            return (IMAGENET_MEAN, IMAGENET_STD) if is_normalised else ((0, 0, 0), (1, 1, 1))
        given = batch.normalisation
        return ((0,), (1,)) if given is None else (given.mean, given.std)

    def _check_images(self, batch: DetectionBatch) -> None:
        images, model = batch.images, type(unwrap(self.model)).__name__
        size, multiple = tuple(images.shape[2:]), self._conventions.size_multiple
        channels = self._channels
        if images.shape[1] != channels and (images.shape[1], channels) != (1, 3):
            ref = SampleRef(0, batch.ids[0])
            raise IMAGE_CHANNELS.exception(
                f"{ref} has an image of {images.shape[1]} channels, and the model takes "
                f'{channels}. Open images with .convert("RGB"), or build the model for these '
                "channels.",
                ref,
            )
        if size[0] % multiple or size[1] % multiple:
            raise MODEL_SIZE.exception(
                f"{model} needs sides that are multiples of {multiple}, and the batch has {size}. "
                "Pass such a size= to the data."
            )
        fixed = getattr(self._config, "anchor_image_size", None)
        if fixed and not self.model.training and tuple(fixed) != size:
            raise MODEL_SIZE.exception(
                f"{model} has its anchors fixed for images of {tuple(fixed)}, and the batch has "
                f"{size}. Use that size, or load the model with anchor_image_size=None."
            )
        is_plain_rgb = batch.normalisation is None and channels == 3
        if images.is_floating_point() and is_plain_rgb and not torch.compiler.is_exporting():
            low, high = torch.stack(images.detach().aminmax()).tolist()
            if high > BRIGHTEST_NORMALISED or (low < -0.5 and any(map(is_normalised, images))):
                raise IMAGE_RANGE.exception(
                    f"The batch has pixels outside 0..1, and the adapter for {model} expects 0..1. "
                    "Divide by 255, and remove Normalize from the dataset and its transforms."
                )


def _unmask_moved_images(batch: DetectionBatch) -> DetectionBatch:
    """Mask no padding of an image that a step after the collate has moved, such as a flip."""
    if torch.compiler.is_exporting():  # a trace cannot read the boxes, and has no such step
        return batch
    batch = copy.copy(batch)
    batch.origins, size = batch.origins.copy(), as_size(tuple(batch.images.shape[2:]))
    ends = cpu_values(batch.boxes)[..., 2:].amax(dim=1).tolist()
    for record, geometry, (right, bottom) in zip(batch.origins, batch.origins.geometries, ends):
        height, width = geometry.content
        if geometry.canvas != size or right > width + 1 or bottom > height + 1:
            record.geometry = replace(geometry, canvas=size, content=size)
    return batch


def _add_hooks(model: nn.Module) -> Iterator[RemovableHandle]:
    """Keep the model's coordinates in float32."""
    for name, module in model.named_modules():
        if type(module) is nn.Linear and module.out_features in (2, 4):  # points and boxes
            yield module.register_forward_hook(repeat_in_float32)
        elif name.rpartition(".")[0].endswith("decoder_input_proj"):  # the anchors take its dtype
            yield module.register_forward_hook(widen_output)
        elif isinstance(module, nn.LayerNorm) and is_half(module.weight.dtype):
            yield module.register_forward_pre_hook(narrow_input)


def is_detector(module: nn.Module) -> TypeGuard["PreTrainedModel"]:
    """Whether this is a Hugging Face detector. It does not import transformers."""
    names = {cls.__name__ for cls in type(module).__mro__}
    return "PreTrainedModel" in names and any(name.endswith("ForObjectDetection") for name in names)


def _is_unused(number: int, name: str) -> bool:
    """Whether an entry of ``id2label`` is no class: one of COCO's gaps, or a background."""
    return name == "N/A" or (number == 0 and is_background(name))


def write_class_names(model: nn.Module, classes: Sequence[str] | None, first_label: int) -> None:
    """Write the class names into a Hugging Face model's config, for ``save_pretrained``."""
    if not classes or not is_detector(inner := unwrap(model)):
        return
    own, names = inner.config.id2label, ClassMap.by_label(classes, first_label)
    for number, name in sorted(own.items()):
        if names.is_class(number + first_label):
            own[number] = names.name_of(number + first_label)
        elif not _is_unused(number, name):
            own[number] = "N/A"
    inner.config.label2id = {name: number for number, name in own.items()}


def class_count_inside(model: nn.Module) -> int | None:
    """Count the classes of the one Hugging Face detector inside a user's module, if it has one."""
    detectors = [module for module in model.modules() if is_detector(module)]
    return detectors[0].config.num_labels if len(detectors) == 1 else None


def refuse_unknown(model: object) -> None:
    """Refuse a Hugging Face detector whose conventions are not in the table."""
    inner = unwrap(model) if isinstance(model, nn.Module) else None
    if inner is not None and is_detector(inner):
        raise UNSUPPORTED_MODEL.exception(
            f"{type(inner).__name__} is not one of the supported Hugging Face detectors: "
            f"{', '.join(CONVENTIONS)}. Write a DetectorAdapter for it."
        )


def _matches(model: nn.Module) -> bool:
    inner = unwrap(model)
    return is_detector(inner) and inner.config.model_type in CONVENTIONS


FAMILY = ModelFamily(_matches, HuggingFaceAdapter)
