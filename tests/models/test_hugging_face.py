"""Each family's adapter against its own processor, and under both frameworks."""

import lightning as L
import numpy as np
import pytest
import torch
from fastai.vision.all import Flip, Normalize, imagenet_stats, load_learner

import lit_collate as lc
from fastai_ext import BatchValidator, DetectionDataLoaders, detection_learner
from tests.support.detr import FAMILIES, processor_of, tiny_detr
from tests.support.lightning import Given, painted_samples, trainer
from tests.support.paint import extent

NAMES = ["red", "green", "blue"]
WITH_MASK = ("detr", "conditional_detr", "deformable_detr")
each_family = pytest.mark.parametrize("family", FAMILIES)


def mixed_samples():
    return [
        *painted_samples(1, size=(64, 96), count=3),
        *painted_samples(1, size=(96, 64), count=1),
        *painted_samples(1, size=(96, 96), count=0),
        *painted_samples(1, size=(50, 70), count=2),
    ]


def annotations_of(samples):
    return [
        {
            "image_id": 0,
            "annotations": [
                {"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": label - 1, "area": 1}
                for (x1, y1, x2, y2), label in zip(t["boxes"].tolist(), t["labels"].tolist())
            ],
        }
        for _, t in samples
    ]


def record_inputs(model):
    seen = []
    model.register_forward_pre_hook(lambda _, __, given: seen.append(given), with_kwargs=True)
    return seen


def loaders(samples, **options):
    options = {"size": 64, "bs": 4, "num_workers": 0, "vocab": NAMES, **options}
    return DetectionDataLoaders.from_dsets(samples, samples, **options)


@each_family
def test_inputs_and_losses_equal_the_processors(family):
    samples, model = mixed_samples(), tiny_detr(NAMES, family).eval()
    seen, processor = record_inputs(model), processor_of(family, do_resize=False, do_pad=True)
    images, annotations = [image for image, _ in samples], annotations_of(samples)
    theirs = processor(images=images, annotations=annotations, return_tensors="pt")
    losses = lc.adapt(model).losses(lc.detection_collate(samples))
    (ours,) = seen
    torch.testing.assert_close(ours["pixel_values"], theirs["pixel_values"], atol=1e-5, rtol=0)
    assert ("pixel_mask" in ours) == (family in WITH_MASK)
    if "pixel_mask" in ours:  # then boxes are relative to the image, as its post-processing reads
        assert torch.equal(ours["pixel_mask"], theirs["pixel_mask"])
        alone = (
            processor(i, annotations=a, return_tensors="pt") for i, a in zip(images, annotations)
        )
        theirs["labels"] = [one["labels"][0] for one in alone]
    for one, other in zip(ours["labels"], theirs["labels"], strict=True):
        torch.testing.assert_close(one["boxes"], other["boxes"])
        assert one["class_labels"].tolist() == other["class_labels"].tolist()
    expected = model(**{name: theirs[name] for name in ours if name != "return_dict"})
    assert sum(losses.values()).item() == pytest.approx(expected.loss.item(), rel=1e-4)


@each_family
def test_detections_equal_the_processors(family):
    model, outputs = tiny_detr(NAMES, family).eval(), []
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    batch = lc.DetectionCollate(64)(mixed_samples())
    ours = lc.adapt(model).detect(batch)
    uses_mask = family in WITH_MASK
    sizes = [one.content if uses_mask else one.canvas for one in batch.origins.geometries]
    theirs = processor_of(family).post_process_object_detection(outputs[0], 0, sizes)
    for one, other in zip(ours, theirs, strict=True):
        rows = [
            sorted(np.c_[found["scores"].detach(), labels, found["boxes"].detach()].tolist())
            for found, labels in ((one, one["labels"] - 1), (other, other["labels"]))
        ]
        np.testing.assert_allclose(*rows, atol=1e-4)


