"""A record in Detectron2's standard format, which names its image file."""

from collections.abc import Mapping
from typing import Any

from lit_collate.inputs.sample_forms import base
from lit_collate.structures.arrays import as_array
from lit_collate.structures.boxes import to_xyxy

_BOX_MODES = {0: "xyxy", 1: "xywh", 2: "xyxyn", 3: "xywhn"}  # BoxMode; 4 is a rotated box


def _matches(raw: object) -> bool:
    if not isinstance(raw, Mapping) or "file_name" not in raw:
        return False
    rows: Any = raw.get("annotations", None if "image" in raw else [])
    return base.is_records(rows) and all("bbox_mode" in row for row in rows)


def _split(raw: Mapping[str, Any]) -> base.SampleParts:
    target, size, rows = dict(raw), base.declared_size(raw), raw.get("annotations")
    image = target.pop("image", base.ImageFile(raw["file_name"], upright=True))
    if rows is None:
        return base.SampleParts(image, target, labelled=False)
    target["boxes"] = [_corners(row, size) for row in rows]
    target["labels"] = [row["category_id"] for row in rows]
    target["iscrowd"] = [bool(row.get("iscrowd")) for row in rows]
    return base.SampleParts(
        image, target, states_format=True, counts_from_zero=True, declared_size=size
    )


def _corners(row: Mapping[str, Any], size: Any) -> Any:
    if (box_format := _BOX_MODES.get(int(row["bbox_mode"]))) is None:
        raise ValueError("its boxes are rotated")
    return to_xyxy(as_array([row["bbox"]]).astype(float), box_format, size)[0]


FORM = base.SampleForm(_matches, _split)
