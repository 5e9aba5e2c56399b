"""Where training stands in the data, so that a restart goes on from there."""

import warnings
from typing import Any

from lightning.pytorch import Trainer

from lit_collate.core.errors import DataWarning


class Bookmark:
    """The order depends on the seed and the epoch alone, so a place is an epoch and a batch count.

    The count is the Trainer's: one kept by the loader would include a batch that was fetched and
    then not trained on.
    """

    def __init__(self) -> None:
        self._saved: dict[str, Any] | None = None
        self._epoch: int | None = None
        self._lag = 0
        """Lightning counts an epoch that ``max_steps`` cut short as done; here it is resumed."""

    def state(self, trainer: Trainer | None, batch_size: int) -> dict[str, Any] | None:
        if trainer is None or self._epoch is None:
            return self._saved
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        ended = progress.is_last_batch and progress.current.processed >= progress.current.ready
        return {
            "epoch": self._epoch + ended,
            "batches": 0 if ended else progress.current.processed,
            "images_a_step": int(batch_size) * trainer.world_size,
        }

    def load(self, state: dict[str, Any] | None) -> None:
        self._saved, self._epoch, self._lag = state, None, 0

    def begin_pass(self, trainer: Trainer, batch_size: int) -> tuple[int, int]:
        """The epoch whose order to follow, and how many of its batches to pass over."""
        saved, self._saved, done = self._saved, None, 0
        if saved is not None:
            # A stream is started before the Trainer has its epoch back, which then reads 0.
            self._lag = max(0, trainer.current_epoch - saved["epoch"])
            done = saved["batches"]
            if done and saved["images_a_step"] != batch_size * trainer.world_size:
                warnings.warn(
                    f"The checkpoint was taken mid-epoch at {saved['images_a_step']} images a "
                    f"step, and this run has {batch_size * trainer.world_size}: this "
                    "epoch repeats or misses some.",
                    DataWarning,
                    stacklevel=1,
                )
        self._epoch = trainer.current_epoch - self._lag if saved is None else saved["epoch"]
        return self._epoch, done
