import contextlib
import json
import multiprocessing
import os
import random
import signal
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    Timer,
)
from lightning.pytorch.loggers import Logger

from lit_collate import Augment, DataWarning, DetectionModule, build_detector
from tests.support.lightning import Given, Recorder, Stream, painted_samples, trainer
from tests.support.models import PaintFinder


class Scheduled(Recorder):
    """Asking for the number of steps makes Lightning build the loader before it restores itself."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def steps(model):
    return [(batch.ids, batch.boxes.tolist()) for batch in model.seen["train"]]


def data(kind=list, **options):
    return Given(train=kind(painted_samples(14)), val=painted_samples(2), **options)


@pytest.mark.parametrize(
    ("module", "kind", "workers"),
    [
        (Recorder, list, 0),
        (Recorder, Stream, 0),
        (Scheduled, list, 2),
        (Scheduled, Stream, 0),
    ],
)
def test_every_checkpoint_resumes_the_same_run(module, kind, workers, tmp_path):
    saving = [
        ModelCheckpoint(tmp_path, "{step}-batch", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(tmp_path, "{step}-epoch", save_top_k=-1, save_on_train_epoch_end=True),
        ModelCheckpoint(
            tmp_path,
            "{step}-validation",
            every_n_epochs=2,
            save_top_k=-1,
            save_on_train_epoch_end=False,
        ),
    ]
    trainer(max_epochs=3, callbacks=saving, enable_checkpointing=True).fit(
        whole := module(), data(kind, seed=5)
    )
    for step, name in ((2, "batch"), (4, "batch"), (7, "batch"), (4, "epoch"), (8, "validation")):
        path = tmp_path / f"step={step}-{name}.ckpt"
        trainer(max_epochs=3).fit(rest := module(), data(kind, num_workers=workers), ckpt_path=path)
        assert steps(rest) == steps(whole)[step:], path.name


def test_a_step_that_raised_is_taken_again(tmp_path):
    class Fails(L.Callback):
        def on_before_backward(self, run, *_):
            if run.global_step == 6:
                raise OSError

    trainer(max_epochs=2).fit(whole := Recorder(), data(seed=5))
    with pytest.raises(OSError):
        trainer(
            max_epochs=2,
            callbacks=[Fails(), OnExceptionCheckpoint(tmp_path, "x")],
            enable_checkpointing=True,
        ).fit(Recorder(), data(seed=5))
    trainer(max_epochs=2).fit(rest := Recorder(), data(), ckpt_path=tmp_path / "x.ckpt")
    assert steps(rest) == steps(whole)[6:]


class Learns(Scheduled):
    """Its weight tells whether every batch's gradient went into the right step."""

    def training_step(self, batch, batch_idx):
        self.seen["train"].append(batch)
        return (self.weight - batch.boxes.mean() / 10).square().sum()


class Stops(L.Callback):
    def __init__(self, way, batches):
        self.way, self.left = way, batches

    def on_train_batch_end(self, run, *_):
        self.left -= 1
        if self.left == 0 and self.way == "SIGTERM":
            signal.raise_signal(signal.SIGTERM)
        elif self.left == 0 and self.way == "max_time":
            self.timer._duration = 0
        elif self.left == 0:
            run.should_stop = True


def job(way, batches, path, make_data, **options):
    """Train from ``path`` until stopped in that ``way``, and save there."""
    stops, resumed = Stops(way, batches), path if path.exists() else None
    callbacks = [stops]
    if way == "max_steps":
        done = torch.load(path)["global_step"] if resumed else 0
        callbacks, options = [], {**options, "max_steps": done + batches}
    elif way == "max_time":
        stops.timer = Timer({"days": 1})
        callbacks.append(stops.timer)
    run, model = trainer(callbacks=callbacks, num_sanity_val_steps=0, **options), Learns()
    with contextlib.suppress(SystemExit):
        run.fit(model, make_data(), ckpt_path=resumed)
    run.save_checkpoint(path)
    return model


@pytest.mark.parametrize("seed", range(10))
def test_chained_jobs_equal_one_run(seed, tmp_path):
    rng = random.Random(seed)
    kind, workers = rng.choice([(list, 0), (list, 0), (list, 2), (Stream, 0)])
    options = {"max_epochs": rng.randint(1, 3), "accumulate_grad_batches": rng.randint(1, 3)}
    options["val_check_interval"] = rng.choice([1.0, 2, 3])
    if kind is list:
        options["limit_train_batches"] = rng.choice([1.0, 1.0, 4])
    settings = {"seed": 5, "batch_size": 3, "augment": rng.choice([None, Augment(mosaic=1)])}
    trainer(**options).fit(whole := Learns(), data(kind, **settings))
    chained = []
    while len(chained) < len(steps(whole)):
        way = rng.choice(["max_time", "should_stop", "max_steps", "SIGTERM"])
        make_data = partial(data, kind, **settings, num_workers=workers)
        model = job(way, rng.randint(1, 5), tmp_path / "last.ckpt", make_data, **options)
        assert steps(model), way
        chained += steps(model)
    assert chained == steps(whole)
    assert model.weight.item() == pytest.approx(whole.weight.item())


