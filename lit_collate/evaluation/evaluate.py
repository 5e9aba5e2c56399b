"""Score predictions against their targets."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from torch.utils.data import Subset

from lit_collate.evaluation.evaluation import Evaluation, Scores
from lit_collate.evaluation.metrics import make_metric
from lit_collate.evaluation.metrics.base import ScoredImage
from lit_collate.evaluation.pairing import (
    NOT_SCORABLE,
    NestedPredictions,
    check_frames,
    flatten_predictions,
    match_names,
    pair_up,
    targets_of,
)
from lit_collate.io.dataset import DetectionDataset, without_subset
from lit_collate.io.image_inputs import ImageLike
from lit_collate.models.predictions import warn_of_cap
from lit_collate.problems import INVALID_ARGUMENT, SampleRef
from lit_collate.structures.classes import LABEL_RANGE, names_by_label
from lit_collate.structures.types import BoxDict, MetricName

_USUAL_CAPS = (100, 300)


def evaluate(
    predictions: NestedPredictions,
    targets: Sequence[BoxDict] | DetectionDataset | Subset[object],
    classes: Sequence[str],
    metric: MetricName = "voc07",
    *,
    iou_threshold: float = 0.5,
    max_detections: int | None = None,
    first_label: int = 1,
    images: Sequence[ImageLike] | None = None,
) -> Evaluation:
    """Score detections, and find where they go wrong.

    Predictions are paired with their targets by ``path`` or ``image_id`` where both have one, and
    otherwise in order. If their ``names`` show that they number the classes differently, they are
    matched by name.

    Args:
        predictions: one dict per image, in original pixels: what ``predict`` or ``get_preds``
            gives. mAP needs the weak detections too, so predict with ``min_score=0``.
        targets: one dict of ``boxes`` and ``labels`` per image, with any flags; or a dataset from
            `read_dataset`, or a Subset of one.
        classes: the class names in the order of the labels, with or without the background.
        metric: ``"voc07"``, ``"area"`` or ``"coco"``.
        iou_threshold: the overlap from which a detection matches. COCO's AP has its own.
        max_detections: how many detections of one class COCO's AP counts per image. None is 100.
        first_label: the lowest label that is a class.
        images: the targets' images, for `Evaluation.plot_worst`, if nothing names their files.

    Example:
        >>> import lit_collate as lc
        >>> truth = {"boxes": [[0, 0, 10, 10], [20, 0, 30, 10]], "labels": [1, 2]}
        >>> found = {"boxes": [[0, 0, 10, 10]], "labels": [1], "scores": [0.9]}
        >>> lc.evaluate([found], [truth], ["cat", "dog"]).per_class
        {'cat': 1.0, 'dog': 0.0}
    """
    if images is not None and len(images) != len(targets):
        raise INVALID_ARGUMENT.exception(
            f"images= has {len(images)} images for {len(targets)} targets. Give one for each."
        )
    load_image: Callable[[int], ImageLike] | None = None if images is None else images.__getitem__
    names, dataset = names_by_label(classes, first_label), None
    targets = without_subset(targets)
    if isinstance(targets, DetectionDataset):
        dataset = targets
        load_image = load_image or partial(_image_of, dataset)
        targets, names = targets_of(dataset, names)
    elif isinstance(targets, Mapping) or not all(map(_is_target, targets)):
        raise NOT_SCORABLE.exception(
            "The targets must be a list of dicts with boxes and labels, one per image, or a "
            "dataset from read_dataset. For another Dataset, take each batch's original_targets()."
        )
    paired = pair_up(list(flatten_predictions(predictions)), targets)
    if dataset is not None:
        check_frames(paired, dataset)
    matched = match_names(paired, names)
    scores = score_predictions(
        matched, targets, len(names), metric, iou_threshold, max_detections, first_label
    )
    paths = [found.get("path") or truth.get("path") for found, truth in zip(paired, targets)]
    return Evaluation(scores, names, [path and os.fspath(path) for path in paths], load_image)


def _is_target(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() >= {"boxes", "labels"}


def _image_of(dataset: DetectionDataset, position: int) -> ImageLike:
    return dataset[position][0]


def score_predictions(
    predictions: Sequence[BoxDict],
    targets: Sequence[BoxDict],
    num_classes: int,
    metric: MetricName,
    iou_threshold: float = 0.5,
    max_detections: int | None = None,
    first_label: int = 1,
) -> Scores:
    """Run a metric on predictions that are in the order of their targets."""
    if not 0 < iou_threshold <= 1:
        raise INVALID_ARGUMENT.exception(
            f"iou_threshold={iou_threshold!r} must be above 0 and at most 1."
        )
    scorer = make_metric(
        metric,
        num_classes,
        first_label,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
        per_class=True,
        sync=False,
    )
    scorer.update(predictions, targets)
    images = scorer.scored_images()
    _check_images(images, first_label, num_classes)
    values = scorer.compute()
    ap_by_label = values.pop("map_per_class").tolist()
    counted = [_counted(image, metric, first_label) for image in images]
    totals = {name: float(value) for name, value in values.items()}
    return Scores(metric, totals, ap_by_label, counted, iou_threshold, first_label)


def _check_images(images: Sequence[ScoredImage], first_label: int, num_classes: int) -> None:
    if not any(len(image.target["boxes"]) for image in images):
        raise NOT_SCORABLE.exception(
            "The targets hold no box, so there is nothing to score. Use labelled data."
        )
    for position, (found, truth, image_id) in enumerate(images):
        ref = SampleRef(position, image_id)
        if (label := int(truth["labels"].min(initial=first_label))) < first_label:
            raise LABEL_RANGE.exception(
                f"{ref} has the label {label}, below first_label={first_label}. If your classes "
                "start at 0, pass first_label=0.",
                ref,
            )
        if (label := int(found["labels"].max(initial=0))) >= num_classes:
            raise LABEL_RANGE.exception(
                f"The prediction for {ref} has the label {label}, and the classes end at "
                f"{num_classes - 1}. Pass the model's own classes, or map its labels to those of "
                "the targets.",
                ref,
            )
    most_found = max(len(image.prediction["boxes"]) for image in images)
    if most_found in _USUAL_CAPS:
        warn_of_cap(most_found, max(len(image.target["boxes"]) for image in images))


def _counted(image: ScoredImage, metric: str, first_label: int) -> ScoredImage:
    """Drop what the metric does not use: background detections, and for COCO ``difficult``."""
    found, truth, image_id = image
    rows = found["labels"] >= first_label
    if metric == "coco":
        truth = {**truth, "difficult": np.zeros_like(truth["difficult"])}
    return ScoredImage({name: values[rows] for name, values in found.items()}, truth, image_id)
