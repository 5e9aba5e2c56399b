"""torchvision's ``VOCDetection``: an XML file as nested dicts of strings."""

from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from lit_collate.inputs.sample_forms import base
from lit_collate.io.formats.voc import VOC_NAMES, from_voc_pixels
from lit_collate.io.text import parse_flag, parse_number
from lit_collate.structures.classes import BACKGROUND


def _matches(raw: object) -> bool:
    annotation = base.target_dict(raw).get("annotation")
    return isinstance(annotation, Mapping) and ("object" in annotation or "size" in annotation)


def _split(raw: Any) -> base.SampleParts:
    image, target = base.image_and_target(raw)
    annotation = target["annotation"]
    objects = annotation.get("object") or []
    objects = [one for one in (objects if isinstance(objects, list) else [objects]) if one]
    sides = ("xmin", "ymin", "xmax", "ymax")
    corners = [[parse_number(str(one["bndbox"][side])) for side in sides] for one in objects]
    target["boxes"] = [from_voc_pixels(box) for box in corners]
    target["labels"] = [one["name"] for one in objects]
    for flag in ("difficult", "truncated"):
        target[flag] = [parse_flag(str(one.get(flag, ""))) for one in objects]
    if name := annotation.get("filename"):
        target.setdefault("image_id", PureWindowsPath(name).stem)
    size = base.declared_size(annotation.get("size") or {})
    classes = (BACKGROUND, *VOC_NAMES)
    return base.SampleParts(image, target, states_format=True, classes=classes, declared_size=size)


FORM = base.SampleForm(_matches, _split)
