"""COCO's mAP on generated detections: `COCOMeanAP`, from update to result, against pycocotools."""

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.timing import median_seconds, table
from lit_collate import COCOMeanAP

IMAGES, CLASSES, OBJECTS, DETECTIONS = 500, 80, 7, 100


def _image(rng: np.random.Generator) -> tuple[dict[str, Any], dict[str, Any]]:
    """Every detection lies near an object, and a third of them have its class."""
    corners = rng.integers(0, 400, (OBJECTS, 2))
    boxes = np.hstack([corners, corners + rng.integers(20, 200, (OBJECTS, 2))]).astype(float)
    labels, rows = rng.integers(1, CLASSES + 1, OBJECTS), rng.integers(OBJECTS, size=DETECTIONS)
    guesses = rng.integers(1, CLASSES + 1, DETECTIONS)
    found = {
        "boxes": boxes[rows] + rng.integers(-8, 9, (DETECTIONS, 4)),
        "labels": np.where(rng.random(DETECTIONS) < 1 / 3, labels[rows], guesses),
        "scores": rng.random(DETECTIONS),
    }
    tensors = {name: torch.tensor(values) for name, values in found.items()}
    return tensors, {"boxes": torch.tensor(boxes), "labels": torch.tensor(labels)}


def _as_coco(images: tuple[dict[str, Any], ...]) -> COCO:
    rows: list[dict[str, Any]] = []
    for image, one in enumerate(images):
        scores = one.get("scores", one["labels"]).tolist()
        for (x, y, x2, y2), label, score in zip(one["boxes"].tolist(), one["labels"], scores):
            box = {"bbox": [x, y, x2 - x, y2 - y], "area": (x2 - x) * (y2 - y), "iscrowd": 0}
            ids = {"id": len(rows) + 1, "image_id": image, "category_id": int(label)}
            rows.append({**ids, **box, "score": score})
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in range(1, CLASSES + 1)],
        "annotations": rows,
    }
    coco.createIndex()
    return coco


def run(data: Path, scratch: Path, rounds: int) -> None:
    rng, results = np.random.default_rng(0), {}
    found, targets = zip(*(_image(rng) for _ in range(IMAGES)))

    def ours() -> None:
        metric = COCOMeanAP(CLASSES + 1)
        metric.update(found, targets)
        results["lit-collate"] = float(metric.compute()["map"])

    def theirs() -> None:
        evaluation = COCOeval(truth, detections, "bbox")
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
        results["pycocotools"] = evaluation.stats[0]

    with contextlib.redirect_stdout(io.StringIO()):
        truth, detections = _as_coco(targets), _as_coco(found)
        seconds = median_seconds({"lit-collate": ours, "pycocotools": theirs}, rounds)
    rows = [(name, f"{value:.2f}", f"{results[name]:.8f}") for name, value in seconds.items()]
    table((f"{IMAGES} images", "Seconds", "mAP"), rows)