@each_family
@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_it_trains_in_lightning_and_predicts_from_its_checkpoint(family, capsys):
    samples, module = mixed_samples(), lc.DetectionModule(tiny_detr(NAMES, family).eval())
    empty = painted_samples(4, count=0)
    run = trainer(callbacks=[lc.BatchValidator()], limit_val_batches=1)
    run.fit(module, Given(train=samples + empty * 3, val=samples))
    assert run.callback_metrics["train_loss"].isfinite() and run.callback_metrics["val_map"] >= 0
    assert module.model.training and "no problems" in capsys.readouterr().out

    run.save_checkpoint("last.ckpt")
    torch.load("last.ckpt", weights_only=True)
    loaded = lc.DetectionModule.load_from_checkpoint("last.ckpt")
    before, after = (one.predict(samples[0][0], 0) for one in (module, loaded))
    assert torch.equal(before["boxes"], after["boxes"]) and set(after["names"]) <= set(NAMES)


@each_family
@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_it_trains_in_fastai_and_is_exported(family):
    samples = mixed_samples()
    learn = detection_learner(loaders(samples), tiny_detr(NAMES, family), cbs=BatchValidator())
    learn.fine_tune(1)
    assert np.isfinite(learn.final_record).all() and len(learn.opt.param_lists) == 3
    learn.export("detector.pkl")
    before, after = (one.predict(samples[0][0]) for one in (learn, load_learner("detector.pkl")))
    assert torch.equal(before["boxes"], after["boxes"])


@pytest.mark.parametrize(
    ("family", "steps", "lr"), [("yolos", 300, 1e-3), ("deformable_detr", 110, 2e-3)]
)
def test_it_overfits(family, steps, lr):
    """One family whose boxes are relative to the canvas, and one that uses a mask."""
    samples = [
        *painted_samples(2, size=(70, 128), count=2, least=24),
        *painted_samples(1, size=(128, 80), count=3, least=24),
        *painted_samples(1, count=0),
    ]
    module = lc.DetectionModule(tiny_detr(NAMES, family, width=64), lr=lr, backbone_lr_scale=1)
    data, run = Given(None, train=samples, val=samples), trainer(gradient_clip_val=1)
    batches = [*data.train_dataloader()] * steps
    run.fit(module, torch.utils.data.DataLoader(batches, None), data.val_dataloader())
    assert run.callback_metrics["val_map"] >= 0.9
    found = module.predict([image for image, _ in samples], 0, size=64)
    assert lc.evaluate(found, [target for _, target in samples], NAMES).map >= 0.9


@each_family
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precisions(family, precision):
    samples, module = mixed_samples(), lc.DetectionModule(tiny_detr(NAMES, family))
    run = trainer(precision=precision, num_sanity_val_steps=0)
    if (family, precision) == ("d_fine", "64-true"):
        with pytest.raises(ValueError, match="model-precision"):
            run.fit(module, Given(train=samples))
        return
    run.fit(module, Given(train=samples, val=samples))
    assert run.callback_metrics["train_loss"].isfinite()
    found = run.predict(module, Given(predict=painted_samples(1, size=(64, 64))))[0][0]["boxes"]
    assert found.dtype.itemsize >= 4 and found.isfinite().all()


