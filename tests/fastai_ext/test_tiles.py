"""Large images with small objects: windows in training, and tiles in scoring and predicting."""

import numpy as np
import pytest
import torch
from fastai.vision import all as fa
from PIL import Image, ImageOps
from scipy import ndimage
from torchvision.transforms import v2

import lit_collate as lc
from fastai_ext import (
    BatchValidator,
    DetectionDataLoaders,
    DetectionInterpretation,
    SquareResize,
    detection_learner,
)
from fastai_ext.batches import to_targets
from tests.support.fastai import loaders
from tests.support.models import PaintFinder
from tests.support.tiles import TILE, PatchFinder, layout

CORNERS = [(0, 0), (288, 0), (0, 188), (288, 188), (140, 0), (58, 58), (90, 40), (150, 105)]
BOXES = [[x, y, x + 12, y + 12] for x, y in CORNERS]
"""In the image's corners, on its border, and across the borders and corners of tiles."""


class BlobFinder(PaintFinder):
    """Finds each red rectangle that is more than a speck."""

    def detect(self, batch):
        images = batch.images * 0.25 + 0.5 if batch.normalisation else batch.images
        found = []
        for red, green, _ in images:
            blobs = ndimage.find_objects(ndimage.label(red - green > 0.5)[0])
            boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in blobs]).view(-1, 4)
            boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).amax(dim=1) > 5].float()
            ones = torch.ones(len(boxes))
            found.append({"boxes": boxes, "labels": ones.long(), "scores": ones * 0.9})
        return found


class Invert(fa.Transform):
    def encodes(self, image: fa.PILImage):
        return ImageOps.invert(image)


class InvertBatch(fa.Transform):
    order = 20  # once the pixels are floats

    def encodes(self, images: fa.TensorImage):
        return 1 - images


def painted_image(shade=0):
    image = np.full((200, 300, 3), shade, np.uint8)
    for x1, y1, x2, y2 in BOXES:
        image[y1:y2, x1:x2] = 255, 0, 0
    return image


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    rows = ["filename,xmin,ymin,xmax,ymax,class,split"]
    for i, split in enumerate(["train", "train", "val", "val"]):
        Image.fromarray(painted_image(10 * i)).save(root / f"{i}.png")
        rows += [f"{i}.png,{','.join(map(str, box))},red,{split}" for box in BOXES]
    (root / "boxes.csv").write_text("\n".join(rows))
    return root


def from_folder(folder, **options):
    options = {"size": 64, "bs": 8, "num_workers": 0, "device": "cpu", **options}
    return DetectionDataLoaders.from_path(folder, **options)


def from_block(folder, **options):
    items = [{"image": painted_image(), "boxes": BOXES, "names": ["red"] * len(BOXES)}] * 2
    return loaders(items, SquareResize(64), bs=2, **options)


def from_dataset(folder, **options):
    target = {"boxes": BOXES, "labels": ["red"] * len(BOXES)}
    train, valid = ([(painted_image(shade), target)] * 2 for shade in (0, 10))
    return DetectionDataLoaders.from_dsets(train, valid, size=64, bs=2, num_workers=0, **options)


def learner(dls, **options):
    learn = detection_learner(dls, BlobFinder(), **options)
    learn.logger = fa.noop
    return learn.remove_cb(fa.ProgressCallback)


