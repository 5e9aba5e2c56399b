"""The same loaders and step under a real Trainer and a real Learner."""

import warnings
from typing import NamedTuple

import lightning as L
import torch
from fastai.vision import all as fa
from torch.utils.data import DataLoader

import fastai_ext
import lit_collate
from tests.support.lightning import trainer


def unzip(samples):
    return tuple(zip(*samples))


def as_is(batch):
    return batch


def batches(*given):
    return DataLoader(list(given), batch_size=None, collate_fn=as_is)


class Ignoring(torch.nn.Module):
    """Its loss depends on the global generator and on nothing in the batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, batch):
        return (self.weight * torch.rand(1)).sum()


class Detecting(torch.nn.Module):
    """The step of torchvision's tutorial."""

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, batch):
        if self.training:
            return sum(self.detector(*map(list, batch)).values())
        return torch.tensor(len(self.detector(list(batch[0]))) * 1.0)


class Module(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        return self.model(batch)

    def validation_step(self, batch, batch_idx):
        self.model(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-5)


class WholeBatchLearner(fa.Learner):
    def _split(self, batch):
        self.xb, self.yb = (batch,), ()

    def _do_one_batch(self):
        self.loss_grad = self.model(*self.xb)
        self.loss = self.loss_grad.clone()
        self("after_loss")
        if self.training:
            self._do_grad_opt()


class Outcome(NamedTuple):
    warnings: str
    printed: str

    @property
    def passed(self):
        return not self.warnings and self.printed.count("BatchValidator: no problems") == 1


def fit_lightning(model, train, valid, options):
    callbacks = [] if options is None else [lit_collate.BatchValidator(**options)]
    trainer(callbacks=callbacks).fit(Module(model), train, valid)


def fit_fastai(model, train, valid, options):
    callbacks = [] if options is None else [fastai_ext.BatchValidator(**options)]
    learn = WholeBatchLearner(
        fa.DataLoaders(train, [] if valid is None else valid),
        model,
        loss_func=as_is,
        opt_func=fa.SGD,
        lr=1e-5,
        cbs=[fa.TrainEvalCallback(), *callbacks],
        default_cbs=False,
    )
    learn.fit(1)


FRAMEWORKS = {"lightning": fit_lightning, "fastai": fit_fastai}


def outcome_of(run, capsys):
    capsys.readouterr()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    texts = [str(one.message) for one in caught if "BatchValidator" in str(one.message)]
    return Outcome("\n".join(texts), capsys.readouterr().out)
