"""fastai's other tools: each works with a detector, or names what to use."""

import pytest
from fastai.callback.tensorboard import TensorBoardCallback
from fastai.vision.all import CutMix, FlipItem, Interpretation, MixUp, SaveModelCallback
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastai_ext import (
    DetectionInterpretation,
    MeanAP,
    SquareResize,
    detection_learner,
)
from tests.support.fastai import loaders, painted_items
from tests.support.models import PaintFinder


def learner(items=None, **options):
    dls = loaders(items or painted_items(7), [FlipItem(p=1), SquareResize(128)])
    return detection_learner(dls, PaintFinder(), **options)


def test_the_training_set_is_scored_whole_and_unflipped():
    learn = learner()
    assert list(learn.validate(ds_idx=0)) == [pytest.approx(learn.validate()[0]), 1]


def test_train_metrics_are_left_blank():
    learn = learner()
    learn.recorder.train_metrics = True
    learn.fit(1)
    values = dict(zip(learn.recorder.metric_names[1:], learn.final_record))
    assert values["train_mAP"] is None and values["valid_mAP"] == 1


def test_mean_ap_is_an_ordinary_metric():
    learn = learner(metrics=[MeanAP("area"), MeanAP("coco", name="coco")])
    learn.fit(1, cbs=SaveModelCallback("coco"))
    assert learn.recorder.metric_names[3:5] == ["mAP", "coco"]
    assert 0.5 < learn.final_record[3] <= learn.final_record[2] == 1


def test_the_interpretation_finds_the_mislabelled_image():
    items = painted_items(7, count=2)
    items[4]["names"][0] = "blue"
    interp = DetectionInterpretation.from_learner(learner(items), ds_idx=0)
    assert interp.worst(1)[0].position == 4 and interp.per_class["green"] == 1
    assert interp.confusion[interp.classes.index("blue"), interp.classes.index("red")] == 1
    assert interp.plot_top_losses(2).size == (804, 418) and "<table" in interp._repr_html_()


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda learn: learn.tta(), "get_preds"),
        (lambda learn: learn.fit(1, cbs=MixUp()), r"Augment\(mixup"),
        (lambda learn: learn.fit(1, cbs=CutMix), r"Augment\(mosaic"),
        (Interpretation.from_learner, "DetectionInterpretation"),
    ],
)
def test_tools_for_classifiers_name_what_to_use(use, advice):
    with pytest.raises((TypeError, NotImplementedError), match=advice) as raised:
        use(learner())
    assert raised.value.code == "unsupported-tool"


def test_tensorboard_logs_the_numbers(tmp_path):
    learner().fit(1, cbs=TensorBoardCallback(tmp_path))
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("mAP")[0].value == 1


def test_a_datablock_predicts_upright_in_every_form(tmp_path):
    items, exif = painted_items(4, count=1, size=(60, 90)), Image.Exif()
    exif[0x0112] = 6
    rotated = Image.fromarray(items[0]["image"]).transpose(Image.Transpose.ROTATE_90)
    rotated.save(path := tmp_path / "a.png", exif=exif)
    learn = detection_learner(loaders(items, SquareResize(90)), PaintFinder())
    for form in (path, path.read_bytes(), Image.open(path)):
        assert learn.predict(form)["boxes"][0].tolist() == pytest.approx(
            items[0]["boxes"][0], abs=1
        )
