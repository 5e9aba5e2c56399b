"""Give predictions and targets the labels of one list of classes, by name."""

from collections.abc import Iterable, Sequence

import numpy as np

from lit_collate.evaluation.weak_detections import with_weak_detections
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.arrays import as_array
from lit_collate.structures.classes import (
    CLASSES_DIFFER,
    DROPPED,
    ClassMap,
    Rename,
    check_renamed_exist,
)
from lit_collate.structures.fields import SCORED_FIELDS
from lit_collate.structures.notes import classes_of, note_of
from lit_collate.structures.types import BoxDict

Named = tuple[BoxDict, ClassMap | None]
"""A prediction or a target, and what its labels mean if it says so."""


def named_detections(found: BoxDict) -> Named:
    """All of a prediction's detections. Its names decide, unless only its labels were edited."""
    own, whole = classes_of(found), with_weak_detections(found)
    names, labels = list(map(str, whole.get("names", ()))), _labels(whole).tolist()
    name_of = str if own is None else own.name_of
    if len(names) != len(labels) or names == list(map(name_of, labels)):
        return whole, own
    if own is None and (noted := note_of(found).get("classes")):
        before = ClassMap(tuple(noted))
        if names == [before.name_of(label) for label in note_of(found)["shown"]["labels"]]:
            return whole, None
    own = ClassMap.by_label(sorted(set(names)), first_label=0)
    labels = [DROPPED if (label := own.label_of(name)) is None else label for name in names]
    return {**whole, "labels": labels}, own


def labels_in(
    classes: ClassMap, result: BoxDict, own: ClassMap, rename: Rename | None = None
) -> np.ndarray:
    """The labels in ``classes``. They are negative for what has no class there."""
    labels = _labels(result)
    is_known = (labels >= 0) & (labels < len(own))
    translated = np.full(len(labels), DROPPED)
    translated[is_known] = own.translation(classes, rename)[labels[is_known]]
    return translated


def check_comparable(predicted: ClassMap, annotated: ClassMap) -> None:
    """Refuse classes that are spelled in two ways, and two lists with no class in common."""
    annotated.joined(predicted, ("The data", "the model"))
    if predicted.classes and not any(name in annotated for name in predicted.classes):
        raise CLASSES_DIFFER.exception(
            f"The model's classes are {predicted.nearest(annotated.names[-1])} and the data's "
            f"{annotated.nearest(predicted.names[-1])}, so nothing can match. If they are other "
            "names for the same classes, pass rename= to evaluate or to read_dataset."
        )


def match_classes(
    predictions: Sequence[BoxDict],
    targets: Sequence[BoxDict],
    given: ClassMap,
    of_dataset: ClassMap | None,
    rename: Rename | None,
) -> tuple[list[BoxDict], list[BoxDict], ClassMap]:
    """Relabel both sides. Labels that have no names of their own count in ``given``.

    The classes are the given ones, and then those that only the targets have.
    """
    found = list(map(named_detections, predictions))
    truths = [(target, classes_of(target) or of_dataset) for target in targets]
    predicted = _union(own or given for one, own in found if own or len(one["labels"]))
    annotated = _union(own or given for _, own in truths)
    check_renamed_exist(rename, _union([given, annotated, predicted]), "the model and the data")
    if rename and any(new in rename and rename[new] != new for new in rename.values()):
        raise INVALID_ARGUMENT.exception(
            f"rename={rename!r} has a name both as old and as new, and evaluate renames the "
            "predictions too. To rename only the targets, pass it to read_dataset."
        )
    rename = _names_for_numbers(annotated, given, rename) | dict(rename or {})
    classes = given.renamed(rename).joined(annotated.renamed(rename), ("classes=", "the data"))
    check_comparable(predicted.renamed(rename), annotated.renamed(rename))

    def relabelled(result: BoxDict, own: ClassMap | None) -> np.ndarray:
        labels, translated = _labels(result), labels_in(classes, result, own or given, rename)
        is_named = np.array([(own or given).is_class(label) for label in labels.tolist()], bool)
        return np.where(is_named, translated, labels)  # the metric refuses the others

    return (
        [
            {
                "boxes": as_array(one["boxes"]),
                "scores": as_array(one.get("scores")),
                "labels": labels_in(classes, one, own, rename) if own else relabelled(one, None),
            }
            for one, own in found
        ],
        [_with_labels(one, relabelled(one, own)) for one, own in truths],
        classes,
    )


def _union(maps: Iterable[ClassMap]) -> ClassMap:
    names = dict.fromkeys(name for own in dict.fromkeys(maps) for name in own.classes)
    return ClassMap(tuple(names), first_label=0)


def _names_for_numbers(
    annotated: ClassMap, given: ClassMap, rename: Rename | None
) -> dict[str, str | None]:
    """``classes=`` names the classes of a dataset that has only numbers for them."""
    if not all(name.isdecimal() and name not in given for name in annotated.classes):
        return {}
    pairs = zip(annotated.classes, given.classes)
    return {number: (rename or {}).get(name, name) for number, name in pairs}


def _with_labels(target: BoxDict, labels: np.ndarray) -> BoxDict:
    """What a metric reads of a target, without the boxes that ``rename=`` drops."""
    columns = {name: as_array(target[name]).reshape(-1) for name in SCORED_FIELDS if name in target}
    columns |= {"boxes": as_array(target["boxes"]).reshape(-1, 4), "labels": labels}
    is_kept = (labels != DROPPED) | (_labels(target) == DROPPED)
    kept = {k: rows[is_kept] if len(rows) == len(labels) else rows for k, rows in columns.items()}
    return {**target, **kept}


def _labels(result: BoxDict) -> np.ndarray:
    return as_array(result.get("labels")).reshape(-1).astype(np.int64)
