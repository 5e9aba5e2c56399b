"""How facts about an image travel through code that knows only tensors, tuples and dicts.

Inside the pipeline a `SampleRecord` is a field of the `Sample` or of the `DetectionBatch`. Outside
it, as in targets, predictions and fastai's tuples, each `Fact` is attached to the tensors, where no
model or loop sees it. Only `SquareResize` stores the record under `RECORD_KEY`, where the sample
has a dict: the transforms that follow it may replace every tensor.
"""

import os
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor

from lit_collate.structures.geometry import Size
from lit_collate.structures.record import BatchRecords, SampleRecord
from lit_collate.structures.types import BoxDict, Source

RECORD_KEY = "square_resize"
COLUMNS = ("boxes", "labels", "scores")

T = TypeVar("T")


class Fact(Generic[T]):
    """One thing that a tensor knows about its image.

    Its value is plain data, so it outlives a rebuilt dict, pickling and ``torch.load``. It is
    attached to several tensors, so it also outlives a step that replaces one of them.
    """

    def __init__(self, name: str) -> None:
        self._attribute = f"lit_collate_{name}"

    def attach(self, value: T | None, *holders: object) -> None:
        for holder in holders:
            setattr(holder, self._attribute, value)

    def find(self, *holders: object) -> T | None:
        for holder in holders:
            if (value := getattr(holder, self._attribute, None)) is not None:
                return value
        return None

    def put(self, value: T | None, result: BoxDict) -> None:
        """Attach it to a prediction or a target, whose tensors must be its own."""
        for name in COLUMNS:
            if isinstance(column := result.get(name), Tensor):
                setattr(column, self._attribute, value)

    def of(self, result: BoxDict) -> T | None:
        return self.find(*map(result.get, COLUMNS))


class CarriedFields(Protocol):
    """The masks and other per-box fields of one image in fastai's tuple, for its first boxes."""

    @property
    def rows(self) -> dict[str, np.ndarray]: ...

    @property
    def size(self) -> Size: ...


FIELDS = Fact[Sequence[CarriedFields]]("fields")
PATH = Fact[str]("path")
SIZE = Fact[Size]("size")
"""The height and the width that a prediction's boxes refer to."""
SOURCE = Fact[Source]("source")
ANNOTATIONS = Fact[tuple[str, str]]("annotations")
"""Hashes of the annotations that came with a predicted image."""
CLASSES = Fact[tuple[Sequence[str], int, list[int]]]("classes")
"""The name of each label, the first label, and the labels as they were handed out."""
STRAY_SPECK = Fact[bool]("stray_speck")
"""Whether a box in the first pixel comes from a dataset whose other boxes are ordinary."""
_RECORDS = Fact[tuple[int, list[dict[str, Any]]]]("records")


def attach_records(records: BatchRecords, *holders: object) -> None:
    _RECORDS.attach((records.skipped, [vars(record) for record in records]), *holders)


def find_records(*values: object) -> BatchRecords:
    """A copy of the records of the first value that is one or holds some. Empty if none does."""
    for value in values:
        if isinstance(value, SampleRecord):
            return BatchRecords([value.copy()])
        if (state := _RECORDS.find(value)) is not None:
            records = BatchRecords(map(SampleRecord.from_fields, state[1]))
            records.skipped = state[0]
            return records
    return BatchRecords()


def find_record(*values: object) -> SampleRecord | None:
    """`find_records` for the parts of one sample."""
    records = find_records(*values)
    return records[0] if records else None


def path_of(result: BoxDict) -> str | None:
    """The file of a prediction or a target. A ``"path"`` key decides, also if it is None."""
    path = result["path"] if "path" in result else PATH.of(result)
    return None if path is None else os.fspath(path)
