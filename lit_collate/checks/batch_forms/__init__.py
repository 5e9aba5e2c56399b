"""The table of the forms in which a loader may give a batch."""

from lit_collate.checks.batch_forms import (
    detection_batch,
    images_only,
    padded,
    target_columns,
    target_list,
)
from lit_collate.checks.batch_forms.base import BatchForm, BatchView

BATCH_FORMS: list[BatchForm] = [  # the first that matches is used
    detection_batch.FORM,
    target_columns.FORM,
    target_list.FORM,
    padded.FORM,
    images_only.FORM,
]


def inspect_batch(batch: object) -> BatchView | None:
    """None for a batch that holds no images."""
    for form in BATCH_FORMS:
        if form.matches(batch):
            return form.inspect(batch)
    return None
