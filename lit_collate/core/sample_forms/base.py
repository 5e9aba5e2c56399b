"""What a sample form is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class SampleParts:
    """A sample taken apart. Nothing in it has been converted or checked."""

    image: object
    target: dict[str, Any]
    """A new dict, with ``boxes``, ``labels`` and the per-box fields under their standard names."""
    labelled: bool = True
    """Whether the sample says what is in the image, even if that is nothing."""


def as_pair(raw: object, image: object, target: dict[str, Any]) -> object:
    return image, target


@dataclass(frozen=True)
class SampleForm:
    """One way in which a dataset may give a sample."""

    matches: Callable[[Any], bool]
    split: Callable[[Any], SampleParts]
    join: Callable[[Any, object, dict[str, Any]], object] = as_pair
    """What a transform returns, given the sample as it came, a new image and a new target."""
