"""Drawing some images more often than others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from lit_collate.inputs.datasets import replace_parts
from lit_collate.inputs.parse import DatasetSample
from lit_collate.inputs.seeding import seeded
from lit_collate.loading.pipeline import SamplePipeline
from lit_collate.loading.sources import IndexSource
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import MapDataset


def repeat_factors(labels_per_image: Sequence[Sequence[int]]) -> np.ndarray:
    """How often an epoch shows each image: the square root of how rare its rarest class is.

    This is the repeat-factor sampling of LVIS (Gupta et al., 2019). Its fixed threshold, a class
    in 1 of 1,000 images, does nothing on a small dataset. Here it is the average class's frequency.
    """
    present = [set(labels) for labels in labels_per_image]
    classes, counts = np.unique(
        [label for labels in present for label in labels], return_counts=True
    )
    if not len(classes):
        return np.ones(len(present))
    factor = dict(zip(classes.tolist(), np.sqrt(counts.mean() / counts).tolist()))
    return np.array([max([1.0, *(factor[label] for label in labels)]) for labels in present])


def expected_draws(count: int, repeats: np.ndarray | None, weights: Any) -> np.ndarray | None:
    """Both kinds of weight in one. ``weights`` are relative, and leave an epoch's length alone."""
    if weights is None:
        return repeats
    weights = np.asarray(weights, np.float64)
    if weights.shape != (count,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(
            f"sample_weights has the shape {weights.shape}, for {count} images. "
            "Give one finite weight of 0 or more per training image."
        )
    if not weights.any():
        raise ValueError("Every one of sample_weights is 0. Give some images a weight.")
    repeats = np.ones(count) if repeats is None else repeats
    draws = repeats * weights
    return draws * repeats.sum() / draws.sum()


def read_labels(source: MapDataset, pipeline: SamplePipeline) -> list[list[int]]:
    """The labels that each image is trained on. Only a user's own dataset has to load images."""
    annotations = replace_parts(source, _without_pixels)
    reader = SamplePipeline(pipeline.options, pipeline.training)
    labels = []
    with seeded(0):
        for i in tqdm(range(len(source)), "Reading labels", leave=False, unit="image", delay=1):
            sample = reader.prepare(annotations[i], i)
            labels.append(sample.labels.tolist() if isinstance(sample, Sample) else [])
    return labels


def _without_pixels(part: object) -> object:
    return _Annotations(part) if isinstance(part, IndexSource) else part


class _Annotations:
    def __init__(self, source: IndexSource) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, i: int) -> DatasetSample:
        images = self.source.images
        sample = images.sample(i, torch.empty(0), images.index.size(images.rows[i]))
        return DatasetSample(sample, self.source.own_classes)
