"""What follows a batch in a resumed run: validation, the epoch's end, and what watches a metric."""

from typing import NotRequired, TypedDict

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import LRSchedulerConfig

from lit_collate.lightning import lightning_private as private
from lit_collate.lightning.lightning_private import Checkpoint
from lit_collate.lightning.resume import ExactRuns, ResumeState
from lit_collate.loading.loaders import TrainLoader
from lit_collate.structures.torch_private import tree_leaves

_PLATEAU_METRICS = "lit_collate_plateau_metrics"
_AFTER_BATCH = "lit_collate_after_batch"


class OpenEpoch(TypedDict):
    """An epoch whose batches are all done, and whose ``on_train_epoch_end`` has not run."""

    epoch: int
    batches: int
    metrics: dict[str, float]
    """What callbacks may monitor at its end."""
    logs: dict[str, float]
    """What loggers get at its end."""


class AfterBatch(TypedDict):
    """How far a run had come after its latest batch, as checkpoints store it."""

    is_validated: bool
    open_epoch: NotRequired[OpenEpoch]


def make_resumable(trainer: Trainer) -> None:
    """Give a Trainer the callbacks that keep restarts exact. The last one added runs first."""
    for kind in (ExactMonitors, ExactEpochs, ExactRuns):
        private.add_callback_once(trainer, kind)


def make_resumable_on_our_loader(trainer: Trainer) -> None:
    """The same for any module that is fitted on our loader. Other runs are left alone."""
    if any(isinstance(one, TrainLoader) for one in tree_leaves(private.training_source(trainer))):
        make_resumable(trainer)


class ExactEpochs(Callback):
    """Runs the validation and the end of the epoch that were still to come at a checkpoint."""

    def __init__(self) -> None:
        self._is_validated, self._is_resuming = True, False
        self._open_epoch: OpenEpoch | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_validated, self._is_resuming, self._open_epoch = True, False, None

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (open_epoch := self._open_epoch) is None:
            return
        _resume_state(trainer).reopen_epoch(open_epoch["epoch"])
        private.give_no_more_batches(trainer)
        for name, value in open_epoch["metrics"].items():
            trainer.callback_metrics[name] = torch.tensor(value, device=pl_module.device)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        self._end_resuming(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        self._is_validated = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_validated |= not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_resuming(trainer)
        if self._open_epoch is not None:  # every rank has the same; saying so quiets Lightning
            pl_module.log_dict(self._open_epoch["logs"], sync_dist=True, reduce_fx="max")
        self._is_validated, self._open_epoch = True, None

    def _end_resuming(self, trainer: Trainer) -> None:
        if self._is_resuming:
            private.end_restart(trainer)
            private.count_logged_steps(trainer)
        self._is_resuming = False

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        saved: AfterBatch = {"is_validated": self._is_validated}
        if private.awaits_epoch_end(trainer):
            earlier = self._open_epoch["logs"] if self._open_epoch else {}
            saved["open_epoch"] = {
                "epoch": trainer.current_epoch,
                "batches": private.batches_done(trainer),
                "metrics": private.epoch_metrics(trainer),
                "logs": earlier | private.epoch_logs(trainer),
            }
        elif self._open_epoch is not None:  # training has not started yet
            saved["open_epoch"] = self._open_epoch
        checkpoint[_AFTER_BATCH] = saved

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        self._is_resuming = trainer.state.fn == "fit"
        position, saved = _resume_state(trainer).saved, checkpoint.get(_AFTER_BATCH)
        if not self._is_resuming or position is None or saved is None:
            return
        self._open_epoch = open_epoch = saved.get("open_epoch")
        if open_epoch is not None:
            private.reopen_epoch(checkpoint, open_epoch["epoch"], open_epoch["batches"])
        self._is_validated = saved["is_validated"] or not (open_epoch or position["batches"])
        private.set_validation_position(checkpoint, self._is_validated)


def _resume_state(trainer: Trainer) -> ResumeState:
    runs = next(one for one in private.callbacks_of(trainer) if isinstance(one, ExactRuns))
    return runs.state_of(trainer)


class ExactMonitors(Callback):
    """Keeps early stopping and plateau schedulers exact across restarts.

    A job that stops mid-epoch validates once more, which must not use up any patience. And
    Lightning steps a plateau scheduler after the epoch's checkpoint, so the next job has to.
    A run that has stopped early stays stopped.
    """

    def __init__(self) -> None:
        self._stoppers_before_batch: dict[str, object] = {}
        self._is_resumed = False
        self._owed_metrics: dict[str, float] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stoppers_before_batch, self._owed_metrics = {}, {}
        self._is_resumed = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_resumed and any(map(_has_stopped, trainer.early_stopping_callbacks)):
            trainer.should_stop = True
            rank_zero_info("This run has stopped early. To train on, leave EarlyStopping out.")
        metrics, self._owed_metrics = self._owed_metrics, {}
        for config in _plateau_configs(trainer):
            if config.monitor in metrics and trainer.current_epoch % config.frequency == 0:
                pl_module.lr_scheduler_step(config.scheduler, metrics[config.monitor])

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        stoppers = trainer.early_stopping_callbacks
        self._stoppers_before_batch = {one.state_key: one.state_dict() for one in stoppers}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        metrics = self._owed_metrics
        if not trainer.is_last_batch:
            if self._stoppers_before_batch and not private.validation_was_due(trainer):
                private.replace_callback_states(checkpoint, self._stoppers_before_batch)
        elif private.is_ending_epoch(trainer):
            monitors = {config.monitor for config in _plateau_configs(trainer)}
            logged = trainer.callback_metrics
            metrics = {name: float(value) for name, value in logged.items() if name in monitors}
        if metrics:
            checkpoint[_PLATEAU_METRICS] = metrics

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        self._is_resumed, self._owed_metrics = True, checkpoint.get(_PLATEAU_METRICS, {})


def _plateau_configs(trainer: Trainer) -> list[LRSchedulerConfig]:
    """The plateau schedulers that Lightning steps once an epoch."""
    if not trainer.lightning_module.automatic_optimization:
        return []
    configs = trainer.lr_scheduler_configs
    return [one for one in configs if one.reduce_on_plateau and one.interval == "epoch"]


def _has_stopped(stopper: EarlyStopping) -> bool:
    is_out_of_patience = stopper.wait_count >= max(stopper.patience, 1)
    has_reason = stopper.state_dict().get("stopping_reason")  # from Lightning 2.6
    return bool(is_out_of_patience or stopper.stopped_epoch or has_reason)
