"""Running a transform in torchvision v2's style, ``transform(image, target)``, on a sample.

torchvision's own transforms never read a label's value. They get each box's row number as its
label, which tells the rows that they kept, and every per-box field then follows.

A user's function gets the real labels, and must keep the fields in line itself. What it returns
is checked. Flags that training does not use are taken out afterwards, so it may ignore them.
"""

import copy
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_iou
from torchvision.transforms import v2

from lit_collate.inputs.annotations import parse_boxes
from lit_collate.inputs.parse import ParseOptions, parse_parts
from lit_collate.inputs.sample_forms import SampleParts
from lit_collate.inputs.seeding import seeded
from lit_collate.problems import INVALID_ARGUMENT, SOME_SAMPLE, SampleRef, plural
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.arrays import UNREADABLE_SAMPLE, as_array, as_numbers
from lit_collate.structures.fields import SHAPE_FIELDS, box_field, hide_outside
from lit_collate.structures.pixels import as_chw
from lit_collate.structures.sample import COUNT_MISMATCH, Sample
from lit_collate.structures.targets import SampleTransform
from lit_collate.transforms.left_behind import FIELDS_MISALIGNED
from lit_collate.transforms.moved_shapes import check_sides_swapped, order_after_mirror
from lit_collate.transforms.square_resize import SquareResize

_VISIBILITY = "keypoint_visibility"
"""The third number of each keypoint, as a field of its own: v2 takes only x and y."""
_MOVED = ("boxes", *SHAPE_FIELDS)
_POINTS = ("keypoints", "corners")
_CONTAINERS = (v2.Compose, v2.RandomApply, v2.RandomChoice, v2.RandomOrder)
_FLIP_SHIFTS = {v2.RandomHorizontalFlip: (1, 0), v2.RandomVerticalFlip: (0, 1)}
"""v2 flips a point as the index of a pixel, which puts it this far from a flipped box corner."""
_LEAST_OVERLAP = 0.5
"""From this IoU on, boxes from two runs of a function are taken for one object."""
_READ_LABELS = (v2.Lambda, v2.MixUp, v2.CutMix)
_NO_BOXES_SUPPORT = re.compile(r"Inputs of type \w+ are not supported by (\w+)")
_CANVAS_ROUNDING = 2
"""A rotation that expands the image rounds the boxes' canvas otherwise than the image."""


@dataclass
class _State:
    """A sample between two steps of a transform, in whatever types the last step gave."""

    image: Any
    target: dict[str, Any]
    fields: list[str]
    """The per-box fields of ``target``, beside the boxes and the labels."""
    rows: np.ndarray | None
    """The row that each box had at the start. None after a user's function."""
    ref: SampleRef
    flip_pairs: FlipPairs | None
    v2_values: dict[str, Any] = field(default_factory=dict)
    """The boxes and the shapes as a function last got them in v2's types."""


class V2Transform:
    """A transform of torchvision, a user's function, or a ``Compose`` of both kinds."""

    def __init__(self, transform: SampleTransform) -> None:
        self.transforms = list(_steps_of(transform))
        self.tells_rows = all(map(_ignores_label_values, self.transforms))

    def apply(
        self, sample: Sample, position: int | None, per_box: Collection[str]
    ) -> tuple[Sample, np.ndarray | None]:
        """The transformed sample, not yet clipped, and the row that each of its boxes had."""
        state = _start(sample, position)
        for step in self.transforms:
            if _ignores_label_values(step):
                _run_torchvision(step, state)
            else:
                _run_function(step, state, per_box)
        after = _finish(state, position)
        if state.rows is not None and after.record.geometry is None:  # a SquareResize scales them
            after.scale_areas(sample.boxes[state.rows], after.boxes)
        return after, state.rows


def _steps_of(transform: Any) -> Iterator[SampleTransform]:
    if type(transform) is v2.Compose and not _ignores_label_values(transform):
        for step in transform.transforms:
            yield from _steps_of(step)
    else:
        yield transform


def _ignores_label_values(transform: Any) -> bool:
    if type(transform) is SquareResize:
        return True
    if not type(transform).__module__.startswith("torchvision.transforms.v2."):
        return False
    if isinstance(transform, v2.ToDtype):  # with a dtype for each type, it may cast the labels
        return not isinstance(transform.dtype, dict)
    if isinstance(transform, _READ_LABELS):
        return False
    return all(map(_ignores_label_values, getattr(transform, "transforms", ())))


