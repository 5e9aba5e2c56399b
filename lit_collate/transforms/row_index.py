"""Finding out which boxes a transform kept, so that every per-box field can follow them.

Each box has a row index, which must come out of the transform with it. Transforms filter the boxes
and the labels, and leave alone any field that they do not know, so the index cannot be a field.

- torchvision's own transforms never read a label's value. They get the index as the labels.
- A user's function may read them, and gets the real labels. When it selects ``labels[keep]``, the
  same selection is made from the index.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchvision.transforms import v2

from lit_collate.core.types import SampleTransform
from lit_collate.transforms.square_resize import SquareResize

_READ_LABELS = (v2.Lambda, v2.MixUp, v2.CutMix)
_COPIES = (Tensor.clone, torch.clone, Tensor.__deepcopy__)
_SELECTIONS = (
    Tensor.__getitem__,
    Tensor.index_select,
    Tensor.masked_select,
    Tensor.flip,
    torch.index_select,
    torch.masked_select,
    torch.flip,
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
        return {**result, "labels": labels[result["labels"]]}, result["labels"].numpy()

    boxes = target["boxes"].tolist()
    with _SelectRowsWithLabels(labels, index) as selections:
        result = run(target)
    rows = selections.rows_of(result.get("labels"))
    if rows is None:  # the labels were computed anew, as by labels[keep] + 1
        rows = _reordering(boxes, result["boxes"])
    if rows is None:
        rows = selections.last_selection
    return result, rows.numpy() if len(rows) == len(result["boxes"]) else None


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


def _reordering(before: list[list[float]], after: Any) -> Tensor | None:
    """The rows, if the very same boxes came back, in any order."""
    boxes = np.asarray(after).tolist()
    if sorted(boxes) != sorted(before):
        return None
    rows = np.empty(len(boxes), np.int64)
    order_before, order_after = (
        sorted(range(len(table)), key=table.__getitem__) for table in (before, boxes)
    )
    rows[order_after] = order_before
    return torch.from_numpy(rows)


class _SelectRowsWithLabels(TorchFunctionMode):
    """While it is active, a selection from the labels is also made from their row index."""

    def __init__(self, labels: Tensor, index: Tensor) -> None:
        super().__init__()
        self._pairs = [(labels, index)]
        self.last_selection = index

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not args or (func not in _SELECTIONS and func not in _COPIES):
            return result
        rows = self.rows_of(args[0])
        if rows is not None and result.ndim == 1:
            if func in _SELECTIONS:
                rows = self.last_selection = func(rows, *args[1:], **(kwargs or {}))
            self._pairs.append((result, rows))
        return result

    def rows_of(self, value: object) -> Tensor | None:
        """The rows of the labels, or of a copy of them or a selection from them."""
        if type(value) is not Tensor:
            return None
        for labels, rows in self._pairs:
            if labels is value or (value.device == labels.device and value.is_set_to(labels)):
                return rows
        return None
