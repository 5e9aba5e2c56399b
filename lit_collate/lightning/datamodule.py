"""The data module to subclass."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import EVAL_DATALOADERS
from PIL import Image
from torch.utils.data import DataLoader

from lit_collate.checks.box_search import BoxSearch
from lit_collate.inputs.class_matching import listed_classes
from lit_collate.inputs.datasets import litdata_class_names, parts_of
from lit_collate.inputs.labels import SeenLabels
from lit_collate.io.dataset import MISSING_SPLIT, index_subset
from lit_collate.io.index.shapes import SHAPE_OPTIONS
from lit_collate.io.index.subset import IndexSubset
from lit_collate.lightning.lightning_private import add_callback_once, stop_logging_hyperparameters
from lit_collate.lightning.loaders import (
    REBUILD,
    LoaderBuilder,
    ScoredLoaders,
    Stage,
    stage_of,
)
from lit_collate.lightning.resume import SPLITS_OF_STAGE, ResumeState
from lit_collate.lightning.resumed_hooks import make_resumable
from lit_collate.lightning.settings import as_plain
from lit_collate.lightning.split_keeper import SplitKeeper, split_record_of, split_state
from lit_collate.lightning.tile_choice import TileChoice
from lit_collate.loading.loaders import ThreadedLoader
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.loading.tiles import most_in_a_tile
from lit_collate.models.adapters import find_adapter
from lit_collate.models.adapters.base import FIELD_MISSING
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import NEWER_FORMAT, DatasetError
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.changes import new_warning_scope
from lit_collate.structures.classes import (
    CLASSES_DIFFER,
    ClassMap,
    Rename,
    checked_rename,
    is_background,
)
from lit_collate.structures.geometry import Mode, Size, SizeLike
from lit_collate.structures.normalisation import PerChannel
from lit_collate.structures.targets import SampleTransform
from lit_collate.structures.tiling import Tile, Tiling
from lit_collate.structures.types import AnyDataset, BoxFormat, ExifRule, OnBadBox, Output
from lit_collate.transforms.augmentation import AugmentLike
from lit_collate.transforms.user_transforms import DefaultFlip

_TRUE_PRECISIONS = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
_STATE_VERSION = 2
IMAGE_SETTINGS = ("size", "mode", "rect", "mean", "std")
"""Those that say how a model's images are prepared."""


