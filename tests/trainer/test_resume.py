import json
import signal
import subprocess
import sys

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from tests.support.lightning import Given, Recorder, Stream, painted_samples, trainer


class Scheduled(Recorder):
    """Asking for the number of steps makes Lightning build the loader before it restores itself."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def steps(model):
    return [(batch.ids, batch.boxes.tolist()) for batch in model.seen["train"]]


def data(kind=list, **options):
    return Given(train=kind(painted_samples(14)), val=painted_samples(2), **options)


@pytest.mark.parametrize("module", [Recorder, Scheduled])
@pytest.mark.parametrize(("kind", "workers"), [(list, 0), (list, 2), (Stream, 0)])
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


def test_an_epoch_that_max_steps_cut_short_is_finished():
    trainer(max_epochs=3).fit(whole := Recorder(), data(seed=5))
    first = trainer(max_epochs=3, max_steps=2)
    first.fit(Recorder(), data(seed=5))
    first.save_checkpoint("x.ckpt")
    trainer(max_epochs=-1, max_steps=12).fit(rest := Recorder(), data(), ckpt_path="x.ckpt")
    assert steps(rest) == steps(whole)[2:]


KILLED = """
import os, signal, sys
from tests.trainer.test_resume import *

class Dies(L.Callback):
    def on_train_batch_start(self, run, model, *_):
        if run.global_step == 6:
            print(json.dumps(steps(model)), flush=True)
            os.killpg(0, signal.SIGKILL)

saving = ModelCheckpoint(".", "last", every_n_train_steps=1, enable_version_counter=False)
run = trainer(max_epochs=2, callbacks=[Dies(), saving], enable_checkpointing=True)
run.fit(Recorder(), data(seed=5, num_workers=int(sys.argv[1])))
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_a_killed_process_resumes(workers):
    run = subprocess.run(
        [sys.executable, "-c", KILLED, str(workers)],
        capture_output=True,
        start_new_session=True,
        timeout=200,
    )
    assert run.returncode == -signal.SIGKILL, run.stderr.decode()
    trainer(max_epochs=2).fit(whole := Recorder(), data(seed=5))
    trainer(max_epochs=2).fit(rest := Recorder(), data(num_workers=workers), ckpt_path="last.ckpt")
    assert [*map(tuple, json.loads(run.stdout)), *steps(rest)] == steps(whole)
