"""Checks of both frameworks' steps on a device: a real GPU, `FakeGPU`, or the CPU itself."""

import os
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import lightning as L
import pytest
import torch
from fastai.vision import all as fa
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

import fastai_ext
import lit_collate as lc
from tests.support.fake_gpu import FakeGPU
from tests.support.lightning import Given, trainer
from tests.support.models import small_detector

SIZE = 32
CLASSES = ["a", "b"]
MOST_WAITS = 8
_OURS = tuple(os.path.dirname(package.__file__) + os.sep for package in (lc, fastai_ext))


@dataclass
class Device:
    name: str
    waits: Counter = field(default_factory=Counter)
    """How often the CPU has waited, by file and line."""
    is_real: bool = False

    def holds(self, *tensors):
        return all(tensor.device == torch.device(self.name) for tensor in tensors)

    def trainer(self, **options):
        if self.is_real:
            return trainer(accelerator="cuda", devices=1, **options)
        strategy = SingleDeviceStrategy(self.name, accelerator=_AnyDevice())
        return trainer(accelerator="auto", strategy=strategy, **options)


class _AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


@contextmanager
def fake_gpu():
    with FakeGPU() as gpu:
        yield Device("cuda:0", gpu.waits)


@contextmanager
def real_gpu():
    """CUDA warns of each wait, also of the blocking copies to it that `FakeGPU` does not count."""
    device = Device("cuda:0", is_real=True)

    def count(message, category, filename, lineno, *rest):
        if "synchronizing" in str(message):
            device.waits[filename, lineno] += 1

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = count
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield device
        finally:
            torch.cuda.set_sync_debug_mode("default")


class StepWaits:
    """Our code's waits from the end of one step to the end of the next, so with the transfer."""

    def __init__(self, device):
        self.device, self.steps = device, {"train": [], "val": []}

    def end_step(self, stage):
        ours = {place: n for place, n in self.device.waits.items() if place[0].startswith(_OURS)}
        self.steps[stage].append(ours)
        self.device.waits.clear()

    def last(self):
        """The count of each stage's last step. The validator has checked only the first."""
        return {stage: sum(steps[-1].values()) for stage, steps in self.steps.items()}

    def assert_few(self):
        assert max(self.last().values()) <= MOST_WAITS, self.steps


class _LightningSteps(L.Callback):
    def __init__(self, waits):
        self.waits = waits

    def on_train_batch_end(self, *args):
        self.waits.end_step("train")

    def on_validation_batch_end(self, *args):
        self.waits.end_step("val")


class _FastaiSteps(fa.Callback):
    order = 100

    def __init__(self, waits):
        self.waits = waits

    def after_batch(self):
        self.waits.end_step("train" if self.training else "val")


def samples(count, shapes=False):
    """Images with a red object, whose box `Fixed` knows. Every other one also has a crowd."""
    height, width = size = 40, 64
    image = torch.zeros(3, *size, dtype=torch.uint8)
    image[0, 8:24, 16:40] = 255
    boxes = torch.tensor([[16.0, 8, 40, 24], [width - 16, height - 12, width, height]])
    made = []
    for i in range(count):
        rows = {"boxes": boxes, "labels": torch.tensor([1, 2]), "iscrowd": torch.tensor([0, 1])}
        if shapes:
            rows["masks"] = torch.stack([image[0] > 0, image[1] > 0])
            rows["masks"][1, -12:, -16:] = True
            rows["keypoints"] = torch.cat([boxes[:, :2] + 4, torch.full((2, 1), 2)], 1)[:, None]
        target = {name: values[: 1 + i % 2] for name, values in rows.items()}
        made.append((image, {**target, "image_id": i, "camera": torch.eye(3) * i}))
    return made


