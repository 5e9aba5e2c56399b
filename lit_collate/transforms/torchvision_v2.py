"""Running a transform in torchvision v2's style on a sample, with every per-box field in step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from lit_collate.core.geometry import resize_geometry
from lit_collate.core.parse import parse_parts
from lit_collate.core.parse_options import ParseOptions
from lit_collate.core.problems import batch_error
from lit_collate.core.sample import Sample
from lit_collate.core.sample_forms.base import SampleParts
from lit_collate.core.types import SampleTransform
from lit_collate.transforms.row_index import run_with_row_index

_ROWS = "rows after the transform"


@dataclass
class V2Augmentation:
    """A user's ``transform(image, target)`` as an augmentation of the pipeline."""

    transform: SampleTransform
    uses_global_rng: bool = True
    needs_full_size: bool = True

    def augment(self, sample: Sample, position: int | None, seed: int) -> Sample:
        fit_frame_to_image(sample)
        return apply_transform(sample, self.transform, position)[0]


def fit_frame_to_image(sample: Sample) -> None:
    """An image from the cache is smaller than the frame of its boxes."""
    sample.begin_augmentation()
    image_size = sample.image.shape[1], sample.image.shape[2]
    if image_size != sample.size:
        sample.apply_geometry(resize_geometry(sample.size, image_size, "stretch"))


def apply_transform(
    sample: Sample, transform: SampleTransform, position: int | None
) -> tuple[Sample, np.ndarray | None]:
    """What ``transform(image, target)`` leaves of a valid sample, and the rows that it kept."""

    def run(target: dict[str, Any]) -> dict[str, Any]:
        result: Any = transform(tv_tensors.Image(sample.image.clone()), target)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise batch_error("unreadable-sample", "transform result", kind=type(result).__name__)
        return {**result[1], "image": result[0]}

    target, rows = run_with_row_index(transform, run, _wrap_target(sample))
    _filter_fields(target, sample, rows, position)
    parts = SampleParts(target.pop("image"), target)
    after = parse_parts(parts, ParseOptions(per_box=tuple(sample.fields), exif="ignore"), position)
    if not np.isfinite(after.boxes).all() or (after.boxes[:, 2:] < after.boxes[:, :2]).any():
        after.apply_box_rules("raise", position)  # no crop does this: the transform is at fault
    if rows is not None and after.origin.geometry is None:  # a SquareResize scales areas itself
        after.scale_areas(sample.boxes[rows], after.boxes)
    _carry_origin_over(sample, after)
    after.fields[_ROWS] = np.arange(len(after.boxes))
    after.clip_to_image()
    in_view = after.fields.pop(_ROWS)
    return after, None if rows is None else rows[in_view]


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
            if len(target[name]) != count or has_visibility:
                raise batch_error("count-mismatch", "transform", before.ref(position), name=name)
            continue
        untouched = np.array_equal(target[name], given[..., :2] if has_visibility else given)
        if len(target[name]) != count or untouched:
            target[name] = target[name][torch.tensor(rows)]
        if has_visibility:  # v2 moves only x and y
            visibility = given[rows][..., 2:]
            target[name] = np.concatenate([np.asarray(target[name]), visibility], axis=-1)


def _carry_origin_over(before: Sample, after: Sample) -> None:
    """Give the new sample the old one's record, with what the transform did added to it."""
    inside, origin = after.origin, before.origin  # a SquareResize in the transform makes a record
    removed = len(before.boxes) - len(after.boxes)
    for reason, count in inside.changes.items():
        origin.count(reason, count)
        if reason != "clipped":
            removed -= count
    origin.count("cut", max(0, removed))
    if inside.geometry is not None or after.size != before.size:
        origin.geometry = inside.geometry
    if inside.id is not None:
        origin.id = inside.id
    if len(after.boxes) and origin.keys_without_boxes is not None:  # the transform read them
        origin.keys_without_boxes, origin.warnings = None, ()
    after.origin = origin
