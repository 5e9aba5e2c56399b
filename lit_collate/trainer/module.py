"""Training and evaluating a torchvision detector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from PIL import Image
from torch import Tensor, nn

from lit_collate.checks.box_search import BoxSearch
from lit_collate.core.batch import Collated, DetectionBatch
from lit_collate.core.drawing import draw_grid
from lit_collate.core.errors import SampleRef
from lit_collate.core.origin import Origins
from lit_collate.core.problems import batch_error, make_problem, warn_of
from lit_collate.core.types import BoxDict, MetricName, Prediction
from lit_collate.metrics.by_name import make_metric
from lit_collate.models.adapters import adapt
from lit_collate.models.adapters.base import DetectorAdapter
from lit_collate.models.detectors import build_detector
from lit_collate.models.predictions import drop_background
from lit_collate.trainer.mixed_imports import NeedsLightning
from lit_collate.trainer.step_inputs import AnyBatch, StepInputs, as_pair, collated_of, unpack_batch

_WARM_UP = 0.05


class DetectionModule(NeedsLightning, LightningModule):
    """Losses, mAP over the whole set, and predictions in original pixels.

    It logs ``train_loss``, ``val_map`` and ``test_map``, and sends a picture of the first
    validation batch to loggers that take images. AdamW runs with a warm-up and a cosine decay.

    Args:
        model: any torchvision detector, or the arguments of `build_detector` as a dict. One from
            `build_detector` is rebuilt by ``load_from_checkpoint``; give any other to it.
        num_classes: with the background. Read off the model if None.
        lr: the peak learning rate.
        backbone_lr_scale: the backbone's share of it. None is 0.1 if a part of the backbone is
            frozen, as in pretrained ones, and otherwise 1.
        weight_decay: for all but biases and norm layers.
        metric: ``"voc07"``, ``"area"`` or ``"coco"``.
        first_label: the lowest label that is a class; detections below it are filtered out.
    """

    def __init__(
        self,
        model: nn.Module | dict[str, Any],
        num_classes: int | None = None,
        *,
        lr: float = 2e-3,
        backbone_lr_scale: float | None = None,
        weight_decay: float = 0.05,
        metric: MetricName = "voc07",
        first_label: int = 1,
    ) -> None:
        super().__init__()
        self.model = build_detector(**model) if isinstance(model, Mapping) else model
        if (num_classes := num_classes or self._adapter.num_classes) is None:
            raise ValueError(
                f"The classes of a {type(model).__name__} are unknown. Pass num_classes."
            )
        self.lr, self.backbone_lr_scale, self.weight_decay = lr, backbone_lr_scale, weight_decay
        self.first_label = first_label
        self._before_transfer: Collated | None = None
        self._box_search = BoxSearch()
        self.metric = make_metric(metric, num_classes, first_label)
        settings = {
            "num_classes": int(num_classes),
            "lr": float(lr),
            "backbone_lr_scale": backbone_lr_scale,
            "weight_decay": float(weight_decay),
            "metric": metric,
            "first_label": first_label,
        }
        if arguments := getattr(self.model, "build_arguments", None):
            settings["model"] = arguments
        self.save_hyperparameters(settings)

    @property
    def _adapter(self) -> DetectorAdapter:
        return adapt(self.model)

    def forward(self, batch: AnyBatch) -> list[Prediction]:
        """Detections in the batch's own pixels, as `DetectionBatch.show` takes them."""
        images, _ = as_pair(batch, self.dtype)
        return drop_background(self._adapter.detect(images), self.first_label)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        # Lightning and DDP build every list anew when they move a batch, which loses its record.
        self._before_transfer = collated_of(batch)
        if isinstance(batch, DetectionBatch) and batch.normalisation and self._adapter.normalises:
            warn_of(make_problem("image-range", "mean and std"))
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _unpack(self, batch: AnyBatch) -> StepInputs:
        before_transfer, self._before_transfer = self._before_transfer, None
        return unpack_batch(batch, self.dtype, before_transfer)

    def training_step(self, batch: AnyBatch, batch_idx: int) -> Tensor:
        images, targets, collated = self._unpack(batch)
        if collated is not None:
            self._check_labelled(collated.origins)
        if not len(images):  # every sample was None; the other ranks still wait for gradients
            return torch.stack([p.sum() * 0 for p in self.parameters() if p.requires_grad]).sum()
        parts = self._adapter.losses(images, targets)
        loss = torch.stack(list(parts.values())).sum()
        self.log("train_loss", loss, prog_bar=True, batch_size=len(images))
        self.log_dict(
            {f"train_{name}": part for name, part in parts.items()}, batch_size=len(images)
        )
        return loss

    def _check_labelled(self, origins: Origins) -> None:
        if self._trainer is not None:
            trainer = self.trainer
            self._box_search.check(origins, trainer.train_dataloader, trainer.is_last_batch)
        for position, origin in enumerate(origins):
            if not origin.labelled:
                ref, keys = SampleRef(position, origin.id), origin.keys_without_boxes
                if keys:
                    raise batch_error("boxes-not-read", "training", ref, keys=keys)
                raise batch_error("no-boxes", "unlabelled", ref)

    def on_fit_start(self) -> None:
        self._box_search = BoxSearch()

    def validation_step(self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        found = self(batch)
        images, targets, collated = self._unpack(batch)
        if collated is None or not collated.matches(targets):  # edited targets are the truth
            self.metric.update(found, targets)
            return
        origins = collated.origins
        # Masks are slow to restore, and the metric does not read them.
        restored = origins.restore(
            [{name: one[name] for name in ("boxes", "labels", "scores")} for one in found]
        )
        truths = origins.original_targets()
        scored = [position for position, origin in enumerate(origins) if origin.labelled]
        self.metric.update([restored[i] for i in scored], [truths[i] for i in scored])
        if batch_idx == 0 and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            self._log_picture(images, targets, found)

    def test_step(self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        DetectionModule.validation_step(self, batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: AnyBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> list[Prediction]:
        """One dict per image, with its ``image_id`` and with ``boxes`` in original pixels."""
        found, collated = self(batch), self._unpack(batch).collated
        return found if collated is None else collated.origins.restore_with_ids(found)

    def on_validation_start(self) -> None:
        self.metric.reset()

    def on_test_start(self) -> None:
        self.metric.reset()

    def on_validation_epoch_end(self) -> None:
        self._log_metric("val")

    def on_test_epoch_end(self) -> None:
        self._log_metric("test")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        *stages, rest = self._adapter.parameter_groups()
        backbone = [parameter for stage in stages for parameter in stage]
        if (scale := self.backbone_lr_scale) is None:
            scale = 1.0 if all(parameter.requires_grad for parameter in backbone) else 0.1
        groups = []
        for parameters, lr in ((rest, self.lr), (backbone, self.lr * scale)):
            trained = [parameter for parameter in parameters if parameter.requires_grad]
            weights = [parameter for parameter in trained if parameter.ndim > 1]
            biases_and_norms = [parameter for parameter in trained if parameter.ndim <= 1]
            for chosen, decay in ((weights, self.weight_decay), (biases_and_norms, 0.0)):
                if chosen:
                    groups.append({"params": chosen, "lr": lr, "weight_decay": decay})
        optimizer = torch.optim.AdamW(groups)
        steps = self.trainer.estimated_stepping_batches

        def share(step: int) -> float:
            if not 0 < steps < math.inf:  # a stream of unknown length
                return min(1.0, (step + 1) / 100)
            decay = (1 + math.cos(math.pi * min(step / steps, 1))) / 2
            return min((step + 1) / (_WARM_UP * steps), decay)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _log_metric(self, stage: str) -> None:
        for name, value in self.metric.compute().items():
            if not value.ndim:  # every rank holds the same value; saying so quiets Lightning
                self.log(
                    f"{stage}_{name}",
                    value.to(self.device),
                    prog_bar=name == "map",
                    sync_dist=True,
                    reduce_fx="max",
                )
        self.metric.reset()

    def _log_picture(
        self, images: Sequence[Tensor], targets: Sequence[BoxDict], found: Sequence[BoxDict]
    ) -> None:
        if not len(images) or len({image.shape for image in images}) > 1:
            return

        def picture() -> Image.Image:
            classes = getattr(getattr(self.trainer, "datamodule", None), "classes", None)
            return draw_grid(torch.stack(list(images)), targets, found, classes)

        key = "test_predictions" if self.trainer.testing else "val_predictions"
        for logger in self.loggers:
            experiment: Any = getattr(logger, "experiment", None)
            if hasattr(logger, "log_image"):
                logger.log_image(key, [picture()], step=self.global_step)
            elif hasattr(experiment, "add_image"):
                pixels = np.asarray(picture())
                experiment.add_image(key, pixels, self.global_step, dataformats="HWC")
