"""Refusing to train a detector on samples in which no boxes were recognised."""

from typing import Any

import numpy as np

from lit_collate.core.batch import DetectionBatch, TargetList
from lit_collate.core.errors import SampleRef
from lit_collate.core.origin import Origin, Origins
from lit_collate.core.problems import batch_error
from lit_collate.core.seeding import seeded
from lit_collate.loading.streams import is_stream

MAX_SEARCHED = 1000


class BoxSearch:
    """A batch of background images may have no key for boxes, so one batch proves nothing. Until
    a sample with such a key is seen, the search goes on in the dataset or along the stream."""

    def __init__(self) -> None:
        self.has_ended = False
        self._seen = 0

    def end(self) -> None:
        self.has_ended = True

    def check(self, origins: Origins, loader: Any, is_last_batch: bool) -> None:
        if self.has_ended or not origins:
            return
        self.has_ended = any(map(has_place_for_boxes, origins))
        suspects = [origin for origin in origins if origin.labelled or origin.keys_without_boxes]
        if self.has_ended or not suspects:  # bare images make no claim to be labelled
            return
        self._seen += len(origins)
        if hasattr(loader, "dataset") and not is_stream(loader.dataset):
            self.has_ended = _search_dataset(loader)
            if not self.has_ended:
                raise no_boxes_error(suspects[0])
        elif is_last_batch or self._seen >= MAX_SEARCHED or any(map(_has_box_like, suspects)):
            raise no_boxes_error(suspects[0])


def has_place_for_boxes(origin: Origin) -> bool:
    return origin.labelled and origin.keys_without_boxes is None


def no_boxes_error(origin: Origin) -> Exception:
    keys = origin.keys_without_boxes or []
    return batch_error("boxes-not-read", "training", SampleRef(None, origin.id), keys=keys)


def spread_positions(length: int) -> list[int]:
    return np.linspace(0, length - 1, min(length, MAX_SEARCHED)).round().astype(int).tolist()


def _has_box_like(origin: Origin) -> bool:
    return any(problem.code == "boxes-not-read" for problem in origin.warnings)


def _search_dataset(loader: Any) -> bool:
    with seeded(0):
        for position in spread_positions(len(loader.dataset)):
            batch = loader.collate_fn([loader.dataset[position]])
            if isinstance(batch, DetectionBatch):
                origins = batch.origins
            elif isinstance(batch[1], TargetList) and batch[1].collated:
                origins = batch[1].collated.origins
            else:
                return True  # another collate, whose samples cannot be judged
            if any(map(has_place_for_boxes, origins)):
                return True
    return False
