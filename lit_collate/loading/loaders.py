"""Building DataLoaders that can use threads and resume in the middle of an epoch."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset

from lit_collate.inputs.datasets import is_stream, litdata_class_names, parts_of, replace_parts
from lit_collate.loading.collate import DetectionCollate
from lit_collate.loading.litdata import LitDataStream
from lit_collate.loading.mapped import MappedDataset, MappedStream
from lit_collate.loading.pipeline import SamplePipeline
from lit_collate.loading.plans import BatchPlan, Blocks, BlockSource, PlanSampler
from lit_collate.loading.ranks import (
    Shard,
    current_shard,
    fingerprint,
    gather_from_ranks,
    require_same_on_all_ranks,
)
from lit_collate.loading.sources import index_sources
from lit_collate.loading.store import store_blocks
from lit_collate.loading.tiles import (
    can_tile,
    image_sizes,
    most_builders,
    require_tileable,
    scoring_batch_size,
    stored_bytes,
    window_draws,
)
from lit_collate.loading.workers import Parallelism, choose_parallelism, prefetch_map
from lit_collate.problems import INVALID_ARGUMENT, Code
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.canvases import own_canvases
from lit_collate.structures.geometry import Size
from lit_collate.structures.tiling import Tiling
from lit_collate.structures.types import AnyDataset, MapDataset
from lit_collate.transforms.augment import Augment

ONE_WORKER = Code(
    "one-worker",
    "warning",
    meaning="An iterable dataset is read by one worker, although more were asked for.",
    fix="Divide the samples between workers and ranks in the dataset, and pass "
    "`stream_shards_itself=True`.",
)


class EpochPosition(NamedTuple):
    epoch: int
    batches_done: int = 0


class PlanBatches(BatchSampler):
    """A `PlanSampler` in the form that Lightning knows how to rebuild.

    Lightning does so to predict, and puts a sampler of single images in it for ``overfit_batches``.
    """

    def __iter__(self) -> Iterator[BatchPlan | list[int]]:  # type: ignore[override]
        if not isinstance(self.sampler, PlanSampler):
            return super().__iter__()
        # Lightning hands these to prediction writers, which expect lists.
        return (plan.images if plan == BatchPlan(plan.images) else plan for plan in self.sampler)

    def __len__(self) -> int:
        return len(self.sampler) if isinstance(self.sampler, PlanSampler) else super().__len__()


class ThreadedLoader(DataLoader[object]):
    """A DataLoader that can build whole batches on ``threads``, in place of workers."""

    pins_once_cuda_runs = False
    """For a loader that is older than its Trainer: pinning any earlier would start CUDA."""

    def __init__(self, dataset: Dataset[object], threads: int = 0, **kwargs: Any) -> None:
        super().__init__(dataset, **kwargs)
        self.threads = threads
        if isinstance(plans := self.sampler, PlanSampler):
            # torch takes a sampler or a batch sampler, and Lightning has to find both.
            vars(self)["batch_sampler"] = PlanBatches(cast(Any, plans), plans.batch_size, False)

    def __iter__(self) -> Iterator[DetectionBatch]:  # type: ignore[override]
        if isinstance(self.dataset, MappedStream) and self.dataset.follows_ranks:
            self.dataset.shard = current_shard()
        if self.pins_once_cuda_runs:
            self.pin_memory = torch.cuda.is_initialized()
        if not self.threads or self.batch_sampler is None:
            return super().__iter__()
        pins = self.pin_memory and torch.cuda.is_available()
        build = partial(self._build, device=torch.cuda.current_device() if pins else None)
        return prefetch_map(build, self.batch_sampler, self.threads)

    def use_shard(self, shard: Shard) -> None:
        """Load this rank's share from now on, whatever the process group is."""
        if isinstance(self.dataset, MappedStream):
            self.dataset.shard, self.dataset.follows_ranks = shard, False
        elif isinstance(self.sampler, PlanSampler):
            self.sampler.shard = shard

    def _build(self, plan: BatchPlan | list[int], device: int | None) -> DetectionBatch:
        loaded: Any = cast(MappedDataset, self.dataset).__getitems__(plan)
        batch = self.collate_fn(loaded)
        if device is None:
            return batch
        with torch.cuda.device(device):  # a new thread starts on device 0, whatever the rank
            return batch.pin_memory()


