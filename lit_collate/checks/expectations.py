"""What a batch is checked against: the user's options, and the model if it is recognised."""

from dataclasses import dataclass

from torch import nn

from lit_collate.checks.options import CheckOptions
from lit_collate.models.adapters import find_adapter, find_inputs
from lit_collate.models.adapters.base import ModelInputs, traits_of
from lit_collate.models.adapters.hugging_face import class_count_inside
from lit_collate.structures.geometry import Size


@dataclass(frozen=True)
class Expectations:
    """What the rules compare a batch with."""

    num_classes: int | None = None
    size: Size | None = None
    first_label: int = 1
    normalises: bool = False
    """Whether the model subtracts a mean from its images."""
    inputs: ModelInputs | None = None
    classes_from_zero: int | None = None
    """The class count for a batch that is in a Hugging Face model's own form."""
    goes_straight_in: bool = False
    """Whether none of the user's code, which may convert the batch, runs before the detector."""
    training: bool = False
    """Whether the model gets the targets too."""
    has_failed: bool = False
    """Whether the step has raised, so that every possible cause is worth naming."""

    @classmethod
    def of(cls, options: CheckOptions, model: nn.Module | None = None) -> "Expectations":
        """Take the user's options, and read from the model what they leave open."""
        adapter = find_adapter(model)
        counted = None if model is None else class_count_inside(model)
        return cls(
            options.num_classes or (adapter.num_classes if adapter else None),
            options.size,
            options.first_label,
            normalises=traits_of(adapter).normalises,
            inputs=find_inputs(model),
            classes_from_zero=options.num_classes or counted,
        )
