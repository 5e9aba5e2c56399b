"""Keeping what watches a metric, early stopping and plateau schedulers, exact across restarts."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

_PLATEAU_METRICS = "lit_collate_plateau_metrics"


class ExactMonitors(Callback):
    """A job that stops mid-epoch validates once more, which must not use up any patience. And
    Lightning steps a plateau scheduler after the epoch's checkpoint, so the next job has to."""

    def __init__(self) -> None:
        self._stoppers_before_batch: dict[str, Any] = {}
        self._metrics_are_fresh = False
        self._owed_metrics: dict[str, float] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stoppers_before_batch, self._owed_metrics = {}, {}
        self._metrics_are_fresh = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics, self._owed_metrics = self._owed_metrics, {}
        for config in _plateau_configs(trainer):
            if config.monitor in metrics and trainer.current_epoch % config.frequency == 0:
                pl_module.lr_scheduler_step(config.scheduler, metrics[config.monitor])

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # While this is set, Lightning leaves out the plateau step at the end of the epoch.
        trainer.fit_loop._restarting = False  # noqa: SLF001
        self._metrics_are_fresh = False
        stoppers: list[EarlyStopping] = trainer.early_stopping_callbacks
        self._stoppers_before_batch = {one.state_key: one.state_dict() for one in stoppers}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metrics_are_fresh = not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metrics_are_fresh = True

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        epochs: Any = trainer.fit_loop.epoch_progress.current
        metrics = self._owed_metrics
        if not trainer.is_last_batch:
            if self._stoppers_before_batch and not _validation_was_due(trainer):
                checkpoint["callbacks"].update(self._stoppers_before_batch)
        elif self._metrics_are_fresh and epochs.completed < epochs.started:
            monitors = {config.monitor for config in _plateau_configs(trainer)}
            logged = trainer.callback_metrics
            metrics = {name: float(logged[name]) for name in monitors & logged.keys()}
        if metrics:
            checkpoint[_PLATEAU_METRICS] = metrics

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._owed_metrics = checkpoint.get(_PLATEAU_METRICS, {})


def _plateau_configs(trainer: Trainer) -> list[Any]:
    """Those that Lightning steps once an epoch."""
    if not trainer.lightning_module.automatic_optimization:
        return []
    configs = trainer.lr_scheduler_configs
    return [one for one in configs if one.reduce_on_plateau and one.interval == "epoch"]


def _validation_was_due(trainer: Trainer) -> bool:
    """Whether an uninterrupted run would have validated after the last batch."""
    loop, interval = trainer.fit_loop.epoch_loop, getattr(trainer, "val_check_batch", None)
    if interval is None:  # it validates by the clock
        return True
    batch_idx = loop.total_batch_idx if trainer.check_val_every_n_epoch is None else loop.batch_idx
    return (batch_idx + 1) % interval == 0
