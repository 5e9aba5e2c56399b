"""The table of the forms in which a dataset may give a sample."""

from collections.abc import Mapping
from typing import Any

from lit_collate.core.errors import SampleRef
from lit_collate.core.problems import batch_error
from lit_collate.core.sample_forms import plain
from lit_collate.core.sample_forms.base import SampleForm

SAMPLE_FORMS: list[SampleForm] = [  # the first that matches is used
    plain.IMAGE_AND_TARGET,
    plain.IMAGE_BOXES_LABELS,
    plain.ONE_DICT,
    plain.UNLABELLED,
]


def find_form(raw: Any, position: int | None = None) -> SampleForm:
    for form in SAMPLE_FORMS:
        if form.matches(raw):
            return form
    sample = SampleRef(position)
    if isinstance(raw, Mapping):
        raise batch_error("unreadable-sample", "no image key", sample, keys=list(raw))
    raise batch_error("unreadable-sample", "parts", sample, count=len(raw))