class Plateaus(Learns):
    """Its metric never improves, and it sets each epoch up in the hook for that."""

    def __init__(self, rates):
        super().__init__()
        self.rates = rates

    def on_train_epoch_start(self):
        self.rates_of_epoch = self.rates

    def training_step(self, batch, batch_idx):
        self.rates_of_epoch.append(self.optimizers().param_groups[0]["lr"])
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("metric", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "metric"}


@pytest.mark.parametrize("saving", [{}, {"save_on_train_epoch_end": False}, None])
@pytest.mark.parametrize("interval", [1.0, 2])
def test_what_watches_a_metric_or_the_epoch_acts_as_in_one_run(interval, saving, tmp_path):
    at_end = (saving or {}).get("save_on_train_epoch_end")

    def chain(lengths, folder):
        rates, path = [], folder / "last.ckpt"
        for length in lengths:
            callbacks = [
                Stops("should_stop", length),
                EarlyStopping(
                    "metric", patience=int(4 * interval), check_on_train_epoch_end=at_end
                ),
                GradientAccumulationScheduler({1: 2}),
            ]
            if saving is not None:
                options = {"enable_version_counter": False, **saving}
                callbacks.append(ModelCheckpoint(folder, "last", **options))
            run = trainer(
                max_epochs=9,
                callbacks=callbacks,
                val_check_interval=interval,
                enable_checkpointing=saving is not None,
            )
            run.fit(
                model := Plateaus(rates), data(seed=5), ckpt_path=path if path.exists() else None
            )
            if saving is None:
                run.save_checkpoint(path)
        return rates, run.global_step, model.weight.item()

    rates, step, weight = chain([99], tmp_path / "whole")
    assert len(set(rates)) > 2 and len(rates) < 36
    for jobs in ([1, 1, 1], [4, 4], [6, 4]):
        assert chain([*jobs, 99], tmp_path / str(jobs[0])) == (rates, step, pytest.approx(weight))


def test_a_state_that_leaves_the_position_out_warns(tmp_path):
    class Forgets(Given):
        def state_dict(self):
            return {}

    make_data = partial(Forgets, train=painted_samples(14))
    job("should_stop", 2, tmp_path / "last.ckpt", make_data)
    with pytest.warns(DataWarning, match="inexact-resume.*super"):
        job("should_stop", 1, tmp_path / "last.ckpt", make_data, max_epochs=2)


def test_gradients_that_were_not_saved_are_gathered_again(tmp_path):
    path, options = tmp_path / "last.ckpt", {"max_epochs": 2, "accumulate_grad_batches": 3}
    trainer(**options).fit(whole := Learns(), data(seed=5))
    job("should_stop", 2, path, partial(data, seed=5), **options)
    checkpoint = torch.load(path)
    del checkpoint["lit_collate_gradients"]
    torch.save(checkpoint, path)
    rest = job("should_stop", 99, path, data, **options)
    assert steps(rest) == steps(whole) and rest.weight == whole.weight


def test_an_added_image_warns_with_both_counts(tmp_path):
    job("should_stop", 2, tmp_path / "last.ckpt", data)
    with pytest.warns(DataWarning, match="inexact-resume.*14.*15"):
        job("should_stop", 1, tmp_path / "last.ckpt", lambda: Given(train=painted_samples(15)))


def test_seed_everything_may_follow_the_data_module(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "1")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    runs = []
    for earlier in (2, 3):
        torch.manual_seed(earlier)
        module = data()
        L.seed_everything(7)
        trainer().fit(model := Recorder(), module)
        runs.append(steps(model))
    assert runs[0] == runs[1]


@pytest.mark.filterwarnings("ignore:You requested to overfit")
def test_overfit_batches_are_the_same_in_every_epoch():
    trainer(max_epochs=3, overfit_batches=2).fit(model := Recorder(), data())
    assert steps(model) == steps(model)[:2] * 3


class Dies(L.Callback):
    def on_train_batch_start(self, run, model, *_):
        if run.global_step == 6:
            Path("steps.json").write_text(json.dumps(steps(model)))
            os.killpg(os.getpid(), signal.SIGKILL)  # the group of this job and its workers


