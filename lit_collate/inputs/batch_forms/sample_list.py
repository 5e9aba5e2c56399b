"""A list of samples that nothing has stacked: dicts, or pairs of an image and a dict."""

from collections.abc import Callable, Mapping
from typing import Any

from lit_collate.inputs import batch_view as base
from lit_collate.inputs.unread import unread_problems


def _is_sample(value: Any) -> bool:
    if isinstance(value, Mapping):
        image = base.first_value(value, base.IMAGE_KEYS)
    elif isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], Mapping):
        image = value[0]
    else:
        return False
    return getattr(image, "ndim", 0) == 3 or hasattr(image, "getexif")


def list_of_samples(view_of: Callable[[object], base.BatchView | None]) -> base.BatchForm:
    """It is read as ``(images, targets)``, in whichever form that is."""

    def matches(batch: object) -> bool:
        return isinstance(batch, tuple | list) and len(batch) > 0 and all(map(_is_sample, batch))

    def inspect(batch: Any) -> base.BatchView | None:
        images, targets = zip(*map(base.batch_parts, batch))
        view = view_of((images, targets))
        if view is not None and not view.has_boxes:
            view.problems = unread_problems(batch, view)
        return view

    return base.BatchForm(matches, inspect)
