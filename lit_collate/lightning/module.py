"""The LightningModule that trains a detector, scores it and predicts with it."""

import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from lit_collate.checks.box_search import BoxSearch
from lit_collate.evaluation.metrics import make_metric
from lit_collate.evaluation.metrics.base import checked_sigmas, on_this_rank
from lit_collate.evaluation.predict import as_results, predict
from lit_collate.evaluation.shape_scores import ShapeScores
from lit_collate.exporting.source import ExportSource, in_float32_on_cpu
from lit_collate.io.image_inputs import ImageLike
from lit_collate.lightning.batch_classes import ClassMatcher, active_loader
from lit_collate.lightning.lightning_private import (
    add_callback_once,
    data_module_of,
    restricted_classmethod,
    trainer_of,
)
from lit_collate.lightning.loaders import ScoredLoaders
from lit_collate.lightning.optimizer import (
    OptimizerSettings,
    build_adamw,
    decayed_parameters,
    warm_up_and_decay,
)
from lit_collate.lightning.record_keeper import RecordKeeper
from lit_collate.lightning.recorded_module import RecordedModule
from lit_collate.lightning.resumed_hooks import make_resumable
from lit_collate.lightning.split_keeper import SplitKeeper
from lit_collate.lightning.steps import (
    BATCH_MOVED,
    StepInputs,
    for_adapter,
    is_moved,
    log_predictions,
    log_scores,
    pairs_to_score,
    refuse_sharded_tiles,
    require_labels,
    transfer_pair,
    unpack_batch,
)
from lit_collate.lightning.validation_loss import ValidationLoss
from lit_collate.models.adapters import adapter_for_training, as_module, find_inputs
from lit_collate.models.adapters.base import (
    AdapterOptions,
    AnyBatch,
    DetectorAdapter,
    check_labels,
    check_takes_rect,
    traits_of,
)
from lit_collate.models.adapters.own import warn_of_ungrouped
from lit_collate.models.detectors import build_model
from lit_collate.models.predictions import checked_detections, evaluating
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import INVALID_ARGUMENT, check_count
from lit_collate.structures.batch import records_of
from lit_collate.structures.classes import LABEL_BACKGROUND, ClassMap
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.targets import Detections, Prediction, SampleTransform
from lit_collate.structures.tiling import Tile
from lit_collate.structures.types import MapDataset, MetricName

_OUR_OWN_HOOK = "You have overridden `transfer_batch_to_device` in `LightningModule` but"
_is_loading_checkpoint = ContextVar("is_loading_checkpoint", default=False)


