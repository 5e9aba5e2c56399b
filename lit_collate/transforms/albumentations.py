"""Running an albumentations pipeline on a sample, seeded, with every per-box field in step."""

import copy
import inspect
import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from lit_collate.inputs.seeding import reseed
from lit_collate.problems import INVALID_ARGUMENT, SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.boxes import ROUNDING
from lit_collate.structures.fields import box_field
from lit_collate.structures.pixels import as_chw
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.sample import Sample
from lit_collate.transforms.moved_shapes import fit_affine, order_after_mirror

_CONSTANT_BORDER, _REPEATING_BORDERS = 0, (2, 3, 4)
"""OpenCV's numbers. A border that reflects or wraps shows copies of objects."""
_CLIP_OPTIONS = ("clip", "clip_bboxes_on_input")
"""The second is AlbumentationsX's name for the first."""
_MARKERS = (np.indices((8, 8)).reshape(2, -1).T + 0.5) / 8
"""Points in 0..1 that go through the pipeline with the keypoints, to show what it did."""


class AlbumentationsTransform:
    """The user's steps and box filters, in a pipeline of our own that takes corners in pixels.

    So the box format and the label fields that it was built with do not matter. Each box has its
    label as a fifth number, where steps look for it, and its row as a sixth, for the other fields.
    """

    tells_rows = True

    def __init__(self, given: Any) -> None:
        import albumentations

        given = copy.deepcopy(given)
        if not type(given).__call__.__module__.startswith("albumentations."):
            raise INVALID_ARGUMENT.exception(
                f"{type(given).__name__} has a __call__ of its own, which cannot be given boxes. "
                "Pass a plain A.Compose.",
                kind=TypeError,
            )
        if not isinstance(given, albumentations.Compose):
            given = albumentations.Compose([given])
        given.set_deterministic(False)  # as a ReplayCompose sets its steps
        own = given.processors.get("bboxes")
        _make_borders_constant(given)
        self.given = given
        self.box_params = _in_corners(
            own.params if own else albumentations.BboxParams("pascal_voc")
        )
        self._pipelines: dict[bool, Any] = {}

    @property
    def transforms(self) -> list[Any]:
        return list(self.given.transforms)

    def apply(
        self, sample: Sample, position: int | None, per_box: Collection[str]
    ) -> tuple[Sample, np.ndarray]:
        """The transformed sample, not yet clipped, and the row that each of its boxes had."""
        masks = sample.arrays().get("masks") if len(sample.boxes) else None
        points = _all_points(sample)
        data = {
            "image": np.array(sample.image.detach().numpy().transpose(1, 2, 0), order="C"),
            "bboxes": _with_row_numbers(np.column_stack([sample.boxes, sample.labels])),
        }
        if masks is not None:
            data["masks"] = np.array(masks, np.uint8 if masks.dtype == bool else None, order="C")
        if points is not None:
            data["keypoints"] = _with_row_numbers(points)
        pipeline = self._pipeline(points is not None)
        reseed(pipeline)
        result = pipeline(**data)

        image = as_chw(result["image"], sample.ref(position))
        size = image.shape[1], image.shape[2]
        moved = np.asarray(result["bboxes"], np.float32).reshape(-1, 6)
        # It works in 0..1, so a box that ends where a crop starts may leave a trace.
        moved = moved[(moved[:, 2:4] - moved[:, :2] > ROUNDING).all(axis=1)]
        new_labels, rows = moved[:, 4:].round().astype(np.int64).T
        # float32 rounds a very large label, so one that was left alone is taken as it was.
        is_unchanged = moved[:, 4] == sample.labels[rows].astype(np.float32)
        labels = np.where(is_unchanged, sample.labels[rows], new_labels)
        fields = {name: values[rows] for name, values in sample.fields.items()}
        if (masks is not None or points is not None) and len(set(rows)) < len(rows):
            raise _repeats_objects(sample.ref(position))
        if "masks" in fields:
            all_masks = np.zeros((0, *size)) if masks is None else np.asarray(result["masks"])
            all_masks = all_masks.reshape(-1, *size).astype(
                np.uint8 if masks is None else masks.dtype
            )
            fields["masks"] = box_field("masks").encode(all_masks[rows])
        if points is not None:
            placed = _place(sample, points, result["keypoints"], sample.ref(position))
            fields |= {name: values[rows] for name, values in placed.items()}
        after = replace(
            sample,
            image=image,
            size=size,
            labels=labels,
            fields=fields,
            record=SampleRecord(sample.record.id),
        )
        after.boxes = sample.boxes[rows]
        after.set_boxes(moved[:, :4].copy())
        return after, rows

    def _pipeline(self, has_keypoints: bool) -> Any:
        """With parameters for keypoints it warns of, or refuses, steps that cannot move them."""
        import albumentations

        if has_keypoints not in self._pipelines:
            points = albumentations.KeypointParams("xy", remove_invisible=False)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Got processor for")  # colour steps alone
                self._pipelines[has_keypoints] = albumentations.Compose(
                    copy.deepcopy(self.transforms),
                    self.box_params,
                    points if has_keypoints else None,
                    p=self.given.p,
                    mask_interpolation=self.given.mask_interpolation,
                )
        return self._pipelines[has_keypoints]


