"""The details behind one mAP: AP by class, curves, the confusion matrix and the worst images."""

import html
import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from lit_collate.evaluation.metrics.base import ScoredImage
from lit_collate.evaluation.metrics.voc import (
    MISS,
    Ranking,
    ignored_rows,
    match_image,
    rank_detections,
)
from lit_collate.evaluation.overlaps import Arrays, IouType, overlaps_with_truth
from lit_collate.io.image_inputs import ImageLike, open_image_input
from lit_collate.problems import INVALID_ARGUMENT, check_count, plural
from lit_collate.structures.classes import BACKGROUND
from lit_collate.viz import plots
from lit_collate.viz.drawing import (
    Caption,
    Comparison,
    captions_for,
    default_font,
    draw_comparisons,
)
from lit_collate.viz.tables import html_image, html_table, text_table

_MOST_DENSE_CLASSES = 1000
"""With more classes, the JSON is of version 2, which leaves out what is zero."""
_NO_RANKING = Ranking(np.zeros(0), np.zeros(0, bool), 0)
_RECALLS = np.linspace(0, 1, 101)
_MAX_PLOTTED = 30

NOTHING = -1
_DEFAULT_THRESHOLD = 0.5


class Curve(NamedTuple):
    """One class's precision and recall when detections are kept from each of ``scores`` up."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray


class ImageErrors(NamedTuple):
    """One image's errors at the best threshold. A detection of the wrong class is one of each."""

    position: int
    image_id: object
    path: str | None
    missed: int
    false: int


class Scores(NamedTuple):
    """A metric's results, with the images that it scored."""

    metric: str
    values: dict[str, float]
    ap_by_label: Sequence[float]
    images: Sequence[ScoredImage]
    iou_threshold: float
    first_label: int
    iou_type: IouType = "bbox"


