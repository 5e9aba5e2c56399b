"""For ``from fastai_ext.all import *``, beside ``from fastai.vision.all import *``."""

from fastai_ext import (
    Augment,
    BatchValidator,
    DetectionDataLoaders,
    DetectionDL,
    DetectionInterpretation,
    MeanAP,
    SafeBBoxBlock,
    SquareResize,
    detection_learner,
)
from lit_collate import build_detector, read_dataset

__all__ = [
    "Augment",
    "BatchValidator",
    "DetectionDL",
    "DetectionDataLoaders",
    "DetectionInterpretation",
    "MeanAP",
    "SafeBBoxBlock",
    "SquareResize",
    "build_detector",
    "detection_learner",
    "read_dataset",
]
