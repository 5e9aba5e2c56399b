"""Refusing to train a detector on samples in which no boxes were recognised."""

from typing import Any

from lit_collate.inputs.annotations import BOXES_NOT_READ
from lit_collate.inputs.datasets import is_stream
from lit_collate.inputs.seeding import seeded
from lit_collate.inputs.unread import has_place_for_boxes
from lit_collate.io.parallel import spread_positions
from lit_collate.problems import SampleRef
from lit_collate.structures.batch import records_of
from lit_collate.structures.record import BatchRecords, SampleRecord

MAX_SEARCHED = 1000


class BoxSearch:
    """Searches the training data for one sample that has a key for boxes, and raises if none has.

    A batch of background images may have no such key, so one batch proves nothing. The search goes
    on in the dataset, or along the stream.
    """

    def __init__(self) -> None:
        self.has_ended = False
        self._seen = 0

    def check(self, records: BatchRecords, loader: object, is_last_batch: bool) -> None:
        if self.has_ended or not records:
            return
        self.has_ended = any(map(has_place_for_boxes, records))
        suspects = [record for record in records if record.labelled or record.keys_without_boxes]
        if self.has_ended or not suspects:  # bare images are not meant to have boxes
            return
        self._seen += len(records)
        if hasattr(loader, "dataset") and not is_stream(loader.dataset):
            self.has_ended = _search_dataset(loader)
            if not self.has_ended:
                raise no_boxes_error(suspects[0])
        elif is_last_batch or self._seen >= MAX_SEARCHED:
            raise no_boxes_error(suspects[0])


def no_boxes_error(record: SampleRecord) -> Exception:
    ref, keys = SampleRef(None, record.id), record.keys_without_boxes or []
    return BOXES_NOT_READ.exception(
        "No boxes were found in the training samples, so the detector would learn nothing. "
        f"{ref} has the keys {keys}. Say where the boxes and the labels "
        'are with keys={"boxes": ..., "labels": ...}. Give an image with no objects "boxes": [].',
        ref,
    )


def _search_dataset(loader: Any) -> bool:
    with seeded(0):
        for position in spread_positions(len(loader.dataset), MAX_SEARCHED):
            records = records_of(loader.collate_fn([loader.dataset[position]]))
            if records is None:
                return True  # another collate, whose samples cannot be judged
            if any(map(has_place_for_boxes, records)):
                return True
    return False
