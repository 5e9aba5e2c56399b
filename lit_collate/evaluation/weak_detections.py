"""Hide the weak detections from the user of ``predict``, and keep them for whatever scores them."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lit_collate.evaluation.overlaps import MASKS
from lit_collate.problems import Code
from lit_collate.structures.arrays import as_array
from lit_collate.structures.carrier import COLUMNS, Fact
from lit_collate.structures.fields import SHAPE_FIELDS
from lit_collate.structures.masks import RunLengths
from lit_collate.structures.types import MIN_SCORE, BoxDict

WEAK_DETECTIONS_LOST = Code(
    "weak-detections-lost",
    "error",
    meaning="Predictions at the default threshold were edited or converted, so the weak "
    "detections that mAP needs no longer go with them.",
    fix="Predict with `min_score=0`.",
)

_WEAK = Fact[tuple[dict[str, Any], dict[str, list[Any]]]]("weak")
"""The columns of the hidden detections, and those of the others as they were handed out."""
_ENOUGH_SCORES, _NEAR = 10, 0.05


def hide(weak: BoxDict, shown: BoxDict) -> None:
    """Let the ``shown`` detections carry the ``weak`` ones, of which there may be none."""
    columns = {name: weak[name] for name in (*COLUMNS, *SHAPE_FIELDS) if len(weak.get(name, ()))}
    if "masks" in columns:  # as plain run lengths, which are small and which torch.load accepts
        runs = MASKS.read(weak, "prediction")
        columns["masks"] = [
            (mask.size, torch.from_numpy(mask.counts.astype(np.int32))) for mask in runs
        ]
    handed_out = {name: _summary(name, shown[name]) for name in (*columns, "names") if columns}
    _WEAK.put((columns, handed_out), shown)


def _summary(name: str, values: object) -> list[Any]:
    """What an edit changes, and a move to another device or a wider dtype does not."""
    array = as_array(values)
    if name not in SHAPE_FIELDS:
        return array.tolist()
    if name == "masks":
        return [zlib.crc32(np.packbits(mask.astype(bool, copy=False)).data) for mask in array]
    return [zlib.crc32(points.astype(np.float32).tobytes()) for points in array]


def with_weak_detections(found: BoxDict) -> BoxDict:
    """A prediction with the detections that it hides, if it hides any."""
    weak, handed_out = _WEAK.of(found) or ({}, {})
    if not weak:
        return found
    for column, values in handed_out.items():
        if column in found and _summary(column, found[column]) != values:
            raise WEAK_DETECTIONS_LOST.exception(
                f'The "{column}" of a prediction were edited, and its hidden detections below '
                f"{MIN_SCORE} were not. Predict with min_score=0, and then edit."
            )
    whole: dict[str, object] = {
        name: np.concatenate([as_array(found[name]).reshape(-1, *rows.shape[1:]), as_array(rows)])
        for name, rows in weak.items()
        if name in found and name != "masks"
    }
    if "masks" in weak and "masks" in found:
        hidden = (RunLengths(size, counts.numpy()) for size, counts in weak["masks"])
        whole["masks"] = [*found["masks"], *hidden]
    return {name: value for name, value in found.items() if name != "names"} | whole


def check_not_cut_off(predictions: Sequence[BoxDict]) -> None:
    """Refuse copies of ``predict``'s output, as from JSON, whose scores end at its default.

    Where ``names`` outnumber the scores, the user has filtered the detections, which is obeyed.
    """
    copies = [one for one in predictions if one.keys() >= {"names", "path"} and not _WEAK.of(one)]
    if any(len(one["names"]) > len(one["scores"]) for one in copies):
        return
    scores = {score for one in copies for score in as_array(one["scores"]).tolist()}
    are_all_lost = not scores and 0 < len(copies) == len(predictions)
    if are_all_lost or (len(scores) >= _ENOUGH_SCORES and 0 <= min(scores) - MIN_SCORE < _NEAR):
        raise WEAK_DETECTIONS_LOST.exception(
            f"The predictions are copies that have no score below {MIN_SCORE}, predict's default, "
            "so the weak detections are missing, and mAP would be too low. Predict with "
            f"min_score=0. To score only these, pass min_score={MIN_SCORE} to evaluate."
        )
