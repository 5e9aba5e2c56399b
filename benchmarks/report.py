"""The size of the HTML report, and the time that it takes, on large datasets."""

import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks import large_sets
from benchmarks.timing import table
from lit_collate import Problem, Report, audit
from lit_collate.viz.drawing import as_pil
from lit_collate.viz.illustrations import (
    MAX_ILLUSTRATIONS,
    THUMBNAIL,
    Illustration,
    ShownBox,
    ShownImage,
)

IMAGES, CLASSES, PROBLEMS = 100_000, 20_000, 30


def at_its_worst(report: Report) -> Report:
    """Add many classes, and many problems with crowded images of noise, as large JPEGs."""
    assert report.distributions
    noise = torch.randint(256, (3, *THUMBNAIL), dtype=torch.uint8)
    corners = np.random.default_rng(0).uniform(0, THUMBNAIL[0], (1000, 4)).tolist()
    boxes = [ShownBox(box, "class", "label" if i % 2 else "fault") for i, box in enumerate(corners)]
    image = ShownImage.of_image("noise.jpg", as_pil(noise), boxes)
    examples = tuple(f"{'folder/' * 20}{i}.jpg" for i in range(100))
    problems = [
        Problem(f"kind-{i}", "warning", f"Found {i}.", 100, examples) for i in range(PROBLEMS)
    ]
    shown = [Illustration(text, [image]) for text in examples[:MAX_ILLUSTRATIONS]]
    counts = {f"class {i}": 1 + i for i in range(CLASSES)}
    by_split = dict.fromkeys(("train", "val", "test"), counts)
    return replace(
        report,
        class_counts=counts,
        problems=problems,
        illustrations={problem.message: shown for problem in problems},
        distributions=replace(report.distributions, classes=by_split),
    )


def run(data: Path, scratch: Path, rounds: int) -> None:
    large = audit(large_sets.write(scratch, "coco", IMAGES), size=16)
    reports = {
        data.name: audit(data, size=320),
        f"{IMAGES:,} images": large,
        f"{CLASSES:,} classes, {PROBLEMS} problems, noise": at_its_worst(large),
    }
    rows = []
    for name, report in reports.items():
        start = time.perf_counter()
        megabytes = len(report.to_html().encode()) / 1e6
        rows.append((name, f"{megabytes:.2f}", f"{time.perf_counter() - start:.1f}"))
    table(("Report", "MB", "Seconds for the HTML"), rows)