def train_until_killed(workers):
    os.setsid()
    saving = ModelCheckpoint(".", "last", every_n_train_steps=1, enable_version_counter=False)
    run = trainer(max_epochs=2, callbacks=[Dies(), saving], enable_checkpointing=True)
    run.fit(Recorder(), data(seed=5, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_killed_process_resumes(workers):
    trainer(max_epochs=2).fit(whole := Recorder(), data(seed=5))
    killed = multiprocessing.get_context("fork").Process(target=train_until_killed, args=[workers])
    killed.start()
    killed.join(120)
    assert killed.exitcode == -signal.SIGKILL
    trainer(max_epochs=2).fit(rest := Recorder(), data(num_workers=workers), ckpt_path="last.ckpt")
    first = json.loads(Path("steps.json").read_text())
    assert [*map(tuple, first), *steps(rest)] == steps(whole)


class Rows(Logger):
    name = version = "rows"

    def __init__(self):
        self.rows, self.settings = [], {}

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        self.settings = dict(params)


class Noisy(PaintFinder):
    """Its loss depends on the batch, and on torch's generator as dropout would."""

    def losses(self, batch):
        return {"loss": (self.weight - batch.boxes.mean() * torch.rand(())).square().sum()}


class Watched(DetectionModule):
    def __init__(self, **options):
        super().__init__(Noisy(), **options)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("ids", float(sum(key**2 for key in batch.ids)), batch_size=1)
        self.log("steady", 1.0, on_step=False, on_epoch=True, batch_size=1)
        return loss


@pytest.mark.parametrize(
    ("gives_loaders", "kind", "interval"),
    [(False, list, 1.0), (True, list, 2), (True, Stream, 1.0)],
)
def test_weights_validations_and_logs_are_those_of_one_run(gives_loaders, kind, interval, tmp_path):
    def run(seed, path=None, callbacks=()):
        torch.manual_seed(seed)
        module, model, logger = data(kind), Watched(), Rows()
        given = [module.train_dataloader(), module.val_dataloader()] if gives_loaders else [module]
        trainer(
            max_epochs=2,
            logger=logger,
            log_every_n_steps=1,
            val_check_interval=interval,
            num_sanity_val_steps=0,
            callbacks=[EarlyStopping("steady", check_on_train_epoch_end=True), *callbacks],
            enable_checkpointing=bool(callbacks),
        ).fit(model, *given, ckpt_path=path)
        return logger.rows, next(model.parameters()).item()

    saving = [
        ModelCheckpoint(tmp_path, "{step}-batch", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(tmp_path, "{step}-val", save_top_k=-1, save_on_train_epoch_end=False),
    ]
    rows, weight = run(0, callbacks=saving)
    for step, name in ((1, "batch"), (2, "batch"), (4, "batch"), (4, "val"), (8, "batch")):
        rest = [
            (at, row)
            for at, row in rows
            if at >= step
            or (at == step - 1 and ("steady" in row or (name == "batch" and "val_map" in row)))
        ]
        assert run(1, tmp_path / f"step={step}-{name}.ckpt") == (rest, weight), (step, name)


@pytest.mark.parametrize("kind", [list, Stream])
def test_an_own_module_resumes_on_a_loader(kind, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    run = trainer(max_epochs=2, callbacks=saving, enable_checkpointing=True, limit_val_batches=0)
    run.fit(whole := Scheduled(), data(kind, seed=5).train_dataloader())
    for step in (2, 4, 5):
        trainer(max_epochs=2, limit_val_batches=0).fit(
            rest := Scheduled(),
            data(kind).train_dataloader(),
            ckpt_path=tmp_path / f"step={step}.ckpt",
        )
        assert steps(rest) == steps(whole)[step:]


@pytest.mark.parametrize("at_end", [True, False])
def test_a_run_that_stopped_early_stays_stopped(at_end, tmp_path):
    for path in (None, tmp_path / "last.ckpt"):
        callbacks = [
            EarlyStopping("metric", patience=1),
            ModelCheckpoint(
                tmp_path, "last", save_on_train_epoch_end=at_end, enable_version_counter=False
            ),
        ]
        run = trainer(max_epochs=9, callbacks=callbacks, enable_checkpointing=True)
        run.fit(Plateaus([]), data(seed=5), ckpt_path=path)
        assert run.global_step == 8


def test_a_resumed_module_reports_the_lr_in_use():
    (run := trainer()).fit(Watched(lr=0.01), data())
    run.save_checkpoint("first.ckpt")
    run, model = trainer(max_epochs=2, logger=Rows(), log_every_n_steps=1), Watched(lr=0.5)
    run.fit(model, data(), ckpt_path="first.ckpt")
    run.save_checkpoint("next.ckpt")
    saved = torch.load("next.ckpt")["hyper_parameters"]
    assert run.optimizers[0].param_groups[0]["initial_lr"] == model.lr == 0.01
    assert model.hparams.lr == run.logger.settings["lr"] == saved["lr"] == 0.01


def test_a_backbone_may_be_compiled_in_either_job():
    for step, is_compiled in enumerate([False, True, False], 1):
        detector = build_detector("fcos_tiny", 4, 64)
        if is_compiled:
            detector.backbone = torch.compile(detector.backbone, backend="eager")
        run = trainer(max_steps=step, limit_val_batches=0)
        with torch.compiler.set_stance("force_eager"):
            run.fit(DetectionModule(detector), data(), ckpt_path="last.ckpt" if step > 1 else None)
        run.save_checkpoint("last.ckpt")
        assert run.global_step == step
