"""Write predictions as a COCO results file."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lit_collate.evaluation.metrics.base import (
    PREDICTION_COLUMNS,
    UNPAIRED_PREDICTIONS,
    as_arrays,
    as_xywh,
    finite_rows,
)
from lit_collate.evaluation.pairing import NestedPredictions, flatten_predictions
from lit_collate.loading.ranks import all_ranks_arrive, current_shard, gather_from_ranks
from lit_collate.problems import Code, plural
from lit_collate.structures.record import plain_id
from lit_collate.structures.types import BoxDict

RESULTS_INCOMPLETE = Code(
    "results-incomplete",
    "warning",
    meaning="A COCO results file lacks some detections: they are not finite, their label has no "
    "category id, or they are on another rank.",
    fix="Pass the `category_ids` of the predicted dataset, and call `write_coco_results` on every "
    "rank.",
)

ByImage = dict[object, list[dict[str, object]]]

_PATIENCE = 60
"""Seconds to wait for the other ranks, since a program may call us on one rank only."""
_OFFICIAL_NAME = re.compile(r"(?:.*/)?(?:COCO_[a-z]+\d{4}_)?(000\d{9})")
"""COCO names each of its images after its id."""


def write_coco_results(
    predictions: NestedPredictions,
    path: str | os.PathLike[str],
    category_ids: Sequence[int | str | None],
) -> None:
    """Write predictions as COCO results JSON, with the original image and category ids.

    Ids that are COCO's own file names, such as ``"000000000139"``, are written as its numbers.
    On several ranks, call it on all of them: their predictions are joined, and written once.

    Args:
        predictions: what ``Trainer.predict`` returns, or the first result of ``get_preds``: dicts
            of ``image_id``, ``boxes`` in original pixels, ``labels`` and ``scores``.
        path: the file to write.
        category_ids: the original id of each label, such as ``dataset.category_ids``.

    Example:
        >>> from pathlib import Path
        >>> import lit_collate as lc
        >>> found = {"image_id": 139, "boxes": [[8, 8, 40, 30]], "labels": [1], "scores": [0.5]}
        >>> lc.write_coco_results([found], "results.json", category_ids=[None, 18])
        >>> Path("results.json").read_text()
        '[{"image_id": 139, "category_id": 18, "bbox": [8.0, 8.0, 32.0, 22.0], "score": 0.5}]'
    """
    by_image: ByImage = {}
    left_out: Counter[str] = Counter()
    for found in flatten_predictions(predictions):
        image_id, arrays = _image_id(found), as_arrays(found, PREDICTION_COLUMNS)
        results = by_image.setdefault(image_id, [])
        boxes, scores = as_xywh(arrays["boxes"]).tolist(), arrays["scores"].tolist()
        labels = arrays["labels"].astype(int).tolist()
        for is_finite, box, label, score in zip(finite_rows(arrays), boxes, labels, scores):
            if not is_finite:
                left_out["with a value that is not finite"] += 1
            elif category_ids[label] is None:
                left_out[f"with the label {label}, which has no category id"] += 1
            else:
                ids = {"image_id": image_id, "category_id": category_ids[label]}
                results.append({**ids, "bbox": box, "score": score})
    for reason, count in left_out.items():
        RESULTS_INCOMPLETE.warn(f"Left out of the results: {plural(count, 'detection')} {reason}.")
    _write_once(by_image, os.fspath(path))


def _write_once(own: ByImage, path: str) -> None:
    """Join the results of the ranks that name the same path, and write each image once."""
    ranks, rank = current_shard()
    are_together = ranks > 1 and all_ranks_arrive(_PATIENCE)
    if ranks > 1 and not are_together:
        RESULTS_INCOMPLETE.warn(
            f"Only rank {rank} called write_coco_results, so {path} has only its predictions. "
            "Call it on every rank."
        )
    shards = gather_from_ranks((rank, path, own)) if are_together else [(rank, path, own)]
    shards = [shard for shard in shards if shard[1] == path]
    if rank == shards[0][0]:
        joined: ByImage = {}
        for *_, by_image in shards:
            joined |= {key: rows for key, rows in by_image.items() if key not in joined}
        results = [row for rows in joined.values() for row in rows]
        Path(path).write_text(json.dumps(results), encoding="utf-8")
    if are_together:
        gather_from_ranks(None)  # no rank goes on before the file is there


def _image_id(found: BoxDict) -> object:
    if (image_id := plain_id(found.get("image_id"))) is None:
        raise UNPAIRED_PREDICTIONS.exception(
            'A prediction has no "image_id". Predict on a dataset, whose targets each have one.'
        )
    if isinstance(image_id, str) and (match := _OFFICIAL_NAME.fullmatch(image_id)):
        return int(match[1])
    return image_id
