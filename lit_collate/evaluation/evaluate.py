"""Score predictions against their targets."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from torch.utils.data import Subset

from lit_collate.evaluation.class_matching import match_classes
from lit_collate.evaluation.evaluation import Evaluation, Scores, from_threshold
from lit_collate.evaluation.metrics import make_metric
from lit_collate.evaluation.metrics.base import PREDICTION_COLUMNS, ScoredImage, as_arrays
from lit_collate.evaluation.overlaps import SHAPES, IouType
from lit_collate.evaluation.pairing import NOT_SCORABLE, check_frames, flatten_predictions, pair_up
from lit_collate.evaluation.predict import MAX_DETECTIONS
from lit_collate.evaluation.weak_detections import check_not_cut_off
from lit_collate.io.dataset import DetectionDataset, index_subset, without_subset
from lit_collate.io.image_inputs import ImageLike
from lit_collate.problems import INVALID_ARGUMENT, SampleRef
from lit_collate.structures.carrier import path_of
from lit_collate.structures.classes import LABEL_RANGE, ClassMap, Rename, checked_rename
from lit_collate.structures.types import BoxDict, MetricName, NestedPredictions


def evaluate(
    predictions: NestedPredictions,
    targets: Sequence[BoxDict] | DetectionDataset | Subset[object],
    classes: Sequence[str],
    metric: MetricName | None = None,
    *,
    iou_type: IouType = "bbox",
    sigmas: Sequence[float] | None = None,
    iou_threshold: float = 0.5,
    max_detections: int | None = None,
    first_label: int = 1,
    images: Sequence[ImageLike] | None = None,
    rename: Rename | None = None,
    min_score: float | None = None,
) -> Evaluation:
    """Score detections, and find where they go wrong.

    Predictions are paired with their targets by file, or else by ``image_id``, and in order only
    if neither is known. Classes are matched by name.

    Args:
        predictions: one dict per image, in original pixels: what ``predict`` or ``get_preds``
            gives. The weak detections that ``predict`` hides by default are scored too.
        targets: one dict of ``boxes`` and ``labels`` per image, with any flags; or a dataset from
            `read_dataset`, or a Subset of one.
        classes: the class names in the order of the labels, with or without the background.
            They name the labels that have no names of their own.
        metric: ``"voc07"``, ``"area"`` or ``"coco"``. None is ``"voc07"`` for boxes, and
            ``"coco"`` for any other ``iou_type``.
        iou_type: what is compared, in mAP and in every detail: ``"bbox"``, ``"segm"``,
            ``"keypoints"`` or ``"rotated"``, as in `COCOMeanAP`.
        sigmas: the tolerance of each keypoint, as in `COCOMeanAP`.
        iou_threshold: the overlap from which a detection matches. COCO's AP has its own.
        max_detections: how many detections of one class COCO's AP counts per image. None is
            the model's own, or else as in `COCOMeanAP`.
        first_label: the lowest label that is a class.
        images: the targets' images, for `Evaluation.plot_worst`, if nothing names their files.
        rename: new names for classes of the targets or of the predictions. None drops a class.
        min_score: score only the detections from this score up, which lowers mAP.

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
    given, dataset = ClassMap.of(classes, first_label), None
    targets = without_subset(targets)
    if isinstance(targets, DetectionDataset):
        dataset = targets
        load_image = load_image or partial(_image_of, dataset)
        targets = _targets_of(dataset)
    elif isinstance(targets, Mapping) or not all(map(_is_target, targets)):
        raise NOT_SCORABLE.exception(
            "The targets must be a list of dicts with boxes and labels, one per image, or a "
            "dataset from read_dataset. For another Dataset, take each batch's original_targets()."
        )
    paired = pair_up(list(flatten_predictions(predictions)), targets)
    if dataset is not None:
        check_frames(paired, dataset)
    if min_score is None:
        check_not_cut_off(paired)
    of_dataset = None if dataset is None else ClassMap.by_label(dataset.classes)
    found, truths, scored = match_classes(
        paired, targets, given, of_dataset, checked_rename(rename)
    )
    if min_score is not None:
        found = [_from_score(one, min_score, iou_type) for one in found]
    if max_detections is None and paired:
        max_detections = MAX_DETECTIONS.of(paired[0])
    if metric is None:
        metric = "voc07" if iou_type == "bbox" else "coco"
    scores = score_predictions(
        found,
        truths,
        len(scored),
        metric,
        iou_threshold,
        max_detections,
        first_label,
        iou_type=iou_type,
        sigmas=sigmas,
    )
    paths = [path_of(truth) or path_of(one) for one, truth in zip(paired, targets)]
    return Evaluation(scores, scored.names, paths, load_image)


def _from_score(found: BoxDict, min_score: float, iou_type: IouType) -> BoxDict:
    arrays = as_arrays(found, PREDICTION_COLUMNS)
    if shapes := SHAPES.get(iou_type):
        arrays[shapes.field] = shapes.read(found, "prediction")
    return from_threshold(arrays, min_score)


def _is_target(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() >= {"boxes", "labels"}


def _targets_of(dataset: DetectionDataset) -> list[BoxDict]:
    """Masks stay polygons or RLE, since the pixels of a whole split may not fit in memory."""
    images = index_subset(dataset)
    target_of = dataset.target if images is None else images.annotations
    return [{**target_of(i), "path": dataset.path(i)} for i in range(len(dataset))]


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
    *,
    iou_type: IouType = "bbox",
    sigmas: Sequence[float] | None = None,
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
        iou_type=iou_type,
        sigmas=sigmas,
    )
    scorer.update(predictions, targets)
    images = scorer.scored_images()
    _check_images(images, first_label, num_classes)
    if iou_type == "keypoints" and not any(one.target["keypoints"][..., 2].any() for one in images):
        raise NOT_SCORABLE.exception(
            "No keypoint of the targets has a visibility above 0, so there is nothing to score. "
            "Use data with labelled keypoints."
        )
    values = scorer.compute()
    ap_by_label = values.pop("map_per_class").tolist()
    counted = [_counted(image, metric, first_label) for image in images]
    totals = {name: float(value) for name, value in values.items()}
    return Scores(metric, totals, ap_by_label, counted, iou_threshold, first_label, iou_type)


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


def _counted(image: ScoredImage, metric: str, first_label: int) -> ScoredImage:
    """Drop what the metric does not use: background detections, and for COCO ``difficult``."""
    found, truth, image_id = image
    rows = found["labels"] >= first_label
    if metric == "coco":
        truth = {**truth, "difficult": np.zeros_like(truth["difficult"])}
    return ScoredImage({name: values[rows] for name, values in found.items()}, truth, image_id)
