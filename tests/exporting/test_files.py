"""The graph beside ``predict``: as it is, for each kind of record, and in each kind of file."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD, SSDHead

import lit_collate as lc
from lit_collate.exporting.families import traceable_detect
from lit_collate.exporting.graph import ExportGraph
from lit_collate.models.small_fcos import Pyramid, TinyBody
from lit_collate.structures.geometry import MODES
from lit_collate.structures.normalisation import Normalisation
from tests.release import stored

SIZES = [(80, 112), (97, 61), (1, 1), (3, 2), (40, 1500), (1200, 900)]
NORMALISATION = Normalisation((0.4, 0.5, 0.6), (0.2, 0.3, 0.25))
THIS_MACHINE = [str(Path(module.__file__).parent).encode() for module in (lc, torch)]


def picture(height, width):
    return np.array(Image.open(stored.IMAGE).convert("RGB").resize((width, height)))


def noise(height, width):
    """Unlike a flat area, it gives an untrained model no tied scores."""
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def trained(**facts):
    module = lc.DetectionModule.load_from_checkpoint(stored.unpack("mid_epoch.ckpt")).eval()
    vars(module.training_record).update(size=SIZES[0], **facts)
    return module


def count_same(found, expected):
    assert list(found) == ["boxes", "labels", "scores"]
    for name, limit in zip(found, (0.5, 0, 2e-3)):
        rows = torch.as_tensor(found[name])
        torch.testing.assert_close(rows, expected[name], atol=limit, rtol=0)  # also dtype and shape
    return len(rows)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("facts", [{}, {"normalisation": NORMALISATION}, {"channels": 1}])
def test_the_graph_finds_what_predict_finds(mode, facts):
    module = trained(mode=mode, **facts)
    record = module.training_record
    detect = traceable_detect(module.model, module.detector_adapter, record)
    graph = ExportGraph(module.model, detect, record, min_score=0.2)
    images = [picture(*size) for size in SIZES]
    assert sum(count_same(graph(torch.tensor(one)), module.predict(one, 0.2)) for one in images)


def test_an_onnx_file_takes_any_size():
    module = trained()
    path = lc.export(module, "model.onnx", min_score=0.3)
    assert [one.name for one in Path().glob("model*")] == ["model.onnx"]
    assert not any(folder in path.read_bytes() for folder in THIS_MACHINE)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    (given,), names = session.get_inputs(), [output.name for output in session.get_outputs()]
    assert (given.name, given.shape) == ("image", ["height", "width", 3])
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[1:] == stored.CLASSES
    counts = []
    for image in (picture(*size) for size in SIZES):
        found = dict(zip(names, session.run(None, {"image": image})))
        counts.append(count_same(found, module.predict(image, 0.3)))
    assert counts[0] and not all(counts)


def test_a_pt2_file_needs_only_torch():
    backbone, head = Pyramid(TinyBody(), TinyBody.channels, 16), SSDHead([16] * 3, [4] * 3, 3)
    model = SSD(
        backbone, DefaultBoxGenerator([[2]] * 3), (64, 96), 3, head=head, detections_per_img=20
    )
    module = lc.DetectionModule(model)  # which resizes and normalises once more, for itself
    facts = {"size": SIZES[0], "mode": "crop", "normalisation": NORMALISATION, "knows_images": True}
    vars(module.training_record).update(facts)
    path = lc.export(module, "model.pt2", min_score=0)
    assert not any(folder in path.read_bytes() for folder in THIS_MACHINE)
    assert not re.search(rb"torch\.ops\.(torchvision|lit_collate)", path.read_bytes())
    with patch("logging.Logger.warning") as warning:
        run = torch.export.load(path).module()
    assert not warning.called
    for image in (noise(80, 112), noise(97, 61), noise(20, 9)):
        found = {name: rows.numpy() for name, rows in run(torch.tensor(image)).items()}
        assert count_same(found, module.predict(image, 0)) == 20
    for name, weight in run.named_parameters():
        if "classification_head" in name and name.endswith("bias"):
            weight[::3] = 1000  # all is background, so no candidate reaches NMS
    shapes = [rows.shape for rows in run(torch.tensor(image)).values()]
    assert shapes == [(0, 4), (0,), (0,)]
