"""The checks of tests/test_devices.py on a CUDA device, with pinning and mixed precision."""

import subprocess
import sys

import pytest
import torch

from tests.support import devices
from tests.support.devices import FITS, MODELS, check_fit

_FIRST_LOOK = """
import torch
import lit_collate as lc

data = lc.FolderDataModule(lc.generate_shapes("shapes", train=8, val=4, test=4), size=64)
batch = next(iter(data.train_dataloader()))
lc.DetectionModule(lc.build_detector("fcos_tiny", len(data.classes), 64)).eval()(batch)
assert not torch.cuda.is_initialized()
"""


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch finds no CUDA device")
    with devices.real_gpu() as device:
        yield device


@pytest.mark.parametrize("batch_size", [4, 64])
@pytest.mark.parametrize("form", FITS)
@pytest.mark.parametrize("model", MODELS)
def test_a_step_waits_a_few_times(gpu, form, model, batch_size):
    check_fit(gpu, form, model, batch_size).assert_few()


@pytest.mark.parametrize(
    ("form", "precision"),
    [
        ("padded", "16-mixed"),
        ("padded", "bf16-mixed"),
        ("torchvision", "16-mixed"),
        ("fastai", "to_fp16"),
    ],
)
@pytest.mark.parametrize("model", MODELS)
def test_mixed_precision(gpu, form, precision, model):
    if precision == "bf16-mixed" and gpu.is_real and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bfloat16")
    check_fit(gpu, form, model, precision=precision).assert_few()


@pytest.mark.parametrize("form", FITS)
def test_batches_from_workers(gpu, form):
    check_fit(gpu, form, "own", num_workers=2).assert_few()


@pytest.mark.parametrize("form", FITS)
def test_tiles_run(gpu, form):
    check_fit(gpu, form, "fcos", 2, tile=32).assert_few()


@pytest.mark.parametrize("check", devices.CHECKS)
def test_outside_the_steps(gpu, check):
    check(gpu)


def test_nothing_starts_cuda_before_a_trainer(gpu):
    subprocess.run([sys.executable, "-c", _FIRST_LOOK], check=True)