class TrainLoader(ThreadedLoader):
    """A loader that reshuffles for each epoch, and can start in the middle of one."""

    find_start: Callable[["TrainLoader"], EpochPosition | None] | None = None
    """Says where a pass starts, when a training loop that can resume drives this loader."""
    is_plain_epoch: Callable[["TrainLoader", int], bool] | None = None
    """Says whether an epoch is one of the last ones, which have no mosaic and no mixup."""
    split_to_compare: object = None
    """The dataset to compare between ranks, if no Trainer does that and shares the seed."""
    _epoch = -1
    _batches_given = 0
    _saved: EpochPosition | None = None

    @property
    def sorts_by_shape(self) -> bool:
        return isinstance(self.sampler, PlanSampler) and self.sampler.canvases is not None

    @property
    def seeded(self) -> PlanSampler | MappedStream:
        """What holds the seed of the order and the augmentation."""
        streams = isinstance(self.dataset, MappedStream)
        return cast(PlanSampler | MappedStream, self.dataset if streams else self.sampler)

    def __iter__(self) -> Iterator[DetectionBatch]:  # type: ignore[override]
        # As a generator this starts at the first batch. Lightning calls iter() earlier than that,
        # at times before it has restored its own progress.
        start = self.find_start(self) if self.find_start else None
        asked = getattr(self.sampler, "asked_epoch", None)
        saved, self._saved = self._saved, None
        start = start or (saved if saved and saved.epoch == asked else None)
        self._epoch, to_skip = start or EpochPosition(self._epoch + 1 if asked is None else asked)
        self._batches_given = to_skip
        if self.split_to_compare is not None and current_shard().ranks > 1:
            self._agree_with_ranks()
        is_plain = self.is_plain_epoch is not None and self.is_plain_epoch(self, self._epoch)
        if isinstance(self.dataset, MappedStream):
            self.dataset.epoch, self.dataset.is_in_plain_epoch = self._epoch, is_plain
        elif isinstance(self.sampler, PlanSampler):  # it skips without loading anything
            self.sampler.epoch, self.sampler.asked_epoch = self._epoch, None
            self.sampler.is_plain, self.sampler.skip = is_plain, to_skip
            to_skip = 0
        for batch in itertools.islice(super().__iter__(), to_skip, None):
            self._batches_given += 1
            yield batch

    def _agree_with_ranks(self) -> None:
        require_same_on_all_ranks("train", fingerprint(self.split_to_compare))
        if hasattr(self.seeded, "seed"):
            self.seeded.seed = gather_from_ranks(self.seeded.seed)[0]
        self.split_to_compare = None


