"""Putting a source, the pipeline, a sampler and workers together into a loader."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch

from lit_collate.inputs.datasets import is_stream
from lit_collate.loading.litdata import (
    LitDataSource,
    StreamEvalSampler,
    StreamTrainSampler,
    litdata_class_names,
)
from lit_collate.loading.loaders import ResumingLoader, ThreadedLoader, TrainLoader
from lit_collate.loading.map_style import MappedDataset
from lit_collate.loading.pipeline import SamplePipeline
from lit_collate.loading.ranks import Shard
from lit_collate.loading.samplers import EvalSampler, TrainSampler
from lit_collate.loading.sources import index_sources
from lit_collate.loading.streams import MappedStream
from lit_collate.loading.workers import Parallelism, choose_parallelism
from lit_collate.structures.types import AnyDataset, MapDataset


@dataclass(frozen=True)
class LoaderOptions:
    """`DetectionDataModule` describes most of them."""

    batch_size: int
    seed: int
    num_workers: int | None = 0
    drop_last: bool = False
    pin_memory: bool = False
    persistent_workers: bool = True
    multiprocessing_context: str | None = None
    stream_shards_itself: bool = False
    shard: Shard | None = field(default_factory=Shard)
    """None follows the process group, for a loader that is made before the ranks are."""
    equal_steps: bool = False
    resumes: bool = False
    ranks_per_node: int = 1
    draws: np.ndarray | None = None
    """How often an epoch shows each training image on average; None is once."""


def build_loader(
    source: AnyDataset, pipeline: SamplePipeline, options: LoaderOptions
) -> ThreadedLoader:
    """A `TrainLoader` for a training pipeline, and otherwise one that gives each image once."""
    if is_stream(source):
        arguments, parallelism = _for_stream(cast(Iterable[object], source), pipeline, options)
    else:
        arguments, parallelism = _for_dataset(cast(MapDataset, source), pipeline, options)
    train_class = ResumingLoader if options.resumes else TrainLoader
    loader_class = train_class if pipeline.training else ThreadedLoader
    rank = 0 if options.shard is None else options.shard.rank
    return loader_class(
        **arguments,
        batch_size=options.batch_size,
        # A generator of its own keeps the loader from drawing on the model's random numbers.
        generator=torch.Generator().manual_seed((options.seed + rank) % 2**63),
        num_workers=parallelism.workers,
        threads=parallelism.threads,
        pin_memory=options.pin_memory,
        multiprocessing_context=options.multiprocessing_context if parallelism.workers else None,
    )


def _for_dataset(
    source: MapDataset, pipeline: SamplePipeline, options: LoaderOptions
) -> tuple[dict[str, Any], Parallelism]:
    dataset = MappedDataset(source, pipeline, options.draws)
    sampler = _sampler(source, pipeline.training, options)
    if options.num_workers is None:
        parts = index_sources(source)
        cached = parts is not None and all(part.cache is not None for part in parts)
        is_cheap = cached and pipeline.options.augment is None
        parallelism = choose_parallelism(
            dataset.thread_safe, is_cheap, options.ranks_per_node, options.multiprocessing_context
        )
    else:
        parallelism = Parallelism(workers=options.num_workers)
    persistent = parallelism.workers > 0 and options.persistent_workers
    arguments = {"dataset": dataset, "sampler": sampler, "collate_fn": dataset.collate}
    return {**arguments, "persistent_workers": persistent}, parallelism


def _sampler(source: Any, training: bool, options: LoaderOptions) -> TrainSampler | EvalSampler:
    is_litdata = isinstance(source, LitDataSource)
    if is_litdata:
        source.ranks_per_node = options.ranks_per_node
    if not training:
        eval_class = StreamEvalSampler if is_litdata else EvalSampler
        return eval_class(source, options.shard, options.equal_steps)
    train_class = StreamTrainSampler if is_litdata else TrainSampler
    return train_class(
        source, options.shard, options.batch_size, options.seed, options.drop_last, options.draws
    )


def _for_stream(
    source: Iterable[object], pipeline: SamplePipeline, options: LoaderOptions
) -> tuple[dict[str, Any], Parallelism]:
    workers = options.num_workers or 0
    shards_itself = options.stream_shards_itself or bool(litdata_class_names(source))
    if workers > 1 and not shards_itself:
        warnings.warn(
            "An iterable dataset is read by one worker, since several would repeat its "
            "samples. If it divides them itself, pass stream_shards_itself=True.",
            stacklevel=1,
        )
        workers = 1
    stream = MappedStream(
        source,
        pipeline,
        options.shard or Shard(),
        options.batch_size,
        options.seed,
        shards_itself,
        options.equal_steps,
        follows_ranks=options.shard is None,
    )
    drop_last = pipeline.training and options.drop_last
    arguments = {"dataset": stream, "drop_last": drop_last, "collate_fn": pipeline.collate}
    return arguments, Parallelism(workers)
