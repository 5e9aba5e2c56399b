"""The table of the forms in which a dataset may give a sample."""

from collections.abc import Mapping
from typing import Any

from lit_collate.core.errors import BatchError, SampleRef
from lit_collate.core.problems import batch_error
from lit_collate.core.sample_forms import (
    albumentations,
    coco,
    detectron2,
    hugging_face,
    nested,
    standard,
    torchgeo,
    voc,
)
from lit_collate.core.sample_forms.base import SampleForm, SampleParts, target_dict

PACKED_KEY = "lit_collate"
"""Where an item of a packed dataset keeps its annotations."""


def find_form(raw: Any, position: int | None = None) -> SampleForm:
    for form in SAMPLE_FORMS:
        if form.matches(raw):
            return form
    sample = SampleRef(position)
    if isinstance(raw, Mapping):
        raise batch_error("unreadable-sample", "no image key", sample, keys=list(raw))
    raise batch_error("unreadable-sample", "parts", sample, count=len(raw))


def split_sample(raw: object, position: int | None = None) -> SampleParts:
    if isinstance(raw, Mapping) and PACKED_KEY in raw:
        raise batch_error("unreadable-sample", "packed", SampleRef(position))
    form = find_form(raw, position)
    if form in (coco.FORM, hugging_face.FORM) and "bboxes" in target_dict(raw):
        raise batch_error("unreadable-sample", "two places", SampleRef(position))
    try:
        return form.split(raw)
    except BatchError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise batch_error("unreadable-sample", "form", SampleRef(position), error=error) from error


SAMPLE_FORMS: list[SampleForm] = [  # the first that matches is used
    standard.BOXES_IN_A_DICT,
    standard.IMAGE_BOXES_LABELS,
    voc.FORM,
    detectron2.FORM,
    coco.FORM,
    hugging_face.FORM,
    torchgeo.FORM,
    albumentations.FORM,
    nested.nested_target(find_form),
    nested.pandas_row(find_form),
    standard.NO_BOXES_IN_A_DICT,
    standard.UNLABELLED,
]
