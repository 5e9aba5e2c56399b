"""torchvision's ``(images, targets)``, with one dict per image."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lit_collate.checks.batch_forms import base
from lit_collate.core.batch import TargetList
from lit_collate.core.fields import BOX_FIELDS
from lit_collate.core.origin import plain_id
from lit_collate.core.problems import Problem, make_problem
from lit_collate.core.wording import plural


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
            view.problems.append(make_problem("not-checked", "more targets", position=position))
    view.add_ids([plain_id(target.get("image_id")) for target in targets])
    for sample, target in zip(view.samples, targets):
        sample.target = target
        if (key := base.first_key(target, base.BOX_KEYS)) is None:
            continue
        if key in base.KEYS_OF_NO_FORMAT:
            view.unsure_of = f"[{key!r}]"
        base.set_boxes(sample, target[key], base.first_value(target, base.LABEL_KEYS))
        sample.problems += field_problems(sample, target)
    if isinstance(targets, TargetList) and targets.collated and targets.collated.matches(targets):
        view.add_origins(targets.collated.origins)
    return view


def field_problems(sample: base.SampleView, target: Mapping[str, Any]) -> Iterator[Problem]:
    if (boxes := sample.box_numbers()) is None:
        return
    if sample.labels is None:
        for key in target.keys() - {*base.BOX_KEYS, *BOX_FIELDS, "image_id", "size", "orig_size"}:
            values = base.as_plain_tensor(target[key])
            if getattr(values, "shape", None) == (len(boxes),) and values.dtype == torch.int64:
                yield make_problem("not-checked", "labels", sample.ref, key=key)
    for name in ("masks", "keypoints"):
        shape = tuple(getattr(target.get(name), "shape", ()))
        if len(shape) == 3 and shape[0] != len(boxes):
            counts = {"boxes": plural(len(boxes), "box"), "rows": plural(shape[0], "row")}
            yield make_problem("count-mismatch", "field", sample.ref, name=name, **counts)
        elif len(shape) == 3 and name == "masks" and shape[0] and shape[1:] != sample.size:
            yield make_problem("image-size", "masks", sample.ref, shape=shape, size=sample.size)


FORM = base.BatchForm(_matches, _inspect)
