import io
import socket
import sys
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision.transforms import v2

import lit_collate as lc
from fastai_ext import DetectionDataLoaders, detection_learner
from lit_collate.io import image_inputs
from lit_collate.models.detectors import assemble_detector
from tests.release import stored
from tests.support.files import painted_folder, put, voc_xml
from tests.support.lightning import Given, painted_samples, trainer
from tests.support.models import PaintFinder
from tests.support.paint import extent

NAMES = ["red", "green", "blue"]


def finder(**options):
    return lc.DetectionModule(PaintFinder(), classes=NAMES, **options)


def as_pil(image):
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def save_rotated(image, path):
    """Save as a phone does, with rotated pixels and an EXIF tag that says so."""
    exif = Image.Exif()
    exif[0x0112] = 6
    as_pil(image).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=98)
    return path


def assert_finds(found, target, tolerance=2.5):
    order = found["labels"].argsort()
    assert found["labels"][order].tolist() == target["labels"].tolist()
    assert (found["boxes"][order] - target["boxes"]).abs().max() <= tolerance


def test_every_form_of_an_image_gives_the_same_upright_boxes(tmp_path):
    ((image, target),) = painted_samples(1, size=(90, 150), count=3, least=20)
    path, array = save_rotated(image, tmp_path / "a.jpg"), image.permute(1, 2, 0).numpy()
    files = [path, str(path), path.read_bytes(), Image.open(path)]
    assert_finds(finder().predict(io.BytesIO(path.read_bytes())), target)
    arrays = [array, array / 255, image.numpy(), image, image / 255, torch.tensor(array)]
    with_alpha = np.dstack([array, np.full(array.shape[:2], 255, np.uint8)])
    forms = [*files, *arrays, with_alpha, as_pil(image).convert("RGBA")]
    module = finder()
    for form in forms:
        assert_finds(module.predict(form, size=128), target)
    together = module.predict(forms, size=128)
    for found in together:
        assert_finds(found, target)
        assert found["names"] == ["blue", "green", "red"]  # best first
    assert [found["path"] for found in together[:3]] == [str(path), str(path), None]
    assert module.predict(image, min_score=0.75)["names"] == ["blue"]
    assert len(module.predict(torch.stack([image] * 2))) == 2 and module.predict([]) == []

    dls = DetectionDataLoaders.from_dsets([(image, target)] * 4, size=128, vocab=NAMES)
    learn = detection_learner(dls, PaintFinder())
    for form in files:
        assert_finds(learn.predict(form), target)


def test_a_large_jpeg_is_decoded_small_and_answered_at_its_own_size(tmp_path):
    ((image, target),) = painted_samples(1, size=(1200, 1600), count=2, least=300)
    found = finder().predict(save_rotated(image, tmp_path / "a.jpg"), size=128)
    assert_finds(found, target, tolerance=1600 / 128)


def test_a_folder_shows_progress_and_holds_one_batch(tmp_path, monkeypatch, capsys):
    samples = painted_samples(7, count=1, least=20)
    (tmp_path / "more").mkdir()
    for number, (image, _) in enumerate(samples):
        as_pil(image).save(tmp_path / ("more" if number > 4 else "") / f"{number}.png")
    (tmp_path / "notes.txt").write_text("no image")
    alive, held, open_image_input = [], [], image_inputs.open_image_input

    def watched(*args):
        opened = open_image_input(*args)
        alive.append(weakref.ref(opened.pixels))
        held.append(sum(one() is not None for one in alive))
        return opened

    monkeypatch.setattr(image_inputs, "open_image_input", watched)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    found = finder().predict(tmp_path, size=160, batch_size=2)
    for one, (_, target) in zip(found, samples, strict=True):
        assert_finds(one, target)
    assert 1 <= max(held) <= 3 and "/7" in capsys.readouterr().err


def test_bad_input_is_named(tmp_path):
    module = finder()
    with pytest.raises(lc.DatasetError, match="nothing.jpg"):
        module.predict("nothing.jpg")
    with pytest.raises(lc.DatasetError, match="bytes"):
        module.predict(b"text")
    with pytest.raises(lc.DatasetError, match="no images"):
        module.predict(tmp_path)
    with pytest.raises(lc.BatchError, match="image-range.*200"):
        module.predict(np.full((20, 30, 3), 200.0))


