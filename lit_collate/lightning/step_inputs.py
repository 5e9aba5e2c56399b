"""What a step needs of a batch, whichever ``output`` the loader has."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lit_collate.inputs.rebatch import batch_of
from lit_collate.models.adapters.base import DetectorAdapter
from lit_collate.models.adapters.torchvision import AnyBatch, TorchvisionAdapter
from lit_collate.problems.errors import DataWarning
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.types import Target


class StepInputs(NamedTuple):
    images: Sequence[Tensor]
    targets: Sequence[Target]
    records: BatchRecords | None = None
    """None if the images cannot be traced to their originals, as after another collate."""


def for_adapter(
    adapter: DetectorAdapter, batch: AnyBatch, dtype: Any, before_transfer: BatchRecords | None
) -> Any:
    """A `DetectionBatch`; only torchvision's detectors get ``(images, targets)`` as they are."""
    if isinstance(batch, DetectionBatch):
        return batch.to(dtype)
    images, targets = batch
    if isinstance(adapter, TorchvisionAdapter) or not len(images):
        return batch
    records = records_of(batch) or before_transfer
    if records is None or not _fits(records, images):
        return batch_of(images, targets).to(dtype)
    return batch_of(images, targets, records, records.normalisation).to(dtype)


def unpack_batch(batch: AnyBatch, dtype: Any, before_transfer: BatchRecords | None) -> StepInputs:
    """``before_transfer`` serves when the transfer or a hook has built the lists anew."""
    images, targets = (
        batch.to(dtype).to_torchvision() if isinstance(batch, DetectionBatch) else batch
    )
    records = records_of((images, targets)) or before_transfer
    if records is None:
        return StepInputs(images, targets)
    if not _fits(records, images):
        _warn_of_canvas_pixels("A step after the collate has resized", "Use the collate's size.")
        return StepInputs(images, targets)
    return StepInputs(images, targets, records)


def _fits(records: BatchRecords, images: Sequence[Tensor]) -> bool:
    canvases = [geometry.canvas for geometry in records.geometries]
    return [tuple(image.shape[-2:]) for image in images] == canvases


def _warn_of_canvas_pixels(cause: str, fix: str) -> None:
    warnings.warn(
        f"{cause} the batch, so detections stay in the batch's pixels and have no ids. {fix}",
        DataWarning,
        stacklevel=1,
    )
