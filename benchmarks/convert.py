"""Converting COCO: how it scales, how other libraries compare, and whether Ultralytics agrees."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import large_sets
from benchmarks.timing import seconds_by_round, table
from lit_collate import read_dataset, write_dataset
from lit_collate.io.dataset import DetectionDataset

COUNTS = (10_000, 100_000)


def _ours(source: Path, format: str, scratch: Path) -> None:
    write_dataset(read_dataset(source), tempfile.mkdtemp(dir=scratch), format, images="link")


def _globox(source: Path, format: str, scratch: Path) -> None:
    """It writes only the annotations, and neither checks nor links the images."""
    from globox import AnnotationSet

    found, out = AnnotationSet.from_coco(source / "instances.json"), tempfile.mkdtemp(dir=scratch)
    if format == "voc":
        found.save_pascal_voc(out)
    else:
        found.save_yolo_v5(out, label_to_id={f"class {c}": c for c in range(80)})


def _supervision(source: Path, format: str, scratch: Path) -> None:
    """It writes only the annotations."""
    from supervision import DetectionDataset as Peer

    found = Peer.from_coco(str(source / "images"), str(source / "instances.json"))
    save = found.as_pascal_voc if format == "voc" else found.as_yolo
    save(annotations_directory_path=tempfile.mkdtemp(dir=scratch))


def ultralytics_error(dataset: DetectionDataset, out: Path) -> float:
    """Write YOLO, and give the largest distance in pixels to the boxes that Ultralytics reads."""
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    write_dataset(dataset, out, "yolo", images="link")
    data = check_det_dataset(str(out / "data.yaml"), autodownload=False)
    assert list(data["names"].values()) == dataset.classes[1:]
    ours = {Path(dataset.path(i)).name: dataset.target(i) for i in range(len(dataset))}
    folders = list({data[split] for split in ("train", "val", "test") if data.get(split)})
    theirs, worst = YOLODataset(folders, data=data, augment=False).labels, 0.0
    assert len(theirs) == len(ours)
    for image in theirs:
        target, (height, width) = ours[Path(image["im_file"]).name], image["shape"]
        centres, sizes = np.hsplit(image["bboxes"] * [width, height, width, height], 2)
        found = np.hstack([centres - sizes / 2, centres + sizes / 2, 1000 * (image["cls"] + 1)])
        wanted = np.column_stack([target["boxes"], 1000 * target["labels"]])
        for row in wanted:
            worst = max(worst, abs(found - row).max(axis=1).min())
    return worst


def run(data: Path, scratch: Path, rounds: int, counts: tuple[int, int] = COUNTS) -> None:
    sources = [large_sets.write(scratch / str(count), "coco", count) for count in counts]
    rows = []
    for format in ("yolo", "voc"):
        jobs = {
            "small": partial(_ours, sources[0], format, scratch),
            "globox": partial(_globox, sources[0], format, scratch),
            "supervision": partial(_supervision, sources[0], format, scratch),
            "large": partial(_ours, sources[1], format, scratch),
        }
        seconds = {name: min(own) for name, own in seconds_by_round(jobs, min(rounds, 2)).items()}
        ratio = seconds["large"] / seconds["small"]
        rows.append((format, *(f"{value:.2f} s" for value in seconds.values()), f"{ratio:.1f}"))
    small, large = (f"{count:,} images" for count in counts)
    table(("COCO to", small, "globox", "supervision", large, "Ratio"), rows)
    error = ultralytics_error(read_dataset(data), scratch / "for_ultralytics")
    table(("Opened by", "Largest difference"), [("Ultralytics", f"{error:.4f} px")])
