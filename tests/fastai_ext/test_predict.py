"""``learn.predict``, and the scores under transforms of the user's own."""

import pytest
import torch
from fastai.vision import all as fa
from PIL import Image, ImageChops, ImageOps

import lit_collate as lc
from fastai_ext import BatchValidator, DetectionDataLoaders, SquareResize, detection_learner
from lit_collate.structures.carrier import path_of
from tests.support.fastai import loaders, painted_items
from tests.support.models import PaintFinder

BOX = [4, 10, 24, 40]


def items_with(box):
    image = torch.zeros(60, 120, 3, dtype=torch.uint8).numpy()
    image[box[1] : box[3], box[0] : box[2], 0] = 255
    return [{"image": image, "boxes": [box], "names": ["red"]}] * 2


class Crop(fa.ItemTransform):
    pixel_boxes = True

    def encodes(self, item):
        image, boxes, labels = item
        return fa.PILImage(image.crop((30, 5, 90, 55))), boxes - torch.tensor([30, 5] * 2), labels


class Swap(fa.Transform):
    def encodes(self, image: fa.PILImage):
        red, green, blue = image.split()
        return Image.merge("RGB", (green, red, blue))


class SwapBatch(fa.Transform):
    def encodes(self, images: fa.TensorImage):
        return images[:, [1, 0, 2]]


class SwapAndShrink(Swap):
    def encodes(self, image: fa.PILImage):
        return Swap()(image).resize((60, 60))


class CropAndDim(Crop):
    def encodes(self, item):
        image, *rest = Crop()(item)
        return fa.PILImage(image.point(lambda value: value * 0.9)), *rest


class CropImageOnly(fa.Transform):
    def encodes(self, image: fa.PILImage):
        return image.crop((30, 5, 90, 55))


class Shift(Crop):
    def encodes(self, item):
        image, boxes, labels = item
        return fa.PILImage(ImageChops.offset(image, 9, 4)), boxes + torch.tensor([9, 4] * 2), labels


class Mirror(fa.ItemTransform):
    def encodes(self, item):
        image, boxes, labels = item
        mirrored = boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1] * 2)
        return fa.PILImage(ImageOps.mirror(image)), mirrored, labels


@pytest.mark.parametrize(
    ("item_tfms", "batch_tfms", "name"),
    [
        (fa.Resize(128), None, "red"),
        (Crop(), None, "red"),
        (SwapAndShrink(), None, "green"),
        (Mirror(), None, "red"),
        ([Crop(), SquareResize(128)], None, "red"),
        ([Swap(), fa.Resize(128)], None, "green"),
        (fa.Resize(128, "squish"), SwapBatch(), "green"),
    ],
)
def test_it_sees_the_whole_image_with_the_colours_of_validation(item_tfms, batch_tfms, name):
    items = items_with(BOX)
    learn = detection_learner(loaders(items, item_tfms, batch_tfms, bs=2), PaintFinder())
    for found in (learn.predict(items[0]), *learn.predict([items[0]["image"]] * 2)):
        assert found["names"] == [name]
        assert found["boxes"][0].tolist() == pytest.approx(BOX, abs=1)


def test_a_transform_that_crops_and_recolours_is_refused():
    items = items_with(BOX)
    learn = detection_learner(loaders(items, CropAndDim(), bs=2), PaintFinder())
    learn.save("weights")
    with pytest.raises(NotImplementedError, match="unsupported-tool.*CropAndDim"):
        learn.predict(items[0])


def test_scores_under_a_flip_in_validation_are_refused():
    learn = detection_learner(loaders(items_with(BOX), Mirror(), bs=2), PaintFinder())
    with pytest.raises(NotImplementedError, match="unsupported-tool.*Mirror.*split_idx"):
        learn.validate()


@pytest.mark.parametrize("kind", [Crop, CropAndDim, CropImageOnly, Shift])
def test_scores_are_true_under_an_own_transform(kind):
    box = [40, 10, 60, 40]
    learn = detection_learner(loaders(items_with(box), kind(), bs=2), PaintFinder())
    found, targets = learn.get_preds()
    assert found[0]["boxes"][0].tolist() == pytest.approx(box, abs=0.5)
    assert lc.evaluate(found, targets, ["blue", "red"]).per_class["red"] == 1


def test_it_gives_what_lightning_gives(shapes):
    dls = DetectionDataLoaders.from_path(shapes, 64, device="cpu")
    model, val = lc.build_detector("fcos_tiny", 4, 64), lc.read_dataset(shapes, "val")
    model.score_thresh = 0
    learn = detection_learner(dls, model, cbs=BatchValidator())
    theirs = lc.DetectionModule(model).predict(val, 0, size=64)
    for one, other in zip(learn.predict(val, min_score=0), theirs, strict=True):
        assert one["path"] == other["path"]
        assert one["names"] == list(dls.vocab[one["labels"].tolist()])
        for key in ("boxes", "labels", "scores"):
            torch.testing.assert_close(one[key], other[key])

    image, found = learn.predict(val.path(0), with_input=True, min_score=0)
    rows = found["labels"] == 1
    assert {key: v[rows] for key, v in found.items()}["names"] == ["ellipse"] * int(rows.sum())
    assert image.shape == (3, 64, 64) and path_of(found) == val.path(0)
    with pytest.raises(ValueError, match="unpack"):
        _, _, _ = found


def test_the_cap_follows_the_data_into_an_export():
    boxes = [[x, y, x + 4, y + 4] for x in range(0, 60, 5) for y in range(0, 60, 5)]
    samples = [(torch.rand(3, 64, 64), boxes, [1, 2, 3] * 48)] * 2
    dls = DetectionDataLoaders.from_dsets(samples, samples, size=64, bs=2, num_workers=0)
    model = lc.build_detector("fcos_tiny", 4, 64)
    model.score_thresh, model.nms_thresh = 0, 1
    learn = detection_learner(dls, model)
    learn.fit(1, 0)
    learn.export()
    assert len(fa.load_learner("export.pkl").predict(samples[0][0], min_score=0)["boxes"]) >= 144


def test_mean_applies_once_in_predict_and_is_undone_for_drawing():
    items, model = painted_items(2, size=(64, 64), count=1), PaintFinder()
    learn = detection_learner(loaders(items, SquareResize(64), mean=0.5, std=0.25, bs=2), model)
    learn.predict(items[0])
    torch.testing.assert_close(model.seen[0][0], fa.Tensor(learn.dls.valid.one_batch()[0][0]))
    drawn = []
    for dls in (learn.dls, loaders(items, SquareResize(64), bs=2)):
        detection_learner(dls, model).show_results(shuffle=False, min_score=1)
        drawn.append(torch.tensor(fa.plt.gcf().axes[0].images[0].get_array()).float())
    torch.testing.assert_close(*drawn, atol=1, rtol=0)


def test_mean_is_undone_for_a_detector_that_normalises():
    items, model = painted_items(2, size=(64, 64), count=1), lc.build_detector("fcos_tiny", 4, 64)
    model.score_thresh, results = 0, []
    for options in ({}, {"mean": 0.5, "std": 0.25}):
        learn = detection_learner(loaders(items, bs=2, **options), model, cbs=BatchValidator())
        results.append((learn.validate()[0], learn.predict(items[0], min_score=0)["scores"][0]))
    torch.testing.assert_close(*results)
