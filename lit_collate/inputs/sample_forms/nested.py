"""Samples that hold one of the other forms: under a key ``target``, or as a row of a DataFrame."""

from collections.abc import Callable, Mapping
from typing import Any

from lit_collate.inputs.sample_forms import base

FindForm = Callable[[object], base.SampleForm]


def nested_target(find_form: FindForm) -> base.SampleForm:
    def matches(raw: object) -> bool:
        return isinstance(base.target_dict(raw).get("target"), Mapping | list)

    def split(raw: Any) -> base.SampleParts:
        image, outer = base.image_and_target(raw)
        inner = (image, outer["target"])
        parts = find_form(inner).split(inner)
        parts.target = outer | parts.target if "boxes" in parts.target else outer
        parts.labelled = True
        return parts

    return base.SampleForm(matches, split)


def pandas_row(find_form: FindForm) -> base.SampleForm:
    return base.SampleForm(
        matches=lambda raw: type(raw).__name__ == "Series",
        split=lambda raw: find_form(dict(raw)).split(dict(raw)),
    )
