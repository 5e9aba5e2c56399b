"""Sending a batch with its detections to the loggers that take images."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from PIL import Image
from torch import Tensor

from lit_collate.structures.types import BoxDict
from lit_collate.viz.drawing import draw_grid


def log_predictions(
    trainer: Trainer,
    images: Sequence[Tensor],
    targets: Sequence[BoxDict],
    found: Sequence[BoxDict],
    classes: Sequence[str] | None,
) -> None:
    if not len(images) or len({image.shape for image in images}) > 1:
        return

    @cache
    def picture() -> Image.Image:
        return draw_grid(torch.stack(list(images)), targets, found, classes)

    key = "test_predictions" if trainer.testing else "val_predictions"
    for logger in trainer.loggers:
        experiment: Any = getattr(logger, "experiment", None)
        if hasattr(logger, "log_image"):
            logger.log_image(key, [picture()], step=trainer.global_step)
        elif hasattr(experiment, "add_image"):
            experiment.add_image(key, np.asarray(picture()), trainer.global_step, dataformats="HWC")
