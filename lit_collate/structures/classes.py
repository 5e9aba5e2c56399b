"""Which label means which class."""

import difflib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from lit_collate.problems import INVALID_ARGUMENT, Code, DatasetError, SampleRef

CLASSES_DIFFER = Code(
    "classes-differ",
    "error",
    meaning="A label has two meanings or no name, or the model lacks it.",
    fix="Pass the same `classes=` wherever the data is read and the model is built.",
)
LABEL_RANGE = Code(
    "label-range",
    "error",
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
BACKGROUND_NAMES = (BACKGROUND, "_background_", "background", "bg", "#na#", "n/a")
"""At the start of a list of classes, in any case, these stand for label 0."""
UNUSED = "unused id "
"""How the name starts of a label that no class has, as in the gaps of COCO's category ids."""
DROPPED, UNKNOWN = -1, -2
"""In a translation: a class that ``rename=`` drops, and one that the other map lacks."""

Rename = Mapping[str, str | None]
"""The option ``rename=``: each old name's new one, or None to drop that class."""

_MAX_LISTED = 25


@dataclass(frozen=True)
class ClassMap:
    """The name of each label. Everything that matches classes goes through this, and by name.

    Attributes:
        names: one for each label from 0. The labels below ``first_label`` are the background.
        first_label: the lowest label that is a class; 0 for a model that has no background.
    """

    names: tuple[str, ...]
    first_label: int = 1

    @classmethod
    def of(cls, classes: Iterable[object], first_label: int = 1) -> Self:
        """Read a user's ``classes=``, which may start with the background."""
        is_list = isinstance(classes, Iterable) and not isinstance(classes, str | Mapping | set)
        names = [normalise_name(str(name)) for name in classes] if is_list else []
        if not names or len(set(names)) != len(names):
            raise INVALID_ARGUMENT.exception(
                f"classes={classes!r} must be a list of different names, in the order of their "
                "labels. To rename classes, pass rename=."
            )
        if first_label and is_background(names[0]):
            names = names[1:]
        return cls((BACKGROUND,) * first_label + tuple(names), first_label)

    @classmethod
    def by_label(cls, names: Iterable[object], first_label: int = 1) -> Self:
        """From a list that is known to have one name for each label, such as a stored one."""
        classes = [normalise_name(str(name)) for name in names][first_label:]
        return cls((BACKGROUND,) * first_label + tuple(classes), first_label)

    @classmethod
    def from_one(cls, names: Sequence[object]) -> Self:
        """From a dataset's list. Its first class gets the label 1, with or without a background."""
        return cls.by_label(names if is_background(str(names[0])) else (BACKGROUND, *names))

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: str) -> bool:
        return normalise_name(name) in self._labels

    @cached_property
    def _labels(self) -> dict[str, int]:
        labels: dict[str, int] = {}
        for label, name in enumerate(self.names):
            if label >= self.first_label and not name.startswith(UNUSED):
                labels.setdefault(name, label)
        return labels

    @cached_property
    def _hash(self) -> int:
        return hash((self.names, self.first_label))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Self], tuple[tuple[str, ...], int]]:
        return type(self), (self.names, self.first_label)  # a hash differs between processes

    @property
    def classes(self) -> list[str]:
        """The names of the classes alone, without the background and unused labels."""
        return list(self._labels)

    def is_class(self, label: int) -> bool:
        is_in_range = self.first_label <= label < len(self.names)
        return is_in_range and not self.names[label].startswith(UNUSED)

    def name_of(self, label: int) -> str:
        """The label's name, or its number as text if it has none."""
        return self.names[label] if 0 <= label < len(self.names) else str(label)

    def label_of(self, name: str) -> int | None:
        return self._labels.get(normalise_name(name))

    def labels_of(self, names: Iterable[str], sample: SampleRef) -> np.ndarray:
        """The labels of a sample's names. A name that is no class here is refused."""
        labels = []
        for name in names:
            if (label := self.label_of(name)) is None:
                raise CLASSES_DIFFER.exception(
                    f"{sample} has the class {self.describe_unknown(name)}", sample
                )
            labels.append(label)
        return np.array(labels, np.int64)

    def describe_unknown(self, name: str) -> str:
        """The end of a message about a name that is no class here, with the fix."""
        text = f"{name!r}, which is not among {self.nearest(name)}."
        if is_background(name):
            return f'{text} To make it a class, start classes= with "{BACKGROUND}" ahead of it.'
        return f"{text} Add it to classes=, or rename or drop it with rename=."

    def nearest(self, name: str) -> list[str]:
        """For a message: all of a short list of classes, or the most similar of a long one."""
        if len(self._labels) <= _MAX_LISTED:
            return self.classes
        return [*difflib.get_close_matches(name[:200], self.classes, cutoff=0), "..."]

    def translation(self, to: "ClassMap", rename: Rename | None = None) -> np.ndarray:
        """For each label here, the label of that class in ``to``; or `DROPPED`, or `UNKNOWN`."""
        return _translation(self, to, tuple((rename or {}).items()))

    def relabel(
        self, labels: np.ndarray, to: "ClassMap", rename: Rename | None = None
    ) -> np.ndarray:
        """The labels in ``to``; or `DROPPED`, or `UNKNOWN`. Nothing is refused."""
        is_named = (labels >= 0) & (labels < len(self))
        relabelled = np.full(labels.shape, UNKNOWN)
        relabelled[is_named] = self.translation(to, rename)[labels[is_named]]
        return relabelled

    def translate(
        self, labels: np.ndarray, to: "ClassMap", sample: SampleRef, rename: Rename | None = None
    ) -> np.ndarray:
        """A sample's labels in ``to``, or `DROPPED`. One that has no class there is refused."""
        for label in labels.tolist():
            if not self.is_class(label):
                raise CLASSES_DIFFER.exception(
                    f"{sample} has the label {label}, which has no class in its dataset's list. "
                    f"Its labels run from {self.first_label} to {len(self) - 1}.",
                    sample,
                )
        if to is self and not rename:
            return labels
        translated = self.relabel(labels, to, rename)
        for label in labels[translated == UNKNOWN]:
            name = (rename or {}).get(self.names[label]) or self.names[label]
            raise CLASSES_DIFFER.exception(
                f"{sample} has the class {to.describe_unknown(name)}", sample
            )
        return translated

    def first_conflict(self, other: "ClassMap") -> int | None:
        """The lowest label that both maps have, and that does not mean the same in both."""
        for label, (ours, theirs) in enumerate(zip(self.names, other.names)):
            if ours != theirs and not (ours.startswith(UNUSED) or theirs.startswith(UNUSED)):
                return label
        return None

    def renamed(self, rename: Rename | None) -> Self:
        """The classes after ``rename=``. A merged class stands where the first of its parts did."""
        if not rename:
            return self
        names = (rename.get(name, name) for name in self.names[self.first_label :])
        classes = dict.fromkeys(name for name in names if name is not None)
        return type(self)((BACKGROUND,) * self.first_label + tuple(classes), self.first_label)

    def joined(self, other: "ClassMap", places: tuple[str, str]) -> Self:
        """These classes with their labels, and then those that only ``other`` has.

        ``places`` name the two maps in the refusal of a class that they spell differently.
        """
        new = [name for name in other.classes if name not in self]
        spellings = {name.casefold(): name for name in self.classes if name not in other}
        for name in new:
            if (ours := spellings.get(name.casefold())) is not None:
                raise CLASSES_DIFFER.exception(
                    f"{places[0]} has the class {ours!r} and {places[1]} has {name!r}. If they are "
                    f"one class, pass rename={{{name!r}: {ours!r}}}. Otherwise list both in "
                    "classes=.",
                    kind=DatasetError,
                )
        return type(self)(self.names + tuple(new), self.first_label)


