"""Telling Lightning the size of an ``(images, targets)`` batch."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class ListBatchSize(Callback):
    """To weigh a logged value, Lightning takes the batch size from the first tensor that it finds.
    In a list of images that is one image, and the "batch size" is its 3 channels."""

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        results = trainer._results  # noqa: SLF001  (only self.log's own argument is public)
        if results is not None and isinstance(batch, tuple | list) and isinstance(batch[0], list):
            results.batch_size = len(batch[0])

    on_validation_batch_start = on_test_batch_start = on_train_batch_start
