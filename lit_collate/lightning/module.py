"""Training a detector, scoring it, and asking it what is in a photograph."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from lit_collate.checks.box_search import BoxSearch
from lit_collate.checks.rules import NO_BOXES
from lit_collate.evaluation.metrics import make_metric
from lit_collate.evaluation.predict import Predictor
from lit_collate.evaluation.preprocessing import Preprocessing
from lit_collate.inputs.annotations import BOXES_NOT_READ
from lit_collate.io.image_inputs import ImageLike, several_images
from lit_collate.lightning.mixed_imports import NeedsLightning
from lit_collate.lightning.optimizer import build_adamw, warm_up_and_decay
from lit_collate.lightning.own_callbacks import add_callback_once
from lit_collate.lightning.picture_logging import log_predictions
from lit_collate.lightning.record_keeper import RecordKeeper, add_record
from lit_collate.lightning.step_inputs import StepInputs, for_adapter, unpack_batch
from lit_collate.lightning.training_record import TrainingRecord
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
from lit_collate.problems.arguments import check_count
from lit_collate.problems.errors import DataWarning
from lit_collate.problems.messages import SampleRef
from lit_collate.structures.batch import DetectionBatch, records_of
from lit_collate.structures.classes import LABEL_BACKGROUND, names_by_label
from lit_collate.structures.geometry import SizeLike, as_size
from lit_collate.structures.normalisation import IMAGE_RANGE
from lit_collate.structures.record import REPEAT_KEY, BatchRecords, SampleRecord
from lit_collate.structures.types import MetricName, Prediction, SampleTransform

_COMPILED = "_orig_mod."
_OUR_OWN_HOOK = "You have overridden `transfer_batch_to_device` in `LightningModule` but"
_is_loading_checkpoint = ContextVar("is_loading_checkpoint", default=False)


class DetectionModule(NeedsLightning, LightningModule):
    """Losses, mAP over the whole set, and predictions in original pixels.

    It logs ``train_loss``, ``val_map`` and ``test_map``, and sends a picture of the first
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

    _given_classes: Any = None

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
            raise ValueError(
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
        self._training_record = TrainingRecord(num_classes, first_label)
        given = None if classes is None else names_by_label(classes, first_label)
        self._training_record.classes = given or traits_of(adapter).classes
        self._training_record.given_classes = self._given_classes
        if given is not None and len(given) != num_classes:
            raise ValueError(
                f"classes= and the background make {len(given)} classes, and the model has "
                f"{num_classes}. num_classes counts the background too."
            )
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
    def classes(self) -> Any:
        """The name of each label, background first. Checkpoints keep them."""
        return self._training_record.classes if self._given_classes is None else self._given_classes

    @classes.setter
    def classes(self, names: Any) -> None:
        self._given_classes = names
        if "_training_record" in vars(self):  # a subclass may set them ahead of this constructor
            self._training_record.given_classes = names

    @property
    def trainer(self) -> Trainer:
        """As Lightning's. Each Trainer gets the callback that notes what `predict` needs.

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
        """What drives ``model``: for steps of your own."""
        return adapter_for_training(self.model, self._adapter_options)

    @property
    def _adapter_options(self) -> AdapterOptions:
        return AdapterOptions(self.first_label, self._max_detections)

    @_restricted_classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's. Nothing is downloaded, since the checkpoint holds all the weights.

        Args:
            args: the checkpoint's path, and Lightning's other arguments.
            kwargs: Lightning's, and arguments of this class that replace the saved ones, such as
                ``model=``.
        """
        token = _is_loading_checkpoint.set(True)
        try:
            module = super().load_from_checkpoint(*args, **kwargs)
            record = module._training_record  # noqa: SLF001  (it is of this class)
            record.is_lost = not record.was_loaded
            return module
        except TypeError as error:
            if "required positional argument: 'model'" in str(error):
                error.add_note("This checkpoint cannot rebuild its model. Pass one as model=.")
            raise
        finally:
            _is_loading_checkpoint.reset(token)

    def forward(self, batch: AnyBatch) -> list[Prediction]:
        """Detections in the batch's own pixels, as `DetectionBatch.show` takes them.

        Args:
            batch: a `DetectionBatch`, or torchvision's ``(images, targets)``.
        """
        adapter = self.detector_adapter
        given = for_adapter(adapter, batch, self.dtype, self._training_record.before_transfer)
        return checked_detections(adapter, given, self.first_label)

    def predict(
        self,
        images: ImageLike | Iterable[ImageLike],
        min_score: float = 0.5,
        size: SizeLike | None = None,
        *,
        batch_size: int = 8,
        transform: SampleTransform | None = None,
    ) -> Any:
        """What is in a photograph, which is turned upright and prepared as in training.

        One image gives a dict, and several give a list of them. Each has ``boxes`` in the
        photograph's own pixels, ``labels``, ``names`` and ``scores``, best first, and its ``path``.

        Args:
            images: a path, bytes, a PIL image, an RGB array or tensor; a list of those; a
                folder, with its subfolders; or a dataset from `read_dataset`, or a Subset of one.
            min_score: the lowest score to keep.
            size: the size at which the model looks. None is that of training.
            batch_size: how many images are held at a time.
            transform: the data module's ``val_transforms()``, which no checkpoint can hold.
        """
        check_count("batch_size", batch_size)
        if min_score > 1:
            raise ValueError(f"min_score={min_score!r} would keep nothing: scores are in 0..1.")
        transform = transform or self._training_record.transform
        predictor = Predictor(
            lambda batch: self(batch.to(self.device)),
            self._preprocessing(size, transform),
            self._training_record.names,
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
        known = self._training_record.preprocessing or Preprocessing(traits.size, traits.mode)
        if self._training_record.is_lost:
            message = "The classes and the size of training were not loaded. Call super() in"
            warnings.warn(f"{message} on_load_checkpoint.", DataWarning, stacklevel=3)
        if known.has_transform and transform is None:
            warnings.warn(
                "The model was trained with val_transforms, and predicts without them. "
                "Pass them as transform=.",
                DataWarning,
                stacklevel=3,
            )
        return known if size is None else replace(known, size=as_size(size))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        # Lightning and DDP build every list anew when they move a batch, which loses its record.
        self._training_record.before_transfer = records_of(batch)
        is_normalised = isinstance(batch, DetectionBatch) and batch.normalisation
        if is_normalised and traits_of(self.detector_adapter).normalises:
            IMAGE_RANGE.warn(
                "The batch is normalised with mean= and std=, and the model normalises it again. "
                "Train without them; this model takes 0..1."
            )
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _unpack(self, batch: AnyBatch) -> StepInputs:
        before_transfer, self._training_record.before_transfer = (
            self._training_record.before_transfer,
            None,
        )
        return unpack_batch(batch, self.dtype, before_transfer)

    def training_step(self, batch: AnyBatch, batch_idx: int) -> Tensor:
        images, _, records = self._unpack(batch)
        if not len(images):  # every sample was None; the other ranks still wait for gradients
            return torch.stack([p.sum() * 0 for p in self.parameters() if p.requires_grad]).sum()
        if records is not None:
            self._check_labelled(records)
        adapter = self.detector_adapter
        parts = adapter.losses(for_adapter(adapter, batch, self.dtype, records))
        loss = torch.stack(list(parts.values())).sum()
        self.log("train_loss", loss, prog_bar=True, batch_size=len(images))
        named = {f"train_{name}": part for name, part in parts.items() if name != "loss"}
        self.log_dict(named, batch_size=len(images))
        return loss

    def _check_labelled(self, records: BatchRecords) -> None:
        if self._trainer is not None:
            trainer = self.trainer
            self._box_search.check(records, trainer.train_dataloader, trainer.is_last_batch)
        for position, record in enumerate(records):
            if not record.labelled:
                ref, keys = SampleRef(position, record.id), record.keys_without_boxes
                if keys:
                    raise BOXES_NOT_READ.exception(
                        "No boxes were found in the training samples, so the detector would learn "
                        f"nothing. {ref} has the keys {keys}. Say where the boxes and the labels "
                        'are with keys={"boxes": ..., "labels": ...}. Give an image with no '
                        'objects "boxes": [].',
                        ref,
                    )
                raise NO_BOXES.exception(
                    f"{ref} is a training image, and is unlabelled. Give it a target, with no "
                    "boxes if it has no objects.",
                    ref,
                )

    def on_fit_start(self) -> None:
        self._box_search = BoxSearch()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning calls no callback when it saves weights only.
        add_record(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._training_record.load(checkpoint)
        if not any(_COMPILED in key for key in self.state_dict()):
            weights = checkpoint["state_dict"]
            for key in [key for key in weights if _COMPILED in key]:
                weights[key.replace(_COMPILED, "")] = weights.pop(key)

    def validation_step(self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        found = self(batch)
        images, targets, records = self._unpack(batch)
        most_boxes = max((len(target["boxes"]) for target in targets), default=0)
        warn_of_dense_images(self.detector_adapter, most_boxes)
        if records is None or not all(
            map(SampleRecord.describes, records, targets)
        ):  # edited targets are the truth
            repeats = [record.is_repeat for record in records] if records else ()
            flagged = [{**one, REPEAT_KEY: flag} for one, flag in zip(targets, repeats)]
            self.metric.update(found, flagged if len(repeats) == len(targets) else targets)
            return
        # Masks are slow to restore, and the metric does not read them.
        restored = records.restore(
            [{name: one[name] for name in ("boxes", "labels", "scores")} for one in found]
        )
        truths = records.original_targets()
        scored = [position for position, record in enumerate(records) if record.labelled]
        self.metric.update([restored[i] for i in scored], [truths[i] for i in scored])
        if batch_idx == 0 and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            log_predictions(
                self.trainer,
                images,
                targets,
                found,
                self._training_record.shown_names(self.trainer),
            )

    def test_step(self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        DetectionModule.validation_step(self, batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> list[Prediction]:
        """One dict per image, with its ``image_id``, any ``names``, and original pixels.

        :meta private:
        """
        found, records = self(batch), self._unpack(batch).records
        if (classes := self._training_record.names) is not None:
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
        optimizer = build_adamw(adapter, self.lr, self.backbone_lr_scale, self.weight_decay)
        scheduler = warm_up_and_decay(optimizer, self.trainer.estimated_stepping_batches)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _log_metric(self, stage: str) -> None:
        values = self.metric.compute()
        per_class = values.pop("map_per_class", ())
        if self._log_per_class:
            names = dict(enumerate(self._training_record.shown_names(self.trainer)))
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
