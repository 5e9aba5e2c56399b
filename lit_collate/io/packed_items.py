"""One item of a pack: ``{"image": the file's bytes, "lit_collate": its annotations as JSON}``."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lit_collate.io.images import decode_bytes
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.manifest import VERSION, from_newer_release
from lit_collate.io.samples import image_tensor
from lit_collate.structures.boxes import starts_as_speck
from lit_collate.structures.fields import SHAPE_FIELDS, box_field
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.masks import Mask, Polygons, RunLengths, mask_rows
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.sample import Sample

PACKED_KEY = "lit_collate"
"""Where an item keeps its annotations."""


def pack_item(images: IndexSubset, i: int) -> dict[str, bytes | str]:
    index, row, fields = images.index, images.rows[i], dict[str, Any](images.annotations(i))
    image_id, boxes, labels = (fields.pop(name) for name in ("image_id", "boxes", "labels"))
    annotations = {
        "version": VERSION,
        "id": image_id,
        "file": index.paths.text(row),
        "size": index.size(row),
        "exif": index.exif,
        "labelled": bool(index.labelled[row]),
        "labels": labels.tolist(),
        "names": [index.classes[label] for label in labels],
        "boxes": boxes.tolist(),
        "fields": {name: _pack_field(name, rows) for name, rows in fields.items()},
        "row_shapes": {name: rows.shape[1:] for name, rows in fields.items() if rows.ndim > 1},
        "flip_pairs": index.flip_pairs,
        "has_stray_speck": starts_as_speck(boxes) and images.has_ordinary_neighbours(i),
    }
    return {"image": Path(images.path(i)).read_bytes(), PACKED_KEY: json.dumps(annotations)}


def is_packed_item(item: object) -> bool:
    return isinstance(item, Mapping) and PACKED_KEY in item


def unpack_item(
    item: Any, target_size: Size | None, mode: Mode, shapes: Collection[str] = SHAPE_FIELDS
) -> tuple[Sample, list[str]]:
    """Decode an item to a sample, and give the class name of each of its boxes.

    Of its masks, keypoints and corners, the sample gets those that ``shapes`` names.
    """
    known = json.loads(item[PACKED_KEY])
    name = f"The packed image {known['file']}"
    if known["version"] > VERSION:
        raise from_newer_release(name)
    declared = known["size"][0], known["size"][1]
    pixels, size = decode_bytes(
        bytes(item["image"]), name, known["exif"], declared, target_size, mode
    )
    fields = {
        key: _unpack_field(key, rows, known.get("row_shapes", {}).get(key, ()), declared)
        for key, rows in known["fields"].items()
        if key in shapes or key not in SHAPE_FIELDS
    }
    boxes = np.array(known["boxes"], np.float32).reshape(-1, 4)
    record = SampleRecord(known["id"], None, known["labelled"])
    record.has_stray_speck = known.get("has_stray_speck", False)
    labels, meta = np.array(known["labels"], np.int64), {"image_id": record.id}
    sample = Sample(image_tensor(pixels), size, boxes, labels, fields, meta, record)
    if (pairs := known.get("flip_pairs")) is not None:
        sample.flip_pairs = tuple(map(tuple, pairs))
    return sample, known["names"]


def _pack_field(name: str, rows: np.ndarray) -> list[object]:
    return list(map(_pack_mask, rows)) if name == "masks" else rows.tolist()


def _unpack_field(name: str, rows: list[Any], row_shape: list[int], size: Size) -> np.ndarray:
    if name == "masks":
        return mask_rows(_unpack_mask(mask, size) for mask in rows)
    return np.array(rows, box_field(name).dtype or bool).reshape(len(rows), *row_shape)


def _pack_mask(mask: Polygons | RunLengths) -> dict[str, object]:
    if isinstance(mask, RunLengths):
        return {"counts": mask.counts.tolist()}
    return {"polygons": [part.ravel().tolist() for part in mask.parts]}


def _unpack_mask(mask: dict[str, Any], size: Size) -> Mask:
    if "counts" in mask:
        return RunLengths(size, np.array(mask["counts"], np.int64))
    return Polygons(size, [np.array(part, float).reshape(-1, 2) for part in mask["polygons"]])
