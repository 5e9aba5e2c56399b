"""What a model was trained on is used, or its absence is refused."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader
from torchvision.models.detection.anchor_utils import AnchorGenerator

import lit_collate as lc
from tests.support.files import painted_folder
from tests.support.lightning import Given, painted_samples, trainer
from tests.support.models import PaintFinder, small_detector

NAMES = ["red", "green", "blue"]

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")


def finder(**options):
    return lc.DetectionModule(PaintFinder(), **options)


def tiny(**options):
    return lc.DetectionModule(lc.build_detector("fcos_tiny", 4, 64), **options)


def named(names=NAMES):
    return [
        (image, {**target, "labels": [names[label - 1] for label in target["labels"]]})
        for image, target in painted_samples(4, least=24)
    ]


def loader(samples, size=64, **options):
    return DataLoader(samples, 2, collate_fn=lc.DetectionCollate(size, **options))


def score(module, data, **options):
    return trainer(**options).validate(module, data, verbose=False)[0]["val_map"]


def saved(module, data=None):
    run = trainer(max_steps=1)
    run.fit(module, data or Given(train=named(), classes=NAMES))
    run.save_checkpoint("last.ckpt")
    return "last.ckpt"


@pytest.mark.parametrize("output", ["padded", "torchvision"])
def test_a_plain_loader_is_scored_by_name(output):
    module = finder(classes=NAMES)
    assert score(module, loader(named(), classes=NAMES[::-1], output=output)) == 1
    foxes = ["red", "green", "fox"]
    with pytest.raises(lc.BatchError, match="classes-differ.*fox"):
        score(module, loader(named(foxes), classes=foxes, output=output))


def test_a_dataset_that_lists_its_classes_is_scored_by_name():
    class Reversed(list):
        classes = NAMES[::-1]

    samples = [(i, {**t, "labels": 4 - t["labels"]}) for i, t in painted_samples(4, least=24)]
    assert score(finder(classes=NAMES), loader(Reversed(samples))) == 1


def test_training_keeps_the_labels_of_known_classes_and_refuses_two_lists():
    class Keeps(PaintFinder):
        def losses(self, batch):
            self.labels = batch.labels[batch.mask].tolist()
            return super().losses(batch)

    module = lc.DetectionModule(Keeps(), classes=NAMES)
    trainer().fit(module, loader(named()[:1], classes=NAMES[::-1]))
    assert module.model.labels == painted_samples(1, least=24)[0][1]["labels"].tolist()
    lists = (["a", "b", "c"], ["x", "y", "z"])
    batches = [next(iter(loader(named(one), classes=one))) for one in lists]
    with pytest.raises(lc.BatchError, match="classes-differ"):
        trainer().fit(finder(), DataLoader(batches, None, collate_fn=lambda batch: batch))


@pytest.mark.parametrize(("label", "code"), [(0, "label-background"), (4, "label-range")])
@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_a_label_that_is_no_class_of_the_model_is_refused(stage, label, code):
    samples = [(torch.zeros(3, 64, 64), [[8, 8, 40, 30]], [label])] * 2
    with pytest.raises(lc.BatchError, match=code):
        getattr(trainer(), stage)(tiny(), loader(samples))


def test_a_model_with_a_background_cannot_start_at_0():
    with pytest.raises(lc.BatchError, match="label-background"):
        lc.DetectionModule(small_detector("FasterRCNN"), first_label=0)


def test_a_plain_loader_must_prepare_images_as_training_did():
    module, samples = finder(), painted_samples(2, least=24)
    options = {"mode": "stretch", "mean": 0.1, "std": 0.9}
    trainer().fit(module, Given(train=samples, **options))
    assert score(module, loader(samples, 96, **options)) == 1
    assert module.model.seen[-1].shape[-2:] == (96, 96)
    for changed in ({"size": None}, {"mode": "letterbox"}, {"mean": None, "std": None}):
        with pytest.raises(lc.BatchError, match="stage-mismatch"):
            score(module, loader(samples, **options | changed))


@pytest.mark.parametrize("way", ["augment", "hook"])
def test_a_moved_batch_is_scored_as_it_is_and_not_predicted_on(way):
    class Flips(lc.DetectionModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            if way == "hook":
                batch.images = batch.images.flip(-1)
                batch.boxes[..., [0, 2]] = 64 - batch.boxes[..., [2, 0]]
            return batch

    augment = lc.Augment(flip=1) if way == "augment" else None
    module, data = Flips(PaintFinder()), loader(painted_samples(4, least=24), augment=augment)
    assert score(module, data) == 1
    with pytest.raises(lc.BatchError, match="batch-moved"):
        trainer().predict(module, data)


@pytest.mark.parametrize("output", ["padded", "torchvision"])
def test_images_are_normalised_once(output):
    module, seen, samples = tiny(), [], painted_samples(2)
    module.model.backbone.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    score(module, loader(samples))
    score(module, loader(samples, mean=0.4, std=0.2, output=output))
    assert len(seen) == 4  # for the detections and for the loss
    assert all(torch.allclose(seen[0], other, atol=1e-5) for other in seen[1:])


def test_the_cap_follows_the_data_unless_it_is_given():
    boxes = [[x, y, x + 4, y + 4] for x in range(0, 60, 5) for y in range(0, 60, 5)]
    module, image = tiny(), torch.rand(3, 64, 64)
    module.model.score_thresh, module.model.nms_thresh = 0, 1
    path = saved(module, loader([(image, boxes, [1] * 144)] * 2))
    for cap in (None, 120):
        loaded = lc.DetectionModule.load_from_checkpoint(path, max_detections=cap)
        found = len(loaded.predict(image, 0)["boxes"])
        assert 0 < found <= cap if cap else found > 144


def test_arguments_of_loading_are_obeyed_or_refused():
    path, load = saved(tiny()), lc.DetectionModule.load_from_checkpoint
    assert load(path, classes=["rot", "green", "blau"]).classes[1:] == ["rot", "green", "blau"]
    with pytest.raises(lc.BatchError, match="classes-differ"):
        load(path, classes=NAMES[::-1])
    for count in (3, 5):
        with pytest.raises(ValueError, match="invalid-argument.*num_classes"):
            load(path, num_classes=count)


def test_changed_settings_of_a_detector_come_back():
    class OwnAnchors(AnchorGenerator): ...

    module, image = tiny(), torch.rand(3, 64, 64)
    module.model.score_thresh, module.model.nms_thresh = 0, 0.2
    module.model.anchor_generator = AnchorGenerator([(8,), (16,), (32,)], [(1.0,)] * 3)
    loaded = lc.DetectionModule.load_from_checkpoint(saved(module))
    assert torch.equal(loaded.predict(image, 0)["boxes"], module.predict(image, 0)["boxes"])
    module.model.anchor_generator.__class__ = OwnAnchors
    with pytest.raises(ValueError, match="incomplete-checkpoint.*model="):
        lc.DetectionModule.load_from_checkpoint(saved(module))


def test_a_given_detector_takes_the_saved_settings_that_it_has_not_changed():
    module, given = tiny(), tiny().model
    module.model.score_thresh, module.model.nms_thresh, given.nms_thresh = 0, 0.2, 0.3
    lc.DetectionModule.load_from_checkpoint(saved(module), model=given)
    assert (given.score_thresh, given.nms_thresh) == (0, 0.3)


def test_a_swapped_layer_is_noticed_and_a_new_head_comes_back():
    module = tiny()
    module.model.head = lc.build_detector("fcos_tiny", 3, 64).head
    path = saved(
        lc.DetectionModule(module.model), loader(named(["a", "b", "b"]), classes=["a", "b"])
    )
    assert lc.DetectionModule.load_from_checkpoint(path).classes[1:] == ["a", "b"]
    module = tiny()
    name = next(k for k, one in module.named_modules() if isinstance(one, torch.nn.ReLU))
    module.set_submodule(name, torch.nn.GELU())
    with pytest.raises(ValueError, match="incomplete-checkpoint.*GELU"):
        lc.DetectionModule.load_from_checkpoint(saved(module))


def test_a_model_that_is_trained_on_fewer_classes_finds_only_those():
    module = lc.DetectionModule.load_from_checkpoint(saved(tiny()))
    saved(module, loader(named(["fox"] * 3), classes=["fox"]))
    module.model.score_thresh = 0
    assert set(module.predict(torch.rand(3, 64, 64), 0)["names"]) == {"fox"}


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_split_of_each_part_of_a_plain_loader_is_recorded(is_wrapped, tmp_path):
    one, other = (painted_folder(tmp_path / name) for name in "ab")
    for image in list(other.glob("*.png")):  # so that they are other images
        image.write_bytes(image.read_bytes() + b"\0")
    dataset = lc.read_dataset(other, "trainval") + lc.read_dataset(one, "train", split_seed=3)
    module, data = finder(), lc.FolderDataModule(one, num_workers=0)
    trainer().fit(module, loader(list(dataset) if is_wrapped else dataset))
    score(module, data)
    scored, trained = data.get_dataset("val"), dataset.datasets[1]
    assert not set(map(scored.path, range(len(scored)))) & set(
        map(trained.path, range(len(trained)))
    )
    with pytest.raises(lc.DatasetError, match="seen-in-training"):
        score(module, lc.FolderDataModule(other, num_workers=0))
    assert trainer().predict(module, loader(painted_samples(1)))  # the refusal left no patch


@pytest.mark.parametrize("kind", [ModelCheckpoint, EarlyStopping])
def test_the_lowest_map_is_not_taken_for_the_best(kind):
    run = trainer(callbacks=kind(monitor="val_map"), enable_checkpointing=True)
    with pytest.raises(ValueError, match='mode="max"'):
        run.fit(finder(), Given(train=painted_samples(2)))


def test_the_trainer_predicts_what_predict_does(shapes):
    module = tiny()
    module.model.score_thresh = 0
    saved(module, lc.FolderDataModule(shapes, 64, 2, num_workers=0))
    (batch,) = trainer().predict(module, lc.FolderDataModule(shapes, num_workers=0))
    direct = module.predict(lc.read_dataset(shapes, "test"), 0)
    for one, other in zip(batch, direct, strict=True):
        assert (one.keys(), one["path"]) == (other.keys(), other["path"])
        assert one["names"] == other["names"] and torch.equal(one["boxes"], other["boxes"])
