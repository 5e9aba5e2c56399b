"""Exported learners that hold a notebook's code, and with it our names at their old paths."""

import importlib
import pickle
import sys

import pytest
import torch
from fastai.vision.all import load_learner
from PIL import Image

import fastai_ext
import lit_collate as lc
from tests.release import stored

OLD_PATHS = """
    auditing.report.Report auditing.run.audit checks.problems.Problem checks.rules.check_batch
    core.batch.DetectionBatch core.collate.DetectionCollate core.collate.detection_collate
    core.errors.BatchError core.errors.DataWarning core.errors.DatasetError core.problems.Problem
    core.resize.SquareResize core.types.Prediction core.types.Target data.dataset.DetectionDataset
    data.download.download_voc data.read.read_dataset data.shapes.generate_shapes
    data.synthetic.generate_shapes loading.collate_fn.DetectionCollate
    loading.collate_fn.detection_collate metrics.coco.COCOMeanAP metrics.coco.write_coco_results
    metrics.coco_results.write_coco_results metrics.voc.VOCMeanAP models.adapters.adapt
    models.adapters.base.DetectorAdapter models.detectors.build_detector results.draw.draw
    results.evaluate.evaluate results.evaluation.Evaluation trainer.datamodule.DetectionDataModule
    trainer.folders.FolderDataModule trainer.folders.VOCDataModule trainer.module.DetectionModule
    trainer.validator.BatchValidator transforms.augment.Augment
    transforms.square_resize.SquareResize
"""
"""Where 668c82e and 480aec8 defined each public name."""


def test_pickle_finds_every_public_name_at_its_old_path():
    for path in OLD_PATHS.split():
        module, _, name = path.rpartition(".")
        assert pickle.loads(f"clit_collate.{module}\n{name}\n.".encode()) is getattr(lc, name)


def test_other_modules_are_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("lit_collate.core.pixels")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds bytecode of Python 3.11")
@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_learner_from_a_notebook_loads_and_predicts():
    load_learner(stored.unpack("notebook.pkl", "480aec8")).export("again.pkl")
    for file in ("notebook.pkl", "again.pkl"):
        learn = load_learner(file)
        found = learn.predict(Image.new("RGB", (128, 64)))
        assert found["boxes"].tolist() == [[0, 0, 128, 64]] and found["labels"].tolist() == [2]
        assert learn.tools.stored_names()[2:] == (
            lc.read_dataset,
            fastai_ext.DetectionInterpretation,
        )

        augment, resize, dataset = learn.tools.stored_objects()
        assert augment == lc.Augment(flip=1)
        assert resize(torch.zeros(3, 40, 40)).shape == (3, 20, 20)
        for use in (len, lambda dataset: dataset.target(0)):
            with pytest.raises(ValueError, match="outdated-object.*read_dataset"):
                use(dataset)
