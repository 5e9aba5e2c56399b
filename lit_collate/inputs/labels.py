"""Bringing one sample's labels, names or numbers, to the classes in use."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from lit_collate.problems import SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.classes import (
    CLASSES_DIFFER,
    DROPPED,
    ClassMap,
    Rename,
    checked_rename,
    is_background,
    normalise_name,
)
from lit_collate.structures.sample import Sample

NAME_THE_LABELS = (
    "give the labels as names, or list their names in the Dataset's attribute classes, starting "
    'with "__background__"'
)
_Form = tuple[frozenset[str], type]
"""A sample's keys and the type of its id, which the samples of one dataset share."""


@dataclass
class SeenLabels:
    """What earlier samples' labels meant, where nothing can see the datasets that they came from.

    Bare numbers in the form of a named sample are that dataset's: a transform replaced its labels.
    """

    classes: set[ClassMap] = field(default_factory=set)
    named: set[_Form] = field(default_factory=set)
    bare: set[_Form] = field(default_factory=set)
    before_rename: set[ClassMap] = field(default_factory=set)

    def add(
        self, sample: Sample, own: ClassMap | None, in_use: ClassMap | None, ref: SampleRef
    ) -> None:
        """Refuse a sample whose labels cannot be trained beside the earlier ones."""
        form = frozenset((*sample.meta, *sample.fields)), type(sample.record.id)
        if own is None:
            if len(sample.labels):
                self.bare.add(form)
        elif own in self.classes:
            self.named.add(form)
        elif own.classes and (in_use is None or own.first_conflict(in_use) is not None):
            for other in self.classes if in_use is None else ():
                if (label := own.first_conflict(other)) is not None:
                    raise self._refusal(
                        f"The label {label} is {own.names[label]!r} in {ref} and "
                        f"{other.names[label]!r} in another sample. Pass classes=[...] with the "
                        "classes of both, so that they are matched by name.",
                        ref,
                    )
            self.classes.add(own)
            self.named.add(form)
        if in_use is None and self.named and self.bare - self.named:
            raise self._refusal(
                "Some samples name their classes, and the labels of others are bare numbers. Pass "
                "classes=[...] to say what those numbers mean, from 1. If a transform of yours "
                "only rebuilds the targets of one folder, that is classes=dataset.classes.",
                ref,
            )
        if in_use is not None and self.bare & self.named:
            raise self._refusal(
                "classes= gives a dataset's classes other labels, and some of its samples have "
                "lost their names in a transform. Pass the same classes= to read_dataset.",
                ref,
            )

    def check_rename(self, rename: Rename) -> None:
        """Refuse an old name that none of the samples' class lists has."""
        found = ClassMap(tuple({name for own in self.before_rename for name in own.classes}), 0)
        for name in rename if self.before_rename else ():
            if name not in found:
                raise CLASSES_DIFFER.exception(
                    f"rename= has {name!r}, and the samples' classes are "
                    f"{sorted(found.nearest(name))}. Correct it. If a later dataset has that "
                    "class, pass classes= too."
                )

    def _refusal(self, message: str, ref: SampleRef) -> Exception:
        self.classes, self.named, self.bare = set(), set(), set()  # the data may be corrected
        return CLASSES_DIFFER.exception(message, ref)


@dataclass(eq=False, kw_only=True)
class LabelOptions:
    """The options that say what labels mean."""

    classes: Sequence[str] | None = None
    """A user's list. It becomes the names of ``class_map``."""
    class_map: ClassMap | None = None
    """The classes in use. Where it is given, it takes the place of ``classes``."""
    rename: Rename | None = None
    seen: SeenLabels | None = None

    def __post_init__(self) -> None:
        if self.class_map is None and self.classes is not None:
            self.class_map = ClassMap.of(self.classes)
        self.classes = None if self.class_map is None else self.class_map.names
        self.rename = checked_rename(self.rename)


