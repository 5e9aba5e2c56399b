"""What the hosts and the validator ask of a detector, whatever its family."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lit_collate.core.geometry import Size
from lit_collate.core.types import Prediction, Target


class DetectorAdapter(Protocol):
    """Images are floats in 0..1, and boxes are corners in those images' pixels."""

    @property
    def num_classes(self) -> int | None:
        """With the background; None if the model does not show it."""

    @property
    def normalises(self) -> bool:
        """Whether the model subtracts a mean from its input itself."""

    def losses(self, images: Sequence[Tensor], targets: Sequence[Target]) -> dict[str, Tensor]:
        """The losses by name, also when the model is in evaluation mode."""

    def detect(self, images: Sequence[Tensor]) -> list[Prediction]:
        """One dict per image."""

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """From the earliest layers on. The last group is all that is not the backbone."""


class ModelInputs(NamedTuple):
    """What a model takes, for the validator."""

    dtype: torch.dtype
    channels: tuple[int, ...]
    """Every count that works; empty if that is unknown."""
    fields: tuple[str, ...]
    """What each target must hold in training."""
    takes_unit_range: bool
    resize: Callable[[Size], Size]
    """The size at which it works on an image of a given size."""
    built_for: Size | None = None


class ModelFamily(NamedTuple):
    matches: Callable[[nn.Module], bool]
    adapter: Callable[[nn.Module], DetectorAdapter]
    inputs: Callable[[nn.Module], ModelInputs | None] = lambda model: None
