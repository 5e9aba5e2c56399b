"""Mean average precision, over a whole dataset and all ranks."""

from collections.abc import Sequence
from typing import get_args

from lit_collate.evaluation.metrics.coco import COCOMeanAP
from lit_collate.evaluation.metrics.voc import VOCMeanAP
from lit_collate.evaluation.overlaps import IouType
from lit_collate.problems import check_choice
from lit_collate.structures.types import MetricName


def make_metric(
    name: MetricName,
    num_classes: int,
    first_label: int = 1,
    *,
    iou_threshold: float = 0.5,
    max_detections: int | None = None,
    per_class: bool = False,
    sync: bool = True,
    iou_type: IouType = "bbox",
    sigmas: Sequence[float] | None = None,
) -> VOCMeanAP | COCOMeanAP:
    """Build the metric that the ``metric=`` option names."""
    check_choice("metric", name, get_args(MetricName))
    if name == "coco":
        return COCOMeanAP(
            num_classes,
            first_label=first_label,
            sync=sync,
            max_detections=max_detections,
            per_class=per_class,
            iou_type=iou_type,
            sigmas=sigmas,
        )
    return VOCMeanAP(
        num_classes,
        name,
        iou_threshold=iou_threshold,
        first_label=first_label,
        sync=sync,
        iou_type=iou_type,
        sigmas=sigmas,
    )
