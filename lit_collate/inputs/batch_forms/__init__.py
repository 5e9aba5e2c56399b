"""The table of the forms in which a loader may give a batch."""

from lit_collate.inputs.batch_forms import (
    detection_batch,
    hugging_face,
    images_only,
    one_box,
    padded,
    sample_list,
    target_columns,
    target_list,
    ultralytics,
    yolo_rows,
)
from lit_collate.inputs.batch_view import NOT_CHECKED, BatchForm, BatchView
from lit_collate.inputs.unread import no_images_problem


def inspect_batch(batch: object, box_format: str | None = None) -> BatchView:
    """What can be read of a batch. Whatever cannot is among the view's problems."""
    if (view := _view_of(batch)) is None:
        return BatchView([], [no_images_problem(batch)])
    if view.unsure_of is not None and box_format is None:
        samples = [sample.without_target() for sample in view.samples]
        return BatchView(
            samples,
            [
                NOT_CHECKED.warning(
                    f"the images were checked, and no boxes were: {view.unsure_of} may be boxes, in any "
                    'format. If so, pass box_format="xyxy", "xywh" or "cxcywh", with a trailing n for '
                    "0..1.",
                    cause="format",
                )
            ],
        )
    for sample in view.samples:
        if box_format is not None and not sample.states_format:
            sample.box_format = box_format
    return view


def _view_of(batch: object) -> BatchView | None:
    form = next((form for form in BATCH_FORMS if form.matches(batch)), None)
    return None if form is None else form.inspect(batch)


BATCH_FORMS: list[BatchForm] = [  # the first that matches is used
    detection_batch.FORM,
    sample_list.list_of_samples(_view_of),
    hugging_face.FORM,
    ultralytics.FORM,
    yolo_rows.FORM,
    target_columns.FORM,
    target_list.FORM,
    padded.FORM,
    one_box.FORM,
    images_only.FORM,
]
