"""How many wrong labels the audit ranks first, with a pretrained DETR on Pascal VOC's test split.

Run ``python -m benchmarks.label_review VOC``. The model runs once, unless ``--detections`` names a
table of its detections with the columns image_id, class, score, x1, y1, x2 and y2.
"""

import argparse
import csv
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lit_collate as lc
from lit_collate.checks.label_review import review_labels
from lit_collate.io.dataset import DetectionDataset
from lit_collate.io.index.findings import Findings
from lit_collate.io.index.index import Index
from lit_collate.io.read import ReadOptions, read_index
from lit_collate.models.training_record import TrainingRecord
from lit_collate.structures.classes import ClassMap

DAMAGED_SHARE, SEEDS = 0.05, range(10)
COLUMNS = ("x1", "y1", "x2", "y2", "score")


class Replay:
    """Gives the same detections for every damaged copy of the labels."""

    detector_adapter = None

    def __init__(self, tables: list[list[list[float]]], classes: ClassMap) -> None:
        """Each image's table has a row of `COLUMNS` and the label for each detection."""
        self.tables = [torch.tensor(table).reshape(-1, 6) for table in tables]
        self.training_record = TrainingRecord(classes)

    def predict(self, images: DetectionDataset, *, min_score: float) -> list[Any]:
        kept = (table[table[:, 4] >= min_score] for table in self.tables)
        return [{"boxes": t[:, :4], "scores": t[:, 4], "labels": t[:, 5].long()} for t in kept]


def read_detections(file: Path, test: DetectionDataset) -> list[list[list[float]]]:
    tables = defaultdict(list)
    for row in csv.DictReader(file.read_text("utf-8").splitlines()):
        label = test.classes.index(row["class"])
        tables[row["image_id"]].append([*(float(row[name]) for name in COLUMNS), label])
    return [tables[test.target(i)["image_id"]] for i in range(len(test))]


def detect(test: DetectionDataset) -> list[list[list[float]]]:
    from examples.detr_voc import load_model

    model = lc.DetectionModule(load_model("facebook/detr-resnet-50", test.classes[1:]))
    return [
        [
            [*box, score, test.classes.index(name)]
            for box, score, name in zip(one["boxes"].tolist(), one["scores"].tolist(), one["names"])
            if name in test.classes
        ]
        for one in model.predict(test, min_score=0.05, size=512, batch_size=4)
    ]


def damage(index: Index, rows: np.ndarray, removed: float, rng: np.random.Generator) -> Index:
    """Remove or relabel one box in each row. It may be any box, also a difficult one."""
    labels, is_kept = index.labels.copy(), np.ones(len(index.labels), bool)
    for row in rows:
        box = rng.integers(index.offsets[row], index.offsets[row + 1])
        if rng.random() < removed:
            is_kept[box] = False
        else:
            labels[box] = rng.choice(np.setdiff1d(range(1, len(index.classes)), labels[box]))
    return replace(
        index,
        offsets=np.concatenate([[0], is_kept.cumsum()])[index.offsets],
        boxes=index.boxes[is_kept],
        labels=labels[is_kept],
        fields={name: values[is_kept] for name, values in index.fields.items()},
    )


def share_found(index: Index, rows: np.ndarray, model: Replay, removed: float, seed: int) -> float:
    rng = np.random.default_rng(seed)
    chosen = rng.choice(rows, round(DAMAGED_SHARE * len(rows)), replace=False)
    scores, _ = review_labels(damage(index, chosen, removed, rng), rows, model, Findings())
    top_tenth = list(scores)[: len(rows) // 10]
    return float(np.mean([index.path(row) in top_tenth for row in chosen]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of Pascal VOC 2007")
    parser.add_argument("--detections", type=Path)
    args = parser.parse_args()
    index = read_index(args.data, ReadOptions())
    test = DetectionDataset(index, rows := index.splits["test"], [])
    tables = read_detections(args.detections, test) if args.detections else detect(test)
    model = Replay(tables, ClassMap.by_label(index.classes))
    print("| Damage | In the top tenth | Range over the seeds |\n| --- | --- | --- |")
    for name, removed in (("Removed or relabelled", 0.5), ("Removed", 1), ("Relabelled", 0)):
        shares = [share_found(index, rows, model, removed, seed) for seed in SEEDS]
        print(f"| {name} | {np.mean(shares):.0%} | {min(shares):.0%} to {max(shares):.0%} |")
    scores, _ = review_labels(index, rows, model, Findings())
    suspects = sum(score >= 0.5 for score in scores.values())
    print(f"\nChance gives 10%. Undamaged, {suspects} of the {len(rows)} images are suspects.")


if __name__ == "__main__":
    main()