def is_every_box(found):
    return np.array_equal(sorted(found["boxes"].round().tolist()), sorted(BOXES))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (from_folder, {}),
        (from_folder, {"mean": 0.5, "std": 0.25}),
        (from_folder, {"item_tfms": Invert(), "batch_tfms": InvertBatch(), "num_workers": 2}),
        (from_folder, {"tile": 64, "item_tfms": fa.Resize(64, method="squish")}),
        (from_block, {"tile": 64}),
        (from_dataset, {"tile": 64}),
    ],
)
def test_paint_is_found_once_through_tiles(folder, tmp_path, make, options):
    learn = learner(make(folder, **options), cbs=BatchValidator())
    learn.fit(1)
    assert len(learn.dls.train) > 2
    assert learn.validate()[1] == pytest.approx(1)
    assert all(map(is_every_box, learn.get_preds()[0]))
    learn.export(tmp_path / "learner.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        loaded = fa.load_learner(tmp_path / "learner.pkl")
    assert is_every_box(loaded.predict(painted_image()))
    assert not len(loaded.predict(painted_image(), tile=False)["boxes"])


def test_every_tool_runs_the_tiles(folder):
    learn = learner(from_folder(folder))
    assert is_every_box(learn.get_preds(dl=learn.dls.test_dl([folder / "2.png"]))[0][0])
    assert learn.validate(ds_idx=0)[1] == pytest.approx(1)
    assert len(learn.get_preds(ds_idx=0, reorder=False)[0]) == 2
    assert DetectionInterpretation.from_learner(learn).map == pytest.approx(1)
    learn.dls.show_batch(max_n=1)
    learn.show_results(max_n=1)
    fa.plt.close("all")


def test_masks_are_scored_and_shown_through_tiles():
    train, valid = ([layout(seed, (100, 150), shapes=True, count=10)] for seed in (0, 1))
    dls = DetectionDataLoaders.from_dsets(train, valid, size=TILE, tile=TILE, bs=2, num_workers=0)
    learn = detection_learner(dls, PatchFinder(shapes=True), sigmas=[0.1])
    assert list(learn.validate()[1:3]) == pytest.approx([1, 1])
    learn.show_results()
    fa.plt.close("all")


def test_a_callback_that_changes_only_the_whole_views_is_refused(folder):
    class Dim(fa.Callback):
        def before_batch(self):
            self.learn.xb = (self.x * 0.5,)

    with pytest.raises(lc.BatchError, match="cannot-run-tiles"):
        learner(from_folder(folder), cbs=Dim()).validate()


@pytest.mark.parametrize("options", [{}, {"item_tfms": fa.FlipItem(p=1)}])
def test_windows_lie_on_paint_whatever_the_workers(folder, options):
    epochs = []
    for workers in (0, 2):
        with fa.no_random(0):
            train = from_folder(folder, num_workers=workers, **options).train
            epochs.append(list(train))
    assert len(epochs[0]) > 2
    for (images, boxes, labels), other in zip(*epochs, strict=True):
        assert images.tolist() == other[0].tolist()
        for image, target in zip(images, to_targets(boxes, labels, (64, 64))):
            for x1, y1, x2, y2 in target["boxes"].round().int().tolist():
                assert (image[0] - image[1])[y1:y2, x1:x2].mean() > 0.5


def test_loaders_follow_the_weights_until_a_new_fit(folder, tmp_path):
    learner(from_folder(folder, tile=80), path=tmp_path).save("tiled")
    learn = learner(from_folder(folder), path=tmp_path)
    chosen = learn.training_record.tile_side
    assert learn.load("tiled").training_record.tile_side == 80 != chosen

    torch.save(learn.model.state_dict(), tmp_path / "models" / "old.pth")
    assert learn.load("old", with_opt=False).validate()[1] == 0
    assert is_every_box(learn.predict(painted_image(), tile=64))
    learn.fit(1)
    assert learn.training_record.tile_side == chosen

    asked = learner(from_folder(folder, tile=64), path=tmp_path).load("old", with_opt=False)
    assert asked.validate()[1] == pytest.approx(1)


@pytest.mark.parametrize("make", [from_block, from_dataset])
def test_specks_in_images_of_unknown_size_are_refused(folder, make):
    with pytest.raises(lc.BatchError, match="tile=64"):
        learner(make(folder)).fit(1)
    learner(make(folder, tile=False)).fit(1)


def test_a_side_needs_a_size():
    with pytest.raises(ValueError, match="tile=64"):
        loaders([{"image": painted_image(), "boxes": [], "names": []}], tile=64)


@pytest.mark.parametrize(("name", "is_tiled"), [("drone", True), ("voc2007", False)])
def test_only_real_sets_with_small_objects_are_tiled(real, name, is_tiled):
    dls = DetectionDataLoaders.from_path(real / name)
    assert (dls.train.tile_side is not None) == is_tiled
    assert dls.valid.tile_side == dls.train.tile_side


class OneLayer(torch.nn.Module):
    """Is called like a torchvision detector, and has no layers inside it."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((), 3.0))

    def forward(self, images, targets=None):
        if self.training:
            return {"loss": self.weight}
        return [PatchFinder()._in_image(image.numpy()) for image in images]


def test_a_module_without_layers_gives_a_validation_loss(folder):
    dls = DetectionDataLoaders.from_path(folder, size=TILE, tile=TILE, bs=2, num_workers=0)
    learn = detection_learner(dls, OneLayer())
    assert list(learn.validate()) == pytest.approx([3, 1])
    assert not learn.model.training


def test_a_crop_by_hand_in_augment_is_left_alone(folder):
    assert from_folder(folder, augment=v2.RandomCrop(96)).train.tile_side is None
    assert from_folder(folder, augment=v2.RandomVerticalFlip()).train.tile_side == 64


def test_a_tiled_split_has_one_cache(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_COLLATE_CACHE", str(tmp_path))
    dls = from_folder(folder, cache=True, balance=True)
    assert all(len(loader.one_batch()[0]) for loader in dls.loaders)
    assert len(list(tmp_path.rglob("*.images"))) == len(dls.loaders)
