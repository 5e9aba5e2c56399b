"""What a step needs of a batch, whichever ``output`` the loader has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lit_collate.core.batch import DetectionBatch, TargetList
from lit_collate.core.origin import Origins
from lit_collate.core.torchvision_batch import TorchvisionBatch
from lit_collate.core.types import Target

AnyBatch = DetectionBatch | TorchvisionBatch | tuple[Sequence[Tensor], Sequence[Target]]
_ORIGIN = "lit_collate_origin"


class StepInputs(NamedTuple):
    images: Sequence[Tensor]
    targets: Sequence[Target]
    origins: Origins | None
    """None for a batch that another collate made."""


def unpack_batch(batch: AnyBatch, dtype: Any) -> StepInputs:
    if isinstance(batch, DetectionBatch):
        batch = batch.to(dtype).to_torchvision()
    images, targets = batch[0], batch[1]
    if isinstance(targets, TargetList) and targets.origins is not None:
        origins = targets.origins
    elif isinstance(targets, list) and all(isinstance(t, dict) and _ORIGIN in t for t in targets):
        origins = Origins(target[_ORIGIN] for target in targets)
    else:
        origins = None
    return StepInputs(images, targets, origins)


def keep_origins(batch: Any) -> Any:
    """Before the transfer, put each origin of a plain ``(images, targets)`` into its target.

    Lightning and DDP build every list anew when they move a batch, which loses its attributes.
    """
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        return batch
    images, targets = batch
    if not isinstance(targets, TargetList) or targets.origins is None:
        return batch
    return images, [{**target, _ORIGIN: origin} for target, origin in zip(targets, targets.origins)]
