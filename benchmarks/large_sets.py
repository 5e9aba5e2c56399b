"""Large generated datasets, whose images are links to a few small files.

``python -m benchmarks.large_sets 100000`` times their first and second opening.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import table

BOXES_AN_IMAGE = 860_000 / 118_000

_OPEN = """
import sys, time
from lit_collate import read_dataset
start = time.perf_counter()
read_dataset(*sys.argv[1:])
print(time.perf_counter() - start)
"""


def write(folder: Path, format: str, count: int, polygons: bool = False) -> Path:
    """Write ``count`` images with COCO's density of boxes, and return the folder."""
    (images := folder / "images").mkdir(parents=True)
    names = [f"{i:012d}" for i in range(count)]
    for i, name in enumerate(names):
        if not i % 20_000:  # file systems limit the links to one file
            Image.new("RGB", (64, 48)).save(original := images / f"{name}.jpg")
        else:
            os.link(original, images / f"{name}.jpg")
    rng = np.random.default_rng(0)
    owners = np.sort(
        np.r_[0:count, rng.integers(count, size=round(count * BOXES_AN_IMAGE) - count)]
    )
    boxes = rng.uniform(2, 20, (len(owners), 4)).round(2)
    rows = list(zip(owners.tolist(), rng.integers(80, size=len(owners)).tolist(), boxes.tolist()))

    if format == "coco":
        outline = {"segmentation": [rng.uniform(0, 640, 48).round(2).tolist()]} if polygons else {}
        document = {
            "images": [
                {"id": i, "file_name": f"{n}.jpg", "width": 64, "height": 48}
                for i, n in enumerate(names)
            ],
            "annotations": [
                {
                    **outline,
                    "id": k,
                    "image_id": i,
                    "category_id": c,
                    "bbox": box,
                    "area": 99.5,
                    "iscrowd": 0,
                }
                for k, (i, c, box) in enumerate(rows)
            ],
            "categories": [{"id": c, "name": f"class {c}"} for c in range(80)],
        }
        (folder / "instances.json").write_text(json.dumps(document))
    elif format == "csv":
        lines = (
            f"{names[i]}.jpg,{x},{y},{x + w:.2f},{y + h:.2f},c{c}\n" for i, c, (x, y, w, h) in rows
        )
        (folder / "boxes.csv").write_text("".join(lines))
    else:
        texts = [""] * count
        for i, c, (x, y, w, h) in rows:
            corners = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
            xml = f"<object><name>c{c}</name><bndbox>{corners}</bndbox></object>"
            texts[i] += (
                xml
                if format == "voc"
                else f"{c} {x / 64 + 0.3:.6f} {y / 48 + 0.3:.6f} {w / 64:.6f} {h / 48:.6f}\n"
            )
        for name, text in zip(names, texts):
            path = images / f"{name}.{'xml' if format == 'voc' else 'txt'}"
            path.write_text(f"<annotation>{text}</annotation>" if format == "voc" else text)
    return folder


def _openings(folder: Path, *split: str) -> tuple[str, ...]:
    """Open a dataset twice, each time in a new process, starting from an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-W", "ignore", "-c", _OPEN, str(folder), *split]
        environment = os.environ | {"LIT_COLLATE_CACHE": cache}
        first, second = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
        size = sum(path.stat().st_size for path in Path(cache).iterdir())
    return f"{first:.2f}", f"{second:.2f}", f"{first / second:.1f}", f"{size / 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--format", choices=("voc", "coco", "yolo", "csv"), default="voc")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write(Path(scratch), args.format, args.count)
        rows = [
            ("All images", *_openings(folder)),
            ("`train`, of the automatic split", *_openings(folder, "train")),
        ]
        if args.format == "voc":
            (lists := folder / "ImageSets/Main").mkdir(parents=True)
            names = [path.stem for path in sorted(folder.glob("images/*.xml"))]
            for split, part in (("val", names[::5]), ("train", sorted({*names} - {*names[::5]}))):
                (lists / f"{split}.txt").write_text("\n".join(part))
            rows.append(("`train`, from a list", *_openings(folder, "train")))
    title = f"{args.count:,} {args.format.upper()} images"
    table((title, "First, s", "Second, s", "Ratio", "MB cached"), rows)


if __name__ == "__main__":
    main()
