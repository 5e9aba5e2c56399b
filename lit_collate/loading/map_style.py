"""A map-style dataset with the pipeline's per-sample steps behind it."""

import random
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch.utils.data import Dataset

from lit_collate.core.batch import DetectionBatch
from lit_collate.core.sample import Sample
from lit_collate.core.types import MapDataset
from lit_collate.loading.pipeline import NoSample, SamplePipeline
from lit_collate.loading.samplers import NO_IMAGE, SeededIndex, draw_index
from lit_collate.loading.seeded_sample import SampleSeeder
from lit_collate.loading.sources import index_sources


class MappedDataset(Dataset[Sample | NoSample]):
    def __init__(
        self, source: MapDataset, pipeline: SamplePipeline, draws: np.ndarray | None = None
    ) -> None:
        self.source, self.pipeline, self.draws = source, pipeline, draws
        self._seeded = SampleSeeder(source, pipeline.augmentation)
        self.thread_safe = index_sources(source) is not None and not pipeline.uses_global_rng

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Sample | NoSample:
        if index == NO_IMAGE:
            return NoSample.EMPTY_SHARD
        position = int(index)
        if not self.pipeline.training:
            return self.pipeline.prepare(self.source[position], position)
        seed = index.seed if isinstance(index, SeededIndex) else int(torch.randint(2**62, ()))
        # A user's dataset may draw random numbers of its own.
        with nullcontext() if self.thread_safe else self._seeded(seed):
            sample = self.pipeline.prepare(self.source[position], position, seed)
        if isinstance(sample, Sample):
            sample.is_in_plain_epoch = getattr(index, "is_in_plain_epoch", False)
        return sample

    def collate(self, prepared: Sequence[Sample | NoSample]) -> DetectionBatch:
        return self.pipeline.collate(prepared, self._draw_sample)

    def _draw_sample(self, rng: random.Random) -> Sample | None:
        sample = self[draw_index(len(self), self.draws, rng)]
        return sample if isinstance(sample, Sample) else None
