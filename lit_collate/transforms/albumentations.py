"""Running an albumentations pipeline on a sample, seeded, with every per-box field in step."""

import copy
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
        boxes = own.params if own else albumentations.BboxParams("pascal_voc")
        boxes.format, boxes.label_fields = "pascal_voc", None
        boxes.clip = True  # a corner on the border may be past it after rounding
        self.given, self.box_params = given, boxes
        self._pipelines: dict[bool, Any] = {}

    @property
    def transforms(self) -> list[Any]:
        return list(self.given.transforms)

    def apply(
        self, sample: Sample, position: int | None, per_box: Collection[str]
    ) -> tuple[Sample, np.ndarray]:
        """The transformed sample, not yet clipped, and the row that each of its boxes had."""
        masks = sample.arrays().get("masks") if len(sample.boxes) else None
        points = sample.fields.get("keypoints")
        data = {
            "image": np.array(sample.image.detach().numpy().transpose(1, 2, 0), order="C"),
            "bboxes": _with_row_numbers(np.column_stack([sample.boxes, sample.labels])),
        }
        if masks is not None:
            data["masks"] = np.array(masks, np.uint8 if masks.dtype == bool else None, order="C")
        if points is not None:
            data["keypoints"] = _with_row_numbers(points[..., :2].reshape(-1, 2))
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
            raise UNREADABLE_SAMPLE.exception(
                f"The transform repeats or splits objects of {sample.ref(position)}, so their "
                "masks or keypoints cannot be matched to their boxes. Pad with a constant in "
                "place of a reflection, and leave out grid shuffles.",
                sample.ref(position),
            )
        if "masks" in fields:
            all_masks = np.zeros((0, *size)) if masks is None else np.asarray(result["masks"])
            all_masks = all_masks.reshape(-1, *size).astype(
                np.uint8 if masks is None else masks.dtype
            )
            fields["masks"] = box_field("masks").encode(all_masks[rows])
        if points is not None:
            fields["keypoints"] = _place(points, result["keypoints"], sample.ref(position))[rows]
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


def _place(before: np.ndarray, moved: Any, sample: SampleRef) -> np.ndarray:
    """``(N, K, 2 or 3)`` keypoints from numbered rows. One that a step removed is hidden."""
    moved = np.asarray(moved, np.float32).reshape(-1, 3)
    numbers = moved[:, 2].round().astype(np.int64)
    if len(set(numbers)) < len(numbers):
        raise UNREADABLE_SAMPLE.exception(
            f"The transform repeats or splits objects of {sample}, so their masks or keypoints "
            "cannot be matched to their boxes. Pad with a constant in place of a reflection, and "
            "leave out grid shuffles.",
            sample,
        )
    given = before.reshape(-1, before.shape[-1])
    points = np.zeros_like(given)
    points[numbers] = np.column_stack([moved[:, :2], given[numbers, 2:]])
    return points.reshape(before.shape)
