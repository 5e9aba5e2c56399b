"""The LightningModule that trains a detector, scores it and predicts with it."""

import math
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from lit_collate.checks.box_search import BoxSearch
from lit_collate.evaluation.metrics import make_metric
from lit_collate.evaluation.predict import Predictor
from lit_collate.evaluation.preprocessing import Preprocessing
from lit_collate.io.image_inputs import ImageLike, several_images
from lit_collate.lightning.lightning_private import (
    Checkpoint,
    add_callback_once,
    restricted_classmethod,
    trainer_of,
)
from lit_collate.lightning.steps import (
    StepInputs,
    for_adapter,
    log_predictions,
    pairs_to_score,
    require_labels,
    unpack_batch,
)
from lit_collate.lightning.training_record import RecordedModule, RecordKeeper, TrainingRecord
from lit_collate.models.adapters import adapter_for_training, as_module, find_inputs
from lit_collate.models.adapters.base import AdapterOptions, DetectorAdapter, traits_of
from lit_collate.models.adapters.own import warn_of_ungrouped
from lit_collate.models.adapters.torchvision import AnyBatch
from lit_collate.models.detectors import build_model
from lit_collate.models.predictions import (
    checked_detections,
    evaluating,
    warn_of_dense_images,
    with_names,
)
from lit_collate.problems import INVALID_ARGUMENT, Code, check_count
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.classes import LABEL_BACKGROUND, names_by_label
from lit_collate.structures.geometry import SizeLike, as_size
from lit_collate.structures.normalisation import IMAGE_RANGE
from lit_collate.structures.torch_private import COMPILED_PREFIX
from lit_collate.structures.types import MapDataset, MetricName, Prediction, SampleTransform

INCOMPLETE_CHECKPOINT = Code(
    "incomplete-checkpoint",
    "warning",
    meaning="A loaded model lacks something that it needs to prepare images as in training.",
    fix="Pass the data module's `val_transforms()` to `predict` as `transform=`. In your own "
    "`on_load_checkpoint`, call `super()`.",
)

_WARM_UP_SHARE = 0.05
_TRAINED_BACKBONE_SCALE = 0.1
_OUR_OWN_HOOK = "You have overridden `transfer_batch_to_device` in `LightningModule` but"
_is_loading_checkpoint = ContextVar("is_loading_checkpoint", default=False)


