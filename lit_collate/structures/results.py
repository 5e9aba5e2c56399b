"""Predictions and targets as users get them: which image each is of, and what its labels mean."""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.arrays import as_array
from lit_collate.structures.carrier import ANNOTATIONS, CLASSES, PATH, SIZE, SOURCE
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.devices import to_cpu
from lit_collate.structures.fields import box_field
from lit_collate.structures.geometry import Size
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.targets import Prediction, Target
from lit_collate.structures.types import BoxDict

class_map = lru_cache(maxsize=16)(ClassMap.by_label)
"""`ClassMap.by_label` for the names that every image of a run repeats."""

_MOST_MASK_PIXELS = 16 * 10**9
"""Of one image's masks together. Each takes a byte."""


def original_predictions(
    records: BatchRecords, found: Sequence[BoxDict], compact: bool = False
) -> list[Prediction]:
    """A batch's predictions in original pixels, on the CPU, each with its image's identity.

    Masks are ``(N, H, W)`` bool. With ``compact``, which is for metrics, each is a `Mask`.
    """
    restored = records.restore_compactly(to_cpu(found))
    for prediction, record, geometry in zip(restored, records, records.geometries):
        if not compact:
            expand_masks(prediction, geometry.original)
        prediction["image_id"] = record.id
        PATH.put(record.path, prediction)
        SIZE.put(record.geometry.original if record.geometry else None, prediction)
        SOURCE.put(record.source, prediction)
        if record.labelled and record.ground_truth:
            ANNOTATIONS.put(digests(record.ground_truth), prediction)
    return [one for one, record in zip(restored, records) if not record.is_repeat]


def expand_masks(prediction: Prediction, size: Size) -> None:
    """Turn compact masks, if there are any, into ``(N, H, W)`` bool."""
    if isinstance(rows := prediction.get("masks"), np.ndarray):
        if len(rows) * math.prod(size) > _MOST_MASK_PIXELS:
            raise INVALID_ARGUMENT.exception(
                f"The {len(rows):,} masks of an image of {size[0]:,} x {size[1]:,} would take more "
                f"than {_MOST_MASK_PIXELS // 10**9} GB. Keep fewer by a higher min_score, or "
                "predict on parts of the image."
            )
        pixels = box_field("masks").decode(rows, size)
        prediction["masks"] = torch.from_numpy(pixels).bool()


def original_targets(records: BatchRecords, compact: bool = False) -> list[Target]:
    """A batch's annotations in original pixels, each with its image's file."""
    targets = records.original_targets(compact)
    for target, record in zip(targets, records):
        PATH.put(record.path, target)
    return targets


def digests(target: BoxDict) -> tuple[str, str]:
    """A hash of an image's boxes, and one of its boxes and labels. Empty if it has no box."""
    boxes, labels = (as_array(target.get(name)).astype(np.float32) for name in ("boxes", "labels"))
    if not boxes.size:
        return "", ""
    of_boxes = hashlib.blake2b(boxes.round(1).tobytes(), digest_size=8).hexdigest()
    return of_boxes, of_boxes + hashlib.blake2b(labels.tobytes(), digest_size=8).hexdigest()


def labels_of(result: BoxDict) -> np.ndarray:
    return as_array(result.get("labels")).reshape(-1).astype(np.int64)


def note_classes(result: BoxDict, classes: Sequence[str] | None, first_label: int = 1) -> None:
    """Note what the labels mean. That holds for as long as they are not edited."""
    CLASSES.put((classes, first_label, labels_of(result).tolist()) if classes else None, result)


def noted_classes(result: BoxDict) -> ClassMap | None:
    """What the labels mean, if that was noted and they were not edited since."""
    noted = CLASSES.of(result)
    if noted is None or noted[2] != labels_of(result).tolist():
        return None
    return class_map(tuple(noted[0]), noted[1])


def own_names(result: BoxDict) -> list[str] | None:
    """The ``names`` of the boxes, if they say more than the labels and their noted classes do.

    Names that are still as they were handed out do not, and neither do the labels' own numbers.
    """
    names, labels = list(map(str, result.get("names", ()))), labels_of(result).tolist()
    classes, _, handed_out = CLASSES.of(result) or ((), 1, labels)
    if names == [ClassMap(tuple(classes)).name_of(label) for label in handed_out]:
        return None
    return names if len(names) == len(as_array(result["boxes"]).reshape(-1, 4)) else None
