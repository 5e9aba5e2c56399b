"""``rect=True``: the canvases, the plans, and a model that remembers them."""

from collections import Counter

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import lit_collate as lc
from lit_collate.loading.plans import PlanSampler
from lit_collate.loading.ranks import Shard
from lit_collate.structures.canvases import rect_canvas, rect_canvases
from lit_collate.structures.geometry import resize_geometry
from tests.support.lightning import Given, Recorder, Stream, trainer
from tests.support.models import PaintFinder
from tests.support.paint import assert_all_paint_is_boxed, assert_on_paint, painted

CANVAS_OF = {(60, 80): (96, 128), (80, 60): (128, 96), (70, 70): (128, 128)}
SIZES = [list(CANVAS_OF)[kind] for kind in (0, 1, 0, 0, 2, 1, 0, 0, 1, 0, 0, 1, 0, 0)]
CANVASES = [CANVAS_OF[size] for size in SIZES]


def samples():
    drawn = (painted(np.random.default_rng(i), size, 2) for i, size in enumerate(SIZES))
    return [(image, {**target, "image_id": i}) for i, (image, target) in enumerate(drawn)]


def data(**options):
    splits = dict.fromkeys(("train", "val", "predict"), samples())
    return Given(**{**splits, "size": 128, "rect": True, "seed": 0, **options})


def canvas(batch):
    return tuple(batch.images.shape[2:])


def code_of(function, *args, **kwargs):
    with pytest.raises(ValueError, match="rect") as raised:
        function(*args, **kwargs)
    return raised.value.code


@pytest.mark.parametrize("size", [(320, 320), (300, 300), (384, 640), (20, 20)])
def test_an_image_keeps_its_scale_and_place_on_one_of_a_few_canvases(size):
    assert len(rect_canvases(size)) <= 7
    for image in map(tuple, np.random.default_rng(0).integers(1, 900, (500, 2)).tolist()):
        cut = rect_canvas([image], size)
        assert all(side % 32 == 0 or side == whole for side, whole in zip(cut, size))
        ours, square = (resize_geometry(image, one, "letterbox") for one in (cut, size))
        assert (ours.content, ours.scale, ours.shift) == (square.content, square.scale, (0, 0))


def test_common_shapes_lose_all_padding_that_a_stride_of_32_allows():
    found = [rect_canvas([one], (320, 320)) for one in [(375, 500), (500, 333), (1080, 1920)]]
    assert found == [(256, 320), (320, 224), (192, 320)]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("draws", [None, np.linspace(0.5, 2.5, 140)])
def test_training_has_the_same_draws_and_steps_in_batches_of_like_shape(ranks, draws):
    canvases = CANVASES * 10
    for rank in range(ranks):
        options = {"training": True, "shard": Shard(ranks, rank), "draws": draws, "epoch": rank}
        square = list(PlanSampler(140, 4, **options))
        sampler = PlanSampler(140, 4, canvases=canvases, **options)
        plans = list(sampler)
        assert list(map(len, plans)) == list(map(len, square))
        assert len(plans) == len(sampler)
        drawn = [
            Counter(x for one in kind for x in one.seeded_images()) for kind in (plans, square)
        ]
        assert drawn[0] == drawn[1]
        assert sum(len({canvases[i] for i in plan}) > 1 for plan in plans) <= 3
        sampler.skip = 5
        assert list(sampler) == plans[5:]


@pytest.mark.parametrize("ranks", [1, 3, 20])
@pytest.mark.parametrize("keeps_order", [False, True])
def test_scoring_gives_each_image_once_and_never_mixes_canvases(ranks, keeps_order):
    options = {"canvases": CANVASES, "keeps_order": keeps_order, "equal_steps": True}
    samplers = [
        PlanSampler(14, 3, training=False, shard=Shard(ranks, rank), **options)
        for rank in range(ranks)
    ]
    assert len({count for one in samplers for count in (len(one), len(list(one)))}) == 1
    assert all(sum(plan.is_repeat for plan in sampler) <= 1 for sampler in samplers)
    plans = [plan for sampler in samplers for plan in sampler if not plan.is_repeat]
    assert all(len(plan) <= 3 and len({CANVASES[i] for i in plan}) == 1 for plan in plans)
    images = [image for plan in plans for image in plan]
    assert (images if keeps_order else sorted(images)) == list(range(14))


def test_a_batch_is_the_square_one_without_its_padding():
    square = torch.cat([batch.images for batch in data(rect=False).val_dataloader()])
    for batch in data().val_dataloader():
        for image, i in zip(batch.images, batch.ids):
            height, width = CANVASES[i]
            assert torch.equal(image, square[i, :, :height, :width])


def test_a_transform_that_changes_the_shape_neither_crops_nor_shrinks():
    class Turned(Given):
        def val_transforms(self):
            return v2.Pad([0, 0, 0, 20])

    turn = v2.RandomApply([v2.RandomRotation((90, 90), expand=True)])
    given = Turned(turn, train=samples(), val=samples(), size=128, rect=True)
    for batch in given.train_dataloader():
        for image, target, record in zip(*batch.to_torchvision(), batch.origins):
            assert_on_paint(image, target["boxes"], target["labels"], tolerance=3)
            assert max(record.geometry.content) == 128
    for batch in given.val_dataloader():
        padded = [(SIZES[i][0] + 20, SIZES[i][1]) for i in batch.ids]
        assert {rect_canvas([size], (128, 128)) for size in padded} == {canvas(batch)}


