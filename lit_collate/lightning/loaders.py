"""Building a data module's loaders to suit its Trainer: its ranks, its device and its epochs."""

import inspect
import math
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_info

from lit_collate.inputs.class_matching import ClassMatch
from lit_collate.inputs.datasets import is_stream
from lit_collate.lightning.lightning_private import (
    Checkpoint,
    add_callback_once,
    call_when_data_is_attached,
    evaluation_source,
    set_logged_batch_size,
    unpatch_loaders,
)
from lit_collate.lightning.resume import ResumeState
from lit_collate.lightning.resumed_hooks import make_resumable_on_our_loader
from lit_collate.lightning.settings import UNSAVED_TRANSFORM, DataSettings
from lit_collate.loading.litdata import LitDataSource
from lit_collate.loading.loaders import (
    EpochPosition,
    LoaderOptions,
    ThreadedLoader,
    TrainLoader,
    build_loader,
)
from lit_collate.loading.mapped import MappedDataset
from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline
from lit_collate.loading.plans import PlanSampler, expected_draws, repeat_factors
from lit_collate.loading.ranks import Shard
from lit_collate.loading.sources import open_source, read_labels
from lit_collate.loading.workers import local_ranks
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import INVALID_ARGUMENT, Code, plural
from lit_collate.structures.changes import warn_in_scope
from lit_collate.structures.geometry import Size
from lit_collate.structures.torch_private import tree_leaves
from lit_collate.structures.types import AnyDataset, MapDataset
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.augmentation import PipelineTransform, checked_augment, split_transforms
from lit_collate.transforms.transform_warnings import (
    TRANSFORM_UNDONE,
    transform_problems,
)
from lit_collate.transforms.val_transforms import ValTransform

INVALID_HOOK = Code(
    "invalid-hook",
    "error",
    meaning="A data module's `train_transforms`, `val_transforms` or `sample_weights` is not a "
    "method that takes the documented arguments.",
    fix="Define it as a method that returns the value. If your dataset applies it, rename it.",
    raises=TypeError,
)

SHARDED_MODELS = (FSDPStrategy, DeepSpeedStrategy, ModelParallelStrategy)
"""The strategies whose every forward pass waits for all ranks."""

Stage = Literal["fit", "resume", "score", "predict"]
"""What a Trainer does with a model. ``"fit"`` is a new fit, and ``"score"`` validates or tests."""
REBUILD = "rebuild_for_model"
"""The attribute by which a data module's loader is built again for `ScoredLoaders`."""


def call_hook(data: DataSettings, name: str, **arguments: object) -> Any:
    """Call one of a data module's hooks. A hook that is set to None gives None.

    A transform in the hook's place is refused, since the dataset may be applying it too.
    """
    hook = getattr(data, name)
    if hook is None:
        return None
    try:
        inspect.signature(hook).bind(*arguments)
        is_method = inspect.isroutine(hook)
    except (TypeError, ValueError):
        is_method = False
    if not is_method:
        raise INVALID_HOOK.exception(
            f"{type(data).__name__}.{name} is a {type(hook).__name__}, and must be a method "
            f"{name}({', '.join(['self', *arguments])}). To have the data module apply it, return "
            "it from such a method. If your own code applies it, rename it."
        )
    return hook(*arguments.values())


