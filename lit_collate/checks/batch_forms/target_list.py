"""torchvision's ``(images, targets)``, with one dict per image."""

from collections.abc import Mapping

from lit_collate.checks.batch_forms.base import (
    BatchForm,
    BatchView,
    as_plain_tensor,
    batch_parts,
    targets_of,
    view_images,
)
from lit_collate.core.batch import TargetList
from lit_collate.core.boxes import to_xyxy
from lit_collate.core.errors import SampleRef
from lit_collate.core.origin import plain_id
from lit_collate.core.types import BOX_FORMATS


def _matches(batch: object) -> bool:
    targets = targets_of(batch)
    return (
        isinstance(targets, tuple | list)
        and all(isinstance(target, Mapping) for target in targets)
        and any("boxes" in target for target in targets)
    )


def _inspect(batch: object) -> BatchView | None:
    images, targets = batch_parts(batch)[:2]
    view = view_images(images)
    if view is None or not view.has_one_per_image(targets):
        return view
    for position, (sample, target) in enumerate(zip(view.samples, targets)):
        sample.ref = SampleRef(position, plain_id(target.get("image_id")))
        if (boxes := target.get("boxes")) is None:
            continue
        sample.boxes = as_plain_tensor(boxes)
        sample.labels = as_plain_tensor(target.get("labels", ()))
        own_format = getattr(getattr(boxes, "format", None), "value", "xyxy").lower()
        if own_format != "xyxy" and own_format in BOX_FORMATS:
            sample.boxes = to_xyxy(sample.boxes.float(), own_format, sample.size)
    if isinstance(targets, TargetList) and targets.collated and targets.collated.matches(targets):
        view.add_origins(targets.collated.origins)
    return view


FORM = BatchForm(_matches, _inspect)
