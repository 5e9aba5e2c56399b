"""Lightning still has each private name that we use. If one fails, mend lightning_private.py."""

from operator import attrgetter

import lightning as L
import pytest
import torch

from lit_collate.lightning import lightning_private
from tests.support.lightning import Given, Recorder, painted_samples, trainer

NAMES_ON_THE_TRAINER = [
    "callbacks",
    "datamodule._log_hyperparams",
    "lightning_module._trainer",
    "overfit_batches",
    "val_check_batch",
    "_results.batch_size",
    "_results.log",
    "validate_loop._data_source.instance",
    "fit_loop.epoch_loop.val_loop._data_source.instance",
    "lightning_module._hparams_initial",
    "fit_loop._restarting",
    "fit_loop._data_source.instance",
    "fit_loop._data_fetcher.done",
    "fit_loop._data_fetcher.batches",
    "fit_loop.epoch_loop._results.metrics",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.epoch_loop.batch_idx",
    "fit_loop.epoch_loop.total_batch_idx",
    "fit_loop.epoch_loop.batch_progress.current.ready",
    "fit_loop.epoch_loop.batch_progress.current.processed",
    "fit_loop.epoch_progress.current.started",
    "fit_loop.epoch_progress.current.completed",
]


class LooksAtTheTrainer(Recorder):
    def on_fit_start(self):
        self.save_hyperparameters({"lr": 0.1})

    def on_train_batch_end(self, *_):
        for name in NAMES_ON_THE_TRAINER:
            attrgetter(name)(self.trainer)
        self.trainer.save_checkpoint("last.ckpt")


def test_the_trainer_and_its_checkpoint_have_the_names():
    class Plain(L.LightningDataModule):  # ours would set some of the names itself
        def train_dataloader(self):
            return Given(train=painted_samples(8)).train_dataloader()

    trainer(max_steps=1).fit(LooksAtTheTrainer(), Plain())
    checkpoint = torch.load("last.ckpt")
    assert checkpoint.keys() >= {"callbacks", "epoch"}
    loop = checkpoint["loops"]["fit_loop"]
    for name in (
        "epoch_progress",
        "epoch_loop.batch_progress",
        "epoch_loop.val_loop.batch_progress",
    ):
        for count in ("total", "current"):
            assert set(loop[name][count]) == set(lightning_private._STAGES), name
    assert lightning_private.is_mid_epoch(checkpoint)


def test_a_restricted_classmethod_refuses_an_instance():
    class Own:
        @lightning_private.restricted_classmethod
        def make(cls):
            return cls()

    with pytest.raises(TypeError):
        Own.make().make()
