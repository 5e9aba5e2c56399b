"""Keep decoded images while their windows are cut."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from lit_collate.loading.plans import Blocks
from lit_collate.structures.sample import Sample

STORE_BYTES = 2**29
_LEAST_IMAGES = 2
"""Kept whatever their size: a thread may still be cutting one when another starts the next."""


class ImageStore:
    """The samples that were used last. Threads share it, and each worker has its own."""

    def __init__(self) -> None:
        self._samples: OrderedDict[Hashable, Sample] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()
        self._loading: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    def __reduce__(self) -> tuple[type["ImageStore"], tuple[()]]:
        return ImageStore, ()

    def get(self, key: Hashable, load: Callable[[], Sample | None]) -> Sample | None:
        """Give a copy of a sample that shares its arrays. Only one thread loads a missing one."""
        with self._lock:
            loading = self._loading[key]
        with loading:
            if (sample := self._samples.get(key) or load()) is None:
                return None
            with self._lock:
                self._keep(key, sample)
        fields, meta = dict(sample.fields), dict(sample.meta)
        return replace(sample, fields=fields, meta=meta, record=sample.record.copy())

    def _keep(self, key: Hashable, sample: Sample) -> None:
        if self._samples.pop(key, None) is None:
            self._bytes += sample.image.nbytes
        self._samples[key] = sample
        while self._bytes > STORE_BYTES and len(self._samples) > _LEAST_IMAGES:
            oldest, dropped = self._samples.popitem(last=False)
            self._bytes -= dropped.image.nbytes
            self._loading.pop(oldest, None)


def store_blocks(image_bytes: np.ndarray | None) -> Blocks | None:
    """Each image as a block of its windows, unless the store holds all of the images."""
    if image_bytes is None or image_bytes.sum() <= STORE_BYTES:
        return None
    return Blocks(np.arange(len(image_bytes)), image_bytes, STORE_BYTES / 2)
