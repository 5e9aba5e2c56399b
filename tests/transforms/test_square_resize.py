import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from lit_collate import DetectionCollate, SquareResize, detection_collate
from tests.support.paint import assert_on_paint, extent, painted

MODES = ["letterbox", "stretch", "crop"]


def by_collate(samples, size, mode):
    return DetectionCollate(size, mode)(samples)


def by_transform(samples, size, mode):
    resize = pickle.loads(
        pickle.dumps(v2.Compose([SquareResize(size, mode), v2.ToDtype(torch.float32, scale=True)]))
    )
    return detection_collate([resize(*sample) for sample in samples])


def twice(samples, size, mode):
    return by_collate([SquareResize(150, "stretch")(sample) for sample in samples], size, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("run", [by_collate, by_transform, twice])
def test_boxes_stay_on_their_paint_and_restore_exactly(run, mode):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        samples = [painted(rng) for _ in range(3)]
        before = copy.deepcopy(samples)
        batch = run(samples, rng.integers(48, 200, 1 + seed % 2).tolist(), mode)
        images, targets = batch.to_torchvision()
        for image, target, restored, truth, (_, given) in zip(
            images, targets, batch.restore(targets), batch.original_targets(), samples
        ):
            assert_on_paint(image, target["boxes"], target["labels"])
            assert torch.equal(truth["boxes"], given["boxes"])
            uncut = (
                (target["boxes"] > 0) & (target["boxes"] < torch.tensor(image.shape[:0:-1] * 2))
            ).all(1)
            rows = uncut if mode == "crop" else slice(None)
            expected = given["boxes"][target["labels"] - 1]
            torch.testing.assert_close(restored["boxes"][rows], expected[rows], atol=0.01, rtol=0)
        torch.testing.assert_close(samples, before, atol=0, rtol=0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("run", [by_collate, by_transform])
def test_masks_and_keypoints_stay_aligned(run, mode):
    for seed in range(15):
        image, target = painted(np.random.default_rng(seed), count=3)
        target["masks"] = (image > 0).byte()
        target["keypoints"] = torch.cat([target["boxes"].reshape(3, 2, 2), torch.ones(3, 2, 1)], 2)
        batch = run(
            [(image, target), (image, {"boxes": [], "masks": [], "keypoints": []})], 96, mode
        )
        result = batch.to_torchvision()[1][0]
        for box, mask, points in zip(result["boxes"], result["masks"], result["keypoints"]):
            assert extent(mask) is None or np.abs(extent(mask) - box.numpy()).max() <= 1
            corners = points[:, :2].clamp(0, 96).flatten()
            if torch.equal(corners, points[:, :2].flatten()):
                torch.testing.assert_close(corners, box)
            else:  # a cut object's box is that of its mask, in whole pixels
                torch.testing.assert_close(corners, box, atol=0.51, rtol=0)
            assert torch.equal(
                points[:, 2] == 1, ((points[:, :2] >= 0) & (points[:, :2] <= 96)).all(1)
            )
        if mode != "crop":
            back = batch.restore(batch.to_torchvision()[1])[0]
            torch.testing.assert_close(back["keypoints"], target["keypoints"])
            assert np.abs(extent(back["masks"][0]) - extent(target["masks"][0])).max() <= 1


def test_letterbox_is_top_left_on_grey_with_rounded_content():
    image, target = SquareResize(100)(
        torch.ones(3, 333, 500), {"boxes": [[0, 0, 500, 333]], "labels": [1]}
    )
    assert target["boxes"].tolist() == [[0, 0, 100, 67]]
    torch.testing.assert_close(image[:, :67], torch.ones(3, 67, 100))
    assert (image[:, 67:] == 114 / 255).all()


def test_downscaling_is_antialiased():
    stripes = torch.zeros(3, 300, 300, dtype=torch.uint8)
    stripes[:, :, ::2] = 255
    assert (SquareResize(100)(stripes)[:, :, 2:-2].float() - 127).abs().max() < 20


def test_a_thin_strip_is_cropped_in_its_middle():
    strip = torch.zeros(3, 2, 3000, dtype=torch.uint8)
    strip[0, :, 1500:] = 255
    image, target = SquareResize(64, "crop")(strip, {"boxes": [[1500, 0, 3000, 2]], "labels": [1]})
    assert_on_paint(image, target["boxes"], target["labels"])


def test_forms_and_types_come_back_as_given():
    resize, picture = SquareResize(10), Image.new("RGB", (40, 20))
    boxes = tv_tensors.BoundingBoxes([[4, 4, 8, 8]], format="XYWH", canvas_size=(20, 40))
    image, moved, labels = resize(picture, boxes, torch.tensor([1]))
    assert (
        image.size == (10, 10)
        and moved.canvas_size == (10, 10)
        and moved.tolist() == [[1, 1, 3, 3]]
    )
    assert detection_collate([(image, moved, labels)]).original_sizes.tolist() == [[20, 40]]
    assert resize({"image": np.asarray(picture), "note": "a"})["image"].shape == (10, 10, 3)
    assert resize(picture, 7)[1] == 7
    assert type(resize(tv_tensors.Image(picture))) is tv_tensors.Image


def test_a_field_known_only_to_the_collate_follows_a_crop():
    target = {"boxes": [[0, 0, 5, 5], [45, 2, 55, 8]], "labels": [1, 2], "weight": [0.5, 2.0]}
    batch = DetectionCollate(per_box=["weight"])(
        [SquareResize(10, "crop")(torch.zeros(3, 10, 100), target)]
    )
    assert batch.extras["weight"].tolist() == [[2.0]] and batch.changes == {"cut": 1}
    assert len(batch.original_targets()[0]["boxes"]) == 2
