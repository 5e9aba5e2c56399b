"""Large images are scored and predicted on through tiles, and each object is found once."""

import json

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from PIL import Image

import lit_collate as lc
from lit_collate.cli import main
from lit_collate.lightning import steps
from lit_collate.structures import results
from tests.support.lightning import Given, trainer
from tests.support.ranks import on_ranks, run_ranks
from tests.support.tiles import TILE, PatchFinder, layout, objects_of

KINDS = ("box", "disc", "slanted")


def finder(shapes=False, **options):
    return lc.DetectionModule(PatchFinder(shapes), **options)


def tiled(samples, **options):
    return Given(val=samples, test=samples, predict=samples, tile=TILE, **options)


def code_of(function, *args):
    with pytest.raises(ValueError) as caught:
        function(*args)
    return caught.value.code


@pytest.mark.parametrize("kind", KINDS)
def test_predict_finds_each_object_once_in_images_of_mixed_sizes(kind):
    samples = [layout(seed, kinds=[kind]) for seed in range(8)] + [layout(0, (TILE, 50))]
    found = finder().predict([image for image, _ in samples], size=TILE, tile=TILE)
    assert list(map(objects_of, found)) == [objects_of(target) for _, target in samples]


def test_tiles_at_another_scale_give_boxes_in_the_images_own_pixels(tmp_path):
    image, target = layout(1, (160, 192))
    large = image.repeat_interleave(4, dim=1).repeat_interleave(4, dim=2)
    Image.fromarray(large.permute(1, 2, 0).numpy()).save(
        tmp_path / "a.jpg", quality=98, subsampling=0
    )
    (found,) = finder().predict(tmp_path, size=TILE, tile=4 * TILE)
    assert objects_of({**found, "boxes": found["boxes"] / 4}) == objects_of(target)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"output": "torchvision", "mean": 0.4, "std": 0.2},
        {"mode": "crop"},
        {"mode": "stretch"},
    ],
)
def test_every_stage_is_exact(options):
    samples = [layout(seed, kinds=KINDS) for seed in range(3)]
    data, run = tiled(samples, **options), trainer()
    assert run.validate(finder(), data, verbose=False)[0]["val_map"] == 1
    assert run.test(finder(metric="coco"), data, verbose=False)[0]["test_map"] == 1
    found = [one for batch in run.predict(finder(), data) for one in batch]
    assert list(map(objects_of, found)) == [objects_of(target) for _, target in samples]


@pytest.mark.parametrize("output", ["padded", "torchvision"])
def test_a_torchvision_model_gets_every_tile_in_its_precision(output):
    model, seen = lc.DetectionModule(lc.build_detector("fcos_tiny", 4, TILE)), []
    model.model.register_forward_pre_hook(lambda _, args: seen.extend(x.dtype for x in args[0]))
    data = tiled([layout(0, (100, 100))], output=output)
    trainer(precision="64-true").validate(model, data, verbose=False)
    assert seen == [torch.float64] * 6  # four tiles, and the whole view again for its loss


def test_masks_keypoints_and_corners_come_along():
    samples = [layout(seed, (120, 170), shapes=True) for seed in range(3)]
    (scores,) = trainer().validate(finder(shapes=True), tiled(samples), verbose=False)
    assert scores["val_mask_map"] == scores["val_rotated_map"] == 1
    assert scores["val_keypoint_map"] > 0.99  # a view that sees only a part misplaces the centre
    image, target = layout(5, (120, 170), shapes=True, kinds=KINDS)
    found = finder(shapes=True).predict(image, size=TILE, tile=TILE)
    order = torch.cdist(target["boxes"], found["boxes"]).argmin(dim=1)
    assert torch.equal(found["masks"][order], target["masks"])


def test_masks_past_the_limit_on_memory_are_refused(monkeypatch):
    image, target = layout(5, (120, 170), shapes=True)
    monkeypatch.setattr(results, "_MOST_MASK_PIXELS", target["masks"].numel() - 1)
    module = finder(shapes=True)
    assert code_of(lambda: module.predict(image, size=TILE, tile=TILE)) == "invalid-argument"


def test_an_image_without_objects_has_empty_shapes():
    found = finder(shapes=True).predict(torch.zeros(3, 90, 100), size=TILE, tile=TILE)
    assert found["masks"].shape == (0, 90, 100) and found["boxes"].shape == (0, 4)


