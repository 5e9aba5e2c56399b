"""The names of Lightning that we use and that it does not promise to keep. A test checks each."""

from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors.data_connector import _DataConnector
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader

Checkpoint = dict[str, Any]

restricted_classmethod = _restricted_classmethod
"""A ``classmethod`` that refuses to be called on an instance."""

_STAGES = ("ready", "started", "processed", "completed")
"""What a loop counts for its batches and epochs, in the order in which they happen."""


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def add_callback_once(trainer: Trainer, kind: type[Callback]) -> None:
    if not any(isinstance(callback, kind) for callback in callbacks_of(trainer)):
        callbacks_of(trainer).insert(0, kind())


def data_module_of(trainer: Trainer) -> LightningDataModule | None:
    return trainer.datamodule  # type: ignore[attr-defined]


def evaluation_source(trainer: Trainer) -> Any:
    """The holder, as its ``instance``, of the loaders that this run scores or predicts on."""
    loops = {
        "validate": trainer.validate_loop,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
        "fit": trainer.fit_loop.epoch_loop.val_loop,
    }
    return next(loop for fn, loop in loops.items() if trainer.state.fn == fn)._data_source  # type: ignore[attr-defined]


def training_source(trainer: Trainer) -> object:
    """What gives a fit its training loaders: a data module, the module, or the loaders."""
    return trainer.fit_loop._data_source.instance


@cache
def call_when_data_is_attached(hook: Callable[[Trainer], None]) -> None:
    """Lightning hands its Trainer to a data module, and has no such hook for a bare loader."""
    attach = _DataConnector.attach_data

    @wraps(attach)
    def attach_data(connector: _DataConnector, *args: Any, **kwargs: Any) -> None:
        attach(connector, *args, **kwargs)
        hook(connector.trainer)

    _DataConnector.attach_data = attach_data  # type: ignore[method-assign,assignment]


def starts_ranks_from_here(trainer: Trainer) -> bool:
    """Whether the ranks are children of a main process, as under ``ddp_fork`` and ``ddp_spawn``."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def set_hyperparameters(module: LightningModule, values: Mapping[str, object]) -> None:
    """Change ``hparams``, and the copy of them that loggers get."""
    module.hparams.update(values)
    module._hparams_initial.update(values)  # type: ignore[union-attr,operator]


def trainer_of(module: LightningModule) -> Trainer | None:
    """The module's Trainer. Its public property raises where there is none."""
    return module._trainer


def unpatch_loaders() -> None:
    """Undo Lightning's patch around a ``*_dataloader`` hook, which it leaves if the hook raises.

    With the patch, ``Trainer.predict`` fails on any later ``DataLoader(dataset, 4)``.
    """
    kinds: list[type] = [DataLoader, BatchSampler]
    while kinds:
        kinds += (kind := kinds.pop()).__subclasses__()
        for name in ("__init__", "__setattr__", "__delattr__"):
            if (original := vars(kind).get(f"__old{name}")) is not None:
                setattr(kind, name, original)
                delattr(kind, f"__old{name}")


def stop_logging_hyperparameters(data: LightningDataModule) -> None:
    data._log_hyperparams = False


def set_logged_batch_size(trainer: Trainer, size: int) -> None:
    """Set the weight of the values that this step logs."""
    if trainer._results is not None:
        trainer._results.batch_size = size


def log_unless_logged(trainer: Trainer, name: str, value: Tensor) -> None:
    """Log an epoch's value that all ranks hold, unless the user's code logs that name.

    It is filed under no hook, so a value that the user logs later replaces it without a clash.
    """
    results: Any = trainer._results
    if not any(one.meta.name == name and one.meta.fx != __name__ for one in results.values()):
        results.log(__name__, name, value, prog_bar=True, sync_dist=True, batch_size=1)


def end_restart(trainer: Trainer) -> None:
    """Tell the fit loop that it has resumed. Until then, it steps no plateau scheduler."""
    trainer.fit_loop._restarting = False


def batches_done(trainer: Trainer) -> int:
    """How many batches of this epoch have been trained on."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.processed  # type: ignore[attr-defined]


def is_between_batches(trainer: Trainer) -> bool:
    return batches_done(trainer) >= trainer.fit_loop.epoch_loop.batch_progress.current.ready


def awaits_epoch_end(trainer: Trainer) -> bool:
    """Whether the epoch's last batch is done, and ``on_train_epoch_end`` is still to come."""
    epochs = trainer.fit_loop.epoch_progress.current
    is_pending = epochs.processed < epochs.started  # type: ignore[attr-defined]
    return is_pending and trainer.is_last_batch and is_between_batches(trainer)


