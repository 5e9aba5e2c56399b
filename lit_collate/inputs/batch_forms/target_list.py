"""torchvision's ``(images, targets)``, with one dict per image."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lit_collate.inputs import batch_view as base
from lit_collate.inputs.annotations import COUNT_MISMATCH
from lit_collate.inputs.batch_view import IMAGE_SIZE, NOT_CHECKED
from lit_collate.problems.codes import Problem
from lit_collate.problems.messages import plural
from lit_collate.structures.batch import records_of
from lit_collate.structures.fields import BOX_FIELDS
from lit_collate.structures.record import plain_id


def _matches(batch: object) -> bool:
    return _are_targets(base.targets_of(batch))


def _are_targets(targets: Any) -> bool:
    return base.is_list_of_dicts(targets) and any(base.first_key(t, base.BOX_KEYS) for t in targets)


def _inspect(batch: object) -> base.BatchView | None:
    images, targets, *rest = base.batch_parts(batch)
    view = base.view_images(images)
    if view is None or not view.has_one_per_image(targets):
        return view
    for position, part in enumerate(rest, 2):
        if _are_targets(part):
            view.problems.append(
                NOT_CHECKED.warning(
                    f"only the first targets were checked: part {position} of the batch has boxes "
                    "too. Pass that part with its images to check_batch in your step.",
                    cause="more targets",
                )
            )
    view.add_ids([plain_id(target.get("image_id")) for target in targets])
    for sample, target in zip(view.samples, targets):
        sample.target = target
        if (key := base.first_key(target, base.BOX_KEYS)) is None:
            continue
        if key in base.KEYS_OF_NO_FORMAT:
            view.unsure_of = f"[{key!r}]"
        base.set_boxes(sample, target[key], base.first_value(target, base.LABEL_KEYS))
        sample.problems += field_problems(sample, target)
    records = records_of((None, targets))
    if records and all(record.describes(target) for record, target in zip(records, targets)):
        view.add_origins(records)
    return view


def field_problems(sample: base.SampleView, target: Mapping[str, Any]) -> Iterator[Problem]:
    if (boxes := sample.box_numbers()) is None:
        return
    if sample.labels is None:
        for key in target.keys() - {*base.BOX_KEYS, *BOX_FIELDS, "image_id", "size", "orig_size"}:
            values = base.as_plain_tensor(target[key])
            if getattr(values, "shape", None) == (len(boxes),) and values.dtype == torch.int64:
                yield NOT_CHECKED.warning(
                    f"the boxes were checked, and no labels were: they may be under {key!r}. Give "
                    'them under "labels".',
                    sample.ref,
                    cause="labels",
                )
    for name in ("masks", "keypoints"):
        shape = tuple(getattr(target.get(name), "shape", ()))
        if len(shape) == 3 and shape[0] != len(boxes):
            yield COUNT_MISMATCH.error(
                f"{sample.ref} has {plural(len(boxes), 'box')} and {plural(shape[0], 'row')} of "
                f'"{name}". Filter every per-box field with the same mask as the boxes.',
                sample.ref,
            )
        elif len(shape) == 3 and name == "masks" and shape[0] and shape[1:] != sample.size:
            yield IMAGE_SIZE.error(
                f"{sample.ref} has masks of shape {shape} and an image of {sample.size}. Wrap "
                "them as tv_tensors.Mask, so that v2 transforms move them with the image.",
                sample.ref,
            )


FORM = base.BatchForm(_matches, _inspect)