class DetectionModule(RecordedModule):
    """Train a detector, score it by mAP over the whole set, and predict in original pixels.

    It logs ``train_loss``, ``val_map`` and ``test_map``, and sends a drawing of the first
    validation batch to loggers that take images. AdamW runs with a warm-up and a cosine decay.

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
        max_detections: how many detections to keep and score per image, for dense images.
        log_per_class: also log each class's AP, as ``val_ap_cat`` and ``test_ap_cat``.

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
    ) -> None:
        super().__init__()
        check_count("max_detections", max_detections)
        if isinstance(model, Mapping):
            model = build_model(model, download=not _is_loading_checkpoint.get())
        self.model, options = as_module(model, AdapterOptions(first_label, max_detections))
        first_label, max_detections = options
        self.first_label, self._max_detections = options
        adapter = adapter_for_training(self.model, options)
        if (num_classes := num_classes or adapter.num_classes) is None:
            raise INVALID_ARGUMENT.exception(
                f"The classes of a {type(model).__name__} are unknown. Pass num_classes."
            )
        if first_label == 0 and (inputs := find_inputs(self.model)) and inputs.has_background:
            LABEL_BACKGROUND.warn(
                "first_label is 0, and this model learns the label 0 as background, so it never "
                "finds that class. Add 1 to the labels, and leave first_label out."
            )
        self.lr = traits_of(adapter).lr if lr is None else lr
        self.backbone_lr_scale, self.weight_decay = backbone_lr_scale, weight_decay
        self._log_per_class = log_per_class
        self.training_record = TrainingRecord(num_classes, first_label)
        self.training_record.classes = traits_of(adapter).classes
        if classes is not None:
            self._name_labels(names_by_label(classes, first_label))
        self._box_search = BoxSearch()
        self.metric = make_metric(
            metric, num_classes, first_label, max_detections=max_detections, per_class=log_per_class
        )
        optional = {
            "model": getattr(self.model, "build_arguments", None),
            "max_detections": max_detections,
            "log_per_class": log_per_class,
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
        return self.training_record.classes

    @classes.setter
    def classes(self, names: Sequence[str] | None) -> None:
        if isinstance(names, str) or not isinstance(names, Collection | None):
            raise INVALID_ARGUMENT.exception(
                f"classes={names!r} must be a list of names. If the attribute is your own, "
                "rename it."
            )
        self._name_labels(self.training_record.by_label(names))

    def _name_labels(self, names: list[str] | None) -> None:
        if names is not None and len(names) != self.training_record.num_classes:
            raise INVALID_ARGUMENT.exception(
                f"classes= and the background make {len(names)} classes, and the model has "
                f"{self.training_record.num_classes}. num_classes counts the background too."
            )
        self.training_record.classes = names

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
        return AdapterOptions(self.first_label, self._max_detections)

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
            record = module.training_record
            record.is_lost = not record.was_loaded
            return module
        except TypeError as error:
            if "required positional argument: 'model'" in str(error):
                error.add_note("This checkpoint cannot rebuild its model. Pass one as model=.")
            raise
        finally:
            _is_loading_checkpoint.reset(token)

    def forward(self, batch: AnyBatch) -> list[Prediction]:
        """Detect objects in a batch. Boxes are in its pixels, as `DetectionBatch.show` takes them.

        Args:
            batch: a `DetectionBatch`, or torchvision's ``(images, targets)``.
        """
        adapter = self.detector_adapter
        given = for_adapter(adapter, batch, self._float_dtype, self.records_of(batch))
        return checked_detections(adapter, given, self.first_label)

    def predict(
        self,
        images: ImageLike | Iterable[ImageLike] | MapDataset,
        min_score: float = 0.5,
        size: SizeLike | None = None,
        *,
        batch_size: int = 8,
        transform: SampleTransform | None = None,
    ) -> Any:
        """Detect objects in images, which are rotated upright and prepared as in training.

        One image gives a dict, and several give a list of them. Each has ``boxes`` in the
        image's own pixels, ``labels``, ``names`` and ``scores``, best first, and its ``path``.

        Args:
            images: a path, bytes, a PIL image, an RGB array or tensor; a list of those; a
                folder, with its subfolders; or a dataset from `read_dataset`, or a Subset of one.
            min_score: the lowest score to keep.
            size: the size to which images are resized. None is that of training.
            batch_size: how many images are held at a time.
            transform: the data module's ``val_transforms()``, which no checkpoint can hold.
        """
        check_count("batch_size", batch_size)
        if min_score > 1:
            raise INVALID_ARGUMENT.exception(
                f"min_score={min_score!r} would keep nothing: scores are in 0..1."
            )
        transform = transform or self.training_record.transform
        predictor = Predictor(
            lambda batch: self(batch.to(self.device)),
            self._preprocessing(size, transform),
            self.training_record.classes,
            min_score,
            batch_size,
            transform,
        )
        with evaluating(self):
            if (several := several_images(images)) is None:
                return predictor([images])[0]  # type: ignore[list-item]
            return predictor(several)

    def _preprocessing(self, size: SizeLike | None, transform: object) -> Preprocessing:
        traits = traits_of(self.detector_adapter)
        known = self.training_record.preprocessing or Preprocessing(traits.size, traits.mode)
        if self.training_record.is_lost:
            INCOMPLETE_CHECKPOINT.warn(
                "The classes and the size of training were not loaded. Call super() in "
                "on_load_checkpoint."
            )
        if known.has_transform and transform is None:
            INCOMPLETE_CHECKPOINT.warn(
                "The model was trained with val_transforms, and predicts without them. "
                "Pass them as transform=."
            )
        return known if size is None else replace(known, size=as_size(size))

    def transfer_batch_to_device(
        self, batch: object, device: torch.device, dataloader_idx: int
    ) -> object:
        self._records_before_transfer = records_of(batch)
        is_normalised = isinstance(batch, DetectionBatch) and batch.normalisation
        if is_normalised and traits_of(self.detector_adapter).normalises:
            IMAGE_RANGE.warn(
                "The batch is normalised with mean= and std=, and the model normalises it again. "
                "Train without them; this model takes 0..1."
            )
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
        adapter = self.detector_adapter
        parts = adapter.losses(for_adapter(adapter, batch, self._float_dtype, records))
        loss = torch.stack(list(parts.values())).sum()
        self.log("train_loss", loss, prog_bar=True, batch_size=len(images))
        named = {f"train_{name}": part for name, part in parts.items() if name != "loss"}
        self.log_dict(named, batch_size=len(images))
        return loss

    def on_fit_start(self) -> None:
        self._box_search = BoxSearch()

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.training_record.load(checkpoint)
        if not any(COMPILED_PREFIX in key for key in self.state_dict()):
            weights = checkpoint["state_dict"]
            for key in [key for key in weights if COMPILED_PREFIX in key]:
                weights[key.replace(COMPILED_PREFIX, "")] = weights.pop(key)

    def validation_step(self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        found, inputs = self(batch), self._unpack(batch)
        most_boxes = max((len(target["boxes"]) for target in inputs.targets), default=0)
        warn_of_dense_images(self.detector_adapter, most_boxes)
        self.metric.update(*pairs_to_score(found, inputs))
        trainer = trainer_of(self)
        if batch_idx == 0 and trainer and trainer.is_global_zero and not trainer.sanity_checking:
            log_predictions(trainer, inputs, found, self.training_record.shown_names(trainer))

    def test_step(self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        DetectionModule.validation_step(self, batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> list[Prediction]:
        """Return one dict per image, with its ``image_id``, ``names`` and original pixels.

        :meta private:
        """
        found, records = self(batch), self._unpack(batch).records
        if (classes := self.training_record.classes) is not None:
            found = [with_names(one, classes) for one in found]
        return found if records is None else records.restore_with_ids(found)

    def on_validation_start(self) -> None:
        self.metric.reset()

    def on_test_start(self) -> None:
        self.metric.reset()

    def on_validation_epoch_end(self) -> None:
        self._log_metric("val")

    def on_test_epoch_end(self) -> None:
        self._log_metric("test")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        adapter = self.detector_adapter
        warn_of_ungrouped(self.model, adapter.parameter_groups())
        optimizer = _build_adamw(adapter, self.lr, self.backbone_lr_scale, self.weight_decay)
        scheduler = _warm_up_and_decay(optimizer, self.trainer.estimated_stepping_batches)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _log_metric(self, stage: str) -> None:
        values = self.metric.compute()
        per_class = values.pop("map_per_class", ())
        if self._log_per_class:
            names = dict(enumerate(self.training_record.shown_names(self.trainer)))
            scored = ((label, ap) for label, ap in enumerate(per_class) if not ap.isnan())
            values |= {f"ap_{names.get(label, label)}": ap for label, ap in scored}
        for name, value in values.items():
            if not value.ndim:  # every rank holds the same value; saying so quiets Lightning
                self.log(
                    f"{stage}_{name}",
                    value.to(self.device),
                    prog_bar=name == "map",
                    sync_dist=True,
                    reduce_fx="max",
                )
        self.metric.reset()


def _build_adamw(
    adapter: DetectorAdapter, lr: float, backbone_lr_scale: float | None, weight_decay: float
) -> torch.optim.AdamW:
    *stages, rest = (list(group) for group in adapter.parameter_groups())
    backbone = [parameter for stage in stages for parameter in stage]
    if any(parameter.dtype == torch.float16 for parameter in rest):
        raise INVALID_ARGUMENT.exception(
            "AdamW cannot train float16 weights: its epsilon rounds to 0, and they become NaN. "
            'Use precision="16-mixed" or "bf16-mixed".'
        )
    if backbone_lr_scale is None:
        is_frozen_in_part = not all(parameter.requires_grad for parameter in backbone)
        is_trained = is_frozen_in_part or traits_of(adapter).has_trained_backbone
        backbone_lr_scale = _TRAINED_BACKBONE_SCALE if is_trained else 1.0
    groups = []
    for parameters, group_lr in ((rest, lr), (backbone, lr * backbone_lr_scale)):
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        weights = [parameter for parameter in trained if parameter.ndim > 1]
        biases_and_norms = [parameter for parameter in trained if parameter.ndim <= 1]
        for chosen, decay in ((weights, weight_decay), (biases_and_norms, 0.0)):
            if chosen:
                groups.append({"params": chosen, "lr": group_lr, "weight_decay": decay})
    return torch.optim.AdamW(groups)


def _warm_up_and_decay(optimizer: torch.optim.Optimizer, steps: float) -> LambdaLR:
    def share(step: int) -> float:
        if not 0 < steps < math.inf:  # a stream of unknown length
            return min(1.0, (step + 1) / 100)
        decay = (1 + math.cos(math.pi * min(step / steps, 1))) / 2
        return min((step + 1) / (_WARM_UP_SHARE * steps), decay)

    return LambdaLR(optimizer, share)
