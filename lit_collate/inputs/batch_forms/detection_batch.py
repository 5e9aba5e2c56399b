"""Our own `DetectionBatch`."""

from lit_collate.inputs.batch_forms.padded import add_padded_targets
from lit_collate.inputs.batch_view import PADDING, BatchForm, BatchView, SampleView
from lit_collate.problems.messages import SampleRef
from lit_collate.structures.batch import DetectionBatch


def _inspect(batch: DetectionBatch) -> BatchView:
    images = batch.images.detach()
    view = BatchView([SampleView(SampleRef(i, batch.ids[i]), x) for i, x in enumerate(images)])
    view.converts_images = True
    view.add_origins(batch.origins)
    add_padded_targets(view, batch.boxes, batch.labels, batch.mask)
    fields = {"boxes": batch.boxes, "labels": batch.labels, **batch.extras}
    for sample, labelled in zip(view.samples, batch.labelled.tolist()):
        sample.states_format = True
        if not labelled:
            sample.boxes = None
        elif sample.boxes is not None and len(sample.boxes):
            sample.target = fields
    padding = ~batch.mask
    shapes_agree = batch.boxes.shape[:2] == batch.labels.shape == padding.shape
    if shapes_agree and (batch.boxes[padding].any() or (batch.labels[padding] != -1).any()):
        view.problems.append(
            PADDING.error(
                "rows that the mask calls padding are not zeros with the label -1. A step changed the "
                "whole tensor: change only the rows of batch.mask."
            )
        )
    return view


FORM = BatchForm(lambda batch: isinstance(batch, DetectionBatch), _inspect)
