"""A dataset packed for streaming: one LitData dataset per split, and a manifest.

Each item is ``{"image": the file's bytes, "lit_collate": its annotations as JSON}``.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_collate.io.dataset import IndexSubset
from lit_collate.io.images import decode_bytes
from lit_collate.io.splits import canonical_split
from lit_collate.problems.arguments import import_extra
from lit_collate.problems.errors import DatasetError
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.sample import Sample

VERSION = 1
MANIFEST = "lit-collate.json"

PACKED_KEY = "lit_collate"
"""Where an item of a packed dataset keeps its annotations."""


class PackedSplit(NamedTuple):
    folder: str
    images: int
    labelled: bool
    category_ids: list[int | str | None]


class Manifest(NamedTuple):
    classes: list[str]
    splits: dict[str, PackedSplit]

    def write(self, folder: Path) -> None:
        splits = {name: split._asdict() for name, split in self.splits.items()}
        document = {"version": VERSION, "classes": self.classes, "splits": splits}
        (folder / MANIFEST).write_text(json.dumps(document, indent=1), encoding="utf-8")


def read_manifest(folder: object) -> Manifest | None:
    """None for anything but a packed folder."""
    if not isinstance(folder, str | os.PathLike) or not Path(folder, MANIFEST).is_file():
        return None
    path = Path(folder, MANIFEST)
    try:
        document = json.loads(path.read_bytes())
        if document["version"] <= VERSION:
            splits = {name: PackedSplit(**split) for name, split in document["splits"].items()}
            return Manifest(document["classes"], splits)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DatasetError(f"{path} is damaged ({error!r}). Pack the dataset again.") from None
    raise DatasetError(f"{path} comes from a newer lit-collate. Upgrade to open it.")


def open_split(folder: Path, manifest: Manifest, split: str, names: list[str] | None) -> Any:
    """A ``StreamingDataset``, with ``classes`` and ``category_ids``. ``names`` reorders those."""
    if (packed := manifest.splits.get(canonical_split(split))) is None:
        raise DatasetError(f"{folder} has no split {split!r}. It has {', '.join(manifest.splits)}.")
    dataset = import_extra("litdata", "litdata").StreamingDataset(str(folder / packed.folder))
    ids = dict(zip(manifest.classes, packed.category_ids))
    dataset.classes = manifest.classes if names is None else [manifest.classes[0], *names]
    if missing := [name for name in manifest.classes if name not in dataset.classes]:
        raise DatasetError(f"classes= lacks {missing[:10]}, which {folder} was packed with.")
    dataset.category_ids = [ids.get(name) for name in dataset.classes]
    return dataset


def pack_item(images: IndexSubset, i: int) -> dict[str, bytes | str]:
    index, row, target = images.index, images.rows[i], dict[str, Any](images.target(i))
    image_id, labels = target.pop("image_id"), target.pop("labels").tolist()
    annotations = {
        "version": VERSION,
        "id": image_id,
        "file": index.paths.text(row),
        "size": index.size(row),
        "exif": index.exif,
        "labelled": bool(index.labelled[row]),
        "labels": labels,
        "names": [index.classes[label] for label in labels],
        "boxes": target.pop("boxes").tolist(),
        "fields": {name: values.tolist() for name, values in target.items()},
    }
    return {"image": Path(images.path(i)).read_bytes(), PACKED_KEY: json.dumps(annotations)}


def is_packed_item(item: object) -> bool:
    return isinstance(item, Mapping) and PACKED_KEY in item


def unpack_item(item: Any, target_size: Size | None, mode: Mode) -> tuple[Sample, list[str]]:
    """The sample, and the class name of each of its boxes."""
    known = json.loads(item[PACKED_KEY])
    name = f"The packed image {known['file']}"
    if known["version"] > VERSION:
        raise DatasetError(f"{name} comes from a newer lit-collate. Upgrade to open it.")
    declared = known["size"][0], known["size"][1]
    image, size = decode_bytes(
        bytes(item["image"]), name, known["exif"], declared, target_size, mode
    )
    fields = {
        key: np.array(values, np.float32 if key == "area" else bool)
        for key, values in known["fields"].items()
    }
    boxes = np.array(known["boxes"], np.float32).reshape(-1, 4)
    record = SampleRecord(known["id"], None, known["labelled"])
    labels, meta = np.array(known["labels"], np.int64), {"image_id": record.id}
    return Sample(image, size, boxes, labels, fields, meta, record), known["names"]
