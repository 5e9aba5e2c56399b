"""Ultralytics' dict: YOLO's rows, as the columns ``batch_idx``, ``cls`` and ``bboxes``."""

from collections.abc import Mapping
from typing import Any

from lit_collate.inputs import batch_view as base
from lit_collate.inputs.annotations import COUNT_MISMATCH
from lit_collate.inputs.batch_forms.yolo_rows import add_rows
from lit_collate.problems.codes import make_problem

_COLUMNS = ("batch_idx", "cls", "bboxes")


def _matches(batch: object) -> bool:
    targets = base.targets_of(batch)
    return isinstance(targets, Mapping) and all(name in targets for name in _COLUMNS)


def _inspect(batch: Any) -> base.BatchView | None:
    images, targets = base.batch_parts(batch)[:2]
    if (view := base.view_images(images)) is None:
        return None
    view.add_ids(targets.get("im_file"))
    numbers, classes, boxes = (base.as_plain_tensor(targets[name]) for name in _COLUMNS)
    if boxes.shape[1:] == (5,):  # rotated boxes
        view.problems.append(make_problem("not-checked", "part", where="['bboxes']"))
    elif numbers.numel() == classes.numel() == len(boxes):
        add_rows(view, numbers.reshape(-1), classes.reshape(-1), boxes)
    else:
        lengths = {name: len(targets[name]) for name in _COLUMNS}
        view.problems.append(
            COUNT_MISMATCH.error(
                f"the batch's columns have the lengths {lengths}. Filter all with the same mask."
            )
        )
    return view


FORM = base.BatchForm(_matches, _inspect)
