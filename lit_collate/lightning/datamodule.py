"""The data module to subclass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import EVAL_DATALOADERS
from PIL import Image
from torch.utils.data import DataLoader

from lit_collate.checks.box_search import BoxSearch
from lit_collate.inputs.class_matching import SplitClasses
from lit_collate.io.dataset import MISSING_SPLIT
from lit_collate.lightning.lightning_private import add_callback_once, stop_logging_hyperparameters
from lit_collate.lightning.loaders import LoaderBuilder
from lit_collate.lightning.resume import SPLITS_OF_STAGE, ExactMonitors, ExactRuns, ResumeState
from lit_collate.lightning.settings import DataSettings
from lit_collate.loading.litdata import litdata_class_names
from lit_collate.loading.loaders import ThreadedLoader
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.models.adapters import find_adapter
from lit_collate.problems import NEWER_FORMAT, DatasetError
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.changes import new_warning_scope
from lit_collate.structures.classes import (
    BACKGROUND,
    CLASSES_DIFFER,
    names_by_label,
    with_background,
)
from lit_collate.structures.geometry import Mode, SizeLike
from lit_collate.structures.normalisation import PerChannel
from lit_collate.structures.types import (
    AnyDataset,
    BoxFormat,
    ExifRule,
    OnBadBox,
    Output,
    SampleTransform,
)
from lit_collate.transforms.augmentation import AugmentLike
from lit_collate.transforms.user_transforms import DefaultFlip

_TRUE_PRECISIONS = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
_STATE_VERSION = 1


class DetectionDataModule(DataSettings):
    """A data module that builds all four loaders from one method: write `build_dataset`.

    Every argument is also an attribute. A change to one takes effect in the next loader, and is
    saved in checkpoints.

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
            ranks. If not, it is read by one worker and divided among the ranks.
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

    _num_classes: int | None = None
    _checkpoint_classes: list[str] | None = None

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
        )
        if classes is not None and self._given_classes is None:  # a subclass hides the property
            self._given_classes, self.classes = classes, list(with_background(classes))
        self.resume_state = ResumeState()
        self._datasets: dict[str, AnyDataset | None] = {}
        self._warning_scope = new_warning_scope()
        self._box_search = BoxSearch()
        self._read_settings()

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that uses this data. It is given the callbacks that keep restarts exact.

        :meta private:
        """
        return vars(self).get("trainer")

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        vars(self)["trainer"] = trainer
        if isinstance(trainer, Trainer):
            add_callback_once(trainer, ExactMonitors)
            add_callback_once(trainer, ExactRuns)
            stop_logging_hyperparameters(self)  # a name such as size would clash with the model's

    def build_dataset(self, split: str) -> AnyDataset | None:
        """Return the dataset of a split, or None if there is none. It is called once per split.

        It may be map-style or iterable, and give samples in any form that the collate takes.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define build_dataset(self, split).")

    def train_transforms(self) -> SampleTransform | None:
        """Return the augmentation that runs before the resize: a v2 or albumentations transform.

        The default is a random horizontal flip. What an override returns replaces it, also None.
        """
        return DefaultFlip()

    def val_transforms(self) -> SampleTransform | None:
        """Return a transform for validation, test and prediction. It runs before the resize.

        It may resize, crop and pad: detections are mapped back through that.
        """
        return None

    def sample_weights(self, dataset: Any) -> Sequence[float] | None:
        """Return a relative weight per training image, for how often it is drawn, or None.

        Args:
            dataset: what ``build_dataset`` gave for training.
        """
        return None

    def get_dataset(self, split: str) -> Any:
        """Get the dataset of a split. `build_dataset` builds it on first use.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        if split not in self._datasets:
            self._datasets[split] = self.build_dataset(split)
        return self._datasets[split]

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, background first.

        They are the datasets' own, unless they are set. Setting them is the same as ``classes=``.
        """
        found = self._find_classes()
        return self._checkpoint_classes if found is None else found

    @classes.setter
    def classes(self, names: Sequence[str] | None) -> None:
        if names is not None:
            with_background(names)  # it refuses all but a list of different names
        self._given_classes = None if names is None else list(names)

    @property
    def num_classes(self) -> int:
        """The number of classes, with the background."""
        if self._num_classes is not None:
            return self._num_classes
        if self.classes is None:
            raise AttributeError(
                f"{type(self).__name__} does not know its classes. Pass their names as classes=."
            )
        return len(self.classes)

    @num_classes.setter
    def num_classes(self, count: int) -> None:
        self._num_classes = count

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
        return [] if self.get_dataset("val") is None else self._loader("val")

    def test_dataloader(self) -> DataLoader[object]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[object]:
        return self._loader("predict")

    def setup(self, stage: str | None = None) -> None:
        if stage == "fit":
            self._box_search = BoxSearch()
            self.resume_state.forget_position()  # a checkpoint's is loaded after this
        for split in SPLITS_OF_STAGE.get(stage or "", ()):
            self.get_dataset(split)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Make the images float, in the Trainer's precision; then call the model's own hook.

        :meta private:
        """
        trainer = self.trainer
        if isinstance(batch, DetectionBatch):
            self._require_boxes(batch)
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
        return {
            "version": _STATE_VERSION,
            "classes": None if self.classes is None else [str(name) for name in self.classes],
            "seed": self.resume_state.seed,
            "place": self.resume_state.position(self.trainer, self.batch_size),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > _STATE_VERSION:
            raise NEWER_FORMAT.exception(
                "The checkpoint comes from a newer lit-collate. Upgrade to open it."
            )
        self._read_settings()  # first, so that the checkpoint's seed is the one that stays
        self.resume_state.load(state_dict["seed"], state_dict["place"])
        if (saved := state_dict["classes"]) is None:
            return
        if self.classes is None:
            self._checkpoint_classes = saved
            return
        classes = [str(name) for name in self.classes]
        if classes in (saved, names_by_label(saved)):
            return
        # Early checkpoints hold the classes of training alone, without those of validation.
        if saved != classes[: len(saved)] or not self._split_classes().are_of_training(saved):
            raise CLASSES_DIFFER.exception(
                f"The checkpoint was trained on the classes {saved}, and the data now has "
                f"{classes}, so labels would change their meaning. "
                f"Pass classes={saved[1:]}, or load only the weights.",
                kind=DatasetError,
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

    def _split_classes(self) -> SplitClasses:
        return SplitClasses(self.get_dataset, self._datasets, self.keys)

    def _find_classes(self) -> list[str] | None:
        if self._given_classes is not None:
            return list(with_background(self._given_classes))
        return self._split_classes().of_model()

    def _has_strict_classes(self) -> bool:
        """Whether a sample's label must be one of the given classes."""
        return self._given_classes is not None

    def _read_settings(self) -> None:
        self._check_settings()
        self.resume_state.update_seed(self.seed)

    def _loader(self, split: str, preview: bool = False) -> ThreadedLoader:
        self._read_settings()
        dataset = self.get_dataset(split)
        has_length = hasattr(dataset, "__len__") and not litdata_class_names(dataset)
        if dataset is None or (has_length and not len(dataset)):
            raise MISSING_SPLIT.exception(
                f"{type(self).__name__} has no images for the split {split!r}."
            )
        splits, strict = self._split_classes(), self._has_strict_classes()
        is_unlabelled = not strict and splits.own(split) == (BACKGROUND,)
        classes = None if is_unlabelled else splits.to_match(split, self.classes, strict)
        builder = LoaderBuilder(self, self.resume_state, self._warning_scope)
        options = PipelineOptions.of(self, classes=classes, classes_are_strict=strict)
        return builder.build(dataset, options, training=split == "train", preview=preview)
