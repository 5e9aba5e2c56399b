"""Write YOLO as Ultralytics lays it out: ``data.yaml``, ``images/train`` and ``labels/train``."""

import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from lit_collate.io.formats.base import FileWriter, OutputDataset, OutputImage
from lit_collate.io.locate.paths import stem_of
from lit_collate.io.split_names import is_other_split, role_of


def write(folder: Path, dataset: OutputDataset) -> None:
    splits = dataset.by_split()
    for split, images in splits.items():
        (labels := folder / "labels" / split).mkdir(parents=True)
        for image in images:
            (labels / f"{stem_of(image.file)}.txt").write_text("".join(_rows(image)), "ascii")
    lines = [*_split_lines(list(splits)), "names:"]
    lines += [f"  {label}: {_quoted(name)}" for label, name in enumerate(dataset.classes)]
    (folder / "data.yaml").write_text("\n".join(lines) + "\n", "utf-8")


def _rows(image: OutputImage) -> Iterator[str]:
    height, width = image.size
    for label, (x1, y1, x2, y2) in zip(image.labels, image.boxes):
        x, y = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height
        yield f"{label} {x:.8f} {y:.8f} {(x2 - x1) / width:.8f} {(y2 - y1) / height:.8f}\n"


def _split_lines(splits: list[str]) -> Iterator[str]:
    """Name the splits' folders. A name such as ``path`` could be a setting, and gets no key."""
    folders = {split or "train": _quoted(f"images/{split}".rstrip("/")) for split in splits}
    for split, folder in folders.items():
        if role_of(split) or is_other_split(split):
            yield f"{split}: {folder}"
    if "train" in folders and "val" not in folders:
        yield "# There is no validation split. Ultralytics needs the key, so it repeats train."
        yield f"val: {folders['train']}"


def _quoted(text: str) -> str:
    """Quote text, so that no parser takes ``yes`` or ``007`` for another type."""
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


WRITER = FileWriter(write, has_class_order=True)
