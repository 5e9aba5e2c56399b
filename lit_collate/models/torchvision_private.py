"""The names of torchvision that we use and that it does not promise to keep. A test checks each."""

from torchvision.models.detection._utils import BoxCoder as BoxCoder
from torchvision.models.detection.rpn import RegionProposalNetwork

PRIVATE_SETTINGS = ("_pre_nms_top_n", "_post_nms_top_n", "_wh_pairs")
"""Attributes that decide the detections: the RPN's limits, and the shapes of SSD's anchors."""


def proposal_limits(rpn: RegionProposalNetwork) -> list[dict[str, int]]:
    """Return the RPN's own limits before and after NMS, each for "training" and "testing"."""
    return [rpn._pre_nms_top_n, rpn._post_nms_top_n]