def normalise_name(name: str) -> str:
    """A name without stray spaces, with accents composed as most keyboards type them."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def is_background(name: str) -> bool:
    return name.strip().casefold() in BACKGROUND_NAMES


def checked_rename(rename: object) -> dict[str, str | None] | None:
    """The option ``rename=`` with its names normalised. A number stands for its digits."""
    if rename is None:
        return None
    if not isinstance(rename, Mapping) or not all(
        isinstance(new, str | None) and (new is None or new.strip()) for new in rename.values()
    ):
        raise INVALID_ARGUMENT.exception(
            f"rename={rename!r} must map each old name to a new one, or to None to drop the class."
        )
    return {normalise_name(str(old)): new and normalise_name(new) for old, new in rename.items()}


def check_renamed_exist(rename: Rename | None, found: ClassMap, place: str) -> None:
    """Refuse an old name that the data lacks, since a typing error would rename nothing."""
    for name in rename or ():
        if name not in found:
            raise CLASSES_DIFFER.exception(
                f"rename= has {name!r}, and the classes of {place} are {found.nearest(name)}. "
                "Correct it, or leave it out.",
                kind=DatasetError,
            )


@lru_cache(maxsize=256)
def _translation(
    own: ClassMap, to: ClassMap, rename: tuple[tuple[str, str | None], ...]
) -> np.ndarray:
    new_names, table = dict(rename), np.full(len(own), UNKNOWN, np.int64)
    for label in filter(own.is_class, range(len(own))):
        name = new_names.get(own.names[label], own.names[label])
        if name is None:
            table[label] = DROPPED
        elif to.name_of(label) == name and to.is_class(label):  # also if two labels share a name
            table[label] = label
        elif (new := to.label_of(name)) is not None:
            table[label] = new
    table.flags.writeable = False
    return table
