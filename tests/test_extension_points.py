"""One new unit in a table is all that a new form, format or model family needs."""

from collections import namedtuple

import torch

from lit_collate import DetectionModule, SquareResize, check_batch, detection_collate, read_dataset
from lit_collate.inputs import batch_forms, sample_forms
from lit_collate.inputs.batch_forms import BatchForm
from lit_collate.inputs.batch_view import view_images
from lit_collate.inputs.sample_forms import SampleForm, SampleParts
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.detect import FORMATS
from lit_collate.io.index.builder import ImageRecord
from lit_collate.models import adapters
from lit_collate.models.adapters.base import ModelFamily
from tests.support.files import put, put_image
from tests.support.lightning import Given, painted_samples, trainer

Frame = namedtuple("Frame", "rectangle pixels")


def test_a_sample_form(monkeypatch):
    form = SampleForm(
        matches=lambda raw: isinstance(raw, Frame),
        split=lambda raw: SampleParts(raw.pixels, {"boxes": [raw.rectangle], "labels": [1]}),
    )
    monkeypatch.setattr(sample_forms, "SAMPLE_FORMS", [form, *sample_forms.SAMPLE_FORMS])
    frame = Frame([2, 2, 8, 8], torch.zeros(3, 10, 10))
    assert detection_collate([frame, SquareResize(5)(frame)]).boxes.tolist() == [
        [[2, 2, 8, 8]],
        [[1, 1, 4, 4]],
    ]


def test_a_batch_form(monkeypatch):
    def inspect(batch):
        view = view_images(batch.pixels)
        for sample, box in zip(view.samples, batch.rectangle):
            sample.boxes, sample.labels = box[None], torch.tensor([1])
        return view

    form = BatchForm(lambda batch: isinstance(batch, Frame), inspect)
    monkeypatch.setattr(batch_forms, "BATCH_FORMS", [form, *batch_forms.BATCH_FORMS])
    batch = Frame(torch.tensor([[8.0, 8, 2, 2]]), torch.zeros(1, 3, 10, 10))
    assert [problem.code for problem in check_batch(batch)] == ["box-inverted"]


def test_a_file_format(monkeypatch, tmp_path):
    def read(builder, files):
        for file in files:
            image_name, name, *corners = (tmp_path / file).read_text().split()
            image = builder.add_image(ImageRecord(image_name, file))
            builder.locate(image, image_name)
            builder.add_box(image, name, [float(value) for value in corners])

    unit = FileFormat("box", ("box",), lambda file_index: file_index.with_suffix("box"), read)
    monkeypatch.setitem(FORMATS, "box", unit)
    put_image(tmp_path / "a.jpg")
    put(tmp_path / "a.box", "a.jpg cat 1 2 9 8")
    for dataset in (read_dataset(tmp_path), read_dataset(tmp_path / "a.box", format="box")):
        assert dataset.classes[1:] == ["cat"]
        assert dataset.target(0)["boxes"].tolist() == [[1, 2, 9, 8]]


def test_a_model_family(monkeypatch):
    class Adapter:
        num_classes = 4

        def __init__(self, model, options):
            self.model = model

        def detect(self, batch):
            raise AssertionError("there is no validation set")

        def losses(self, batch):
            return {"bias": self.model.bias.square().sum()}

        def parameter_groups(self):
            return [list(self.model.parameters())]

    family = ModelFamily(lambda model: isinstance(model, torch.nn.Linear), Adapter)
    monkeypatch.setattr(adapters, "MODEL_FAMILIES", [*adapters.MODEL_FAMILIES, family])
    run = trainer()
    run.fit(DetectionModule(torch.nn.Linear(1, 1)), Given(train=painted_samples(4)))
    assert run.callback_metrics["train_bias"] == run.callback_metrics["train_loss"] > 0
