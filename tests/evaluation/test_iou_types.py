"""Masks, keypoints and rotated boxes in the metrics, in evaluate and in results files."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchmetrics import MetricCollection

from lit_collate import BatchError, COCOMeanAP, evaluate, read_dataset, write_coco_results
from lit_collate.evaluation.metrics import coco as coco_backend
from lit_collate.evaluation.overlaps import COCO_SIGMAS, overlaps_with_truth
from lit_collate.evaluation.predict import as_results
from tests.support.ranks import run_ranks

FIELDS = {"segm": "masks", "keypoints": "keypoints", "rotated": "corners"}


def objects(shift=0, count=2):
    """Objects whose shapes lie `shift` pixels to the right of where their boxes say."""
    boxes = torch.tensor([[2.0, 2, 12, 12], [2, 20, 12, 30]])[:count]
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2) + torch.tensor([shift, 0])
    masks = torch.zeros(count, 32, 40, dtype=torch.uint8)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes.int().tolist()):
        mask[y1:y2, x1 + shift : x2 + shift] = 1
    return {
        "boxes": boxes,
        "labels": torch.tensor([1, 2])[:count],
        "scores": torch.tensor([0.9, 0.2])[:count],
        "masks": masks,
        "corners": corners,
        "keypoints": torch.cat([corners, torch.ones(count, 4, 1)], dim=2),
    }


@pytest.mark.parametrize("metric", [None, "voc07"])
@pytest.mark.parametrize("iou_type", FIELDS)
def test_every_detail_compares_the_shapes(iou_type, metric):
    found, truths = [objects(), objects(20), objects(count=0)], [objects()] * 2 + [objects(count=0)]
    images = [torch.zeros(3, 32, 40)] * 3
    result = evaluate(found, truths, ["a", "b"], metric, iou_type=iou_type, images=images)
    assert result.map == pytest.approx(6 / 11 if metric else 51 / 101)
    assert metric or result.metrics.keys() >= {"map", "map_50", "map_75"}
    assert result.confusion.tolist() == [[0, 1, 1], [1, 1, 0], [1, 0, 1]]
    assert result.curves["a"].recall.tolist() == [0.5, 0.5]
    assert result.worst(1)[0].position == 1 and result.plot_worst(3).width
    assert json.loads(result.to_json())["iou_type"] == iou_type and iou_type in str(result)
    assert evaluate(found, truths, ["a", "b"]).map == 1


@pytest.mark.parametrize("iou_type", FIELDS)
def test_shapes_follow_their_rows(iou_type):
    def per_class(found, **options):
        return evaluate(found, [objects()], ["a", "b"], iou_type=iou_type, **options).per_class

    assert per_class([objects()], rename={"a": None}) == {"b": 1}
    assert per_class([objects()], min_score=0.5) == {"a": 1, "b": 0}
    assert per_class([{"boxes": [], "labels": [], "scores": []}]) == {"a": 0, "b": 0}
    assert per_class([objects() | {"scores": [np.nan, 1]}]) == {"a": 0, "b": 1}
    file = io.BytesIO()
    torch.save(as_results([objects()], None, None, None, None), file)
    shown = torch.load(io.BytesIO(file.getvalue()))
    assert len(shown[0][FIELDS[iou_type]]) == 1 and per_class(shown) == {"a": 1, "b": 1}


@pytest.mark.parametrize(("iou_type", "field"), FIELDS.items())
def test_shapes_that_are_missing_or_do_not_fit_are_refused(iou_type, field):
    whole, metric = objects(), COCOMeanAP(3, iou_type=iou_type)
    without = {name: values for name, values in whole.items() if name != field}
    for found, truth, message in [
        (without, whole, f"not-scorable.*prediction.*{field}"),
        (whole, without, f"not-scorable.*target.*{field}"),
        (whole | {field: whole[field][:1]}, whole, "count-mismatch"),
        (whole | {field: whole[field][:, :3]}, whole, "not-scorable"),
        (whole | {field: whole[field].flatten(1)}, whole, "not-scorable"),
    ]:
        with pytest.raises(BatchError, match=message):
            metric.update([found], [truth])
    assert metric.compute()["map"] == -1


def test_soft_masks_are_kept_as_run_lengths():
    truth = objects() | {"masks": objects()["masks"].repeat_interleave(10, 1)}
    metric = COCOMeanAP(3, iou_type="segm")
    metric.update([truth | {"masks": truth["masks"][:, None] * 0.2 + 0.4}], [truth])
    metric.update([truth | {"masks": truth["masks"] * 1.3 - 1}], [truth])  # logits
    assert metric.to(torch.bfloat16).compute()["map"] == 1
    assert sum(rows.nbytes for state in metric.metric_state.values() for rows in state) < 4000


def test_a_collection_keeps_the_kinds_apart():
    metrics = MetricCollection({name: COCOMeanAP(3, iou_type=name) for name in ("bbox", *FIELDS)})
    metrics.update([objects(count=0)], [objects(count=0)])
    metrics.update([objects() | {"masks": objects(20)["masks"]}], [objects()])
    values = metrics.compute()
    assert [values[f"{name}_map"] for name in ("bbox", *FIELDS)] == [1, 0, 1, 1]


@pytest.mark.parametrize("process", [None, -1], ids=["hotcoco", "pycocotools"])
def test_sigmas(process, monkeypatch):
    monkeypatch.setattr(coco_backend, "_hotcoco_process", process)

    def scored(truth, **options):
        return evaluate([objects(1)], [truth], ["a", "b"], iou_type="keypoints", **options).map

    assert scored(objects()) == pytest.approx(0.3)  # the OKS is exp(-1 / 2), or 0.61
    assert scored(objects(), sigmas=[0.1] * 4) == pytest.approx(0.8)  # exp(-1 / 8), or 0.88
    without_visibility = objects()["keypoints"][..., :2] * torch.tensor([[1], [1], [0], [0]])
    assert scored(objects() | {"keypoints": without_visibility}) == pytest.approx(0.3)
    for options in ({"sigmas": [0.1]}, {"sigmas": [0.1, 0, 1, 1]}, {"sigmas": 0.1}):
        with pytest.raises((BatchError, ValueError), match="sigmas="):
            scored(objects(), **options)
    with pytest.raises(BatchError, match="not-scorable"):
        scored(objects() | {"keypoints": torch.zeros(2, 4, 3)})


def test_rotated_iou_is_shapelys():
    rng, square = np.random.default_rng(0), np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
    angles = rng.uniform(0, np.pi, 30)
    turns = np.moveaxis([[np.cos(angles), np.sin(angles)], [-np.sin(angles), np.cos(angles)]], 2, 0)
    boxes = (square * rng.uniform(1, 30, (30, 1, 2))) @ turns + rng.uniform(0, 50, (30, 1, 2))
    nested, touching = (
        (boxes + boxes.mean(1, keepdims=True)) / 2,
        boxes + boxes[:, 1:2] - boxes[:, :1],
    )
    ours = np.concatenate([boxes, boxes[:, ::-1], np.roll(boxes, 1, 1), nested, touching])
    truth = {"corners": boxes, "iscrowd": np.zeros(30)}
    overlaps = overlaps_with_truth({"corners": ours}, truth)
    left, right = shapely.polygons(ours)[:, None], shapely.polygons(boxes)
    shared = shapely.area(shapely.intersection(left, right))
    assert overlaps == pytest.approx(shared / shapely.area(shapely.union(left, right)), abs=1e-5)
    own = overlaps.reshape(5, 30, 30).diagonal(axis1=1, axis2=2).T
    assert own == pytest.approx(np.tile([1, 1, 1, 0.25, 0], (30, 1)), abs=1e-5)
    crossed = overlaps_with_truth({"corners": boxes[:, [0, 1, 3, 2]]}, truth)
    assert crossed.diagonal() == pytest.approx(1)


def test_upright_corners_score_as_their_boxes():
    rng, found, truths = np.random.default_rng(0), [], []
    for _ in range(6):
        starts = rng.uniform(0, 100, (8, 2))
        boxes = np.hstack([starts, starts + rng.uniform(15, 150, (8, 2))]).round(2)
        labels, rows = rng.integers(1, 3, 8), rng.integers(8, size=20)
        truths.append({"boxes": boxes, "labels": labels, "iscrowd": rng.random(8) < 0.2})
        guesses = boxes[rows] + rng.uniform(-6, 6, (20, 4)).round(2)
        found.append({"boxes": guesses, "labels": labels[rows], "scores": rng.random(20).round(1)})
    for one in found + truths:
        one["corners"] = one["boxes"][:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    upright, rotated = (
        COCOMeanAP(3, iou_type=name, max_detections=7)(found, truths)
        for name in ("bbox", "rotated")
    )
    torch.testing.assert_close(rotated, upright, atol=1e-6, rtol=0)
    assert 0.1 < rotated["map"] < 0.9


def test_keypoint_similarity_is_pycocotools(real):
    coco = COCO(real / "tiny_coco/annotations/person_keypoints_val2017.json")
    people = max(coco.imgToAnns.values(), key=len)
    assert {one["num_keypoints"] > 0 for one in people} == {True, False}
    points = np.array([one["keypoints"] for one in people], float).reshape(-1, 17, 3)
    guesses = points + np.random.default_rng(0).normal(0, 3, points.shape)
    image = people[0]["image_id"]
    rows = [
        {"image_id": image, "category_id": 1, "score": 1, "keypoints": one.ravel().tolist()}
        for one in guesses
    ]
    evaluation = COCOeval(coco, coco.loadRes(rows), "keypoints")
    evaluation.evaluate()
    truth = {
        "boxes": np.array([[x, y, x + w, y + h] for x, y, w, h in (one["bbox"] for one in people)]),
        "area": np.array([one["area"] for one in people]),
        "keypoints": points,
        "sigmas": COCO_SIGMAS,
    }
    overlaps = overlaps_with_truth({"keypoints": guesses}, truth)
    assert overlaps == pytest.approx(evaluation.ious[image, 1])


def test_results_files_hold_the_shapes():
    for _ in range(2):  # the file is known as one of ours
        write_coco_results([objects() | {"image_id": 1}], "results.json", [None, 5, 6])
    row = json.loads(Path("results.json").read_text())[1]
    encoded = coco_masks.encode(np.asfortranarray(objects()["masks"][1]))
    assert row["segmentation"] == {"size": [32, 40], "counts": encoded["counts"].decode()}
    assert row["keypoints"][:6] == [2, 20, 1, 12, 20, 1] and row["corners"][:4] == [2, 20, 12, 20]


def scores_of(shifts):
    values = {}
    for iou_type in FIELDS:
        metric = COCOMeanAP(3, iou_type=iou_type)
        for shift in shifts:
            found = objects(shift) | {"scores": [0.5, 0.5], "image_id": shift}
            metric.update([found], [objects() | {"image_id": shift}])
        values[iou_type] = {name: value.item() for name, value in metric.compute().items()}
    return values


def test_uneven_ranks_give_the_value_of_one_process(tmp_path):
    def scenario():
        rank = int(os.environ["RANK"])
        store = (tmp_path / "store").as_uri()
        torch.distributed.init_process_group("gloo", store, world_size=3, rank=rank)
        return scores_of([[5, 0, 2], [], [1]][rank])

    expected = scores_of([0, 1, 2, 5])
    assert all(0 < values["map"] < 1 for values in expected.values())
    assert run_ranks(scenario, 3) == [expected] * 3


def noisy(target, rng):
    """Some objects are missed and some found twice, and every shape is moved a little."""
    rows = rng.choice(len(target["boxes"]), len(target["boxes"]))
    found = {
        name: target[name][rows]
        for name in ("boxes", "labels", "masks", "keypoints")
        if name in target
    }
    sides = (found["boxes"][:, 2:] - found["boxes"][:, :2]).numpy()
    for mask, shift in zip(found.get("masks", ()), rng.normal(0, sides * 0.06).round().astype(int)):
        mask.copy_(mask.roll(shift.tolist(), (1, 0)))
    if "keypoints" in found:
        noise = rng.normal(0, sides[:, None] * 0.04, (len(rows), 17, 2))
        found["keypoints"][..., :2] += torch.tensor(noise)
    return found | {"scores": rng.random(len(rows)).round(2), "image_id": target["image_id"]}


@pytest.mark.parametrize(
    ("iou_type", "file"), [("segm", "instances"), ("keypoints", "person_keypoints")]
)
def test_map_is_that_of_pycocotools_on_the_files(real, iou_type, file, monkeypatch):
    dataset = read_dataset(real / "tiny_coco", "val", **{FIELDS[iou_type]: True})
    rng = np.random.default_rng(0)
    found = [noisy(dataset.target(i), rng) for i in range(len(dataset))]
    write_coco_results(found, "results.json", dataset.category_ids)
    rows = json.loads(Path("results.json").read_text())
    for row in rows:
        del row["bbox"]  # or pycocotools takes a detection's area from its box
    coco = COCO(real / f"tiny_coco/annotations/{file}_val2017.json")
    evaluation = COCOeval(coco, coco.loadRes(rows), iou_type)
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    for process in (coco_backend._hotcoco_process, -1):
        monkeypatch.setattr(coco_backend, "_hotcoco_process", process)
        values = list(evaluate(found, dataset, dataset.classes, iou_type=iou_type).metrics.values())
        assert values == pytest.approx(evaluation.stats[: len(values)].tolist(), abs=1e-6)
        assert 0.1 < values[0] < 0.9