def test_no_cap_loses_the_objects_of_a_large_image():
    image, corners = torch.zeros(3, 200, 200), torch.cartesian_prod(*[torch.arange(0, 200, 10)] * 2)
    for x, y in corners.tolist():
        image[0, y : y + 6, x : x + 6] = 1
    target = {"boxes": torch.cat([corners, corners + 6], dim=1), "labels": [1] * 400}
    (scores,) = trainer().validate(finder(metric="coco"), tiled([(image, target)]), verbose=False)
    assert scores["val_map"] == 1


def test_a_checkpoint_repeats_its_tiles_unasked():
    (image, target), run = layout(2), trainer(limit_train_batches=1)
    run.fit(finder(), tiled([(image, target)], train=[(image, target)]))
    run.save_checkpoint("tiled.ckpt")
    model = lc.DetectionModule.load_from_checkpoint("tiled.ckpt", model=PatchFinder())
    assert objects_of(model.predict(image)) == objects_of(target)
    assert objects_of(model.predict(image, tile=False)) != objects_of(target)
    assert trainer().validate(model, Given(val=[(image, target)]), verbose=False)[0]["val_map"] == 1


def test_the_command_tiles_a_model_without_tiles_only_if_asked(capsys):
    torch.manual_seed(0)
    model, run = lc.DetectionModule(lc.build_detector("fcos_tiny", 4, TILE)), trainer()
    run.strategy.connect(model)
    run.save_checkpoint("whole.ckpt")
    Image.fromarray(layout(0, (100, 100))[0].permute(1, 2, 0).numpy()).save("a.png")

    def boxes(*options):
        assert main(["predict", "whole.ckpt", "a.png", "--json", "--min-score", "0", *options]) == 0
        return json.loads(capsys.readouterr().out)["images"][0]["boxes"]

    assert boxes() == boxes("--tile", "none") != boxes("--tile", "64")


def test_a_loop_of_ones_own_must_run_the_tiles():
    image, target = layout(3, (100, 130), shapes=True)
    batch, model = next(iter(tiled([(image, target)]).val_dataloader())), PatchFinder(shapes=True)
    batch = batch.to(torch.float32)
    assert code_of(batch.restore, model.detect(batch)) == "tiles-not-run"
    found = batch.detect(model.detect)
    assert batch.show(found).width
    (restored,) = batch.restore(found)
    assert objects_of(restored) == objects_of(target)
    assert restored["masks"].sum() == target["masks"].sum()
    batch.images = batch.images * 2 - 1
    assert code_of(batch.detect, model.detect) == "cannot-run-tiles"


def merged(whole, left, right):
    """Each view gives rows of a box, in the image's pixels, and a score. The tiles share 36..64."""
    batch = next(iter(tiled([torch.zeros(3, 64, 100)]).predict_dataloader()))

    def detect(part):
        found = []
        for rows, one in zip([whole] if part is batch else [left, right], part.origins.geometries):
            rows = torch.tensor(rows, dtype=torch.float64).view(-1, 5)
            boxes = torch.from_numpy(one.apply(rows[:, :4].numpy()))
            found.append({"boxes": boxes, "scores": rows[:, 4], "labels": rows[:, 4].ceil().long()})
        return found

    (found,) = batch.restore(batch.detect(detect))
    return [[*box, s] for box, s in zip(found["boxes"].round().tolist(), found["scores"].tolist())]


def test_a_weak_detection_neither_moves_a_strong_one_nor_takes_its_score():
    strong, weak = [20, 10, 64, 30, 0.9], [36, 8, 90, 34, 0.1]
    assert merged([], [strong], [weak]) == [strong]
    assert merged([], [strong], [[36, 10, 90, 30, 0.8]]) == [[20, 10, 90, 30, 0.9]]


def test_what_one_view_tells_apart_stays_apart():
    first, second = [42, 10, 56, 30, 0.9], [44, 10, 58, 30, 0.8]
    assert merged([], [first, second], [[43, 10, 56, 30, 0.7]]) == [first, second]


def test_the_whole_view_gives_only_the_large_objects_that_tiles_miss():
    large, small, part = [5, 5, 95, 60, 0.8], [5, 5, 15, 15, 0.9], [30, 10, 64, 40, 0.6]
    assert merged([large, small], [part], []) == [large]


def test_two_ranks_with_uneven_shards():
    def scenario():
        data = tiled([layout(seed) for seed in range(3)], batch_size=1)
        (scores,) = on_ranks().validate(finder(metric="coco"), data, verbose=False)
        steps.SHARDED_MODELS = (DDPStrategy,)
        return scores["val_map"], code_of(on_ranks().validate, finder(), data)

    assert run_ranks(scenario) == [[1, "cannot-run-tiles"]] * 2
