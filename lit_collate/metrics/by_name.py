"""The ``metric=`` option that both hosts take."""

from typing import get_args

from lit_collate.core.arguments import check_choice
from lit_collate.core.types import MetricName
from lit_collate.metrics.coco import COCOMeanAP
from lit_collate.metrics.voc import VOCMeanAP


def make_metric(name: MetricName, num_classes: int, first_label: int = 1) -> VOCMeanAP | COCOMeanAP:
    check_choice("metric", name, get_args(MetricName))
    if name == "coco":
        return COCOMeanAP(num_classes, first_label=first_label)
    return VOCMeanAP(num_classes, name, first_label=first_label)
