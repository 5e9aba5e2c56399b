"""An option or a hook that is set after the loaders are made takes effect, or is refused."""

import pytest
from fastai.vision import all as fa
from torchvision.transforms import v2

from fastai_ext import Augment, DetectionDataLoaders, DetectionDL, SquareResize
from lit_collate import BatchError
from lit_collate.structures.carrier import find_records
from tests.support.fastai import loaders, painted_items

IN_ORDER = {"shuffle": False, "num_workers": 0, "device": "cpu"}


@pytest.fixture(params=["block", "path"])
def dls(request, shapes):
    if request.param == "block":
        return loaders(painted_items(4, size=(64, 64)), SquareResize(32), **IN_ORDER)
    return DetectionDataLoaders.from_path(shapes, 32, 4, mode="stretch", **IN_ORDER)


def boxes_of(loader):
    _, boxes, labels = loader.one_batch()
    return fa.TensorBase(boxes)[fa.TensorBase(labels) > 0]


@pytest.mark.parametrize("flip", [Augment(flip=1), v2.RandomHorizontalFlip(p=1)])
def test_augment_takes_effect(dls, flip):
    before = boxes_of(dls.train)
    dls.train.augment = flip
    assert dls.train.augment is flip
    assert boxes_of(dls.train)[:, 0].tolist() == pytest.approx((-before[:, 2]).tolist(), abs=1e-4)
    dls.train.augment = None
    assert boxes_of(dls.train).tolist() == before.tolist()
    with pytest.raises(ValueError, match="option-unused.*dls.train"):
        dls.valid.augment = flip


def test_the_box_options_take_effect(dls):
    dls.train.max_boxes = 17
    assert dls.train.one_batch()[1].shape[1] == 17
    dls.train.min_box_size = 33
    assert len(boxes_of(dls.train)) == 0


def test_a_blocks_box_format_and_on_bad_box_take_effect():
    items = painted_items(4, count=1, size=(64, 64))
    items[2]["boxes"] = [[30, 30, 5, 5]]
    loader = loaders(items).valid
    with pytest.raises(BatchError, match="box-inverted"):
        loader.one_batch()
    loader.on_bad_box = "drop"
    assert len(boxes_of(loader)) == 3
    loader.box_format = "xywh"
    assert len(boxes_of(loader)) == 4


@pytest.mark.parametrize("name", ["classes", "mean", "std", "balance", "sample_weights"])
def test_an_option_that_shapes_the_loaders_is_refused(name):
    with pytest.raises(ValueError, match=f"invalid-argument.*{name}="):
        setattr(loaders(painted_items(4), SquareResize(32)).train, name, 1)


def test_what_the_datasets_have_already_used_is_refused(shapes):
    dls = DetectionDataLoaders.from_path(shapes, 32, 4, **IN_ORDER)
    for name, value in {"box_format": "xywh", "keys": {}, "exif": "ignore", "classes": []}.items():
        with pytest.raises(ValueError, match=f"invalid-argument.*{name}="):
            setattr(dls.train, name, value)
        with pytest.raises(ValueError, match=f"invalid-argument.*{name}="):
            dls.train.new(**{name: value})
    with pytest.raises(ValueError, match="invalid-argument.*dls.train"):
        dls.augment = Augment()


def test_a_new_loader_takes_other_weights(shapes):
    train = DetectionDataLoaders.from_path(shapes, 32, 7, num_workers=0).train
    weighted = train.new(sample_weights=[1] + [0] * 13)
    assert {key for batch in weighted for key in find_records(*batch).ids} == {"train_0000"}


def test_the_hooks_of_a_subclass_run(shapes):
    class Counts(DetectionDL):
        items_made = 0

        def create_item(self, s):
            self.items_made += s is not None
            return super().create_item(s)

    loader = DetectionDataLoaders.from_path(shapes, 32, 4, dl_type=Counts, **IN_ORDER).valid
    list(loader)
    assert loader.items_made == 5
