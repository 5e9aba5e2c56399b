"""Learners that earlier releases exported."""

import pytest
import torch
from fastai.vision.all import TensorImage, Transform, load_learner
from PIL import Image

import fastai_ext
from lit_collate import BatchError
from tests.release import stored

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")

LEARNERS = [
    *((release, name) for release in stored.RELEASES for name in ("from_path", "data_block")),
    ("480aec8", "own_model"),
]
each_learner = pytest.mark.parametrize(("release", "name"), LEARNERS)


def load(release, name):
    """The learner, and the detections that it gave before it was exported."""
    learn = load_learner(stored.unpack(f"{name}.pkl", release))
    return learn, stored.read_json(f"{name}.json", release)


@each_learner
def test_predict_gives_the_same_boxes(release, name):
    learn, expected = load(release, name)
    assert list(learn.dls.vocab) == ["#na#", *stored.CLASSES]
    assert learn.training_record.classes.classes == list(stored.CLASSES)
    stored.assert_same_detections(learn.predict(stored.IMAGE, min_score=0), expected["image"])
    with Image.open(stored.narrow_image()) as image:
        stored.assert_same_detections(
            learn.predict(image.convert("RGB"), min_score=0), expected["narrow"]
        )


@each_learner
def test_get_preds_gives_one_dict_per_image_in_order(release, name):
    learn, expected = load(release, name)
    files = [stored.narrow_image(), stored.IMAGE, stored.IMAGE]
    predictions, targets = learn.get_preds(dl=learn.dls.test_dl(files, bs=2))
    assert targets is None
    for found, key in zip(predictions, ("narrow", "image", "image"), strict=True):
        stored.assert_same_detections(found, expected[key])


@pytest.mark.parametrize(("release", "metrics"), [("668c82e", 1), ("480aec8", 2)])
def test_labelled_items_give_their_targets_and_a_score(release, metrics):
    learn, expected = load(release, "data_block")
    item = stored.labelled_image()
    background = {"image": stored.narrow_image(), "boxes": [], "names": []}
    predictions, targets = learn.get_preds(
        dl=learn.dls.test_dl([item, background], with_labels=True)
    )
    for found, key in zip(predictions, ("image", "narrow"), strict=True):
        stored.assert_same_detections(found, expected[key])
    torch.testing.assert_close(targets[0]["boxes"], torch.tensor(item["boxes"]), atol=0.01, rtol=0)
    assert [learn.dls.vocab[label] for label in targets[0]["labels"]] == item["names"]
    assert targets[1]["boxes"].shape == (0, 4)

    loss, *scores = learn.validate(dl=learn.dls.test_dl([item], with_labels=True))
    assert loss > 0
    assert len(scores) == metrics
    assert 0.5 < scores[0] <= 1


def test_the_options_of_the_loaders_are_kept():
    learn, _ = load("480aec8", "data_block")
    _, boxes, _ = learn.dls.test_dl([stored.labelled_image()], with_labels=True).one_batch()
    assert boxes.shape == (1, 30, 4)  # max_boxes


@each_learner
def test_the_stored_validator_still_checks(release, name):
    learn, _ = load(release, name)
    assert sum(isinstance(cb, fastai_ext.BatchValidator) for cb in learn.cbs) == 1
    dl = learn.dls.test_dl([stored.IMAGE])
    dl.after_batch.add(Transform(spoil, order=99))
    with pytest.raises(BatchError) as raised:
        learn.get_preds(dl=dl)
    assert raised.value.code == "image-not-finite"


def spoil(images: TensorImage):
    return images * torch.nan


@each_learner
def test_it_can_be_exported_and_loaded_again(release, name):
    learn, expected = load(release, name)
    learn.predict(stored.IMAGE)
    learn.export("again.pkl")
    found = load_learner("again.pkl").predict(stored.IMAGE, min_score=0)
    stored.assert_same_detections(found, expected["image"])
