"""Device handling, on an imitated GPU. tests/gpu has the same checks for a real one."""

import pytest
import torch
from fastai.vision.augment import aug_transforms

import lit_collate as lc
from lit_collate.structures.devices import to_cpu, to_device
from tests.support import devices
from tests.support.devices import FITS, MODELS, check_fit
from tests.support.lightning import Given


@pytest.fixture
def gpu():
    with devices.fake_gpu() as device:
        yield device


@pytest.mark.parametrize("form", FITS)
@pytest.mark.parametrize("model", MODELS)
def test_a_step_waits_a_few_times(gpu, form, model):
    check_fit(gpu, form, model, 4).assert_few()


@pytest.mark.parametrize("form", FITS)
def test_a_step_of_64_images_waits_a_few_times(gpu, form):
    check_fit(gpu, form, "fcos", 64).assert_few()


@pytest.mark.parametrize("form", FITS)
def test_tiles_run(gpu, form):
    check_fit(gpu, form, "fcos", 2, tile=32).assert_few()


def test_masks_follow_fastais_augmentation_in_a_few_waits(gpu):
    steps = aug_transforms(max_warp=0, do_flip=False)
    check_fit(gpu, "fastai", "maskrcnn", batch_tfms=steps).assert_few()


def test_to_fp16_takes_the_masks_of_tiles():
    check_fit(devices.Device("cpu"), "fastai", "own", 2, precision="to_fp16", tile=32)


@pytest.mark.parametrize("check", devices.CHECKS)
def test_outside_the_steps(gpu, check):
    check(gpu)


def test_tensors_of_any_kind_cross_in_one_transfer(gpu):
    given = {
        "odd": torch.tensor([True, False, True]),
        "wide": [torch.tensor(2**40), torch.rand(3, 2, dtype=torch.float64).T],
        "others": (torch.rand(1, 4)[:, 2], torch.zeros(0, 4), torch.rand(3).bfloat16(), None),
    }
    there = to_device(given, gpu.name)
    assert gpu.holds(there["odd"], *there["wide"], *there["others"][:3])
    back = to_cpu(there)
    assert gpu.waits.total() == 1
    torch.testing.assert_close(back, given, rtol=0, atol=0)


def test_pinning_takes_any_tensor_in_meta(gpu):
    batch = lc.DetectionCollate(size=32)(devices.samples(2))
    batch.meta["camera"] = [torch.ones(1).expand(3), torch.eye(3).to(gpu.name)]
    expanded, away = batch.pin_memory().meta["camera"]
    assert expanded.stride() == (1,) and away is batch.meta["camera"][1]


def test_a_look_before_any_trainer_leaves_cuda_alone(monkeypatch):
    def start(*args, **kwargs):
        pytest.fail("CUDA was started")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", start)
    monkeypatch.setattr(torch.Tensor, "pin_memory", start)
    given = devices.samples(4)
    batch = next(iter(Given(train=given, val=given, size=32, batch_size=4).train_dataloader()))
    module = lc.DetectionModule(MODELS["fcos"]())
    assert len(module.eval()(batch)) == 4 and "boxes" in module.predict(given[0][0])
