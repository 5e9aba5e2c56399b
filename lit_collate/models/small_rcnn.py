"""A Mask R-CNN and a Keypoint R-CNN that are small enough to train on a CPU."""

from typing import Any

import torch
from torch import nn
from torchvision.models.detection import KeypointRCNN, MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.keypoint_rcnn import KeypointRCNNPredictor
from torchvision.models.detection.mask_rcnn import MaskRCNNPredictor
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

from lit_collate.models.small_fcos import Pyramid, group_norm, resnet18_pyramid

_WIDTH, _BOX_WIDTH = 64, 256
_ANCHOR_SIZES = ((12, 20, 32), (48, 64, 90), (128, 180, 256))
_ANCHOR_RATIOS = (0.4, 1.0, 2.5)


def maskrcnn_resnet18(num_classes: int, pretrained: bool, download: bool) -> MaskRCNN:
    model = MaskRCNN(
        backbone := resnet18_pyramid(_WIDTH, pretrained, download),
        mask_roi_pool=_pooler(14),
        mask_head=_convolutions(2),
        mask_predictor=MaskRCNNPredictor(_WIDTH, _WIDTH // 2, num_classes),
        **_box_parts(backbone, num_classes),
    )
    model.backbone.to(memory_format=torch.channels_last)
    return model


def keypointrcnn_resnet18(
    num_classes: int, pretrained: bool, download: bool, num_keypoints: int
) -> KeypointRCNN:
    model = KeypointRCNN(
        backbone := resnet18_pyramid(_WIDTH, pretrained, download),
        keypoint_roi_pool=_pooler(14),
        keypoint_head=_convolutions(4),
        keypoint_predictor=KeypointRCNNPredictor(_WIDTH, num_keypoints),
        **_box_parts(backbone, num_classes),
    )
    model.backbone.to(memory_format=torch.channels_last)
    return model


def _box_parts(backbone: Pyramid, num_classes: int) -> dict[str, Any]:
    """The arguments of Faster R-CNN, with narrow heads and few proposals."""
    return {
        "rpn_anchor_generator": AnchorGenerator(_ANCHOR_SIZES, [_ANCHOR_RATIOS] * 3),
        "rpn_pre_nms_top_n_train": 200,
        "rpn_pre_nms_top_n_test": 200,
        "rpn_post_nms_top_n_train": 100,
        "rpn_post_nms_top_n_test": 100,
        "rpn_fg_iou_thresh": 0.6,
        "rpn_batch_size_per_image": 64,
        "box_roi_pool": _pooler(7),
        "box_head": TwoMLPHead(backbone.out_channels * 7 * 7, _BOX_WIDTH),
        "box_predictor": FastRCNNPredictor(_BOX_WIDTH, num_classes),
        "box_batch_size_per_image": 48,
    }


def _pooler(side: int) -> MultiScaleRoIAlign:
    """Pool objects under 128 px from the finest level."""
    return MultiScaleRoIAlign(["0", "1", "2"], side, sampling_ratio=1, canonical_scale=128)


def _convolutions(count: int) -> nn.Module:
    layers = (Conv2dNormActivation(_WIDTH, _WIDTH, norm_layer=group_norm) for _ in range(count))
    return nn.Sequential(*layers)