def _start(sample: Sample, position: int | None) -> _State:
    """Copy the sample into the types that v2 moves. It leaves plain tensors behind."""
    fields = {name: torch.tensor(values) for name, values in sample.arrays().items()}
    if "masks" in fields:
        fields["masks"] = tv_tensors.Mask(fields["masks"])
    for name in filter(fields.__contains__, _POINTS):
        points = fields[name]
        fields[name] = tv_tensors.KeyPoints(points[..., :2].contiguous(), canvas_size=sample.size)
        if points.shape[-1] == 3:
            fields[_VISIBILITY] = points[..., 2]
    boxes = tv_tensors.BoundingBoxes(
        torch.tensor(sample.boxes), format="XYXY", canvas_size=sample.size
    )
    target = {**sample.meta, **fields, "boxes": boxes, "labels": torch.tensor(sample.labels)}
    image, rows = tv_tensors.Image(sample.image.clone()), np.arange(len(boxes))
    return _State(image, target, list(fields), rows, sample.ref(position), sample.flip_pairs)


def _finish(state: _State, position: int | None) -> Sample:
    target = state.target
    _centre_on_image(target, state.image)
    visibility = target.pop(_VISIBILITY, None)
    if visibility is not None and as_array(target.get("keypoints")).shape[2:] == (2,):
        target["keypoints"] = np.dstack([as_array(target["keypoints"]), as_array(visibility)])
    options = ParseOptions(per_box=state.fields, exif="ignore")
    after = parse_parts(SampleParts(state.image, target), options, position)
    if not np.isfinite(after.boxes).all() or (after.boxes[:, 2:] < after.boxes[:, :2]).any():
        after.apply_box_rules("raise", position)  # no crop does this: the transform is at fault
    return after


