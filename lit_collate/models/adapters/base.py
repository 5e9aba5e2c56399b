"""The interface that training and the validator use for a detector of any family."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lit_collate.problems import Code, SampleRef, plural
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.classes import LABEL_BACKGROUND, LABEL_RANGE
from lit_collate.structures.devices import cpu_values, to_cpu
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.record import plain_id
from lit_collate.structures.targets import Prediction, Target
from lit_collate.structures.torch_private import uncompiled, unsharded

UNSUPPORTED_MODEL = Code(
    "unsupported-model",
    "error",
    meaning="The model is not a known torchvision or Hugging Face detector, and not a complete "
    "`DetectorAdapter`.",
    fix="Give it `num_classes`, `losses`, `detect` and `parameter_groups`.",
    raises=TypeError,
)
MODEL_OUTPUT = Code(
    "model-output",
    "error or warning",
    meaning="The model does not return detections, or returns them in another form. Odd boxes, "
    "which an untrained model may give too, are a warning.",
    fix="Call it in evaluation mode. Return one dict of `boxes`, `labels` and `scores` per image, "
    "with corners in pixels.",
)
MODEL_SIZE = Code(
    "model-size",
    "error or warning",
    meaning="The model cannot take this image size, enlarges it more than 3 times, or was built "
    "for a size that differs by more than a factor of 2.",
    fix="Give the data and the model the same size.",
)
IMAGE_CHANNELS = Code(
    "image-channels",
    "error",
    meaning="The model cannot take an image with this number of channels.",
    fix='Open images with `.convert("RGB")`, or build the model for these channels.',
)
IMAGE_DTYPE = Code(
    "image-dtype",
    "error",
    meaning="The model cannot take pixels of this dtype.",
    fix="Convert images with `v2.ToImage()` and `v2.ToDtype(torch.float32, scale=True)`.",
)
FIELD_MISSING = Code(
    "field-missing",
    "error",
    meaning="The model needs labels, masks or keypoints that the targets lack.",
    fix="Give that field as a tensor in every training target, or use a model that does not need "
    "it.",
)
KEYPOINT_COUNT = Code(
    "keypoint-count",
    "error",
    meaning="The model and the data have different numbers of keypoints for each object.",
    fix="Pass the data's number to `build_detector` as `num_keypoints`.",
)

AnyBatch = DetectionBatch | tuple[Sequence[Tensor], Sequence[Target]]


@runtime_checkable
class DetectorAdapter(Protocol):
    """The interface that `DetectionModule` and ``detection_learner`` need from a model.

    Give your own ``nn.Module`` these four members, or write them on a class that holds one. A
    batch has float images in 0..1, unless the data was given ``mean`` and ``std``. Boxes are
    corners in those images' pixels, and labels start at 1.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> class Nothing(torch.nn.Linear):
        ...     num_classes = 2
        ...
        ...     def losses(self, batch):
        ...         return {"bias": self.bias.square().sum()}
        ...
        ...     def detect(self, batch):
        ...         boxes, labels = torch.zeros(0, 4), torch.zeros(0, dtype=torch.int64)
        ...         return [{"boxes": boxes, "labels": labels, "scores": boxes[:, 0]}] * len(batch)
        ...
        ...     def parameter_groups(self):
        ...         return [list(self.parameters())]
        >>> isinstance(Nothing(1, 1), lc.DetectorAdapter)
        True
    """

    @property
    def num_classes(self) -> int | None:
        """The number of classes, with the background. None if it is unknown."""

    def losses(self, batch: DetectionBatch) -> dict[str, Tensor]:
        """Return the losses by name. Their sum is minimised.

        Validation also calls this, in evaluation mode. It must not wait for other ranks there.

        Args:
            batch: on the model's device. Only the rows of ``batch.mask`` are real boxes.
                Masks, keypoints, corners and your own fields are in ``batch.extras``.
        """

    def detect(self, batch: DetectionBatch) -> list[Prediction]:
        """Return one dict of ``boxes``, ``labels`` and ``scores`` per image.

        It may also have ``masks``, ``keypoints`` or ``corners``, as a `Prediction` does.

        Args:
            batch: on the model's device. Give the boxes in its pixels.
        """

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """Group the parameters, earliest layers first. The last group is all but the backbone."""


class AdapterOptions(NamedTuple):
    first_label: int = 1
    max_detections: int | None = None
    """How many detections to keep per image. None leaves that to the model and the data."""
    normalises_once: bool = False
    """Whether to undo the data's ``mean`` and ``std`` ahead of a model that has its own. It is
    False for the models that earlier releases trained with both."""


class ModelTraits(NamedTuple):
    """Defaults and facts that the adapter of a known family offers as its ``traits``."""

    lr: float = 2e-3
    """A peak learning rate that suits the family."""
    has_trained_backbone: bool = False
    normalises: bool = False
    """Whether the model itself subtracts a mean from its images."""
    undoes_normalisation: bool = False
    """Whether it gives the same result whatever ``mean`` and ``std`` the data has."""
    max_detections: int | None = None
    classes: list[str] | None = None
    """The name of each label, if the model holds them."""
    size: Size | None = None
    """The size at which to predict when nothing else is known. None is each image's own."""
    mode: Mode = "letterbox"
    channels: int = 3
    has_one_canvas: bool = False
    """Whether its anchors or its own resize suit only one shape of image."""


