"""Masks, keypoints and rotated boxes: how they follow their boxes, in COCO and in YOLO."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lit_collate as lc
from lit_collate.cli import main

HEIGHT, WIDTH = 30, 40
TRIANGLE = [4, 4, 20, 4, 4, 16]
NAMES = ["nose", "left_eye", "right_eye"]
OPTIONS = {"masks": "masks", "keypoints": "keypoints", "corners": "rotated"}


def picture(path, size=(WIDTH, HEIGHT), colour="black"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)


def coco(root, *annotations, names=NAMES, size=(WIDTH, HEIGHT)):
    picture(root / "a.png", size)
    box = {"image_id": 1, "category_id": 1, "bbox": [4, 4, 16, 12]}
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": 1, "name": "cat", "keypoints": names}, {"id": 2, "name": "dog"}],
        "annotations": [box | one for one in annotations],
    }
    (root / "annotations.json").write_text(json.dumps(document), "utf-8")
    return root


def yolo(root, rows, settings=""):
    picture(root / "images/a.png")
    (root / "labels").mkdir()
    (root / "labels/a.txt").write_text(rows, "utf-8")
    (root / "data.yaml").write_text(f"names: [cat]\n{settings}", "utf-8")
    return root


def refusal(root, **options):
    with pytest.raises(lc.DatasetError) as caught:
        lc.read_dataset(root, **options)
    return caught.value


def counts(report):
    return {problem.message.split(":")[0]: problem.count for problem in report.problems}


def extent(mask):
    rows, columns = np.nonzero(np.asarray(mask))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def random_target(rng, count):
    """Give noisy masks, which have many parts and holes, and points inside the image."""
    masks = np.zeros((count, HEIGHT, WIDTH), np.uint8)
    for mask in masks:
        x, y = rng.choice([0, 7, 20]), rng.choice([0, 5, 15])
        mask[y : y + 15, x : x + 20] = rng.random((15, 20)) < rng.uniform(0.2, 0.9)
    points = rng.uniform(1, 29, (count, 3, 3))
    points[..., 2] = rng.integers(0, 3, (count, 3))
    points[points[..., 2] == 0] = 0
    turns = np.exp(1j * rng.uniform(0, 6.3, (count, 1)))
    corners = np.array([-8 - 3j, 8 - 3j, 8 + 3j, -8 + 3j]) * turns + (20 + 15j)
    return {
        "boxes": torch.tensor([extent(mask) for mask in masks]).float().reshape(-1, 4),
        "labels": torch.ones(count, dtype=torch.int64),
        "masks": torch.from_numpy(masks),
        "keypoints": torch.from_numpy(points).float(),
        "corners": torch.from_numpy(np.stack([corners.real, corners.imag], axis=2)).float(),
    }


@pytest.mark.parametrize("field", OPTIONS)
@pytest.mark.parametrize("formats", [("coco", "yolo"), ("yolo", "coco")])
def test_round_trip(tmp_path, formats, field):
    rng, image = np.random.default_rng(0), torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8)
    targets = [random_target(rng, count) for count in (3, 0, 8, 1)]
    dataset = [(image, {key: one[key] for key in ("boxes", "labels", field)}) for one in targets]
    for format in formats:
        assert not lc.write_dataset(dataset, tmp_path / format, format).problems
        dataset = lc.read_dataset(tmp_path / format, **{OPTIONS[field]: True})
        for i, target in enumerate(targets):
            torch.testing.assert_close(dataset[i][1][field], target[field], atol=1e-3, rtol=0)


def test_predictions_are_written_with_masks_that_pycocotools_reads(tmp_path):
    rle = pytest.importorskip("pycocotools.mask")
    picture(tmp_path / "a.png")
    found = random_target(np.random.default_rng(1), 4)
    found["masks"][0] = 0
    found |= {"masks": found["masks"].bool(), "scores": torch.ones(4), "path": tmp_path / "a.png"}
    report = lc.write_dataset([found], tmp_path / "out", "coco")
    assert sorted(counts(report).values()) == [1, 3]  # the empty mask, and the others' corners
    written = json.loads((tmp_path / "out/annotations/instances.json").read_bytes())
    expected = rle.encode(np.asfortranarray(found["masks"][1:].permute(1, 2, 0), np.uint8))
    assert [one["segmentation"]["counts"] for one in written["annotations"]] == [
        one["counts"].decode() for one in expected
    ]


def test_overlapping_parts_and_an_outline_past_the_border_reach_yolo(tmp_path):
    parts = [TRIANGLE, [6, 6, 18, 6, 18, 14, 6, 14]], [[-9, 4, 20, 4, 4, 16]], [TRIANGLE]
    source = lc.read_dataset(
        coco(tmp_path / "in", *({"segmentation": p} for p in parts)), masks=True
    )
    lc.write_dataset(source, tmp_path / "out", "yolo")
    masks = lc.read_dataset(tmp_path / "out", masks=True).target(0)["masks"]
    assert torch.equal(masks, source.target(0)["masks"])
    assert "-" not in (tmp_path / "out/labels/a.txt").read_text("utf-8")


def test_shapes_follow_scaling_origin_dropped_boxes_and_merging(tmp_path):
    square = {"segmentation": [[5, 5, 21, 5, 21, 17, 5, 17]], "bbox": [5, 5, 16, 12]}
    pixels = {"size": [HEIGHT, WIDTH], "counts": [2 * HEIGHT, HEIGHT, 37 * HEIGHT]}
    first = coco(
        tmp_path / "one",
        {"category_id": 2, "segmentation": [TRIANGLE]},
        {"bbox": [5, 5, 0, 0]},
        square | {"keypoints": [6, 7, 2, 0, 0, 0, 11, 12, 1]},
        {"segmentation": pixels},
        size=(2 * WIDTH, 2 * HEIGHT),
    )
    second = coco(tmp_path / "two", square | {"keypoints": [6, 7, 2, *[0] * 6]}, names=NAMES[::-1])
    dataset = lc.read_dataset(
        [first, second],
        masks=True,
        keypoints=True,
        origin=1,
        on_wrong_size="scale",
        rename={"dog": None},
    )
    one, two = map(pickle.loads(pickle.dumps(dataset)).target, (0, 1))
    assert [extent(mask) for mask in one["masks"]] == [[8, 8, 40, 32], [4, 0, 6, 60]]
    assert one["keypoints"].tolist() == [[[10, 12, 2], [0, 0, 0], [20, 22, 1]], [[0, 0, 0]] * 3]
    assert extent(two["masks"][0]) == two["boxes"][0].tolist() == [4, 4, 20, 16]
    assert two["keypoints"][0, 2].tolist() == [5, 6, 2]
    assert (dataset.keypoint_names, dataset.flip_pairs) == (NAMES, ((1, 2),))


def test_a_data_module_loads_the_shapes_of_the_index(tmp_path):
    coco(tmp_path / "train", {"segmentation": [TRIANGLE], "keypoints": [5, 5, 2] * 3})
    coco(tmp_path / "val", {"segmentation": [TRIANGLE], "keypoints": [6, 5, 2] * 3})
    picture(tmp_path / "val/a.png", colour="red")
    options = {"masks": True, "keypoints": True}
    data = lc.FolderDataModule(tmp_path, size=WIDTH, num_workers=0, **options)
    data.setup("validate")
    _, (loaded,) = next(iter(data.val_dataloader())).to_torchvision()
    target = lc.read_dataset(tmp_path, "val", **options).target(0)
    assert torch.equal(loaded["masks"][:, :HEIGHT], target["masks"])
    assert torch.equal(loaded["keypoints"], target["keypoints"])


@pytest.mark.parametrize(
    ("names", "pairs"),
    [
        (["LShoulder", "neck", "RShoulder"], ((0, 2),)),
        (["earRight", "earLeft", "bright"], ((0, 1),)),
        (["paw l", "tail", "paw r"], ((0, 2),)),
        (["left_eye", "right_eye", "left_ear"], None),
        (["1", "2", "3"], None),
    ],
)
def test_flip_pairs_come_from_the_names(tmp_path, names, pairs):
    coco(tmp_path, {"keypoints": [5, 5, 2] * 3}, names=names)
    assert lc.read_dataset(tmp_path, keypoints=True).flip_pairs == pairs
    assert lc.read_dataset(tmp_path, keypoints=True, flip_pairs=[]).flip_pairs == ()


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_yolo_pose_keeps_its_flip_pairs(tmp_path, format):
    settings = "kpt_shape: [3, 2]\nflip_idx: [2, 1, 0]"
    root = yolo(tmp_path / "in", "0 .5 .5 .5 .5 .5 .4 0 0 .25 .5", settings)
    lc.write_dataset(lc.read_dataset(root, keypoints=True), tmp_path / "out", format)
    dataset = lc.read_dataset(tmp_path / "out", keypoints=True)
    assert dataset.flip_pairs == ((0, 2),)
    assert dataset.target(0)["keypoints"].tolist() == [[[20, 12, 2], [0, 0, 0], [10, 15, 2]]]


def test_cvat_rotation_gives_corners_and_an_upright_box_its_own(tmp_path):
    coco(tmp_path, {"attributes": {"rotation": 90}}, {})
    assert lc.read_dataset(tmp_path, rotated=True).target(0)["corners"].round().tolist() == [
        [[18, 2], [18, 18], [6, 18], [6, 2]],
        [[4, 4], [20, 4], [20, 16], [4, 16]],
    ]


def test_an_outline_never_becomes_an_upright_box_among_rotated_ones(tmp_path):
    diamond = [12, 4, 18, 10, 12, 16, 6, 10]
    outline = {"segmentation": [[*diamond, 9, 7]]}
    coco(tmp_path / "quads/train", {"segmentation": [diamond]})
    coco(tmp_path / "quads/val", {"segmentation": [diamond]}, outline)
    assert "annotations[1]" in str(refusal(tmp_path / "quads", rotated=True))
    root = coco(tmp_path / "cvat", outline, {"attributes": {"rotation": 30}})
    corners = lc.read_dataset(root, rotated=True).target(0)["corners"][0].round().tolist()
    assert sorted(corners) == [[6, 10], [12, 4], [12, 16], [18, 10]]


@pytest.mark.parametrize("order", [(2, 10, 1), (10, 1, 2)])
def test_keypoints_that_no_file_declares_are_sorted(tmp_path, order):
    picture(tmp_path / "a.png")
    shapes = [{"label": "cat", "shape_type": "rectangle", "points": [[0, 0], [20, 20]]}]
    shapes += [{"label": f"p{n}", "shape_type": "point", "points": [[n, 5]]} for n in order]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes, "imagePath": "a.png"}), "utf-8")
    dataset = lc.read_dataset(tmp_path, keypoints=True)
    assert dataset.keypoint_names == ["p1", "p2", "p10"]
    assert dataset.target(0)["keypoints"][0, :, 0].tolist() == [1, 2, 10]


@pytest.mark.parametrize(("format", "lost"), [("coco", [1]), ("yolo", [])])
def test_flip_pairs_that_the_names_do_not_show_are_counted(tmp_path, format, lost):
    root = coco(tmp_path / "in", {"keypoints": [5, 5, 2] * 3}, names=["a", "b", "c"])
    dataset = lc.read_dataset(root, keypoints=True, flip_pairs=[(2, 0)])
    assert list(counts(lc.write_dataset(dataset, tmp_path / "out", format)).values()) == lost


@pytest.mark.parametrize("option", OPTIONS.values())
def test_a_kind_that_the_files_lack_is_refused(tmp_path, option):
    for root in (coco(tmp_path / "coco", {}), yolo(tmp_path / "yolo", "0 .5 .5 .2 .2")):
        error = refusal(root, **{option: True})
        assert error.code == "invalid-argument"
        assert option in str(error)


@pytest.mark.parametrize(
    "segmentation",
    [
        [],
        [[1, 2, 3, 4]],
        [[1, 2, 3, 4, 5, 6, 7]],
        [[0, 0, 1e18, 0, 5, 5]],
        [[0, 0, float("nan"), 0, 5, 5]],
        [[0, 0, 400, 400] * 10_000],
        "text",
        {"size": [10**9, 10**9], "counts": [10**18]},
        {"size": [HEIGHT, WIDTH], "counts": [10**30, 1]},
        {"size": [HEIGHT, WIDTH], "counts": [1201, -1]},
        {"size": [HEIGHT, WIDTH], "counts": [1200]},
        {"size": [HEIGHT, WIDTH], "counts": "o" * 99 + "1"},
        {"size": [WIDTH, HEIGHT], "counts": [600, 600]},
    ],
)
def test_a_missing_or_absurd_mask_is_refused_with_its_place(tmp_path, segmentation):
    coco(tmp_path, {"segmentation": [TRIANGLE]}, {"segmentation": segmentation})
    error = refusal(tmp_path, masks=True)
    assert error.code == "unreadable-annotation"
    assert "annotations.json, image 1" in str(error)
    assert len(lc.read_dataset(tmp_path).target(0)["boxes"]) == 2


@pytest.mark.parametrize(
    ("rows", "settings", "option", "place"),
    [
        ("0 .1 .1 .9 .1 .5 .9\n0 .5 .5 .2 .2", "", "masks", "line 2"),
        ("0 .1 .1 .9 .1 .9 .9 .1 .9\n0 .1 .1 .9 .1 .5 .9", "", "rotated", "line 2"),
        ("0 .5 .5 .2 .2 .5 .5 2", "kpt_shape: [999999999, 3]", "keypoints", "kpt_shape"),
        ("0 .5 .5 .2 .2 .5 .5 2", "kpt_shape: [1, 3]\nflip_idx: [4]", "keypoints", "flip_idx"),
    ],
)
def test_yolo_that_lacks_a_shape_is_refused(tmp_path, rows, settings, option, place):
    assert place in str(refusal(yolo(tmp_path, rows, settings), **{option: True}))


def test_shapes_that_are_not_written_are_counted(tmp_path):
    root = coco(tmp_path / "in", {"segmentation": [TRIANGLE], "keypoints": [5, 5, 2] * 3})
    lost = {"Boxes written without their masks": 1, "Boxes written without their keypoints": 1}
    assert counts(lc.write_dataset(lc.read_dataset(root), tmp_path / "a", "coco")) == lost
    both = lc.read_dataset(root, masks=True, keypoints=True)
    assert counts(lc.write_dataset(both, tmp_path / "b", "csv")) == lost
    assert counts(lc.write_dataset(both, tmp_path / "c", "coco")) == {}


def test_convert_keeps_masks(tmp_path):
    root = str(coco(tmp_path / "in", {"segmentation": [TRIANGLE]}))
    assert main(["convert", root, str(tmp_path / "out"), "--to", "yolo", "--masks"]) == 0
    assert len((tmp_path / "out/labels/a.txt").read_text("utf-8").split()) == 7


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_repeated_stems_keep_their_folders_and_their_split(tmp_path, format):
    root = yolo(tmp_path / "in", "0 .5 .5 .2 .2")
    for i in range(20):
        picture(root / f"images/v{i % 2}/{i // 2}.png", (20 + i, 20))
        (root / f"labels/v{i % 2}").mkdir(exist_ok=True)
        (root / f"labels/v{i % 2}/{i // 2}.txt").write_text("0 .5 .5 .2 .2", "utf-8")
    lc.write_dataset(lc.read_dataset(root), tmp_path / "out", format)
    held_out = []
    for folder in (root, tmp_path / "out"):
        val = lc.read_dataset(folder, "val", group_by=None)
        held_out.append({Path(val.path(i)).relative_to(folder) for i in range(len(val))})
    assert held_out[0] == held_out[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of pycocotools' own decode
def test_tiny_coco_has_the_masks_and_keypoints_of_pycocotools(real):
    reference = pytest.importorskip("pycocotools.coco").COCO
    for field, name in (("masks", "instances"), ("keypoints", "person_keypoints")):
        dataset = lc.read_dataset(real / "tiny_coco", "val", **{field: True})
        truth = reference(next((real / "tiny_coco").rglob(f"{name}_val2017.json")))
        for target in map(dataset.target, range(len(dataset))):
            annotations = truth.imgToAnns[target["image_id"]]
            for row, one in zip(target[field].numpy(), annotations, strict=True):
                expected = truth.annToMask(one) if field == "masks" else one["keypoints"]
                assert np.array_equal(row.ravel(), np.ravel(expected))
    assert dataset.flip_pairs == tuple((i, i + 1) for i in range(1, 17, 2))


def test_dental_has_masks_in_its_boxes(real):
    dataset = lc.read_dataset(real / "dental", masks=True)
    targets = [dataset.target(i) for i in range(len(dataset))]
    extents = [extent(mask) for target in targets for mask in target["masks"]]
    assert len(extents) == 174
    assert abs(extents - torch.cat([one["boxes"] for one in targets]).numpy()).mean() < 1


def test_pens_have_corners_around_their_boxes(real):
    dataset = lc.read_dataset(real / "pens", rotated=True)
    count = 0
    for i in range(len(dataset)):
        image, target = dataset[i]
        size = torch.tensor([image.shape[2], image.shape[1]])
        corners, count = target["corners"].clamp(min=0).minimum(size), count + len(target["boxes"])
        torch.testing.assert_close(torch.cat(corners.aminmax(dim=1), dim=1), target["boxes"])
    assert count == 132
