"""Where training stands in the data, so that a restart goes on from there."""

import math
import warnings
from typing import Any, NotRequired, TypedDict

from lightning.pytorch import Trainer

from lit_collate.loading.loaders import EpochPosition
from lit_collate.problems.errors import DataWarning


class SavedPosition(TypedDict):
    """As checkpoints store it."""

    epoch: int
    batches: int
    images_a_step: int
    images: NotRequired[int | None]
    """In the training set."""
    accumulated: NotRequired[int]
    """How many of the ``batches`` came after the last step of the optimizer."""


def planned_epochs(trainer: Trainer) -> int | None:
    """By ``max_epochs`` or ``max_steps``, whichever comes first; None if neither tells."""
    limits = [trainer.max_epochs] if trainer.max_epochs not in (None, -1) else []
    batches = trainer.num_training_batches
    if trainer.max_steps != -1 and 0 < batches < math.inf:
        steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        limits.append(math.ceil(trainer.max_steps / steps_per_epoch))
    return min(filter(None, limits), default=None)


class ResumeState:
    """The order depends on the seed and the epoch alone, so an epoch and a batch count are enough.

    The count is the Trainer's: one kept by the loader would include a batch that was fetched and
    then not trained on.
    """

    def __init__(self) -> None:
        self.saved: SavedPosition | None = None
        """From a checkpoint, until the first epoch starts."""
        self._epoch: int | None = None
        self._images: int | None = None

    def save(self, trainer: Trainer | None, batch_size: int) -> SavedPosition | None:
        if trainer is None or self._epoch is None:
            return self.saved
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        epoch, batches = self._epoch, progress.current.processed
        if progress.is_last_batch and progress.current.processed >= progress.current.ready:
            epoch, batches = epoch + 1, 0
        return {
            "epoch": epoch,
            "batches": batches,
            "images_a_step": int(batch_size) * trainer.world_size,
            "images": self._images,
            "accumulated": batches % trainer.accumulate_grad_batches,
        }

    def load(self, saved: SavedPosition | None) -> None:
        self.saved, self._epoch = saved and saved.copy(), None

    def start_epoch(self, trainer: Trainer, batch_size: int, images: int | None) -> EpochPosition:
        """The epoch whose order to follow, and how many of its batches to pass over."""
        saved, self.saved, self._images = self.saved, None, images
        if saved is None:
            self._epoch = trainer.current_epoch
            return EpochPosition(self._epoch)
        self._epoch = saved["epoch"]
        images_per_step, before = batch_size * trainer.world_size, saved.get("images")
        if saved["batches"] and saved["images_a_step"] != images_per_step:
            _warn(
                f"The checkpoint was taken mid-epoch at {saved['images_a_step']} images per step, "
                f"and this run has {images_per_step}: this epoch repeats or misses some."
            )
        if before is not None and images is not None and before != images:
            effect = (
                "this epoch repeats or misses some" if saved["batches"] else "the order changes"
            )
            _warn(
                f"The checkpoint was taken with {before:,} training images, and there are now "
                f"{images:,}: {effect}."
            )
        return EpochPosition(self._epoch, saved["batches"])


def _warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)
