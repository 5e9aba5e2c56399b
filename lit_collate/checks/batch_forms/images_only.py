"""A batch that is not for detection, to which only the rules for images apply."""

from lit_collate.checks.batch_forms.base import BatchForm, batch_parts, view_images

FORM = BatchForm(
    matches=lambda batch: len(batch_parts(batch)) > 0,
    inspect=lambda batch: view_images(batch_parts(batch)[0], has_boxes=False),
)