@dataclass
class LoaderBuilder:
    """Builds a loader from the settings as they are now."""

    data: DataSettings
    resume: ResumeState
    warning_scope: str
    known_sizes: list[Size]

    def build(
        self,
        dataset: AnyDataset,
        options: PipelineOptions,
        match: ClassMatch,
        training: bool,
        preview: bool,
        keeps_order: bool,
    ) -> ThreadedLoader:
        """A ``preview`` has all of the data, whatever the rank, and loads it in this process.

        ``keeps_order`` is for predictions, which come back in the order of the batches.
        """
        data, trainer = self.data, self.data.trainer
        transform, options.augment = self._transforms(training)
        has_trainer = trainer is not None
        pipeline = SamplePipeline(options, training, transform, self.warning_scope, has_trainer)
        full_size = transform is not None and transform.needs_full_size
        source = open_source(dataset, options, data.cache, full_size, match, for_windows=training)
        if preview:
            plain = LoaderOptions(data.batch_size, self.resume.seed, known_sizes=self.known_sizes)
            return build_loader(source, pipeline, plain)

        if trainer is not None and training:
            self.resume.settle_seed(trainer)
        if trainer is not None and data.output == "torchvision":
            add_callback_once(trainer, ListBatchSize)
        draws = self._draws(dataset, source, pipeline) if training else None
        loader = build_loader(source, pipeline, self._loader_options(draws, keeps_order))
        loader.pins_once_cuda_runs = trainer is None and data.pin_memory is None
        if isinstance(loader, TrainLoader):
            self._connect(loader, dataset, options.augment)
        return loader

    def _transforms(self, training: bool) -> tuple[PipelineTransform | None, Augment | None]:
        """What runs on each sample, and what runs on the batch."""
        data, evaluation = self.data, call_hook(self.data, "val_transforms")
        if not training:
            for problem in transform_problems(evaluation, data.cache):
                warn_in_scope(problem, self.warning_scope)
            return None if evaluation is None else ValTransform(evaluation), None

        if isinstance(data.augment, str) and data.augment == UNSAVED_TRANSFORM:
            raise INVALID_ARGUMENT.exception(
                "The checkpoint's augment= was a transform, which it could not hold. Pass it to "
                "load_from_checkpoint again, or pass augment=None to train without it."
            )
        given = checked_augment(data.augment)
        transforms, augment = split_transforms(
            call_hook(data, "train_transforms"), given, val_transforms=evaluation
        )
        for problem in transform_problems(transforms, data.cache):
            warn_in_scope(problem, self.warning_scope)
        return transforms, augment

    def _draws(
        self, dataset: AnyDataset, source: AnyDataset, pipeline: SamplePipeline
    ) -> np.ndarray | None:
        """How often an epoch shows each training image, on average. None is once."""
        weights = call_hook(self.data, "sample_weights", dataset=dataset)
        if weights is None and not self.data.balance:
            return None
        if is_stream(source) or isinstance(source, LitDataSource):
            raise INVALID_ARGUMENT.exception(
                "balance and sample_weights choose images by their index, and an iterable dataset "
                "has none. Return a map-style dataset, or weigh the samples in the stream."
            )
        source = cast(MapDataset, source)
        repeats = repeat_factors(read_labels(source, pipeline)) if self.data.balance else None
        return expected_draws(len(source), repeats, weights)

    def _loader_options(self, draws: np.ndarray | None, keeps_order: bool) -> LoaderOptions:
        data, trainer = self.data, self.data.trainer
        if trainer is None:
            shard, ranks_per_node, on_cuda = None, local_ranks(), False
        else:
            shard = Shard(trainer.world_size, trainer.global_rank)
            ranks_per_node = trainer.num_devices
            on_cuda = trainer.strategy.root_device.type == "cuda"
        return LoaderOptions(
            batch_size=data.batch_size,
            seed=self.resume.seed,
            num_workers=data.num_workers,
            drop_last=data.max_boxes is not None if data.drop_last is None else data.drop_last,
            pin_memory=on_cuda if data.pin_memory is None else data.pin_memory,
            persistent_workers=data.persistent_workers,
            multiprocessing_context=data.multiprocessing_context,
            stream_shards_itself=data.stream_shards_itself,
            shard=shard,
            equal_steps=trainer is not None and isinstance(trainer.strategy, SHARDED_MODELS),
            keeps_order=keeps_order,
            resumes=trainer is not None,
            ranks_per_node=ranks_per_node,
            draws=draws,
            known_sizes=self.known_sizes,
        )

    def _connect(self, loader: TrainLoader, dataset: AnyDataset, augment: Augment | None) -> None:
        """Let a training loader follow the Trainer's epochs."""
        loader.find_start = self._find_start
        if (trainer := self.data.trainer) is None:
            loader.split_to_compare = dataset
            call_when_data_is_attached(make_resumable_on_our_loader)
        elif getattr(trainer, "overfit_batches", 0) and isinstance(loader.dataset, MappedDataset):
            loader.dataset.repeats_augmentation = True
        if augment is not None and augment.plain_epochs:
            loader.is_plain_epoch = partial(self._is_plain_epoch, augment.plain_epochs)
        if isinstance(loader.sampler, PlanSampler) and loader.sampler.left_out:
            is_tiled = cast(MappedDataset, loader.dataset).pipeline.options.tiling is not None
            left_out = plural(
                loader.sampler.left_out, f"random {'window' if is_tiled else 'image'}"
            )
            rank_zero_info(f"For even batches, each epoch leaves out {left_out}.")

    def _trainer_fitting_on(self, loader: TrainLoader) -> Trainer | None:
        trainer = self.data.trainer
        if trainer is None or trainer.state.fn != "fit":
            return None
        return trainer if loader in tree_leaves(trainer.train_dataloader) else None

    def _find_start(self, loader: TrainLoader) -> EpochPosition | None:
        if (trainer := self._trainer_fitting_on(loader)) is None:
            return None
        if isinstance(cast(MappedDataset, loader.dataset).source, LitDataSource):
            self.resume.warn_of_litdatas_order()
        images = None if is_stream(loader.dataset) else len(cast(Sized, loader.dataset))
        return self.resume.start_epoch(trainer, self.data.batch_size, images, loader.sorts_by_shape)

    def _is_plain_epoch(self, plain_epochs: int, loader: TrainLoader, epoch: int) -> bool:
        trainer = self._trainer_fitting_on(loader)
        epochs = None if trainer is None else _planned_epochs(trainer)
        if epochs is None and (trainer is not None or epoch > 0):  # one pass may be just a look
            self._warn_of_no_effect(
                "plain_epochs has no effect, since the number of epochs is unknown. Give the "
                "Trainer max_epochs, and the data module rather than its loader.",
                cause="no last epoch",
            )
        return epochs is not None and epoch >= epochs - plain_epochs

    def _warn_of_no_effect(self, message: str, cause: str) -> None:
        warn_in_scope(TRANSFORM_UNDONE.warning(message, cause=cause), self.warning_scope)


