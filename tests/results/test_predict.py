import io
import socket
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import lit_collate as lc
from fastai_ext import DetectionDataLoaders, detection_learner
from lit_collate.results import inference
from tests.release import stored
from tests.support.lightning import Given, painted_samples, trainer
from tests.support.models import PaintFinder

NAMES = ["red", "green", "blue"]


def finder(**options):
    return lc.DetectionModule(PaintFinder(), classes=NAMES, **options)


def picture_of(image):
    return Image.fromarray(image.permute(1, 2, 0).numpy())


def save_turned(image, path):
    """As a phone does: the pixels lie on their side, and EXIF says so."""
    exif = Image.Exif()
    exif[0x0112] = 6
    picture_of(image).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=98)
    return path


def assert_finds(found, target, tolerance=2.5):
    order = found["labels"].argsort()
    assert found["labels"][order].tolist() == target["labels"].tolist()
    assert (found["boxes"][order] - target["boxes"]).abs().max() <= tolerance


def test_every_form_of_a_photograph_gives_the_same_upright_boxes(tmp_path):
    ((image, target),) = painted_samples(1, size=(90, 150), count=3, least=20)
    path, array = save_turned(image, tmp_path / "a.jpg"), image.permute(1, 2, 0).numpy()
    files = [path, str(path), path.read_bytes(), Image.open(path)]
    arrays = [array, array / 255, image.numpy(), image, image / 255, torch.tensor(array)]
    with_alpha = np.dstack([array, np.full(array.shape[:2], 255, np.uint8)])
    forms = [*files, *arrays, with_alpha, picture_of(image).convert("RGBA")]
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
    found = finder().predict(save_turned(image, tmp_path / "a.jpg"), size=128)
    assert_finds(found, target, tolerance=1600 / 128)


def test_a_folder_shows_progress_and_holds_one_batch(tmp_path, monkeypatch, capsys):
    samples = painted_samples(7, count=1, least=20)
    (tmp_path / "more").mkdir()
    for number, (image, _) in enumerate(samples):
        picture_of(image).save(tmp_path / ("more" if number > 4 else "") / f"{number}.png")
    (tmp_path / "notes.txt").write_text("no image")
    alive, held, open_photograph = [], [], inference.open_photograph

    def watched(*args):
        photograph = open_photograph(*args)
        alive.append(weakref.ref(photograph.pixels.numpy().base))
        held.append(sum(one() is not None for one in alive))
        return photograph

    monkeypatch.setattr(inference, "open_photograph", watched)
    found = finder().predict(tmp_path, size=160, batch_size=2)
    for one, (_, target) in zip(found, samples, strict=True):
        assert_finds(one, target)
    assert max(held) <= 2 and "7/7" in capsys.readouterr().err


def test_bad_input_is_named(tmp_path):
    module = finder()
    with pytest.raises(lc.DatasetError, match="nothing.jpg does not exist"):
        module.predict("nothing.jpg")
    with pytest.raises(lc.DatasetError, match="given as bytes is not an image"):
        module.predict(b"text")
    with pytest.raises(lc.DatasetError, match="holds no images"):
        module.predict(tmp_path)
    with pytest.raises(lc.BatchError, match="look like 0..255"):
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
    with pytest.warns(lc.DataWarning, match="Pass them as transform="):
        loaded.predict(samples[0][0])
    loaded.predict(samples[0][0], transform=v2.Pad(40))
    assert torch.equal(loaded.model.seen[1], module.model.seen[0])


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
    from lit_collate.models.detectors import assemble_detector

    module, run = (
        lc.DetectionModule(assemble_detector(name, 4, 64, True, download=False)),
        trainer(),
    )
    run.fit(module, Given(train=painted_samples(4)))
    assert [group["initial_lr"] for group in run.optimizers[0].param_groups][::2] == [2e-3, 2e-4]
    run.save_checkpoint("last.ckpt")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    loaded = lc.DetectionModule.load_from_checkpoint("last.ckpt")
    image = io.BytesIO()
    picture_of(painted_samples(1)[0][0]).save(image, "PNG")
    before, after = (one.predict(image.getvalue(), 0)["scores"] for one in (module, loaded))
    assert torch.equal(before, after)
