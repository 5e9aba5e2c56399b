"""The data module to subclass."""

import os
import sys
from collections.abc import Mapping, Sequence, Sized
from functools import partial
from typing import Any, cast, get_args

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import EVAL_DATALOADERS
from PIL import Image
from torch.utils.data import DataLoader

from lit_collate.checks.box_search import BoxSearch
from lit_collate.inputs.class_matching import SplitClasses
from lit_collate.inputs.datasets import is_stream
from lit_collate.lightning.batch_size import ListBatchSize
from lit_collate.lightning.exact_monitors import ExactMonitors
from lit_collate.lightning.exact_runs import SPLITS_OF_STAGE, ExactRuns
from lit_collate.lightning.mixed_imports import NeedsLightning
from lit_collate.lightning.own_callbacks import add_callback_once
from lit_collate.lightning.rank_failures import RankFailureMonitor
from lit_collate.lightning.resume import ResumeState, planned_epochs
from lit_collate.loading.litdata import LitDataSource, litdata_class_names
from lit_collate.loading.loaders import (
    EpochPosition,
    LoaderOptions,
    ThreadedLoader,
    TrainLoader,
    build_loader,
)
from lit_collate.loading.mapped import MappedDataset
from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline
from lit_collate.loading.ranks import Shard
from lit_collate.loading.samplers import TrainSampler, expected_draws, repeat_factors
from lit_collate.loading.sources import open_source, read_labels
from lit_collate.loading.workers import local_ranks
from lit_collate.models.adapters import find_adapter
from lit_collate.problems.arguments import check_choice, check_count
from lit_collate.problems.errors import DatasetError
from lit_collate.problems.messages import plural
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.changes import new_warning_scope, warn_in_scope
from lit_collate.structures.classes import BACKGROUND, Classes, with_background
from lit_collate.structures.geometry import Mode, SizeLike, as_size
from lit_collate.structures.normalisation import Normalisation, PerChannel
from lit_collate.structures.torch_private import tree_leaves
from lit_collate.structures.types import (
    AnyDataset,
    BoxFormat,
    ExifRule,
    OnBadBox,
    Output,
    SampleTransform,
)
from lit_collate.transforms.augment import Augment, as_settings
from lit_collate.transforms.augmentation import (
    AugmentLike,
    PipelineTransform,
    checked_augment,
    split_transforms,
)
from lit_collate.transforms.transform_warnings import (
    TRANSFORM_UNDONE,
    normalising_problems,
    transform_problems,
)
from lit_collate.transforms.user_transforms import DefaultFlip
from lit_collate.transforms.val_transforms import ValTransform

_TRUE_PRECISIONS = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
_SHARDED_MODELS = (FSDPStrategy, DeepSpeedStrategy, ModelParallelStrategy)
"""Their every forward pass waits for all ranks."""
_STATE_VERSION = 1
_UNSAVED_TRANSFORM = "a transform"


