"""What both hosts do to a detector's output."""

from collections.abc import Sequence
from typing import cast

from lit_collate.core.types import BoxDict, Prediction


def drop_background(predictions: Sequence[BoxDict], first_label: int = 1) -> list[Prediction]:
    """RetinaNet and FCOS score the background as if it were a class."""
    kept = []
    for prediction in predictions:
        rows = prediction["labels"] >= first_label
        kept.append(cast(Prediction, {name: values[rows] for name, values in prediction.items()}))
    return kept
