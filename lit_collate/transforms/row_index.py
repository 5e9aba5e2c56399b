"""Finding out which boxes a transform kept, so that every per-box field can follow them.

Each box has a row index, which goes through the transform with it. Most transforms filter only the
boxes and the labels, so there are three ways for the index to come back:

1. torchvision's own transforms never read a label's value. They get the index as the labels.
2. Any other transform gets it as the field ``row_index``, to filter like every other field.
3. If that transform selects ``labels[keep]`` and nothing more, the index gets the same selection.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchvision.transforms import v2

from lit_collate.core.origin import ORIGIN_KEY
from lit_collate.core.types import SampleTransform
from lit_collate.transforms.square_resize import SquareResize

ROW_INDEX = "row_index"
_READ_LABELS = (v2.Lambda, v2.MixUp, v2.CutMix)
_SELECTIONS = (
    *(Tensor.__getitem__, Tensor.index_select, Tensor.masked_select, Tensor.flip, Tensor.clone),
    *(torch.index_select, torch.masked_select, torch.flip, torch.clone),
)

Run = Callable[[dict[str, Any]], dict[str, Any]]
"""Calls the transform with a target, and gives the target that came back."""


def run_with_row_index(
    transform: SampleTransform, run: Run, target: dict[str, Any]
) -> tuple[dict[str, Any], np.ndarray | None]:
    """The transformed target, and the row that each of its boxes had. None if that is unknown."""
    labels = target["labels"]
    index = torch.arange(len(labels))
    if _ignores_label_values(transform):
        result = run({**target, "labels": index})
        rows = result["labels"]
        return {**result, "labels": labels[rows]}, rows.numpy()

    with _SelectRowsWithLabels(labels, index) as selections:
        result = run({ROW_INDEX: index, **target})
    candidates = []
    if ROW_INDEX not in target:  # otherwise the name is the user's own
        returned = result.pop(ROW_INDEX, index)
        if not np.array_equal(returned, index):
            candidates.append(returned)
    candidates += selections.likely_rows(result.get("labels"))
    if ORIGIN_KEY in result:
        candidates.append(result[ORIGIN_KEY].kept_rows)
    count = len(result.get("boxes", ()))
    return result, next((np.asarray(rows) for rows in candidates if len(rows) == count), None)


def _ignores_label_values(transform: object) -> bool:
    if type(transform) is SquareResize:
        return True
    if not type(transform).__module__.startswith("torchvision.transforms.v2."):
        return False
    if isinstance(transform, v2.ToDtype):  # with a dtype for each type, it may cast the labels
        return not isinstance(transform.dtype, dict)
    if isinstance(transform, _READ_LABELS):
        return False
    return all(map(_ignores_label_values, getattr(transform, "transforms", ())))


class _SelectRowsWithLabels(TorchFunctionMode):
    """While it is active, a selection from the labels is also made from their row index."""

    def __init__(self, labels: Tensor, index: Tensor) -> None:
        super().__init__()
        self._pairs = [(labels, index)]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SELECTIONS and args:
            rows = self._rows_of(args[0])
            if rows is not None and result.ndim == 1:
                self._pairs.append((result, func(rows, *args[1:], **(kwargs or {}))))
        return result

    def _rows_of(self, value: object) -> Tensor | None:
        return next((rows for labels, rows in self._pairs if labels is value), None)

    def likely_rows(self, labels: object) -> list[Tensor]:
        """The rows of these labels. If they were computed anew, those of the latest selections."""
        own = self._rows_of(labels)
        return [rows for _, rows in reversed(self._pairs)] if own is None else [own]