def traits_of(adapter: DetectorAdapter | None) -> ModelTraits:
    traits = getattr(adapter, "traits", None)
    return traits if isinstance(traits, ModelTraits) else ModelTraits()


def check_takes_rect(adapter: DetectorAdapter | None) -> None:
    if traits_of(adapter).has_one_canvas:
        raise MODEL_SIZE.exception(
            "rect=True gives batches of several shapes, and this model is made for one, as an SSD "
            "is, or a model with fixed_size or anchor_image_size. Pass rect=False."
        )


def check_labels(batch: AnyBatch, first_label: int, num_classes: int | None) -> None:
    """Refuse a box whose label the model does not have, or takes for the background."""
    if isinstance(batch, DetectionBatch):
        rows = cpu_values(batch.labels).masked_fill(~cpu_values(batch.mask), first_label).tolist()
        ids = batch.ids
    else:
        given = to_cpu([(target.get("labels"), target.get("image_id")) for target in batch[1]])
        rows = [[] if labels is None else labels.tolist() for labels, _ in given]
        ids = [plain_id(image_id) for _, image_id in given]
    for position, (labels, image_id) in enumerate(zip(rows, ids)):
        ref = SampleRef(position, image_id)
        if (label := min(labels, default=first_label)) < first_label:
            raise (LABEL_RANGE if label < 0 else LABEL_BACKGROUND).exception(
                f"{ref} has the label {label}, and the model's classes start at {first_label}. If "
                "yours count from 0, add 1 to the labels. A model that has no background class "
                "may take first_label=0 instead.",
                ref,
            )
        if num_classes is not None and (label := max(labels, default=0)) >= num_classes:
            raise LABEL_RANGE.exception(
                f"{ref} has the label {label}, and the model's end at {num_classes - 1}. Build it "
                "for every class of the data: num_classes counts the background, and Hugging "
                "Face's num_labels does not.",
                ref,
            )


def check_keypoint_count(of_model: int, of_data: int) -> None:
    if of_model != of_data:
        raise KEYPOINT_COUNT.exception(
            f"The model has {plural(of_model, 'keypoint')} for each object, and the data has "
            f"{of_data}. Build the model with num_keypoints={of_data}."
        )


def backbone_first(model: nn.Module, backbone: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    """Make three parameter groups: the backbone's early half, its late half, and the rest."""
    known = set(map(id, backbone))
    rest = [parameter for parameter in model.parameters() if id(parameter) not in known]
    half = len(backbone) // 2
    return [group for group in (backbone[:half], backbone[half:], rest) if group]


class ModelInputs(NamedTuple):
    """The inputs that a model accepts. The validator checks batches against them."""

    dtype: torch.dtype
    channels: tuple[int, ...]
    """Every count that works; empty if that is unknown."""
    fields: tuple[str, ...]
    """What each target must hold in training."""
    takes_unit_range: bool
    resize: Callable[[Size], Size]
    """The size at which it works on an image of a given size."""
    built_for: Size | None = None
    has_background: bool = False
    """Whether it learns the label 0 as no object."""


class ModelFamily(NamedTuple):
    """How to recognise one kind of model, adapt it and describe its inputs."""

    matches: Callable[[nn.Module], bool]
    adapter: Callable[[nn.Module, AdapterOptions], DetectorAdapter]
    inputs: Callable[[nn.Module], ModelInputs | None] = lambda model: None


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Restore each layer's own mode afterwards, so that a frozen BatchNorm stays frozen."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside ``torch.compile``, DDP, FSDP or a PEFT model."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    if (inner := unsharded(uncompiled(model))) is not model:
        return unwrap(inner)
    if callable(get_base_model := getattr(type(model), "get_base_model", None)):
        return get_base_model(model)
    return model