class DetectionModule(RecordedModule):
    """Train a detector, score it by mAP over the whole set, and predict in original pixels.

    It logs ``train_loss``, ``val_loss``, ``val_map`` and ``test_map``, and draws the first
    validation batch for loggers that take images. AdamW runs with a warm-up and a cosine decay.
    Where the model and the data both have masks, keypoints or corners, it also logs
    ``val_mask_map``, ``val_keypoint_map`` or ``val_rotated_map``, and the same for ``test``.

    Args:
        model: a torchvision or Hugging Face detector, a `DetectorAdapter`, or the arguments of
            `build_detector` as a dict. ``load_from_checkpoint`` rebuilds one from `build_detector`
            or Hugging Face; give it any other as ``model=``.
        num_classes: with the background. Read off the model if None.
        lr: the peak learning rate. None is 2e-3, and 1e-4 for Hugging Face's detectors.
        backbone_lr_scale: the backbone's share of it. None is 0.1 for a pretrained one, else 1.
        weight_decay: for all but biases and norm layers.
        metric: ``"voc07"``, ``"area"`` or ``"coco"``.
        first_label: the lowest label that is a class; detections below it are filtered out.
        classes: the class names. None takes those of the training data, or the model's own.
        max_detections: how many detections to keep and score per image. None follows the data.
            Each tile of a large image may keep as many.
        log_per_class: also log each class's AP, as ``val_ap_cat`` and ``test_ap_cat``.
        sigmas: the tolerance of each keypoint in ``val_keypoint_map``, as in `COCOMeanAP`.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> detector = lc.build_detector("fcos_tiny", num_classes=2, size=64)
        >>> model = lc.DetectionModule(detector, classes=["apple"])
        >>> sorted(model.predict(torch.zeros(3, 60, 80)))
        ['boxes', 'labels', 'names', 'path', 'scores']
    """

    def __init__(
        self,
        model: nn.Module | DetectorAdapter | dict[str, Any],
        num_classes: int | None = None,
        *,
        lr: float | None = None,
        backbone_lr_scale: float | None = None,
        weight_decay: float = 0.05,
        metric: MetricName = "voc07",
        first_label: int = 1,
        classes: Sequence[str] | None = None,
        max_detections: int | None = None,
        log_per_class: bool = False,
        sigmas: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        check_count("max_detections", max_detections)
        sigmas = checked_sigmas(sigmas)
        if isinstance(model, Mapping):
            model = build_model(model, download=not _is_loading_checkpoint.get())
        self.model, options = as_module(model, AdapterOptions(first_label, max_detections))
        first_label, max_detections = options.first_label, options.max_detections
        self.first_label, self._max_detections = first_label, max_detections
        adapter = adapter_for_training(self.model, options)
        if (num_classes := num_classes or adapter.num_classes) is None:
            raise INVALID_ARGUMENT.exception(
                f"The classes of a {type(model).__name__} are unknown. Pass num_classes."
            )
        if num_classes > (adapter.num_classes or num_classes):
            raise _other_class_count(num_classes, adapter)
        if first_label == 0 and (inputs := find_inputs(self.model)) and inputs.has_background:
            raise LABEL_BACKGROUND.exception(
                "first_label is 0, and this model learns the label 0 as background, so it never "
                "finds that class. Add 1 to the labels, and leave first_label out."
            )
        traits = traits_of(adapter)
        self.lr = traits.lr if lr is None else lr
        self.backbone_lr_scale, self.weight_decay = backbone_lr_scale, weight_decay
        self._decayed = decayed_parameters(self.model)  # before FSDP can make them flat
        self._log_per_class = log_per_class
        self.class_matcher = ClassMatcher(num_classes, first_label)
        self.training_record = TrainingRecord(self.class_matcher.by_label(traits.classes))
        if classes is not None:
            self._name_labels(ClassMap.of(classes, first_label))
        self._box_search = BoxSearch()
        self.metric = make_metric(
            metric, num_classes, first_label, max_detections=max_detections, per_class=log_per_class
        )
        self._shape_scores = ShapeScores(num_classes, first_label, max_detections, sigmas)
        self._loss_mean = ValidationLoss()
        optional = {
            "model": getattr(self.model, "build_arguments", None),
            "max_detections": max_detections,
            "log_per_class": log_per_class,
            "sigmas": sigmas,
        }
        settings = {
            "num_classes": int(num_classes),
            "lr": float(self.lr),
            "backbone_lr_scale": backbone_lr_scale,
            "weight_decay": float(weight_decay),
            "metric": metric,
            "first_label": first_label,
        }
        self.save_hyperparameters(settings | {k: value for k, value in optional.items() if value})

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, background first. Checkpoints keep them."""
        classes = self.training_record.classes
        return None if classes is None else list(classes.names)

    @classes.setter
    def classes(self, names: Sequence[str] | None) -> None:
        if isinstance(names, str) or not isinstance(names, Collection | None):
            raise INVALID_ARGUMENT.exception(
                f"classes={names!r} must be a list of names. If the attribute is your own, "
                "rename it."
            )
        self._name_labels(self.class_matcher.by_label(names))

    @property
    def trainer(self) -> Trainer:
        """The module's Trainer. It is given the callback that records what `predict` needs.

        :meta private:
        """
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, Trainer):
            make_resumable(trainer)
            add_callback_once(trainer, OptimizerSettings)
            add_callback_once(trainer, ScoredLoaders)
            add_callback_once(trainer, SplitKeeper)
            add_callback_once(trainer, RecordKeeper)
            if type(self).transfer_batch_to_device is DetectionModule.transfer_batch_to_device:
                warnings.filterwarnings("ignore", _OUR_OWN_HOOK)

    @property
    def detector_adapter(self) -> DetectorAdapter:
        """The adapter that runs ``model``, for use in steps of your own."""
        return adapter_for_training(self.model, self._adapter_options)

    @property
    def _float_dtype(self) -> torch.dtype:
        return cast(torch.dtype, self.dtype)

    @property
    def _adapter_options(self) -> AdapterOptions:
        normalises_once = not self.training_record.is_normalised_twice
        return AdapterOptions(self.first_label, self._max_detections, normalises_once)

    @restricted_classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Load a module from a checkpoint. Nothing is downloaded, since it holds all the weights.

        Args:
            args: the checkpoint's path, and Lightning's other arguments.
            kwargs: Lightning's, and arguments of this class that replace the saved ones, such as
                ``model=``.
        """
        token = _is_loading_checkpoint.set(True)
        try:
            module = super().load_from_checkpoint(*args, **kwargs)
        except TypeError as error:
            if "required positional argument: 'model'" in str(error):
                error.add_note("This checkpoint cannot rebuild its model. Pass one as model=.")
            raise
        finally:
            _is_loading_checkpoint.reset(token)
        module._check_loaded(kwargs.get("num_classes"), kwargs.get("classes"))  # noqa: SLF001
        return module

    def _check_loaded(self, num_classes: int | None, classes: Sequence[str] | None) -> None:
        """Obey the arguments that replace a checkpoint's, or refuse them."""
        self.has_lost_record, adapter = not self._has_loaded_record, self.detector_adapter
        counts = (adapter.num_classes, self.classes and len(self.classes))
        if num_classes is not None and any(counts) and num_classes not in counts:
            raise _other_class_count(num_classes, adapter)
        if classes is not None:
            self._rename_loaded(ClassMap.of(classes, self.first_label))

    def forward(self, batch: AnyBatch) -> list[Prediction]:
        """Detect objects in a batch. Boxes are in its pixels, as `DetectionBatch.show` takes them.

        The tiles of large images are run too, as by `DetectionBatch.detect`.

        Args:
            batch: a `DetectionBatch`, or torchvision's ``(images, targets)``.
        """
        adapter = self.detector_adapter
        given = for_adapter(adapter, batch, self._float_dtype, self.records_of(batch))
        trainer, most_objects = trainer_of(self), self.training_record.most_objects
        is_learning = (
            trainer is not None and trainer.state.fn == "fit" and not trainer.state.finished
        )
        return checked_detections(adapter, given, self.first_label, most_objects, is_learning)

    def predict(
        self,
        images: ImageLike | Iterable[ImageLike] | MapDataset,
        min_score: float | None = None,
        size: SizeLike | None = None,
        *,
        batch_size: int = 8,
        transform: SampleTransform | None = None,
        tile: Tile = "auto",
        rect: bool | None = None,
    ) -> Any:
        """Detect objects in images, which are rotated upright and prepared as in training.

        One image gives a dict, and several give a list of them. Each has ``boxes`` in the
        image's own pixels, ``labels``, ``names`` and ``scores``, best first, and its ``path``.
        It also has the model's ``masks``, as ``(N, H, W)`` bool, ``keypoints`` or ``corners``.

        Args:
            images: a path, bytes, a PIL image, an RGB array or tensor; a list of those; a
                folder, with its subfolders; or a dataset from `read_dataset`, or a Subset of one.
                A folder's unreadable images are skipped, and listed in one warning.
            min_score: the lowest score to keep. None is 0.5, and lets `evaluate` see the rest too.
            size: the size to which images are resized. None is that of training.
            batch_size: how many images are held at a time.
            transform: the data module's ``val_transforms()``, which no checkpoint can hold.
            tile: the side of the tiles into which a larger image is cut, in its own pixels.
                ``"auto"`` is that of training, if it had any. False leaves images whole.
            rect: give each image a canvas that fits it. None is as in training.
        """
        if rect:
            check_takes_rect(self.detector_adapter)
        record = self._record_to_predict()
        device = next((weight.device for weight in self.parameters()), self.device)
        with evaluating(self):
            return predict(
                lambda batch: self(batch.to(device)),
                record,
                images,
                min_score,
                size=size,
                batch_size=batch_size,
                transform=transform,
                tile=tile,
                rect=rect,
                max_detections=self._max_detections,
            )

    def _record_to_predict(self) -> TrainingRecord:
        self.require_record()
        record = self.training_record
        if record.knows_images:
            return record
        traits = traits_of(self.detector_adapter)
        return replace(record, size=traits.size, mode=traits.mode, channels=traits.channels)

    @contextmanager
    def export_source(self) -> Iterator[ExportSource]:
        """Lend the model to `export`.

        :meta private:
        """
        record, module = self._record_to_predict(), in_float32_on_cpu(self)
        adapter = module.detector_adapter
        yield ExportSource(module.model, adapter, record, module.predict, self.first_label)

    def transfer_batch_to_device(
        self, batch: object, device: torch.device, dataloader_idx: int
    ) -> object:
        if (trainer := trainer_of(self)) is not None:
            batch = self.class_matcher.match(batch, trainer, self.training_record, dataloader_idx)
            refuse_sharded_tiles(trainer, records_of(batch))
        self._records_before_transfer = records_of(batch)
        batch = transfer_pair(batch, device)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _unpack(self, batch: AnyBatch) -> StepInputs:
        records, self._records_before_transfer = self.records_of(batch), None
        return unpack_batch(batch, self._float_dtype, records)

    def training_step(self, batch: AnyBatch, batch_idx: int) -> Tensor:
        images, _, records = self._unpack(batch)
        if not len(images):  # every sample was None; the other ranks still wait for gradients
            return torch.stack([p.sum() * 0 for p in self.parameters() if p.requires_grad]).sum()
        if records is not None:
            if (trainer := trainer_of(self)) is not None:
                self._box_search.check(records, trainer.train_dataloader, trainer.is_last_batch)
            require_labels(records)
        check_labels(batch, self.first_label, self.class_matcher.num_classes)
        adapter = self.detector_adapter
        parts = adapter.losses(for_adapter(adapter, batch, self._float_dtype, records))
        loss = torch.stack(list(parts.values())).sum()
        self.log("train_loss", loss, prog_bar=True, batch_size=len(images))
        named = {f"train_{name}": part for name, part in parts.items() if name != "loss"}
        self.log_dict(named, batch_size=len(images))
        return loss

    def on_fit_start(self) -> None:
        self._box_search = BoxSearch()

    def validation_step(self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        found, inputs = self(batch), self._unpack(batch)
        check_labels(batch, self.first_label, self.class_matcher.num_classes)
        pairs = pairs_to_score(found, inputs, self._loader(dataloader_idx))
        self.metric.update(*pairs)
        self._shape_scores.update(*pairs)
        trainer = trainer_of(self)
        if batch_idx == 0 and trainer and trainer.is_global_zero and not trainer.sanity_checking:
            log_predictions(trainer, inputs, found, self._shown_names(trainer))
        if trainer and not trainer.testing:
            self._loss_mean.update(trainer, self.detector_adapter, batch, inputs)

    def test_step(self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        DetectionModule.validation_step(self, batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> list[Detections]:
        """Return what `predict` does, with every detection and the ``image_id``.

        :meta private:
        """
        found, inputs = self(batch), self._unpack(batch)
        if is_moved(inputs, self._loader(dataloader_idx)):
            raise BATCH_MOVED.exception(
                "The batch was augmented, or moved or resized after the collate, so its detections "
                "cannot be mapped back to the original images. Predict with a loader that only "
                "resizes, by its size=."
            )
        classes = self.training_record.classes
        return as_results(found, inputs.records, classes, -math.inf, self._max_detections)

    def _loader(self, dataloader_idx: int) -> object:
        return (trainer := trainer_of(self)) and active_loader(trainer, dataloader_idx)

    def _shown_names(self, trainer: Trainer) -> Sequence[str]:
        """The names for drawings and logs. An untrained model takes those of the data."""
        of_data = getattr(data_module_of(trainer), "classes", None)
        classes = self.training_record.classes
        if classes is None and isinstance(of_data, list | tuple):
            classes = self.class_matcher.by_label(of_data)
        return classes.names if classes else ()

    def on_validation_start(self) -> None:
        self._reset_metrics()

    def on_test_start(self) -> None:
        self._reset_metrics()

    def on_validation_epoch_end(self) -> None:
        self._loss_mean.log(self.trainer)
        self._log_metric("val")

    def on_test_epoch_end(self) -> None:
        self._log_metric("test")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        adapter = self.detector_adapter
        warn_of_ungrouped(self.model, adapter.parameter_groups())
        decayed = self._decayed + decayed_parameters(self)
        optimizer = build_adamw(
            adapter, self.lr, self.backbone_lr_scale, self.weight_decay, decayed
        )
        scheduler = warm_up_and_decay(optimizer, self.trainer.estimated_stepping_batches)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _log_metric(self, stage: str) -> None:
        has_ranks = self.trainer.world_size > 1  # a process group may be left from an earlier run
        with nullcontext() if has_ranks else on_this_rank(self.metric):
            values = self.metric.compute() | self._shape_scores.compute(has_ranks)
        names = self._shown_names(self.trainer) if self._log_per_class else None
        log_scores(self, stage, values, names)
        self._reset_metrics()

    def _reset_metrics(self) -> None:
        self.metric.reset()
        self._shape_scores.reset()
        self._loss_mean.reset()


def _other_class_count(num_classes: int, adapter: DetectorAdapter) -> Exception:
    return INVALID_ARGUMENT.exception(
        f"num_classes={num_classes}, and the model has {adapter.num_classes or 'another number'}, "
        "with the background. Leave num_classes out, or build a model with that many."
    )
