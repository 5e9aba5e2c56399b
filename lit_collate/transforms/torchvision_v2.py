"""Running a transform in torchvision v2's style on a sample, with every per-box field in step."""

import re
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from lit_collate.core.boxes import box_areas
from lit_collate.core.fields import box_field
from lit_collate.core.parse import parse_parts
from lit_collate.core.parse_options import ParseOptions
from lit_collate.core.problems import batch_error
from lit_collate.core.sample import Sample
from lit_collate.core.sample_forms.base import SampleParts
from lit_collate.core.types import SampleTransform
from lit_collate.transforms.row_index import run_with_row_index

_NO_BOXES_SUPPORT = re.compile(r"Inputs of type \w+ are not supported by (\w+)")
_CANVAS_ROUNDING = 2
"""A rotation that expands the image rounds the boxes' canvas otherwise than the image."""


def apply_v2(
    sample: Sample, transform: SampleTransform, position: int | None
) -> tuple[Sample, np.ndarray | None]:
    """The result of ``transform(image, target)``, not yet clipped, and the rows that it kept."""

    def run(target: dict[str, Any]) -> dict[str, Any]:
        try:
            result: Any = transform(tv_tensors.Image(sample.image.clone()), target)
        except TypeError as error:
            if refusal := _NO_BOXES_SUPPORT.match(str(error)):
                raise batch_error("unreadable-sample", "policy", name=refusal[1]) from error
            raise
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise batch_error("unreadable-sample", "transform result", kind=type(result).__name__)
        return {**result[1], "image": result[0]}

    target, rows = run_with_row_index(transform, run, _wrap_target(sample))
    _centre_on_image(target)
    _filter_fields(target, sample, rows, position)
    parts = SampleParts(target.pop("image"), target)
    after = parse_parts(parts, ParseOptions(per_box=tuple(sample.fields), exif="ignore"), position)
    if not np.isfinite(after.boxes).all() or (after.boxes[:, 2:] < after.boxes[:, :2]).any():
        after.apply_box_rules("raise", position)  # no crop does this: the transform is at fault
    if rows is not None and after.origin.geometry is None:  # a SquareResize scales areas itself
        after.scale_areas(sample.boxes[rows], after.boxes)
    return after, rows


def _centre_on_image(target: dict[str, Any]) -> None:
    boxes, image = target.get("boxes"), target["image"]
    if not isinstance(boxes, tv_tensors.BoundingBoxes) or not isinstance(image, torch.Tensor):
        return
    height, width = image.shape[-2:]
    down, across = height - boxes.canvas_size[0], width - boxes.canvas_size[1]
    if 0 < max(abs(down), abs(across)) <= _CANVAS_ROUNDING and boxes.format.value == "XYXY":
        corners = boxes.as_subclass(torch.Tensor) + torch.tensor([across, down] * 2) / 2
        target["boxes"] = tv_tensors.wrap(corners, like=boxes, canvas_size=(height, width))


def _wrap_target(sample: Sample) -> dict[str, Any]:
    """The target in the types that v2 moves; it leaves plain tensors behind."""
    target: dict[str, Any] = dict(sample.meta)
    target.update({name: torch.tensor(values) for name, values in sample.fields.items()})
    target["boxes"] = tv_tensors.BoundingBoxes(
        torch.tensor(sample.boxes), format="XYXY", canvas_size=sample.size
    )
    target["labels"] = torch.tensor(sample.labels)
    for name in sample.fields_that_move("as pixels"):
        target[name] = tv_tensors.Mask(target[name])
    for name in sample.fields_that_move("as points"):
        points = target[name][..., :2].contiguous()
        target[name] = tv_tensors.KeyPoints(points, canvas_size=sample.size)
    return target


def _filter_fields(
    target: dict[str, Any], before: Sample, rows: np.ndarray | None, position: int | None
) -> None:
    """Cut the fields that the transform did not filter down to the rows that it kept."""
    count = len(target["boxes"])
    point_fields = before.fields_that_move("as points")
    for name in before.fields.keys() & target.keys():
        given = before.fields[name]
        has_visibility = name in point_fields and given.shape[-1] == 3
        if rows is None:
            if (
                len(target[name]) < count
                and (full := _with_added_rows(target, before, name)) is not None
            ):
                target[name] = full
            elif len(target[name]) != count or has_visibility:
                raise batch_error("count-mismatch", "transform", before.ref(position), name=name)
            continue
        untouched = np.array_equal(target[name], given[..., :2] if has_visibility else given)
        if len(target[name]) != count or untouched:
            target[name] = target[name][torch.tensor(rows)]
        if has_visibility:  # v2 moves only x and y
            visibility = given[rows][..., 2:]
            target[name] = np.concatenate([np.asarray(target[name]), visibility], axis=-1)


def _with_added_rows(target: dict[str, Any], before: Sample, name: str) -> np.ndarray | None:
    """A field that the transform left alone while it added boxes, where its new rows are clear."""
    given, count, field = before.fields[name], len(target["boxes"]), box_field(name)
    if len(target[name]) != len(given):
        return None
    if field.moves == "with box area":
        return box_areas(np.asarray(target["boxes"], np.float32).reshape(-1, 4))
    come_first = np.array_equal(np.asarray(target["labels"])[: len(given)], before.labels)
    if field.default is None or not (come_first or (given == field.default).all()):
        return None
    return np.concatenate([given, np.full(count - len(given), field.default, given.dtype)])
