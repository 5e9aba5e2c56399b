"""What a step needs of a batch, whichever ``output`` the loader has."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lit_collate.core.batch import Collated, DetectionBatch, TargetList, collated_of_batch
from lit_collate.core.errors import DataWarning
from lit_collate.core.rebatch import batch_of
from lit_collate.core.types import Target
from lit_collate.models.adapters.base import DetectorAdapter
from lit_collate.models.adapters.torchvision import AnyBatch, TorchvisionAdapter


class StepInputs(NamedTuple):
    images: Sequence[Tensor]
    targets: Sequence[Target]
    collated: Collated | None = None
    """None if the images cannot be traced to their originals, as after another collate."""


def for_adapter(
    adapter: DetectorAdapter, batch: AnyBatch, dtype: Any, before_transfer: Collated | None
) -> Any:
    """A `DetectionBatch`; only torchvision's detectors get ``(images, targets)`` as they are."""
    if isinstance(batch, DetectionBatch):
        return batch.to(dtype)
    images, targets = batch
    if isinstance(adapter, TorchvisionAdapter) or not len(images):
        return batch
    collated = collated_of(batch) or before_transfer
    if collated is None or not _fits(collated, images):
        return batch_of(images, targets).to(dtype)
    return batch_of(images, targets, collated.origins, collated.normalisation).to(dtype)


def collated_of(batch: object) -> Collated | None:
    """What the collate knew of a batch, if the batch still holds that."""
    if isinstance(batch, DetectionBatch):
        return collated_of_batch(batch)
    if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], TargetList):
        return batch[1].collated
    return None


def unpack_batch(batch: AnyBatch, dtype: Any, before_transfer: Collated | None) -> StepInputs:
    """``before_transfer`` serves when the transfer or a hook has built the lists anew."""
    images, targets = (
        batch.to(dtype).to_torchvision() if isinstance(batch, DetectionBatch) else batch
    )
    collated = collated_of((images, targets)) or before_transfer
    if collated is None:
        if isinstance(targets, TargetList):
            _warn_of_canvas_pixels("The precision setting has cast", 'Use output="padded".')
        return StepInputs(images, targets)
    if not _fits(collated, images):
        _warn_of_canvas_pixels("A step after the collate has resized", "Use the collate's size.")
        return StepInputs(images, targets)
    return StepInputs(images, targets, collated)


def _fits(collated: Collated, images: Sequence[Tensor]) -> bool:
    canvases = [geometry.canvas for geometry in collated.origins.geometries]
    return [tuple(image.shape[-2:]) for image in images] == canvases


def _warn_of_canvas_pixels(cause: str, fix: str) -> None:
    warnings.warn(
        f"{cause} the batch, so detections stay in the batch's pixels and have no ids. {fix}",
        DataWarning,
        stacklevel=1,
    )