class Evaluation:
    """The result of `evaluate`. It prints as a table by class, and shows plots in a notebook.

    Attributes:
        map: the mean of ``per_class``.
        metrics: ``map``, and with ``"coco"`` also ``map_50``, ``map_75`` and the size ranges.
        per_class: the AP of each class that has a box to find, by name.
        curves: the ``scores``, ``precision`` and ``recall`` of each of those classes, by name.
        best_threshold: the ``min_score`` that gives the best F1 over all classes.
        classes: the class names, with the background first.

    Example:
        >>> import lit_collate as lc
        >>> truth = {"boxes": [[0, 0, 10, 10], [20, 0, 30, 10]], "labels": [1, 2]}
        >>> found = {"boxes": truth["boxes"], "labels": [1, 1], "scores": [0.9, 0.9]}
        >>> lc.evaluate([found], [truth], ["cat", "dog"]).confusion.tolist()
        [[0, 0, 0], [0, 1, 0], [0, 1, 0]]
    """

    def __init__(
        self,
        scores: Scores,
        names: Sequence[str],
        paths: Sequence[str | None],
        load_image: Callable[[int], ImageLike] | None = None,
    ) -> None:
        self._scores, self._names = scores, names
        self._paths, self._load_image = paths, load_image
        labels = range(scores.first_label, len(names))
        self.classes = [BACKGROUND, *names[scores.first_label :]]
        self.metrics, self.map = scores.values, scores.values["map"]
        self._rankings = rank_detections(scores.images, labels, scores.iou_threshold)
        self._scored = [
            label for label in self._rankings if not math.isnan(scores.ap_by_label[label])
        ]
        self.per_class = {names[label]: scores.ap_by_label[label] for label in self._scored}
        self.curves = {names[label]: self._curve(label) for label in self._scored}
        self.best_threshold = best_threshold(list(self._rankings.values()))
        self._cells: Counter[tuple[int, int]] = Counter()
        self._errors = []
        for position, (found, truth, image_id) in enumerate(scores.images):
            kept = from_threshold(found, self.best_threshold)
            pairs = label_pairs(kept, truth, scores.iou_threshold)
            self._cells.update(pairs)
            missed = sum(true not in (predicted, NOTHING) for true, predicted in pairs)
            false = sum(predicted not in (true, NOTHING) for true, predicted in pairs)
            self._errors.append(ImageErrors(position, image_id, paths[position], missed, false))
        self._boxes, self._detections = Counter[int](), Counter[int]()
        for (true, predicted), count in self._cells.items():
            self._boxes[true] += count
            self._detections[predicted] += count

    @cached_property
    def confusion(self) -> np.ndarray:
        """Counts at the best threshold, as ``confusion[true, predicted]``.

        They are in the order of ``classes``. Row 0 holds false detections, and column 0 missed
        objects. The matrix is made on first use, since it grows with the square of the classes.
        """
        return self._matrix([NOTHING, *range(self._scores.first_label, len(self._names))])

    def worst(self, n: int = 9) -> list[ImageErrors]:
        """List the images with the most errors at the best threshold.

        Each has its ``position``, ``image_id`` and ``path``, and its counts of ``missed`` objects
        and ``false`` detections.

        Args:
            n: how many images.
        """
        check_count("n", n, least=0)
        return sorted(self._errors, key=lambda image: -(image.missed + image.false))[:n]

    def plot_worst(self, n: int = 9) -> Image.Image:
        """Draw the `worst` images, with their detections in colour over the true boxes in white.

        Args:
            n: how many images.
        """
        check_count("n", n)

        def comparison(image: ImageErrors) -> Comparison:
            found, truth, _ = self._scores.images[image.position]
            name = image.position if image.image_id is None else image.image_id
            title = f"{name}: {image.missed} missed, {image.false} false"
            pixels = open_image_input(self._image(image.position)).pixels
            return Comparison(pixels, truth, from_threshold(found, self.best_threshold), title)

        return draw_comparisons(map(comparison, self.worst(n)), self._names)

    def plot_curves(self) -> Image.Image:
        """Plot precision against recall, for up to 30 classes: those with the most boxes."""
        by_count = sorted(self._scored, key=lambda label: -self._rankings[label].to_find)
        labels = sorted(by_count[:_MAX_PLOTTED])
        captions = captions_for(labels, self._names)
        aps, rankings = self._scores.ap_by_label, self._rankings
        curves = [(captions[k], aps[k], _RECALLS, _best_precision(rankings[k])) for k in labels]
        return plots.plot_curves(curves)

    def plot_confusion(self) -> Image.Image:
        """Plot the confusion matrix, for up to 30 classes: those with the highest counts."""
        counts = self._boxes + self._detections
        by_count = [label for label, _ in counts.most_common() if label != NOTHING]
        captions = captions_for(by_count[:_MAX_PLOTTED], self._names)
        captions[NOTHING] = Caption("(nothing)", default_font())
        return plots.plot_confusion(self._matrix(list(captions)), list(captions.values()))

    def to_json(self) -> str:
        """Return the results as JSON. A curve is the best precision at each hundredth of recall.

        With over 1,000 classes its ``version`` is 2: ``per_class`` has only the classes that occur,
        and ``confusion_cells`` lists the row, column and count of each cell that is not zero.
        """
        labels: Collection[int] = range(self._scores.first_label, len(self._names))
        if not (is_dense := len(labels) <= _MOST_DENSE_CLASSES):
            labels = self._rankings
        cells = sorted([*map(self._row, cell), count] for cell, count in self._cells.items())
        by_class = [
            {
                "name": self._names[label],
                "label": label,
                **self._summary(label),
                "curve": _best_precision(self._rankings.get(label, _NO_RANKING)).round(6).tolist(),
            }
            for label in labels
        ]
        document = {
            "version": 1 if is_dense else 2,
            "metric": self._scores.metric,
            "iou_type": self._scores.iou_type,
            "iou_threshold": self._scores.iou_threshold,
            "images": len(self._errors),
            **self.metrics,
            "best_threshold": self.best_threshold,
            "classes": self.classes,
            "per_class": by_class,
            **({"confusion": self.confusion.tolist()} if is_dense else {"confusion_cells": cells}),
            "worst": [image._asdict() for image in self.worst(20)],
        }
        return json.dumps(document, allow_nan=False)

    def __str__(self) -> str:
        return f"{text_table(self._table())}\n{self._footer()}"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return (
            f"{html_table(self._table())}<p>{html.escape(self._footer())}</p>"
            f"{html_image(self.plot_curves(), 'Precision against recall')}"
            f"{html_image(self.plot_confusion(), 'The confusion matrix')}"
        )

    def _matrix(self, labels: Sequence[int]) -> np.ndarray:
        row_of = {label: row for row, label in enumerate(labels)}
        matrix = np.zeros((len(labels), len(labels)), np.int64)
        for (true, predicted), count in self._cells.items():
            if true in row_of and predicted in row_of:
                matrix[row_of[true], row_of[predicted]] = count
        return matrix

    def _row(self, label: int) -> int:
        return 0 if label == NOTHING else label - self._scores.first_label + 1

    def _curve(self, label: int) -> Curve:
        ranking = self._rankings[label]
        return Curve(ranking.scores, ranking.precision, ranking.recall)

    def _image(self, position: int) -> ImageLike:
        if self._load_image is not None:
            return self._load_image(position)
        if (path := self._paths[position]) is None:
            raise INVALID_ARGUMENT.exception(
                "Neither the predictions nor the targets name their files. Pass images= to "
                "evaluate, or the dataset itself as its targets."
            )
        return path

    def _summary(self, label: int | None) -> dict[str, float | None]:
        """Summarise one class, or all classes for None. A value that is undefined is None."""
        labels = list(self._rankings) if label is None else [label]
        hits = sum(self._cells[one, one] for one in labels)
        boxes = sum(self._boxes[one] for one in labels)
        detections = sum(self._detections[one] for one in labels)
        ap = self.map if label is None else self._scores.ap_by_label[label]
        return {
            "boxes": boxes,
            "ap": None if math.isnan(ap) else ap,
            "precision": hits / detections if detections else None,
            "recall": hits / boxes if boxes else None,
        }

    def _table(self) -> list[list[str]]:
        rows = [["class", "boxes", "AP", "precision", "recall"]]
        for label in (*self._rankings, None):
            boxes, *shares = self._summary(label).values()
            if boxes or any(share is not None for share in shares):
                texts = ["-" if share is None else f"{share:.3f}" for share in shares]
                rows.append(["all" if label is None else self._names[label], f"{boxes:,}", *texts])
        return rows

    def _footer(self) -> str:
        others = "".join(f", {k} {v:.3f}" for k, v in self.metrics.items() if k != "map" and v >= 0)
        iou_type = self._scores.iou_type
        kind = self._scores.metric if iou_type == "bbox" else f"{self._scores.metric}, {iou_type}"
        measure = "OKS" if iou_type == "keypoints" else "IoU"
        return (
            f"mAP {self.map:.3f} ({kind}{others}) on "
            f"{plural(len(self._errors), 'image')}. Precision and recall are at {measure} "
            f"{self._scores.iou_threshold} and the best threshold, {self.best_threshold:.3f}."
        )


