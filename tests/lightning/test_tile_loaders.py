"""The windows and the scoring batches that a data module makes of large images."""

import json
import logging
from collections import Counter

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torchvision.transforms import v2

import lit_collate as lc
from lit_collate.io.index.subset import IndexSubset
from lit_collate.loading import store, tiles
from tests.support.lightning import Given, Recorder, Stream, trainer
from tests.support.models import PaintFinder
from tests.support.paint import assert_all_paint_is_boxed, extent

HEIGHT, WIDTH = 240, 400


def scene(number):
    """Small red objects, some on the borders, and a large green one."""
    image, rng = torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8), np.random.default_rng(number)
    corners = [(0, 0), (WIDTH - 12, HEIGHT - 12)]
    corners += [(x + int(rng.integers(30)), 20 + int(rng.integers(50))) for x in range(30, 200, 60)]
    boxes = [[x, y, x + 12, y + 12] for x, y in corners] + [[20, 130, 140, 230]]
    labels = [1] * len(corners) + [2]
    masks = torch.zeros(len(boxes), HEIGHT, WIDTH, dtype=torch.uint8)
    for mask, label, (x1, y1, x2, y2) in zip(masks, labels, boxes):
        mask[y1:y2, x1:x2], image[label - 1, y1:y2, x1:x2] = 1, 255
    target = {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}
    return image, {**target, "masks": masks, "image_id": number}


def scenes(count=3):
    return [(image, {k: t[k] for k in t if k != "masks"}) for image, t in map(scene, range(count))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    for split, numbers in {"train": range(4), "val": range(4, 7)}.items():
        (root / split).mkdir()
        images, objects, size = [], [], {"width": WIDTH, "height": HEIGHT}
        for number in numbers:
            image, target = scene(number)
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(root / split / f"{number}.png")
            images.append({"id": number, "file_name": f"{number}.png"} | size)
            for (x1, y1, x2, y2), label in zip(target["boxes"].tolist(), target["labels"].tolist()):
                box = [x1, y1, x2 - x1, y2 - y1]
                objects.append(
                    {"id": len(objects), "image_id": number, "category_id": label, "bbox": box}
                )
        names = [{"id": label, "name": name} for label, name in enumerate("abc", 1)]
        document = {"images": images, "annotations": objects, "categories": names}
        (root / split / "_annotations.coco.json").write_text(json.dumps(document))
    return root


def data_of(folder, **options):
    return lc.FolderDataModule(folder, **{"size": 64, "num_workers": 0, "seed": 0, **options})


def windows(data):
    return [pair for batch in data.train_dataloader() for pair in zip(*batch.to_torchvision())]


def pixels(batches):
    return torch.cat([batch.images for batch in batches])


def side_of(loader):
    return loader.dataset.pipeline.options.tile_side


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache": True},
        {"tile": 96},
        {"tile": 320, "mode": "stretch"},
        {"augment": lc.Augment.strong(), "batch_size": 3},
        {"augment": v2.RandomVerticalFlip()},
    ],
)
def test_the_boxes_of_windows_lie_on_their_paint(folder, options):
    found = windows(data_of(folder, **options))
    assert sum(len(target["boxes"]) for _, target in found) >= 4
    for image, target in found:
        for box, label in zip(target["boxes"].round().int().tolist(), target["labels"]):
            x1, y1, x2, y2 = box
            if min(x2 - x1, y2 - y1) >= 4:
                assert image[label - 1, y1:y2, x1:x2].mean() > 0.15
        if "augment" not in options and (target["labels"] == 1).any():
            small = target["labels"] == 1
            red = image * torch.tensor([1, 0, 0])[:, None, None]
            red[:, :4] = red[:, -4:] = red[..., :4] = red[..., -4:] = 0  # slivers have no box
            inside = small & ((target["boxes"] > 4) & (target["boxes"] < 60)).all(dim=1)
            if inside.sum() == small.sum():
                assert_all_paint_is_boxed(red, target["boxes"][small], target["labels"][small])


