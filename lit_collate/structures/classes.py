"""Class names, and turning names or another dataset's labels into our labels."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from lit_collate.problems import INVALID_ARGUMENT, Code, SampleRef

CLASSES_DIFFER = Code(
    "classes-differ",
    "error or warning",
    meaning="A label has two meanings or no name, or the model lacks it.",
    fix="Pass the same `classes=` wherever the data is read and the model is built.",
)
LABEL_RANGE = Code(
    "label-range",
    "error or warning",
    meaning="A label is negative, or at or above the class count.",
    fix="Build the model with `num_classes` one above the highest label.",
)
LABEL_BACKGROUND = Code(
    "label-background",
    "error or warning",
    meaning="A box has a label below the first class, or that of the background.",
    fix="Count your classes from 1. Label 0 is the background.",
)

BACKGROUND = "__background__"
UNUSED = "unused id "
"""How the name of a label starts that lies in a gap between COCO's category ids."""
Classes = tuple[str, ...]
"""The name of each label, with the background at 0."""

_BACKGROUND_WORDS = ("", "background", "bg", "na", "noobject")
_MAX_LISTED = 25


def normalise_name(name: str) -> str:
    """A name without stray spaces, with accents composed as most keyboards type them."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def is_background(name: str) -> bool:
    """``__background__``, fastai's ``#na#``, ``BG``, ``-`` and the like."""
    return "".join(filter(str.isalnum, name)).lower() in _BACKGROUND_WORDS


def with_background(classes: Iterable[object]) -> Classes:
    """A ``classes=`` argument, whether or not it starts with the background."""
    names = [normalise_name(str(name)) for name in classes]
    if isinstance(classes, str) or not names or len(set(names)) != len(names):
        raise INVALID_ARGUMENT.exception(f"classes={classes!r} must be a list of different names.")
    return (BACKGROUND, *names[1:]) if is_background(names[0]) else (BACKGROUND, *names)


def names_by_label(classes: Iterable[object], first_label: int = 1) -> list[str]:
    """One name for each label from 0, whether or not ``classes`` starts with the background."""
    names = [str(name) for name in classes]
    if isinstance(classes, str) or not names:
        raise INVALID_ARGUMENT.exception(f"classes={classes!r} must be a list of names.")
    if first_label and is_background(names[0]):
        names = names[1:]
    return [BACKGROUND] * first_label + names


def labels_of_names(names: Sequence[str], classes: Classes, sample: SampleRef) -> np.ndarray:
    label_of = _label_of(classes)
    try:
        return np.array([label_of[normalise_name(name)] for name in names], np.int64)
    except KeyError as error:
        name = error.args[0]
        known = nearest_names(name, classes[1:])
        raise CLASSES_DIFFER.exception(
            f"{sample} has the class {name!r}, which is not among {known}. Add it to classes=. If "
            "those are a model's, rename the one that means the same.",
            sample,
        ) from None


def nearest_names(name: str, classes: Sequence[str]) -> list[str]:
    """For a message: all of a short list, and the most similar few of a long one."""
    if len(classes) <= _MAX_LISTED:
        return list(classes)
    return [*difflib.get_close_matches(name[:200], classes, cutoff=0), "..."]


def relabel(labels: np.ndarray, own: Classes, classes: Classes, sample: SampleRef) -> np.ndarray:
    """Labels that count in their dataset's ``own`` classes, matched by name to ``classes``."""
    nameless = labels[(labels < 0) | (labels >= len(own))]
    if len(nameless):
        raise CLASSES_DIFFER.exception(
            f"{sample} has the label {nameless[0]}, and its dataset's classes end at label "
            f"{len(own) - 1}. Give the dataset a name for each of its labels, background first.",
            sample,
        )
    names = [own[label] if label else BACKGROUND for label in labels.tolist()]
    return labels_of_names(names, classes, sample)


def first_difference(one: Sequence[str], other: Sequence[str]) -> int | None:
    """The lowest label that both lists name, and name differently."""
    for label, (ours, theirs) in enumerate(zip(one, other)):
        if ours != theirs and not (label == 0 and is_background(ours) and is_background(theirs)):
            return label
    return None


def union_of_classes(lists: Sequence[Sequence[str]]) -> Classes:
    """The first list, and then the names that only later ones have."""
    later = dict.fromkeys(name for names in lists[1:] for name in names[1:])
    known = set(lists[0])
    return (*lists[0], *(name for name in later if name not in known))


@lru_cache(maxsize=64)
def _label_of(classes: Classes) -> dict[str, int]:
    return {normalise_name(name): label for label, name in enumerate(classes)} | {BACKGROUND: 0}
