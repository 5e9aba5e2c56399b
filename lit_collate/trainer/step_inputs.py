"""What a step needs of a batch, whichever ``output`` the loader has."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lit_collate.core.batch import Collated, DetectionBatch, TargetList
from lit_collate.core.errors import DataWarning
from lit_collate.core.types import Target

AnyBatch = DetectionBatch | tuple[Sequence[Tensor], Sequence[Target]]


class StepInputs(NamedTuple):
    images: Sequence[Tensor]
    targets: Sequence[Target]
    collated: Collated | None = None
    """None if the images cannot be traced to their originals, as after another collate."""


def as_pair(batch: AnyBatch, dtype: Any) -> tuple[Sequence[Tensor], Sequence[Target]]:
    return batch.to(dtype).to_torchvision() if isinstance(batch, DetectionBatch) else batch


def collated_of(batch: object) -> Collated | None:
    """What the collate knew of a batch, if the batch still holds that."""
    if isinstance(batch, DetectionBatch):
        return Collated(batch.origins, batch.boxes, batch.labels, batch.mask)
    if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], TargetList):
        return batch[1].collated
    return None


def unpack_batch(batch: AnyBatch, dtype: Any, before_transfer: Collated | None) -> StepInputs:
    """``before_transfer`` serves when the transfer or a hook has built the lists anew."""
    images, targets = as_pair(batch, dtype)
    collated = collated_of((images, targets)) or before_transfer
    if collated is None:
        if isinstance(targets, TargetList):
            _warn_of_canvas_pixels("The precision setting has cast", 'Use output="padded".')
        return StepInputs(images, targets)
    canvases = [geometry.canvas for geometry in collated.origins.geometries]
    if [tuple(image.shape[-2:]) for image in images] != canvases:
        _warn_of_canvas_pixels("A step after the collate has resized", "Use the collate's size.")
        return StepInputs(images, targets)
    return StepInputs(images, targets, collated)


def _warn_of_canvas_pixels(cause: str, fix: str) -> None:
    warnings.warn(
        f"{cause} the batch, so detections stay in the batch's pixels and have no ids. {fix}",
        DataWarning,
        stacklevel=1,
    )
