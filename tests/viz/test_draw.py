import numpy as np
import pytest
import torch
from matplotlib import font_manager
from PIL import Image

import lit_collate as lc
from lit_collate.viz import drawing
from tests.support.files import painted_folder
from tests.support.paint import extent

FOUND = {"boxes": [[100, 200, 900, 700]], "labels": [1]}


def caption(name):
    return np.asarray(lc.draw(Image.new("RGB", (1000, 800)), FOUND, [name]))[:200]


def test_it_draws_on_an_upright_copy_at_its_own_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (800, 1000)).save(tmp_path / "a.jpg", exif=exif)
    for image in (tmp_path / "a.jpg", Image.open(tmp_path / "a.jpg"), np.zeros((800, 1000, 3))):
        drawn = lc.draw(image, {**FOUND, "names": ["cat"]})
        assert drawn.size == (1000, 800)
        assert extent(np.asarray(drawn).any(2)[200:]).tolist() == [100, 0, 900, 500]
        assert np.array_equal(np.asarray(drawn)[:200], caption("cat"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [("кот", "пёс"), ("é", "ü"), ("γάτα", "ψάρι")])
def test_other_alphabets_get_their_own_letters(names):
    assert not np.array_equal(*map(caption, names))


def test_a_name_with_no_font_is_a_number_with_a_legend(monkeypatch):
    monkeypatch.setattr(font_manager.fontManager, "ttflist", font_manager.fontManager.ttflist[:1])
    drawing._font_with.cache_clear()
    with pytest.warns(lc.DataWarning, match="missing-font.*1 = 猫"):
        assert np.array_equal(caption("猫"), caption("1"))
    drawing._font_with.cache_clear()


@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
def test_a_batch_is_shown_with_the_collates_names():
    samples, names = [(torch.zeros(3, 64, 64), [[4, 20, 60, 60]], [1])], ["cat", "dog"]
    unnamed, named = lc.detection_collate(samples), lc.DetectionCollate(classes=names)(samples)
    expected = unnamed.show(classes=["__background__", *names])
    assert named.show() == named.show(classes=names) == expected != unnamed.show()
    assert unnamed.show(classes=names) == named.show(classes=names[::-1]) == expected


def test_a_detections_own_name_is_drawn():
    image, dog = Image.new("RGB", (1000, 800)), {**FOUND, "names": ["dog"]}
    assert lc.draw(image, dog, ["cat"]) == lc.draw(image, FOUND, ["dog"])
    assert lc.draw(image, dog, rename={"dog": "cat"}) == lc.draw(image, FOUND, ["cat"])
    assert lc.draw(image, dog, rename={"dog": None}) == image


def test_a_batch_is_shown_with_its_datasets_names(tmp_path):
    dataset = lc.read_dataset(painted_folder(tmp_path))
    batch = lc.detection_collate([dataset[0], dataset[1]])
    assert batch.show() == batch.show(classes=dataset.classes) and batch.classes