def labels_of_names(
    names: Sequence[str], of_form: Sequence[str] | None, options: LabelOptions, ref: SampleRef
) -> np.ndarray:
    """The labels of names, or `DROPPED`. With no classes in use, the sample form's own serve."""
    rename, classes = options.rename or {}, options.class_map
    if classes is None and of_form is not None:
        classes = ClassMap(tuple(of_form)).renamed(rename)
    if classes is None:
        raise UNREADABLE_SAMPLE.exception(
            f"{ref} has labels that are not numbers, e.g. {names[0]!r}. Pass classes=[...] "
            "with every name, in the order of the labels from 1.",
            ref,
        )
    new_names = [rename.get(name, name) for name in map(normalise_name, names)]
    labels = np.full(len(names), DROPPED, np.int64)
    kept = [row for row, name in enumerate(new_names) if name is not None]
    labels[kept] = classes.labels_of(filter(None, new_names), ref)
    return labels


def match_numbers(
    sample: Sample,
    options: LabelOptions,
    ref: SampleRef,
    stated: ClassMap | None = None,
    unnamed: str | None = None,
) -> None:
    """Give numeric labels their numbers among the classes in use, or `DROPPED`.

    ``stated`` are the classes of the sample's dataset. ``unnamed`` says why bare numbers are
    refused, if they are.
    """
    record, classes, rename = sample.record, options.class_map, options.rename
    own = _recorded_classes(record.classes, stated) or stated
    if stated is None and options.seen is not None:
        options.seen.add(sample, own and own.renamed(rename), classes, ref)
        if own is not None and rename:
            options.seen.before_rename.add(own)
    if own is None and unnamed and len(sample.labels):
        raise CLASSES_DIFFER.exception(f"{ref} has labels that are bare numbers. {unnamed}", ref)
    if classes is None and own is not None:
        classes = own.renamed(rename)
    if classes is None:
        if rename and len(sample.labels):
            raise CLASSES_DIFFER.exception(
                f"{ref} has labels that are bare numbers, which rename= needs names for. Pass "
                "classes=[...] too.",
                ref,
            )
        return

    def convert(labels: np.ndarray) -> np.ndarray:
        if own is None:
            return _named_by_classes(labels, classes, options, ref)
        return own.translate(labels, classes, ref, rename)

    sample.labels = convert(sample.labels)
    record.classes = classes.names if classes.first_label == 1 else None
    if (truth := record.ground_truth) is not None:  # a SquareResize in the dataset has kept it
        record.ground_truth = {**truth, "labels": convert(truth["labels"])}


def drop_renamed(sample: Sample, options: LabelOptions) -> None:
    """Remove and count the boxes whose class ``rename=`` drops."""
    if not options.rename:
        return
    sample.drop_boxes(sample.labels == DROPPED, "renamed")
    if (truth := sample.record.ground_truth) is not None:
        kept = truth["labels"] != DROPPED
        sample.record.ground_truth = {name: values[kept] for name, values in truth.items()}


@lru_cache(maxsize=64)
def _recorded_classes(names: tuple[str, ...] | None, stated: ClassMap | None) -> ClassMap | None:
    """The classes in a sample's record, unless its dataset gives them other names."""
    if not names or not is_background(names[0]):
        return None
    recorded = ClassMap.by_label(names)
    is_renamed = stated is not None and any(name not in stated for name in recorded.classes)
    return None if is_renamed else recorded


def _named_by_classes(
    labels: np.ndarray, classes: ClassMap, options: LabelOptions, ref: SampleRef
) -> np.ndarray:
    """Bare numbers are labels of ``classes``. ``rename=`` may name them, or their classes."""
    rename = options.rename or {}
    for label in labels.tolist():
        if not classes.is_class(label) and str(label) not in rename:
            raise CLASSES_DIFFER.exception(
                f"{ref} has the label {label}, which is no class: classes= names the labels from "
                f"{classes.first_label} to {len(classes) - 1}, as {classes.nearest('')}. Number "
                f"them in that order, {NAME_THE_LABELS}.",
                ref,
            )
    if not rename:
        return labels
    new_labels = labels.copy()
    for row, label in enumerate(labels.tolist()):
        name = str(label) if str(label) in rename else classes.names[label]
        if name in rename and name not in rename.values():  # classes= lists the new names
            new_labels[row] = labels_of_names([name], None, options, ref)[0]
    return new_labels
