"""The ``val_loss`` of `DetectionModule`."""

from typing import cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lit_collate.lightning.lightning_private import log_unless_logged
from lit_collate.lightning.steps import StepInputs, for_adapter, shards_model
from lit_collate.loading.ranks import gather_from_ranks
from lit_collate.models.adapters.base import AnyBatch, DetectorAdapter
from lit_collate.models.losses import sum_losses, validation_losses
from lit_collate.problems import BatchError
from lit_collate.structures.record import BatchRecords


class ValidationLoss:
    """The mean of the batches' losses, each weighted by its images, over all loaders and ranks.

    Validation needs only detections, so a model that gives no loss for the data is not refused.
    Nothing is logged then, since the mean of only some batches would mislead.
    """

    def __init__(self) -> None:
        self._reported_failure: str | None = None
        self.reset()

    def reset(self) -> None:
        self._total: Tensor | float = 0.0
        self._count = 0
        self._failure: str | None = None

    def update(
        self, trainer: Trainer, adapter: DetectorAdapter, batch: AnyBatch, inputs: StepInputs
    ) -> None:
        """Add a batch, without its unlabelled images and those that another rank scores."""
        images, targets, records = inputs
        scored = list(range(len(images)))
        if records is not None and len(records) == len(images):
            scored = [i for i in scored if records[i].labelled and not records[i].is_repeat]
            if 0 < len(scored) < len(images):
                batch = [images[i] for i in scored], [targets[i] for i in scored]
                records = BatchRecords(records[i] for i in scored)
        must_keep_step = shards_model(trainer) and len(images) > 0
        if not must_keep_step and (self._failure or not scored):
            return
        module = trainer.lightning_module
        given = for_adapter(adapter, batch, cast(torch.dtype, module.dtype), records)
        try:
            loss = sum_losses(validation_losses(module, adapter, given))
        except Exception as error:  # the loss may be a user's code, which can fail in any way
            if scored:
                self._failure = f"{type(error).__name__}: {error}"
            if must_keep_step and isinstance(error, BatchError):  # raised before the model ran
                adapter.detect(given)
        else:
            if scored:
                self._total += loss * len(scored)
                self._count += len(scored)

    def log(self, trainer: Trainer) -> None:
        """Log the mean. All ranks must call this, also one that has had no batch."""
        own = float(self._total), self._count, self._failure
        totals, counts, failures = zip(*gather_from_ranks(own) if trainer.world_size > 1 else [own])
        if failure := next(filter(None, failures), None):
            if failure != self._reported_failure:
                rank_zero_info(f"val_loss is not logged, since the model gave no loss. {failure}")
            self._reported_failure = failure
        elif sum(counts):
            mean = torch.tensor(sum(totals) / sum(counts), dtype=torch.float32)
            log_unless_logged(trainer, "val_loss", mean.to(trainer.lightning_module.device))
