"""Write YOLO as Ultralytics lays it out: ``data.yaml``, ``images/train`` and ``labels/train``."""

import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from lit_collate.io.formats.base import FileWriter, OutputDataset, OutputImage
from lit_collate.io.locate.paths import stem_of
from lit_collate.io.split_names import is_other_split, role_of


def write(folder: Path, dataset: OutputDataset) -> None:
    for split in {image.split for image in dataset.images}:
        (folder / "labels" / split).mkdir(parents=True)
    for image in dataset.images:
        path = Path(folder, "labels", image.split, f"{stem_of(image.file)}.txt")
        path.write_text("".join(_rows(image)), "ascii")
    places = {}
    for split, images in dataset.by_split().items():
        place = f"images/{split}".rstrip("/")
        if any(image.split != split for image in images):  # some lie in another split's folder
            place = f"{split}.txt"
            (folder / place).write_text("".join(f"./{one.file}\n" for one in images), "utf-8")
        places[split or "train"] = _quoted(place)
    lines = [*_split_lines(places), "names:"]
    lines += [f"  {label}: {_quoted(name)}" for label, name in enumerate(dataset.classes)]
    (folder / "data.yaml").write_text("\n".join(lines) + "\n", "utf-8")


def _rows(image: OutputImage) -> Iterator[str]:
    height, width = image.size
    for label, (x1, y1, x2, y2) in zip(image.labels, image.boxes.tolist()):
        x, y = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height
        yield f"{label} {x:.8f} {y:.8f} {(x2 - x1) / width:.8f} {(y2 - y1) / height:.8f}\n"


def _has_key(split: str) -> bool:
    """Whether the YAML names a split. A name such as ``path`` could be a setting."""
    return bool(role_of(split)) or is_other_split(split)


def _split_lines(places: dict[str, str]) -> Iterator[str]:
    for split, place in places.items():
        if _has_key(split):
            yield f"{split}: {place}"
    if "train" in places and "val" not in places:
        yield "# There is no validation split. Ultralytics needs the key, so it repeats train."
        yield f"val: {places['train']}"


def _quoted(text: str) -> str:
    """Quote text, so that no parser takes ``yes`` or ``007`` for another type."""
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


WRITER = FileWriter(write, has_class_order=True, can_list=_has_key, holds_repeated_boxes=False)