@pytest.mark.parametrize("augment", [None, lc.Augment(rotate=30), v2.RandomVerticalFlip()])
def test_masks_keypoints_and_corners_come_along(augment):
    image, target = scene(0)
    corners = target["boxes"][:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    centres = torch.cat([corners.mean(dim=1, keepdim=True), torch.ones(6, 1, 1)], dim=2)
    sample = image, {**target, "corners": corners, "keypoints": centres}
    checked = 0
    for image, target in windows(Given(train=[sample], tile=64, flip_pairs=[], augment=augment)):
        for i, (box, label) in enumerate(zip(target["boxes"], target["labels"])):
            if (box > 1).all() and (box < 63).all() and label == 1:
                mask, (x, y, _) = target["masks"][i].bool(), target["keypoints"][i, 0]
                assert image[0][mask].mean() > 0.85 and image[0, int(y), int(x)] > 0.9
                assert np.abs(extent(mask) - box.numpy()).max() <= 1.5
                assert torch.allclose(target["corners"][i].mean(dim=0), torch.stack([x, y]), atol=1)
                checked += 1
    assert checked > 3


def test_specks_are_tiled_and_that_is_said_once(folder, caplog):
    data = data_of(folder)
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        assert side_of(data.val_dataloader()) == side_of(data.train_dataloader()) == 64
        logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert len({id(one) for one in caplog.records if "tile=" in one.message}) == 1
    boxes = torch.cat([target["boxes"][target["labels"] == 1] for _, target in windows(data)])
    assert (boxes[:, 2:] - boxes[:, :2]).median() == 12
    assert data.show_batch().width > 0
    assert len(windows(data_of(folder, tile=False))) == 4
    assert side_of(data_of(folder, tile=128).train_dataloader()) == 128


def test_an_epoch_covers_the_area_with_background_and_whole_views(folder):
    found = [target for _, target in windows(data_of(folder))]
    assert len(found) == pytest.approx(4 * HEIGHT * WIDTH / 64**2, rel=0.15)
    assert 0.05 < np.mean([not len(target["boxes"]) for target in found]) < 0.4
    large = [box for one in found for box in one["boxes"][one["labels"] == 2]]
    assert any((box[2:] - box[:2]).tolist() == pytest.approx([19.2, 16], abs=0.3) for box in large)


@pytest.mark.parametrize("room", [2**29, 6 * HEIGHT * WIDTH])
def test_each_image_is_decoded_once_whatever_the_workers(folder, monkeypatch, room):
    monkeypatch.setattr(store, "STORE_BYTES", room)
    decoded, decode = [], IndexSubset.decode
    monkeypatch.setattr(IndexSubset, "decode", lambda *a: decoded.append(a[1]) or decode(*a))
    options = {"augment": lc.Augment(mosaic=1), "batch_size": 3}
    alone = pixels(data_of(folder, **options).train_dataloader())
    assert len(decoded) == 4
    for workers in (None, 2):
        loader = data_of(folder, num_workers=workers, persistent_workers=False, **options)
        assert torch.equal(pixels(loader.train_dataloader()), alone)
    assert len(decoded) <= 10


def test_an_own_dataset_is_loaded_once_for_its_windows():
    class Counted(list):
        def __getitem__(self, i):
            loads.append(i)
            return super().__getitem__(i)

    loads = []
    loader = Given(train=Counted(scenes()), tile=64).train_dataloader()
    loads.clear()
    assert len(pixels(loader)) > 60 and sorted(loads) == [0, 1, 2]


def test_a_resume_has_the_same_windows(folder, tmp_path):
    whole, rest = Recorder(), Recorder()
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    options = {"limit_val_batches": 0}
    trainer(callbacks=[saver], enable_checkpointing=True, **options).fit(whole, data_of(folder))
    trainer(**options).fit(rest, data_of(folder), ckpt_path=tmp_path / "step=2.ckpt")
    assert torch.equal(pixels(rest.seen["train"]), pixels(whole.seen["train"][2:]))


def test_balance_and_weights_multiply_the_windows(folder):
    class Weighted(lc.FolderDataModule):
        def sample_weights(self, dataset):
            return [3, 1, 0, 0]

    loader = Weighted(folder, 64, balance=True, num_workers=0).train_dataloader()
    counts = Counter(key for batch in loader for key in batch.ids)
    assert counts == pytest.approx({0: 73, 1: 24}, abs=3)


@pytest.mark.parametrize("cache", [False, True])
def test_scoring_batches_are_bounded_and_cross_in_shared_memory(folder, monkeypatch, cache):
    monkeypatch.setattr(tiles, "SCORING_PIXELS", 2 * HEIGHT * WIDTH)
    data = data_of(folder, cache=cache, num_workers=1, persistent_workers=False)
    batches = list(data.val_dataloader())
    assert [batch.ids for batch in batches] == [[4, 5], [6]]
    image = batches[1].origins[0].tiles.image
    assert image.is_shared() and torch.equal(image, scene(6)[0])


def test_the_record_holds_the_side_and_the_validator_is_quiet(folder):
    model = lc.DetectionModule(PaintFinder())
    options = {"limit_train_batches": 2, "limit_val_batches": 0}
    trainer(callbacks=[lc.BatchValidator()], **options).fit(model, data_of(folder, tile=128))
    assert model.training_record.tile_side == 128 and 2 <= model.training_record.most_objects < 6
    for side in (128, None):
        model.training_record.tile_side, scorer = side, trainer(limit_val_batches=1)
        scorer.validate(model, data_of(folder), verbose=False)
        assert side_of(scorer.val_dataloaders) == side


def test_the_validator_still_finds_boxes_that_are_left_behind():
    def flip(image, target):
        return image.flip(-1) if torch.rand(1) < 0.5 else image, target

    run = trainer(callbacks=[lc.BatchValidator()], limit_train_batches=1, limit_val_batches=0)
    with pytest.raises(lc.BatchError) as error:
        run.fit(Recorder(), Given(flip, train=scenes(), tile=64))
    assert error.value.code == "boxes-left-behind"


def test_a_resize_by_hand_is_not_tiled(folder):
    class ByHand(lc.FolderDataModule):
        def val_transforms(self):
            return v2.CenterCrop(64)

    assert side_of(ByHand(folder, 64).train_dataloader()) is None


def test_specks_of_an_own_dataset_are_refused_at_the_first_step():
    model, options = Recorder(), {"limit_train_batches": 1, "limit_val_batches": 0}
    with pytest.raises(lc.BatchError, match="tile=64") as error:
        trainer(**options).fit(model, Given(train=scenes()))
    assert error.value.code == "objects-too-small" and not model.seen["train"]
    for tile in (False, 64):
        trainer(**options).fit(model, Given(train=scenes(), tile=tile))
    assert len(model.seen["train"]) == 2


def test_a_training_crop_by_hand_is_left_alone_and_a_random_zoom_is_not(folder):
    for augment, side in [(v2.RandomCrop(96), None), (v2.RandomZoomOut(p=1), 64)]:
        assert side_of(data_of(folder, augment=augment).train_dataloader()) == side


def test_specks_of_a_resize_by_hand_are_refused(folder):
    with pytest.raises(lc.BatchError, match="tile=64") as error:
        trainer(limit_val_batches=0).fit(Recorder(), data_of(folder, augment=v2.Resize((60, 100))))
    assert error.value.code == "objects-too-small"


def test_an_own_dataset_is_not_judged_by_an_unusual_first_batch():
    class StartsWithFirst(Given):
        def sample_weights(self, dataset):
            return [1] + [0] * (len(dataset) - 1)

    def fit(*sides):
        image, labels = torch.zeros(3, 100, 1000, dtype=torch.uint8), torch.tensor([1])
        boxes = [torch.tensor([[0.0, 0, 10 * side, side]]) for side in sides]
        data = StartsWithFirst(train=[(image, {"boxes": one, "labels": labels}) for one in boxes])
        data.batch_size = 2
        trainer(limit_train_batches=1, limit_val_batches=0).fit(Recorder(), data)

    fit(5, *[90] * 6)
    with pytest.raises(lc.BatchError) as error:
        fit(90, *[5] * 6)
    assert error.value.code == "objects-too-small"


@pytest.mark.parametrize("tile", [False, 128])
def test_an_own_module_keeps_the_tiles_of_its_training(folder, tmp_path, tile):
    model, options = Recorder(), {"limit_train_batches": 1, "limit_val_batches": 1}
    first, scorer, resumed = (
        trainer(**options),
        trainer(**options),
        trainer(max_epochs=2, **options),
    )
    first.fit(model, data_of(folder, tile=tile))
    first.save_checkpoint(tmp_path / "last.ckpt")
    scorer.validate(model, data_of(folder), verbose=False)
    resumed.fit(Recorder(), data_of(folder), ckpt_path=tmp_path / "last.ckpt")
    assert side_of(scorer.val_dataloaders) == side_of(resumed.train_dataloader) == (tile or None)


def test_what_cannot_be_tiled_is_refused():
    for options in ({"tile": True}, {"tile": 2}, {"tile": 64, "train": Stream(scenes(1))}):
        with pytest.raises(ValueError) as error:
            Given(**options).train_dataloader()
        assert error.value.code == "invalid-argument"
    rows = [(image, {**target, "weights": torch.ones(6)}) for image, target in scenes()]
    with pytest.raises(lc.BatchError) as error:
        windows(Given(train=rows, tile=64))
    assert error.value.code == "fields-misaligned"


@pytest.mark.filterwarnings("ignore::lit_collate.DataWarning")
def test_of_the_real_sets_only_the_drones_is_tiled(real):
    def is_tiled(name, size=320):
        return tiles.auto_side(lc.read_dataset(real / name), (size, size)) is not None

    assert is_tiled("drone") and not is_tiled("voc2007", 128)
    assert not any(map(is_tiled, ("voc2007", "tiny_coco", "bccd", "cctv", "cells_yolo")))
