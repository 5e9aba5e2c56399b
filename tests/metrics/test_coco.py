import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lit_collate import COCOMeanAP, DetectionCollate, read_dataset, write_coco_results


def by_pycocotools(truth, results):
    coco = COCO(str(truth))
    evaluation = COCOeval(coco, coco.loadRes(str(results)), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    return pytest.approx(evaluation.stats[:6].tolist(), abs=1e-6)


def test_padillas_detections(real):
    folder = real / "metrics/padilla_coco"
    dataset, rows = (
        read_dataset(folder / "ground_truth.json"),
        json.loads((folder / "detections.json").read_text()),
    )
    metric = COCOMeanAP(dataset.num_classes)
    for target in map(dataset.target, range(len(dataset))):
        own = [row for row in rows if row["image_id"] == target["image_id"]]
        found = {
            "boxes": [[x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in own)],
            "labels": [dataset.category_ids.index(row["category_id"]) for row in own],
            "scores": [row["score"] for row in own],
        }
        metric.update([found], [target])
    values = [value.item() for value in metric.compute().values()]
    assert values[:2] == pytest.approx([0.503647, 0.696973], abs=1e-6)
    assert values == by_pycocotools(folder / "ground_truth.json", folder / "detections.json")


def test_crowds_and_original_areas_through_a_cropped_batch(real):
    dataset, rng = read_dataset(real / "tiny_coco", "val"), np.random.default_rng(0)
    batch = DetectionCollate(96, "crop")(list(dataset))
    found = []
    for target in batch.to_torchvision()[1]:
        sides = (target["boxes"][:, 2:] - target["boxes"][:, :2]).repeat(1, 2)
        noise = torch.tensor(rng.uniform(-0.15, 0.15, sides.shape)).float()
        found.append(
            {**target, "boxes": target["boxes"] + sides * noise, "scores": rng.random(len(sides))}
        )
    found = batch.restore(found)
    metric = COCOMeanAP(dataset.num_classes)
    metric.update(found, batch.original_targets())
    write_coco_results(found, "results.json", dataset.category_ids)
    values = [value.item() for value in metric.compute().values()]
    assert values == by_pycocotools(
        real / "tiny_coco/annotations/instances_val2017.json", "results.json"
    )
    assert 0.1 < values[0] < 0.9


def test_no_detections_score_zero():
    metric = COCOMeanAP(2)
    metric.update(
        [{"boxes": [], "labels": [], "scores": []}], [{"boxes": [[0, 0, 9, 9]], "labels": [1]}]
    )
    assert metric.compute()["map"] == 0