def record_of(trainer: Trainer) -> TrainingRecord | None:
    record = getattr(trainer.lightning_module, "training_record", None)
    return record if isinstance(record, TrainingRecord) else None


def stage_of(trainer: Trainer) -> Stage:
    if trainer.state.fn != "fit":
        return "predict" if trainer.state.fn == "predict" else "score"
    return "resume" if trainer.ckpt_path or trainer.global_step else "fit"


class ScoredLoaders(Callback):
    """Builds anew the data modules' loaders that are handed to a Trainer to score or predict on.

    A training loader then gives every image once and unaugmented, and outside a fit each loader
    takes from the model what its data module was not given.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._given = evaluation_source(trainer).instance
        self._replace(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: Checkpoint
    ) -> None:
        self._replace(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._given = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        unpatch_loaders()

    def _replace(self, trainer: Trainer) -> None:
        stage = stage_of(trainer)

        def rebuilt(loader: ThreadedLoader) -> ThreadedLoader:
            rebuild, is_fitting = vars(loader).get(REBUILD), trainer.state.fn == "fit"
            if rebuild is None or (is_fitting and not isinstance(loader, TrainLoader)):
                return loader
            new = rebuild(None, "fit") if is_fitting else rebuild(record_of(trainer), stage)
            return loader if new is None else new

        if any(isinstance(one, ThreadedLoader) for one in tree_leaves(self._given)):
            new = _map_loaders(self._given, rebuilt)
            evaluation_source(trainer).instance = new
            for loader in tree_leaves(new):  # it may have been made for other ranks
                if isinstance(loader, ThreadedLoader):
                    loader.use_shard(Shard(trainer.world_size, trainer.global_rank))


def _map_loaders(loaders: object, change: Callable[[ThreadedLoader], object]) -> object:
    if isinstance(loaders, Mapping):
        return {name: _map_loaders(one, change) for name, one in loaders.items()}
    if isinstance(loaders, list | tuple):
        return [_map_loaders(one, change) for one in loaders]
    return change(loaders) if isinstance(loaders, ThreadedLoader) else loaders


def active_loaders(trainer: Trainer) -> object:
    """The loaders of the stage that is running, as they were given to the Trainer."""
    if trainer.testing:
        return trainer.test_dataloaders
    if trainer.predicting:
        return trainer.predict_dataloaders
    is_validating = trainer.validating or trainer.sanity_checking
    return trainer.val_dataloaders if is_validating else trainer.train_dataloader


def _planned_epochs(trainer: Trainer) -> int | None:
    """The length of the run, by ``max_epochs`` or ``max_steps``. None if neither tells it."""
    limits = [trainer.max_epochs] if trainer.max_epochs not in (None, -1) else []
    batches = trainer.num_training_batches
    if trainer.max_steps != -1 and 0 < batches < math.inf:
        steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        limits.append(math.ceil(trainer.max_steps / steps_per_epoch))
    return min(filter(None, limits), default=None)


class ListBatchSize(Callback):
    """Tells Lightning the size of an ``(images, targets)`` batch, by which it weighs logged values.

    Lightning takes the length of the first tensor that it finds, which here is an image's channels.
    """

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, *_: object, **__: object
    ) -> None:
        if isinstance(batch, tuple | list) and isinstance(batch[0], list):
            set_logged_batch_size(trainer, len(batch[0]))

    on_validation_batch_start = on_test_batch_start = on_train_batch_start
