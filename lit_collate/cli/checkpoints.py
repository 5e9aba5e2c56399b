"""Opening a checkpoint without running any code from it."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_collate.problems.errors import DatasetError

_SETTINGS = ("num_classes", "first_label", "max_detections")
_IN_PYTHON = "If you trust it, use DetectionModule.load_from_checkpoint in Python"


def read_checkpoint(path: Path) -> dict[str, Any]:
    import torch

    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise DatasetError(
            f"{path} is no checkpoint, or holds objects that could run code when loaded, which "
            f"weights_only=True refuses. {_IN_PYTHON}."
        ) from None
    except Exception as error:  # torch raises many types on damaged files
        raise DatasetError(f"{path} cannot be read as a checkpoint: {error!r}.") from None
    saved = checkpoint.get("hyper_parameters", {}) if isinstance(checkpoint, Mapping) else {}
    if not isinstance(saved.get("model"), Mapping):
        raise DatasetError(
            f"{path} does not say how to build its model, as a DetectionModule's does with a model "
            f"from build_detector or Hugging Face. {_IN_PYTHON}, with model=."
        )
    return checkpoint


def load_module(checkpoint: dict[str, Any], args: argparse.Namespace) -> Any:
    from lit_collate.lightning.module import DetectionModule
    from lit_collate.models.detectors import build_model

    path, saved = args.checkpoint, checkpoint["hyper_parameters"]
    settings = {name: saved[name] for name in _SETTINGS if name in saved}
    if args.max_detections:
        settings["max_detections"] = args.max_detections
    try:
        module = DetectionModule(build_model(saved["model"], download=False), **settings)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise DatasetError(
            f"{path} does not fit its model: {str(error)[:300]}. {_IN_PYTHON}."
        ) from None
    try:
        return module.to(args.device)
    except (RuntimeError, AssertionError) as error:
        raise OSError(f"--device {args.device} cannot be used: {error}") from None
