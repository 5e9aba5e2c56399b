"""A map-style dataset with the pipeline's per-sample steps behind it."""

import torch
from torch.utils.data import Dataset

from lit_collate.core.sample import Sample
from lit_collate.core.seeding import seeded
from lit_collate.core.types import MapDataset
from lit_collate.loading.pipeline import NoSample, SamplePipeline
from lit_collate.loading.samplers import NO_IMAGE, SeededIndex
from lit_collate.loading.sources import index_sources


class MappedDataset(Dataset[Sample | NoSample]):
    def __init__(self, source: MapDataset, pipeline: SamplePipeline) -> None:
        self.source, self.pipeline = source, pipeline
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
        if self.thread_safe:
            return self.pipeline.prepare(self.source[position], position, seed)
        with seeded(seed):  # the dataset may draw random numbers of its own
            return self.pipeline.prepare(self.source[position], position, seed)