class DetectionDataModule(TileChoice):
    """A data module that builds all four loaders from one method: write `build_dataset`.

    Every argument up to ``rect`` is also an attribute. A change to one takes effect in the
    next loader, and is saved in checkpoints.

    When a Trainer validates, tests, predicts or resumes with a
    `DetectionModule`, what you have not given is as in that model's training.

    Args:
        size: an int for a square, or ``(height, width)``. None is the model's, or else 320.
        mode: ``"letterbox"``, which is the default, ``"stretch"`` or ``"crop"``.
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
            ranks. If not, it is read by one worker and divided among the ranks.
        keys: where a sample in no known form keeps its parts, as dotted paths:
            ``{"image": "px", "boxes": "gt.rects", "labels": "gt.kind"}``.
        classes: the class names, in the order of the labels from 1. Labels that are names, and
            those of datasets that name their classes, are matched to them.
        exif: ``"apply"`` or ``"ignore"`` the EXIF rotation of PIL images. ``"auto"``, the
            default, is as in `DetectionCollate`.
        skip_none: leave out, and count, samples that are None.
        mean: subtracted from each channel, after the images are made floats in 0..1. Not for
            torchvision's detectors, which normalise their input themselves.
        std: what they are then divided by.
        balance: show images with rare classes more than once in each epoch.
        augment: an `Augment`, or a v2 or albumentations transform. It replaces the default flip,
            and runs after any `train_transforms` of your own.
        rename: each old class name's new one, or None to drop that class. Classes that get one
            name are merged. It applies before ``classes``.
        flip_pairs: the keypoints that swap in a mirror, such as ``[(1, 2), (3, 4)]``. None takes
            the dataset's. If they are unknown, images with keypoints are not mirrored.
        tile: cut large images into tiles with this side, in their own pixels. ``"auto"`` does so
            if the resize would leave the typical object too small to learn. False never does.
        rect: make batches of like shape, each on a canvas that fits it, so that the model gets
            less padding. None is the model's, or else False.
        masks: require each object's mask. Whatever shapes the samples have reach the model anyway.
        keypoints: require each object's keypoints.
        rotated: require the corners of each rotated box.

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

    _model_transform: SampleTransform | None = None
    _followed_run: tuple[object, TrainingRecord] | None = None
    _loaded_split: TrainingRecord | None = None
    """The split of a state that was loaded without a Trainer."""
    _settings_from_model: tuple[str, ...] = (*IMAGE_SETTINGS, "rename", "flip_pairs")

    def __init__(
        self,
        size: SizeLike | None = None,
        mode: Mode | None = None,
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
        exif: ExifRule | None = None,
        skip_none: bool = False,
        mean: PerChannel | None = None,
        std: PerChannel | None = None,
        balance: bool = False,
        augment: AugmentLike | None = None,
        rename: Rename | None = None,
        flip_pairs: FlipPairs | None = None,
        tile: Tile = "auto",
        rect: bool | None = None,
        masks: bool = False,
        keypoints: bool = False,
        rotated: bool = False,
    ) -> None:
        super().__init__()
        self._set_arguments(
            DetectionDataModule.__init__,
            size=size,
            mode=mode,
            batch_size=batch_size,
            num_workers=num_workers,
            max_boxes=max_boxes,
            box_format=box_format,
            on_bad_box=on_bad_box,
            per_box=per_box,
            min_box_size=min_box_size,
            output=output,
            cache=cache,
            drop_last=drop_last,
            seed=seed,
            pin_memory=pin_memory,
            persistent_workers=persistent_workers,
            multiprocessing_context=multiprocessing_context,
            stream_shards_itself=stream_shards_itself,
            keys=keys,
            classes=classes,
            exif=exif,
            skip_none=skip_none,
            mean=mean,
            std=std,
            balance=balance,
            augment=augment,
            rename=rename,
            flip_pairs=flip_pairs,
            tile=tile,
            rect=rect,
        )
        if classes is not None and self._given_classes is None:  # a subclass hides the property
            self._given_classes, self.classes = classes, list(ClassMap.of(classes).names)
        self._required_shapes = {"masks": masks, "keypoints": keypoints, "corners": rotated}
        self.resume_state = ResumeState()
        self._datasets: dict[str, AnyDataset | None] = {}
        self._sizes: dict[tuple[str, ExifRule | None], tuple[AnyDataset, list[Size]]] = {}
        self._warning_scope = new_warning_scope()
        self._box_search = BoxSearch()
        self._seen_labels: dict[ClassMap | None, SeenLabels] = {}
        self._read_settings()

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that uses this data. It is given the callbacks that keep restarts exact.

        :meta private:
        """
        return vars(self).get("trainer")

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        vars(self)["trainer"], self._followed_run = trainer, None
        if isinstance(trainer, Trainer):
            make_resumable(trainer)
            add_callback_once(trainer, ScoredLoaders)
            add_callback_once(trainer, SplitKeeper)
            stop_logging_hyperparameters(self)  # a name such as size would clash with the model's

    def train_transforms(self) -> SampleTransform | None:
        """Return the augmentation that runs before the resize: a v2 or albumentations transform.

        The default is a random horizontal flip. What an override returns replaces it, also None.
        """
        return DefaultFlip()

    def val_transforms(self) -> SampleTransform | None:
        """Return a transform for validation, test and prediction. It runs before the resize.

        It may resize, crop and pad: detections are mapped back through that.
        """
        return self._model_transform

    def sample_weights(self, dataset: Any) -> Sequence[float] | None:
        """Return a relative weight per training image, for how often it is drawn, or None.

        Args:
            dataset: what ``build_dataset`` gave for training.
        """
        return None

    def show_batch(self, split: str = "train") -> Image.Image:
        """Draw one batch as the model gets it.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        self.prepare_data()
        return next(iter(self._loader(split, preview=True))).show(classes=self.classes)

    def train_dataloader(self) -> DataLoader[object]:
        return self._loader("train")

    def val_dataloader(self) -> EVAL_DATALOADERS:
        self._follow_trainer()
        return [] if self.get_dataset("val") is None else self._loader("val")

    def test_dataloader(self) -> DataLoader[object]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[object]:
        return self._loader("predict")

    def setup(self, stage: str | None = None) -> None:
        self._start_stage(stage)
        for split in SPLITS_OF_STAGE.get(stage or "", ()):
            self.get_dataset(split)

    def _start_stage(self, stage: str | None) -> None:
        if stage == "fit":
            self._box_search = BoxSearch()
            self.resume_state.forget_position()  # a checkpoint's is loaded after this

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Make the images float, in the Trainer's precision; then call the model's own hook.

        :meta private:
        """
        trainer = self.trainer
        if isinstance(batch, DetectionBatch):
            self._require_boxes(batch)
            self._require_shapes(batch)
            if trainer is not None and trainer.training:
                self._require_learnable(batch)
            precision = str(trainer and trainer.precision)
            batch = batch.to(_TRUE_PRECISIONS.get(precision, torch.float32))
            if self.output == "torchvision":
                records, batch = batch.origins, batch.to_torchvision()
                # The module holds this list. With the new records it can tell edited targets.
                records[:] = records_of(batch) or ()
        if trainer is None or trainer.lightning_module is None:
            return batch
        return trainer.lightning_module.on_after_batch_transfer(batch, dataloader_idx)

    def state_dict(self) -> dict[str, Any]:
        self.resume_state.update_seed(self.seed)
        trainer, record = self.trainer, self._loaded_split or TrainingRecord()
        if trainer is not None and trainer.lightning_module is not None:
            record = split_record_of(trainer)
        return {
            "version": _STATE_VERSION,
            "classes": None if self.classes is None else [str(name) for name in self.classes],
            "seed": self.resume_state.seed,
            "place": self.resume_state.position(self.trainer, self.batch_size),
            "split": split_state(record),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > _STATE_VERSION:
            raise NEWER_FORMAT.exception(
                "The checkpoint comes from a newer lit-collate. Upgrade to open it."
            )
        self._read_settings()  # first, so that the checkpoint's seed is the one that stays
        self.resume_state.load(state_dict["seed"], state_dict["place"])
        self._checkpoint_classes, self._followed_run = state_dict["classes"], None
        if not self._follow_trainer():
            split = state_dict.get("split", {"has_old_split": True})
            self._loaded_split = TrainingRecord.from_dict(split)
            self._take_from_model(None, "resume")
        if (saved := self._checkpoint_classes) is None or self.classes == saved:
            return
        trained, classes = ClassMap.from_one(saved), ClassMap.from_one(self.classes or saved)
        # Early checkpoints hold the classes of training alone, without those of validation.
        train = self._datasets.get("train")
        is_early = classes.first_conflict(trained) is None and listed_classes(train) == tuple(saved)
        if classes != trained and classes != self._model_classes and not is_early:
            raise CLASSES_DIFFER.exception(
                f"The checkpoint was trained on the classes {saved}, and the data now has "
                f"{self.classes}, so labels would change their meaning. "
                f"Pass classes={trained.classes}, or load only the weights.",
                kind=DatasetError,
            )

    def reading_options(self) -> dict[str, object]:
        """How the data was read and split, as plain data for a `TrainingRecord`.

        :meta private:
        """
        return {"rename": checked_rename(self.rename), "flip_pairs": as_plain(self.flip_pairs)}

    def hidden_training_images(self) -> IndexSubset | None:
        """The files' training split, if a subclass builds a dataset of its own from it.

        :meta private:
        """
        return None

    def packed_images(self, split: str) -> frozenset[int]:
        """The keys of the files from which a loader's images were packed, if they were.

        :meta private:
        """
        return frozenset()

    def most_objects(self, tiling: Tiling | None = None) -> int:
        """The most objects in an image or a tile of a fit; 0 where only loading would tell.

        :meta private:
        """
        if tiling is not None:
            return max(most_in_a_tile(self._datasets.get(one), tiling) for one in ("train", "val"))
        parts = (part for split in ("train", "val") for part in parts_of(self._datasets.get(split)))
        subsets = filter(None, map(index_subset, parts))
        return max(
            (int(np.diff(one.index.offsets)[one.rows].max(initial=0)) for one in subsets), default=0
        )

    def _require_boxes(self, batch: DetectionBatch) -> None:
        """Refuse to train a detector without boxes. Other models may do without them."""
        trainer = self.trainer
        if trainer is None or not trainer.training or self._box_search.has_ended:
            return
        if find_adapter(trainer.lightning_module) is None:
            self._box_search.has_ended = True
        else:
            self._box_search.check(batch.origins, trainer.train_dataloader, trainer.is_last_batch)

    def _require_shapes(self, batch: DetectionBatch) -> None:
        for name, is_required in self._required_shapes.items():
            if is_required and name not in batch.extras and batch.mask.any():
                option = f"{SHAPE_OPTIONS[name]}=True"
                raise FIELD_MISSING.exception(
                    f'{option}, and the samples of {type(self).__name__} have no "{name}". Give '
                    f"them in each target, or read the dataset with read_dataset(..., {option})."
                )

    def _follow_trainer(self) -> bool:
        """Take what was not given from the model, once per run. False if no Trainer is running.

        ``setup`` would be too early: Lightning restores a checkpoint after it.
        """
        if (trainer := self.trainer) is None or trainer.state.status != "running":
            return False
        record = split_record_of(trainer)  # restoring a checkpoint replaces it
        stage, followed = self._followed_run or (None, None)
        if stage != trainer.state.fn or followed is not record:
            self._followed_run = trainer.state.fn, record
            self._take_from_model(record, stage_of(trainer))
        return True

    def _take_from_model(self, record: TrainingRecord | None, stage: Stage) -> None:
        """A new fit takes only the order of the classes. An earlier model's values are given up."""
        self._fill_in(dict.fromkeys(self._settings_from_model))
        self._model_classes = self._model_transform = None
        self._take_tiles(record, stage)
        if record is not None and stage != "fit":
            self._take_images(record)
            self._take_reading(record, stage)
        classes, saved = record and record.classes, self._checkpoint_classes
        if classes is None and saved and is_background(saved[0]):
            classes = ClassMap.from_one(saved)
        if classes and self._stated_classes() is None and self._can_take(classes, stage):
            self._model_classes = classes

    def _take_images(self, record: TrainingRecord) -> None:
        if record.size is not None:
            self._fill_in({"size": record.size, "mode": record.mode})
            self._fill_in({"rect": record.rect and self.mode == "letterbox"})
        if (normalisation := record.normalisation) is not None:
            self._fill_in({"mean": normalisation.mean, "std": normalisation.std})
        hook = getattr(self.val_transforms, "__func__", None)
        if record.has_transform and hook is DetectionDataModule.val_transforms:
            record.check_transform(is_given=record.transform is not None)
            self._model_transform = record.transform

    def _take_reading(self, record: TrainingRecord, stage: Stage) -> None:
        self._fill_in({name: record.reading.get(name) for name in ("rename", "flip_pairs")})

    def _can_take(self, classes: ClassMap, stage: Stage) -> bool:
        """Whether the data gets a model's labels. In scoring, any other class is then refused."""
        if stage == "fit":
            return self._find_classes(prefer=classes) == list(classes.names)
        if stage == "score":
            return True
        found = self._find_classes()
        return found is None or all(name in classes for name in ClassMap.from_one(found).classes)

    def _read_settings(self) -> None:
        self._check_settings()
        self.resume_state.update_seed(self.seed)

    def _loader(self, split: str, preview: bool = False) -> ThreadedLoader:
        is_running = self._follow_trainer()
        stage = stage_of(cast(Trainer, self.trainer)) if is_running and not preview else "fit"
        training = split == "train" and stage in ("fit", "resume")
        loader = self._build_loader(split, training, preview, predicts=stage == "predict")
        vars(loader)[REBUILD] = partial(_rebuild, self._copy(), split)
        return loader

    def _loader_for_model(
        self, split: str, record: TrainingRecord | None, stage: Stage
    ) -> ThreadedLoader | None:
        """A loader to score or predict on, in place of an earlier one. None if that one serves."""
        before, dataset = self._taken_settings(), self._datasets.get(split)
        self._take_from_model(record, stage)
        is_same = self._taken_settings() == before and self.get_dataset(split) is dataset
        if split != "train" and is_same and not (self.rect and stage == "predict"):
            return None
        return self._build_loader(split, training=False, predicts=stage == "predict")

    def _copy(self) -> Self:
        """The data module as it is now, which later changes to the settings do not reach."""
        data = copy.copy(self)
        vars(data)["_datasets"] = dict(self._datasets)
        return data

    def _taken_settings(self) -> list[object]:
        return [self._left_out, self._model_transform, self._model_tile, self.classes]

    def _known_sizes(self, split: str, dataset: AnyDataset) -> list[Size]:
        """Where the loaders of one dataset keep the sizes of its images."""
        key = split, self.exif
        if key not in self._sizes or self._sizes[key][0] is not dataset:
            self._sizes[key] = dataset, []
        return self._sizes[key][1]

    def _build_loader(
        self, split: str, training: bool, preview: bool = False, predicts: bool = False
    ) -> ThreadedLoader:
        self._read_settings()
        dataset = self.get_dataset(split)
        has_length = hasattr(dataset, "__len__") and not litdata_class_names(dataset)
        if dataset is None or (has_length and not len(dataset)):
            raise MISSING_SPLIT.exception(
                f"{type(self).__name__} has no images for the split {split!r}."
            )
        match, rename = self._match_for_loader(split), self._rename_of_samples()
        classes = match.classes if match.classes and match.classes.classes else None
        seen = self._seen_labels.setdefault(classes, SeenLabels())
        options = PipelineOptions.of(
            self, class_map=classes, rename=rename, seen=seen, rect=self.rect
        )
        sizes = self._known_sizes(split, dataset)
        builder = LoaderBuilder(self, self.resume_state, self._warning_scope, sizes)
        options.needs_boxes = split != "predict"
        model = self.trainer and self.trainer.lightning_module
        options.is_for_detector = model is not None and find_adapter(model) is not None
        options.tile_side = self._tile_side(split, options)
        return builder.build(
            dataset, options, match, training, preview, predicts or split == "predict"
        )


def _rebuild(
    data: DetectionDataModule, split: str, record: TrainingRecord | None, stage: Stage
) -> ThreadedLoader | None:
    return data._copy()._loader_for_model(split, record, stage)  # noqa: SLF001
