"""What a batch is checked against: the user's options, and the model where it is recognised."""

from dataclasses import dataclass

from torch import nn

from lit_collate.checks.options import CheckOptions
from lit_collate.models.adapters import find_adapter, find_inputs
from lit_collate.models.adapters.base import ModelInputs, traits_of
from lit_collate.models.adapters.hugging_face import class_count_inside
from lit_collate.structures.geometry import Size


@dataclass(frozen=True)
class Expectations:
    num_classes: int | None = None
    size: Size | None = None
    first_label: int = 1
    normalises: bool = False
    inputs: ModelInputs | None = None
    classes_from_zero: int | None = None
    """For a batch that is in a Hugging Face model's own form already."""
    goes_straight_in: bool = True
    """False if the user's code may convert the batch before the model gets it."""
    training: bool = False
    """Whether the model gets the targets too."""
    has_failed: bool = False
    """Whether the step has raised, so that what only may be at fault is worth naming."""

    @classmethod
    def of(cls, options: CheckOptions, model: object = None) -> "Expectations":
        """What was not given is read off the model."""
        adapter = find_adapter(model)
        counted = class_count_inside(model) if isinstance(model, nn.Module) else None
        return cls(
            options.num_classes or (adapter.num_classes if adapter else None),
            options.size,
            options.first_label,
            normalises=traits_of(adapter).normalises,
            inputs=find_inputs(model),
            classes_from_zero=options.num_classes or counted,
        )
