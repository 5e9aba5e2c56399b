"""Exact resume: a restarted run has the batches, gradients and schedules of an unbroken one."""

import os
from typing import NotRequired, Protocol, TypedDict, runtime_checkable

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor

from lit_collate.lightning import lightning_private as private
from lit_collate.lightning.lightning_private import Checkpoint
from lit_collate.loading.loaders import EpochPosition
from lit_collate.loading.ranks import fingerprint, require_same_on_all_ranks
from lit_collate.problems import Code
from lit_collate.structures.types import AnyDataset

INEXACT_RESUME = Code(
    "inexact-resume",
    "warning",
    meaning="A run that resumes in the middle of an epoch repeats or misses some of its images.",
    fix="Keep the batch size, the number of ranks and the data. In a data module's own "
    "`state_dict`, `load_state_dict` and `train_dataloader`, call `super()`.",
)

SPLITS_OF_STAGE = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}
_GRADIENTS = "lit_collate_gradients"
_PLATEAU_METRICS = "lit_collate_plateau_metrics"


class SavedPosition(TypedDict):
    """Where training stands in the data, as checkpoints store it."""

    epoch: int
    batches: int
    images_a_step: int
    images: NotRequired[int | None]
    """The length of the training set."""
    accumulated: NotRequired[int]
    """How many of the ``batches`` came after the last step of the optimizer."""


class ResumeState:
    """The seed and the position of a run. Together they decide every batch that follows.

    Batches are counted by the Trainer. A loader would also count one that was fetched and then not
    trained on.
    """

    def __init__(self) -> None:
        self.seed = torch.initial_seed()
        self.saved: SavedPosition | None = None
        """The position in a checkpoint, until the first epoch starts."""
        self._given_seed: int | None = None
        self._seed_is_final = self._seed_is_shared = False
        self._epoch: int | None = None
        self._images: int | None = None

    def update_seed(self, given: int | None) -> None:
        """Follow the ``seed`` setting, and without one ``seed_everything``, until a run starts."""
        if given != self._given_seed:
            self._given_seed = given
            self.seed = torch.initial_seed() if given is None else int(given)
            self._seed_is_final, self._seed_is_shared = given is not None, False
        is_seeded = os.environ.get("PL_GLOBAL_SEED") == str(torch.initial_seed())
        if is_seeded and not self._seed_is_final:
            self.seed = torch.initial_seed()

    def settle_seed(self, trainer: Trainer) -> None:
        """Keep the seed from now on. Ranks divide one order, so all take the first rank's."""
        self._seed_is_final = True
        if trainer.world_size > 1 and not self._seed_is_shared:
            self.seed, self._seed_is_shared = trainer.strategy.broadcast(self.seed), True

    def position(self, trainer: Trainer | None, batch_size: int) -> SavedPosition | None:
        if trainer is None or self._epoch is None:
            return self.saved
        epoch, batches = self._epoch, private.batches_done(trainer)
        if trainer.is_last_batch and private.is_between_batches(trainer):
            epoch, batches = epoch + 1, 0
        return {
            "epoch": epoch,
            "batches": batches,
            "images_a_step": int(batch_size) * trainer.world_size,
            "images": self._images,
            "accumulated": batches % trainer.accumulate_grad_batches,
        }

    def forget_position(self) -> None:
        self.saved = self._epoch = None

    def load(self, seed: int, position: SavedPosition | None) -> None:
        self.seed, self._seed_is_final = seed, True
        self.saved, self._epoch = position and position.copy(), None

    def start_epoch(self, trainer: Trainer, batch_size: int, images: int | None) -> EpochPosition:
        """Find the epoch whose order to follow, and how many of its batches to skip."""
        saved, self.saved, self._images = self.saved, None, images
        if saved is None:
            self._epoch = trainer.current_epoch
            return EpochPosition(self._epoch)
        self._epoch = saved["epoch"]
        images_per_step, before = batch_size * trainer.world_size, saved.get("images")
        changes = []
        if saved["images_a_step"] != images_per_step:
            changes.append(f"images per step ({saved['images_a_step']}, now {images_per_step})")
        if before is not None and images is not None and before != images:
            changes.append(f"training images ({before:,}, now {images:,})")
        if changes and saved["batches"]:
            INEXACT_RESUME.warn(
                "The checkpoint was taken mid-epoch, with another number of "
                f"{' and '.join(changes)}. This epoch repeats or misses some images."
            )
        return EpochPosition(self._epoch, saved["batches"])


