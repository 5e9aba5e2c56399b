"""Training and evaluating a torchvision detector."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from PIL import Image
from torch import Tensor, nn

from lit_collate.core.batch import DetectionBatch
from lit_collate.core.errors import BatchError
from lit_collate.metrics.choice import make_metric
from lit_collate.models.anatomy import class_count, parameter_groups
from lit_collate.models.detectors import build_detector
from lit_collate.models.steps import detect, losses

_WARM_UP = 0.05


class DetectionModule(LightningModule):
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
        metric: str = "voc07",
        first_label: int = 1,
    ) -> None:
        super().__init__()
        self.model = build_detector(**model) if isinstance(model, Mapping) else model
        if (num_classes := num_classes or class_count(self.model)) is None:
            raise ValueError(
                f"The classes of a {type(model).__name__} are unknown. Pass num_classes."
            )
        self.lr, self.backbone_lr_scale, self.weight_decay = lr, backbone_lr_scale, weight_decay
        self.first_label = first_label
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

    def forward(self, batch: Any) -> list[dict[str, Tensor]]:
        """Detections in the batch's own pixels, as `DetectionBatch.show` takes them."""
        return detect(self.model, _as_pair(batch, self.dtype)[0], self.first_label)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, targets = _as_pair(batch, self.dtype)
        if isinstance(batch, DetectionBatch) and not batch.labelled.all():
            raise BatchError(
                "A training image is unlabelled. "
                "Give it a target, with no boxes if it has no objects."
            )
        parts = losses(self.model, images, targets)
        loss = torch.stack(list(parts.values())).sum()
        self.log("train_loss", loss, prog_bar=True, batch_size=len(images))
        self.log_dict(
            {f"train_{name}": part for name, part in parts.items()}, batch_size=len(images)
        )
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        found = self(batch)
        if not isinstance(batch, DetectionBatch):
            self.metric.update(found, batch[1])
            return
        scored = batch.labelled.nonzero().flatten().tolist()
        restored = batch.restore(
            [{k: one[k] for k in ("boxes", "labels", "scores")} for one in found]
        )
        targets = batch.original_targets()
        self.metric.update([restored[i] for i in scored], [targets[i] for i in scored])
        if batch_idx == 0 and self.trainer.is_global_zero and not self.trainer.sanity_checking:
            self._log_picture(batch, found)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        DetectionModule.validation_step(self, batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> list[dict[str, Any]]:
        """One dict an image: ``boxes`` in original pixels, ``labels``, ``scores``, ``image_id``."""
        if not isinstance(batch, DetectionBatch):
            return self(batch)
        return [{**one, "image_id": key} for one, key in zip(batch.restore(self(batch)), batch.ids)]

    def on_validation_start(self) -> None:
        self.metric.reset()

    def on_test_start(self) -> None:
        self.metric.reset()

    def on_validation_epoch_end(self) -> None:
        self._log_metric("val")

    def on_test_epoch_end(self) -> None:
        self._log_metric("test")

    def configure_optimizers(self) -> Any:
        *stages, rest = parameter_groups(self.model)
        backbone = [parameter for stage in stages for parameter in stage]
        if (scale := self.backbone_lr_scale) is None:
            scale = 1.0 if all(parameter.requires_grad for parameter in backbone) else 0.1
        groups = [
            {"params": chosen, "lr": lr, "weight_decay": self.weight_decay * decays}
            for parameters, lr in ((rest, self.lr), (backbone, self.lr * scale))
            for decays in (True, False)
            if (chosen := [p for p in parameters if p.requires_grad and (p.ndim > 1) == decays])
        ]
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

    def _log_picture(self, batch: DetectionBatch, found: list[dict[str, Tensor]]) -> None:
        def picture() -> Image.Image:
            return batch.show(
                found, getattr(getattr(self.trainer, "datamodule", None), "classes", None)
            )

        key, step = (
            "test_predictions" if self.trainer.testing else "val_predictions",
            self.global_step,
        )
        for logger in self.loggers:
            experiment: Any = getattr(logger, "experiment", None)
            if hasattr(logger, "log_image"):
                logger.log_image(key, [picture()], step=step)
            elif hasattr(experiment, "add_image"):
                experiment.add_image(key, np.asarray(picture()), step, dataformats="HWC")


def _as_pair(batch: Any, dtype: Any) -> tuple[Any, Any]:
    return batch.to(dtype).to_torchvision() if isinstance(batch, DetectionBatch) else batch
