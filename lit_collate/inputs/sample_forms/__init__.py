"""The table of the forms in which a dataset may give a sample."""

from collections.abc import Mapping
from typing import Any

from lit_collate.inputs.sample_forms import (
    albumentations,
    coco,
    detectron2,
    hugging_face,
    nested,
    standard,
    torchgeo,
    voc,
)
from lit_collate.inputs.sample_forms.base import SampleForm, SampleParts, target_dict
from lit_collate.io.pack import PACKED_KEY
from lit_collate.problems.errors import BatchError
from lit_collate.problems.messages import SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE


def find_form(raw: Any, position: int | None = None) -> SampleForm:
    for form in SAMPLE_FORMS:
        if form.matches(raw):
            return form
    sample = SampleRef(position)
    if isinstance(raw, Mapping):
        raise UNREADABLE_SAMPLE.exception(
            f'{sample} has the keys {list(raw)}. Put its image under "image", or say where it is '
            'with keys={"image": ...}.',
            sample,
        )
    raise UNREADABLE_SAMPLE.exception(
        f"{sample} has {len(raw)} parts. Return (image, target_dict) or (image, boxes, labels); "
        "ids and anything else can go in the dict.",
        sample,
    )


def split_sample(raw: object, position: int | None = None) -> SampleParts:
    if isinstance(raw, Mapping) and PACKED_KEY in raw:
        raise UNREADABLE_SAMPLE.exception(
            f"{SampleRef(position)} is still packed: its StreamingDataset is inside another "
            "dataset or loader. Return the StreamingDataset itself from build_dataset. "
            "litdata.train_test_split divides one, and lit-collate pack joins several folders.",
            SampleRef(position),
        )
    form = find_form(raw, position)
    if form in (coco.FORM, hugging_face.FORM) and "bboxes" in target_dict(raw):
        raise UNREADABLE_SAMPLE.exception(
            f'{SampleRef(position)} has "bboxes" beside its annotations, and a transform may have '
            'moved one. Remove the other, or choose with keys={"boxes": ..., "labels": ...}.',
            SampleRef(position),
        )
    try:
        return form.split(raw)
    except BatchError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UNREADABLE_SAMPLE.exception(
            f"{SampleRef(position)} is in a known form, but cannot be read as that: {error!r}. "
            "Fix the annotation, or say where its parts are with keys=.",
            SampleRef(position),
        ) from error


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
