"""Give predictions and targets the labels of one list of classes, by name."""

from collections.abc import Iterable, Sequence
from itertools import compress, starmap

import numpy as np

from lit_collate.evaluation.weak_detections import with_weak_detections
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.arrays import as_array
from lit_collate.structures.carrier import COLUMNS
from lit_collate.structures.classes import (
    CLASSES_DIFFER,
    DROPPED,
    ClassMap,
    Rename,
    check_renamed_exist,
)
from lit_collate.structures.fields import SCORED_FLAGS, SHAPE_FIELDS
from lit_collate.structures.results import labels_of, noted_classes, own_names
from lit_collate.structures.types import BoxDict


def named_detections(found: BoxDict, given: ClassMap | None) -> tuple[BoxDict, ClassMap | None]:
    """All of a prediction's detections, and what their labels mean if the prediction says so.

    If it does not, they are to count in ``given``.
    """
    whole = with_weak_detections(found)
    if whole is not found or (names := own_names(found)) is None:
        if (own := noted_classes(found)) is None and given is not None:
            _check_left_over_names(found, given)
        return whole, own
    own = ClassMap.by_label(sorted(set(names)), first_label=0)
    labels = [DROPPED if (label := own.label_of(name)) is None else label for name in names]
    return {**found, "labels": labels}, own


def _check_left_over_names(found: BoxDict, given: ClassMap) -> None:
    """Refuse filtered detections whose unfiltered ``names`` show that they count differently."""
    names, labels = list(map(str, found.get("names", ()))), labels_of(found).tolist()
    if len(names) <= len(labels) or not all(name in given for name in names):
        return
    for label in labels:
        if given.name_of(label) not in names:
            raise CLASSES_DIFFER.exception(
                f"A filtered prediction has the label {label}, which would count as "
                f'{given.name_of(label)!r}, and its "names" are {sorted(set(names))}. '
                'Filter the "names" too.'
            )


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
    found = [named_detections(one, given) for one in predictions]
    truths = [(target, noted_classes(target) or of_dataset) for target in targets]
    predicted = _union(own or given for one, own in found if own or len(one["labels"]))
    annotated = _union(own or given for _, own in truths)
    check_renamed_exist(rename, _union([given, annotated, predicted]), "the model and the data")
    if rename and any(new and rename.get(new, new) != new for new in rename.values()):
        raise INVALID_ARGUMENT.exception(
            f"rename={rename!r} has a name both as old and as new, and evaluate renames the "
            "predictions too. To rename only the targets, pass it to read_dataset."
        )
    rename = _names_for_numbers(annotated, given, rename) | dict(rename or {})
    classes = given.renamed(rename).joined(annotated.renamed(rename), ("classes=", "the data"))
    check_comparable(predicted.renamed(rename), annotated.renamed(rename))

    def relabelled(result: BoxDict, own: ClassMap) -> np.ndarray:
        labels = labels_of(result)
        is_named = np.array([own.is_class(label) for label in labels.tolist()], bool)
        return np.where(is_named, own.relabel(labels, classes, rename), labels)

    def detections(one: BoxDict, own: ClassMap | None) -> BoxDict:
        if own is None:  # the metric refuses a label that has no class
            labels = relabelled(one, given)
        else:
            labels = own.relabel(labels_of(one), classes, rename)
        columns = {name: as_array(one.get(name)) for name in COLUMNS} | {"labels": labels}
        return columns | {name: one[name] for name in SHAPE_FIELDS if name in one}

    return (
        list(starmap(detections, found)),
        [_with_labels(one, relabelled(one, own or given)) for one, own in truths],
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
    columns = {name: as_array(target[name]).reshape(-1) for name in SCORED_FLAGS if name in target}
    columns |= {"boxes": as_array(target["boxes"]).reshape(-1, 4), "labels": labels}
    is_kept = (labels != DROPPED) | (labels_of(target) == DROPPED)
    kept = {k: rows[is_kept] if len(rows) == len(labels) else rows for k, rows in columns.items()}
    shapes = {
        name: list(compress(target[name], is_kept))
        for name in SHAPE_FIELDS
        if not is_kept.all() and len(target.get(name, ())) == len(labels)
    }
    return {**target, **kept, **shapes}
