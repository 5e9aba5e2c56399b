"""What a batch is checked against: the user's options, and the model where it is recognised."""

from dataclasses import dataclass

from lit_collate.checks.options import CheckOptions
from lit_collate.core.geometry import Size
from lit_collate.models.adapters import find_adapter, find_inputs
from lit_collate.models.adapters.base import ModelInputs


@dataclass(frozen=True)
class Expectations:
    num_classes: int | None = None
    size: Size | None = None
    first_label: int = 1
    normalises: bool = False
    inputs: ModelInputs | None = None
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
        return cls(
            options.num_classes or (adapter.num_classes if adapter else None),
            options.size,
            options.first_label,
            normalises=adapter is not None and adapter.normalises,
            inputs=find_inputs(model),
        )
