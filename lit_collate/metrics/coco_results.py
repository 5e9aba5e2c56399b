"""COCO's results file."""

import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from lit_collate.core.errors import BatchError, DataWarning
from lit_collate.core.origin import plain_id
from lit_collate.core.types import BoxDict
from lit_collate.core.wording import plural
from lit_collate.metrics.base import PREDICTION_COLUMNS, as_arrays, finite_rows

NestedPredictions = Iterable["BoxDict | NestedPredictions"]

_OFFICIAL_NAME = re.compile(r"(?:.*/)?(?:COCO_[a-z]+\d{4}_)?(000\d{9})")
"""COCO names each of its images after its id."""


def write_coco_results(
    predictions: NestedPredictions,
    path: str | os.PathLike[str],
    category_ids: Sequence[int | str | None],
) -> None:
    """Write predictions as COCO results JSON, with the original image and category ids.

    Ids that are COCO's own file names, such as ``"000000000139"``, are written as its numbers.

    Args:
        predictions: what ``Trainer.predict`` returns, or the first result of ``get_preds``: dicts
            of ``image_id``, ``boxes`` in original pixels, ``labels`` and ``scores``.
        path: the file to write.
        category_ids: the original id of each label, such as ``dataset.category_ids``.
    """
    results = []
    left_out: Counter[str] = Counter()
    for found in flatten_predictions(predictions):
        image_id, arrays = _image_id(found), as_arrays(found, PREDICTION_COLUMNS)
        columns = as_xywh(arrays["boxes"]), arrays["labels"].astype(int), arrays["scores"]
        for is_finite, box, label, score in zip(
            finite_rows(arrays), *(c.tolist() for c in columns)
        ):
            if not is_finite:
                left_out["with a value that is not finite"] += 1
            elif category_ids[label] is None:
                left_out[f"with the label {label}, which has no category id"] += 1
            else:
                ids = {"image_id": image_id, "category_id": category_ids[label]}
                results.append({**ids, "bbox": box, "score": score})
    for reason, count in left_out.items():
        message = f"Left out of the results: {plural(count, 'detection')} {reason}."
        warnings.warn(message, DataWarning, stacklevel=2)
    Path(path).write_text(json.dumps(results), encoding="utf-8")


def as_xywh(boxes: np.ndarray) -> np.ndarray:
    """Rounding takes float32 corners back to a file's decimals, on which an IoU may sit exactly."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).round(3)


def flatten_predictions(predictions: NestedPredictions) -> Iterator[BoxDict]:
    for entry in predictions:
        if isinstance(entry, Mapping):
            yield entry
        elif isinstance(entry, list | tuple):
            yield from flatten_predictions(entry)
        else:
            raise BatchError(
                f"Predictions must be a list of dicts, one per image, and hold a "
                f"{type(entry).__name__}."
            )


def _image_id(found: BoxDict) -> object:
    if (image_id := plain_id(found.get("image_id"))) is None:
        raise BatchError(
            'A prediction has no "image_id". Predict on a dataset, whose targets each have one.'
        )
    if isinstance(image_id, str) and (match := _OFFICIAL_NAME.fullmatch(image_id)):
        return int(match[1])
    return image_id
