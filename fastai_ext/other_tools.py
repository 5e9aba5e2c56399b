"""fastai's tools that assume one label and one tensor of predictions per image."""

import warnings
from functools import partial
from typing import Any

from fastai.callback.mixup import MixHandler

NO_TTA = (
    "tta averages tensors of predictions, and a detector's boxes differ in number from one view "
    "to the next. Use get_preds, and train with augment=Augment.strong()."
)
NO_LOSSES = (
    "A detector has no loss per image, which Interpretation and with_loss need. "
    "Use DetectionInterpretation.from_learner(learn): its worst() ranks images by their errors."
)


def prepare_callback(callback: Any) -> Any:
    name = type(callback).__name__
    if isinstance(callback, MixHandler):
        raise TypeError(
            f"{name} blends one label per image, and cannot blend boxes. Pass "
            "augment=Augment(mixup=0.2) or Augment(mosaic=1) to the DataLoaders instead."
        )
    kinds = {cls.__name__ for cls in type(callback).__mro__}  # importing these needs extras
    if "DistributedTrainer" in kinds:
        from fastai_ext.distributed import distribute

        callback._wrap_dl = partial(distribute, fastais_way=callback._wrap_dl)  # noqa: SLF001
    if "TensorBoardCallback" in kinds and (callback.trace_model or callback.log_preds):
        callback.trace_model = callback.log_preds = False
        warnings.warn(
            f"{name} cannot trace a detector or draw its boxes, so it logs only numbers, as with "
            "trace_model=False and log_preds=False. For pictures use learn.show_results().",
            stacklevel=1,
        )
    return callback
