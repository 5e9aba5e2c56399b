"""The validator as a Lightning callback."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, distributed

from lit_collate.checks.loader_errors import add_cause
from lit_collate.checks.model_rules import is_library_code
from lit_collate.checks.validation_run import Step, ValidationRun
from lit_collate.lightning.lightning_private import callbacks_of
from lit_collate.lightning.loaders import active_loaders
from lit_collate.lightning.module import DetectionModule
from lit_collate.loading.ranks import gather_from_ranks
from lit_collate.models.adapters.base import unwrap
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.types import BoxFormat, OnProblem

_Path = tuple[Hashable, ...]
"""The keys that lead to one loader among several."""


class BatchValidator(Callback):
    """Check the first batch of every loader, in every stage, before the model sees it.

    It works with any loader and model, and says what it could not read. It loads a few training
    samples again, to see that their boxes follow the image. When a loader or the model raises at
    any step, or the loss stops being finite, it adds the cause.

    Args:
        num_classes: with the background. Read off a torchvision detector if None.
        size: the size that images must have.
        every_n_steps: check every n-th batch as well.
        on_problem: ``"raise"`` a `BatchError` on errors, or only ``"warn"``.
        first_label: the lowest label that is a class.
        box_format: how the batch gives its boxes. None is the form's own convention, or ``xyxy``.
        ignore: the codes of problems that are intended. ``"boxes-left-behind"`` also switches off
            the loading of samples for it.

    Example:
        >>> import lightning as L
        >>> import lit_collate as lc
        >>> trainer = L.Trainer(callbacks=[lc.BatchValidator(every_n_steps=100)])
    """

    def __init__(
        self,
        num_classes: int | None = None,
        size: SizeLike | None = None,
        every_n_steps: int | None = None,
        on_problem: OnProblem = "raise",
        *,
        first_label: int = 1,
        box_format: BoxFormat | None = None,
        ignore: Collection[str] = (),
    ) -> None:
        self._run = ValidationRun(
            num_classes, size, every_n_steps, on_problem, first_label, box_format, ignore
        )
        self._started = False
        self._in_flight: list[Step] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._started = False
        if stage == "fit":
            self._run.forget_training()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._in_flight = []
        if self._started:
            self._run.finish()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        steps, self._in_flight = self._in_flight, []
        for step in steps:
            self._run.explain_error(exception, step)
        if not steps:  # a loader has raised, or a hook between two steps
            loaders = (loader for _, loader in _flatten(active_loaders(trainer)))
            add_cause(exception, loaders, is_certain=False)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        loaders, steps = list(_flatten(trainer.train_dataloader)), []
        for path, loader in loaders:  # a combined batch holds one of each, until that one runs out
            if (part := _follow(batch, path)) is not None:
                steps.append(Step("training", batch_idx, part, loader, _key(path), len(loaders)))
        self._check(trainer, steps)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if not pl_module.automatic_optimization:  # otherwise the step returns it, unscaled
            self._run.check_loss(loss, self._in_flight)

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: object,
        batch_idx: int,
    ) -> None:
        steps, self._in_flight = self._in_flight, []
        self._run.check_loss(outputs.get("loss") if isinstance(outputs, Mapping) else None, steps)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        stages = {
            "sanity check": trainer.sanity_checking,
            "test": trainer.testing,
            "prediction": trainer.predicting,
        }
        stage = next((name for name, active in stages.items() if active), "validation")
        loaders = [loader for _, loader in _flatten(active_loaders(trainer))]
        loader = loaders[dataloader_idx] if dataloader_idx < len(loaders) else None
        self._check(trainer, [Step(stage, batch_idx, batch, loader, dataloader_idx)])

    def on_validation_batch_end(self, *args: object, **kwargs: object) -> None:
        self._in_flight = []

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _check(self, trainer: Trainer, steps: list[Step]) -> None:
        self._in_flight = []
        if not self._started:  # only now is a model sure to be built, with configure_model
            self._run.start(trainer.lightning_module, _goes_straight_in(trainer))
            self._started = True
        for step in steps:
            self._check_step(trainer, step)
        self._in_flight = steps

    def _check_step(self, trainer: Trainer, step: Step) -> None:
        # Ranks train in step, so on a scheduled batch they can tell each other what they found.
        gathers = trainer.training and trainer.world_size > 1 and distributed.is_initialized()
        gathers = gathers and self._run.is_scheduled(step)
        problems = self._run.check(step, _validation_loaders(trainer))
        if problems is None and not gathers:
            return
        own = [(trainer.global_rank, problems)]
        for rank, found in enumerate(gather_from_ranks(problems)) if gathers else own:
            if found:
                place = f"{step.where} on rank {rank}" if trainer.world_size > 1 else step.where
                self._run.report(place, found)
        if problems == [] and trainer.is_global_zero and not trainer.sanity_checking:
            self._run.log_success(step)


def _goes_straight_in(trainer: Trainer) -> bool:
    """Whether none of the user's code runs between this callback and the detector."""
    module = trainer.lightning_module
    if not isinstance(module, DetectionModule):
        return False
    steps = (module.training_step, module.validation_step, module.test_step, module.predict_step)
    hooks = (
        getattr(owner, f"on_{stage}_batch_start")
        for owner in (module, *callbacks_of(trainer))
        for stage in ("train", "validation", "test", "predict")
    )
    return is_library_code(*hooks, *steps, module.forward, unwrap(module.model).forward)


def _validation_loaders(trainer: Trainer) -> dict[str, object]:
    if not trainer.training:
        return {}
    loaders = (loader for _, loader in _flatten(trainer.val_dataloaders))
    return {Step("validation", 0, None, key=i).place: loader for i, loader in enumerate(loaders)}


def _flatten(loaders: Any, path: _Path = ()) -> Iterator[tuple[_Path, object]]:
    """Each loader with the keys that lead to it. As in Lightning, a subclass of list and a list of
    plain values are loaders themselves."""
    if type(loaders) in (dict, OrderedDict):
        parts = list(loaders.items())
    elif type(loaders) in (list, tuple) and not isinstance(
        next(iter(loaders), 0), int | float | str
    ):
        parts = list(enumerate(loaders))
    else:
        yield path, loaders
        return
    for key, part in parts:
        yield from _flatten(part, (*path, key))


def _follow(batch: object, path: _Path) -> object:
    """One loader's part of a combined batch, or all of it if a hook has rearranged it."""
    part: Any = batch
    try:
        for key in path:
            part = part[key]
    except (KeyError, IndexError, TypeError):
        return batch
    return part


def _key(path: _Path) -> Hashable:
    return path[0] if len(path) == 1 else path