def epoch_logs(trainer: Trainer) -> dict[str, float]:
    """The means of what training has logged with ``on_epoch=True``."""
    logs = trainer.fit_loop.epoch_loop._results.metrics(on_step=False)
    return {name: float(value) for name, value in logs["log"].items()}


def epoch_metrics(trainer: Trainer) -> dict[str, float]:
    """What callbacks will be able to monitor at the end of this epoch."""
    means = trainer.fit_loop.epoch_loop._results.metrics(on_step=False)["callback"]
    return {name: float(value) for name, value in (trainer.callback_metrics | means).items()}


def give_no_more_batches(trainer: Trainer) -> None:
    """End this epoch's batches. The next epoch starts the loader anew."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetcher.done, fetcher.batches = True, []


def count_logged_steps(trainer: Trainer) -> None:
    """Set the step under which loggers file values. Lightning restores it one too low or high."""
    loop, is_automatic = (
        trainer.fit_loop.epoch_loop,
        trainer.lightning_module.automatic_optimization,
    )
    batches = loop.batch_progress.total.completed
    loop._batches_that_stepped = trainer.global_step if is_automatic else batches


def is_ending_epoch(trainer: Trainer) -> bool:
    """Whether ``on_train_epoch_end`` has begun, and plateau schedulers have yet to be stepped."""
    epochs = trainer.fit_loop.epoch_progress.current
    return epochs.completed < epochs.processed  # type: ignore[attr-defined]


def validation_was_due(trainer: Trainer) -> bool:
    """Whether an uninterrupted run would have validated after the last batch."""
    loop, interval = trainer.fit_loop.epoch_loop, getattr(trainer, "val_check_batch", None)
    if interval is None:  # it validates by the clock
        return True
    batch_idx = loop.total_batch_idx if trainer.check_val_every_n_epoch is None else loop.batch_idx
    return (batch_idx + 1) % interval == 0


def replace_callback_states(checkpoint: Checkpoint, states: Mapping[str, object]) -> None:
    checkpoint["callbacks"].update(states)


def is_mid_epoch(checkpoint: Checkpoint) -> bool:
    batches = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    return bool(batches and batches["current"]["processed"] and not batches["is_last_batch"])


def set_loop_position(checkpoint: Checkpoint, epoch: int, done: int, replayed: int) -> None:
    """Set a checkpoint's counters to ``done`` batches into ``epoch``. ``replayed`` more batches
    were trained on, and will be again.

    When ``max_time``, ``should_stop`` or ``max_steps`` ends an epoch early, Lightning counts it as
    done. The counters also depend on the hook in which the checkpoint was written.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is None:
        return
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    # An epoch under way is ready but not started, so that on_train_epoch_start runs again.
    for name in ("total", "current"):
        epochs[name] = dict.fromkeys(_STAGES, epoch) | {"ready": epoch + 1 if done else epoch}
    batches["total"] = dict.fromkeys(_STAGES, batches["total"]["processed"] - replayed)
    batches["current"] = dict.fromkeys(_STAGES, done)
    batches["is_last_batch"] = False
    checkpoint["epoch"] = epoch


def reopen_epoch(checkpoint: Checkpoint, epoch: int, batches: int) -> None:
    """Set a checkpoint's counters to just after the last of that epoch's ``batches``."""
    set_loop_position(checkpoint, epoch, batches, replayed=0)
    checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["is_last_batch"] = True


def set_validation_position(checkpoint: Checkpoint, is_done: bool) -> None:
    """Say whether the last batch has had its validation. If not, one that is due runs first.

    Lightning goes back only to a validation that it finds in the middle of a batch.
    """
    batches = checkpoint["loops"]["fit_loop"]["epoch_loop.val_loop.batch_progress"]
    done = batches["total"]["completed"]
    started = done if is_done else done + 1
    batches["total"] = dict(zip(_STAGES, (started, started, done, done)))
    batches["current"], batches["is_last_batch"] = dict.fromkeys(_STAGES, 0), False
