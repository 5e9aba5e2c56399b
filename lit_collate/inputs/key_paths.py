"""Following the dotted paths of ``keys=``, which say where a sample keeps its parts."""

import os
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from lit_collate.inputs.sample_forms import (
    ImageFile,
    SampleParts,
    is_records,
    is_tuple,
    split_sample,
)
from lit_collate.problems import SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.types import BoxDict

_INDEX = re.compile(r"-?\d+")
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?")


def split_by_keys(raw: object, keys: Mapping[str, str], position: int | None) -> SampleParts:
    """Split a sample. Parts that ``keys`` does not name are taken from the sample's own form."""
    is_bare_image = isinstance(raw, Image.Image) or (
        hasattr(raw, "shape") and not hasattr(raw, "iloc")
    )
    rest = {} if is_bare_image else _as_dict(raw)
    if is_bare_image or ("image" not in keys and "image" not in rest):
        return split_sample(raw, position)
    found, unlabelled = {}, _has_no_annotations(rest, keys.get("image", "image"))
    for name, path in keys.items():
        try:
            found[name] = _follow(raw, rest, path)
        except (KeyError, IndexError, AttributeError, TypeError):
            if name == "image" or not unlabelled:
                ref = SampleRef(position)
                raise UNREADABLE_SAMPLE.exception(
                    f"{ref} has nothing at {path!r}, where keys= puts its {name}. It has the keys "
                    f"{describe_keys(rest)}. Correct the path.",
                    ref,
                ) from None
    if isinstance(file := found.get("image"), str | os.PathLike | bytes):
        found["image"] = ImageFile(file)
    parts = _own_parts(rest | {"image": found["image"]} if "image" in found else raw, found)
    if parts is None:
        parts = split_sample(rest | found, position)
    for name in found:
        parts.target.pop(keys[name], None)
    parts.target |= {name: value for name, value in found.items() if name != "image"}
    parts.labelled = "boxes" in parts.target or "labels" in parts.target
    return parts


def _own_parts(raw: object, found: BoxDict) -> SampleParts | None:
    """Split the sample by its own form, so that the form's box format and first label hold.

    None if the form has no boxes, or has other boxes than those that ``keys`` names.
    """
    try:
        parts = split_sample(raw)
        own = parts.target["boxes"]
        named = found.get("boxes", own)
        are_the_same = own is named or all(a is b for a, b in zip(own, named, strict=True))
    except (ValueError, KeyError, TypeError):
        return None
    return parts if are_the_same else None


def describe_keys(sample: Mapping[str, object]) -> list[str]:
    """A sample's keys as dotted paths, two levels deep."""
    paths = []
    for key, value in sample.items():
        inner = value[0] if is_records(value) and len(value) else value
        paths += [f"{key}.{name}" for name in inner] if isinstance(inner, Mapping) else [str(key)]
    return paths


def _as_dict(raw: Any) -> dict[str, object]:
    """Any sample as a dict. A pair gives ``image``, and then its own keys or ``target``."""
    if isinstance(raw, Mapping) or hasattr(raw, "iloc"):
        return dict(raw)
    if hasattr(raw, "_fields"):
        return dict(zip(raw._fields, raw))
    if not isinstance(raw, tuple | list):
        return dict(getattr(raw, "__dict__", {}))
    if is_tuple(raw, 2):
        return {**(raw[1] if isinstance(raw[1], Mapping) else {"target": raw[1]}), "image": raw[0]}
    return {"image": raw[0]} | {str(number): part for number, part in enumerate(raw) if number}


def _has_no_annotations(sample: Mapping[str, object], image_path: str) -> bool:
    """Whether it holds only an image and single values, like a sample to predict on."""
    others = [value for key, value in sample.items() if key != image_path.partition(".")[0]]
    return all(value is None or isinstance(value, str | int | os.PathLike) for value in others)


def _follow(raw: Any, as_dict: Mapping[str, object], path: str) -> object:
    if path in as_dict:  # a key that has a dot in it
        return as_dict[path]
    first, *steps = path.split(".")
    if first in as_dict:
        value = as_dict[first]
    else:
        value = raw[int(first)] if _INDEX.fullmatch(first) else getattr(raw, first)
    for step in steps:
        value = _step(value, step)
    return value


def _step(value: Any, step: str) -> object:
    """Follow one step of a path. In a list with one row per box, it is followed in every row."""
    if value is None:
        return None
    if isinstance(value, Mapping) or hasattr(value, "iloc"):
        return value[step]
    if _INDEX.fullmatch(step):
        return [row[int(step)] for row in value]
    if bounds := _SLICE.fullmatch(step):
        start, stop = (bound and int(bound) for bound in bounds.groups())
        return [row[start:stop] for row in value]
    if type(value) in (list, tuple) or is_records(value):
        return [_step(row, step) for row in value]
    return getattr(value, step)