def _best_precision(ranking: Ranking) -> np.ndarray:
    """Sample the interpolated precision at each hundredth of recall."""
    rows = np.searchsorted(ranking.recall, _RECALLS - 1e-9)
    return np.append(ranking.interpolated_precision, 0)[rows]


def best_threshold(rankings: Sequence[Ranking]) -> float:
    """Find the score from which to keep detections for the best F1 over all classes together."""
    rankings = [_NO_RANKING, *rankings]
    scores = np.concatenate([ranking.scores for ranking in rankings])
    hits = np.concatenate([ranking.hits for ranking in rankings])
    if not hits.any():
        return _DEFAULT_THRESHOLD
    order = np.argsort(-scores, kind="stable")
    scores, found = scores[order], hits[order].cumsum()
    f1 = 2 * found / (np.arange(1, len(found) + 1) + sum(one.to_find for one in rankings))
    ends_its_score = np.append(scores[1:] != scores[:-1], True)  # no threshold divides a tie
    return float(scores[(f1 * ends_its_score).argmax()])


def from_threshold(found: Arrays, threshold: float) -> Arrays:
    return {name: values[found["scores"] >= threshold] for name, values in found.items()}


def label_pairs(found: Arrays, truth: Arrays, iou_threshold: float) -> list[tuple[int, int]]:
    """List the (true, predicted) labels of one image, for the confusion matrix.

    Hits are those of the metric. A false detection that covers a missed object of another class is
    paired with it. Other false detections and missed objects are paired with `NOTHING`.
    """
    outcomes, hit_by = match_image(found, truth, iou_threshold)
    true, predicted = truth["labels"].astype(int).tolist(), found["labels"].astype(int).tolist()
    pairs = [(label, label) for label, row in zip(true, hit_by) if row >= 0]
    is_missed = (hit_by < 0) & ~ignored_rows(truth)
    overlaps = overlaps_with_truth(found, truth) * (found["labels"][:, None] != truth["labels"])
    for row in np.argsort(-found["scores"], kind="stable"):
        if outcomes[row] != MISS:
            continue
        candidates = overlaps[row] * is_missed
        if candidates.max(initial=0) >= iou_threshold:
            is_missed[candidates.argmax()] = False
            pairs.append((true[candidates.argmax()], predicted[row]))
        else:
            pairs.append((NOTHING, predicted[row]))
    return pairs + [(true[box], NOTHING) for box in np.flatnonzero(is_missed)]
