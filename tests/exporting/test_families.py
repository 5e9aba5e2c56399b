"""R-CNNs, DETRs and users' own adapters give in a graph what `predict` gives."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign, roi_align

import lit_collate as lc
from lit_collate.evaluation.predict import predict
from lit_collate.exporting import files
from lit_collate.exporting.families import topk_as_in_onnx, traceable_detect
from lit_collate.exporting.graph import ExportGraph
from lit_collate.exporting.rcnn import roi_align_in_torch
from lit_collate.models.predictions import checked_detections
from lit_collate.models.training_record import TrainingRecord
from tests.support.detr import tiny_detr

SIZES = [(30, 70), (131, 90), (48, 64), (1, 1)]
each_mode = pytest.mark.parametrize("mode", ["letterbox", "stretch", "crop"])


class TwoLevels(nn.Module):
    """A backbone whose features are zeros for a black image."""

    out_channels = 4

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = (
            nn.Conv2d(3, 4, 8, 8, bias=False),
            nn.Conv2d(4, 4, 2, 2, bias=False),
        )

    def forward(self, images):
        return {"0": (fine := self.fine(images)), "1": self.coarse(fine)}


def tiny_rcnn(has_shapes=True):
    """A stock model with masks and keypoints, which resizes its images again.

    It proposes no box in a black image.
    """
    torch.manual_seed(0)

    def pooler(side):
        return MultiScaleRoIAlign(["0", "1"], side, 2, canonical_scale=32)

    model = MaskRCNN(
        TwoLevels(),
        min_size=70,
        image_mean=[0, 0, 0],
        image_std=[0.2, 0.2, 0.2],
        rpn_anchor_generator=AnchorGenerator([(16,), (48,)], [(0.5, 2)] * 2),
        rpn_post_nms_top_n_test=20,
        rpn_score_thresh=0.50001,
        box_roi_pool=pooler(3),
        box_head=TwoMLPHead(4 * 3 * 3, 8),
        box_predictor=FastRCNNPredictor(8, 3),
        box_detections_per_img=12,
        mask_roi_pool=pooler(7),
        mask_head=nn.GroupNorm(2, 4),
        mask_predictor=MaskRCNNPredictor(4, 4, 3),
    )
    heads = model.roi_heads
    if has_shapes:
        heads.keypoint_roi_pool, heads.keypoint_head = pooler(4), nn.GroupNorm(2, 4)
        heads.keypoint_predictor = KeypointRCNNPredictor(4, 2)
    else:
        heads.mask_roi_pool = heads.mask_head = heads.mask_predictor = None
    return model.eval()


class OwnShapes(nn.Module):
    """Finds one rotated box, whose mask is the red channel in the form that ``as_mask`` gives."""

    num_classes = 2

    def __init__(self, as_mask):
        super().__init__()
        self.as_mask = as_mask
        self.corners = nn.Parameter(torch.tensor([[[5.0, 1], [40, 9], [36, 26], [1, 18]]]))

    def detect(self, batch):
        found = {
            "boxes": torch.cat([self.corners.amin(1), self.corners.amax(1)], dim=1),
            "labels": torch.tensor([1]),
            "scores": torch.tensor([0.9]),
            "masks": self.as_mask(batch.images[:, 0]),
            "keypoints": self.corners[:, :2] + 1,
            "corners": self.corners * 1,
        }
        return [found]

    def losses(self, batch):
        return {"size": self.corners.sum()}

    def parameter_groups(self):
        return [[self.corners]]


def noise(size):
    return np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)


def assert_same(found, expected, names):
    assert list(found) == ["boxes", "labels", "scores", *names]
    assert len(found["boxes"])
    for name, rows in found.items():
        rows, wanted = np.asarray(rows), expected[name].numpy()
        assert (rows.shape, rows.dtype) == (wanted.shape, wanted.dtype)
        if name == "masks":
            assert (rows != wanted).sum() <= 1e-3 * wanted.sum()
        else:
            np.testing.assert_allclose(rows, wanted, atol=1e-3 if name == "scores" else 0.02)


@torch.no_grad()
def assert_graph_is_predict(model, mode, names):
    adapter, record = lc.adapt(model), TrainingRecord(size=(48, 64), mode=mode)
    graph = ExportGraph(model, traceable_detect(model, adapter, record), record, min_score=0)

    def detect(batch):
        return checked_detections(adapter, batch.to(torch.float32))

    for image in map(noise, SIZES):
        assert_same(graph(torch.tensor(image)), predict(detect, record, image, 0), names)


@each_mode
def test_masks_and_keypoints_of_an_rcnn_are_predicts(mode):
    assert_graph_is_predict(tiny_rcnn(), mode, ["masks", "keypoints"])


def change_limits(model):
    heads, rpn = model.roi_heads, model.rpn
    heads.score_thresh, heads.nms_thresh, heads.detections_per_img = 0.3, 0.1, 5
    rpn.nms_thresh, rpn.min_size = 0.3, 12


def share_a_pooler(model):
    model.roi_heads.keypoint_roi_pool = model.roi_heads.mask_roi_pool


def override_decode(model):
    class Shifted(type(model.roi_heads.box_coder)):
        def decode(self, rel_codes, boxes):
            return super().decode(rel_codes, boxes) + 3

    model.roi_heads.box_coder = Shifted((10, 10, 5, 5))


def skip_a_level(model):
    model.backbone.coarse = nn.Conv2d(4, 4, 4, 4, bias=False)
    model.roi_heads.box_roi_pool.canonical_scale = 16


@pytest.mark.parametrize("change", [change_limits, share_a_pooler, override_decode, skip_a_level])
def test_changes_to_an_rcnn_are_obeyed(change):
    change(model := tiny_rcnn())
    assert_graph_is_predict(model, "stretch", ["masks", "keypoints"])


@each_mode
@pytest.mark.parametrize(
    "as_mask",
    [lambda red: red[:, None], lambda red: red - 0.6, lambda red: (red > 0.5).byte() * 255],
    ids=["soft", "logits", "hard"],
)
def test_shapes_of_an_own_adapter_are_predicts(as_mask, mode):
    assert_graph_is_predict(OwnShapes(as_mask), mode, ["masks", "keypoints", "corners"])


def test_the_check_of_an_onnx_file_takes_the_first_of_tied_queries():
    scores = torch.zeros(1, 300).index_fill(1, torch.tensor(200), 1)
    with topk_as_in_onnx():
        for best in (scores.topk(4), torch.topk(scores, k=4, dim=1)):
            assert best.indices.tolist() == [[200, 0, 1, 2]]
            assert best.values.tolist() == [[1, 0, 0, 0]]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [1, 2])
def test_roi_align_in_torch_is_torchvisions(ratio, aligned):
    features = torch.rand(1, 2, 5, 7, generator=torch.Generator().manual_seed(0))
    boxes = [[1, 2, 20, 15], [-13, -9, 50, 41], [8, 8, 9, 9], [0, 0, 0, 0]]
    rois = torch.tensor([[0.0, *box] for box in boxes])
    expected = roi_align(features, rois, (3, 4), 0.25, ratio, aligned)
    found = roi_align_in_torch(features, rois, 0.25, 3, 4, ratio, aligned)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("suffix", "names"), [(".onnx", ["masks", "keypoints"]), (".pt2", [])])
def test_an_exported_rcnn_is_predict_and_may_find_nothing(suffix, names, tmp_path):
    """Its proposals in the padding are tied, which must not make the export refuse it."""
    module = lc.DetectionModule(tiny_rcnn(has_shapes=bool(names)))
    path = lc.export(module, tmp_path / f"rcnn{suffix}", min_score=0, size=(48, 64))
    run = files.load(path)
    for image in map(noise, [(30, 40), (135, 180)]):
        assert_same(run(image), module.predict(image, 0, (48, 64)), names)
    shapes = [rows.shape for rows in run(np.zeros((24, 32, 3), np.uint8)).values()]
    assert shapes == [(0, 4), (0,), (0,), (0, 24, 32), (0, 2, 3)][: 3 + len(names)]
    assert b"torch.ops.torchvision" not in path.read_bytes()


def test_the_pixel_mask_of_an_exported_detr_follows_the_image(tmp_path):
    module = lc.DetectionModule(tiny_detr(["red", "green"], init_std=0.2, decoder_layers=1))
    run = files.load(lc.export(module, tmp_path / "detr.pt2", min_score=0, size=96))
    for image in map(noise, SIZES):
        assert_same(run(image), module.predict(image, 0, 96), [])


def test_a_file_cuts_its_canvas_as_predict_does(tmp_path):
    class SeesPadding(OwnShapes):
        def detect(self, batch):
            return [super().detect(batch)[0] | {"scores": batch.images.mean()[None]}]

    module = lc.DetectionModule(SeesPadding(lambda red: red[:, None]))
    run = files.load(lc.export(module, tmp_path / "rect.pt2", min_score=0, size=96, rect=True))
    for size in [*SIZES, (64, 96), (65, 96), (96, 64)]:
        image = noise(size) // 2 + 120
        expected = module.predict(image, 0, 96, rect=True)
        assert_same(run(image), expected, ["masks", "keypoints", "corners"])
    assert expected["scores"] > module.predict(image, 0, 96)["scores"] + 0.05
