"""What a batch form is, and the one view of a batch that every form gives to the rules."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_collate.core.errors import SampleRef
from lit_collate.core.geometry import Size
from lit_collate.core.origin import Origin, Origins
from lit_collate.core.pixels import as_chw, is_channels_last
from lit_collate.core.problems import Problem, make_problem


@dataclass
class SampleView:
    """One sample as the batch holds it. Nothing is repaired, so its parts may be of any type."""

    ref: SampleRef
    image: Tensor
    boxes: Any = None
    """The real rows, in pixels. None if the sample is not labelled for detection."""
    labels: Any = None
    origin: Origin | None = None
    problems: list[Problem] = field(default_factory=list)
    """Faults in the padding, which has been taken out."""

    @property
    def size(self) -> Size:
        shape = tuple(self.image.shape)
        if len(shape) > 2 and is_channels_last(shape):
            return shape[-3], shape[-2]
        return shape[-2], shape[-1]


@dataclass
class BatchView:
    samples: list[SampleView]
    problems: list[Problem] = field(default_factory=list)
    """Faults of the form itself."""
    changes: Mapping[str, int] = field(default_factory=dict)

    def add_origins(self, origins: Origins) -> None:
        if len(origins) == len(self.samples):
            self.changes = origins.changes
            for sample, origin in zip(self.samples, origins):
                sample.origin = origin

    def has_one_per_image(self, *columns: Sized) -> bool:
        """Whether each column is as long as the batch. If not, that is noted as a problem."""
        for column in columns:
            if len(column) != len(self.samples):
                counts = {"images": len(self.samples), "targets": len(column)}
                self.problems.append(make_problem("count-mismatch", "targets", None, **counts))
                return False
        return True


class BatchForm(NamedTuple):
    """One way in which a loader may give a batch."""

    matches: Callable[[Any], bool]
    inspect: Callable[[Any], BatchView | None]
    """None if the batch holds no images after all."""


def batch_parts(batch: object) -> list[Any]:
    """A batch as ``[images, targets, ...]``, whether it is a tuple or a dict."""
    if isinstance(batch, tuple | list):
        return list(batch)
    if not isinstance(batch, Mapping):
        return [batch]
    for key in ("image", "images", "pixel_values"):
        if key in batch:
            targets = batch if "boxes" in batch else batch.get("targets", batch.get("target"))
            return [batch[key], targets]
    return []


def targets_of(batch: object) -> Any:
    parts = batch_parts(batch)
    return parts[1] if len(parts) > 1 else None


def as_plain_tensor(value: object) -> Any:
    """A plain tensor where the value can be one; ragged lists and strings stay as they are."""
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor)
    try:
        return torch.tensor(np.asarray(value))
    except (TypeError, ValueError, RuntimeError):
        return value


def view_images(images: object, has_boxes: bool = True) -> BatchView | None:
    """A view with no targets yet. Without boxes, only what is plainly images counts as images."""
    least_axes = 2 if has_boxes else 3
    if isinstance(images, Tensor | np.ndarray):
        if images.ndim <= least_axes or (images.ndim > 4 and not has_boxes):
            return None
        each = list(as_plain_tensor(images))
    elif isinstance(images, tuple | list) and images:
        if not all(_is_image(image, least_axes) for image in images):
            return None
        each = [as_chw(x) if isinstance(x, Image.Image) else as_plain_tensor(x) for x in images]
    else:
        return None
    return BatchView([SampleView(SampleRef(i), image) for i, image in enumerate(each)])


def _is_image(value: object, least_axes: int) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= least_axes
