"""A Learner's detections in original pixels: gathered for ``get_preds``, and scored."""

from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Metric
from fastai.torch_core import to_cpu

from fastai_ext.convert import origins_of, size_of, to_targets
from lit_collate.core.types import MetricName, Prediction, Target
from lit_collate.metrics.by_name import make_metric


def original_results(learn: Any) -> tuple[list[Prediction], list[Target]]:
    """The current batch's detections and targets, one dict per image; no targets if unlabelled."""
    found = to_cpu(learn.pred)
    origins = origins_of((*learn.xb, *learn.yb))
    if origins is not None:
        return origins.restore_with_ids(found), origins.original_targets() if learn.yb else []
    if not learn.yb:  # from here on, the loader has no SafeBBoxBlock
        return found, []
    return found, to_cpu(to_targets(learn.yb[0], learn.yb[1], size_of(learn.xb[0])))


class MeanAP(Metric):
    """The ``mAP`` column of the progress table."""

    name = "mAP"

    def __init__(self, kind: MetricName, num_classes: int) -> None:
        self.kind, self.num_classes = kind, num_classes
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return MeanAP, (self.kind, self.num_classes)

    def reset(self) -> None:
        self._metric = make_metric(self.kind, self.num_classes)

    def accumulate(self, learn: Any) -> None:
        if not learn.training:
            self._metric.update(*original_results(learn))

    @property
    def value(self) -> float:
        return float(self._metric.compute()["map"])


class GatherDetections(Callback):
    def __init__(self, with_input: bool) -> None:
        self.with_input = with_input
        self.images: list[Any] = []
        self.on_canvas: list[Prediction] = []
        self.found: list[Prediction] = []
        self.targets: list[Target] = []

    def after_batch(self) -> None:
        found, targets = original_results(self.learn)
        self.found += found
        self.targets += targets
        if self.with_input:
            self.images += list(to_cpu(self.learn.xb[0]))
            self.on_canvas += to_cpu(self.learn.pred)
