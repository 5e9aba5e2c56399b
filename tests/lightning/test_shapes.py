"""Masks, keypoints and corners, from the files to the model and back to the image's own pixels."""

import json
import os

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from PIL import Image
from torchvision.ops import masks_to_boxes

import lit_collate as lc
from lit_collate.cli import main
from lit_collate.evaluation.shape_scores import ShapeScores
from lit_collate.structures.masks import RunLengths
from tests.support.lightning import Given, trainer
from tests.support.ranks import on_ranks, run_ranks

SCORES = ("map", "mask_map", "keypoint_map", "rotated_map")


def shapes_of(masks):
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    centres = corners.mean(dim=1, keepdim=True)
    keypoints = torch.cat([(corners + centres) / 2, torch.ones(len(boxes), 4, 1)], dim=2)
    return {"boxes": boxes, "keypoints": keypoints, "corners": corners}


def sample(number):
    """An L in the red channel. Every fourth image has no object."""
    image = torch.zeros(3, 150 + 10 * number, 260 - 10 * number, dtype=torch.uint8)
    if number % 4 == 3:
        return image, {"boxes": [], "labels": []}
    image[0, 20:130, 30 + number : 90] = image[0, 70:130, 90:170] = 255
    masks = image[:1] // 255
    return image, {**shapes_of(masks), "masks": masks, "labels": [1], "weight": torch.ones(1)}


class PaintFinder(torch.nn.Linear):
    num_classes = 2

    def __init__(self, score=0.9):
        super().__init__(1, 1)
        self.score, self.batches = score, []

    def losses(self, batch):
        self.batches += [batch] * self.training
        return {"bias": self.bias.square().sum()}

    def detect(self, batch):
        return [self.find(image[0] - image[1]) for image in batch.images]

    def find(self, paint):
        if paint.max() < 0.5:
            return {
                "boxes": torch.zeros(0, 4),
                "labels": torch.zeros(0).long(),
                "scores": paint[0, :0],
            }
        found = {"labels": torch.tensor([1]), "scores": torch.tensor([self.score])}
        return {**found, **shapes_of(paint[None] > 0.5), "masks": paint[None, None].clamp(0, 1)}

    def parameter_groups(self):
        return [list(self.parameters())]


@pytest.mark.parametrize("output", ["padded", "torchvision"])
@pytest.mark.parametrize("mode", ["letterbox", "stretch"])
def test_shapes_reach_the_model_and_come_back(mode, output):
    samples = [sample(number) for number in range(4)]
    options = {"size": 128, "mode": mode, "output": output, "per_box": ["weight"]}
    data = Given(train=samples, val=samples, test=samples, predict=samples, **options)
    module, run = lc.DetectionModule(PaintFinder()), trainer(num_sanity_val_steps=0)
    run.fit(module, data)
    assert all(run.callback_metrics[f"val_{name}"] > 0.9 for name in SCORES)
    (batch,) = module.model.batches
    assert batch.extras.keys() == {"masks", "keypoints", "corners", "weight"}
    paint = batch.images[:, 0] - batch.images[:, 1] > 0.5
    assert (paint != batch.extras["masks"][:, 0]).sum() < 0.03 * paint.sum()
    (scores,) = run.test(module, data, verbose=False)
    assert all(scores[f"test_{name}"] > 0.9 for name in SCORES)
    image, truth = samples[0]
    for found in (run.predict(module, data)[0][0], module.predict(image)):
        assert found["masks"].dtype == torch.bool and found["masks"].shape == truth["masks"].shape
        assert (found["masks"] != truth["masks"]).sum() < 0.01 * truth["masks"].sum()
        for name in ("keypoints", "corners"):
            torch.testing.assert_close(found[name], truth[name], atol=1.5, rtol=0)


def test_hidden_detections_keep_their_masks_for_scoring():
    image, truth = sample(0)
    found = lc.DetectionModule(PaintFinder(score=0.2), classes=["L"]).predict(image, size=128)
    assert found["masks"].shape == (0, *image.shape[1:])
    assert lc.evaluate([found], [truth], ["L"], iou_type="segm").map == pytest.approx(1)