@pytest.mark.parametrize("family", ["detr", "rt_detr"])
def test_every_framework_and_option_feeds_the_model_the_same(family):
    samples, mean, std = mixed_samples(), *imagenet_stats
    model = tiny_detr(NAMES, family)
    seen = record_inputs(model)
    for options in ({}, {"output": "torchvision"}):
        for scaling in ({}, {"mean": mean, "std": std}):
            data = Given(val=samples, **options, **scaling)
            trainer().validate(lc.DetectionModule(model), data, verbose=False)
    for tfms in (None, Normalize.from_stats(mean, std)):
        detection_learner(loaders(samples, batch_tfms=tfms), model).validate()
    for inputs in seen[1:]:
        torch.testing.assert_close(
            inputs["pixel_values"], seen[0]["pixel_values"], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("framework", ["lightning", "fastai"])
def test_a_flip_after_the_collate_hides_nothing(framework):
    samples, model = painted_samples(4, size=(128, 60), count=1, least=24), tiny_detr(NAMES)
    seen = record_inputs(model)

    class Flipping(lc.DetectionModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch.images = batch.images.flip(-1)
            batch.boxes[..., [0, 2]] = 64 - batch.boxes[..., [2, 0]]
            return batch

    if framework == "lightning":
        trainer().fit(Flipping(model), Given(None, train=samples))
    else:
        detection_learner(loaders(samples, batch_tfms=Flip(p=1)), model).fit(1)
    for pixels, mask, target in zip(
        *(seen[0][k] for k in ("pixel_values", "pixel_mask", "labels"))
    ):
        x1, y1, x2, y2 = extent(pixels[0] > 1)
        centre = torch.tensor([(x1 + x2) / 128, (y1 + y2) / 128]).float()
        assert mask.all() and (target["boxes"][0, :2] - centre).abs().max() < 0.03


def test_what_cannot_work_is_refused():
    batch = lc.DetectionCollate(80)(mixed_samples())
    with pytest.raises(lc.BatchError, match="model-size.* 32"):
        lc.adapt(tiny_detr(NAMES, "d_fine")).losses(batch)
    with pytest.raises(lc.BatchError, match="label-range.*label 3"):
        lc.adapt(tiny_detr(NAMES[:2])).losses(batch)
    with pytest.raises(lc.BatchError, match="model-size.*300"):
        many_queries = tiny_detr(NAMES, "rt_detr", num_queries=300)
        lc.adapt(many_queries).losses(lc.DetectionCollate(96)(mixed_samples()))
    with pytest.raises(TypeError, match="unsupported-model.*TableTransformer"):
        lc.DetectionModule(tiny_detr(NAMES, "table-transformer"))
    batch.images = (batch.images / 255 - 0.45) / 0.22
    with pytest.raises(lc.BatchError, match="image-range.*Normalize"):
        lc.adapt(tiny_detr(NAMES)).losses(batch)


def test_a_model_of_four_channels_runs():
    module, image = (
        lc.DetectionModule(tiny_detr(NAMES, "yolos", num_channels=4)),
        torch.rand(4, 64, 64),
    )
    trainer().fit(module, Given(train=[(image, [[8, 8, 40, 30]], [1])] * 2))
    assert len(module.predict(image, 0)["boxes"])


def test_the_data_gets_the_labels_of_the_models_own_classes():
    samples, model = mixed_samples(), tiny_detr(["N/A", "green", "N/A", "red", "blue"])
    module, names = (
        lc.DetectionModule(model),
        ["unused id 0", "green", "unused id 2", "red", "blue"],
    )
    trainer().fit(module, Given(train=samples, classes=NAMES))
    assert module.classes[1:] == names
    trainer().fit(module, Given(train=samples, classes=["a", "b", "c"]))
    assert list(model.config.id2label.values()) == ["a", "b", "c", "N/A", "N/A"]


def test_the_validator_counts_the_classes_of_a_model_in_a_users_module():
    class Own(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.detector = tiny_detr(NAMES[:2])

        def validation_step(self, batch):
            self.detector(**batch)

    def collate(samples):
        return lc.DetectionCollate(64)(samples).to_detr()

    loader = torch.utils.data.DataLoader(mixed_samples(), 4, collate_fn=collate)
    with pytest.raises(lc.BatchError, match="label-range.*label 2"):
        trainer(callbacks=[lc.BatchValidator()]).validate(Own(), loader)


def test_a_checkpoint_of_weights_only_predicts_as_a_whole_one():
    samples, module, run = mixed_samples(), lc.DetectionModule(tiny_detr(NAMES)), trainer()
    run.fit(module, Given(train=samples, size=96, mode="stretch", mean=0.5, std=0.2))
    run.save_checkpoint("weights.ckpt", weights_only=True)
    loaded = lc.DetectionModule.load_from_checkpoint("weights.ckpt")
    before, after = (one.predict(samples[0][0], 0) for one in (module, loaded))
    assert torch.equal(before["boxes"], after["boxes"]) and before["names"] == after["names"]


def test_the_models_classes_cannot_rename_plain_numbers_to_a_gap():
    module = lc.DetectionModule(tiny_detr(["N/A", "blue", "green", "red"]))
    data = Given(val=mixed_samples(), classes=module.classes)
    with pytest.raises(lc.BatchError, match="classes-differ.*label 1"):
        trainer().validate(module, data)
