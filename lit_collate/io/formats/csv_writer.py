"""Write ``annotations.csv`` in TensorFlow's columns, and the classes' order in ``classes.csv``."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lit_collate.io.formats.base import FLAGS, FileWriter, OutputDataset
from lit_collate.io.formats.table_cells import as_text_cell


def write(folder: Path, dataset: OutputDataset) -> None:
    names = [as_text_cell(name) for name in dataset.classes]
    labels = ([name, label] for label, name in enumerate(names))
    _write_rows(folder / "classes.csv", [["class", "label"], *labels])
    _write_rows(folder / "annotations.csv", _rows(dataset, names))


def _rows(dataset: OutputDataset, names: list[str]) -> Iterator[Sequence[object]]:
    """Yield the header, a row for each box, and one with a blank box for each empty image."""
    has_splits = any(image.split for image in dataset.images)
    is_rotated = "corners" in dataset.shapes
    corners = [f"{axis}{number}" for number in "1234" for axis in "xy"]
    box_columns = ["class", *(corners if is_rotated else ["xmin", "ymin", "xmax", "ymax"])]
    box_columns += ["score" if field == "scores" else field for field in dataset.fields]
    yield ["filename", "width", "height", *box_columns, *(["split"] if has_splits else [])]
    for image in dataset.images:
        start = [as_text_cell(image.file), image.size[1], image.size[0]]
        end = [as_text_cell(image.split)] if has_splits else []
        fields = [image.fields[field] for field in dataset.fields]
        boxes = image.shapes["corners"].reshape(-1, 8) if is_rotated else image.boxes
        for label, box, *values in zip(image.labels, boxes.tolist(), *fields):
            yield [*start, names[label], *box, *values, *end]
        if not image.labels:
            yield [*start, *[""] * len(box_columns), *end]


def _write_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    # Without a byte-order mark, Excel does not read the file as UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(rows)


WRITER = FileWriter(write, fields=(*FLAGS, "scores"), has_class_order=True, shapes=(("corners",),))
