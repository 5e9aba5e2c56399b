"""A Learner's detections in original pixels: gathered for ``get_preds``, and scored."""

from collections.abc import Mapping
from typing import Any

from fastai.callback.core import Callback
from fastai.learner import Metric
from fastai.torch_core import to_cpu

from fastai_ext.convert import is_distributed, size_of, to_targets
from lit_collate.evaluation.metrics import make_metric
from lit_collate.evaluation.metrics.base import DetectionMetric
from lit_collate.loading.ranks import gather_from_ranks
from lit_collate.structures.carrier import find_records
from lit_collate.structures.types import MetricName, Prediction, Target


def original_results(learn: Any) -> tuple[list[Prediction], list[Target]]:
    """The current batch's detections and targets, one dict per image; no targets if unlabelled."""
    found = to_cpu(learn.pred)
    records = find_records(*learn.xb, *learn.yb)
    if records:
        if records[0].is_repeat:  # it only keeps this rank in step
            return [], []
        return records.restore_with_ids(found), records.original_targets() if learn.yb else []
    if not learn.yb:  # from here on, the loader has no SafeBBoxBlock
        return found, []
    return found, to_cpu(to_targets(learn.yb[0], learn.yb[1], size_of(learn.xb[0])))


class MeanAP(Metric):
    """mAP over the validation set, for ``metrics=``. In training it is left blank.

    The Learner's ``pred`` must be one dict of detections per image, as in ``detection_learner``.

    Args:
        kind: ``"voc07"``, ``"area"`` or ``"coco"``.
        num_classes: with the background. None is the length of the vocab.
        max_detections: how many detections of one class COCO's mAP counts per image.
        name: that of its column.

    Example:
        >>> from fastai_ext import MeanAP
        >>> metrics = [MeanAP(), MeanAP("coco", name="coco_mAP")]  # for detection_learner
        >>> [metric.name for metric in metrics]
        ['mAP', 'coco_mAP']
    """

    name = "mAP"

    def __init__(
        self,
        kind: MetricName = "voc07",
        num_classes: int | None = None,
        *,
        max_detections: int | None = None,
        name: str = "mAP",
    ) -> None:
        make_metric(kind, num_classes or 1, max_detections=max_detections)  # checks the arguments
        self.kind, self.num_classes = kind, num_classes
        self.max_detections, self.name = max_detections, name
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_metric": None}

    def reset(self) -> None:
        self._metric: DetectionMetric | None = None

    def accumulate(self, learn: Any) -> None:
        if learn.training:
            return
        if not isinstance(learn.pred, list) or not all(isinstance(p, Mapping) for p in learn.pred):
            raise TypeError(
                "MeanAP needs one dict of boxes, labels and scores per image, and the model gives "
                f"a {type(learn.pred).__name__}. Use detection_learner, with a DetectorAdapter."
            )
        if self._metric is None:
            num_classes = self.num_classes or len(learn.dls.vocab)
            options = getattr(learn, "adapter_options", None)
            cap = self.max_detections or getattr(options, "max_detections", None)
            self._metric = make_metric(
                self.kind, num_classes, max_detections=cap, sync=is_distributed(learn.dl)
            )
        self._metric.update(*original_results(learn))

    @property
    def value(self) -> float | None:
        return None if self._metric is None else float(self._metric.compute()["map"])


class GatherDetections(Callback):
    def __init__(self, with_input: bool) -> None:
        self.with_input = with_input
        self.images: list[Any] = []
        self.on_canvas: list[Prediction] = []
        self.found: list[Prediction] = []
        self.targets: list[Target] = []
        self.paths: list[str | None] = []

    def after_batch(self) -> None:
        found, targets = original_results(self.learn)
        self.found += found
        self.targets += targets
        records = find_records(*self.learn.xb, *self.learn.yb)
        self.paths += [one.path for one in records][: len(found)] or [None] * len(found)
        if self.with_input and found:
            self.images += list(to_cpu(self.learn.xb[0]))
            self.on_canvas += to_cpu(self.learn.pred)

    def after_validate(self) -> None:
        """Shards are consecutive, so rank after rank they are in order."""
        if is_distributed(self.learn.dl):
            for name in ("images", "on_canvas", "found", "targets", "paths"):
                shards = gather_from_ranks(getattr(self, name))
                setattr(self, name, [one for shard in shards for one in shard])
