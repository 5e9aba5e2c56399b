"""`export` from both frameworks, its refusals, its check of itself, and its command."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.vision import all as fa
from PIL import Image, ImageOps
from torch.nn import functional as F

import fastai_ext
import lit_collate as lc
from lit_collate.cli import main
from lit_collate.exporting import files, graph, resize
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.normalisation import Normalisation
from tests.release import stored
from tests.support.devices import fake_gpu
from tests.support.fastai import loaders, painted_items
from tests.support.models import PaintFinder

pytestmark = [
    pytest.mark.filterwarnings("ignore:load_learner"),
    pytest.mark.filterwarnings("error::lit_collate.DataWarning"),
]

IMAGE = np.asarray(Image.open(stored.IMAGE).convert("RGB"))


@pytest.fixture
def written(monkeypatch):
    """Run the graph as it is, without the seconds of a trace. Gives the graphs, and metadata."""
    written = []

    def write(graph, path, metadata):
        written.append((graph, metadata))
        path.write_text(json.dumps(metadata))

    def load(path, min_score=None):
        graph = copy.copy(written[-1][0])
        if min_score is not None:
            vars(graph)["min_score"] = torch.tensor(min_score)
        graph.requires_grad_(False)
        return lambda image: {k: rows.numpy() for k, rows in graph(torch.tensor(image)).items()}

    monkeypatch.setattr(files, "write", write)
    monkeypatch.setattr(files, "load", load)
    return written


def untrained(kind=lc.DetectionModule):
    return kind(lc.build_detector("fcos_tiny", 4, 64), classes=stored.CLASSES)


def finding_nothing():
    model = untrained()
    model.model.score_thresh = 0.9
    return model


def trained():
    return lc.DetectionModule.load_from_checkpoint(stored.unpack("mid_epoch.ckpt"))


def learner(release="668c82e", name="from_path"):
    return fa.load_learner(stored.unpack(f"{name}.pkl", release))


def refusal(model, path="model.pt2", *images, **options):
    before = set(Path().iterdir())
    with pytest.raises((ValueError, TypeError, ModuleNotFoundError)) as caught:
        lc.export(model, path, *images, **options)
    assert set(Path().iterdir()) == before
    return caught.value


def assert_same(found, expected):
    assert len(expected["boxes"])
    assert found["labels"].tolist() == expected["labels"].tolist()
    np.testing.assert_allclose(found["boxes"], expected["boxes"], atol=0.1)


def test_a_compiled_learner_in_half_precision_is_exported_and_left_as_it_was(capfd):
    learn = learner()
    learn.model.bfloat16()
    expected = fastai_ext.detection_learner(learn.dls, copy.deepcopy(learn.model).float())
    learn.model.backbone = torch.compile(learn.model.backbone)
    learn.model = model = torch.compile(learn.model.train())
    capfd.readouterr()
    path = lc.export(learn, "out/model.pt2", stored.IMAGE)
    assert capfd.readouterr() == ("", "")
    assert learn.model is model and all(layer.training for layer in model.modules())
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    metadata = {"classes": ""}
    found = torch.export.load(path, extra_files=metadata).module()(torch.tensor(IMAGE))
    assert_same({name: rows.detach() for name, rows in found.items()}, expected.predict(IMAGE))
    assert json.loads(metadata["classes"])[1:] == stored.CLASSES
    assert refusal(learn, path, tile=64).code == "cannot-export"  # and not output-exists


@pytest.mark.parametrize(
    ("release", "name"),
    [("668c82e", "data_block"), ("480aec8", "from_path"), ("480aec8", "own_model")],
)
def test_learners_of_earlier_releases_pass_the_check(written, release, name):
    assert lc.export(learner(release, name), "model.onnx").is_file()


@pytest.mark.parametrize("change", [lambda m: m.half(), lambda m: m.double(), torch.compile])
def test_a_module_is_exported_in_float32_and_left_as_it_was(written, change):
    model = change(trained().train())
    model.last_loss = sum(weight.sum() for weight in model.parameters())
    model.model.head.eval()
    before = copy.deepcopy(model.state_dict()), [layer.training for layer in model.modules()]
    lc.export(model, "model.pt2")
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert [layer.training for layer in model.modules()] == before[1]
    assert {weight.dtype for weight in written[0][0].parameters()} == {torch.float32}


@pytest.mark.parametrize("make", [trained, learner])
def test_a_model_on_another_device_stays_there(written, make):
    model = make()
    with fake_gpu():
        model.model.cuda()
        if make is learner:
            model.dls.to(torch.device("cuda"))
        lc.export(model, "model.pt2")
        assert all(weight.is_cuda for weight in model.model.parameters())
        assert make is not learner or model.dls.device.type == "cuda"
        assert all(weight.is_cpu for weight in written[0][0].parameters())


def test_the_labels_count_in_the_learners_vocab(written):
    learn = learner()
    names = learn.predict(IMAGE)["names"]
    rotated = dict(zip(stored.CLASSES, [*stored.CLASSES[1:], stored.CLASSES[0]]))
    learn.trained_on.classes = ClassMap.of(list(rotated.values()))
    lc.export(learn, "model.pt2")
    found, classes = files.load(None)(IMAGE), json.loads(written[0][1]["classes"])
    assert_same(found, learn.predict(IMAGE))
    assert [classes[label] for label in found["labels"]] == [rotated[name] for name in names]


def test_a_dense_model_keeps_its_higher_cap(written):
    model = untrained()
    model.model.nms_thresh, model.training_record.most_objects = 1.0, 120
    lc.export(model, "model.pt2", min_score=0)
    assert len(files.load(None)(IMAGE)["boxes"]) == len(model.predict(IMAGE, 0)["boxes"]) > 100


def test_options_reach_the_file(written):
    model = trained()
    model.training_record.tile_side = 100
    assert "tile=False" in str(refusal(model))
    lc.export(model, "model.pt2", [IMAGE / 255, IMAGE[..., 0]], min_score=0.2, size=128, tile=False)
    assert_same(files.load(None)(IMAGE), model.predict(IMAGE, 0.2, 128, tile=False))
    assert (written[0][1]["min_score"], written[0][1]["size"]) == ("0.2", "[128, 128]")


@pytest.mark.parametrize("fact", [{"has_transform": True}, {"channels": 4}, {"size": None}])
def test_what_no_file_can_hold_is_refused(fact):
    model = trained()
    vars(model.training_record).update(fact)
    assert refusal(model).code == "cannot-export"


class Equalise(fa.Transform):
    def encodes(self, image: fa.PILImage):
        return fa.PILImage(ImageOps.equalize(image))


def test_a_learners_own_transform_is_named_and_its_augmentation_is_not(written):
    items, resized = painted_items(4), fa.Resize(64, "squish")
    dls = loaders(items, [Equalise(), resized])
    error = refusal(fastai_ext.detection_learner(dls, untrained().model))
    assert error.code == "cannot-export" and "Equalise" in str(error)
    dls = loaders(
        items, resized, [*fa.aug_transforms(), fa.Normalize.from_stats(*fa.imagenet_stats)]
    )
    assert lc.export(fastai_ext.detection_learner(dls, untrained().model), "model.pt2").is_file()


def test_a_learner_of_grey_images_is_exported(written):
    items = [one | {"image": np.asarray(one["image"])[..., 0]} for one in painted_items(4)]
    squish, normalise = fa.Resize(64, "squish"), fa.Normalize.from_stats(*fa.imagenet_stats)
    dls = loaders(items, squish, normalise, image_block=fa.ImageBlock(fa.PILImageBW))
    learn = fastai_ext.detection_learner(dls, untrained().model)
    lc.export(learn, "model.pt2", min_score=0)
    grey = np.asarray(Image.fromarray(IMAGE).convert("L"))
    found = files.load(None)(np.dstack([grey] * 3))
    np.testing.assert_allclose(
        found["scores"][:5], learn.predict(grey, min_score=0)["scores"][:5], atol=2e-3
    )


def test_bad_arguments_are_refused():
    model = untrained()
    errors = [refusal(model.model), refusal(model, "model.pt"), refusal(model, min_score=50)]
    assert {error.code for error in [*errors, refusal(model, images=[])]} == {"invalid-argument"}


def test_a_missing_package_is_named_before_the_model_runs(monkeypatch):
    model = lc.DetectionModule(PaintFinder())
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "lit-collate[onnx]" in str(refusal(model, "model.onnx", size=64))
    assert not model.model.seen


def test_another_file_is_not_overwritten():
    model = trained()
    Path("model.pt2").symlink_to("mid_epoch.ckpt")
    assert refusal(model).code == "output-exists"


def test_code_that_cannot_be_traced_is_refused_in_a_few_lines(capfd):
    error = refusal(lc.DetectionModule(PaintFinder()), size=64)
    assert error.code == "cannot-export" and "PaintFinder" in str(error) and len(str(error)) < 600
    assert capfd.readouterr() == ("", "")


class Mirroring(lc.DetectionModule):
    def forward(self, batch):
        batch.images = batch.images.flip(3)
        return super().forward(batch)


class WithoutLast(lc.DetectionModule):
    def predict(self, images, **options):
        found = super().predict(images, **options)
        return {name: found[name][:-1] for name in ("boxes", "labels", "scores")}


class Capping(lc.DetectionModule):
    """It changes none of the weak detections that an untrained model gives."""

    def forward(self, batch):
        return [one | {"scores": one["scores"].clamp(max=0.95)} for one in super().forward(batch)]


class Renaming(lc.DetectionModule):
    def predict(self, images, **options):
        found = super().predict(images, **options)
        return found | {"names": [name.upper() for name in found["names"]]}


class OtherArguments(lc.DetectionModule):
    def predict(self, images):
        return super().predict(images)


class Counting(lc.DetectionModule):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return super().forward(batch)


@pytest.mark.parametrize("kind", [Mirroring, WithoutLast, Capping, Renaming, OtherArguments])
def test_a_subclass_that_predicts_otherwise_is_refused_before_the_trace(written, kind):
    assert refusal(untrained(kind), min_score=0.3).code == "export-differs"
    assert not written


class Direct(lc.DetectionModule):
    def forward(self, batch):
        return [
            {name: rows[one["labels"] > 0] for name, rows in one.items()}
            for one in self.model(batch.to_torchvision()[0])
        ]


@pytest.mark.parametrize("kind", [Counting, Direct])
def test_a_subclass_that_predicts_the_same_is_exported(written, kind):
    assert lc.export(untrained(kind), "model.pt2").is_file()


def _changing(name, change):
    restore = graph.restore
    return graph, "restore", lambda *given: (found := restore(*given)) | {name: change(found[name])}


def _not_antialiased(image, placement):
    size = placement.content.tolist()
    resized = F.interpolate(image.permute(2, 0, 1)[None].float(), size, mode="bilinear")
    pixels = resized[0].round().byte().permute(1, 2, 0)
    return resize.draw(pixels, resize.place(size, placement.canvas, "letterbox"))


def _brighter(self, *given, right=graph.ExportGraph.prepare):
    return Normalisation((-0.05,), (0.9,)).apply(right(self, *given))


FAULTS = {
    "inverse": _changing("boxes", lambda boxes: boxes * 1.02),
    "one label": _changing("labels", lambda labels: labels.clamp(min=2)),
    "resize": (graph, "draw", _not_antialiased),
    "normalisation": (graph.ExportGraph, "prepare", _brighter),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("make", [finding_nothing, trained])
def test_a_wrong_file_is_refused_though_nothing_reaches_min_score(
    written, monkeypatch, make, fault
):
    Path("model.pt2").write_text("an earlier lit_collate_export")
    monkeypatch.setattr(*FAULTS[fault])
    assert refusal(make(), min_score=1).code == "export-differs"
    assert Path("model.pt2").read_text() == "an earlier lit_collate_export"


def test_rounding_at_the_threshold_is_no_fault(written, monkeypatch):
    model = trained()
    at_threshold = float(model.predict(IMAGE)["scores"][0])
    prepare = graph.ExportGraph.prepare
    for shift in (-1e-5, 1e-5):
        monkeypatch.setattr(graph.ExportGraph, "prepare", lambda *a, by=shift: prepare(*a) + by)
        assert lc.export(model, "model.pt2", IMAGE, min_score=at_threshold).is_file()


def test_a_model_that_finds_nothing_is_exported(written):
    assert lc.export(finding_nothing(), "model.pt2").is_file()


def test_ties_do_not_excuse_a_file_whose_boxes_are_all_wrong(written, monkeypatch):
    model, write = untrained(), files.write
    for weight in model.model.head.parameters():
        weight.detach().fill_(1 if weight.shape == (4,) else 0)
    assert lc.export(model, "model.pt2").is_file()
    fault = _changing("boxes", lambda boxes: boxes + 0.7)
    monkeypatch.setattr(files, "write", lambda *given: (write(*given), monkeypatch.setattr(*fault)))
    assert refusal(model, min_score=1).code == "export-differs"


def test_the_command_prints_both_maps_and_keeps_no_file_if_they_differ(
    written, monkeypatch, capsys
):
    model, data = trained(), stored.make_shapes()
    arguments = ["export", "mid_epoch.ckpt", "--check", str(data), "--min-score", "0.3"]
    assert main([*arguments, "model.onnx"]) == 0
    test = lc.read_dataset(data, "test")
    score = lc.evaluate(model.predict(test), test, test.classes, min_score=0.3).map
    printed = capsys.readouterr()
    assert score > 0.1 and printed.out.count(f"{score:.4f}") == 2
    assert "0.3 " in printed.out and "test split" in printed.err

    monkeypatch.setattr(*FAULTS["one label"])
    monkeypatch.setattr("lit_collate.exporting.checking.ExportCheck.check_file", lambda *_: None)
    assert main([*arguments, "other.onnx"]) == 1
    assert "[export-differs]" in capsys.readouterr().err and not Path("other.onnx").exists()