class ResumingLoader(TrainLoader):
    """A `TrainLoader` with the two methods that tell Lightning that it can resume.

    This state serves only where `find_start` is silent, as for one of several loaders. Lightning
    does not restore it if the module has asked for the number of steps.
    """

    def state_dict(self) -> dict[str, int]:
        if not isinstance(self.sampler, PlanSampler):  # Lightning reads ahead in a stream
            return {}
        return {"seed": self.sampler.seed, "epoch": self._epoch, "batches": self._batches_given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if state and isinstance(self.sampler, PlanSampler):
            self.sampler.seed = state["seed"]
            self._saved = EpochPosition(state["epoch"], state["batches"])


@dataclass(frozen=True)
class LoaderOptions:
    """The options of a loader. `DetectionDataModule` describes most of them."""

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
    keeps_order: bool = False
    resumes: bool = False
    ranks_per_node: int = 1
    draws: np.ndarray | None = None
    """How often an epoch shows each training image on average; None is once."""
    blocks: Blocks | None = None
    """Those of the tiled training images."""
    known_sizes: list[Size] = field(default_factory=list)
    """Of the images. A loader that needs them fills it, so that the next need not read them."""


def build_loader(
    source: AnyDataset, pipeline: SamplePipeline, options: LoaderOptions
) -> ThreadedLoader:
    """Build a `TrainLoader` for training, and otherwise a loader that gives each image once."""
    if (tiling := pipeline.options.tiling) is not None:
        options = _with_tiles(source, pipeline, tiling, options)
    if pipeline.options.cuts_padding and not can_tile(source):
        options = _without_known_sizes(pipeline, options)
    if is_stream(source):
        arguments, parallelism = _for_stream(cast(Iterable[object], source), pipeline, options)
    else:
        arguments, parallelism = _for_dataset(cast(MapDataset, source), pipeline, options)
    train_class = ResumingLoader if options.resumes or not is_stream(source) else TrainLoader
    loader_class = train_class if pipeline.training else ThreadedLoader
    rank = 0 if options.shard is None else options.shard.rank
    return loader_class(
        **arguments,
        batch_size=options.batch_size,
        # A generator of its own keeps the loader from drawing on the model's random numbers.
        generator=torch.Generator().manual_seed((options.seed + rank) % 2**63),
        num_workers=parallelism.workers,
        threads=parallelism.threads,
        prefetch_factor=1 if parallelism.workers and tiling and not pipeline.training else None,
        pin_memory=options.pin_memory,
        multiprocessing_context=options.multiprocessing_context if parallelism.workers else None,
    )


def _with_tiles(
    source: AnyDataset, pipeline: SamplePipeline, tiling: Tiling, options: LoaderOptions
) -> LoaderOptions:
    """Training draws an image once for each window. Scoring takes fewer images at a time."""
    if not pipeline.training:
        return replace(options, batch_size=scoring_batch_size(source, tiling, options.batch_size))
    require_tileable(source, tiling.side)
    sizes = image_sizes(cast(MapDataset, source), pipeline.options)
    draws = window_draws(sizes, tiling, options.draws)
    return replace(options, draws=draws, blocks=store_blocks(stored_bytes(source, tiling, sizes)))


def _without_known_sizes(pipeline: SamplePipeline, options: LoaderOptions) -> LoaderOptions:
    """A pack or a stream cannot be sorted by shape, so ``rect`` scores one image at a time."""
    if pipeline.training:
        raise INVALID_ARGUMENT.exception(
            "rect=True sorts the training images by their shapes, which a pack or an iterable "
            "dataset does not tell in advance. Use a folder or a map-style dataset, or rect=False."
        )
    return replace(options, batch_size=1)


def _canvases(dataset: MappedDataset, options: LoaderOptions) -> list[Size] | None:
    """Each image's own canvas, if batches are to be of like shape.

    A batch's canvas follows from the images as they turn out, so this only groups them. For
    scoring the groups must be exact, and so the transform is run.
    """
    pipeline, size = dataset.pipeline, dataset.pipeline.options.canvas
    if not pipeline.options.cuts_padding or size is None or options.batch_size == 1:
        return None
    if pipeline.transform is not None and not pipeline.training:
        return own_canvases(dataset.transformed_sizes(), size)
    if len(options.known_sizes) != len(dataset):
        options.known_sizes[:] = image_sizes(dataset.source, pipeline.options)
    return own_canvases(options.known_sizes, size)


def _tile_parallelism(
    dataset: MappedDataset, tiling: Tiling, options: LoaderOptions
) -> Parallelism:
    """Take threads where possible, since they share their decoded images."""
    chosen = choose_parallelism(
        dataset.thread_safe, False, options.ranks_per_node, options.multiprocessing_context
    )
    scoring_batch = None if dataset.pipeline.training else options.batch_size
    count = min(max(chosen), most_builders(dataset.source, tiling, scoring_batch))
    return Parallelism(threads=count) if dataset.thread_safe else Parallelism(workers=count)


def _for_dataset(
    source: MapDataset, pipeline: SamplePipeline, options: LoaderOptions
) -> tuple[dict[str, Any], Parallelism]:
    dataset = MappedDataset(source, pipeline, options.draws)
    tiling = pipeline.options.tiling
    sampler = PlanSampler(
        len(source),
        options.batch_size,
        training=pipeline.training,
        shard=options.shard,
        seed=options.seed,
        smallest_batch=options.batch_size if options.drop_last else 2,
        draws=options.draws,
        blocks=source.blocks() if isinstance(source, BlockSource) else options.blocks,
        canvases=_canvases(dataset, options),
        keeps_order=options.keeps_order,
        equal_steps=options.equal_steps,
    )
    if options.num_workers is None and tiling is not None:
        parallelism = _tile_parallelism(dataset, tiling, options)
    elif options.num_workers is None:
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


def _for_stream(
    source: Iterable[object], pipeline: SamplePipeline, options: LoaderOptions
) -> tuple[dict[str, Any], Parallelism]:
    def unshared(part: Any) -> object:
        return LitDataStream(part, pipeline.training) if litdata_class_names(part) else part

    source, workers = replace_parts(source, unshared), options.num_workers or 0
    is_whole = [isinstance(part, LitDataStream) for part in parts_of(source)]
    shards_itself = options.stream_shards_itself and not all(is_whole)
    if shards_itself and any(is_whole):
        raise INVALID_ARGUMENT.exception(
            "stream_shards_itself=True cannot apply to a chain that holds a LitData dataset, which "
            "each rank reads whole. Leave it out, and let no part divide its samples."
        )
    if workers > 1 and not shards_itself:
        ONE_WORKER.warn(
            "An iterable dataset is read by one worker, since several would repeat its samples. "
            "If it is your own and divides them itself, pass stream_shards_itself=True."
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


def pipeline_of(loader: object) -> SamplePipeline | None:
    """The pipeline of a data module's loader, or of a DataLoader with a `DetectionCollate`."""
    dataset, collate = getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)
    if isinstance(dataset, MappedDataset | MappedStream):
        return dataset.pipeline
    return collate.pipeline if isinstance(collate, DetectionCollate) else None


def augments(loader: object) -> bool:
    """Whether a loader augments: in a data module's training pipeline, or in its collate."""
    if (pipeline := pipeline_of(loader)) is None:
        return False
    if not pipeline.training and not isinstance(
        getattr(loader, "collate_fn", None), DetectionCollate
    ):
        return False  # its transform is val_transforms
    return pipeline.transform is not None or pipeline.options.augment not in (None, Augment(flip=0))