@pytest.mark.parametrize(
    "augment",
    [
        lc.Augment(vflip=0.5, sizes=[96, 160]),
        lc.Augment(mosaic=1, scale=(0.8, 1.3), min_visibility=0),
    ],
)
def test_augment_draws_on_the_cut_canvas(augment):
    batches = list(data(augment=augment).train_dataloader())
    assert any(height < width for height, width in map(canvas, batches))
    for batch in batches:
        for image, target in zip(*batch.to_torchvision()):
            assert_all_paint_is_boxed(image, target["boxes"], target["labels"])


def test_a_rotated_file_gets_the_canvas_of_its_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in "abcd":
        Image.new("RGB", (80, 60)).save(
            tmp_path / f"{name}.jpg", exif=exif if name in "bc" else b""
        )
    loader = lc.FolderDataModule(tmp_path, 128, rect=True, num_workers=0).predict_dataloader()
    found = [(len(batch), canvas(batch)) for batch in loader]
    assert found == [(1, (96, 128)), (2, (128, 96)), (1, (96, 128))]


def test_a_checkpoint_decides_unless_rect_is_given(tmp_path):
    run = trainer(callbacks=[lc.BatchValidator(size=128)])
    run.fit(lc.DetectionModule(PaintFinder()), data())
    run.save_checkpoint(path := tmp_path / "rect.ckpt")
    module = lc.DetectionModule.load_from_checkpoint(path, model=PaintFinder())
    images = [image for image, _ in samples()]

    def canvases_in(function, *args, **kwargs):
        module.model.seen.clear()
        found = function(*args, **kwargs)
        return Counter(tuple(one.shape[1:]) for batch in module.model.seen for one in batch), found

    rect, square = Counter(CANVASES), {(128, 128): 14}
    assert canvases_in(trainer().validate, module, data(rect=None))[0] == rect
    assert canvases_in(trainer().validate, module, data(rect=None).val_dataloader())[0] == rect
    assert canvases_in(trainer().validate, module, data(rect=False))[0] == square
    assert canvases_in(trainer().validate, module, data(rect=None, mode="stretch"))[0] == square
    assert canvases_in(trainer().validate, module, data(val=Stream(samples())))[0] == rect
    seen, expected = canvases_in(module.predict, images, rect=False)
    assert seen == square
    seen, found = canvases_in(module.predict, images, batch_size=4)
    assert seen == rect
    assert [one["boxes"].tolist() for one in found] == [one["boxes"].tolist() for one in expected]
    for given in (data(rect=None), data().val_dataloader()):
        seen, batches = canvases_in(trainer().predict, module, given)
        assert seen == rect
        assert [one["image_id"] for batch in batches for one in batch] == list(range(14))


def test_a_plain_loader_does_not_give_the_model_another_canvas():
    def validate(images):
        loader = DataLoader(images, collate_fn=lc.DetectionCollate(128))
        return trainer().validate(module, loader, verbose=False)[0]["val_map"]

    trainer().fit(module := lc.DetectionModule(PaintFinder()), data(val=None))
    wide, square = samples()[0], samples()[4]
    assert validate([square]) > 0.8
    assert code_of(validate, [square, wide]) == "stage-mismatch"
    module.training_record.rect = False
    assert validate([square, wide]) > 0.8


def test_a_dataset_is_read_once_for_its_sizes():
    class Counted(list):
        reads = 0

        def __getitem__(self, i):
            self.reads += 1
            return super().__getitem__(i)

    given = data(val=(val := Counted(samples() * 5)))
    given.val_dataloader()
    val.reads, given.size = 0, 256
    loader = given.val_dataloader()
    assert val.reads < len(val)
    assert set(map(canvas, loader)) == {(192, 256), (256, 192), (256, 256)}
    val.append(val[1])
    assert sum(map(len, given.val_dataloader())) == 71


def test_a_resumed_epoch_goes_on_with_the_same_batches(tmp_path):
    whole, rest = Recorder(), Recorder()
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer(callbacks=[saver], enable_checkpointing=True).fit(whole, data(val=None))
    trainer().fit(rest, data(val=None), ckpt_path=tmp_path / "step=2.ckpt")
    for first, again in zip(whole.seen["train"][2:], rest.seen["train"], strict=True):
        assert torch.equal(first.images, again.images)
    with pytest.warns(lc.DataWarning, match="rect"):
        trainer().fit(Recorder(), data(val=None, rect=False), ckpt_path=tmp_path / "step=2.ckpt")


def test_tiles_keep_the_whole_canvas():
    given = data(tile=48)
    batches = [*given.train_dataloader(), *given.val_dataloader()]
    assert set(map(canvas, batches)) == {(128, 128)}


def test_what_cannot_work_is_refused():
    assert code_of(data, mode="stretch") == code_of(data, rect="yes") == "invalid-argument"
    assert code_of(data(train=Stream(samples())).train_dataloader) == "invalid-argument"
    image = samples()[0][0]
    assert (
        code_of(lc.DetectionModule(PaintFinder()).predict, image, rect=True) == "invalid-argument"
    )
    ssd = lc.DetectionModule(lc.build_detector("ssdlite", 4, 128))
    assert code_of(ssd.predict, image, rect=True) == "model-size"
    assert code_of(trainer().fit, ssd, data()) == "model-size"
