"""A list of COCO's annotations: torchvision's ``CocoDetection``, or a key ``annotations``."""

from typing import Any

from lit_collate.inputs.sample_forms import base


def _annotations(raw: Any) -> Any:
    if base.is_tuple(raw, 2) and isinstance(raw[1], list):
        return raw[1]
    return base.target_dict(raw).get("annotations")


def _matches(raw: object) -> bool:
    rows = _annotations(raw)
    return base.is_records(rows) and all("bbox" in row and "category_id" in row for row in rows)


def _split(raw: Any) -> base.SampleParts:
    rows = _annotations(raw)
    image, target = base.image_and_target(raw)
    target = target or {"target": rows}
    target["boxes"] = [row["bbox"] for row in rows]
    target["labels"] = [row["category_id"] for row in rows]
    target["iscrowd"] = [bool(row.get("iscrowd")) for row in rows]
    if all(row.get("area") is not None for row in rows):
        target["area"] = [row["area"] for row in rows]
    if len(rows) and "image_id" in rows[0]:
        target.setdefault("image_id", rows[0]["image_id"])
    size, columns = base.declared_size(target), base.as_columns(rows)
    return base.SampleParts(image, target, box_format="xywh", declared_size=size, columns=columns)


FORM = base.SampleForm(_matches, _split)
