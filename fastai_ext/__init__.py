"""Object detection for fastai. Importing this changes nothing for DataBlocks that do not use it.

Exported learners pickle the classes and functions of this package by their module paths, so
those paths stay as they are. ``migrations.py`` serves the few that have moved.
"""

from lit_collate.problems import import_extra

import_extra("fastai", "fastai")

from fastai_ext.block import SafeBBoxBlock
from fastai_ext.data import DetectionDataLoaders
from fastai_ext.learner import detection_learner
from fastai_ext.loader import DetectionDL
from fastai_ext.migrations import serve_old_modules
from fastai_ext.results import DetectionInterpretation, MeanAP
from fastai_ext.transforms import SquareResize
from fastai_ext.validator import BatchValidator
from lit_collate.transforms.augment import Augment

serve_old_modules()

__all__ = [
    "Augment",
    "BatchValidator",
    "DetectionDL",
    "DetectionDataLoaders",
    "DetectionInterpretation",
    "MeanAP",
    "SafeBBoxBlock",
    "SquareResize",
    "detection_learner",
]
