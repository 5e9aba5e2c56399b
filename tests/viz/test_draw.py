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


def drawn_on_black(**shapes):
    found = {"boxes": [[10, 30, 90, 90]], "labels": [1], **shapes}
    return np.asarray(lc.draw(Image.new("RGB", (100, 100)), found)).max(2)


def test_hard_and_soft_masks_are_translucent_with_an_outline():
    masks = torch.zeros(1, 100, 100, dtype=torch.uint8)
    masks[0, 40:70, 20:50] = 1
    drawn = drawn_on_black(masks=masks)
    assert extent(drawn != drawn_on_black()).tolist() == [20, 40, 50, 70]
    assert 0 < drawn[55, 35] < drawn[55, 20] == 255
    for same in (masks.bool(), masks.numpy() * 255, masks[:, None] * 0.5 + 0.2):
        assert np.array_equal(drawn_on_black(masks=same), drawn)


def test_only_visible_keypoints_are_drawn():
    drawn = drawn_on_black(keypoints=[[[30, 50, 2], [50, 50, 1], [70, 50, 0], [np.nan, 0, 2]]])
    assert drawn[50, [30, 50, 70]].tolist() == [255, 255, 0]


def test_corners_are_drawn_in_place_of_the_box():
    drawn = drawn_on_black(corners=[[[50, 30], [90, 60], [50, 90], [10, 60]]])
    assert (drawn[75, 30], drawn[89, 10], drawn_on_black()[89, 10]) == (255, 0, 255)


def test_masks_of_another_size_are_not_drawn_in_the_wrong_place():
    with pytest.warns(lc.DataWarning) as caught:
        assert np.array_equal(drawn_on_black(masks=torch.ones(1, 28, 28)), drawn_on_black())
    assert caught[0].message.code == "field-shape"


def test_a_batch_shows_true_masks_as_outlines_under_its_predictions():
    masks = torch.zeros(1, 64, 64, dtype=torch.uint8)
    masks[0, 20:30, 10:20] = 1
    target = {"boxes": [[2, 12, 62, 62]], "labels": [1], "masks": masks}
    batch = lc.detection_collate([(torch.zeros(3, 64, 64), target)])
    assert any(batch.show().getpixel((60, 100)))  # it is enlarged 4 times
    shown = batch.show([{**target, "scores": [0.9], "masks": masks.flip(-1)[:, None] * 0.9}])
    assert [shown.getpixel((x, 100)) for x in (40, 60)] == [(255, 255, 255), (0, 0, 0)]
    assert any(shown.getpixel((196, 100)))
