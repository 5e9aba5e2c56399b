"""A Learner's detections in original pixels: gathered for ``get_preds``, and scored."""

from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Metric
from fastai.torch_core import to_cpu
from torch import tensor

from fastai_ext.convert import origins_of, size_of, to_targets
from lit_collate.core.restore import restore
from lit_collate.metrics.choice import make_metric


def original_results(learn: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The current batch's detections and targets, one dict an image; no targets if unlabelled."""
    images, found = learn.xb[0], to_cpu(learn.pred)
    if (origins := origins_of((*learn.xb, *learn.yb))) is None:  # a loader without SafeBBoxBlock
        return found, to_cpu(
            to_targets(learn.yb[0], learn.yb[1], size_of(images)) if learn.yb else []
        )
    found = [
        {**restore(one, geometry, "xyxy", geometry.canvas), "image_id": image_id}
        for one, geometry, image_id in zip(found, origins.geometries, origins.ids)
    ]
    targets = [
        {**{name: tensor(values) for name, values in truth.items()}, "image_id": image_id}
        for truth, image_id in zip(origins.truths, origins.ids)
    ]
    return found, targets if learn.yb else []


class MeanAP(Metric):
    """The ``mAP`` column of the progress table."""

    name = "mAP"

    def __init__(self, kind: str, num_classes: int) -> None:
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
        self.on_canvas: list[dict[str, Any]] = []
        self.found: list[dict[str, Any]] = []
        self.targets: list[dict[str, Any]] = []

    def after_batch(self) -> None:
        found, targets = original_results(self.learn)
        self.found += found
        self.targets += targets
        if self.with_input:
            self.images += list(to_cpu(self.learn.xb[0]))
            self.on_canvas += to_cpu(self.learn.pred)
