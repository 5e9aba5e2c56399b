"""Our own forms, with ``boxes`` and ``labels`` in a dict or a tuple; and samples with neither."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lit_collate.inputs.sample_forms.base import (
    SampleForm,
    SampleParts,
    image_and_target,
    is_tuple,
    target_dict,
)
from lit_collate.structures.carrier import RECORD_KEY, attach_records, find_record
from lit_collate.structures.record import BatchRecords


def _split_dict(raw: object) -> SampleParts:
    image, target = image_and_target(raw)
    is_bare = isinstance(raw, Mapping) and not target.keys() - {RECORD_KEY}
    return SampleParts(image, target, labelled=not is_bare)


def _has_dict(raw: Any) -> bool:
    return bool(target_dict(raw)) or (is_tuple(raw, 2) and isinstance(raw[1], Mapping))


def _split_triple(raw: Sequence[Any]) -> SampleParts:
    image, boxes, labels = raw
    target = {"boxes": boxes, "labels": labels, **_record_on(boxes), **_record_on(image)}
    return SampleParts(image, target)


def _join_triple(raw: object, image: object, target: dict[str, Any]) -> object:
    return image, _with_record(target["boxes"], target), target["labels"]


def _split_unlabelled(raw: Any) -> SampleParts:
    image, *rest = raw if isinstance(raw, tuple | list) else [raw]
    target = {"target": rest[0]} if rest else {}
    return SampleParts(image, target | _record_on(image), labelled=False)


def _join_unlabelled(raw: object, image: object, target: dict[str, Any]) -> object:
    image = _with_record(image, target)
    return (image, *raw[1:]) if isinstance(raw, tuple | list) else image


def _with_record(carrier: object, target: dict[str, Any]) -> object:
    """With no dict to hold it, the record is attached. An array cannot hold one."""
    if not isinstance(carrier, np.ndarray):
        attach_records(BatchRecords([target[RECORD_KEY]]), carrier)
    return carrier


def _record_on(carrier: object) -> dict[str, Any]:
    record = find_record(carrier)
    return {} if record is None else {RECORD_KEY: record}


BOXES_IN_A_DICT = SampleForm(lambda raw: "boxes" in target_dict(raw), _split_dict)
IMAGE_BOXES_LABELS = SampleForm(
    matches=lambda raw: is_tuple(raw, 3), split=_split_triple, join=_join_triple
)
NO_BOXES_IN_A_DICT = SampleForm(_has_dict, _split_dict)
UNLABELLED = SampleForm(
    matches=lambda raw: is_tuple(raw, 1, 2) or not isinstance(raw, tuple | list | Mapping),
    split=_split_unlabelled,
    join=_join_unlabelled,
)
