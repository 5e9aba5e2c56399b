"""The Trainer of ``lit-collate train``, with the callback that saves its progress."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from lit_collate.checks.validation_run import LOSS_NOT_FINITE
from lit_collate.io.output import writing
from lit_collate.io.parallel import progress_bar
from lit_collate.problems import INVALID_ARGUMENT, BatchError

Epoch = dict[str, float]
"""One epoch's number, from 1, with its mean ``train_loss`` and what validation logged."""

_SECONDS_BETWEEN_SAVES = 300
_MAX_GRADIENT_NORM = 10


class RunSaver(Checkpoint):
    """Saves the best and the last checkpoint, and keeps each epoch's results in the last one.

    The last checkpoint is written after the best. So a run that is killed at any moment resumes
    from a state that agrees with both, and no epoch is missing from its results or there twice.
    """

    def __init__(
        self, best: Path, last: Path, monitor: str, report: Callable[[list[Epoch]], None]
    ) -> None:
        self.best, self.last, self.monitor, self.report = best, last, monitor, report
        self.epochs: list[Epoch] = []
        self._losses: list[Tensor] = []
        self._saved_at = time.monotonic()

    @property
    def best_epoch(self) -> Epoch:
        """The epoch with the highest score. Of several, it is the latest. NaN is no score."""
        scored = [one for one in self.epochs if not math.isnan(one.get(self.monitor, math.nan))]
        return max(reversed(scored), key=lambda one: one[self.monitor], default=self.epochs[-1])

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "losses": self._losses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs, self._losses = state_dict["epochs"], state_dict["losses"]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        title = f"Epoch {trainer.current_epoch + 1}"
        self._bar = progress_bar(title, total=int(trainer.num_training_batches), unit="batch")
        self._bar.update(len(self._losses))

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        self._losses.append(trainer.callback_metrics["train_loss"])
        self._bar.update()
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._mean_loss(trainer)  # weights that are NaN must not replace good ones
            self._save(trainer, self.last)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()
        logged = trainer.callback_metrics
        scores = {name: float(logged[name]) for name in sorted(logged) if name.startswith("val_")}
        epoch = {"epoch": trainer.current_epoch + 1, "train_loss": self._mean_loss(trainer)}
        self.epochs.append(epoch | scores)
        self._losses = []
        if self.best_epoch is self.epochs[-1]:
            self._save(trainer, self.best, weights_only=True)
        self._save(trainer, self.last)
        self.report(self.epochs)

    def _mean_loss(self, trainer: Trainer) -> float:
        losses = torch.stack([loss.to(trainer.strategy.root_device) for loss in self._losses])
        if not math.isfinite(mean := float(losses.mean())):
            raise LOSS_NOT_FINITE.exception(
                f"The loss became {mean} in epoch {trainer.current_epoch + 1}. Train into a new "
                "folder with a lower --lr.",
                kind=BatchError,
            )
        return mean

    def _save(self, trainer: Trainer, path: Path, weights_only: bool = False) -> None:
        with writing(path, is_own=lambda _: True) as partial:
            trainer.save_checkpoint(partial, weights_only)
        self._saved_at = time.monotonic()


def build_trainer(epochs: int, device: str, saver: RunSaver) -> Trainer:
    """Make a Trainer for one device. ``"auto"`` is a GPU if there is one."""
    try:
        chosen = None if device == "auto" else torch.device(device)
        return Trainer(
            accelerator=chosen.type if chosen else "auto",
            devices=[chosen.index] if chosen and chosen.index else 1,
            plugins=[LightningEnvironment()],  # one process, also in a cluster's job
            max_epochs=epochs,
            gradient_clip_val=_MAX_GRADIENT_NORM,
            callbacks=[saver],
            num_sanity_val_steps=0,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    except (RuntimeError, ValueError, TypeError, MisconfigurationException) as error:
        message = f"--device {device} cannot be used: {error}"
        raise INVALID_ARGUMENT.exception(message, kind=OSError) from None


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips, which are about code that the user of a command did not write."""
    log = logging.getLogger("lightning.pytorch")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for category in (PossibleUserWarning, FutureWarning):
                warnings.filterwarnings("ignore", category=category, module="lightning")
            yield
    finally:
        log.setLevel(level)
