"""What a prediction or a target knows beyond its keys: its file, its classes, its weak detections.

A note is attached to the dict's tensors as plain data. So it outlives a rebuilt dict, ``.cpu()``,
pickling and ``torch.save``, and the dict has only the keys that are documented.
"""

import hashlib
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypedDict, cast

import numpy as np
from torch import Tensor

from lit_collate.structures.arrays import as_array
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.types import BoxDict

COLUMNS = ("boxes", "labels", "scores")
_ATTRIBUTE = "lit_collate_note"


class Note(TypedDict, total=False):
    """The facts about one image's prediction or target.

    Attributes:
        path: the image's file.
        annotations: the `digests` of the annotations that came with the predicted image.
        classes: the name of each label.
        first_label: the lowest label that is a class.
        max_detections: the cap that the model was given.
        shown: the columns as they were handed out, to notice later edits.
        weak: the columns of the detections that the default threshold hides.
    """

    path: str | None
    annotations: tuple[str, str]
    classes: Sequence[str] | None
    first_label: int
    max_detections: int | None
    shown: dict[str, list[Any]]
    weak: dict[str, Tensor]


def attach_note(note: Note, *holders: object) -> None:
    for holder in holders:
        if isinstance(holder, Tensor):
            setattr(holder, _ATTRIBUTE, note)


def find_note(*holders: object) -> Note:
    """The note of the first holder that has one. Empty if none does."""
    notes = (getattr(holder, _ATTRIBUTE, None) for holder in holders)
    return cast(Note, next(filter(None, notes), {}))


def note_of(result: BoxDict) -> Note:
    return find_note(*map(result.get, COLUMNS))


def add_note(result: BoxDict, note: Note) -> None:
    """Add facts to the note of a prediction or a target, whose tensors must be its own."""
    attach_note(note_of(result) | note, *map(result.get, COLUMNS))


def note_classes(result: BoxDict, classes: Sequence[str] | None, first_label: int = 1) -> None:
    """Note what the labels mean. That holds for as long as they are not edited."""
    shown = {"labels": as_array(result.get("labels")).tolist()}
    add_note(result, {"classes": classes, "first_label": first_label, "shown": shown})


def is_unedited(result: BoxDict, column: str) -> bool:
    shown = note_of(result).get("shown", {}).get(column)
    return shown is not None and as_array(result.get(column)).tolist() == shown


def classes_of(result: BoxDict) -> ClassMap | None:
    """What the labels mean, if that was noted and they were not edited since."""
    note = note_of(result)
    if not (names := note.get("classes")) or not is_unedited(result, "labels"):
        return None
    return _class_map(tuple(names), note["first_label"])


_class_map = lru_cache(maxsize=16)(ClassMap.by_label)


def path_of(result: BoxDict) -> str | None:
    """The image's file. A ``"path"`` key decides, also if it is None."""
    path = result["path"] if "path" in result else note_of(result).get("path")
    return None if path is None else os.fspath(path)


def digests(target: BoxDict) -> tuple[str, str]:
    """A hash of an image's boxes, and one of its boxes and labels. Empty if it has no box."""
    boxes, labels = (as_array(target.get(name)).astype(np.float32) for name in COLUMNS[:2])
    if not boxes.size:
        return "", ""
    of_boxes = hashlib.blake2b(boxes.round(1).tobytes(), digest_size=8).hexdigest()
    return of_boxes, of_boxes + hashlib.blake2b(labels.tobytes(), digest_size=8).hexdigest()