@pytest.mark.parametrize("way", ["data module", "collate", "SquareResize"])
def test_a_checkpoint_keeps_the_size_the_mode_and_the_normalisation(way):
    samples, scaling = painted_samples(4, count=1), {"mean": 0.25, "std": 0.5}
    module, run = lc.DetectionModule(PaintFinder()), trainer()
    if way == "data module":
        run.fit(module, Given(train=samples, size=(32, 48), mode="stretch", **scaling))
    elif way == "collate":
        collate = lc.DetectionCollate((32, 48), "stretch", classes=NAMES, **scaling)
        run.fit(module, DataLoader(samples, 4, collate_fn=collate))
        assert module.classes == ["__background__", *NAMES]
    else:
        resized = [lc.SquareResize((32, 48), "stretch")(*sample) for sample in samples]
        run.fit(module, DataLoader(resized, 4, collate_fn=lc.DetectionCollate(**scaling)))
    run.save_checkpoint("last.ckpt")
    with pytest.raises(TypeError) as caught:
        lc.DetectionModule.load_from_checkpoint("last.ckpt")
    assert "model=" in caught.value.__notes__[0]
    loaded = lc.DetectionModule.load_from_checkpoint("last.ckpt", model=PaintFinder())
    loaded.predict(torch.zeros(3, 100, 20))
    assert loaded.model.seen[0].shape == (1, 3, 32, 48) and (loaded.model.seen[0] == -0.5).all()
    assert loaded.classes == module.classes


def test_val_transforms_are_applied_or_asked_for():
    class Cropped(Given):
        def val_transforms(self):
            return v2.Pad(40)

    samples, module, run = painted_samples(4, count=1, least=20), finder(), trainer()
    run.fit(module, Cropped(train=samples, size=200))
    assert_finds(module.predict(samples[0][0]), samples[0][1])
    run.save_checkpoint("last.ckpt")
    loaded = lc.DetectionModule.load_from_checkpoint("last.ckpt", model=PaintFinder())
    with pytest.raises(ValueError, match="transform="):
        loaded.predict(samples[0][0])
    loaded.predict(samples[0][0], transform=v2.Pad(40))
    assert torch.equal(loaded.model.seen[0], module.model.seen[0])


def test_predicting_leaves_each_layers_mode_alone():
    module = lc.DetectionModule(lc.build_detector("fcos_tiny", 4, 64))
    module.model.backbone.eval()
    module.predict(torch.rand(3, 40, 40))
    assert module.model.head.training and not module.model.backbone.body.training


def test_a_released_checkpoint_predicts_with_names():
    module = lc.DetectionModule.load_from_checkpoint(stored.unpack("mid_epoch.ckpt"))
    found = module.predict(stored.IMAGE, min_score=0)
    stored.assert_same_detections(found, stored.read_json("mid_epoch.json")["detections"])
    assert found["names"] == [stored.CLASSES[label - 1] for label in found["labels"]]


@pytest.mark.parametrize("name", ["fcos_resnet18", "ssdlite"])
def test_a_pretrained_model_comes_back_with_no_network(name, monkeypatch):
    module = lc.DetectionModule(assemble_detector(name, 4, 64, True, download=False))
    run = trainer()
    run.fit(module, Given(train=painted_samples(4)))
    assert [group["initial_lr"] for group in run.optimizers[0].param_groups][::2] == [2e-3, 2e-4]
    run.save_checkpoint("last.ckpt")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    loaded = lc.DetectionModule.load_from_checkpoint("last.ckpt")
    image = io.BytesIO()
    as_pil(painted_samples(1)[0][0]).save(image, "PNG")
    before, after = (one.predict(image.getvalue(), 0)["scores"] for one in (module, loaded))
    assert torch.equal(before, after)


