"""Datasets that run the pipeline's per-sample steps on a source: map-style or iterable."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from lit_collate.inputs.parse import parse_sample
from lit_collate.inputs.seeding import SampleSeeder, seeded
from lit_collate.io.parallel import progress_bar
from lit_collate.loading.litdata import LitDataSource
from lit_collate.loading.pipeline import NoSample, SamplePipeline
from lit_collate.loading.plans import BatchPlan, BlockSource, draw_image
from lit_collate.loading.ranks import Shard
from lit_collate.loading.sources import index_sources, load_ahead
from lit_collate.loading.store import ImageStore
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.geometry import Size
from lit_collate.structures.resampling import resample
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import MapDataset


class MappedDataset(Dataset[Sample | NoSample]):
    """A map-style source, which turns a `BatchPlan` into a batch."""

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
        self._store = None if is_ours or pipeline.options.tiling is None else ImageStore()

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, image: int) -> Sample | NoSample:
        return self._prepare(int(image), None, None)

    def __getitems__(self, plan: BatchPlan | Sequence[int]) -> DetectionBatch:
        """Build a batch. Bare positions come from a sampler that has taken the place of ours."""
        if not isinstance(plan, BatchPlan):
            plan = BatchPlan(list(map(int, plan)))
        if isinstance(self.source, BlockSource):
            self.source.look_ahead(plan)
        # A user's transform may shrink each image before the next is decoded.
        raws = load_ahead(self.source, plan.images) if self.thread_safe else [None] * len(plan)
        prepared = [self._prepare(*one, plan, raw) for one, raw in zip(plan.seeded_images(), raws)]
        loaded = [image for image, one in zip(plan, prepared) if isinstance(one, Sample)]

        def draw_sample(rng: random.Random) -> Sample | None:
            if self.pipeline.options.tiling:  # another image would have to be decoded
                image, seed = rng.choice(loaded), rng.getrandbits(63)
            elif isinstance(self.source, BlockSource):  # another block would have to be fetched
                image, seed = self.source.draw_near(rng.choice(loaded), rng), rng.getrandbits(63)
            else:
                image, seed = draw_image(len(self), self.draws, rng)
            sample = self._prepare(image, seed, plan)
            return sample if isinstance(sample, Sample) else None

        return self.pipeline.collate(prepared, draw_sample, plan)

    def collate(self, loaded: DetectionBatch | Sequence[Sample | NoSample]) -> DetectionBatch:
        """The loader's ``collate_fn``, to which torch also hands the batches that are built."""
        return loaded if isinstance(loaded, DetectionBatch) else self.pipeline.collate(loaded)

    def transformed_sizes(self) -> list[Size]:
        """The size of each image as the transform leaves it. It loads them all."""
        with seeded(0):
            samples = (self[i] for i in progress_bar("Reading sizes", range(len(self)), delay=1))
            return [one.size if isinstance(one, Sample) else (1, 1) for one in samples]

    def _prepare(
        self, image: int, seed: int | None, plan: BatchPlan | None, raw: object = None
    ) -> Sample | NoSample:
        if not self.pipeline.training:
            return self.pipeline.prepare(raw or self.source[image], image)
        if seed is None:
            seed = image if self.repeats_augmentation else int(torch.randint(2**62, ()))
        # A user's dataset may draw random numbers of its own.
        with nullcontext() if self.thread_safe else self._seeded(seed):
            return self.pipeline.prepare(raw or self._raw_sample(image, plan), image, seed)

    def _raw_sample(self, image: int, plan: BatchPlan | None) -> object:
        """A user's dataset gives an image once in an epoch, for all of its windows."""
        tiling = self.pipeline.options.tiling
        if self._store is None or tiling is None or plan is None or plan.seeds is None:
            return self.source[image]

        def load() -> Sample | None:
            with self._seeded((plan.epoch_seed + image) % 2**63):
                raw = self.source[image]
            if raw is None:
                return None
            sample = parse_sample(raw, self.pipeline.options, image)
            if tiling.cuts(sample.size):
                sample.image = resample(sample.image, tiling.kept(sample.size))
            return sample

        sample = self._store.get((image, plan.epoch_seed), load)
        if sample is not None and not tiling.cuts(sample.size):
            sample.image = sample.image.clone()  # a transform may write into it
        return sample


@dataclass(eq=False, repr=False)
class MappedStream(IterableDataset[Sample | NoSample]):
    """The prepared samples of an iterable source. Ranks take turns, unless it shards itself."""

    source: Iterable[object]
    pipeline: SamplePipeline
    shard: Shard
    batch_size: int
    seed: int
    shards_itself: bool
    equal_steps: bool = False
    """Whether a rank that is short of an image in evaluation repeats another rank's."""
    follows_ranks: bool = False
    """Whether its loader sets ``shard`` from the process group."""
    epoch: int = 0
    is_in_plain_epoch: bool = False

    def __iter__(self) -> Iterator[Sample | NoSample]:
        worker = getattr(get_worker_info(), "id", 0)
        training = self.pipeline.training
        rng = np.random.default_rng([self.seed, self.epoch, self.shard.rank, worker])
        seeder = SampleSeeder(self.source, self.pipeline.transform) if training else seeded
        share = self._own_share(worker)
        current, count = next(share, None), 0
        while current is not None:
            following = next(share, None)
            count += 1
            alone_in_last_batch = following is None and count > 1 and count % self.batch_size == 1
            if training and alone_in_last_batch:
                return  # BatchNorm cannot train on a batch of one
            position, raw, is_repeat = current
            seed = int(rng.integers(2**63))
            with seeder(seed):
                sample = self.pipeline.prepare(raw, position, seed)
            if isinstance(sample, Sample):
                sample.is_in_plain_epoch = self.is_in_plain_epoch
                if is_repeat:
                    sample.record.is_repeat = True
            yield sample
            current = following
        if count == 0 and worker == 0 and self.shard.ranks > 1 and not training:
            yield NoSample.EMPTY_SHARD  # as PlanSampler does for an empty shard

    def _own_share(self, worker: int) -> Iterator[tuple[int, object, bool]]:
        """This rank's raw samples, each with its position and whether it is a repeat."""
        ranks, rank = Shard() if self.shards_itself else self.shard
        # Ranks that share out one stream must see it in one order, also if it shuffles itself.
        seeding_rank = self.shard.rank if self.shards_itself else 0
        rng = np.random.default_rng([self.seed, self.epoch, seeding_rank, worker, 1])
        with seeded(int(rng.integers(2**63))):
            stream = enumerate(self.source)
        # In training, every rank must take the same number of steps.
        needed = ranks if self.pipeline.training else 1 if self.equal_steps else rank + 1
        while True:
            with seeded(int(rng.integers(2**63))):
                one_per_rank = list(itertools.islice(stream, ranks))
            if len(one_per_rank) < needed:
                return
            is_repeat = rank >= len(one_per_rank)
            yield *one_per_rank[0 if is_repeat else rank], is_repeat
