"""A map-style dataset with the pipeline's per-sample steps behind it."""

import random
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch.utils.data import Dataset

from lit_collate.inputs.seeding import SampleSeeder
from lit_collate.loading.litdata import LitDataSource, StreamedItem
from lit_collate.loading.pipeline import NoSample, SamplePipeline
from lit_collate.loading.samplers import NO_IMAGE, Repeat, SeededIndex, draw_index
from lit_collate.loading.sources import index_sources
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import MapDataset


class MappedDataset(Dataset[Sample | NoSample]):
    repeats_augmentation = False
    """For ``overfit_batches``, which wants the very same batches in every epoch."""

    def __init__(
        self, source: MapDataset, pipeline: SamplePipeline, draws: np.ndarray | None = None
    ) -> None:
        self.source, self.pipeline, self.draws = source, pipeline, draws
        self._seeded = SampleSeeder(source, pipeline.transform)
        is_stock_stream = isinstance(source, LitDataSource) and not source.runs_users_code
        is_ours = is_stock_stream or index_sources(source) is not None
        self.thread_safe = is_ours and not pipeline.uses_global_rng

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Sample | NoSample:
        if index == NO_IMAGE:
            return NoSample.EMPTY_SHARD
        position = int(index)
        key = index if isinstance(index, StreamedItem) else position
        if not self.pipeline.training:
            sample = self.pipeline.prepare(self.source[key], position)
            if isinstance(index, Repeat) and isinstance(sample, Sample):
                sample.record.is_repeat = True
            return sample
        if isinstance(index, SeededIndex):
            seed = index.seed
        else:  # another sampler has taken the place of ours
            seed = position if self.repeats_augmentation else int(torch.randint(2**62, ()))
        # A user's dataset may draw random numbers of its own.
        with nullcontext() if self.thread_safe else self._seeded(seed):
            sample = self.pipeline.prepare(self.source[key], position, seed)
        if isinstance(sample, Sample):
            sample.is_in_plain_epoch = getattr(index, "is_in_plain_epoch", False)
        return sample

    def collate(self, prepared: Sequence[Sample | NoSample]) -> DetectionBatch:
        return self.pipeline.collate(prepared, self._draw_sample)

    def _draw_sample(self, rng: random.Random) -> Sample | None:
        sample = self[draw_index(len(self), self.draws, rng)]
        return sample if isinstance(sample, Sample) else None
