"""Finding the images of each label from a dataset's annotations, with no image loaded."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from lit_collate.io.dataset import index_subset
from lit_collate.loading.mapped import MappedDataset
from lit_collate.loading.sources import DescribedSource, IndexSource


def one_image_per_label(dataset: Any) -> list[int]:
    """The position of an image for each label of each part, with the highest labels first. It is
    empty unless every part has its annotations at hand."""
    if (rows := _annotations(dataset)) is None:
        return []
    _, first = np.unique(rows[:, 1:], axis=0, return_index=True)
    return list(dict.fromkeys(rows[first[::-1], 0].tolist()))


def _annotations(dataset: Any, part: int = 0) -> np.ndarray | None:
    """One row per box: its image's position, its label in its own part, and that part."""
    if isinstance(dataset, MappedDataset):
        return _annotations(dataset.source)
    if isinstance(dataset, DescribedSource):
        return _annotations(dataset.dataset, part)
    if isinstance(dataset, Subset):
        rows = _annotations(dataset.dataset, part)
        return None if rows is None else _select(rows, dataset.indices, len(dataset.dataset))  # type: ignore[arg-type]
    if isinstance(dataset, ConcatDataset):
        parts = [_annotations(one, part + i) for i, one in enumerate(dataset.datasets)]
        starts = [0, *dataset.cumulative_sizes]
        moved = [
            rows + np.array([start, 0, 0]) for rows, start in zip(parts, starts) if rows is not None
        ]
        return np.concatenate(moved) if len(moved) == len(parts) else None
    images = dataset.images if isinstance(dataset, IndexSource) else index_subset(dataset)
    if images is not None:
        index = images.index
        image_of_box = np.repeat(np.arange(len(index)), np.diff(index.offsets))
        rows = np.stack([image_of_box, index.labels, np.full(len(image_of_box), part)], axis=1)
        return _select(rows, images.rows, len(index))
    if hasattr(getattr(dataset, "coco", None), "catToImgs") and hasattr(dataset, "ids"):
        position_of = {image_id: i for i, image_id in enumerate(dataset.ids)}
        pairs = ((label, image) for label, ids in dataset.coco.catToImgs.items() for image in ids)
        listed = [
            (position_of[image], label, part) for label, image in pairs if image in position_of
        ]
        return np.array(listed, np.int64).reshape(-1, 3)
    return None


def _select(rows: np.ndarray, chosen: Any, length: int) -> np.ndarray:
    new_position = np.full(length, -1)
    new_position[np.asarray(chosen, np.int64)] = np.arange(len(chosen))
    rows = np.column_stack([new_position[rows[:, 0]], rows[:, 1:]])
    return rows[rows[:, 0] >= 0]