class DetectionDataModule(NeedsLightning, LightningDataModule):
    """All four loaders, from one method: write `build_dataset`.

    The arguments are also attributes, and a change to one takes effect in the next loader. The
    exceptions are ``keys``, ``mean`` and ``std``: those names are left free for a subclass.

    Args:
        size: an int for a square, or ``(height, width)``.
        mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.
        batch_size: images per batch, on each rank.
        num_workers: worker processes. None picks processes or threads to suit the machine.
        max_boxes: pad to exactly this many rows, for fixed shapes.
        box_format: ``xyxy``, ``xywh`` or ``cxcywh``, with a trailing ``n`` for 0..1. None is the
            sample form's own convention, and otherwise ``xyxy``.
        on_bad_box: ``"raise"`` or ``"drop"``, for non-finite, inverted or wholly outside boxes.
        per_box: the names of your own per-box fields.
        min_box_size: drop boxes with a side under this many pixels after the resize.
        output: ``"torchvision"`` hands the model ``(images, targets)``, after the transfer.
        cache: keep resized images on disk. For datasets from `read_dataset`.
        drop_last: drop a short last training batch. None does so when ``max_boxes`` is set. A
            last batch of one image is always left out, for BatchNorm.
        seed: of the order and the augmentation. None takes torch's, which ``seed_everything`` sets.
        pin_memory: None pins when the Trainer runs on CUDA.
        persistent_workers: keep workers alive between epochs.
        multiprocessing_context: ``"fork"``, ``"spawn"`` or ``"forkserver"``.
        stream_shards_itself: whether an iterable dataset divides its samples among workers and
            ranks. If not, it is read by one worker and dealt out to the ranks.
        keys: where a sample in no known form keeps its parts, as dotted paths:
            ``{"image": "px", "boxes": "gt.rects", "labels": "gt.kind"}``.
        classes: the class names, in the order of the labels from 1. Labels that are names, and
            those of datasets that name their classes, are matched to them.
        exif: ``"apply"`` or ``"ignore"`` the EXIF rotation of PIL images. ``"auto"`` goes by the
            size that the sample declares, and otherwise warns and leaves the image as it is.
        skip_none: leave out, and count, samples that are None.
        mean: subtracted from each channel, after the images are made floats in 0..1. Not for
            torchvision's detectors, which normalise their input themselves.
        std: what they are then divided by.
        balance: show images with rare classes more than once in each epoch.
        augment: an `Augment`, or a v2 or albumentations transform. It replaces the default flip,
            and runs after any `train_transforms` of your own.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> class Fruit(lc.DetectionDataModule):
        ...     def build_dataset(self, split):
        ...         return [(torch.zeros(3, 60, 80), [[8, 8, 40, 30]], ["apple"])] * 4
        >>> data = Fruit(size=32, batch_size=2, num_workers=0, classes=["apple"])
        >>> next(iter(data.train_dataloader()))
        DetectionBatch(images=(2, 3, 32, 32) torch.float32, 2 boxes, extras=[])
    """

    def __init__(
        self,
        size: SizeLike = 320,
        mode: Mode = "letterbox",
        batch_size: int = 16,
        num_workers: int | None = None,
        *,
        max_boxes: int | None = None,
        box_format: BoxFormat | None = None,
        on_bad_box: OnBadBox = "raise",
        per_box: Sequence[str] = (),
        min_box_size: float = 0.0,
        output: Output = "padded",
        cache: bool = False,
        drop_last: bool | None = None,
        seed: int | None = None,
        pin_memory: bool | None = None,
        persistent_workers: bool = True,
        multiprocessing_context: str | None = None,
        stream_shards_itself: bool = False,
        keys: Mapping[str, str] | None = None,
        classes: Sequence[str] | None = None,
        exif: ExifRule = "auto",
        skip_none: bool = False,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        balance: bool = False,
        augment: AugmentLike | None = None,
    ) -> None:
        super().__init__()
        self.size: SizeLike = as_size(size)
        self.mode = mode
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.max_boxes = max_boxes
        self.box_format = box_format
        self.on_bad_box = on_bad_box
        self.per_box = per_box
        self.min_box_size = min_box_size
        self.output = output
        self.cache = cache
        self.drop_last = max_boxes is not None if drop_last is None else drop_last
        self.seed = seed
        self.pin_memory = pin_memory
        self.persistent_workers = persistent_workers
        self.multiprocessing_context = multiprocessing_context
        self.stream_shards_itself = stream_shards_itself
        self.exif = exif
        self.skip_none = skip_none
        self.balance = balance
        self._augment_was_lost = augment == _UNSAVED_TRANSFORM
        self._has_given_augment = augment is not None and not self._augment_was_lost
        if self._has_given_augment:  # otherwise the name is left free for a subclass
            self.augment = checked_augment(augment)
        self._keys = keys
        self._normalisation = Normalisation.of(mean, std)
        self._given_classes = None if classes is None else list(with_background(classes))
        if self._given_classes is not None:
            self.classes = self._given_classes

        self._default_drop_last = self.drop_last if drop_last is None else None
        self._use_seed(seed)
        self._datasets: dict[str, AnyDataset | None] = {}
        self._warning_scope = new_warning_scope()
        self._rank_monitor = RankFailureMonitor()
        self._resume = ResumeState()
        self._box_search = BoxSearch()
        # Named primitives only: a bare save_hyperparameters() would capture a subclass's arguments.
        self._saved_settings = self._checked_settings()
        self.save_hyperparameters(dict(self._saved_settings))

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that drives it, which gets the callbacks that keep restarts exact.

        :meta private:
        """
        return vars(self).get("trainer")

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        vars(self)["trainer"] = trainer
        if isinstance(trainer, Trainer):
            add_callback_once(trainer, ExactMonitors)
            add_callback_once(trainer, ExactRuns)

    def build_dataset(self, split: str) -> AnyDataset | None:
        """The dataset of a split, or None if there is none. It is called once for each.

        It may be map-style or iterable, and give samples in any form that the collate takes.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define build_dataset(self, split).")

    def train_transforms(self) -> SampleTransform | None:
        """The augmentation before the resize: a v2 or albumentations transform, or None.

        The default is a random horizontal flip. What an override returns replaces it.
        """
        return DefaultFlip()

    def val_transforms(self) -> SampleTransform | None:
        """A transform for validation, test and prediction, which runs before the resize.

        It may resize, crop and pad: detections are mapped back through that.
        """
        return None

    def sample_weights(self, dataset: Any) -> Sequence[float] | None:
        """One relative weight per training image, for how often it is drawn; None for all alike.

        Args:
            dataset: what ``build_dataset`` gave for training.
        """
        return None

    def get_dataset(self, split: str) -> Any:
        """What `build_dataset` gives for a split; it is built once.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        if split not in self._datasets:
            self._datasets[split] = self.build_dataset(split)
        return self._datasets[split]

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, background first: set it here, or on the dataset."""
        if "_classes" in vars(self):
            return self._classes
        return self._split_classes().of_model()

    @classes.setter
    def classes(self, names: Sequence[str]) -> None:
        self._classes = list(names)

    @property
    def num_classes(self) -> int:
        """The number of classes, with the background."""
        if "_num_classes" in vars(self):
            return self._num_classes
        if self.classes is None:
            raise AttributeError(
                f"{type(self).__name__} does not know its classes. "
                "Set its classes, background first."
            )
        return len(self.classes)

    @num_classes.setter
    def num_classes(self, count: int) -> None:
        self._num_classes = count

    def show_batch(self, split: str = "train") -> Image.Image:
        """A picture of one batch as the model gets it.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        self.prepare_data()
        return next(iter(self._loader(split, preview=True))).show(classes=self.classes)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader("train")

    def val_dataloader(self) -> EVAL_DATALOADERS:
        return [] if self.get_dataset("val") is None else self._loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._loader("predict")

    def setup(self, stage: str | None = None) -> None:
        if stage == "fit":
            self._box_search = BoxSearch()
            self._resume.load(None)  # a checkpoint's position, if there is one, comes after this
        if self.trainer is not None and self.trainer.world_size > 1:
            self._rank_monitor.start()
        for split in SPLITS_OF_STAGE.get(stage or "", ()):
            self.get_dataset(split)

    def teardown(self, stage: str | None = None) -> None:
        self._rank_monitor.stop()

    def on_exception(self, exception: BaseException) -> None:
        self._rank_monitor.on_exception(exception)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Make the images float, in the Trainer's precision; then call the model's own hook.

        :meta private:
        """
        self._rank_monitor.check()
        trainer = self.trainer
        if isinstance(batch, DetectionBatch):
            self._require_boxes(batch)
            precision = str(trainer and trainer.precision)
            batch = batch.to(_TRUE_PRECISIONS.get(precision, torch.float32))
            if self.output == "torchvision":
                batch = batch.to_torchvision()
        if trainer is None or trainer.lightning_module is None:
            return batch
        return trainer.lightning_module.on_after_batch_transfer(batch, dataloader_idx)

    def save_hyperparameters(self, *args: Any, **kwargs: Any) -> None:
        """As Lightning's, with two changes: nothing is logged, since ``size`` would clash with a
        model's, and paths become strings, since a ``weights_only`` load refuses a Path.

        :meta private:
        """
        super().save_hyperparameters(
            *args, **{"frame": sys._getframe(1), "logger": False, **kwargs}
        )
        for name, value in self.hparams.items():
            if isinstance(value, os.PathLike):
                self.hparams[name] = os.fspath(value)

    def state_dict(self) -> dict[str, Any]:
        classes = None if self.classes is None else [str(name) for name in self.classes]
        place = self._resume.save(self.trainer, self.batch_size)
        return {"version": _STATE_VERSION, "classes": classes, "seed": self._seed, "place": place}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > _STATE_VERSION:
            raise ValueError("The checkpoint comes from a newer lit-collate. Upgrade to open it.")
        self._read_settings()  # first, so that the checkpoint's seed is the one that stays
        self._resume.load(state_dict["place"])
        self._seed, saved = state_dict["seed"], state_dict["classes"]
        self._seed_is_final = True
        if saved is None:
            return
        if self.classes is None:
            self.classes = saved
            return
        classes = [str(name) for name in self.classes]
        # Checkpoints of format 1 may hold the classes of training alone, with none of validation.
        is_start = saved == classes[: len(saved)]
        if saved != classes and not (is_start and self._split_classes().are_of_training(saved)):
            raise DatasetError(
                f"The checkpoint was trained on the classes {saved}, and the data now has "
                f"{classes}, so labels would change their meaning. "
                f"Pass classes={saved[1:]}, or load only the weights."
            )

    def _require_boxes(self, batch: DetectionBatch) -> None:
        """Only for a detector: other models may train on samples that have no boxes."""
        trainer = self.trainer
        if trainer is None or not trainer.training or self._box_search.has_ended:
            return
        if find_adapter(trainer.lightning_module) is None:
            self._box_search.end()
        else:
            self._box_search.check(batch.origins, trainer.train_dataloader, trainer.is_last_batch)

    def _augment(self) -> Any:
        return checked_augment(getattr(self, "augment", None))

    def _augmentations(self, training: bool) -> tuple[PipelineTransform | None, Augment | None]:
        """What runs on each sample, and what runs on the batch."""
        evaluation = self.val_transforms()
        if training:
            transforms, augment = split_transforms(self.train_transforms(), self._augment())
            problems = [
                *transform_problems(transforms, self.cache),
                *normalising_problems(transforms, evaluation),
            ]
            if self._augment_was_lost and self._augment() is None:
                problems.append(
                    TRANSFORM_UNDONE.warning(
                        "The checkpoint's augment= was a transform, which it could not hold. Pass it "
                        "to load_from_checkpoint again; until then, training has the default.",
                        cause="not saved",
                    )
                )
        else:
            transforms = None if evaluation is None else ValTransform(evaluation)
            augment = None
            problems = list(transform_problems(evaluation, self.cache))
        for problem in problems:
            warn_in_scope(problem, self._warning_scope)
        return transforms, augment

    def _split_classes(self) -> SplitClasses:
        return SplitClasses(self.get_dataset, self._datasets, self._keys)

    def _classes_in_use(self, split: str) -> Classes | None:
        """What a split's labels are matched to."""
        splits, were_given = self._split_classes(), self._classes_were_given()
        if not were_given and splits.own(split) == (BACKGROUND,):  # bare images
            return None
        return splits.to_match(split, self.classes, were_given)

    def _classes_were_given(self) -> bool:
        return self._given_classes is not None and self._given_classes == self.classes

    def _pipeline_options(self, split: str | None = None) -> PipelineOptions:
        return PipelineOptions(
            size=self.size,
            mode=self.mode,
            max_boxes=self.max_boxes,
            box_format=self.box_format,
            on_bad_box=self.on_bad_box,
            per_box=self.per_box,
            min_box_size=self.min_box_size,
            keys=self._keys,
            classes=None if split is None else self._classes_in_use(split),
            classes_are_strict=self._classes_were_given(),
            exif=self.exif,
            skip_none=self.skip_none,
            normalisation=self._normalisation,
        )

    def _checked_settings(self) -> dict[str, object]:
        """The settings that a checkpoint stores, as they are now."""
        check_count("batch_size", self.batch_size)
        check_count("num_workers", self.num_workers, least=0)
        check_choice("output", self.output, get_args(Output))
        options, normalisation = self._pipeline_options(), self._normalisation
        # Saved only if set, since a released subclass may have arguments of these names.
        later: dict[str, object] = {
            "keys": options.keys,
            "classes": self._given_classes,
            "exif": None if self.exif == "auto" else self.exif,
            "skip_none": bool(self.skip_none),
            "mean": normalisation and list(normalisation.mean),
            "std": normalisation and list(normalisation.std),
            "balance": bool(self.balance),
        }
        if (augment := self._augment()) is not None:
            is_plain_data = isinstance(augment, Augment)
            later["augment"] = as_settings(augment) if is_plain_data else _UNSAVED_TRANSFORM
        return {name: value for name, value in later.items() if value} | {
            "size": list(as_size(self.size)),
            "mode": self.mode,
            "batch_size": int(self.batch_size),
            "num_workers": None if self.num_workers is None else int(self.num_workers),
            "max_boxes": None if self.max_boxes is None else int(self.max_boxes),
            "box_format": self.box_format,
            "on_bad_box": self.on_bad_box,
            "per_box": list(options.per_box),
            "min_box_size": float(self.min_box_size),
            "output": self.output,
            "cache": bool(self.cache),
            "drop_last": None if self.drop_last is self._default_drop_last else self.drop_last,
            "stream_shards_itself": self.stream_shards_itself,
        }

    def _use_seed(self, seed: int | None) -> None:
        check_count("seed", seed, least=0)
        self._given_seed = seed
        self._seed = torch.initial_seed() if seed is None else int(seed)
        self._seed_is_shared, self._seed_is_final = False, seed is not None

    def _read_settings(self) -> None:
        """Take up the attributes that have changed since the last time."""
        if self.seed != self._given_seed:
            self._use_seed(self.seed)
        is_from_seed_everything = os.environ.get("PL_GLOBAL_SEED") == str(torch.initial_seed())
        if is_from_seed_everything and not self._seed_is_final:  # also after the constructor
            self._seed = torch.initial_seed()
        if self.drop_last is self._default_drop_last:
            self.drop_last = self._default_drop_last = self.max_boxes is not None
        settings = self._checked_settings()
        # Only changes are saved: a subclass may have saved its own arguments under these names.
        for name, value in settings.items():
            if value != self._saved_settings.get(name):
                self.hparams[name] = value
        for name in self._saved_settings.keys() - settings.keys():
            self.hparams.pop(name, None)
        self._saved_settings = settings

    def _loader(self, split: str, preview: bool = False) -> ThreadedLoader:
        """A ``preview`` has all of the data, whatever the rank, and loads it in this process."""
        self._read_settings()
        dataset, training = self.get_dataset(split), split == "train"
        has_length = hasattr(dataset, "__len__") and not litdata_class_names(dataset)
        if dataset is None or (has_length and not len(dataset)):
            raise DatasetError(f"{type(self).__name__} has no images for the split {split!r}.")
        options = self._pipeline_options(split)
        transform, options.augment = self._augmentations(training)
        pipeline = SamplePipeline(
            options, training, transform, self._warning_scope, self.trainer is not None
        )
        full_size = transform is not None and transform.needs_full_size
        source = open_source(dataset, options, self.cache, full_size)
        if preview:
            return build_loader(source, pipeline, LoaderOptions(self.batch_size, self._seed))

        draws = None
        if training:
            self._seed_is_final = self._seed_is_final or self.trainer is not None
            self._share_seed()
            draws = self._draws(dataset, source, pipeline)
        if self.output == "torchvision" and self.trainer is not None:
            add_callback_once(self.trainer, ListBatchSize)
        loader = build_loader(source, pipeline, self._loader_options(draws))
        if isinstance(loader, TrainLoader):
            loader.find_start = self._find_start
            if self.trainer is None:
                loader.split_to_compare = dataset
            elif getattr(self.trainer, "overfit_batches", 0) and isinstance(
                loader.dataset, MappedDataset
            ):
                loader.dataset.repeats_augmentation = True
            if (augment := options.augment) is not None and augment.plain_epochs:
                loader.is_plain_epoch = partial(self._is_plain_epoch, augment.plain_epochs)
        if isinstance(loader.sampler, TrainSampler) and loader.sampler.left_out:
            left_out = plural(loader.sampler.left_out, "random image")
            rank_zero_info(f"For even batches, each epoch leaves out {left_out}.")
        return loader

    def _draws(self, dataset: Any, source: Any, pipeline: SamplePipeline) -> np.ndarray | None:
        weights = self.sample_weights(dataset)
        if weights is None and not self.balance:
            return None
        if is_stream(source) or isinstance(source, LitDataSource):
            raise ValueError(
                "balance and sample_weights choose images by their index, and an iterable dataset "
                "has none. Return a map-style dataset, or weigh the samples in the stream."
            )
        repeats = repeat_factors(read_labels(source, pipeline)) if self.balance else None
        return expected_draws(len(source), repeats, weights)

    def _share_seed(self) -> None:
        """Ranks divide one order between them, so all must have the first rank's seed."""
        if self.trainer is not None and self.trainer.world_size > 1 and not self._seed_is_shared:
            self._seed = self.trainer.strategy.broadcast(self._seed)
            self._seed_is_shared = True

    def _loader_options(self, draws: np.ndarray | None) -> LoaderOptions:
        trainer = self.trainer
        if trainer is None:
            shard, ranks_per_node, on_cuda = None, local_ranks(), torch.cuda.is_available()
        else:
            shard = Shard(trainer.world_size, trainer.global_rank)
            ranks_per_node = trainer.num_devices
            on_cuda = trainer.strategy.root_device.type == "cuda"
        return LoaderOptions(
            batch_size=self.batch_size,
            seed=self._seed,
            num_workers=self.num_workers,
            drop_last=self.drop_last,
            pin_memory=on_cuda if self.pin_memory is None else self.pin_memory,
            persistent_workers=self.persistent_workers,
            multiprocessing_context=self.multiprocessing_context,
            stream_shards_itself=self.stream_shards_itself,
            shard=shard,
            equal_steps=trainer is not None and isinstance(trainer.strategy, _SHARDED_MODELS),
            resumes=trainer is not None,
            ranks_per_node=ranks_per_node,
            draws=draws,
        )

    def _trainer_fitting_on(self, loader: TrainLoader) -> Trainer | None:
        trainer = self.trainer
        if trainer is None or trainer.state.fn != "fit":
            return None
        return trainer if loader in tree_leaves(trainer.train_dataloader) else None

    def _find_start(self, loader: TrainLoader) -> EpochPosition | None:
        trainer = self._trainer_fitting_on(loader)
        if trainer is None:
            return None
        images = None if is_stream(loader.dataset) else len(cast(Sized, loader.dataset))
        return self._resume.start_epoch(trainer, self.batch_size, images)

    def _is_plain_epoch(self, plain_epochs: int, loader: TrainLoader, epoch: int) -> bool:
        trainer = self._trainer_fitting_on(loader)
        epochs = None if trainer is None else planned_epochs(trainer)
        if epochs is None and (trainer is not None or epoch > 0):  # one pass may be just a look
            warn_in_scope(
                TRANSFORM_UNDONE.warning(
                    "plain_epochs has no effect, since the number of epochs is unknown. Give the "
                    "Trainer max_epochs, and the data module rather than its loader. In fastai, use "
                    "detection_learner.",
                    cause="no last epoch",
                ),
                self._warning_scope,
            )
        return epochs is not None and epoch >= epochs - plain_epochs