class Fixed(nn.Module):
    """A `DetectorAdapter` that gives the object of `samples`, and refuses tensors elsewhere."""

    num_classes = 3

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def losses(self, batch):
        tensors = [*batch, *batch.extras.values(), *batch.meta.get("camera", ())]
        assert {tensor.device for tensor in tensors} == {self.weight.device}
        return {"loss": (self.weight * batch.images.mean()).square().sum()}

    def detect(self, batch):
        assert batch.images.device == self.weight.device
        box, one = self.weight.new_tensor([[8, 4, 20, 12]]), self.weight.new_ones(1)
        mask = self.weight.new_zeros(1, SIZE, SIZE)
        mask[:, 4:12, 8:20] = 1
        found = {"boxes": box, "labels": one.long(), "scores": one, "masks": mask}
        return [{**found, "keypoints": self.weight.new_tensor([[[10, 6, 1]]])}] * len(batch)

    def parameter_groups(self):
        return [[self.weight]]


def _fcos():
    model = lc.build_detector("fcos_tiny", 3, SIZE)
    model.score_thresh, model.detections_per_img = 0.0, 4  # so that it finds something, untrained
    return model


def _mask_rcnn():
    from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor

    model = small_detector(
        "MaskRCNN",
        3,
        mask_head=MaskRCNNHeads(64, (2,), 1),
        box_detections_per_img=2,
        rpn_post_nms_top_n_train=4,
        rpn_post_nms_top_n_test=4,
    )
    model.roi_heads.mask_predictor = MaskRCNNPredictor(2, 2, 3)
    model.transform.min_size = (SIZE,)
    return model


def _detr():
    from tests.support.detr import tiny_detr

    return tiny_detr(CLASSES)


MODELS = {"fcos": _fcos, "maskrcnn": _mask_rcnn, "detr": _detr, "own": Fixed}


def _data_for(model, batch_size):
    return samples(2 * batch_size, shapes=model in ("maskrcnn", "own"))


def fit_lightning(device, model, batch_size=4, precision=None, **options):
    """Run two steps of each stage, and give their waits and the logged values."""
    given = _data_for(model, batch_size)
    data = Given(
        train=given,
        val=given,
        size=SIZE,
        batch_size=batch_size,
        classes=CLASSES,
        **{"num_workers": 0, "pin_memory": device.is_real, **options},
    )
    waits = StepWaits(device)
    fitter = device.trainer(
        callbacks=[lc.BatchValidator(ignore=["boxes-left-behind"]), _LightningSteps(waits)],
        num_sanity_val_steps=0,
        limit_train_batches=2,
        precision=precision,
    )
    fitter.fit(lc.DetectionModule(MODELS[model](), sigmas=[0.1]), data)
    values = {name: float(value) for name, value in fitter.callback_metrics.items()}
    return waits, {"loss": values["train_loss"], "map": values["val_map"]}


def learner(device, model, batch_size=4, **options):
    given = _data_for(model, batch_size)
    options = {"num_workers": 0, "pin_memory": device.is_real, **options}
    dls = fastai_ext.DetectionDataLoaders.from_dsets(
        given, given, size=SIZE, bs=batch_size, vocab=CLASSES, device=device.name, **options
    )
    return fastai_ext.detection_learner(dls, MODELS[model](), sigmas=[0.1])


def fit_fastai(device, model, batch_size=4, precision=None, **options):
    learn, waits = learner(device, model, batch_size, **options), StepWaits(device)
    learn = getattr(learn, precision)() if precision else learn
    validator = fastai_ext.BatchValidator(ignore=["boxes-left-behind"])
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=[validator, _FastaiSteps(waits)])
    loss, _, score, *_ = learn.recorder.values[-1]
    return waits, {"loss": loss, "map": score}


FITS = {
    "padded": fit_lightning,
    "torchvision": lambda *args, **options: fit_lightning(*args, output="torchvision", **options),
    "fastai": fit_fastai,
}


def check_fit(device, form, model, batch_size=4, **options):
    waits, values = FITS[form](device, model, batch_size, **options)
    assert torch.tensor(values["loss"]).isfinite()
    assert values["map"] > 0.99 if model == "own" and "tile" not in options else values["map"] >= 0
    return waits


