"""Hide the weak detections from the user of ``predict``, and keep them for whatever scores them."""

from collections.abc import Sequence
from typing import TypeVar, cast

import numpy as np
from torch import Tensor

from lit_collate.problems import Code
from lit_collate.structures.arrays import as_array
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.notes import COLUMNS, add_note, is_unedited, note_classes, note_of
from lit_collate.structures.types import MIN_SCORE, BoxDict

WEAK_DETECTIONS_LOST = Code(
    "weak-detections-lost",
    "error",
    meaning="Predictions at the default threshold were edited or converted, so the weak "
    "detections that mAP needs no longer go with them.",
    fix="Predict with `min_score=0`.",
)

Found = TypeVar("Found", bound=BoxDict)

_ENOUGH_SCORES, _JUST_ABOVE = 10, 0.05


def apply_min_score(
    found: Found,
    min_score: float | None,
    classes: ClassMap | None = None,
    max_detections: int | None = None,
) -> Found:
    """The detections from ``min_score`` up. This is the last step of ``predict``.

    Args:
        found: all of one image's detections, on the CPU and in its own pixels, with any ``names``.
        min_score: the user's, which is obeyed. With None, those below 0.5 are only hidden.
        classes: the model's.
        max_detections: the cap that the user gave the model, which COCO's mAP then takes too.
    """
    is_shown = found["scores"] >= (MIN_SCORE if min_score is None else min_score)
    shown = {
        name: value[is_shown]
        if isinstance(value, Tensor) and value.shape[:1] == is_shown.shape
        else value
        for name, value in found.items()
    }
    if "names" in found:
        shown["names"] = [name for name, keep in zip(found["names"], is_shown.tolist()) if keep]
    add_note(shown, note_of(found) | {"max_detections": max_detections})
    if classes is not None:
        note_classes(shown, classes.names, classes.first_label)
    if min_score is None and not is_shown.all():
        values = {
            name: as_array(shown[name]).tolist() for name in (*COLUMNS, "names") if name in shown
        }
        add_note(shown, {"shown": values, "weak": {k: found[k][~is_shown] for k in COLUMNS}})
    return cast(Found, shown)


def with_weak_detections(found: BoxDict) -> BoxDict:
    """A prediction with the detections that `apply_min_score` hid, if it hid any."""
    note = note_of(found)
    if "weak" not in note:
        return found
    for column in note["shown"]:
        if column in found and not is_unedited(found, column):
            raise WEAK_DETECTIONS_LOST.exception(
                f'The "{column}" of a prediction were edited, and its hidden detections below '
                f"{MIN_SCORE} were not. Predict with min_score=0, and then edit."
            )
    whole = {
        name: np.concatenate([as_array(found[name]).reshape(-1, *weak.shape[1:]), as_array(weak)])
        for name, weak in note["weak"].items()
    }
    whole["labels"] = whole["labels"].astype(np.int64)
    return {name: value for name, value in found.items() if name != "names"} | whole


def check_not_cut_off(predictions: Sequence[BoxDict]) -> None:
    """Refuse output of ``predict`` that has lost its notes, if its scores end at the default."""
    bare = [one for one in predictions if one.keys() >= {"names", "path"} and not note_of(one)]
    scores = {score for one in bare for score in as_array(one["scores"]).tolist()}
    if len(scores) >= _ENOUGH_SCORES and 0 <= min(scores) - MIN_SCORE < _JUST_ABOVE:
        raise WEAK_DETECTIONS_LOST.exception(
            f"The scores end at {min(scores):.3f}, so the detections below predict's default of "
            f"{MIN_SCORE} are missing, and mAP would be too low. Predict with min_score=0. To "
            f"score only these, pass min_score={MIN_SCORE} to evaluate."
        )
