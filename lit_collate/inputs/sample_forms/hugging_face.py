"""A row of a Hugging Face dataset, with its ``objects`` as columns or as a list."""

from collections.abc import Mapping
from typing import Any

from lit_collate.inputs.sample_forms import base

BOX_KEYS = ("bbox", "bboxes", "boxes")
LABEL_KEYS = ("category", "categories", "category_id", "label", "labels", "class", "class_id")
_FIELDS = {"area": "area", "iscrowd": "iscrowd", "is_crowd": "iscrowd", "difficult": "difficult"}


def _columns(raw: object) -> Mapping[str, Any]:
    objects = base.target_dict(raw).get("objects", "absent")
    objects = [] if objects is None else objects
    if base.is_records(objects):
        return base.as_columns(objects) or {"bbox": [], "category": []}
    return objects if isinstance(objects, Mapping) else {}


def _split(raw: Any) -> base.SampleParts:
    image, target = base.image_and_target(raw)
    columns = _columns(raw)
    for name, keys in (("boxes", BOX_KEYS), ("labels", LABEL_KEYS)):
        target[name] = next((columns[key] for key in keys if key in columns), None)
    target |= {name: columns[key] for key, name in _FIELDS.items() if key in columns}
    if isinstance(image, Mapping):  # a column of Image(decode=False)
        image = base.ImageFile(image["bytes"] or image["path"], upright=True)
    size = base.declared_size(target)
    return base.SampleParts(
        image, target, box_format="xywh", counts_from_zero=True, declared_size=size, columns=columns
    )


FORM = base.SampleForm(lambda raw: any(key in _columns(raw) for key in BOX_KEYS), _split)