def test_a_subclass_may_replace_any_hook():
    class Own(lc.DetectionModule):
        def __init__(self, model="fcos_tiny"):
            super().__init__(lc.build_detector(model, 4, 64))
            self.save_hyperparameters()

        def training_step(self, batch, batch_idx):
            return sum(self.detector_adapter.losses(batch).values())

        def on_train_start(self): ...

        def on_save_checkpoint(self, checkpoint): ...

    run, data = trainer(), Given(train=painted_samples(4), size=96, mode="stretch", classes=NAMES)
    run.fit(Own(), data)
    run.save_checkpoint("last.ckpt")
    loaded, shapes = Own.load_from_checkpoint("last.ckpt"), []
    loaded.model.score_thresh = 0
    loaded.model.register_forward_pre_hook(lambda _, given: shapes.append(given[0][0].shape))
    found = loaded.predict(torch.rand(3, 20, 40), 0)
    assert shapes == [(3, 96, 96)] and found["names"][0] in NAMES


def test_a_compiled_model_comes_back():
    model, run = torch.compile(lc.build_detector("fcos_tiny", 4, 64), backend="eager"), trainer()
    module = lc.DetectionModule(model)
    module.trainer = run
    run.strategy.connect(module)
    run.save_checkpoint("last.ckpt")
    loaded = lc.DetectionModule.load_from_checkpoint("last.ckpt")
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))


def test_classes_that_forget_the_background_are_refused():
    with pytest.raises(ValueError, match="5.*4"):
        lc.DetectionModule(PaintFinder(), classes=[*NAMES, "yellow"])


def test_a_dataset_with_its_classes_in_another_order_is_scored_by_name(tmp_path):
    painted_folder(tmp_path)
    names = lc.read_dataset(tmp_path).classes
    dataset = lc.read_dataset(tmp_path, classes=names[:0:-1])
    module = lc.DetectionModule(PaintFinder(), classes=names)
    batches = trainer().predict(module, Given(predict=dataset, size=160))
    for found in (batches, module.predict(dataset, 0), module.predict(tmp_path, 0)):
        for classes in (names, dataset.classes):
            assert lc.evaluate(found, dataset, classes).map == 1


def test_boxes_for_the_stored_pixels_are_not_scored_against_upright_ones(tmp_path):
    ((image, _),) = painted_samples(1, size=(90, 150), count=1, least=20)
    x1, y1, x2, y2 = extent(np.rot90(image[0].numpy()) > 0)
    save_rotated(image, tmp_path / "a.jpg")
    put(tmp_path / "a.xml", voc_xml([("red", (x1 + 1, y1 + 1, x2, y2))], 90, 150))
    dataset, module = lc.read_dataset(tmp_path), finder()
    assert lc.evaluate(module.predict(dataset), dataset, NAMES).map == 1
    with pytest.raises(lc.BatchError, match="unpaired-predictions.*a.jpg"):
        lc.evaluate(module.predict(tmp_path), dataset, NAMES)


def test_a_fold_is_predicted_and_scored_like_its_dataset(tmp_path):
    whole = lc.read_dataset(painted_folder(tmp_path))
    fold = Subset(Subset(whole, torch.arange(9, 1, -1)), [0, 4, 2])
    found = lc.DetectionModule(PaintFinder(), classes=whole.classes).predict(fold, 0)
    assert [one["path"] for one in found] == [whole.path(i) for i in (9, 5, 7)]
    evaluation = lc.evaluate(found, fold, whole.classes)
    assert evaluation.map == 1 and evaluation.plot_worst(3) and len(whole) == 10


def test_a_dataset_of_ones_own_is_sent_to_the_trainer():
    with pytest.raises(TypeError, match="Subset.*Trainer.predict"):
        finder().predict(Subset(painted_samples(2), [0]))


def test_the_trainers_predictions_are_scored_by_name():
    samples = [
        (image, {**target, "labels": [NAMES[label - 1] for label in target["labels"]]})
        for image, target in painted_samples(6, least=24)
    ]
    data = Given(val=samples, classes=sorted(NAMES))
    found = trainer().predict(finder(), data.val_dataloader())
    targets = [target for batch in data.val_dataloader() for target in batch.original_targets()]
    assert lc.evaluate(found, targets, data.classes).map == 1


def test_samples_are_not_taken_for_targets():
    samples = [{"image": image, "boxes": one["boxes"]} for image, one in painted_samples(2)]
    found = finder().predict([sample["image"] for sample in samples])
    with pytest.raises(lc.BatchError, match="not-scorable.*original_targets"):
        lc.evaluate(found, Subset(samples, [0, 1]), NAMES)