@runtime_checkable
class ResumableData(Protocol):
    """One of our data modules. The same Trainer may later be given data of another kind."""

    resume_state: ResumeState

    def get_dataset(self, split: str) -> AnyDataset | None: ...


class ExactRuns(Callback):
    """Checks that all ranks have the same data, and resumes the loop at the data's position.

    A stop between two steps of the optimizer would lose the gradients gathered so far. One rank
    saves them. Several ranks, whose gradients differ, train on those batches again.
    """

    def __init__(self) -> None:
        self._gradients: dict[str, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._gradients = {}
        data = private.data_module_of(trainer)
        if trainer.world_size > 1 and isinstance(data, ResumableData):
            for split in SPLITS_OF_STAGE.get(stage, ()):
                require_same_on_all_ranks(split, fingerprint(data.get_dataset(split)))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        data = private.data_module_of(trainer)
        if trainer.world_size > 1 or not isinstance(data, ResumableData):
            return
        position = data.resume_state.position(trainer, 1)
        if position and position.get("accumulated") and private.is_between_batches(trainer):
            parameters = pl_module.named_parameters()
            own = {name: one.grad for name, one in parameters if one.grad is not None}
            if gradients := self._gradients or own:
                checkpoint[_GRADIENTS] = gradients

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        if not isinstance(data := private.data_module_of(trainer), ResumableData):
            return
        if (position := data.resume_state.saved) is None:
            if trainer.state.fn == "fit" and private.is_mid_epoch(checkpoint):
                INEXACT_RESUME.warn(
                    "The checkpoint was taken mid-epoch and holds no position in the data, so that "
                    "epoch repeats or misses some images. Call super() in the data module's own "
                    "state_dict, load_state_dict and train_dataloader."
                )
            return
        self._gradients = checkpoint.get(_GRADIENTS, {}) if trainer.world_size == 1 else {}
        position.setdefault("accumulated", position["batches"] % trainer.accumulate_grad_batches)
        replayed = 0 if self._gradients else position["accumulated"]
        position["batches"] -= replayed
        position["accumulated"] -= replayed
        private.set_loop_position(checkpoint, position["epoch"], position["batches"], replayed)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        gradients, self._gradients = self._gradients, {}
        for name, parameter in pl_module.named_parameters() if gradients else ():
            if name in gradients:
                parameter.grad = parameter.detach().clone().copy_(gradients[name])


class ExactMonitors(Callback):
    """Keeps early stopping and plateau schedulers exact across restarts.

    A job that stops mid-epoch validates once more, which must not use up any patience. And
    Lightning steps a plateau scheduler after the epoch's checkpoint, so the next job has to.
    """

    def __init__(self) -> None:
        self._stoppers_before_batch: dict[str, object] = {}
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
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        private.end_restart(trainer)
        self._metrics_are_fresh = False
        stoppers = trainer.early_stopping_callbacks
        self._stoppers_before_batch = {one.state_key: one.state_dict() for one in stoppers}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metrics_are_fresh = not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metrics_are_fresh = True

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        metrics = self._owed_metrics
        if not trainer.is_last_batch:
            if self._stoppers_before_batch and not private.validation_was_due(trainer):
                private.replace_callback_states(checkpoint, self._stoppers_before_batch)
        elif self._metrics_are_fresh and private.is_epoch_open(trainer):
            monitors = {config.monitor for config in _plateau_configs(trainer)}
            logged = trainer.callback_metrics
            metrics = {name: float(value) for name, value in logged.items() if name in monitors}
        if metrics:
            checkpoint[_PLATEAU_METRICS] = metrics

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        self._owed_metrics = checkpoint.get(_PLATEAU_METRICS, {})


def _plateau_configs(trainer: Trainer) -> list[LRSchedulerConfig]:
    """The plateau schedulers that Lightning steps once an epoch."""
    if not trainer.lightning_module.automatic_optimization:
        return []
    configs = trainer.lr_scheduler_configs
    return [one for one in configs if one.reduce_on_plateau and one.interval == "epoch"]