def test_a_missed_image_lowers_the_mask_map():
    image, truth = sample(0)
    data = Given(val=[(torch.zeros_like(image), truth), (image, truth)], batch_size=1, size=128)
    (scores,) = trainer().validate(lc.DetectionModule(PaintFinder()), data, verbose=False)
    assert scores["val_mask_map"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("name", SCORES[1:])
def test_the_lowest_map_is_not_monitored(name):
    with pytest.raises(ValueError, match='mode="max"'):
        run = trainer(callbacks=[EarlyStopping(f"val_{name}")])
        run.fit(lc.DetectionModule(PaintFinder()), Given(train=[sample(0)] * 2))


@pytest.fixture
def folder(tmp_path):
    images, annotations = [], []
    for number in range(6):
        pixels = np.random.default_rng(number).integers(0, 255, (50, 70, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "height": 50, "width": 70})
        shapes = {"segmentation": [[10, 10, 50, 10, 10, 40]], "keypoints": [15, 15, 2, 30, 15, 2]}
        ids = {"id": number + 1, "image_id": number, "category_id": 1}
        annotations.append({**ids, "bbox": [10, 10, 40, 30], **shapes})
    categories = [{"id": 1, "name": "flag", "keypoints": ["a", "b"]}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (tmp_path / "labels.json").write_text(json.dumps(document))
    return tmp_path


def small(name, **options):
    detector = lc.build_detector(f"{name}_resnet18", 2, 64, **options)
    detector.roi_heads.detections_per_img = 3
    return lc.DetectionModule(detector)


@pytest.mark.parametrize(("kind", "options"), [("mask", {}), ("keypoint", {"num_keypoints": 2})])
def test_a_checkpoint_remembers_its_shapes(folder, tmp_path_factory, capsys, kind, options):
    field, checkpoint = f"{kind}s", tmp_path_factory.mktemp("run") / "last.ckpt"
    data = lc.FolderDataModule(folder, 64, 2, num_workers=0, flip_pairs=[(0, 1)], **{field: True})
    run = trainer(limit_train_batches=1, num_sanity_val_steps=0)
    run.fit(small(f"{kind}rcnn", **options), data)
    run.save_checkpoint(checkpoint)
    module = lc.DetectionModule.load_from_checkpoint(checkpoint)
    plain = lc.FolderDataModule(folder, num_workers=0)
    assert f"val_{kind}_map" in trainer().validate(module, plain, verbose=False)[0]
    assert np.array_equal(plain.flip_pairs, [(0, 1)])

    capsys.readouterr()
    main(["predict", str(checkpoint), str(folder / "0.png"), "--json", "--min-score", "0"])
    (printed,) = json.loads(capsys.readouterr().out)["images"]
    found = module.predict(folder / "0.png", 0)
    assert len(found[field]) == len(printed[field]) == 3
    for own, given in zip(found[field].numpy(), printed[field]):
        if kind == "mask":
            patch = RunLengths(tuple(given["size"]), np.array(given["counts"])).patch()
            assert np.array_equal(own[patch.window.slices], patch.pixels)
            assert patch.area == own.sum()
        else:
            np.testing.assert_allclose(own, given, atol=0.01)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("maskrcnn", {}, "field-missing.*masks=True"),
        ("keypointrcnn", {"keypoints": True}, "keypoint-count.*17.*num_keypoints=2"),
    ],
)
def test_data_that_the_model_cannot_learn_from_is_refused(folder, name, options, message):
    run = trainer()
    with pytest.raises(lc.BatchError, match=message):
        run.fit(small(name), lc.FolderDataModule(folder, 64, 2, num_workers=0, **options))
    assert run.global_step == 0


@pytest.mark.parametrize(
    ("name", "iou_type"), [("masks", "segm"), ("keypoints", "keypoints"), ("corners", "rotated")]
)
def test_shapes_cannot_be_edited_without_the_hidden_ones(name, iou_type):
    class Twice(PaintFinder):
        def find(self, paint):
            found = {key: torch.cat([rows, rows]) for key, rows in super().find(paint).items()}
            return {**found, "scores": torch.tensor([0.9, 0.2])}

    image, truth = sample(0)
    found = lc.DetectionModule(Twice(), classes=["L"]).predict(image, size=128)
    found[name] = found[name].double()
    assert lc.evaluate([found], [truth], ["L"], iou_type=iou_type).map > 0.9
    found[name] = found[name].roll(1, 1)
    with pytest.raises(Exception, match=f"weak-detections-lost.*{name}"):
        lc.evaluate([found], [truth], ["L"], iou_type=iou_type)


def test_sigmas_reach_the_keypoint_map():
    module = lc.DetectionModule(PaintFinder(), sigmas=np.full(4, 1e-5))
    (scores,) = trainer().validate(module, Given(val=[sample(0)], size=128), verbose=False)
    assert scores["val_keypoint_map"] == 0 and scores["val_mask_map"] > 0.9


def test_a_data_module_requires_the_shapes_that_it_is_asked_for():
    image, truth = sample(0)
    del truth["corners"]
    module, samples = lc.DetectionModule(PaintFinder()), [(image, truth)]
    (scores,) = trainer().validate(module, Given(val=samples, masks=True), verbose=False)
    assert scores["val_mask_map"] > 0.9
    with pytest.raises(lc.BatchError, match=r"field-missing.*rotated=True"):
        trainer().validate(module, Given(val=samples, rotated=True))


def test_uneven_ranks_give_the_mask_map_of_one_process():
    samples = [sample(number) for number in range(5)]
    samples[1] = torch.zeros_like(samples[1][0]), samples[1][1]  # its rank finds nothing at all

    def scores_on(run):
        torch.manual_seed(0)
        data = Given(val=samples, size=64, batch_size=2)
        return run.validate(lc.DetectionModule(PaintFinder()), data, verbose=False)[0]

    def scenario():
        scores = scores_on(on_ranks())
        if os.environ["RANK"] == "0":  # the other rank would never answer a gather
            found = PaintFinder().find(samples[0][0][0] / 255)
            (alone := ShapeScores(2)).update([found], [found])
            assert alone.compute(sync=False)["mask_map"] == 1
        return scores

    expected = scores_on(trainer())
    assert 0 < expected["val_mask_map"] < 0.8
    assert run_ranks(scenario) == [pytest.approx(expected)] * 2
