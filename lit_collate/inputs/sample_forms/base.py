"""What a sample form is, and what the forms share."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lit_collate.structures.classes import Classes
from lit_collate.structures.geometry import Size
from lit_collate.structures.types import BoxFormat


@dataclass(slots=True)
class SampleParts:
    """A sample taken apart. Nothing in it has been converted or checked."""

    image: object
    target: dict[str, Any]
    """A new dict: the sample's own keys, and its annotations under their standard names."""
    labelled: bool = True
    """Whether the sample says what is in the image, even if that is nothing."""
    box_format: BoxFormat = "xyxy"
    """The form's convention, which the option of that name overrides."""
    states_format: bool = False
    """Whether the sample itself says how its boxes are given, so that no option overrides it."""
    counts_from_zero: bool = False
    """Whether its first class has the label 0. Such labels are shifted to start at 1."""
    classes: Classes | None = None
    """The form's own classes, for labels that are names."""
    declared_size: Size | None = None
    """The size of the image that was labelled, where the sample says that."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The form's other values per box, among which ``per_box=`` may choose."""


@dataclass(frozen=True)
class ImageFile:
    """An image that is still to be read. A bare string is never taken for one."""

    file: str | os.PathLike[str] | bytes
    upright: bool = False
    """Whether the form's own library applies the EXIF rotation."""


def same_container(raw: object, image: object, target: dict[str, Any]) -> object:
    return {**target, "image": image} if isinstance(raw, Mapping) else (image, target)


@dataclass(frozen=True)
class SampleForm:
    """One way in which a dataset may give a sample."""

    matches: Callable[[Any], bool]
    split: Callable[[Any], SampleParts]
    join: Callable[[Any, object, dict[str, Any]], object] = same_container
    """What a transform returns, given the sample as it came, a new image and a new target."""


def is_tuple(raw: object, *lengths: int) -> bool:
    return isinstance(raw, tuple | list) and len(raw) in lengths


def target_dict(raw: Any) -> Mapping[str, Any]:
    """The dict of ``(image, dict)`` or of ``{"image": ...}``; an empty one for other samples."""
    if isinstance(raw, Mapping):
        return raw if "image" in raw else {}
    return raw[1] if is_tuple(raw, 2) and isinstance(raw[1], Mapping) else {}


def image_and_target(raw: Any) -> tuple[Any, dict[str, Any]]:
    """The image of a sample that has a `target_dict`, and a new dict of all else."""
    target = dict(target_dict(raw))
    return target.pop("image") if isinstance(raw, Mapping) else raw[0], target


def is_records(value: Any) -> bool:
    """Whether it is a list or an array of dicts, or an empty one."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and all(isinstance(row, Mapping) for row in value)


def as_columns(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """One list per key, with None where a record lacks it."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key) for record in records] for key in keys}


def declared_size(record: Mapping[str, Any]) -> Size | None:
    try:
        height, width = (round(float(record[side])) for side in ("height", "width"))
    except (KeyError, TypeError, ValueError):
        return None
    return (height, width) if height > 0 and width > 0 else None
