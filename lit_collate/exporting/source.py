"""What `export` asks of a `DetectionModule` and of a fastai learner."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn

from lit_collate.models.adapters.base import DetectorAdapter
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import Code
from lit_collate.structures.torch_private import uncompiled

CANNOT_EXPORT = Code(
    "cannot-export",
    "error",
    meaning="The model needs something that an exported file cannot hold: a validation transform, "
    "tiles, images that are not RGB, or code that torch cannot trace.",
    fix="Do as the message says, or keep the checkpoint and use `predict`.",
)

Module = TypeVar("Module", bound=nn.Module)
Beside = TypeVar("Beside")


class ExportSource(NamedTuple):
    """A model that runs in float32 on the CPU, and what its ``predict`` knows about it."""

    model: nn.Module
    adapter: DetectorAdapter
    record: TrainingRecord
    predict: Callable[..., Mapping[str, Any]]
    """The user's own, which the file must match. It takes the options of `export`."""
    first_label: int = 1
    labels: Sequence[int] | None = None
    """The label that ``predict`` gives for each of the model's. None if they are the same."""

    def relabelled(self, found: Mapping[str, Any]) -> dict[str, Any]:
        """Give one image's detections the labels of ``predict``."""
        if self.labels is None:
            return dict(found)
        table = torch.tensor([*self.labels, 0])  # a label that has no class becomes the background
        return {**found, "labels": table[found["labels"].clamp(max=len(self.labels))]}


@runtime_checkable
class Exportable(Protocol):
    def export_source(self) -> AbstractContextManager[ExportSource]:
        """Lend the model for an export. Afterwards, everything is as it was."""


def in_float32_on_cpu(model: Module) -> Module:
    """Give the model itself if it is in float32 on the CPU, or else a copy that is."""
    tensors = (*model.parameters(), *model.buffers())
    if all(t.is_cpu and (t.dtype == torch.float32 or not t.is_floating_point()) for t in tensors):
        return model
    return copy_of(model, None)[0].to("cpu", torch.float32)


def copy_of(model: Module, beside: Beside) -> tuple[Module, Beside]:
    """Copy a model together with an object that refers to it, such as its adapter.

    No part of the copy is compiled.
    """
    values = (value for module in model.modules() for value in vars(module).values())
    # A result that a step has kept, such as its last loss, cannot be copied with its gradient.
    copies: dict[int, object] = {
        id(one): one.detach() for one in values if isinstance(one, Tensor) and one.grad_fn
    }
    try:
        for module in reversed(list(model.modules())):  # inner parts first
            if uncompiled(module) is not module:
                copies[id(module)] = copy.deepcopy(uncompiled(module), copies)
        return copy.deepcopy((model, beside), copies)
    except (TypeError, RuntimeError) as error:
        raise CANNOT_EXPORT.exception(
            f"The export works on a copy of the model, which cannot be made: {error}. Remove that "
            "attribute first."
        ) from error
