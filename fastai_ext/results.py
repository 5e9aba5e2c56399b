"""Gather, score and show a Learner's detections."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Self, cast

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.data.core import TfmdDL
from fastai.learner import Learner, Metric
from matplotlib import pyplot
from PIL import Image
from torch import Tensor

from fastai_ext.batches import (
    Batch,
    from_fastai,
    is_distributed,
    loader_of,
    plain,
    size_of,
    to_targets,
)
from fastai_ext.predicting import UNSUPPORTED_TOOL
from fastai_ext.vocab import classes_of
from lit_collate.evaluation.evaluate import score_predictions
from lit_collate.evaluation.evaluation import Evaluation
from lit_collate.evaluation.metrics import make_metric
from lit_collate.evaluation.metrics.base import DetectionMetric
from lit_collate.evaluation.overlaps import SHAPES, IouType
from lit_collate.io.images import apply_exif_rule
from lit_collate.loading.ranks import gather_from_ranks
from lit_collate.models.predictions import with_names
from lit_collate.problems import INVALID_ARGUMENT, SOME_SAMPLE, BatchError
from lit_collate.structures.carrier import COLUMNS, find_records
from lit_collate.structures.devices import to_cpu
from lit_collate.structures.fields import box_field
from lit_collate.structures.masks import mask_rows
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.results import note_classes, original_predictions, original_targets
from lit_collate.structures.rgb import rgb_array
from lit_collate.structures.targets import Prediction, Target
from lit_collate.structures.types import MIN_SCORE, BoxDict, MetricName
from lit_collate.viz.drawing import draw_grid


def original_results(
    learn: Learner, to_score: Collection[str] | None = None
) -> tuple[list[Prediction], list[Target]]:
    """The current batch's detections and any targets, one dict per image, in original pixels.

    A metric names the shapes that it is ``to_score``. It gets no others, and masks stay compact.
    """
    found, compact = learn.pred, to_score is not None
    if to_score is not None:
        found = [{k: one[k] for k in (*COLUMNS, *to_score) if k in one} for one in found]
    found = to_cpu(found)
    records = find_records(*learn.xb, *learn.yb)
    if records:
        if records[0].is_repeat:  # it only keeps this rank in step
            return [], []
        if name := next(filter(None, (one.irreversible_step for one in records)), None):
            raise UNSUPPORTED_TOOL.exception(
                f"The transform {name} does more than to resize, crop and pad the validation "
                "images, so detections cannot be mapped back to the annotations. If it is an "
                "augmentation, set split_idx = 0 in its class. If it also changes the colours, "
                "make two transforms of it."
            )
        targets = original_targets(records, compact) if learn.yb else []
        return original_predictions(records, found, compact), targets
    if not learn.yb:  # without SafeBBoxBlock there are no records, so the batch's pixels serve
        return found, []
    return found, to_targets(*to_cpu((learn.yb[0], learn.yb[1])), size_of(learn.xb[0]))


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

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_metric": None}

    def reset(self) -> None:
        self._metric: DetectionMetric | None = None

    def accumulate(self, learn: Learner) -> None:
        if learn.training:
            return
        if not isinstance(learn.pred, list) or not all(isinstance(p, Mapping) for p in learn.pred):
            raise INVALID_ARGUMENT.exception(
                "MeanAP needs one dict of boxes, labels and scores per image, and the model gives "
                f"a {type(learn.pred).__name__}. Use detection_learner, with a DetectorAdapter.",
                kind=TypeError,
            )
        if self._metric is None:
            num_classes = max(
                self.num_classes or 0, len(classes_of(loader_of(learn)) or learn.dls.vocab)
            )
            options = getattr(learn, "adapter_options", None)
            cap = self.max_detections or getattr(options, "max_detections", None)
            self._metric = make_metric(
                self.kind, num_classes, max_detections=cap, sync=is_distributed(learn.dl)
            )
        self._metric.update(*original_results(learn, to_score=()))

    @property
    def value(self) -> float | None:
        return None if self._metric is None else float(self._metric.compute()["map"])


class GatherDetections(Callback):
    """Collect the detections of one pass. ``with_input`` also keeps what is needed to show them."""

    def __init__(self, with_input: bool, to_score: Collection[str] | None = None) -> None:
        self.with_input, self.to_score = with_input, to_score
        self.images: list[Tensor] = []
        self.on_canvas: list[Prediction] = []
        self.found: list[Prediction] = []
        self.targets: list[Target] = []
        self.paths: list[str | None] = []

    def after_batch(self) -> None:
        found, targets = original_results(self.learn, self.to_score)
        self.found += found
        self.targets += targets
        records = find_records(*self.learn.xb, *self.learn.yb)
        self.paths += [one.path for one in records][: len(found)] or [None] * len(found)
        if self.with_input and found:
            self.images += list(self.learn.xb[0].cpu())
            shown = to_cpu(self.learn.pred)
            self.on_canvas += map(_on_canvas, shown, records) if records.has_tiles else shown

    def describe(self, classes: Sequence[str]) -> None:
        """Say what the labels mean, so that `lit_collate.evaluate` matches them by name."""
        self.found = [with_names(found, classes) for found in self.found]
        for result in (*self.found, *self.targets):
            note_classes(result, classes or None)

    def after_validate(self) -> None:
        """Join the results of all ranks. Their shards are consecutive, so the order is kept."""
        if is_distributed(self.learn.dl):
            for name in ("images", "on_canvas", "found", "targets", "paths"):
                shards = gather_from_ranks(getattr(self, name))
                setattr(self, name, [one for shard in shards for one in shard])


def _on_canvas(found: Prediction, record: SampleRecord) -> Prediction:
    """The masks of a tiled image are at its own size. Shrink them to its whole view."""
    if record.tiles is None or record.geometry is None or "masks" not in found:
        return found
    warp = record.geometry.warp()
    rows = mask_rows(mask.warp(warp) for mask in cast(np.ndarray, found["masks"]))
    return {**found, "masks": torch.from_numpy(box_field("masks").decode(rows, warp.canvas))}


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
        learn: Learner,
        ds_idx: int = 1,
        dl: TfmdDL | None = None,
        *,
        metric: MetricName | None = None,
        iou_threshold: float = 0.5,
        iou_type: IouType = "bbox",
        sigmas: Sequence[float] | None = None,
    ) -> Self:
        """Predict on a labelled loader, with random augmentation off, and score that.

        Args:
            learn: from ``detection_learner``.
            ds_idx: which of its loaders.
            dl: another loader, such as ``dls.test_dl(items, with_labels=True)``.
            metric: ``"voc07"``, ``"area"`` or ``"coco"``. None is the Learner's own for boxes,
                and ``"coco"`` for any other ``iou_type``.
            iou_threshold: the overlap from which a detection matches.
            iou_type: what is compared: ``"bbox"``, ``"segm"``, ``"keypoints"`` or ``"rotated"``.
            sigmas: the tolerance of each keypoint, as in `lit_collate.COCOMeanAP`. None is the
                Learner's own.
        """
        dl = learn.dls[ds_idx] if dl is None else dl
        to_score = [SHAPES[iou_type].field] if iou_type in SHAPES else []
        gathered = learn.gather_results(dl, GatherDetections(False, to_score))
        found, targets = gathered.found, gathered.targets
        if not targets:
            raise INVALID_ARGUMENT.exception(
                "The loader has no labels. Make it with with_labels=True."
            )
        names = [str(name) for name in getattr(dl, "vocab", learn.dls.vocab)]
        for one in found:  # a model may have more classes than the data
            one["labels"] = one["labels"].where(one["labels"] < len(names), -1)
        kinds = (one.kind for one in learn.metrics if isinstance(one, MeanAP))
        metric = metric or (next(kinds, "voc07") if iou_type == "bbox" else "coco")
        if sigmas is None and iou_type == "keypoints":
            sigmas = learn.sigmas
        cap = learn.adapter_options.max_detections
        scores = score_predictions(
            found, targets, len(names), metric, iou_threshold, cap, iou_type=iou_type, sigmas=sigmas
        )

        @cache
        def positions() -> list[int]:
            """The positions of the items that are not None."""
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


def _image_of(dl: TfmdDL, position: int) -> np.ndarray:
    """An item's image, rotated by EXIF only if the loader does that too."""
    image = dl.dataset[position][0]
    if not isinstance(image, Image.Image):
        return image
    return rgb_array(apply_exif_rule(image, getattr(dl, "exif", "ignore"), None, SOME_SAMPLE))


