"""Learners that release 0.1.0 exported."""

import pytest
import torch
from fastai.vision.all import TensorImage, Transform, load_learner
from PIL import Image

import fastai_ext
from lit_collate import BatchError
from tests.release import stored

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


@pytest.fixture(params=["from_path", "data_block"])
def name(request):
    return request.param


def load(name):
    return load_learner(stored.unpack(f"{name}.pkl"))


def assert_predicts_as_before(learn, name):
    expected = stored.read_json(f"{name}.json")
    stored.assert_same_detections(learn.predict(stored.IMAGE), expected["image"])
    stored.assert_same_detections(learn.predict(stored.narrow_image()), expected["narrow"])


def test_predict_gives_the_same_boxes(name):
    learn = load(name)
    assert list(learn.dls.vocab) == ["#na#", *stored.CLASSES]
    assert_predicts_as_before(learn, name)


def test_predict_takes_an_open_image(name):
    with Image.open(stored.IMAGE) as image:
        found = load(name).predict(image.convert("RGB"))
    stored.assert_same_detections(found, stored.read_json(f"{name}.json")["image"])


def test_get_preds_gives_one_dict_per_image_in_order(name):
    learn, expected = load(name), stored.read_json(f"{name}.json")
    files = [stored.narrow_image(), stored.IMAGE, stored.IMAGE]
    predictions, targets = learn.get_preds(dl=learn.dls.test_dl(files, bs=2))
    assert targets is None
    for found, key in zip(predictions, ("narrow", "image", "image"), strict=True):
        stored.assert_same_detections(found, expected[key])


def test_labelled_items_give_their_targets_and_a_score():
    learn = load("data_block")
    item = {"image": stored.IMAGE, **stored.read_json("image.json")}
    background = {"image": stored.narrow_image(), "boxes": [], "names": []}
    predictions, targets = learn.get_preds(
        dl=learn.dls.test_dl([item, background], with_labels=True)
    )
    for found, key in zip(predictions, ("image", "narrow"), strict=True):
        stored.assert_same_detections(found, stored.read_json("data_block.json")[key])
    torch.testing.assert_close(targets[0]["boxes"], torch.tensor(item["boxes"]), atol=0.01, rtol=0)
    assert [learn.dls.vocab[label] for label in targets[0]["labels"]] == item["names"]
    assert targets[1]["boxes"].shape == (0, 4)

    loss, mean_ap = learn.validate(dl=learn.dls.test_dl([item], with_labels=True))
    assert loss > 0
    assert 0.5 < mean_ap <= 1


def test_the_stored_validator_still_checks(name):
    learn = load(name)
    assert sum(isinstance(cb, fastai_ext.BatchValidator) for cb in learn.cbs) == 1
    dl = learn.dls.test_dl([stored.IMAGE])
    dl.after_batch.add(Transform(spoil, order=99))
    with pytest.raises(BatchError, match="BatchValidator"):
        learn.get_preds(dl=dl)


def spoil(images: TensorImage):
    return images * torch.nan


def test_it_can_be_exported_and_loaded_again(name):
    learn = load(name)
    learn.predict(stored.IMAGE)
    learn.export("again.pkl")
    assert_predicts_as_before(load_learner("again.pkl"), name)