def _with_row_numbers(rows: np.ndarray) -> np.ndarray:
    return np.column_stack([rows, np.arange(len(rows))]).astype(np.float32)


def _in_corners(params: Any) -> Any:
    """The same box filters, for corners in pixels. The format's argument has several names."""
    _, *names = inspect.signature(type(params)).parameters
    kept = {name: value for name, value in vars(params).items() if name in names}
    kept.pop("bbox_type", None)
    # A corner on the border may be past it after rounding.
    clips = {name: True for name in _CLIP_OPTIONS if name in names}
    return type(params)("pascal_voc", **kept | clips | {"label_fields": None})


def _make_borders_constant(step: Any) -> None:
    """Most steps give no box to the copy of an object, and none gives it a mask of its own."""
    if getattr(step, "border_mode", None) in _REPEATING_BORDERS:
        step.border_mode = _CONSTANT_BORDER
    for inner in getattr(step, "transforms", ()):
        _make_borders_constant(inner)


def _point_fields(sample: Sample) -> dict[str, np.ndarray]:
    return {name: sample.fields[name] for name in ("corners", "keypoints") if name in sample.fields}


def _all_points(sample: Sample) -> np.ndarray | None:
    """The markers, the corners and the keypoints, as ``(P, 2)``. None if there are only markers."""
    points = [values[..., :2].reshape(-1, 2) for values in _point_fields(sample).values()]
    if not points or not len(sample.boxes):
        return None
    return np.concatenate([_MARKERS * sample.size[::-1], *points])


def _place(sample: Sample, given: np.ndarray, result: Any, ref: SampleRef) -> dict[str, np.ndarray]:
    """The corners and keypoints, from numbered rows. A keypoint that a step removed is hidden."""
    rows = np.asarray(result, np.float32).reshape(-1, 3)
    numbers = rows[:, 2].round().astype(np.int64)
    if len(set(numbers)) < len(numbers):
        raise _repeats_objects(ref)
    is_marker = numbers < len(_MARKERS)
    if (matrix := fit_affine(given[numbers[is_marker]], rows[is_marker, :2])) is None:
        raise UNREADABLE_SAMPLE.exception(
            f"The transform removes most points of {ref}, so its keypoints or corners cannot "
            "follow. Put distortions ahead of crops.",
            ref,
        )
    moved, is_kept = given @ matrix[:2] + matrix[2], np.isin(np.arange(len(given)), numbers)
    moved[numbers] = rows[:, :2]
    # It flips and rotates a point as the index of a pixel, which is half a pixel from its centre.
    left, _, right = np.linalg.svd(matrix[:2])
    moved += 0.5 - 0.5 * (left @ right).sum(axis=0)

    fields, start = {}, len(_MARKERS)
    for name, before in _point_fields(sample).items():
        own = slice(start, start := start + before[..., 0].size)
        fields[name] = after = before.copy()
        after[..., :2] = moved[own].reshape(*before.shape[:2], 2)
        after[..., 2:] *= is_kept[own].reshape(*before.shape[:2], 1)
        if name == "keypoints" and np.linalg.det(matrix[:2]) < 0:
            fields[name] = after[:, order_after_mirror(sample.flip_pairs, after.shape, ref)]
    return fields


def _repeats_objects(ref: SampleRef) -> Exception:
    return UNREADABLE_SAMPLE.exception(
        f"The transform repeats or splits objects of {ref}, so their masks, keypoints or corners "
        "cannot be matched to their boxes. Leave out grid shuffles.",
        ref,
    )
