"""What a data module needs of the Trainer's hooks to keep a run exact across ranks and restarts."""

import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lit_collate.lightning.loop_state import align_loop, is_mid_epoch
from lit_collate.lightning.resume import ResumeState
from lit_collate.loading.ranks import fingerprint, require_same_on_all_ranks
from lit_collate.problems.errors import DataWarning

SPLITS_OF_STAGE = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}
_GRADIENTS = "lit_collate_gradients"
_NO_PLACE = (
    "The checkpoint was taken mid-epoch and holds no place in the data, so that epoch repeats or "
    "misses some images. To resume exactly, a data module's own state_dict, load_state_dict and "
    "train_dataloader must build on those of super()."
)


class ExactRuns(Callback):
    """A stop between two steps of the optimizer would lose the gradients gathered so far. One rank
    saves them; several ranks, whose gradients differ, train on those batches again."""

    def __init__(self) -> None:
        self._gradients: dict[str, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._gradients = {}
        if trainer.world_size > 1 and _resume_of(trainer):
            data: Any = trainer.datamodule  # type: ignore[attr-defined]
            for split in SPLITS_OF_STAGE.get(stage, ()):
                require_same_on_all_ranks(split, fingerprint(data.get_dataset(split)))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        resume = _resume_of(trainer)
        position = resume and resume.save(trainer, 1)
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
        is_between_batches = progress.ready == progress.processed
        if position and position.get("accumulated") and trainer.world_size == 1:
            parameters = pl_module.named_parameters()
            own = {name: one.grad for name, one in parameters if one.grad is not None}
            if is_between_batches and (gradients := self._gradients or own):
                checkpoint[_GRADIENTS] = gradients

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        resume = _resume_of(trainer)
        if resume is None:
            return
        if (position := resume.saved) is None:
            if trainer.state.fn == "fit" and is_mid_epoch(checkpoint):
                warnings.warn(_NO_PLACE, DataWarning, stacklevel=2)
            return
        self._gradients = checkpoint.get(_GRADIENTS, {}) if trainer.world_size == 1 else {}
        accumulated = position["batches"] % trainer.accumulate_grad_batches
        replayed = 0 if self._gradients else position.get("accumulated", accumulated)
        position["batches"] -= replayed
        position["accumulated"] = position.get("accumulated", accumulated) - replayed
        align_loop(checkpoint, position, replayed)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        gradients, self._gradients = self._gradients, {}
        for name, parameter in pl_module.named_parameters() if gradients else ():
            if name in gradients:
                parameter.grad = parameter.detach().clone().copy_(gradients[name])


def _resume_of(trainer: Trainer) -> ResumeState | None:
    """The Trainer may go on to data of another kind."""
    resume = getattr(getattr(trainer, "datamodule", None), "_resume", None)
    return resume if isinstance(resume, ResumeState) else None