def _call(step: SampleTransform, image: Any, target: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    try:
        result: Any = step(image, target)
    except TypeError as error:
        if refusal := _NO_BOXES_SUPPORT.match(str(error)):
            raise UNREADABLE_SAMPLE.exception(
                f"{refusal[1]} picks its steps at random, among them shears and rotations, and "
                "torchvision applies those to images alone. The boxes would be left behind. Use "
                "augment=Augment.strong(), or v2.RandomPhotometricDistort with v2.RandomAffine."
            ) from error
        raise
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or not isinstance(result[1], Mapping) or "boxes" not in result[1]:
        raise UNREADABLE_SAMPLE.exception(
            f"The transform returned a {type(result).__name__}. It must return (image, target), "
            'with "boxes" and "labels" in the target.'
        )
    return result[0], dict(result[1])


def _run_torchvision(step: Any, state: _State) -> _State:
    """A container picks its steps as it always does. Each of those is then run alone."""
    if type(step) in _CONTAINERS:
        container = copy.copy(step)
        vars(container)["transforms"] = [partial(_run_torchvision, one) for one in step.transforms]
        container(state)
    elif isinstance(step, v2.SanitizeKeyPoints):
        raise INVALID_ARGUMENT.exception(
            "SanitizeKeyPoints removes the keypoints of whole objects, and leaves their boxes. "
            "Take it out: a keypoint that leaves the image gets the visibility 0."
        )
    else:
        _run_torchvision_step(step, state)
    return state


def _run_torchvision_step(step: SampleTransform, state: _State) -> None:
    _convert_arrays(state, step)
    labels = as_array(state.target["labels"])
    numbered = {**state.target, "labels": torch.arange(len(labels))}
    state.image, state.target = _call(step, state.image, numbered)
    kept = state.target["labels"].numpy()
    state.target["labels"] = torch.tensor(labels[kept])
    for name in state.fields:
        if len(state.target[name]) != len(kept):
            state.target[name] = _select(state.target[name], kept)
    state.rows = None if state.rows is None else state.rows[kept]
    _centre_on_image(state.target, state.image)
    if type(step) in _FLIP_SHIFTS and state.target["boxes"] is not numbered["boxes"]:
        _finish_flip(state, _FLIP_SHIFTS[type(step)])
    if isinstance(step, v2.ClampKeyPoints) and "corners" in numbered:
        state.target["corners"] = numbered["corners"]
    _hide_keypoints(state.target)


def _finish_flip(state: _State, shift: tuple[int, int]) -> None:
    """Put flipped points back on their pixels, and swap left and right."""
    target = state.target
    _shift_points(target, torch.tensor(shift))
    if isinstance(points := target.get("keypoints"), tv_tensors.KeyPoints):
        order = order_after_mirror(state.flip_pairs, points.shape, state.ref)
        target["keypoints"] = tv_tensors.wrap(points[:, order], like=points)
        if _VISIBILITY in target and len(points):
            target[_VISIBILITY] = torch.tensor(as_array(target[_VISIBILITY])[:, order])


def _shift_points(target: dict[str, Any], shift: Tensor, **canvas: tuple[int, int]) -> None:
    for name in _POINTS:
        if isinstance(points := target.get(name), tv_tensors.KeyPoints):
            target[name] = tv_tensors.wrap(points + shift, like=points, **canvas)


def _hide_keypoints(target: dict[str, Any]) -> None:
    """A later step may pad the image where a crop has left them."""
    points = target.get("keypoints")
    if isinstance(points, tv_tensors.KeyPoints) and len(points) and _VISIBILITY in target:
        whole = np.dstack([as_array(points), as_array(target[_VISIBILITY])])
        window = np.array([0, 0, *points.canvas_size[::-1]])
        target[_VISIBILITY] = torch.tensor(hide_outside(whole, window)[..., 2])


def _convert_arrays(state: _State, step: SampleTransform) -> None:
    """A function may return arrays and lists, which torchvision's steps would leave behind."""
    if isinstance(state.image, np.ndarray) and not isinstance(step, v2.ToTensor):
        state.image = tv_tensors.Image(as_chw(state.image))
    for name, like in state.v2_values.items():
        if isinstance(values := state.target.get(name), np.ndarray | list | tuple):
            tensor = torch.from_numpy(as_numbers(values, name, state.ref).copy())
            state.target[name] = tensor if len(tensor) else like[:0]
    if state.v2_values:
        state.target = _wrap_like(state.target, state.v2_values, state.image)


def _run_function(step: SampleTransform, state: _State, per_box: Collection[str]) -> None:
    flags = [name for name in state.fields if box_field(name).is_flag and name not in per_box]
    needed = [name for name in state.fields if name not in flags]
    given = state.target
    state.v2_values |= {
        name: given[name] for name in _MOVED if isinstance(given.get(name), tv_tensors.TVTensor)
    }
    if needed and len(given["boxes"]):
        image, target = _call_and_check_order(step, state, needed)
    else:
        image, target = _call(step, state.image, dict(given))
    for name in flags:
        target.pop(name, None)
    target = _with_fields_left_out(target, given, needed)
    state.fields = [name for name in needed if name in target]
    for name in state.fields:
        if len(target[name]) != len(target["boxes"]):
            raise COUNT_MISMATCH.exception(
                f"After the transform {state.ref} has {plural(len(target['boxes']), 'box')} and "
                f'{plural(len(target[name]), "row")} of "{name}". {_index_too(name)}',
                state.ref,
            )
        if name in SHAPE_FIELDS and as_array(given[name]).any():
            _check_moved(name, given, target, state.ref)
    if state.flip_pairs and "keypoints" in state.fields:
        _check_swapped(given, target, state.flip_pairs, state.ref)
    state.image, state.target, state.rows = image, _wrap_like(target, given, image), None


def _call_and_check_order(
    step: SampleTransform, state: _State, needed: list[str]
) -> tuple[Any, dict[str, Any]]:
    """Call a function, and refuse it if it reorders the boxes and not the ``needed`` fields.

    One result cannot show that. So where the function has touched both boxes and labels and kept
    their number, it gets the same objects in another order, with the same seed. Each box must
    then come out with the same values.
    """
    given, seed = state.target, int(torch.randint(2**62, ()))
    copied = {name: _select(given[name], None) for name in ("boxes", "labels", *state.fields)}
    with seeded(seed):
        image, target = _call(step, _select(state.image, None), given | copied)
    if target.get("labels") is copied["labels"] and _equal(copied["labels"], given["labels"]):
        return image, target
    if not 1 < len(target["boxes"]) == len(given["boxes"]) or _equal(
        target["boxes"], given["boxes"]
    ):
        return image, target
    order = np.roll(np.arange(len(given["boxes"])), 1)
    reordered = given | {name: _select(given[name], order) for name in copied}
    with seeded(seed):
        other = _call(step, state.image, dict(reordered))[1]
    results = [
        _with_fields_left_out(result, source, needed)
        for result, source in ((target, given), (other, reordered))
    ]
    for name in needed:
        if all(name in result for result in results) and _pair_differently(results, name):
            raise FIELDS_MISALIGNED.exception(
                f'The transform reorders the boxes of {state.ref}, and not their "{name}". '
                + _index_too(name),
                state.ref,
            )
    return image, target


def _pair_differently(results: list[dict[str, Any]], name: str) -> bool:
    """Whether two targets have the same values of a field, and give them to different objects."""
    one, other = ([row.tobytes() for row in as_array(result[name])] for result in results)
    boxes, other_boxes = (torch.tensor(_corners(result)) for result in results)
    if sorted(one) != sorted(other) or (len(boxes), len(other_boxes)) != (len(one), len(one)):
        return False
    is_same_object = (box_iou(boxes, other_boxes) > _LEAST_OVERLAP).numpy()
    return any(
        matches.any() and value not in {other[row] for row in np.flatnonzero(matches)}
        for value, matches in zip(one, is_same_object)
    )


def _check_moved(name: str, given: dict[str, Any], target: dict[str, Any], ref: SampleRef) -> None:
    """Refuse shapes that stayed as they were while a box left its object's centre."""
    boxes, centres = _corners(target), _corners(given).reshape(-1, 2, 2).mean(axis=1)
    if len(boxes) != len(centres) or not _equal(target[name], given[name]):
        return
    if ((centres < boxes[:, :2]) | (centres > boxes[:, 2:])).any():
        raise FIELDS_MISALIGNED.exception(
            f'The transform moves the boxes of {ref}, and not their "{name}". Move and index '
            f'target["{name}"] with the boxes, or leave it out of what you return.',
            ref,
        )


def _check_swapped(
    given: dict[str, Any], target: dict[str, Any], pairs: FlipPairs, ref: SampleRef
) -> None:
    before, after = as_array(given["keypoints"]), as_array(target["keypoints"])
    if (
        len(before)
        and before.shape == after.shape
        and _equal(given["labels"], target.get("labels"))
    ):
        shown = np.isfinite(before + after).all(axis=2)
        for one in (given, target):
            shown &= as_array(one.get(_VISIBILITY, 1)) > 0
        check_sides_swapped(before[..., :2], after[..., :2], shown, pairs, ref)


def _corners(target: dict[str, Any]) -> np.ndarray:
    return parse_boxes(target["boxes"], "xyxy", None, SOME_SAMPLE)


def _index_too(name: str) -> str:
    return (
        f'Treat target["{name}"] as you treat target["labels"]: give it the same index, and a row '
        "for each box that you add."
    )


def _with_fields_left_out(
    target: dict[str, Any], given: dict[str, Any], needed: list[str]
) -> dict[str, Any]:
    """Put back what a function did not return. Shapes would be in the wrong place."""
    unmoved = [name for name in needed if name not in SHAPE_FIELDS]
    target = {name: given[name] for name in unmoved} | target
    if "keypoints" not in target:
        target.pop(_VISIBILITY, None)
    return target


def _wrap_like(target: dict[str, Any], given: dict[str, Any], image: Any) -> dict[str, Any]:
    """Indexing makes a plain tensor of v2's types, which its next step would leave behind."""
    for name in _MOVED:
        like, values = given.get(name), target.get(name)
        if isinstance(like, tv_tensors.TVTensor) and type(values) is Tensor and values.ndim > 1:
            canvas = {} if name == "masks" else {"canvas_size": tuple(as_chw(image).shape[1:])}
            target[name] = tv_tensors.wrap(values, like=like, **canvas)
    return target


def _select(values: Any, rows: np.ndarray | None) -> Any:
    """A copy of some rows, or of everything, that v2 treats as it does ``values``."""
    if not isinstance(values, Tensor):
        return values.copy() if rows is None else as_array(values)[rows]
    chosen = values.clone() if rows is None else values[torch.from_numpy(rows)]
    is_wrapped = isinstance(values, tv_tensors.TVTensor)
    return tv_tensors.wrap(chosen, like=values) if is_wrapped else chosen


def _equal(one: object, other: object) -> bool:
    return np.array_equal(as_array(one), as_array(other))


def _centre_on_image(target: dict[str, Any], image: object) -> None:
    boxes = target["boxes"]
    if not isinstance(boxes, tv_tensors.BoundingBoxes) or not isinstance(image, Tensor):
        return
    height, width = image.shape[-2:]
    down, across = height - boxes.canvas_size[0], width - boxes.canvas_size[1]
    if 0 < max(abs(down), abs(across)) <= _CANVAS_ROUNDING and boxes.format.value == "XYXY":
        shift = torch.tensor([across, down]) / 2
        _shift_points(target, shift, canvas_size=(height, width))
        corners = boxes.as_subclass(Tensor) + shift.repeat(2)
        target["boxes"] = tv_tensors.wrap(corners, like=boxes, canvas_size=(height, width))
