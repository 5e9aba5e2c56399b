"""A batch in which no form found boxes. Only the rules for images apply to it."""

from lit_collate.inputs import batch_view as base
from lit_collate.inputs.unread import unread_problems


def _inspect(batch: object) -> base.BatchView | None:
    view = base.view_images(base.batch_parts(batch)[0], has_boxes=False)
    if view is not None:
        view.problems += unread_problems(batch, view)
    return view


FORM = base.BatchForm(lambda batch: len(base.batch_parts(batch)) > 0, _inspect)
