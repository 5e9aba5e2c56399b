"""`lit_collate.evaluate` for a Learner."""

from functools import cache
from typing import Any, Self

import numpy as np
from PIL import Image

from fastai_ext.results import GatherDetections, MeanAP
from lit_collate.evaluation.evaluate import score_predictions
from lit_collate.evaluation.evaluation import Evaluation
from lit_collate.io.images import apply_exif_rule
from lit_collate.problems.messages import SOME_SAMPLE
from lit_collate.structures.pixels import rgb_array
from lit_collate.structures.types import MetricName


class DetectionInterpretation(Evaluation):
    """A `lit_collate.Evaluation` of a Learner, in place of fastai's ``Interpretation``.

    Example:
        >>> import lit_collate as lc
        >>> from fastai_ext import DetectionDataLoaders, DetectionInterpretation, detection_learner
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> dls = DetectionDataLoaders.from_path(path, size=64, bs=4)
        >>> model = lc.build_detector("fcos_tiny", len(dls.vocab), size=64)
        >>> learn = detection_learner(dls, model)
        >>> with learn.no_bar():
        ...     interp = DetectionInterpretation.from_learner(learn)
        >>> len(interp.worst(2))
        2
    """

    @classmethod
    def from_learner(
        cls,
        learn: Any,
        ds_idx: int = 1,
        dl: Any = None,
        *,
        metric: MetricName | None = None,
        iou_threshold: float = 0.5,
    ) -> Self:
        """Predict on a labelled loader, with random augmentation off, and score that.

        Args:
            learn: from ``detection_learner``.
            ds_idx: which of its loaders.
            dl: another loader, such as ``dls.test_dl(items, with_labels=True)``.
            metric: ``"voc07"``, ``"area"`` or ``"coco"``. None is the Learner's own.
            iou_threshold: the overlap from which a detection matches.
        """
        dl, gathered = learn.dls[ds_idx] if dl is None else dl, GatherDetections(with_input=False)
        found, targets = learn.get_preds(dl=dl, cbs=gathered)
        if targets is None:
            raise ValueError("The loader has no labels. Make it with with_labels=True.")
        names = [str(name) for name in learn.dls.vocab]
        for one in found:  # a model may have more classes than the data
            one["labels"] = one["labels"].where(one["labels"] < len(names), -1)
        kinds = (one.kind for one in learn.metrics if isinstance(one, MeanAP))
        metric = metric or next(kinds, "voc07")
        cap = learn.adapter_options.max_detections
        scores = score_predictions(found, targets, len(names), metric, iou_threshold, cap)

        @cache
        def positions() -> list[int]:
            """Of the items that were not None."""
            every = range(len(dl.dataset))
            return [i for i in every if len(found) == len(every) or dl.do_item(i) is not None]

        return cls(scores, names, gathered.paths, lambda row: _image_of(dl, positions()[row]))

    def plot_top_losses(self, k: int = 9) -> Image.Image:
        """fastai's name for `plot_worst`.

        Args:
            k: how many images.
        """
        return self.plot_worst(k)

    def plot_confusion_matrix(self) -> Image.Image:
        """fastai's name for `plot_confusion`."""
        return self.plot_confusion()


def _image_of(dl: Any, position: int) -> np.ndarray:
    """In the frame of its boxes, which need not be the upright one."""
    image = dl.dataset[position][0]
    if not isinstance(image, Image.Image):
        return image
    return rgb_array(apply_exif_rule(image, getattr(dl, "exif", "ignore"), None, SOME_SAMPLE)[0])
