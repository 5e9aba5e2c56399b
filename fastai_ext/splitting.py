"""fastai's ``valid_pct`` and ``splitter``, for a dataset."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from lit_collate.io.dataset import index_subset

Splitter = Callable[[Any], Sequence[Sequence[int]]]


def split_dataset(
    dataset: Any, valid_pct: float | None, splitter: Splitter | None, seed: int
) -> list[Subset[Any]]:
    """A ``splitter`` gets the image files as paths, or the dataset itself if it has no files."""
    if splitter is not None and valid_pct is not None:
        raise ValueError("Pass valid_pct or splitter, not both.")
    if splitter is not None:
        images = index_subset(dataset)
        paths = None if images is None else [Path(images.path(i)) for i in range(len(images))]
        parts = splitter(dataset if paths is None else paths)
    else:
        share = 0.2 if valid_pct is None else valid_pct
        if not 0 <= share < 1:
            raise ValueError(f"valid_pct={valid_pct!r} must be at least 0, and below 1.")
        order = np.random.default_rng(seed).permutation(len(dataset)).tolist()
        cut = int(share * len(dataset))
        parts = [sorted(order[cut:]), sorted(order[:cut])]
    return [Subset(dataset, _as_positions(part)) for part in parts]


def _as_positions(part: Sequence[int]) -> list[int]:
    values = np.asarray(list(part))
    return (np.flatnonzero(values) if values.dtype == bool else values.astype(int)).tolist()
