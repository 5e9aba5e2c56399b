"""Workers follow the cores that a rank has, and start unasked only where that is safe."""

import multiprocessing
import os
import select
import signal
import subprocess
import sys

import pytest
import torch

from lit_collate.io import parallel as cpu_count
from lit_collate.models.small_fcos import memory_format_for
from tests.support.files import put
from tests.support.lightning import Given, painted_samples

SLURM = {"SLURM_CPUS_PER_TASK": "8", "SLURM_NTASKS": "4"}


@pytest.mark.parametrize(
    ("affinity", "environment", "files", "expected"),
    [
        (64, {}, {"cpu.max": "max 100000"}, 16),
        (8, SLURM, {}, 8),
        (32, SLURM, {}, 8),
        (8, {**SLURM, "SLURM_NTASKS": "1"}, {}, 2),
        (8, {**SLURM, "LOCAL_WORLD_SIZE": "4"}, {}, 2),
        (64, {}, {"cpu.max": "1150000 100000\n"}, 3),
        (64, {}, {"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        (64, {}, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_the_cores_of_one_of_four_ranks(
    affinity, environment, files, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    monkeypatch.setattr(cpu_count, "_CGROUP", tmp_path)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for name, content in files.items():
        put(tmp_path / name, content)
    assert cpu_count.usable_cores(ranks=4) == expected


SCRIPT = """
import multiprocessing
multiprocessing.set_start_method("spawn", force=True)
import lit_collate as lc
from lit_collate.loading import workers
workers.usable_cores = lambda ranks: 12
from fastai_ext import DetectionDataLoaders, SquareResize
from tests.support.fastai import loaders, painted_items
from tests.support.lightning import Given, painted_samples

folder = lc.FolderDataModule({path!r}, 32).train_dataloader()
records = DetectionDataLoaders.from_path({path!r}, 32, 4).train
block = loaders(painted_items(4), SquareResize(32), num_workers=None).train
own = Given(train=painted_samples(4), num_workers=None).train_dataloader()
assert all(len(list(loader)) for loader in (folder, records, block, own))
print(folder.threads, records.items[0].threads)
"""


def test_a_script_with_no_main_guard_runs_under_spawn(shapes, tmp_path):
    script = put(tmp_path / "script.py", SCRIPT.format(path=str(shapes)))
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert run.stdout.split() == ["8", "8"], run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_killed_run_leaves_no_workers():
    def run():
        # Each batch is larger than a pipe, so the workers are still handing theirs over.
        samples = [(x, {**y, "note": "a" * 2**18}) for x, y in painted_samples(32)]
        batches = iter(Given(train=samples, num_workers=2).train_dataloader())
        next(batches), next(batches)
        os.kill(os.getpid(), signal.SIGKILL)

    ended, held = os.pipe()  # it ends once every process that has inherited it is gone
    main = multiprocessing.get_context("fork").Process(target=run)
    main.start()
    os.close(held)
    assert select.select([ended], [], [], 30)[0]
    os.close(ended)
    main.join()
    assert main.exitcode == -signal.SIGKILL


def test_apples_gpus_do_not_get_channels_last():
    assert memory_format_for(torch.device("mps")) == torch.contiguous_format
    assert memory_format_for(torch.device("cuda")) == torch.channels_last
