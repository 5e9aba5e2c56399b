"""The validator as a Lightning callback."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import distributed

from lit_collate.checks.loader_errors import add_cause
from lit_collate.checks.validation_run import ValidationRun
from lit_collate.core.geometry import SizeLike
from lit_collate.core.problems import Problem
from lit_collate.core.types import OnProblem
from lit_collate.trainer.mixed_imports import NeedsLightning
from lit_collate.trainer.rank_failures import RankFailureMonitor


class BatchValidator(NeedsLightning, Callback):
    """Check the first batch of every loader, in every stage, before the model sees it.

    It works with any loader and model. When a loader dies while stacking samples, it adds the
    cause to that error.

    Args:
        num_classes: with the background. Read off a torchvision detector if None.
        size: the size that images must have.
        every_n_steps: check every n-th batch as well.
        on_problem: ``"raise"`` a `BatchError` on errors, or only ``"warn"``.
        first_label: the lowest label that is a class.

    Example:
        >>> trainer = Trainer(callbacks=[BatchValidator()])  # doctest: +SKIP
    """

    def __init__(
        self,
        num_classes: int | None = None,
        size: SizeLike | None = None,
        every_n_steps: int | None = None,
        on_problem: OnProblem = "raise",
        *,
        first_label: int = 1,
    ) -> None:
        self._run = ValidationRun(num_classes, size, every_n_steps, on_problem, first_label)
        self._rank_monitor = RankFailureMonitor()
        self._started = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._started = False
        self._rank_monitor.start()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._rank_monitor.stop()
        if self._started:
            self._run.finish()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        add_cause(exception, _active_loaders(trainer))
        self._rank_monitor.on_exception(exception)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        loaders = trainer.train_dataloader
        if isinstance(loaders, Mapping | list | tuple):  # combined: the batch holds one of each
            for key in loaders if isinstance(loaders, Mapping) else range(len(loaders)):
                self._check(trainer, "training", key, batch[key], batch_idx)
        else:
            self._check(trainer, "training", 0, batch, batch_idx)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        stages = {
            "sanity check": trainer.sanity_checking,
            "test": trainer.testing,
            "prediction": trainer.predicting,
        }
        stage = next((name for name, active in stages.items() if active), "validation")
        self._check(trainer, stage, dataloader_idx, batch, batch_idx)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def _check(self, trainer: Trainer, stage: str, key: Any, batch: Any, batch_idx: int) -> None:
        self._rank_monitor.check()
        if not self._started:  # only now is a model sure to be built, with configure_model
            self._run.start(trainer.lightning_module)
            self._started = True
        # Ranks train in step, so on a scheduled batch they can tell each other what they found.
        gathers = trainer.training and trainer.world_size > 1 and distributed.is_initialized()
        gathers = gathers and self._run.is_scheduled((stage, key))
        problems = self._run.step((stage, key), batch)
        if problems is None and not gathers:
            return
        where = f"{stage} batch {batch_idx}"
        if key:
            where += f" of loader {key!r}"
        by_rank = _gather(problems) if gathers else {trainer.global_rank: problems}
        for rank, found in by_rank.items():
            if found:
                place = f"{where} on rank {rank}" if trainer.world_size > 1 else where
                self._run.report(place, found)
        if problems == [] and trainer.is_global_zero and not trainer.sanity_checking:
            self._run.log_success(where, (stage, key))


def _gather(problems: list[Problem] | None) -> dict[int, list[Problem] | None]:
    gathered = [problems] * distributed.get_world_size()
    distributed.all_gather_object(gathered, problems)
    return dict(enumerate(gathered))


def _active_loaders(trainer: Trainer) -> Iterator[Any]:
    stage = "test" if trainer.testing else "predict" if trainer.predicting else "val"
    evaluating = trainer.evaluating or trainer.sanity_checking or trainer.predicting
    loaders = getattr(trainer, f"{stage}_dataloaders" if evaluating else "train_dataloader")
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    listed = loaders if isinstance(loaders, list | tuple) else [loaders]
    yield from (loader for loader in listed if hasattr(loader, "dataset"))
