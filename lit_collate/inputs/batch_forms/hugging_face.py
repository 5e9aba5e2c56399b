"""A Hugging Face processor's dict or ``BatchFeature``: centres in 0..1, and classes from 0."""

from typing import Any

from lit_collate.inputs import batch_view as base
from lit_collate.structures.record import plain_id


def _targets(batch: object) -> Any:
    """In a tuple, a ``pixel_mask`` may come before them."""
    for part in base.batch_parts(batch)[1:]:
        if base.is_list_of_dicts(part) and any({"class_labels", "boxes"} <= set(t) for t in part):
            return part
    return None


def _inspect(batch: object) -> base.BatchView | None:
    view, targets = base.view_images(base.batch_parts(batch)[0]), _targets(batch)
    if view is None or not view.has_one_per_image(targets):
        return view
    view.first_label = 0
    view.add_ids([plain_id(target.get("image_id")) for target in targets])
    for sample, target in zip(view.samples, targets):
        sample.boxes = base.as_plain_tensor(target.get("boxes", ()))
        sample.labels = base.as_plain_tensor(target.get("class_labels", ()))
        sample.box_format = "cxcywhn"
    return view


FORM = base.BatchForm(lambda batch: _targets(batch) is not None, _inspect)
