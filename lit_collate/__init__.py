"""Safe, fast object-detection batches for Lightning and fastai.

Names are imported when they are first used, so the command line starts without torch and the
collate works without Lightning.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_collate.auditing.report import Report
    from lit_collate.auditing.run import audit
    from lit_collate.checks.rules import check_batch
    from lit_collate.core.batch import DetectionBatch
    from lit_collate.core.errors import BatchError, DatasetError, DataWarning
    from lit_collate.core.problems import Problem
    from lit_collate.core.types import Prediction, Target
    from lit_collate.data.dataset import DetectionDataset
    from lit_collate.data.download import download_voc
    from lit_collate.data.read import read_dataset
    from lit_collate.data.synthetic import generate_shapes
    from lit_collate.loading.collate_fn import DetectionCollate, detection_collate
    from lit_collate.metrics.coco import COCOMeanAP
    from lit_collate.metrics.coco_results import write_coco_results
    from lit_collate.metrics.voc import VOCMeanAP
    from lit_collate.models.adapters import adapt
    from lit_collate.models.adapters.base import DetectorAdapter
    from lit_collate.models.detectors import build_detector
    from lit_collate.results.draw import draw
    from lit_collate.results.evaluate import evaluate
    from lit_collate.results.evaluation import Evaluation
    from lit_collate.trainer.datamodule import DetectionDataModule
    from lit_collate.trainer.folders import FolderDataModule, VOCDataModule
    from lit_collate.trainer.module import DetectionModule
    from lit_collate.trainer.validator import BatchValidator
    from lit_collate.transforms.augment import Augment
    from lit_collate.transforms.square_resize import SquareResize

__version__ = "0.1.0"

_MODULES = {
    "Augment": "transforms.augment",
    "BatchError": "core.errors",
    "BatchValidator": "trainer.validator",
    "COCOMeanAP": "metrics.coco",
    "DataWarning": "core.errors",
    "DatasetError": "core.errors",
    "DetectionBatch": "core.batch",
    "DetectionCollate": "loading.collate_fn",
    "DetectionDataModule": "trainer.datamodule",
    "DetectionDataset": "data.dataset",
    "DetectionModule": "trainer.module",
    "DetectorAdapter": "models.adapters.base",
    "Evaluation": "results.evaluation",
    "FolderDataModule": "trainer.folders",
    "Prediction": "core.types",
    "Problem": "core.problems",
    "Report": "auditing.report",
    "SquareResize": "transforms.square_resize",
    "Target": "core.types",
    "VOCDataModule": "trainer.folders",
    "VOCMeanAP": "metrics.voc",
    "adapt": "models.adapters",
    "audit": "auditing.run",
    "build_detector": "models.detectors",
    "check_batch": "checks.rules",
    "detection_collate": "loading.collate_fn",
    "download_voc": "data.download",
    "draw": "results.draw",
    "evaluate": "results.evaluate",
    "generate_shapes": "data.synthetic",
    "read_dataset": "data.read",
    "write_coco_results": "metrics.coco_results",
}

__all__ = [
    "Augment",
    "BatchError",
    "BatchValidator",
    "COCOMeanAP",
    "DataWarning",
    "DatasetError",
    "DetectionBatch",
    "DetectionCollate",
    "DetectionDataModule",
    "DetectionDataset",
    "DetectionModule",
    "DetectorAdapter",
    "Evaluation",
    "FolderDataModule",
    "Prediction",
    "Problem",
    "Report",
    "SquareResize",
    "Target",
    "VOCDataModule",
    "VOCMeanAP",
    "adapt",
    "audit",
    "build_detector",
    "check_batch",
    "detection_collate",
    "download_voc",
    "draw",
    "evaluate",
    "generate_shapes",
    "read_dataset",
    "write_coco_results",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