def check_batch_moves(device):
    batch = lc.DetectionCollate(size=SIZE)(samples(4, shapes=True))
    if device.is_real:
        batch = batch.pin_memory()
        assert all(
            one.is_pinned() for one in (*batch, *batch.extras.values(), *batch.meta["camera"])
        )
    moved = batch.to(device.name)
    assert device.holds(*moved, *moved.extras.values(), *moved.meta["camera"], moved.labelled)
    for ours, theirs in zip(moved.to_torchvision()[1], batch.to_torchvision()[1]):
        tensors = {name: value for name, value in theirs.items() if torch.is_tensor(value)}
        assert all(torch.equal(ours[name].cpu(), value) for name, value in tensors.items())
    assert torch.equal(moved.to_yolo()["cls"].cpu(), batch.to_yolo()["cls"])
    assert moved.show().size == batch.show().size
    with torch.inference_mode():  # an edit on the device counts
        moved = batch.to(device.name)
        moved.mask[0] = False
        assert [len(one["boxes"]) for one in moved.to_torchvision()[1]] == [0, 2, 1, 2]


def check_decoded_on_device(device):
    given = samples(2, shapes=True)
    there = [
        (image.to(device.name), {k: torch.as_tensor(v).to(device.name) for k, v in target.items()})
        for image, target in given
    ]
    for size in (None, SIZE):
        ours, theirs = (lc.DetectionCollate(size=size)(one) for one in (there, given))
        assert all(
            map(torch.equal, (*ours, ours.extras["masks"]), (*theirs, theirs.extras["masks"]))
        )


def check_batch_tfms_are_probed(device):
    class FlipsOnlyImages(fa.RandTransform):
        def encodes(self, images: fa.TensorImage):
            return images.flip(-1)

    path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
    steps = [FlipsOnlyImages(p=0.5), fa.Normalize.from_stats(*fa.imagenet_stats, cuda=False)]
    options = {"batch_tfms": steps, "num_workers": 1, "device": device.name}
    dls = fastai_ext.DetectionDataLoaders.from_path(path, size=96, bs=4, **options)
    model = lc.build_detector("fcos_tiny", len(dls.vocab), 96)
    learn = fastai_ext.detection_learner(dls, model, cbs=fastai_ext.BatchValidator())
    with learn.no_bar(), pytest.raises(lc.BatchError, match="boxes-left-behind"):
        learn.fit(1)


def check_predict(device):
    """Only the model is moved, and it is given an image from each side."""
    image = samples(1)[0][0]
    images = [image, image.to(device.name)]
    learn = learner(Device("cpu"), "own")
    learn.model.to(device.name)
    module = lc.DetectionModule(Fixed().to(device.name))
    for found in (*module.predict(images, size=SIZE), *learn.predict(images)):
        assert found["boxes"].is_cpu and found["boxes"].tolist() == [[16, 8, 40, 24]]
        assert found["masks"].shape == (1, 40, 64)
    assert device.holds(module.model.weight, learn.model.weight)
    assert learn.dls.one_batch()[0].is_cpu


def check_tiles_of_a_batch(device):
    """The waits do not grow with the tiled images of a batch, and the results are the CPU's."""
    counts = []
    for size in (1, 3):
        given = samples(size)
        data = Given(val=given, size=SIZE, batch_size=1, classes=CLASSES, tile=32, num_workers=0)
        batch = next(iter(data.val_dataloader()))
        batch.images = batch.images.repeat(size, 1, 1, 1)
        batch.origins += [batch.origins.copy()[0] for _ in range(size - 1)]
        moved, model = batch.to(device.name), Fixed().to(device.name)
        device.waits.clear()
        found = moved.detect(model.detect)
        counts.append(sum(n for place, n in device.waits.items() if place[0].startswith(_OURS)))
        for ours, theirs in zip(found, batch.detect(Fixed().detect), strict=True):
            assert len(ours["boxes"]) > 1 and torch.equal(ours["boxes"].cpu(), theirs["boxes"])
    assert counts[0] == counts[1]


CHECKS = (
    check_tiles_of_a_batch,
    check_batch_moves,
    check_decoded_on_device,
    check_batch_tfms_are_probed,
    check_predict,
)