def show_results(
    loader: TfmdDL,
    batch: Batch,
    predictions: Sequence[BoxDict] | Sequence[Tensor],
    max_n: int,
    min_score: float = MIN_SCORE,
    figsize: tuple[float, float] | None = None,
    **_: object,
) -> None:
    """Draw a batch's predictions in colour, over its true boxes in white."""
    if not isinstance(predictions[0], Mapping):
        tensors = [part for part in predictions if isinstance(part, Tensor)]
        if not len(tensors) == len(predictions) == 2:
            raise INVALID_ARGUMENT.exception(
                "To be shown, predictions must decode to (boxes, labels), like a batch's.",
                kind=BatchError,
            )
        predictions = to_targets(tensors[0], tensors[1], size_of(batch[0]))
    _show_grid(loader, batch, cast(Sequence[BoxDict], predictions), max_n, min_score, figsize)


def show_batch(
    loader: TfmdDL,
    batch: Batch,
    max_n: int,
    figsize: tuple[float, float] | None = None,
    **_: object,
) -> None:
    """Draw a batch's boxes with their masks, keypoints and corners."""
    _show_grid(loader, batch, None, max_n, MIN_SCORE, figsize)


def _show_grid(
    loader: TfmdDL,
    batch: Batch,
    found: Sequence[BoxDict] | None,
    max_n: int,
    min_score: float,
    figsize: tuple[float, float] | None,
) -> None:
    images = plain(loader.after_batch.decode(batch)[0][:max_n]).cpu()
    if not images.is_floating_point():
        images = images.to(torch.uint8)
    truths: Sequence[BoxDict] = [{"boxes": torch.zeros(0, 4)}] * len(images)
    if len(batch) > 2:
        truths = from_fastai(batch[:1], batch[1:], loader).to("cpu").to_torchvision()[1]
    grid = draw_grid(images, truths, to_cpu(found), list(getattr(loader, "vocab", ())), min_score)
    axes = pyplot.figure(figsize=figsize or (grid.width / 100, grid.height / 100)).add_axes(
        (0, 0, 1, 1)
    )
    axes.imshow(grid)
    axes.set_axis_off()
