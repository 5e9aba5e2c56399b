"""Safe, fast object-detection batches for Lightning and fastai.

Names are imported when they are first used, so the command line starts without torch and the
collate works without Lightning.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_collate.checks.audit import audit
    from lit_collate.checks.report import Report
    from lit_collate.checks.rules import check_batch
    from lit_collate.conversion.write import write_dataset
    from lit_collate.evaluation.coco_results import write_coco_results
    from lit_collate.evaluation.evaluate import evaluate
    from lit_collate.evaluation.evaluation import Evaluation
    from lit_collate.evaluation.metrics.coco import COCOMeanAP
    from lit_collate.evaluation.metrics.voc import VOCMeanAP
    from lit_collate.exporting.export import export
    from lit_collate.io.dataset import DetectionDataset
    from lit_collate.io.download import download_voc
    from lit_collate.io.read import read_dataset
    from lit_collate.io.synthetic import generate_shapes
    from lit_collate.lightning.datamodule import DetectionDataModule
    from lit_collate.lightning.folders import FolderDataModule
    from lit_collate.lightning.module import DetectionModule
    from lit_collate.lightning.validator import BatchValidator
    from lit_collate.lightning.voc import VOCDataModule
    from lit_collate.loading.collate import DetectionCollate, detection_collate
    from lit_collate.models.adapters import adapt
    from lit_collate.models.adapters.base import DetectorAdapter
    from lit_collate.models.detectors import build_detector
    from lit_collate.problems.codes import Problem
    from lit_collate.problems.errors import BatchError, DatasetError, DataWarning
    from lit_collate.structures.batch import DetectionBatch
    from lit_collate.structures.targets import Prediction, Target
    from lit_collate.transforms.augment import Augment
    from lit_collate.transforms.square_resize import SquareResize
    from lit_collate.viz.drawing import draw

__version__ = "0.2.0"

_MODULES = {
    "Augment": "transforms.augment",
    "BatchError": "problems.errors",
    "BatchValidator": "lightning.validator",
    "COCOMeanAP": "evaluation.metrics.coco",
    "DataWarning": "problems.errors",
    "DatasetError": "problems.errors",
    "DetectionBatch": "structures.batch",
    "DetectionCollate": "loading.collate",
    "DetectionDataModule": "lightning.datamodule",
    "DetectionDataset": "io.dataset",
    "DetectionModule": "lightning.module",
    "DetectorAdapter": "models.adapters.base",
    "Evaluation": "evaluation.evaluation",
    "FolderDataModule": "lightning.folders",
    "Prediction": "structures.targets",
    "Problem": "problems.codes",
    "Report": "checks.report",
    "SquareResize": "transforms.square_resize",
    "Target": "structures.targets",
    "VOCDataModule": "lightning.voc",
    "VOCMeanAP": "evaluation.metrics.voc",
    "adapt": "models.adapters",
    "audit": "checks.audit",
    "build_detector": "models.detectors",
    "check_batch": "checks.rules",
    "detection_collate": "loading.collate",
    "download_voc": "io.download",
    "draw": "viz.drawing",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "generate_shapes": "io.synthetic",
    "read_dataset": "io.read",
    "write_coco_results": "evaluation.coco_results",
    "write_dataset": "conversion.write",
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
    "export",
    "generate_shapes",
    "read_dataset",
    "write_coco_results",
    "write_dataset",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
